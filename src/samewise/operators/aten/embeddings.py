"""Tables of rows that are looked up by id, singly or in bags."""

from __future__ import annotations

from samewise.ir.dtypes import BOOL, FLOAT64, INDEX, INT64
from samewise.ir.elements import when
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import (
    add,
    all_of,
    any_of,
    cast,
    clamp,
    equal,
    maximum,
    minimum,
    not_,
    select,
    unequal,
)
from samewise.operators.aten.distances import vector_norm
from samewise.operators.aten.scans import scan
from samewise.operators.aten.scattering import Targets
from samewise.operators.call import Call
from samewise.operators.positions import checked_positions, if_usable, selected_positions
from samewise.operators.registry import lowers
from samewise.operators.values import Value

_SUM, _MEAN, _MAX = range(3)


@lowers("embedding")
def embedding(op: Call, table: Value, ids: Value, *_: Term) -> Value:
    positions = selected_positions(op, table, 0, ids)
    shape = (*ids.shape, table.shape[1])
    return op.compute(shape, lambda *i: if_usable(positions.usable, table[positions[i[:-1]], i[-1]]), table.dtype)


@lowers("embedding_renorm_")
def embedding_renorm(op: Call, table: Value, ids: Value, limit: Term, order: Term) -> Value:
    rows, dtype = table.shape[0], table.dtype.computed_as
    positions = checked_positions(op, ids, rows, IndexError, wraps=True)
    unused = op.compute((rows,), lambda _: False, BOOL)
    used = Targets(ids.shape, lambda i: (positions[i],), positions.usable).write(op, unused, lambda _: True)
    norms = vector_norm(op, table, order, (1,))

    def element(row: Term, column: Term) -> Term:
        norm, value = norms.read((row,), FLOAT64), table.read((row, column))
        scale = cast(cast(limit, FLOAT64) / (norm + 1e-7), dtype)
        return select(all_of(used[row], norm > cast(limit, FLOAT64)), value * scale, value)

    return op.compute(table.shape, element, table.dtype)


def _bag_numbers(op: Call, offsets: Value, bags: Term, count: Term) -> Value:
    """For each of `count` ids, the last of the bags that start at or before it."""
    limit = cast(count, INT64)

    def rises(k: Term) -> Term:
        start = offsets.read((k,), INT64)
        return all_of(start <= limit, when(k > 0, offsets.read((k - 1,), INT64) <= start, equal(start, 0)))

    op.require_all(offsets.shape, rises, "needs offsets that rise from 0 to at most {}", count)
    starts = Targets((bags,), lambda i: (cast(clamp(offsets.read(i, INT64), 0, limit), INDEX),))
    opened = starts.write(op, op.compute((count + 1,), lambda _: 0, INT64), lambda _: 1, "sum")
    running = scan(op, (count,), 0, opened.__getitem__, add, INT64)
    return op.compute((count,), lambda k: maximum(running[k] - 1, 0), INT64)


@lowers("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    op: Call,
    table: Value,
    ids: Value,
    offsets: Value,
    _scales_gradient: Term,
    mode: Term,
    _is_sparse: Term,
    weights: Value | None,
    has_last_offset: Term,
    padding: Term = None,
) -> tuple[Value | None, ...]:
    """The results after the first serve the gradient alone."""
    (rows, width), count, mode = table.shape, ids.numel, op.pin(mode)
    ids, closed = ids.reshaped((count,)), int(op.pin(has_last_offset))
    if padding is None or op.name.startswith("_"):
        padding = -1 if padding is None else padding
    else:
        op.require(all_of(padding >= -rows, padding < rows), "has padding_idx {} for {} rows", padding, rows)
        padding = select(padding < 0, padding + rows, padding)
    op.require(offsets.numel >= closed, "needs at least one offset")
    if weights is not None:
        op.same_size(weights.numel, count, "has {} weights for {} ids")
    bags = maximum(offsets.numel - closed, 0)
    if mode == _MAX:
        # Eager writes to bag -1 here, and may crash.
        op.require(any_of(bags > 0, equal(count, 0)), "has {} ids and no bag to put them in", count)
    numbers = _bag_numbers(op, offsets, bags, count)
    has_bags = op.assume(bags > 0) or bags > 0
    positions = checked_positions(op, ids, rows, RuntimeError, needed=has_bags)

    def counts(k: Term) -> Term:
        is_kept = padding == -1 or unequal(ids.read((k,), INT64), cast(padding, INT64))
        return all_of(positions.usable, has_bags, is_kept)

    def tally(current: Value, k: Term) -> tuple[Shape, Term, Term]:
        bag = cast(numbers[k], INDEX)
        return (bag,), current[bag] + 1, counts(k)

    def gather(current: Value, k: Term, column: Term) -> tuple[Shape, Term, Term]:
        place = cast(numbers[k], INDEX), column
        value, taken = table.read((positions[k], column)), counts(k)
        if weights is not None:
            value = value * weights.read((k,))
        if mode == _MAX:
            # The first of a bag is taken even if it is NaN, and then stays.
            wins = any_of(equal(firsts[place[0]], cast(k, INT64)), value > current[place])
            return place, select(wins, value, current[place]), taken
        if closed and table.dtype is not FLOAT64:
            # Eager's fast kernel stops at the last offset, and its plain one gives the rest to the last bag.
            is_fast = all_of(padding < 0, equal(table.strides[1], 1))
            taken = all_of(taken, not_(all_of(is_fast, cast(k, INT64) >= offsets.read((bags,), INT64))))
        return place, current[place] + value, taken

    def earliest(current: Value, k: Term) -> tuple[Shape, Term, Term]:
        bag = cast(numbers[k], INDEX)
        return (bag,), minimum(current[bag], cast(k, INT64)), counts(k)

    if mode == _MAX:
        firsts = op.update(op.compute((bags,), lambda _: count, INT64), (count,), earliest)
    dtype = table.dtype.computed_as
    totals = op.update(op.compute((bags, width), lambda *_: 0, dtype), (count, width), gather)
    if mode != _MEAN:
        return op.compute(totals.shape, lambda *i: totals[i], table.dtype), None, None, None
    sizes = op.update(op.compute((bags,), lambda _: 0, INT64), (count,), tally)
    means = op.compute(totals.shape, lambda *i: totals[i] / cast(maximum(sizes[i[0]], 1), dtype), table.dtype)
    return means, None, None, None
