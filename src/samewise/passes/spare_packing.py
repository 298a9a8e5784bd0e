"""Keeps a product of a few rows from packing a large matrix that changes from call to call.

The right factor of a product is packed, and the left is read where it lies. If the matrix has its depth innermost, as
documents that are scored against queries have, the factors change places. Otherwise its rows are added up as they come.
Needs a graph that is not yet fused.
"""

from __future__ import annotations

import dataclasses
import math

from samewise.ir.elements import Tensor, reduce, when
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, axes, variables_of
from samewise.ir.graph import Compute, Graph, MatMul, Node, Update
from samewise.ir.rewriting import substitute
from samewise.ir.scalars import constant, fma, minimum, not_, select
from samewise.passes.constants import constant_tensors

# A transposed result is stored an element at a time, which costs about as much as packing this many.
_SCATTER = 4
_FEWEST_COLUMNS = 64
# Each row takes a pass over the matrix, and packing as long as a few.
_MOST_STREAMED_ROWS = 3
# A sum is made in pieces, which bounds its rounding and gives each thread its own.
_PIECE = 256


def spare_packing(graph: Graph) -> Graph:
    hint, constants = Evaluator(graph.example), constant_tensors(graph)
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes += _rewritten(node, hint, constants) if isinstance(node, MatMul) and node.rounding is None else [node]
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _rewritten(node: MatMul, hint: Evaluator, constants: set[Tensor]) -> list[Node]:
    right, (*batch, _, column) = node.right, axes(node.output.shape)
    if not isinstance(right, Expr) or right.op != "load" or right.detail in constants or len(right.args) < 3:
        return [node]
    repeats = math.prod(hint(each.extent) for each in batch if each != 0 and each not in right.variables)
    rows, columns, depth = hint.shape((*node.output.shape[-2:], node.depth.extent))
    if repeats != 1 or columns < max(_SCATTER * rows, _FEWEST_COLUMNS) or depth < _SCATTER * rows:
        return [node]
    if node.depth in variables_of(right.args[-1]):
        return _swapped(node)
    return _streamed(node) if rows <= _MOST_STREAMED_ROWS and column in variables_of(right.args[-1]) else [node]


def _swapped(node: MatMul) -> list[Node]:
    *outer, rows, columns = node.output.shape
    transposed = Tensor(f"{node.output.name}.transposed", node.output.dtype, (*outer, columns, rows))
    *batch, row, column = axes(node.output.shape)
    renamed = dict(zip((column, row), axes(transposed.shape)[-2:], strict=True))
    left, right = substitute(node.right, renamed), substitute(node.left, renamed)
    return [
        dataclasses.replace(node, output=transposed, left=left, right=right),
        Compute(node.output, transposed[(*batch, column, row)], origins=node.origins),
    ]


def _streamed(node: MatMul) -> list[Node]:
    """Other calls may have more rows, so the product stays too. In each call, one of the two has nothing to do."""
    output, depth, own = node.output, node.depth.extent, axes(node.output.shape)
    *outer, columns = output.shape
    is_few, pieces = outer[-1] <= _MOST_STREAMED_ROWS, (depth + _PIECE - 1) // _PIECE
    parts = Tensor(f"{output.name}.parts", output.dtype, (*outer, select(is_few, pieces, 0), columns))
    extents = (*parts.shape[:-1], minimum(depth, _PIECE), columns)
    *row, piece, step, column = axes(extents)
    place, k = (*row, piece, column), piece * _PIECE + step
    left, right = (substitute(factor, {own[-1]: column, node.depth: k}) for factor in (node.left, node.right))
    steps = extents, place, fma(left, right, parts[place]), k < depth
    nodes: list[Node] = [Update(parts, constant(0, output.dtype), *steps, origins=node.origins)]
    total = reduce("sum", parts.shape[-2:-1], lambda each: parts[(*own[:-1], each, own[-1])])
    if is_few is not True:
        tiled = Tensor(f"{output.name}.tiled", output.dtype, (*outer, select(is_few, 0, columns)))
        right = substitute(node.right, {own[-1]: axes(tiled.shape)[-1]})
        nodes.append(dataclasses.replace(node, output=tiled, right=right))
        total = when(not_(is_few), tiled[own], total)
    return [*nodes, Compute(output, total, origins=node.origins)]
