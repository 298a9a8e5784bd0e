"""Makes a long reduction to one number in two stages, so that threads can share the first.

Needs layouts, and totals in nodes of their own. Neither the pieces nor the result depend on the threads.
"""

from __future__ import annotations

import dataclasses
import math

from samewise.ir.dtypes import BOOL, INDEX, INT64
from samewise.ir.elements import COMBINE, Tensor, load, reduce, reduce_over
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, axes, dtype_of, highest, variable, variables_of
from samewise.ir.graph import Compute, Graph, Node
from samewise.ir.layout import address, as_one_axis, merge_axes, outermost_first
from samewise.ir.rewriting import loads, rebuild, reductions, substitute, transform, walk
from samewise.ir.scalars import cast
from samewise.ir.sizes import recombine
from samewise.passes.constants import constant_tensors

# A piece hides the adding up of its lanes, and a few of them the waking of the threads. So does a row of the least.
_PIECE, _FEWEST_PIECES, _SHORTEST_ROW = 8192, 4, 256


def share_totals(graph: Graph) -> Graph:
    sharer, constants = _Sharer(graph), constant_tensors(graph)
    for node in graph.nodes:
        if isinstance(node, Compute) and node.output.size == 1 and node.output not in constants:
            node = sharer.shared(node)
        sharer.nodes.append(node)
    return dataclasses.replace(graph, nodes=tuple(sharer.nodes))


def _recombined(part: Expr, operands: Shape) -> Term:
    return recombine(rebuild(part, operands)) if part.op == "sum" else rebuild(part, operands)


class _Sharer:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self._orders, self._hint = graph.orders, Evaluator(graph.example)

    def shared(self, node: Compute) -> Compute:
        def change(part: Expr, operands: Shape) -> Term:
            total = rebuild(part, operands)
            if not isinstance(total, Expr) or total.op != "reduce" or total.variables:
                return total
            return self._stored(node, self._in_stages(node, total) if self._is_long(total) else total, ())

        if not any(self._is_long(each) for each in reductions(node.body) if not each.variables):
            return node
        return node.rewritten(lambda body: transform(body, lambda part: part.reads, change))

    def _is_long(self, total: Expr) -> bool:
        """Most models have checks of a few indices, so those go by the example. Any other may grow."""
        length = math.prod(each.extent for each in total.detail[1])
        return bool((self._hint if total.dtype is BOOL else highest)(length) >= _FEWEST_PIECES * _PIECE)

    def _in_stages(self, node: Compute, total: Expr) -> Term:
        (kind, variables), (body,) = total.detail, total.args
        sources = sorted(loads(body), key=lambda each: -len(each.variables))
        places = [address(each.detail, each.args[1:], self._orders) for each in sources]
        operations = walk([body], lambda each: each.op != "load" and each.dtype is not INDEX)
        places += [arg for each in operations for arg in each.args if dtype_of(arg) is INDEX and variables_of(arg)]
        variables = outermost_first(variables, places[0] if places else 0, self._hint)
        length = math.prod(each.extent for each in variables)
        if len(merge_axes(variables, places)[0]) > 1:
            row, *inner = variables
            if self._hint(math.prod(each.extent for each in inner)) < _SHORTEST_ROW:
                return total
            return reduce_over(kind, (row,), self._stored(node, reduce_over(kind, tuple(inner), body), (row,)))
        flat, piece = variable(length), variable(length // _PIECE)
        (body,) = as_one_axis(variables, flat, [body])
        body = transform(body, lambda each: bool(each.variables), _recombined)
        own = reduce(kind, [_PIECE], lambda k: substitute(body, {flat: piece * _PIECE + k}))
        rest = reduce(kind, [length % _PIECE], lambda k: substitute(body, {flat: length // _PIECE * _PIECE + k}))
        return COMBINE[kind](reduce_over(kind, (piece,), self._stored(node, own, (piece,))), rest)

    def _stored(self, node: Compute, value: Term, variables: tuple[Expr, ...]) -> Term:
        if not isinstance(value, Expr):
            return value
        shape, stored = tuple(v.extent for v in variables), cast(value, INT64 if value.dtype is INDEX else value.dtype)
        tensor = Tensor(f"{node.output.name}.part{len(self.nodes)}", stored.dtype, shape, stored.low, stored.high)
        body = substitute(stored, dict(zip(variables, axes(shape), strict=True)))
        self.nodes.append(Compute(tensor, body, origins=node.origins))
        return cast(load(tensor, variables), value.dtype)
