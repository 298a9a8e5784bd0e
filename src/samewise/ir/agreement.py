"""Finds the sizes of a graph's arguments that must change along with others, as a mask's do with its tokens'."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Term
from samewise.ir.graph import Graph
from samewise.ir.rewriting import symbols
from samewise.ir.scalars import parts_of


def following(graph: Graph, changed: Mapping[Expr, int]) -> dict[Expr, int]:
    """New values for other sizes than those `changed`, such that few of the graph's conditions fail.

    A size is tried where a condition ties it to a changed one: with that one's value, or changed in the same way.
    """
    parts = {part: set(symbols(part)) for each in graph.head_conditions for part in parts_of("and", each.holds)}
    example, found = graph.example, dict(changed)
    free = [size for each in graph.arguments for size in each.shape if size not in changed]
    leaders = [size for size, value in changed.items() if value != example[size]]
    for leader in leaders:
        tied = {size for involved in parts.values() if leader in involved for size in involved}
        for size in (size for size in free if size in tied and size not in found):
            own = [part for part, involved in parts.items() if size in involved and leader in involved]
            alone = [part for part, involved in parts.items() if involved == {size}]
            old, new, was = example[leader], found[leader], example[size]
            # Among equals the first wins, so a batch of 1 that could also be broadcast goes along.
            options = [new] * (was == old) + [was, new, was + new - old, was * new // max(old, 1)]
            best = min(
                (value for value in options if value >= 0),
                key=lambda value: _failures([*own, *alone], {**example, **found, size: value}),
            )
            if best != was:
                found[size] = best
                leaders.append(size)
    return {size: value for size, value in found.items() if size not in changed}


def _failures(conditions: list[Term], values: Mapping[Expr, Any]) -> int:
    value = Evaluator(values)
    return sum(not value(each) for each in conditions)
