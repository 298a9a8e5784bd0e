"""Arranges long reductions so that groups of threads can share them, and so that there are enough groups.

Needs layouts. Afterwards the long reductions that a `Compute` holds outside other reductions all have the same
variables, and one with few results is made in two stages.
"""

from __future__ import annotations

import dataclasses
import math

from samewise.gpu.nodes import is_long
from samewise.ir.dtypes import INDEX, INT64
from samewise.ir.elements import Tensor, identity, reduce, when
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, axes, highest, variable
from samewise.ir.graph import Compute, Graph, Node
from samewise.ir.layout import address, as_one_axis, order_of, outermost_first
from samewise.ir.rewriting import loads, rebuild, reductions, substitute, transform
from samewise.ir.scalars import cast

# One block reduces this many terms in a few microseconds.
_PIECE = 8192
# With fewer results than this, a block for each leaves most of a GPU idle.
_FEW_RESULTS = 256


def split_reductions(graph: Graph) -> Graph:
    splitter = _Splitter(graph)
    for node in graph.nodes:
        if isinstance(node, Compute):
            splitter.add(node)
        else:
            splitter.nodes.append(node)
    return dataclasses.replace(graph, nodes=tuple(splitter.nodes))


class _Splitter:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self._orders, self._hint = graph.orders, Evaluator(graph.example)

    def add(self, node: Compute) -> None:
        own = [axes(node.output.shape)[k] for k in order_of(node.output, self._orders)]
        long = [each for each in reductions(node.body) if is_long(each) and each.variables <= set(own)]
        widest = frozenset().union(*(each.variables for each in long))

        # The first stage of one reduction must not hold the second stage of another.
        is_staged = len(long) > 1 and any(map(self._has_few_results, long))

        def change(part: Expr, operands: Shape) -> Term:
            new = rebuild(part, operands)
            if part not in long or not isinstance(new, Expr) or new.op != "reduce":
                return new
            if self._has_few_results(new):
                new = self._in_two_stages(node, new, own)
            # A total that every thread needs would be made again by each group.
            is_total = not part.variables and node.output.size != 1
            return self._stored(node, new, own) if is_total or is_staged or part.variables != widest else new

        self.nodes.append(
            node.rewritten(lambda body: transform(body, lambda part: part.reads, change)) if long else node
        )

    def _has_few_results(self, reduction: Expr) -> bool:
        length = math.prod(each.extent for each in reduction.detail[1])
        if not reduction.variables:
            return bool(highest(length) > 4 * _PIECE)  # Whatever the example's size: no other kernel would do.
        results = math.prod(each.extent for each in reduction.variables)
        return bool(self._hint(length) > 4 * _PIECE and self._hint(results) < _FEW_RESULTS)

    def _in_two_stages(self, node: Compute, reduction: Expr, own: list[Term]) -> Term:
        kind, variables = reduction.detail
        length = math.prod(each.extent for each in variables)
        piece, flat = variable((length + _PIECE - 1) // _PIECE), variable(length)
        (body,) = as_one_axis(self._in_memory_order(reduction), flat, reduction.args)

        def term(k: Term) -> Term:
            index = piece * _PIECE + k
            return when(index < length, substitute(body, {flat: index}), identity(kind, reduction.dtype))

        partial = self._stored(node, reduce(kind, [_PIECE], term), [*own, piece])
        return reduce(kind, [piece.extent], lambda k: substitute(partial, {piece: k}))

    def _in_memory_order(self, reduction: Expr) -> list[Expr]:
        source = max(loads(reduction), key=lambda each: len(each.variables), default=None)
        place = 0 if source is None else address(source.detail, source.args[1:], self._orders)
        return outermost_first(reduction.detail[1], place, self._hint)

    def _stored(self, node: Compute, value: Term, own: list[Term]) -> Term:
        """A load of `value`, which an earlier node computes with its axes in the order of `own`."""
        if not isinstance(value, Expr):
            return value
        variables = tuple(each for each in own if each in value.variables)
        shape, stored = (
            tuple(each.extent for each in variables),
            cast(value, INT64 if value.dtype is INDEX else value.dtype),
        )
        tensor = Tensor(f"{node.output.name}.part{len(self.nodes)}", stored.dtype, shape, stored.low, stored.high)
        body = substitute(stored, dict(zip(variables, axes(shape), strict=True)))
        self.nodes.append(Compute(tensor, body, origins=node.origins))
        return cast(tensor[variables], value.dtype)
