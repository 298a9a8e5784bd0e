"""Operators that drop duplicates: equal elements, equal slices, and boxes that overlap."""

from __future__ import annotations

import math

from samewise.ir.dtypes import BOOL, FLOAT64, INDEX, INT64
from samewise.ir.elements import reduce, when
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import add, all_of, any_of, cast, equal, maximum, minimum, not_, select, unequal
from samewise.operators.aten.reductions import Reduction
from samewise.operators.aten.scans import scan
from samewise.operators.aten.selection import coordinates, nonzero_positions, traced_size
from samewise.operators.aten.sorting import assume_no_nan, sort_key, sorted_rows
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value

_MOST_SORTS = 16  # Each is a kernel to compile.


def _gathered(op: Call, x: Value, positions: Value) -> Value:
    return op.compute((*positions.shape, *x.shape[1:]), lambda k, *i: x[(positions.read((k,), INDEX), *i)], x.dtype)


def _inverse(op: Call, order: Value, values: Value) -> Value:
    """`values[k]` at position `order[k]`, for a permutation."""
    blank = op.compute(order.shape, lambda _: 0, INT64)
    return op.update(blank, order.shape, lambda _, k: ((order.read((k,), INDEX),), values[k], True))


def _runs(op: Call, slices: Value, axis: int = 0) -> tuple[Value, Value, Value]:
    """The first of each run of equal slices, the run that each slice is in, and the length of each run."""
    length = slices.shape[0]

    def is_first(k: Term) -> Term:
        before = maximum(k - 1, 0)
        differs = reduce("max", slices.shape[1:], lambda *i: unequal(slices.read((k, *i)), slices.read((before, *i))))
        return any_of(equal(k, 0), differs)

    firsts = op.compute((length,), is_first, BOOL)
    starts = nonzero_positions(op, firsts, traced_size(op, axis))
    ranks = scan(op, (length,), 0, firsts.__getitem__, add, INT64)

    def size(k: Term) -> Term:
        return when(k + 1 < starts.numel, starts[k + 1], cast(length, INT64)) - starts[k]

    runs = op.compute((length,), lambda k: ranks[k] - 1, INT64)
    return _gathered(op, slices, starts), runs, op.compute(starts.shape, size, INT64)


def _if_asked(op: Call, result: Value, asked: bool) -> Value:
    return result if asked else op.compute((0,), lambda _: 0, INT64)


@lowers("_unique", "_unique2")
def unique(op: Call, x: Value, _sorted: bool = True, inverse: bool = False, counts: bool = False) -> list[Value]:
    ordered, order = sorted_rows(op, x.reshaped((x.numel,)))
    values, runs, sizes = _runs(op, ordered)
    results = [values, _if_asked(op, _inverse(op, order, runs).reshaped(x.shape), inverse)]
    return results if op.name == "_unique" else [*results, _if_asked(op, sizes, counts)]


def _slices(op: Call, x: Value, dim: int) -> Value:
    slices = x.moved(dim, 0)
    filled = all_of(*(extent > 0 for extent in slices.shape[1:]))
    op.require(filled, f"cannot compare the empty slices along dimension {dim} of shape {{}}", x.shape)
    return slices


def _lexicographic_order(op: Call, rows: Value) -> Value:
    """One stable sort for each leading column, from the last. Rows with more columns are first compared in pairs."""
    length, width = rows.shape
    leading, columns = min(op.hint(width), _MOST_SORTS), Reduction((width,))
    keys = op.compute(rows.shape, lambda *i: sort_key(rows.read(i)), INT64)

    def precedes(j: Term, k: Term) -> Term:
        first = cast(columns.first((0,), lambda i: unequal(keys[j, i[0]], keys[k, i[0]])), INDEX)
        return cast(keys[j, first] < keys[k, first], INT64)

    rivals = select(width > leading, length, 0)
    order = op.sort(op.compute((length,), lambda k: reduce("sum", (rivals,), lambda j: precedes(j, k)), INT64))
    for column in reversed(range(leading)):
        own = _gathered(op, keys.view((length,), lambda i, column=column: (i[0], minimum(column, width - 1))), order)  # type: ignore[misc]
        order = _gathered(op, order, op.sort(own))
    return order


def _put_back(slices: Value, dim: int) -> Value:
    axis = slices.axis(dim)
    return slices.moved(0, axis).laid_out((axis, *(k for k in range(slices.rank) if k != axis)))


@lowers("unique_dim")
def unique_dim(op: Call, x: Value, dim: int, *_: bool) -> tuple[Value, Value, Value]:
    slices = _slices(op, x, dim)
    assume_no_nan(op, x)
    order = _lexicographic_order(op, slices.reshaped((slices.shape[0], math.prod(slices.shape[1:]))))
    values, runs, sizes = _runs(op, _gathered(op, slices, order), dim)
    return _put_back(values, dim), _inverse(op, order, runs), sizes


@lowers("unique_consecutive")
def unique_consecutive(
    op: Call, x: Value, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> tuple[Value, Value, Value]:
    if dim is None or (dim, x.rank) == (0, 1):
        values, runs, sizes = _runs(op, x.reshaped((x.numel,)))
        return values, _if_asked(op, runs.reshaped(x.shape), inverse), _if_asked(op, sizes, counts)
    values, runs, sizes = _runs(op, _slices(op, x, dim), dim)
    return _put_back(values, dim), runs, sizes


def _larger(a: Term, b: Term) -> Term:
    """C++'s `std::max`, which gives `a` if either is NaN."""
    return select(a < b, b, a)


def _smaller(a: Term, b: Term) -> Term:
    return select(b < a, b, a)


@lowers("torchvision::nms")
def nms(op: Call, boxes: Value, scores: Value, threshold: Term) -> Value:
    """From the best score down, a box stays unless one that has stayed overlaps it. The arithmetic is torchvision's."""
    op.same_size(boxes.shape[1], 4, "got boxes of {} coordinates, and needs {}")
    count = op.same_size(boxes.shape[0], scores.shape[0], "got {} boxes and {} scores")
    _, order = sorted_rows(op, scores, descending=True)
    left, top, right, bottom = (_gathered(op, boxes.selected(1, side), order) for side in range(4))
    areas = op.compute((count,), lambda k: (right[k] - left[k]) * (bottom[k] - top[k]), boxes.dtype)

    def overlaps(better: Term, k: Term) -> Term:
        width = _larger(0.0, _smaller(right[better], right[k]) - _larger(left[better], left[k]))
        height = _larger(0.0, _smaller(bottom[better], bottom[k]) - _larger(top[better], top[k]))
        shared = width * height
        return cast(shared / (areas[better] + areas[k] - shared), FLOAT64) > cast(threshold, FLOAT64)

    def decide(kept: Value, k: Term) -> tuple[Shape, Term, Term]:
        return (k,), not_(reduce("max", (count,), lambda better: all_of(kept[better], overlaps(better, k)))), True

    kept = op.update(op.compute((count,), lambda _: False, BOOL), (count,), decide)
    found = nonzero_positions(op, kept, traced_size(op))
    return op.compute(found.shape, lambda k: order[coordinates(found[k], (count,))])
