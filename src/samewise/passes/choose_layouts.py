"""Chooses the order of each tensor's axes in memory.

What crosses the boundary of our code is contiguous, and an order that is set stays. Otherwise a tensor lies as the
tuned kernel that reads it would like, or else like the largest tensor that it is computed from.
"""

from __future__ import annotations

import dataclasses
import math

from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, axes, variables_of
from samewise.ir.graph import Attention, Compute, Convolution, Graph, Node, Update
from samewise.ir.layout import Orders, channels_last, order_of, with_innermost
from samewise.ir.rewriting import loads, reductions
from samewise.passes.constants import constant_tensors


def choose_layouts(graph: Graph) -> Graph:
    hint, constants = Evaluator(graph.example), constant_tensors(graph)
    fixed = {*graph.escaping, *graph.orders}
    wished: dict[Tensor, tuple[int, ...]] = {}
    for node in graph.nodes:
        if preferred := node.preferred_orders:
            wished.update(preferred)
        elif isinstance(node, Update) and node.independent:
            # A recurrence reads its weights at every step, with a vector of the steps that may run at once.
            for each in loads(*reductions(node.value)):
                wished.update(with_innermost(each, axes(node.extents)[-1]) if each.detail in constants else {})
        else:
            fixed.update(node.whole_inputs)
    orders = dict(graph.orders)
    for node in graph.nodes:
        if isinstance(node, Convolution | Compute | Update | Attention) and node.output not in fixed:
            order = wished.get(node.output) or _natural(node, orders, hint, constants)
            if order != tuple(range(len(order))):
                orders[node.output] = order
    return dataclasses.replace(graph, orders=orders)


def _natural(node: Node, orders: Orders, hint: Evaluator, constants: set[Tensor]) -> tuple[int, ...]:
    shape = node.outputs[0].shape
    if isinstance(node, Convolution):
        return channels_last(len(shape))
    variables = axes(shape)
    moving = {each for each in variables if isinstance(each, Expr)}
    sources = loads(node.body) if isinstance(node, Compute) else loads(node.initial) if isinstance(node, Update) else []
    covering = [each for each in sources if moving <= set().union(*map(variables_of, each.args[1:]))]
    if not covering:
        return tuple(range(len(shape)))
    source = max(covering, key=lambda each: (each.detail not in constants, math.prod(hint.shape(each.detail.shape))))
    order = order_of(source.detail, orders)

    def depth(axis: int) -> int:
        return max(
            (k for k, own in enumerate(order) if variables[axis] in variables_of(source.args[1 + own])), default=-1
        )

    return tuple(sorted(range(len(shape)), key=depth))
