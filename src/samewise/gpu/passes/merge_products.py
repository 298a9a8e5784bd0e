"""Makes one product of those that multiply the same rows by different weights, such as queries, keys and values.

Needs `Gemm`s that are not yet fused. Each old output becomes a copy of its columns, which fusing removes.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from samewise.gpu.nodes import Gemm
from samewise.ir.elements import Tensor, when
from samewise.ir.expr import Term, axes, variables_of
from samewise.ir.graph import Compute, Graph, Node, Read, TorchCall
from samewise.ir.rewriting import loads, substitute, symbols
from samewise.ir.scalars import all_of, cast
from samewise.passes.constants import constant_tensors

# The parts of a row must start on multiples of this many elements, or the libraries that read them slow down.
_ALIGNMENT = 8
_MOST_MERGED = 8


def merge_products(graph: Graph) -> Graph:
    constants, escaping, segment = constant_tensors(graph), set(graph.escaping), 0
    families: dict[Hashable, list[Gemm]] = defaultdict(list)
    for node in graph.nodes:
        segment += isinstance(node, Read | TorchCall)
        if isinstance(node, Gemm) and node.output not in escaping and _is_by_weights(node, constants):
            left = substitute(node.left, {node.depth: axes((*node.output.shape, node.depth.extent))[-1]})
            families[segment, left, node.output.shape[:-1], node.output.dtype, node.bias is None].append(node)
    merged = {family[0]: family for family in families.values() if 1 < len(family) <= _MOST_MERGED}
    if not merged:
        return graph
    dropped: set[Node] = {node for family in merged.values() for node in family}
    # The weights of a later member may be made after the first member, so all work on weights moves to the front.
    nodes: list[Node] = [node for node in graph.nodes if node.outputs and constants.issuperset(node.outputs)]
    dropped.update(nodes)
    for node in graph.nodes:
        nodes += _merged(merged[node]) if node in merged else [] if node in dropped else [node]
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _is_by_weights(node: Gemm, constants: set[Tensor]) -> bool:
    columns, column = node.output.shape[-1], axes(node.output.shape)[-1]
    is_fixed = isinstance(columns, int) and columns % _ALIGNMENT == 0 and isinstance(node.depth.extent, int)
    weights = [*(each.detail for each in loads(node.right)), *node.whole_inputs]
    is_plain = variables_of(node.right) == {node.depth, column} and not symbols(node.right)
    return is_fixed and is_plain and constants.issuperset(weights) and node.output not in constants


def _merged(family: Sequence[Gemm]) -> list[Node]:
    first, origins = family[0], tuple(dict.fromkeys(origin for node in family for origin in node.origins))
    *starts, columns = itertools.accumulate((node.output.shape[-1] for node in family), initial=0)

    def joined(name: str, shape: tuple[Term, ...], parts: Sequence[Term]) -> Compute:
        body, column = cast(0, first.precision), axes(shape)[0]
        for start, node, part in zip(starts, family, parts, strict=True):
            body = when(all_of(column >= start, column < start + node.output.shape[-1]), part, body)
        return Compute(Tensor(f"{first.output.name}.{name}", first.precision, shape), body, origins=origins)

    column, depth = axes((columns, first.depth.extent))
    rights = [
        substitute(node.right, {axes(node.output.shape)[-1]: column - start, node.depth: depth})
        for start, node in zip(starts, family, strict=True)
    ]
    made = [joined("weights", (columns, first.depth.extent), rights)]
    if first.bias is not None:
        biases = [node.bias[column - start] for start, node in zip(starts, family, strict=True) if node.bias]
        made.append(joined("bias", (columns,), biases))
    output = Tensor(f"{first.output.name}.merged", first.output.dtype, (*first.output.shape[:-1], columns))
    right, bias = made[0].output[axes(output.shape)[-1], first.depth], made[1].output if first.bias else None
    nodes: list[Node] = [*made, dataclasses.replace(first, output=output, right=right, bias=bias, origins=origins)]
    for start, node in zip(starts, family, strict=True):
        *rows, own = axes(node.output.shape)
        nodes.append(Compute(node.output, output[(*rows, start + own)], origins=node.origins))
    return nodes
