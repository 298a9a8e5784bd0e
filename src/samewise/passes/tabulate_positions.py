"""Computes once, into a table, each position and weight that a resize would compute again for every row.

Needs a fused graph with layouts. Only the innermost axis matters: a kernel hoists what depends on another.
"""

from __future__ import annotations

import dataclasses

from samewise.ir.dtypes import INDEX, INT64
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, axes
from samewise.ir.graph import Compute, Graph, Node
from samewise.ir.layout import order_of
from samewise.ir.rewriting import rebuild, substitute, transform, walk
from samewise.ir.scalars import cast

# Less does not repay the kernels of the tables.
_FEWEST_ELEMENTS, _FEWEST_ROWS = 1 << 13, 8


def tabulate_positions(graph: Graph) -> Graph:
    hint = Evaluator(graph.example)
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Compute) and (size := hint(node.output.size)) >= _FEWEST_ELEMENTS:
            column = axes(node.output.shape)[order_of(node.output, graph.orders)[-1]]
            if isinstance(column, Expr) and size >= _FEWEST_ROWS * hint(column.extent):
                node = _tabulated(node, column, nodes)
        nodes.append(node)
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _tabulated(node: Compute, column: Expr, earlier: list[Node]) -> Compute:
    def is_own(part: Expr) -> bool:
        return part.variables == {column} and not part.reads

    def is_around(part: Expr) -> bool:
        return column in part.variables and not is_own(part)

    def entry(part: Expr) -> Term:
        stored = cast(part, INT64 if part.dtype is INDEX else part.dtype)
        table = Tensor(f"{node.output.name}.table{len(earlier)}", stored.dtype, (column.extent,), part.low, part.high)
        earlier.append(Compute(table, substitute(stored, {column: axes(table.shape)[0]}), origins=node.origins))
        return cast(table[column], part.dtype)

    operands = dict.fromkeys(arg for part in walk([node.body], is_around) for arg in part.args if isinstance(arg, Expr))
    entries: dict[Term, Term] = {part: entry(part) for part in operands if is_own(part) and _rounds_to_position(part)}

    def change(part: Expr, args: Shape) -> Term:
        return rebuild(part, tuple(entries.get(arg, arg) for arg in args))

    return node.rewritten(lambda body: transform(body, is_around, change)) if entries else node


def _rounds_to_position(part: Expr) -> bool:
    steps = walk([part], lambda each: bool(each.variables))
    return any(each.op == "cast" and each.dtype.is_integer and each.args[0].dtype.is_float for each in steps)
