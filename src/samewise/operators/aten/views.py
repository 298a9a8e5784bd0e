"""Operators that rearrange a tensor without computing: their results may share its memory."""

from __future__ import annotations

import math
from typing import Any

from samewise.errors import Unsupported
from samewise.ir.dtypes import INDEX
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, lowest
from samewise.ir.rewriting import symbols, walk
from samewise.ir.scalars import all_of, any_of, clamp, equal, maximum, minimum, not_, select, unequal
from samewise.ir.trace import Named
from samewise.operators.aliasing import settle, settle_strides, view_or_copy
from samewise.operators.broadcasting import broadcast_shape, broadcast_to
from samewise.operators.call import Call
from samewise.operators.python import in_format, memory_order
from samewise.operators.registry import lowers
from samewise.operators.values import Value, as_shape, dense_strides, removed, replaced


@lowers("alias", "detach", "lift_fresh", "lift_fresh_copy", "clone", "alias_copy", "detach_copy", "positive")
@lowers("resolve_conj", "resolve_neg", "conj", "conj_physical", "real")
def alias(op: Call, x: Value, **options: Any) -> Value:
    return in_format(x.alias(), x, options.get("memory_format"))


@lowers("contiguous")
def contiguous(op: Call, x: Value, *, memory_format: Named | None = None) -> Value:
    order = memory_order(memory_format, x.rank)
    return view_or_copy(x, lambda: x.is_dense(order), order)


def resolved_shape(op: Call, sizes: Shape, numel: Term) -> Shape:
    """The shape that `sizes` asks for, in which one may be -1."""
    invalid = "cannot give shape {} to a tensor of {} elements"
    inferred = [k for k, size in enumerate(sizes) if lowest(size) < 0 and op.guard(equal(size, -1))]
    op.require(len(inferred) < 2, invalid, sizes, numel)
    given = removed(sizes, inferred[0]) if inferred else sizes
    op.require(all_of(*(size >= 0 for size in given)), invalid, sizes, numel)
    known = math.prod(as_shape(given))
    if not inferred:
        op.require(equal(known, numel), invalid, sizes, numel)
        return as_shape(sizes)
    op.require(
        all_of(*(size > 0 for size in given), equal(numel % known if known != 0 else 0, 0)), invalid, sizes, numel
    )
    return as_shape(replaced(sizes, inferred[0], _steady(op, numel // known)))


def _steady(op: Call, size: Term) -> Term:
    """`size` as a number, if it seems to be one that the algebra cannot see, like `h * 8 // (h // 8)`.

    A model that cuts an image into windows makes many such, and each index into them would take a division.
    """
    if not any(node.op == "floordiv" and isinstance(node.args[1], Expr) for node in walk([size])):
        return size
    example = {each: op.hint(each) for each in symbols(size)}
    others = (Evaluator({**example, each: value * times}) for each, value in example.items() for times in (2, 3))
    value = op.hint(size)
    is_steady = all(each.dtype is INDEX for each in example) and all(other(size) == value for other in others)
    return value if is_steady and value > 0 and op.assume(equal(size, value)) else size


def is_viewable(x: Value, shape: Shape) -> Term:
    """Whether strides can describe `x` in that shape: wherever its memory jumps, the new shape must have a seam."""
    dense = x.is_dense()
    if dense is True:
        return True
    seams = [math.prod(shape[k:]) for k in range(len(shape) + 1)]
    conditions = []
    continued: Term = 0
    inner: Term = 1
    for extent, stride in zip(reversed(x.shape), reversed(x.strides), strict=True):
        conditions.append(any_of(equal(extent, 1), equal(stride, continued), *(equal(inner, seam) for seam in seams)))
        continued, inner = select(equal(extent, 1), continued, stride * extent), inner * extent
    return any_of(all_of(*conditions), x.is_empty)


@lowers("view.default", "_unsafe_view")
def view(op: Call, x: Value, sizes: Shape) -> Value:
    shape = resolved_shape(op, sizes, x.numel)
    settle_strides(op, x)
    message = "cannot give shape {} to a tensor of shape {} and strides {} without copying: use reshape"
    op.require(is_viewable(x, shape), message, shape, x.shape, x.strides)
    return x.reshaped(shape)


@lowers("reshape")
def reshape(op: Call, x: Value, sizes: Shape) -> Value:
    shape = resolved_shape(op, sizes, x.numel)
    return view_or_copy(x.reshaped(shape), lambda: is_viewable(x, shape))


@lowers("view_copy.default", "_reshape_copy")
def view_copy(op: Call, x: Value, sizes: Shape) -> Value:
    return x.reshaped(resolved_shape(op, sizes, x.numel))


@lowers("view_as")
def view_as(op: Call, x: Value, other: Value) -> Value:
    return view(op, x, other.shape)


@lowers("reshape_as")
def reshape_as(op: Call, x: Value, other: Value) -> Value:
    return reshape(op, x, other.shape)


@lowers("flatten.using_ints")
def flatten(op: Call, x: Value, start: int = 0, end: int = -1) -> Value:
    start, end = x.axis(start), x.axis(end) + 1
    return reshape(op, x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


@lowers("ravel")
def ravel(op: Call, x: Value) -> Value:
    return view_or_copy(x.reshaped((x.numel,)), x.is_dense)


@lowers("unflatten.int")
def unflatten(op: Call, x: Value, dim: int, sizes: Shape) -> Value:
    axis = x.axis(dim)
    return x.reshaped((*x.shape[:axis], *resolved_shape(op, sizes, x.shape[axis]), *x.shape[axis + 1 :]))


@lowers("permute", "permute_copy")
def permute(op: Call, x: Value, dims: tuple[int, ...]) -> Value:
    return x.permuted(map(x.axis, dims))


@lowers("transpose.int", "transpose_copy.int", "swapaxes", "swapdims")
def transpose(op: Call, x: Value, first: int, second: int) -> Value:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.permuted(swap.get(k, k) for k in range(x.rank))


@lowers("t", "t_copy", "numpy_T", "matrix_H")
def reverse_axes(op: Call, x: Value) -> Value:
    return x.permuted(reversed(range(x.rank)))


@lowers("mT", "mH", "adjoint")
def transpose_matrices(op: Call, x: Value) -> Value:
    return transpose(op, x, -2, -1)


@lowers("movedim", "moveaxis")
def movedim(op: Call, x: Value, source: int | tuple[int, ...], destination: int | tuple[int, ...]) -> Value:
    sources, destinations = ([x.axis(k) for k in (d if isinstance(d, tuple) else (d,))] for d in (source, destination))
    placed = dict(zip(destinations, sources, strict=True))
    others = (k for k in range(x.rank) if k not in sources)
    return x.permuted([placed[k] if k in placed else next(others) for k in range(x.rank)])


@lowers("unsqueeze", "unsqueeze_copy")
def unsqueeze(op: Call, x: Value, dim: int) -> Value:
    return x.unsqueezed(dim)


@lowers("squeeze", "squeeze_copy")
def squeeze(op: Call, x: Value, dims: int | tuple[int, ...] | None = None) -> Value:
    chosen = range(x.rank) if dims is None else map(x.axis, dims if isinstance(dims, tuple) else (dims,))
    result = x.alias()
    for axis in sorted(chosen, reverse=True) if x.rank else ():
        may_stay = op.number in op.builder.blind_squeezes and op.hint(x.shape[axis]) != 1
        if not may_stay and op.guard(equal(x.shape[axis], 1)):
            result = result.selected(axis, 0)
    return result


@lowers("atleast_1d", "atleast_2d", "atleast_3d")
def atleast(op: Call, x: Value | tuple[Value, ...]) -> Any:
    if isinstance(x, tuple):
        return [atleast(op, each) for each in x]
    x = x.alias()
    while x.rank < int(op.name[-2]):
        x = x.unsqueezed(2 if x.rank == 2 else 0)
    return x


@lowers("expand", "expand_copy", "broadcast_to")
def expand(op: Call, x: Value, sizes: Shape, *, implicit: bool = False) -> Value:
    kept = (None,) * (len(sizes) - x.rank) + x.shape
    shape = []
    for size, own in zip(sizes, kept, strict=True):
        if own is not None and lowest(size) < 0 and not op.assume(size >= 0):
            size = select(equal(size, -1), own, size)
        op.require(size >= 0, "cannot expand shape {} to {}", x.shape, sizes)
        shape.append(size)
    return broadcast_to(op, x, as_shape(shape))


@lowers("expand_as")
def expand_as(op: Call, x: Value, other: Value) -> Value:
    return broadcast_to(op, x, other.shape)


@lowers("broadcast_tensors")
def broadcast_tensors(op: Call, tensors: tuple[Value, ...]) -> list[Value]:
    shape = broadcast_shape(op, *(x.shape for x in tensors))
    return [broadcast_to(op, x, shape) for x in tensors]


@lowers("meshgrid")
def meshgrid(op: Call, tensors: tuple[Value, ...], *, indexing: str = "ij") -> list[Value]:
    places = list(range(len(tensors)))
    if indexing == "xy":
        places[:2] = places[1::-1]
    shape = [tensors[k].numel for k in places]
    return [x.view(shape, lambda i, k=k, x=x: (i[k],) * x.rank) for k, x in zip(places, tensors, strict=True)]  # type: ignore[misc]


def from_end(op: Call, index: Term, extent: Term) -> Term:
    """An index that counts from the end if it is negative."""
    return index if op.assume(index >= 0) else select(index < 0, index + extent, index)


@lowers("select.int", "select_copy.int")
def select_int(op: Call, x: Value, dim: int, index: Term) -> Value:
    extent = x.shape[dim]
    message = f"index {{}} is out of range for dimension {dim} of shape {{}}"
    op.require(all_of(index >= -extent, index < extent), message, index, x.shape, error=IndexError)
    return x.selected(x.axis(dim), from_end(op, index, extent))


@lowers("slice.Tensor", "slice_copy.Tensor")
def slice_tensor(op: Call, x: Value, dim: int = 0, start: Term = None, end: Term = None, step: Term = 1) -> Value:
    op.require(step > 0, "needs a positive step, not {}", step)
    extent, step = x.shape[dim], maximum(step, 1)

    def bound(index: Term, default: Term) -> Term:
        if index is None:
            return default
        if isinstance(index, int) and index >= 2**62:
            return extent
        index = from_end(op, index, extent)
        # A table that is cut to the length of the input is nearly always long enough.
        return (
            index
            if not isinstance(index, int) and op.assume(all_of(index >= 0, index <= extent))
            else clamp(index, 0, extent)
        )

    first = bound(start, 0)
    return x.sliced(x.axis(dim), first, maximum((bound(end, extent) - first + step - 1) // step, 0), step)


@lowers("narrow", "narrow_copy")
def narrow(op: Call, x: Value, dim: int, start: Term | Value, length: Term) -> Value:
    if isinstance(start, Value):
        start = op.read(start[()], 0, "start", low=-1)  # The trace does not tell its value, and no shape depends on it.
    extent = x.shape[dim]
    op.require(length >= 0, "needs a length of at least 0, not {}", length)
    op.require(
        all_of(start >= -extent, start <= extent), "cannot start at {} in {} elements", start, extent, error=IndexError
    )
    start = from_end(op, start, extent)
    op.require(start + length <= extent, "cannot take {} elements from {} on, of {}", length, start, extent)
    return x.sliced(x.axis(dim), start, length)


@lowers("split_with_sizes", "split_with_sizes_copy", "unsafe_split_with_sizes", "split.sizes")
def split_with_sizes(op: Call, x: Value, sizes: Shape, dim: int = 0) -> list[Value]:
    fits = all_of(*(size >= 0 for size in sizes), equal(sum(sizes), x.shape[dim]))
    op.require(fits, "cannot split {} elements into {}", x.shape[dim], sizes)
    return [x.sliced(x.axis(dim), sum(sizes[:k]), size) for k, size in enumerate(sizes)]


def _pieces(op: Call, x: Value, size: Term, count: Term, dim: int) -> list[Value]:
    count = op.unrolled(count)
    extent = x.shape[dim]
    last = size if op.assume(equal(extent, size * count)) else extent - size * (count - 1)
    return [x.sliced(x.axis(dim), size * k, size if k < count - 1 else last) for k in range(count)]


@lowers("split.Tensor", "split_copy.Tensor", "unsafe_split")
def split(op: Call, x: Value, size: Term, dim: int = 0) -> list[Value]:
    extent = x.shape[dim]
    op.require(any_of(size > 0, all_of(equal(size, 0), equal(extent, 0))), "cannot make pieces of size {}", size)
    size = maximum(size, 0)
    return _pieces(op, x, size, maximum((extent + size - 1) // maximum(size, 1), 1), dim)


@lowers("chunk", "unsafe_chunk")
def chunk(op: Call, x: Value, chunks: int, dim: int = 0) -> list[Value]:
    extent, chunks = x.shape[dim], op.pin(chunks)
    size = (extent + chunks - 1) // chunks
    return _pieces(op, x, size, select(equal(extent, 0), chunks, (extent + size - 1) // maximum(size, 1)), dim)


@lowers("tensor_split.sections", "tensor_split.indices")
def tensor_split(op: Call, x: Value, cuts: Term | Shape, dim: int = 0) -> list[Value]:
    if isinstance(cuts, tuple):
        return [slice_tensor(op, x, dim, start, end) for start, end in zip((0, *cuts), (*cuts, None), strict=True)]
    count = op.unrolled(cuts)
    size, longer = x.shape[dim] // count, x.shape[dim] % count
    return [x.sliced(x.axis(dim), size * k + minimum(longer, k), size + select(longer > k, 1, 0)) for k in range(count)]


@lowers("hsplit", "vsplit", "dsplit")
def split_along(op: Call, x: Value, cuts: Term | Shape) -> list[Value]:
    dim = {"hsplit": min(1, x.rank - 1), "vsplit": 0, "dsplit": 2}[op.name]
    if not isinstance(cuts, tuple):
        op.require(
            equal(x.shape[dim] % op.pin(cuts), 0), "cannot split {} elements into {} equal parts", x.shape[dim], cuts
        )
    return tensor_split(op, x, cuts, dim)


@lowers("unbind.int", "unbind_copy.int")
def unbind(op: Call, x: Value, dim: int = 0) -> list[Value]:
    return [x.selected(x.axis(dim), k) for k in range(op.unrolled(x.shape[dim]))]


@lowers("diagonal.default", "diagonal_copy")
def diagonal(op: Call, x: Value, offset: Term = 0, dim1: int = 0, dim2: int = 1) -> Value:
    first, second = x.axis(dim1), x.axis(dim2)
    others = [k for k in range(x.rank) if k not in (first, second)]
    down, across = maximum(-offset, 0), maximum(offset, 0)
    length = minimum(x.shape[first] - down, x.shape[second] - across)
    return x.permuted([*others, first, second]).view(
        (*(x.shape[k] for k in others), length),
        lambda i: (*i[:-1], i[-1] + down, i[-1] + across),
        lambda i: (equal(i[-2] - down, i[-1] - across), (*i[:-2], i[-2] - down)),
    )


@lowers("linalg_diagonal")
def linalg_diagonal(op: Call, x: Value, *, offset: Term = 0, dim1: int = -2, dim2: int = -1) -> Value:
    return diagonal(op, x, offset, dim1, dim2)


@lowers("unfold", "unfold_copy")
def unfold(op: Call, x: Value, dim: int, size: Term, step: Term) -> Value:
    extent = x.shape[dim] if x.rank else 1
    op.require(all_of(size >= 0, size <= extent, step > 0), "cannot take windows of {} from {} elements", size, extent)
    if not x.rank:
        return x.view((size,), lambda _: ())
    shape = (*replaced(x.shape, dim, (extent - size) // maximum(step, 1) + 1), size)
    return x.view(shape, lambda i: replaced(i[:-1], dim, i[x.axis(dim)] * step + i[-1]))


@lowers("as_strided", "as_strided_copy")
def as_strided(op: Call, x: Value, sizes: Shape, strides: Shape, offset: Term | None = None) -> Value:
    """Only within what we hold of the storage: of an argument, that is what the argument itself spans."""
    settle(op, x.links)
    settle_strides(op, x)
    if x.position is not None and offset is not None:
        raise Unsupported("as_strided counts from the start of an argument's storage")
    memory = x.storage.in_memory_order().retyped(x.dtype)
    if x.position is not None and x.to_storage is None and x.strides != dense_strides(x.shape):
        raise Unsupported("as_strided of a weight that is not contiguous")
    start = x.offset if offset is None else offset
    op.require(all_of(start >= 0, *(each >= 0 for each in (*sizes, *strides))), "needs sizes and strides of at least 0")
    last = start + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    within = any_of(not_(all_of(*(unequal(size, 0) for size in sizes))), last < memory.numel)
    if x.position is None:
        op.require(within, "reaches element {} of a storage of {}", last, memory.numel)
    elif not op.guard(within):
        raise Unsupported("as_strided reaches beyond its argument")
    result = memory.reshaped((memory.numel,)).view(
        sizes, lambda i: (start + sum(index * stride for index, stride in zip(i, strides, strict=True)),)
    )
    result.root, result.links, result.position = x.root, x.links, x.position
    result.layout = lambda: (tuple(strides), start)
    return result
