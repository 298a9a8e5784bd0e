"""Marks the layers that a plan of precisions lowers.

Needs a lowered graph. A device that has no kernel for a mark ignores it. The general program is left alone, since it
is the one that answers where a lowered layer meets an infinity.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict

from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, axes, fixed_extent, variables_of
from samewise.ir.formats import Layer, PrecisionPlan
from samewise.ir.graph import Attention, Contraction, Convolution, Definition, Graph, MatMul, Node
from samewise.ir.rewriting import loads, symbols
from samewise.passes.constants import constant_tensors

# With less of either, a tile is mostly padding.
_LEAST_DEPTH, _FEWEST_OUTPUTS = 16, 8
# A row of a depthwise kernel is unrolled.
_WIDEST_ROW = 64


def apply_plan(graph: Graph, plan: PrecisionPlan) -> Graph:
    if graph.general or not plan.roundings:
        return graph
    marked: dict[Node, Node] = {
        node: dataclasses.replace(node, rounding=plan.roundings[layer])
        for node, layer in layers_of(graph).items()
        if layer in plan.roundings
    }
    # A plan holds statistics of the user's samples, and a calibration tries many, so its kernels are not cached.
    return dataclasses.replace(graph, nodes=tuple(marked.get(node, node) for node in graph.nodes), name=None)


def layers_of(graph: Graph) -> dict[Contraction, Layer]:
    """The nodes that can be lowered: products with one matrix of weights, convolutions, and attention.

    Attention has no weight, so it is named after the last layer that its queries come from.
    """
    constants = constant_tensors(graph)
    sources = {tensor: frozenset([tensor.name]) for tensor in graph.constants}
    found: dict[Contraction, Layer] = {}
    # For each tensor, the position in `places` of the last layer on the way to it.
    places, latest = [""], defaultdict[Tensor, int](int)
    for node in graph.nodes:
        latest.update(dict.fromkeys(node.outputs, max((latest[tensor] for tensor in node.inputs), default=0)))
        if isinstance(node, Definition) and node.output in constants:
            sources[node.output] = frozenset().union(*(sources[tensor] for tensor in node.inputs))
        elif isinstance(node, Attention):
            place = places[max((latest[each.detail] for each in loads(node.query)), default=0)]
            widths = (n if isinstance(n, int) else 0 for n in (node.depth.extent, node.output.shape[-1]))
            found[node] = Layer(f"attention{place}", *widths)
        elif isinstance(node, MatMul | Convolution) and (operand := _weights(node)) is not None:
            tensors, inputs, outputs, taps = operand
            if (
                tensors
                and constants.issuperset(tensors)
                and inputs * taps >= _LEAST_DEPTH
                and outputs >= _FEWEST_OUTPUTS
            ):
                names = sorted(frozenset().union(*(sources[tensor] for tensor in tensors)))
                found[node], latest[node.output] = Layer(", ".join(names), inputs, outputs), len(places)
                places.append(f" after {found[node].weight}")
    return found


def _weights(node: MatMul | Convolution) -> tuple[list[Tensor], int, int, int] | None:
    """The tensors of the right operand, and its inputs, outputs and taps, if it is one matrix of a fixed size."""
    if isinstance(node, Convolution):
        outputs, inputs, *kernel = node.weight.fixed_shape
        suits = node.groups == 1 if inputs > 1 else node.groups == outputs and _has_short_rows(node)
        return ([node.weight], inputs, outputs, math.prod(kernel)) if suits else None
    column = axes(node.output.shape)[-1]
    if not isinstance(column, Expr) or variables_of(node.right) != {column, node.depth} or symbols(node.right):
        return None
    return [each.detail for each in loads(node.right)], fixed_extent(node.depth), fixed_extent(column), 1


def _has_short_rows(node: Convolution) -> bool:
    """Whether its kernel is planar, with rows of a few taps that are neighbours."""
    kernel = node.weight.fixed_shape[2:]
    return len(kernel) == 2 and node.dilation[1] == 1 and max(kernel[1], node.stride[1]) <= _WIDEST_ROW
