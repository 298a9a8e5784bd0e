"""Operators that look values up in a sequence, a set or a row of bins."""

from __future__ import annotations

from samewise.errors import Unsupported
from samewise.ir.dtypes import FLOAT64, INDEX, INT32, INT64, DType
from samewise.ir.elements import reduce, when
from samewise.ir.expr import Shape, Term, highest
from samewise.ir.scalars import (
    all_of,
    any_of,
    bitwise,
    cast,
    clamp,
    equal,
    inside,
    is_finite,
    is_nan,
    maximum,
    not_,
    select,
)
from samewise.operators.aten.reductions import elements_as
from samewise.operators.aten.sorting import sort_key, sorted_rows
from samewise.operators.broadcasting import Operand, result_type
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value

_LENGTH_BITS = 31  # Both ends of the range that is left to search share one int64.
_MOST_COMPARISONS = 64  # A longer set is sorted and bisected.


def _as_tensor(op: Call, x: Operand, dtype: DType) -> Value:
    return x if isinstance(x, Value) else op.compute((), lambda: x, dtype)


@lowers("searchsorted")
def searchsorted(
    op: Call,
    sequence: Value,
    wanted: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """Eager's bisection step for step, so that NaNs and a sequence out of order give its answer too."""
    dtype = result_type(sequence, wanted)
    x, length = _as_tensor(op, wanted, dtype), sequence.shape[-1]
    if sorter is not None:
        op.same_shape(sequence.shape, sorter.shape, "has a sequence of shape {} and a sorter of shape {}")
        op.require_all(sorter.shape, lambda *i: inside(sorter.read(i, INDEX), length), "has a sorter out of range")
    if sequence.rank > 1:
        op.same_shape(sequence.shape[:-1], x.shape[:-1], "has sequences in a batch of {} and values in one of {}")
    if not op.guard(length < 2**_LENGTH_BITS):
        raise Unsupported("searchsorted in a sequence of 2**31 elements or more")
    read, value = elements_as(sequence, dtype), elements_as(x, dtype)

    def step(ranges: Value, *indices: Term) -> tuple[Shape, Term, Term]:
        at = indices[:-1]
        row = at[: sequence.rank - 1]
        start, end = bitwise("shift_right", ranges[at], _LENGTH_BITS), ranges[at] & (2**_LENGTH_BITS - 1)
        middle = start + bitwise("shift_right", end - start, 1)
        place = clamp(cast(middle, INDEX), 0, maximum(length - 1, 0))
        if sorter is not None:
            place = clamp(sorter.read((*row, place), INDEX), 0, maximum(length - 1, 0))
        found = cast(read((*row, place)), FLOAT64 if dtype.is_float else INT64)
        sought = cast(value(at), FLOAT64 if dtype.is_float else INT64)
        is_left = found > sought if right or side == "right" else found >= sought
        halved = select(is_left, start * 2**_LENGTH_BITS + middle, (middle + 1) * 2**_LENGTH_BITS + end)
        return at, select(start < end, halved, ranges[at]), True

    bits = min(highest(length).bit_length(), _LENGTH_BITS)
    steps = sum(select(length >= 2**k, 1, 0) for k in range(bits))
    ranges = op.update(op.compute(x.shape, lambda *_: length, INT64), (*x.shape, steps), step)
    starts = op.compute(x.shape, lambda *i: bitwise("shift_right", ranges[i], _LENGTH_BITS), INT64)
    return op.compute(x.shape, lambda *i: clamp(starts[i], 0, cast(length, INT64)), INT32 if out_int32 else INT64)


@lowers("bucketize")
def bucketize(op: Call, x: Operand, boundaries: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    return searchsorted(op, boundaries, x, out_int32=out_int32, right=right)


@lowers("isin")
def isin(op: Call, elements: Operand, tests: Operand, *, assume_unique: bool = False, invert: bool = False) -> Value:
    dtype = result_type(elements, tests)
    x, among = _as_tensor(op, elements, dtype), _as_tensor(op, tests, dtype)
    among = among.reshaped((among.numel,))
    wanted, offered = elements_as(x, dtype), elements_as(among, dtype)
    if highest(among.numel) <= _MOST_COMPARISONS:
        found = op.compute(x.shape, lambda *i: reduce("max", among.shape, lambda k: equal(wanted(i), offered((k,)))))
    else:
        keys, _ = sorted_rows(op, op.compute(among.shape, lambda k: sort_key(offered((k,))), INT64))
        places = searchsorted(op, keys, op.compute(x.shape, lambda *i: sort_key(wanted(i)), INT64))

        def is_there(*i: Term) -> Term:
            place = places.read(i, INDEX)
            return when(place < among.numel, equal(keys[place], sort_key(wanted(i))) & not_(is_nan(wanted(i))), False)

        found = op.compute(x.shape, is_there)
    return op.compute(x.shape, lambda *i: not_(found[i]) if invert else found[i])


@lowers("histc")
def histc(op: Call, x: Value, bins: int = 100, low: Term = 0, high: Term = 0) -> Value:
    if x.dtype.is_half:
        raise Unsupported("histc of 16-bit floats")
    low, high = cast(low, FLOAT64), cast(high, FLOAT64)

    def edge(k: Term) -> Term:
        """Equal limits ask for those of the data, which are moved apart if they are equal too."""
        ends = [low, high]
        if (from_data := all_of(equal(low, high), not_(x.is_empty))) is not False:
            extremes = (cast(reduce(kind, x.shape, lambda *i: x[i]), FLOAT64) for kind in ("min", "max"))
            ends = [select(from_data, found, given) for found, given in zip(extremes, ends, strict=True)]
        margin = select(equal(*ends), 1.0, 0.0)
        return select(k < 1, ends[0] - margin, ends[1] + margin)

    edges = op.compute((2,), edge, FLOAT64)
    ordered = all_of(is_finite(edges[0]), is_finite(edges[1]), edges[0] < edges[1])
    op.require(ordered, "needs a finite range whose maximum is above its minimum")
    left, right = edges.read((0,), x.dtype), edges.read((1,), x.dtype)

    def step(counts: Value, *i: Term) -> tuple[Shape, Term, Term]:
        place = clamp(cast((x[i] - left) * bins / (right - left), INDEX), 0, bins - 1)
        return (place,), counts[place] + 1.0, all_of(x[i] >= left, x[i] <= right)

    return op.update(op.compute((bins,), lambda _: 0.0, x.dtype), x.shape, step)


@lowers("bincount")
def bincount(op: Call, x: Value, weights: Value | None = None, minlength: Term = 0) -> Value:
    op.require(minlength >= 0, "needs a minlength of at least 0, not {}", minlength)
    if weights is not None:
        if op.guard(x.is_empty):  # Eager ignores the weights then, and so returns integers.
            return op.compute((minlength,), lambda _: 0)
        op.same_shape(weights.shape, x.shape, "has weights of shape {} for an input of shape {}")
    op.require_all(x.shape, lambda k: x[k] >= 0, "cannot count a negative number")
    largest = reduce("max", x.shape, lambda k: x.read((k,), INT64))
    op.require(any_of(x.is_empty, largest < INT64.highest), "cannot make that many bins")
    example = op.examples[0].shape[0] if op.examples else 0
    bins = op.read(maximum(maximum(largest, -1) + 1, cast(minlength, INT64)), example)

    def step(counts: Value, k: Term) -> tuple[Shape, Term, Term]:
        place = x.read((k,), INDEX)
        return (place,), counts[place] + (1 if weights is None else weights.read((k,), op.dtype)), inside(place, bins)

    return op.update(op.compute((bins,), lambda _: 0), x.shape, step)
