"""Makes the sum over a channels-last image in two steps, of which the first gives a partial sum for each row.

Needs layouts. The first step can end a chain, or else has each thread read the rows that it has just written.
"""

from __future__ import annotations

import dataclasses

from samewise.ir.dtypes import FLOAT32
from samewise.ir.elements import Tensor, reduce, reduce_over
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, axes
from samewise.ir.graph import Compute, Convolution, Graph, Node
from samewise.ir.layout import channels_last, lies_in
from samewise.ir.rewriting import rebuild, reductions, transform

# Threads share out a smaller image by its channels.
_FEWEST_PIXELS = 128


def split_pools(graph: Graph) -> Graph:
    if not any(isinstance(node, Convolution) for node in graph.nodes):
        return graph
    hint, orders, order = Evaluator(graph.example), dict(graph.orders), channels_last(4)
    nodes: list[Node] = []

    def split(part: Expr, operands: Shape) -> Term:
        total = rebuild(part, operands)
        image = _pooled(total)
        if image is None or not lies_in(image, order, orders) or hint(image.shape[2] * image.shape[3]) < _FEWEST_PIXELS:
            return total
        rows = Tensor(f"{image.name}.rows{len(nodes)}", FLOAT32, (*image.shape[:3], 1))
        body = reduce("sum", image.shape[3:], lambda x: image[(*axes(rows.shape)[:3], x)])
        nodes.append(Compute(rows, body, origins=node.origins))
        orders[rows], (_, member, channel, row, _) = order, total.args[0].args
        return reduce_over("sum", (row,), rows[member, channel, row, 0])

    for node in graph.nodes:
        if isinstance(node, Compute) and any(map(_pooled, reductions(node.body))):
            node = node.rewritten(lambda body: transform(body, lambda part: part.reads, split))
        nodes.append(node)
    return dataclasses.replace(graph, nodes=tuple(nodes), orders=orders)


def _pooled(total: Term) -> Tensor | None:
    """The tensor, if this is a plain sum over all its rows and columns."""
    if not isinstance(total, Expr) or total.op != "reduce" or total.dtype is not FLOAT32:
        return None
    (kind, variables), (body,) = total.detail, total.args
    if kind != "sum" or body.op != "load" or body.args[0] is not True or len(variables) != 2:
        return None
    image, outer = body.detail, body.args[1:3]
    is_whole = body.args[3:] == variables and image.shape[2:] == tuple(each.extent for each in variables)
    return image if is_whole and outer == axes(image.shape)[:2] else None
