"""Marks the products that a plan of precisions lowers.

Needs a lowered graph. A device that has no kernel for a mark ignores it. The general program is left alone, since it
is the one that answers where a lowered layer meets an infinity.
"""

from __future__ import annotations

import dataclasses
import math

from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, axes, fixed_extent, variables_of
from samewise.ir.formats import Layer, PrecisionPlan
from samewise.ir.graph import Convolution, Definition, Graph, MatMul, Node
from samewise.ir.rewriting import loads, symbols
from samewise.passes.constants import constant_tensors

# With less of either, a tile is mostly padding.
_LEAST_DEPTH, _FEWEST_OUTPUTS = 16, 8


def apply_plan(graph: Graph, plan: PrecisionPlan) -> Graph:
    if graph.general or not plan.roundings:
        return graph
    marked: dict[Node, Node] = {
        node: dataclasses.replace(node, rounding=plan.roundings[layer])
        for node, layer in layers_of(graph).items()
        if layer in plan.roundings
    }
    name = graph.name and f"{graph.name} {plan.digest}"
    return dataclasses.replace(graph, nodes=tuple(marked.get(node, node) for node in graph.nodes), name=name)


def layers_of(graph: Graph) -> dict[MatMul | Convolution, Layer]:
    """The nodes that can be lowered: products of activations with one matrix of weights, and dense convolutions."""
    constants = constant_tensors(graph)
    sources = {tensor: frozenset([tensor.name]) for tensor in graph.constants}
    found = {}
    for node in graph.nodes:
        if isinstance(node, Definition) and node.output in constants:
            sources[node.output] = frozenset().union(*(sources[tensor] for tensor in node.inputs))
        elif isinstance(node, MatMul | Convolution) and (operand := _weights(node)) is not None:
            tensors, inputs, outputs, taps = operand
            is_large = inputs * taps >= _LEAST_DEPTH and outputs >= _FEWEST_OUTPUTS and inputs > 1
            if tensors and constants.issuperset(tensors) and is_large:
                names = sorted(frozenset().union(*(sources[tensor] for tensor in tensors)))
                found[node] = Layer(", ".join(names), inputs, outputs)
    return found


def _weights(node: MatMul | Convolution) -> tuple[list[Tensor], int, int, int] | None:
    """The tensors of the right operand, and its inputs, outputs and taps, if it is one matrix of a fixed size."""
    if isinstance(node, Convolution):
        outputs, inputs, *kernel = node.weight.fixed_shape
        return ([node.weight], inputs, outputs, math.prod(kernel)) if node.groups == 1 else None
    column = axes(node.output.shape)[-1]
    if not isinstance(column, Expr) or variables_of(node.right) != {column, node.depth} or symbols(node.right):
        return None
    return [each.detail for each in loads(node.right)], fixed_extent(node.depth), fixed_extent(column), 1
