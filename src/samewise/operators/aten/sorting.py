"""Operators that put elements in order, or pick them by their rank."""

from __future__ import annotations

import math
from collections.abc import Callable

from samewise.errors import Unsupported
from samewise.ir.dtypes import FLOAT32, INDEX, INT32, INT64
from samewise.ir.elements import reduce, when
from samewise.ir.expr import Shape, Term, dtype_of
from samewise.ir.scalars import (
    absolute,
    all_of,
    bitcast,
    call,
    cast,
    ceil,
    clamp,
    equal,
    fma,
    is_nan,
    maximum,
    not_,
    select,
)
from samewise.operators.aten.reductions import Reduction
from samewise.operators.aten.scans import scan
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value


def sort_key(element: Term) -> Term:
    """An int64 in the order in which eager sorts: the two zeros tie, and every NaN ties above infinity."""
    dtype = dtype_of(element)
    if not dtype.is_float:
        return cast(element, INT64)
    whole = INT32 if dtype is FLOAT32 else INT64
    magnitude = bitcast(absolute(element), whole)
    return cast(select(is_nan(element), whole.highest, select(element < 0, -magnitude, magnitude)), INT64)


def sorted_rows(op: Call, rows: Value, descending: bool = False, count: Term | None = None) -> tuple[Value, Value]:
    """The elements of the last axis in stable order, or the first `count` of them, and where each was."""
    keys = op.compute(
        rows.shape, lambda *i: -1 - sort_key(rows.read(i)) if descending else sort_key(rows.read(i)), INT64
    )
    order = op.sort(keys, count)
    return op.compute(order.shape, lambda *i: rows[(*i[:-1], order.read(i, INDEX))], rows.dtype), order


def assume_no_nan(op: Call, x: Value) -> None:
    """For the operators that eager sorts with a bare `<`: where NaNs end up then depends on each step of its sort."""
    if x.dtype.is_float:
        if op.builder.general:
            raise Unsupported(f"{op.name} of values that may be NaN")
        op.assume_all(x.shape, lambda *i: not_(is_nan(x.read(i))))


def _rows(x: Value, dim: int) -> Value:
    return x.moved(dim, -1) if x.rank else x.unsqueezed(0)


def _restored(rows: Value, x: Value, dim: int) -> Value:
    return rows.moved(-1, dim) if x.rank else rows.selected(0, 0)


@lowers("sort.default", "sort.stable", "sort.values", "sort.values_stable")
def sort(op: Call, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> list[Value]:
    return [_restored(each, x, dim).laid_out_like(x) for each in sorted_rows(op, _rows(x, dim), descending)]


@lowers("argsort")
def argsort(op: Call, x: Value, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Value:
    return sort(op, x, dim, descending)[1]


@lowers("msort")
def msort(op: Call, x: Value) -> Value:
    return sort(op, x, 0)[0]


@lowers("topk")
def topk(op: Call, x: Value, k: Term, dim: int = -1, largest: bool = True, _sorted: bool = True) -> list[Value]:
    rows = _rows(x, dim)
    op.require(all_of(k >= 0, k <= rows.shape[-1]), "cannot take {} of {} elements", k, rows.shape[-1])
    return [_restored(each, x, dim) for each in sorted_rows(op, rows, largest, k if x.rank else 1)]


def _filled_rows(op: Call, x: Value, dim: int) -> Value:
    Reduction(x.shape, dim).require_elements(op)
    return _rows(x, dim)


def _at_rank(
    op: Call, x: Value, dim: int, keepdim: bool, ordered: tuple[Value, Value], rank: Callable[[Shape], Term]
) -> list[Value]:
    """Of each sorted row, the element at `rank(row)` and where it was."""
    rows = ordered[0].shape[:-1]
    ranks = op.compute(rows, lambda *row: rank(row), INT64)
    picked = [
        op.compute(rows, lambda *row, each=each: each[(*row, ranks.read(row, INDEX))], each.dtype) for each in ordered
    ]
    return [each.unsqueezed(x.axis(dim)) for each in picked] if keepdim and x.rank else picked


@lowers("kthvalue")
def kthvalue(op: Call, x: Value, k: Term, dim: int = -1, keepdim: bool = False) -> list[Value]:
    rows = _filled_rows(op, x, dim)
    op.require(all_of(k >= 1, k <= rows.shape[-1]), "has no element number {} among {}", k, rows.shape[-1])
    return _at_rank(op, x, dim, keepdim, sorted_rows(op, rows, count=k), lambda _: k - 1)


def _numbers(rows: Value, row: Shape) -> Term:
    """How many elements of a row are not NaN."""
    if not rows.dtype.is_float:
        return cast(rows.shape[-1], INT64)
    return reduce("sum", rows.shape[-1:], lambda k: cast(not_(is_nan(rows.read((*row, k)))), INT64))


def _median_rank(op: Call, rows: Value, row: Shape) -> Term:
    """The lower of the two in the middle. The NaNs are sorted last, and `median` takes the first of them."""
    numbers, length = _numbers(rows, row), cast(rows.shape[-1], INT64)
    if op.name == "nanmedian":
        return (select(numbers > 0, numbers, length) - 1) // 2
    return select(numbers < length, numbers, (length - 1) // 2)


@lowers("median", "nanmedian")
def median(op: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value | list[Value]:
    if dim is not None:
        rows = _filled_rows(op, x, dim)
        return _at_rank(op, x, dim, keepdim, sorted_rows(op, rows), lambda row: _median_rank(op, rows, row))
    if not x.dtype.is_float and not op.guard(not_(x.is_empty)):
        raise Unsupported("the median of no integers is a NaN cast to an integer")
    flat = x.reshaped((x.numel,))
    ordered, _ = sorted_rows(op, flat)
    rank = op.compute((), lambda: _median_rank(op, flat, ()), INT64)
    return op.compute((), lambda: when(x.numel > 0, ordered[rank.read((), INDEX)], cast(math.nan, x.dtype)))


@lowers("mode")
def mode(op: Call, x: Value, dim: int = -1, keepdim: bool = False) -> list[Value]:
    """The smallest of the most frequent: the end of the first of the longest runs, once sorted."""
    values, _ = ordered = sorted_rows(op, _filled_rows(op, x, dim))
    assume_no_nan(op, x)

    def start(i: Shape) -> Term:
        return select(equal(values.read(i), values.read((*i[:-1], maximum(i[-1] - 1, 0)))), 0, i[-1])

    starts, lanes = scan(op, values.shape, -1, start, maximum, INT64), Reduction(values.shape, -1)

    def run(i: Shape) -> Term:
        return cast(i[-1], INT64) - starts[i]

    def rank(row: Shape) -> Term:
        longest = lanes.of("max", (*row, 0), run)
        return lanes.first((*row, 0), lambda i: equal(run(i), longest))

    return _at_rank(op, x, dim, keepdim, ordered, rank)


@lowers("quantile", "nanquantile")
def quantile(
    op: Call, x: Value, q: Value | Term, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Value:
    outside = "needs every q to be between 0 and 1"
    if not isinstance(q, Value):
        share = cast(q, x.dtype)
        op.require(all_of(q >= 0, q <= 1), outside)
        q = op.compute((), lambda: share, x.dtype)
    op.require(not_(x.is_empty), "needs an input with elements, not shape {}", x.shape)
    op.require_all(q.shape, lambda *i: all_of(q[i] >= 0, q[i] <= 1), outside)
    rows = x.reshaped((x.numel,)) if dim is None else _rows(x, dim)
    last = rows.shape[-1] - 1
    if not op.guard(last < 2**24):
        raise Unsupported("quantile of more elements than float32 can count")
    _, order = sorted_rows(op, rows)
    counts = op.compute(rows.shape[:-1], lambda *row: _numbers(rows, row), INT64)

    def element(*i: Term) -> Term:
        row, share = i[q.rank :], q[i[: q.rank]]
        rank = maximum(share * cast(counts[row] - 1, x.dtype), 0.0)
        if op.name == "quantile":
            rank = select(counts.read(row, INDEX) <= last, cast(last, x.dtype), rank)

        def at(position: Term) -> Term:
            return rows[(*row, order.read((*row, clamp(cast(position, INDEX), 0, maximum(last, 0))), INDEX))]

        if rounding := {"lower": "floor", "higher": "ceil", "nearest": "rint"}.get(interpolation):
            return at(call(rounding, rank))
        below, above = at(rank), at(ceil(rank))
        weight = rank - call("floor", rank) if interpolation == "linear" else cast(0.5, x.dtype)
        return select(weight < 0.5, fma(weight, above - below, below), fma(weight - 1.0, above - below, above))

    result = op.compute((*q.shape, *rows.shape[:-1]), element, x.dtype)
    result = result.reshaped((*q.shape, *Reduction(x.shape, dim, keepdim).shape))
    return result.laid_out((*range(q.rank, result.rank), *range(q.rank)))
