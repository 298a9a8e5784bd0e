"""A PyTorch tensor while a trace is lowered: a storage whose contents may be replaced, seen through an index map."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from samewise.ir.dtypes import DType
from samewise.ir.elements import Tensor
from samewise.ir.expr import Shape, Term
from samewise.ir.memoising import memoised
from samewise.ir.pairs import pair
from samewise.ir.scalars import all_of, any_of, bitcast, cast, equal, maximum, select

IndexMap: TypeAlias = Callable[[Shape], Shape]
# From an index of the parent: whether the view holds that element, and where.
InverseMap: TypeAlias = Callable[[Shape], "tuple[Term, Shape]"]


@dataclass(frozen=True)
class Contents:
    """`tensor` is set if the elements are just that tensor's."""

    element: Callable[[Shape], Term]
    tensor: Tensor | None = None


@dataclass(eq=False)
class Storage:
    """`order` is eager's order of axes in memory. `position` is that of the argument or weight that owns it."""

    dtype: DType
    shape: Shape
    contents: Contents
    order: tuple[int, ...] | None = None
    position: int | None = None
    # The conditions under which `order` is as it was traced.
    doubts: tuple[Callable[[], Term], ...] = ()

    def in_memory_order(self) -> Value:
        return whole(self) if self.order is None else whole(self).permuted(self.order)


@dataclass(frozen=True, eq=False)
class Link:
    """A `reshape` or the like, which gives a view if `is_view()`, and otherwise a copy."""

    is_view: Callable[[], Term]
    was_view: bool


@dataclass(eq=False)
class Value:
    """`x[i, j]` is the element that the storage holds at the time of asking. An index must be in bounds, or masked.

    `strides` and `offset` are eager's, for the operators that can see them; they say nothing of our own layout.
    `root` is the storage that the value shares if all its `links` are views. A new tensor is taken to be dense,
    unless it `has_own_strides`. With `read_as`, the storage's bits are seen as that type, which has the same width.
    `usual_order` gives eager's order of a new tensor's axes, which an example with axes of length 1 does not show.

    A storage holds no complex numbers. If a value `is_complex`, its index maps take one more index, for the part.
    """

    storage: Storage
    shape: Shape
    layout: Callable[[], tuple[Shape, Term]]
    root: Storage
    to_storage: IndexMap | None = None
    from_storage: InverseMap | None = None
    links: tuple[Link, ...] = ()
    position: int | None = None
    read_as: DType | None = None
    is_complex: bool = False
    is_conjugate: bool = False
    name: str = ""
    has_own_strides: bool = False
    view_if: Callable[[], Term] | None = field(default=None, repr=False)
    usual_order: Callable[[], tuple[int, ...] | None] | None = field(default=None, repr=False)

    def __getitem__(self, indices: Term) -> Term:
        indices = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        if len(indices) != self.rank:
            raise TypeError(f"{len(indices)} indices for a tensor of rank {self.rank}")
        if not self.is_complex:
            return self._element_in(self.storage.contents, indices)
        real, imaginary = (self._element_in(self.storage.contents, (*indices, part)) for part in (0, 1))
        return pair(real, -imaginary if self.is_conjugate else imaginary)

    def _element_in(self, contents: Contents, indices: Shape) -> Term:
        element = contents.element(self.to_storage(indices) if self.to_storage else indices)
        return element if self.read_as is None else bitcast(cast(element, self.storage.dtype), self.read_as)

    __iter__ = None

    def read(self, indices: Iterable[Term], dtype: DType | None = None) -> Term:
        """An element as `dtype`: by default, the type that eager computes with."""
        return cast(self[tuple(indices)], dtype or self.dtype.computed_as)

    @property
    def dtype(self) -> DType:
        dtype = self.read_as or self.storage.dtype
        return dtype.complex if self.is_complex else dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Term:
        return math.prod(self.shape)

    @property
    def is_empty(self) -> Term:
        return _is_empty(self.shape)

    @functools.cached_property
    def _layout(self) -> tuple[Shape, Term]:
        return self.layout()

    @property
    def strides(self) -> Shape:
        return self._layout[0]

    @property
    def offset(self) -> Term:
        return self._layout[1]

    def axis(self, dim: int) -> int:
        """A `dim` counted from the front. A tensor without axes accepts 0 and -1, as in PyTorch."""
        return dim % max(self.rank, 1)

    def is_dense(self, order: Iterable[int] | None = None) -> Term:
        """Whether eager's tensor has no gaps, with its axes in `order` from the outermost: by default, contiguous."""
        return _is_dense(self.shape, self.strides, dense_strides(self.shape, order))

    def laid_out(self, order: Iterable[int]) -> Value:
        """Marks a rule's result as one whose axes eager puts in `order`, from the outermost."""
        axes = tuple(order)
        self.usual_order = lambda: axes
        return self

    def laid_out_like(self, *operands: Value) -> Value:
        """Marks a rule's result as one whose axes eager orders as its operands'."""
        self.usual_order = functools.partial(_common_order, [x for x in operands if x.rank > 1], self.rank)
        return self

    def view(self, shape: Iterable[Term], to_parent: IndexMap, from_parent: InverseMap | None = None) -> Value:
        """The same storage through one more index map. With an inverse, a write to the view can be fused."""
        shape = as_shape(shape)
        inner, inverse = self.to_storage, self.from_storage

        def address(indices: Shape) -> Term:
            return sum(index * stride for index, stride in zip(to_parent(indices), self.strides, strict=True))

        def layout() -> tuple[Shape, Term]:
            origin = address((0,) * len(shape))
            units = (tuple(int(k == j) for j in range(len(shape))) for k in range(len(shape)))
            return tuple(address(unit) - origin for unit in units), self.offset + origin

        def to_storage(indices: Shape) -> Shape:
            indices = (*to_parent(indices[: len(shape)]), *indices[len(shape) :])
            return inner(indices) if inner else indices

        def from_storage(indices: Shape) -> tuple[Term, Shape]:
            assert from_parent is not None
            in_parent, indices = inverse(indices) if inverse else (True, indices)
            in_view, own = from_parent(indices[: self.rank])
            return all_of(in_parent, in_view), (*own, *indices[self.rank :])

        invertible = from_parent is not None and (inner is None or inverse is not None)
        view = self._relative(shape, layout)
        view.to_storage, view.from_storage = to_storage, from_storage if invertible else None
        return view

    def alias(self) -> Value:
        return self._relative(self.shape, lambda: self._layout)

    def _relative(self, shape: Shape, layout: Callable[[], tuple[Shape, Term]]) -> Value:
        memory = self.root, self.to_storage, self.from_storage, self.links, self.position
        return Value(self.storage, shape, layout, *memory, self.read_as, self.is_complex, self.is_conjugate)

    def as_real(self) -> Value:
        """The floats in a complex value's memory, which are not conjugated. A real value is itself."""
        if not self.is_complex:
            return self
        view = self._relative((*self.shape, 2), lambda: ((*(2 * each for each in self.strides), 1), 2 * self.offset))
        view.is_complex = view.is_conjugate = False
        return view

    def as_complex(self) -> Value:
        """Pairs along the last axis as complex numbers. The caller has checked that it has two elements."""
        pairs = self if self.shape[-1] == 2 else self.sliced(self.rank - 1, 0, 2)
        view = pairs._relative(self.shape[:-1], lambda: (tuple(n // 2 for n in self.strides[:-1]), self.offset // 2))
        view.is_complex = True
        return view

    def conjugated(self) -> Value:
        view = self.alias()
        view.is_conjugate = self.is_complex and not self.is_conjugate
        return view

    def parts(self) -> list[Value]:
        """Copies of the real parts and of the imaginary parts."""
        return [self.copy().as_real().selected(self.rank, part) for part in (0, 1)]

    def retyped(self, dtype: DType) -> Value:
        """The same bits as another type of the same width."""
        if dtype is self.dtype:
            return self.alias()
        # The index map keeps it from being taken for the storage's own tensor.
        view = self.view(self.shape, tuple, lambda indices: (True, indices))
        view.layout, view.read_as = lambda: self._layout, dtype
        return view

    def copy(self, order: Iterable[int] | None = None) -> Value:
        """A storage of its own with the present contents. No element moves until something needs it to."""
        if self.is_complex:
            pairs = self.as_real().copy(None if order is None else (*order, self.rank))
            if self.is_conjugate:
                stored = pairs.storage.contents.element
                pairs.storage.contents = Contents(lambda i: select(equal(i[-1], 0), part := stored(i), -part))
            return pairs.as_complex()
        contents = self.storage.contents
        mapped = Contents(functools.partial(self._element_in, contents)) if self.to_storage else contents
        return whole(Storage(self.dtype, self.shape, mapped, None if order is None else tuple(order)))

    def permuted(self, order: Iterable[int]) -> Value:
        order = tuple(order)
        back = tuple(map(order.index, range(self.rank)))
        return self.view(
            (self.shape[k] for k in order),
            lambda indices: tuple(indices[k] for k in back),
            lambda indices: (True, tuple(indices[k] for k in order)),
        )

    def moved(self, source: int, destination: int) -> Value:
        order = [k for k in range(self.rank) if k != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.permuted(order) if self.rank else self.alias()

    def sliced(self, axis: int, start: Term, length: Term, step: Term = 1) -> Value:
        """`length` elements of an axis. They must all be there."""

        def inverse(indices: Shape) -> tuple[Term, Shape]:
            index = indices[axis] - start
            held = all_of(index >= 0, index < length * step, equal(index % step, 0))
            return held, replaced(indices, axis, index // step)

        if start == 0 and step == 1 and length == self.shape[axis]:
            return self.alias()
        shape = replaced(self.shape, axis, length)
        return self.view(shape, lambda indices: replaced(indices, axis, start + indices[axis] * step), inverse)

    def selected(self, axis: int, index: Term) -> Value:
        return self.view(
            removed(self.shape, axis),
            lambda indices: inserted(indices, axis, index),
            lambda indices: (equal(indices[axis], index), removed(indices, axis)),
        )

    def unsqueezed(self, axis: int) -> Value:
        axis %= self.rank + 1
        shape = inserted(self.shape, axis, 1)
        view = self.view(shape, lambda i: removed(i, axis), lambda i: (True, inserted(i, axis, 0)))
        view.layout = lambda: (
            inserted(self.strides, axis, self.shape[axis] * self.strides[axis] if axis < self.rank else 1),
            self.offset,
        )
        return view

    def reshaped(self, shape: Iterable[Term]) -> Value:
        """The same elements in row-major order. The caller has checked that there are as many."""
        shape = as_shape(shape)
        if shape == self.shape:
            return self.alias()
        view = self.view(
            shape, lambda i: regrouped(i, shape, self.shape), lambda i: (True, regrouped(i, self.shape, shape))
        )
        strided = view.layout

        def layout() -> tuple[Shape, Term]:
            dense = self.is_dense()
            if dense is True:
                return dense_strides(shape), self.offset
            pairs = zip(dense_strides(shape), strided()[0], strict=True)
            return tuple(select(dense, plain, other) for plain, other in pairs), self.offset

        view.layout = layout
        return view


def whole(storage: Storage) -> Value:
    return Value(storage, storage.shape, lambda: (dense_strides(storage.shape, storage.order), 0), storage)


def of_tensor(tensor: Tensor) -> Value:
    return whole(Storage(tensor.dtype, tensor.shape, Contents(tensor.__getitem__, tensor)))


def of_parts(real: Value, imaginary: Value) -> Value:
    """A complex value whose parts stay in tensors of their own, as vectors want them, until they are seen in pairs."""
    real, imaginary = real.copy(), imaginary.copy()
    contents = Contents(lambda i: select(equal(i[-1], 0), real[i[:-1]], imaginary[i[:-1]]))
    return whole(Storage(real.dtype, (*real.shape, 2), contents)).as_complex()


def _is_empty(shape: Shape) -> Term:
    return any_of(*(equal(extent, 0) for extent in shape))


@memoised
def _is_dense(shape: Shape, strides: Shape, expected: Shape) -> Term:
    fits = (any_of(equal(n, 1), equal(a, b)) for n, a, b in zip(shape, strides, expected, strict=True))
    return any_of(all_of(*fits), _is_empty(shape))


def _common_order(operands: list[Value], rank: int) -> tuple[int, ...] | None:
    """The order in which all the operands are dense at every size, if there is one and it is not row-major."""
    if not operands or any(x.rank != rank for x in operands) or operands[0].is_dense() is True:
        return None
    first = operands[0]
    order: tuple[int, ...] = ()
    while len(order) < rank:
        stride = math.prod(first.shape[k] for k in order)
        fitting = [k for k in range(rank) if k not in order and (first.strides[k] == stride or first.shape[k] == 1)]
        if not fitting:
            return None
        order = (fitting[-1], *order)
    return order if all(x.is_dense(order) is True for x in operands) else None


def as_shape(extents: Iterable[Term]) -> Shape:
    """A check has refused a negative extent by now; saying so lets the algebra divide by it."""
    return tuple(maximum(extent, 0) for extent in extents)


def dense_strides(shape: Shape, order: Iterable[int] | None = None) -> Shape:
    strides: list[Term] = [1] * len(shape)
    stride: Term = 1
    for axis in reversed(range(len(shape)) if order is None else tuple(order)):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def flat_index(indices: Shape, shape: Shape) -> Term:
    return sum(index * stride for index, stride in zip(indices, dense_strides(shape), strict=True))


def unflat_index(flat: Term, shape: Shape) -> Shape:
    if 0 in shape:
        return (0,) * len(shape)
    strides = dense_strides(shape)
    return tuple(flat // stride % shape[k] if k else flat // stride for k, stride in enumerate(strides))


def regrouped(indices: Shape, old: Shape, new: Shape) -> Shape:
    """The same row-major position in another shape. Axes are merged and split only where they must be."""
    for j in range(1, len(old) + 1):
        for k in range(1, len(new) + 1):
            if (j, k) == (len(old), len(new)):
                continue
            if math.prod(old[:j]) == math.prod(new[:k]) or math.prod(old[j:]) == math.prod(new[k:]):
                head = unflat_index(flat_index(indices[:j], old[:j]), new[:k])
                return head + regrouped(indices[j:], old[j:], new[k:])
    return unflat_index(flat_index(indices, old), new)


def replaced(items: Iterable[Term], position: int, item: Term) -> Shape:
    changed = list(items)
    changed[position] = item
    return tuple(changed)


def removed(items: Iterable[Term], position: int) -> Shape:
    changed = list(items)
    del changed[position]
    return tuple(changed)


def inserted(items: Shape, position: int, item: Term) -> Shape:
    return (*items[:position], item, *items[position:])
