"""Has a product scale its own rows, as after squeeze-excite, so that the scaled tensor is never written.

Needs tuned kernels. The multiplications are the same ones, so no value changes.
"""

from __future__ import annotations

import collections
import dataclasses
import math

from samewise.ir.dtypes import FLOAT32
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, variables_of
from samewise.ir.graph import Compute, Graph, Node
from samewise.ir.layout import Orders, address, stride_along
from samewise.ir.rewriting import loads
from samewise.ir.tiled import Product

# With fewer rows, threads share out the panels, and each would scale all the rows to save next to nothing.
_FEWEST_ROWS = 16


def fuse_scales(graph: Graph) -> Graph:
    """The scaling nodes are left for `prune`."""
    readers = collections.Counter([*(tensor for node in graph.nodes for tensor in node.inputs), *graph.escaping])
    single = {node.output: node for node in graph.nodes if isinstance(node, Compute) and readers[node.output] == 1}
    hint = Evaluator(graph.example)

    def fused(node: Node) -> Node:
        if type(node) is not Product or node.taps or node.batch or node.left.detail not in single:
            return node
        is_worth_it = hint(math.prod(each.extent for each in node.rows)) >= _FEWEST_ROWS
        return _with_scale(node, single[node.left.detail], graph.orders) if is_worth_it else node

    return dataclasses.replace(graph, nodes=tuple(map(fused, graph.nodes)))


def _with_scale(node: Product, source: Compute, orders: Orders) -> Product:
    def is_row(factor: Expr) -> bool:
        is_load = factor.op == "load" and factor.dtype is FLOAT32 and factor.args[0] is True
        place = address(factor.detail, factor.args[1:], orders) if is_load else 0
        return stride_along(place, node.depth) == 1 and not loads(place)

    product = source.at(node.left.args[1:])
    is_alone = node.left.args[0] is True and all(each.detail is not source.output for each in loads(node.epilogue))
    if not is_alone or getattr(product, "op", "") != "multiply" or not all(map(is_row, product.args)):
        return node
    left, scale = sorted(product.args, key=lambda factor: node.rows[-1] not in variables_of(factor))
    return node if node.rows[-1] in variables_of(scale) else dataclasses.replace(node, left=left, scale=scale)
