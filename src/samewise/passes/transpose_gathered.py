"""Copies a tensor that is sampled often at computed places, so that the axis which all samples share lies innermost.

Needs a fused graph with layouts. A vector of channels is then one load, where it was a gather from as many lines.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter

from samewise.ir.elements import Tensor, load
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Term, axes, variables_of
from samewise.ir.graph import Compute, Graph, Node, Update
from samewise.ir.layout import Orders, order_of
from samewise.ir.rewriting import replace_loads, walk

# Fewer channels do not fill a vector. The copy gathers each element once, and so pays from a few reads of each on.
_FEWEST_CHANNELS, _FEWEST_READS = 16, 3
# So short an axis of narrow elements is no better in the lanes than a computed place beside it.
_MOST_COLOURS = 4
# A count that comes from the data may be small in the example alone.
_LEAST_SYMBOLIC_EXTENT = 4


def transpose_gathered(graph: Graph) -> Graph:
    hint, orders = Evaluator(graph.example), dict(graph.orders)
    nodes: list[Node] = []
    copies: dict[tuple[Tensor, int], Tensor] = {}
    for node in graph.nodes:
        transposed = {}
        for tensor, axis in _worth_transposing(node, orders, hint):
            if (tensor, axis) not in copies:
                copy = copies[tensor, axis] = dataclasses.replace(tensor, name=f"{tensor.name}.transposed{axis}")
                orders[copy] = (*(k for k in order_of(tensor, orders) if k != axis), axis)
                nodes.append(Compute(copy, tensor[axes(tensor.shape)], origins=node.origins))
            transposed[tensor] = copies[tensor, axis]
        nodes.append(_reading(node, transposed) if transposed else node)
    return dataclasses.replace(graph, nodes=tuple(nodes), orders=orders)


def _reading(node: Node, copies: dict[Tensor, Tensor]) -> Node:
    return node.rewritten(lambda body: replace_loads(body, lambda t, at, mask: load(copies.get(t, t), at, mask)))


def _worth_transposing(node: Node, orders: Orders, hint: Evaluator) -> list[tuple[Tensor, int]]:
    def count(*extents: Term) -> int:
        return math.prod(n if isinstance(n, int) else max(int(hint(n)), _LEAST_SYMBOLIC_EXTENT) for n in extents)

    reads: Counter[tuple[Tensor, int]] = Counter()
    for each in node.loads if isinstance(node, Compute | Update) else ():
        tensor, indices = each.detail, each.args[1:]
        if tensor in node.outputs or len(indices) < 3:
            continue
        *outer, innermost = order_of(tensor, orders)
        if hint(tensor.shape[innermost]) <= _MOST_COLOURS and tensor.dtype.bits < 32:
            *outer, innermost = outer
        if not isinstance(place := indices[innermost], Expr) or not (place.reads or _is_resampled(place)):
            continue
        for axis in outer:
            index, others = indices[axis], (each.args[0], *indices[:axis], *indices[axis + 1 :])
            is_plain = isinstance(index, Expr) and index.op == "variable" and count(index.extent) >= _FEWEST_CHANNELS
            if is_plain and not any(index in variables_of(other) for other in others):
                # No processor gathers elements of under 32 bits, and a filter's taps each cost their own place.
                weight = 2 if tensor.dtype.bits < 32 or _is_tap(place) else 1
                reads[tensor, axis] += weight * count(*(variable.extent for variable in each.variables))
    return [(tensor, axis) for (tensor, axis), n in reads.items() if n >= _FEWEST_READS * count(*tensor.shape)]


def _is_tap(index: Expr) -> bool:
    """Whether it moves with a reduction's variable, and not just by way of a table."""
    steps = walk([index], lambda each: each.op != "load")
    return any(each.op == "variable" and isinstance(each.detail, int) and each.detail < 0 for each in steps)


def _is_resampled(index: Expr) -> bool:
    """Whether it is a tap of a reduction, around a place that is computed in floats."""
    return _is_tap(index) and any(each.dtype.is_float for each in walk([index], lambda each: bool(each.variables)))
