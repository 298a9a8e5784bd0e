"""Chooses the kernels of attention: one that fills its lanes with queries, and one for when there are few."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from samewise.cpu.passes.tiling import Scheduler
from samewise.cpu.passes.tiling_integer_attention import schedule_integer_attention
from samewise.cpu.passes.tiling_mixed import schedule_mixed_attention
from samewise.cpu.passes.tiling_products import strided
from samewise.cpu.passes.words import tile_dot, word_dot
from samewise.ir.decoding import AttentionPieces
from samewise.ir.elements import Tensor, masked, reduce, when
from samewise.ir.expr import Expr, Shape, Term, axes, variable, variables_of
from samewise.ir.graph import Attention, Compute
from samewise.ir.rewriting import substitute, symbols
from samewise.ir.scalars import equal, exp, not_, select

# With more queries than this, sharing each key among lanes beats a sum across lanes for each.
_FEW_QUERIES = 4
# Long enough that merging the pieces costs little, and short enough that a few heads keep many threads busy.
_PIECE_LENGTH = 256
# The members' sums for a vector of channels must fit the registers.
_MOST_MEMBERS = 8


def schedule_attention(scheduler: Scheduler, node: Attention) -> None:
    *_, rows, channels = node.output.shape
    are_few, length = rows <= _FEW_QUERIES, node.position.extent
    # Keys that are the queries' own and some more come from a cache, and the next call may have one query.
    may_be_few = rows is not length and (scheduler.hint(are_few) or set(symbols(rows)) & set(symbols(length)))
    if channels == 1 or not (are_few is True or may_be_few) or are_few is False:
        _schedule_wide(scheduler, node)
        return
    merged = _schedule_pieces(scheduler, node if are_few is True else _only_if(node, are_few, "few"))
    indices = axes(node.output.shape)
    if are_few is True:
        body = merged(indices)
    else:
        _schedule_wide(scheduler, wide := _only_if(node, not_(are_few), "many"))
        body = when(are_few, merged(indices), masked(wide.output[indices], not_(are_few)))
    scheduler.nodes.append(Compute(node.output, body, origins=node.origins))


def _only_if(node: Attention, condition: Term, name: str) -> Attention:
    """The same attention where `condition` holds, and otherwise one without queries."""
    *batch, rows, channels = node.output.shape
    output = Tensor(f"{node.output.name}.{name}", node.output.dtype, (*batch, select(condition, rows, 0), channels))
    row = {axes(node.output.shape)[-2]: axes(output.shape)[-2]}
    return node.rewritten(lambda formula: substitute(formula, row), output=output)


def _schedule_wide(scheduler: Scheduler, node: Attention) -> None:
    *batch, _, channel = axes(node.output.shape)
    key = strided(scheduler, node, node.key, [*batch, node.position], node.depth, node.position)
    value = strided(scheduler, node, node.value, [*batch, node.position], channel, node.position)
    node = dataclasses.replace(node, key=key, value=value)
    if dot := word_dot(scheduler.target, node.rounding):
        schedule_integer_attention(scheduler, node, dot, _grouping(node, len(batch)))
    elif tile_dot(scheduler.target, node.rounding):
        schedule_mixed_attention(scheduler, node)
    else:
        scheduler.nodes.append(node)


def _schedule_pieces(scheduler: Scheduler, node: Attention) -> Callable[[Shape], Term]:
    """Gives the formula that merges the pieces into an element of the result."""
    *outer, channels = node.output.shape
    grouped, members = _grouping(node, len(outer))
    outer[grouped] //= members
    pieces = (node.position.extent + _PIECE_LENGTH - 1) // _PIECE_LENGTH
    parts = Tensor(f"{node.output.name}.pieces", node.output.dtype, (*outer, members, pieces, channels + 2))
    *own, member, _, _ = axes(parts.shape)
    own[grouped] = own[grouped] * members + member
    values = dict(zip(axes(node.output.shape), (*own, channel := variable(channels)), strict=True))
    formulas = (substitute(formula, values) for formula in node.formulas)
    scheduler.nodes.append(
        AttentionPieces(parts, _PIECE_LENGTH, node.depth, node.position, channel, *formulas, origins=node.origins)
    )

    def merged(indices: Shape) -> Term:
        *place, column = indices
        place[grouped], number = place[grouped] // members, place[grouped] % members
        largest = reduce("max", [pieces], lambda k: parts[(*place, number, k, channels)])
        # If every key is masked, the weights must come out as 0 and not as exp(-inf + inf).
        shift = select(equal(largest, -math.inf), 0.0, largest)

        def total(slot: Term) -> Term:
            def weighted(k: Term) -> Term:
                return exp(parts[(*place, number, k, channels)] - shift) * parts[(*place, number, k, slot)]

            return reduce("sum", [pieces], weighted)

        weight = total(channels + 1)
        return total(column) * select(equal(weight, 0.0), 0.0, 1.0 / weight)

    return merged


def _grouping(node: Attention, among: int) -> tuple[int, int]:
    """An axis `among` the output's first few, and how many neighbours along it have the same keys and values."""
    for members in range(_MOST_MEMBERS, 1, -1):
        for number, axis in enumerate(axes(node.output.shape)[:among]):
            if isinstance(axis, Expr) and isinstance(axis.extent, int) and axis.extent % members == 0:
                split = {axis: variable(axis.extent // members) * members + (member := variable(members))}
                if all(member not in variables_of(substitute(each, split)) for each in (node.key, node.value)):
                    return number, members
    return 0, 1
