"""Operators whose results have a size that depends on the data."""

from __future__ import annotations

from samewise.ir.dtypes import BOOL, FLOAT64, INDEX, INT64
from samewise.ir.elements import when
from samewise.ir.expr import Shape, Term, axes
from samewise.ir.scalars import add, all_of, bitcast, cast, clamp, equal, floor, inside, maximum, select
from samewise.operators.aten.scans import last_or_zero, scan
from samewise.operators.broadcasting import broadcast_shape, broadcast_to
from samewise.operators.call import Call
from samewise.operators.hits import Hits
from samewise.operators.registry import lowers
from samewise.operators.values import Value, replaced

# The float64 from which on the last bit is worth 1, and its bits. AVX2 has no other way between int64 and float64.
_UNITS, _UNITS_BITS = 2.0**52, 0x433 << 52


def traced_size(op: Call, axis: int = 0) -> int:
    """A size of eager's first result. There is none if eager raised, and any will do."""
    return op.examples[0].shape[axis] if op.examples else 0


def nonzero_positions(op: Call, x: Value, example: int) -> Value:
    """The row-major positions of the elements that are not zero, of which the traced run had `example`.

    One mask gives one size, however often it is used, so that what it selects is known to line up.
    """
    key = x.shape, x.read(axes(x.shape), BOOL), example
    if key not in op.builder.selections:
        hits = Hits(op, x)
        op.builder.selections[key] = hits.positions(op.read(hits.total, example))
    return op.builder.selections[key].copy()


def coordinates(position: Term, shape: Shape) -> Shape:
    """The index at a row-major position that is in bounds, in a form whose range shows that.

    It divides in float64, which is exact for any position, since vectors cannot divide integers.
    """
    indices: Shape = (cast(position, INDEX),) * len(shape)
    if len(shape) > 1:
        rest, digits = bitcast(cast(position, INT64) | _UNITS_BITS, FLOAT64) - _UNITS, []
        for extent in (cast(maximum(each, 1), FLOAT64) for each in shape[:0:-1]):
            quotient = floor(rest / extent)
            digits.append(rest - quotient * extent)
            rest = quotient
        indices = tuple(cast(bitcast(each + _UNITS, INT64) - _UNITS_BITS, INDEX) for each in (rest, *digits[::-1]))
    return tuple(clamp(index, 0, maximum(extent - 1, 0)) for index, extent in zip(indices, shape, strict=True))


def nonzero(op: Call, x: Value, example: int) -> list[Value]:
    """For each axis of `x`, the int64 indices of its elements that are not zero. All are in bounds."""
    found = nonzero_positions(op, x, example)
    return [
        op.compute(found.shape, lambda k, axis=axis: coordinates(found[k], x.shape)[axis], INT64)
        for axis in range(x.rank)
    ]


def _coordinate(found: Value, k: Term, shape: Shape, axis: Term) -> Term:
    """Masked like a concatenation, so that each axis gets a kernel of its own."""
    chosen: Term = 0
    for own, index in enumerate(coordinates(found[k], shape)):
        chosen = when(all_of(axis >= own, axis <= own), index, chosen)
    return chosen


@lowers("nonzero", "argwhere")
def argwhere(op: Call, x: Value) -> Value:
    found = nonzero_positions(op, x, traced_size(op))
    positions = op.compute((*found.shape, x.rank), lambda k, axis: _coordinate(found, k, x.shape, axis))
    return positions.laid_out((1, 0))


@lowers("nonzero_numpy", "where.default")
def nonzero_tuple(op: Call, x: Value) -> list[Value]:
    return nonzero(op, x if x.rank else x.unsqueezed(0), traced_size(op))


@lowers("masked_select")
def masked_select(op: Call, x: Value, mask: Value) -> Value:
    shape = broadcast_shape(op, x.shape, mask.shape)
    x, found = broadcast_to(op, x, shape), nonzero_positions(op, broadcast_to(op, mask, shape), traced_size(op))
    return op.compute(found.shape, lambda k: x[coordinates(found[k], shape)])


@lowers("nonzero_static")
def nonzero_static(op: Call, x: Value, *, size: Term, fill_value: int = -1) -> Value:
    op.require(size >= 0, "needs a size of at least 0, not {}", size)
    hits = Hits(op, x)
    found = hits.positions(size)

    def element(row: Term, axis: Term) -> Term:
        index = cast(_coordinate(found, row, x.shape, axis), INT64)
        return select(cast(row, INT64) < hits.total, index, cast(fill_value, INT64))

    return op.compute((size, x.rank), element)


@lowers("repeat_interleave.Tensor")
def repeated_positions(op: Call, repeats: Value, *, output_size: Term = None, axis: int = 0) -> Value:
    """Each position of `repeats` as often as it says. They make up `axis` of eager's result."""
    (length,) = repeats.shape
    op.require_all((length,), lambda k: repeats[k] >= 0, "cannot repeat an element a negative number of times")
    ends = scan(op, (length,), 0, lambda i: maximum(repeats.read(i, INT64), 0), add, INT64)
    if output_size is None:
        total = op.read(maximum(last_or_zero(ends), 0), traced_size(op, axis))
    else:
        total = select(length > 0, output_size, 0)
        op.require(total >= 0, "needs an output_size of at least 0, not {}", total)
        op.require(equal(last_or_zero(ends), cast(total, INT64)), "does not give its output_size of {}", total)

    def mark(_: Value, k: Term) -> tuple[Shape, Term, Term]:
        start = cast(ends[k] - repeats.read((k,), INT64), INDEX)
        return (start,), k, all_of(repeats[k] > 0, inside(start, total))

    starts = op.update(op.compute((total,), lambda _: 0, INT64), (length,), mark)
    found = scan(op, starts.shape, 0, starts.__getitem__, maximum, INT64)
    return op.compute(found.shape, lambda k: coordinates(found[k], (length,))[0], repeats.dtype)


@lowers("repeat_interleave.self_Tensor", "repeat_interleave.self_int")
def repeat_interleave(
    op: Call, x: Value, repeats: Value | Term, dim: int | None = None, *, output_size: Term = None
) -> Value:
    x, axis = (x.reshaped((x.numel,)), 0) if dim is None else (x, x.axis(dim))
    if isinstance(repeats, Value):
        positions = repeated_positions(
            op, broadcast_to(op, repeats, (x.shape[axis],)), output_size=output_size, axis=axis
        )
        shape = replaced(x.shape, axis, positions.shape[0])
        return op.compute(shape, lambda *i: x[replaced(i, axis, positions.read((i[axis],), INDEX))])
    op.require(repeats >= 0, "cannot repeat an element {} times", repeats)
    length = x.shape[axis] * maximum(repeats, 0)
    if output_size is not None:
        op.same_size(length, output_size, "gives {} elements, and its output_size is {}")
    return op.compute(replaced(x.shape, axis, length), lambda *i: x[replaced(i, axis, i[axis] // maximum(repeats, 1))])
