"""Lets the steps of a scatter run at once, although several may write to one place.

Needs a graph that is not yet fused. An atomic maximum finds the last step for each place, and a `Compute` gathers its
value, so the result is that of the steps in order. Afterwards no `Update` overwrites at places that come from data.
"""

from __future__ import annotations

import dataclasses
import math

from samewise.gpu.nodes import goes_by_data, is_overwrite, separate_steps, steps_of
from samewise.ir.dtypes import INDEX, INT32, INT64
from samewise.ir.elements import Tensor, when
from samewise.ir.expr import Expr, Term, axes, highest, variables_of
from samewise.ir.graph import Compute, Graph, Node, Update
from samewise.ir.rewriting import substitute
from samewise.ir.scalars import cast, constant, maximum


def settle_scatters(graph: Graph) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes += _settled(node) if isinstance(node, Update) and is_overwrite(node) and goes_by_data(node) else [node]
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _settled(node: Update) -> list[Node]:
    output, place = node.output, axes(node.output.shape)
    # Where whole slices move, as in `index_copy`, one winner serves each.
    carried = {k: index for k, index in enumerate(node.indices) if _only_carries(node, k, index)}
    kept = [k for k in range(len(place)) if k not in carried]
    steps = [each for each in steps_of(node) if each not in carried.values()]
    extents = tuple(each.extent for each in steps)
    strides = [math.prod(extents[k + 1 :]) for k in range(len(steps))]
    last = max(highest(math.prod(extents)) - 1, 0)
    dtype = INT32 if last < 2**31 else INT64
    winners = Tensor(f"{output.name}.winners", dtype, tuple(output.shape[k] for k in kept), -1, min(last, 2**62))

    renamed = dict(zip(steps, axes(extents), strict=True))
    indices = tuple(substitute(node.indices[k], renamed) for k in kept)
    number = cast(sum(index * stride for index, stride in zip(axes(extents), strides, strict=True)), dtype)
    race = constant(-1, dtype), extents, indices, maximum(winners[indices], number), substitute(node.condition, renamed)

    winner = cast(winners[tuple(place[k] for k in kept)], INDEX)
    values = {each: maximum(winner, 0) // stride % each.extent for each, stride in zip(steps, strides, strict=True)}
    value = substitute(node.value, {**values, **{index: place[k] for k, index in carried.items()}})
    return [
        Update(winners, *race, origins=node.origins),
        Compute(output, when(winner >= 0, value, node.initial), origins=node.origins),
    ]


def _only_carries(node: Update, axis: int, index: Term) -> bool:
    if not isinstance(index, Expr) or index not in separate_steps(node) or index.extent != node.output.shape[axis]:
        return False
    others = (*node.indices[:axis], *node.indices[axis + 1 :], node.condition)
    return not any(index in variables_of(each) for each in others)
