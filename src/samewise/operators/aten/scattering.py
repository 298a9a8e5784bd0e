"""Writes elements at positions that a tensor of indices gives. Eager visits the indices in order, and so do we."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from samewise.errors import Unsupported
from samewise.ir.dtypes import BOOL, INDEX, INT64
from samewise.ir.elements import COMBINE, identity, when
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import add, all_of, any_of, cast, equal, not_, select
from samewise.operators import aliasing
from samewise.operators.aten import views
from samewise.operators.aten.casts import scalar
from samewise.operators.aten.gathering import with_an_axis
from samewise.operators.aten.scans import last_or_zero, scan
from samewise.operators.broadcasting import Operand, broadcast_shape, broadcast_to
from samewise.operators.call import Call
from samewise.operators.positions import Positions, checked_positions
from samewise.operators.registry import lowers
from samewise.operators.values import Value, as_shape, removed, replaced, unflat_index

_KINDS = {"add": "sum", "mean": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


@dataclass(frozen=True)
class Targets:
    """For each index of `shape`, the `place` that it writes to. Nothing is written unless they are `usable`."""

    shape: Shape
    place: Callable[[Shape], Shape]
    usable: Term = True

    def write(self, op: Call, x: Value, element: Callable[[Shape], Term], kind: str | None = None) -> Value:
        """A copy of `x` in which each element replaces what is at its place, or is combined with it by `kind`."""

        def step(current: Value, *indices: Term) -> tuple[Shape, Term, Term]:
            place, value = self.place(indices), cast(element(indices), x.dtype)
            if kind is not None:
                value = COMBINE[kind](current.read(place), cast(value, x.dtype.computed_as))
            return place, value, self.usable

        return op.update(x, self.shape, step)

    def reduce(self, op: Call, x: Value, element: Callable[[Shape], Term], how: str, include_self: Term) -> Value:
        kind, include_self = _KINDS.get(how, how), op.pin(include_self)
        start = x if include_self else self.write(op, x, lambda _: identity(kind, x.dtype))
        totals = self.write(op, start, element, kind)
        if how != "mean":
            return totals
        counts = self.write(op, op.compute(x.shape, lambda *_: int(include_self), x.dtype), lambda _: 1, "sum")

        def mean(*indices: Term) -> Term:
            total, count = totals.read(indices), counts.read(indices)
            count = select(equal(count, 0), 1, count)
            return total / count if x.dtype.is_float else total // count

        return op.compute(x.shape, mean, x.dtype)


def _like(x: Value, result: Value) -> Value:
    return result if x.rank else result.selected(0, 0)


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
@lowers("scatter.src_out", "scatter.value_out", "scatter.reduce_out", "scatter.value_reduce_out")
def scatter(op: Call, x: Value, dim: int, index: Value, source: Operand, *, reduce: str | None = None) -> Value:
    return scatter_reduce(op, x, dim, index, source, reduce)


@lowers("scatter_add")
def scatter_add(op: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter_reduce(op, x, dim, index, source, "sum")


@lowers("scatter_reduce")
def scatter_reduce(
    op: Call, x: Value, dim: int, index: Value, source: Operand, how: str | None, *, include_self: Term = True
) -> Value:
    target, index, axis = with_an_axis(x), with_an_axis(index), x.axis(dim)
    source = with_an_axis(source) if isinstance(source, Value) else source
    limits = source.shape if isinstance(source, Value) else index.shape
    if not target.rank == index.rank == len(limits) or index.dtype.is_float:
        op.require(index.is_empty, "needs integer indices with as many dimensions as the input")
        return x.alias()
    pairs = zip(removed(index.shape, axis) + index.shape, removed(target.shape, axis) + limits, strict=True)
    message = f"needs indices {{}} no larger than the source {{}}, nor outside dimension {axis} than the input {{}}"
    op.require(any_of(all_of(*(a <= b for a, b in pairs)), index.is_empty), message, index.shape, limits, x.shape)
    number = None if isinstance(source, Value) else scalar(op, source, x.dtype)
    positions = checked_positions(op, index, target.shape[axis], RuntimeError)
    targets = Targets(index.shape, lambda i: replaced(i, axis, positions[i]), positions.usable)
    element = source.__getitem__ if isinstance(source, Value) else lambda _: number
    return _like(
        x, targets.reduce(op, target, element, how, include_self) if how else targets.write(op, target, element)
    )


def _slices(x: Value, axis: int, positions: Positions) -> Targets:
    shape = replaced(x.shape, axis, positions.index.numel)
    return Targets(shape, lambda i: replaced(i, axis, positions[i[axis]]), positions.usable)


def _require_slices(op: Call, x: Value, axis: int, index: Value, source: Value, error: type[Exception]) -> None:
    """`source` has a slice of `x` for each index. `error` is for another number of them."""
    others = [removed(each.shape, axis) if each.rank else () for each in (x, source)]
    op.same_shape(others[0], others[1], "needs slices of one shape, but the input has {} and the source {}")
    count = with_an_axis(source).shape[axis]
    op.same_size(index.numel, count, "has {} indices for {} slices", error if source.rank else IndexError)


@lowers("index_add")
def index_add(op: Call, x: Value, dim: int, index: Value, source: Value, *, alpha: Term = 1) -> Value:
    target, axis = with_an_axis(x), x.axis(dim)
    _require_slices(op, x, axis, index, source, RuntimeError)
    factor = cast(scalar(op, alpha, x.dtype), x.dtype.computed_as)
    # Eager hands some cases to `scatter_add`, whose error is of another type.
    scatters = x.rank > 1 and axis in (0, x.rank - 1) and index.dtype is INT64 and op.guard(equal(alpha, 1))
    needed = x.rank < 2 or not_(x.is_empty)
    error = RuntimeError if scatters else IndexError
    positions = checked_positions(op, with_an_axis(index), target.shape[axis], error, needed=needed)
    added = with_an_axis(source)
    return _like(x, _slices(target, axis, positions).write(op, target, lambda i: added.read(i) * factor, "sum"))


@lowers("index_reduce")
def index_reduce(
    op: Call, x: Value, dim: int, index: Value, source: Value, how: str, *, include_self: Term = True
) -> Value:
    target, axis = with_an_axis(x), x.axis(dim)
    _require_slices(op, x, axis, index, source, RuntimeError)
    targets = _slices(target, axis, checked_positions(op, with_an_axis(index), target.shape[axis], IndexError))
    return _like(x, targets.reduce(op, target, with_an_axis(source).__getitem__, how, include_self))


def _slices_if_any(op: Call, x: Value, axis: int, index: Value, wraps: bool) -> Targets:
    """Eager looks at an index only when it writes an element."""
    needed = all_of(*(extent > 0 for extent in removed(x.shape, axis)))
    op.require(any_of(x.shape[axis] > 0, index.is_empty, not_(needed)), "cannot write to the empty shape {}", x.shape)
    positions = checked_positions(op, with_an_axis(index), x.shape[axis], IndexError, wraps=wraps, needed=needed)
    return _slices(x, axis, positions)


@lowers("index_copy")
def index_copy(op: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    target, axis = with_an_axis(x), x.axis(dim)
    _require_slices(op, x, axis, index, source, IndexError)
    targets = _slices_if_any(op, target, axis, index, wraps=False)
    return _like(x, targets.write(op, target, with_an_axis(source).__getitem__))


@lowers("index_fill")
def index_fill(op: Call, x: Value, dim: int, index: Value, value: Operand) -> Value:
    target, filler = with_an_axis(x), scalar(op, value, x.dtype)
    return _like(x, _slices_if_any(op, target, x.axis(dim), index, wraps=True).write(op, target, lambda _: filler))


@lowers("put")
def put(op: Call, x: Value, index: Value, source: Value, accumulate: Term = False) -> Value:
    op.same_size(index.numel, source.numel, "has {} indices for {} elements", IndexError)
    flat, index, source = (each.reshaped((each.numel,)) for each in (x, index, source))
    # A result that is reshaped is copied once more. Only an empty tensor has strides that cannot be divided by.
    target = x if x.rank > 1 and op.assume(not_(x.is_empty)) else flat
    positions = checked_positions(op, index, x.numel, IndexError, wraps=True)
    targets = Targets(index.shape, lambda i: unflat_index(positions[i], target.shape), positions.usable)
    result = targets.write(op, target, source.__getitem__, "sum" if op.pin(accumulate) else None)
    return result if target is x else result.reshaped(x.shape)


def running_count(op: Call, mask: Value) -> tuple[Value, Term]:
    """For each element of a mask, how many are set up to and with it in row-major order; and how many in all."""
    flat = mask.reshaped((mask.numel,))
    counts = scan(op, flat.shape, 0, lambda i: cast(flat.read(i, BOOL), INT64), add, INT64)
    return counts.reshaped(mask.shape), last_or_zero(counts)


@lowers("masked_scatter")
def masked_scatter(op: Call, x: Value, mask: Value, source: Value) -> Value:
    shape = x.shape if op.name.endswith("_") else broadcast_shape(op, x.shape, mask.shape)
    x, mask, flat = broadcast_to(op, x, shape), broadcast_to(op, mask, shape), source.reshaped((source.numel,))
    counts, total = running_count(op, mask)
    op.require(total <= cast(flat.numel, INT64), "has a source of {} elements, fewer than the mask sets", flat.numel)

    def element(*indices: Term) -> Term:
        count = cast(counts[indices], INDEX)
        return when(all_of(mask.read(indices, BOOL), count <= flat.numel), flat[count - 1], x[indices])

    return op.compute(shape, element, x.dtype)


def _through_view(op: Call, x: Value, source: Value, view_of: Callable[[Value], Value]) -> Value:
    result = x.copy()
    view = view_of(result)
    op.same_shape(view.shape, source.shape, "needs a source of shape {}, not {}")
    aliasing.write(op, view, source)
    return result


@lowers("slice_scatter")
def slice_scatter(op: Call, x: Value, source: Value, dim: int, *bounds: Term) -> Value:
    return _through_view(op, x, source, lambda base: views.slice_tensor(op, base, dim, *bounds))


@lowers("select_scatter")
def select_scatter(op: Call, x: Value, source: Value, dim: int, index: Term) -> Value:
    return _through_view(op, x, source, lambda base: views.select_int(op, base, dim, index))


@lowers("diagonal_scatter")
def diagonal_scatter(op: Call, x: Value, source: Value, offset: Term = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return _through_view(op, x, source, lambda base: views.diagonal(op, base, offset, dim1, dim2))


@lowers("fill_diagonal_")
def fill_diagonal(op: Call, x: Value, value: Term, wrap: Term = False) -> Value:
    if x.rank > 2:
        op.require(all_of(*(equal(n, x.shape[0]) for n in x.shape)), "needs sizes that are equal, not {}", x.shape)
    filler, wraps = scalar(op, value, x.dtype), op.pin(wrap) and x.rank == 2

    def element(row: Term, *others: Term) -> Term:
        # A tall matrix that wraps starts its diagonal again after a row without one.
        place = row % (x.shape[1] + 1) if wraps else row
        return select(all_of(*(equal(place, index) for index in others)), filler, x[(row, *others)])

    return op.compute(x.shape, element, x.dtype)


@lowers("as_strided_scatter")
def as_strided_scatter(op: Call, x: Value, source: Value, sizes: Shape, strides: Shape, offset: Term = None) -> Value:
    # Eager copies the whole storage of `x`, of which we may hold only a part.
    if not op.guard(all_of(x.is_dense(), equal(x.offset, 0))) or (x.to_storage is not None and x.position is None):
        raise Unsupported("as_strided_scatter into a view")

    def view_of(base: Value) -> Value:
        view = views.as_strided(op, base, sizes, strides, offset)
        aliasing.require_no_overlap(op, view, [])
        return view

    return _through_view(op, x, source, view_of)


@lowers("max_unpool2d", "max_unpool3d")
def max_unpool(op: Call, x: Value, index: Value, sizes: Shape, *_: Shape) -> Value:
    op.same_shape(x.shape, index.shape, "needs an input {} and indices {} of one shape")
    op.require(all_of(*(n > 0 for n in x.shape[1:])), "allows only the batch of {} to be empty", x.shape)
    op.require(all_of(*(n >= 0 for n in sizes)), "needs an output size of at least 0, not {}", sizes)
    outer, sizes = x.shape[: -len(sizes)], as_shape(sizes)
    positions = checked_positions(op, index, math.prod(sizes), RuntimeError)
    targets = Targets(x.shape, lambda i: (*i[: len(outer)], positions[i]), positions.usable)
    zeros = op.compute((*outer, math.prod(sizes)), lambda *_: 0, x.dtype)
    return targets.write(op, zeros, x.__getitem__).reshaped(outer + sizes)
