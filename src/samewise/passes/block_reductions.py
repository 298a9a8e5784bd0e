"""Packs one side of each reduction over pairs of rows into panels, so that a tile of results can share its loads.

That serves what is no `MatMul`: products of float64 and of integers, and distances. Needs a fused graph.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping

from samewise.ir.blocked import Blocked
from samewise.ir.dtypes import BOOL, INDEX
from samewise.ir.elements import Tensor, reduce_over, when
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Term, axes
from samewise.ir.graph import Compute, Graph, Node
from samewise.ir.rewriting import loads, rebuild, reductions, substitute, transform
from samewise.passes.constants import constant_tensors

# With less than this along the rows, the columns or the reduction, packing costs more than a tile saves.
_SHORTEST = 4
# Computing a shallower one where it is needed costs less than storing it.
_SHALLOWEST_STORED = 16


def block_reductions(graph: Graph, vector_bits: int) -> Graph:
    blocker = _Blocker(graph, vector_bits)
    for node in graph.nodes:
        blocker.nodes.append(blocker.blocked(node) if isinstance(node, Compute) else node)
    return dataclasses.replace(graph, nodes=tuple(blocker.nodes))


def _in_order(total: Expr) -> list[Expr]:
    """Its free variables: the node's axes, and then those of the reductions around it."""
    return sorted(total.variables, key=lambda each: (each.detail < 0, abs(each.detail)))


def _replaced(body: Term, parts: Mapping[Expr, Term]) -> Term:
    return transform(body, lambda each: each.reads, lambda e, args: parts[e] if e in parts else rebuild(e, args))


class _Blocker:
    def __init__(self, graph: Graph, vector_bits: int) -> None:
        self.nodes: list[Node] = []
        self._hint, self._constants, self._vector_bits = Evaluator(graph.example), constant_tensors(graph), vector_bits

    def blocked(self, node: Compute) -> Compute:
        totals, variables = reductions(node.body), axes(node.output.shape)
        if len(totals) != 1 or totals[0].variables != set(variables) - {0}:
            return self._without_pairs(node, totals)
        if (pair := self._pair(totals[0])) is None:
            return node
        column, row = map(variables.index, pair)
        total = self._with_plain_rows(node, totals[0], *pair)
        sources = loads(total)
        width = 2 * self._vector_bits // max(total.dtype.bits, 32)
        packed = {
            each: self._packed(node, each, total, variables[column], width)
            for each in sources
            if variables[column] in each.variables
        }
        body = _replaced(node.body, {totals[0]: _replaced(total, packed)})
        return Blocked(node.output, body, row, column, width, origins=node.origins)

    def _with_plain_rows(self, node: Compute, total: Expr, column: Expr, row: Expr) -> Term:
        """Copies the windows of a padded convolution, since a mask on each load would cost more than its products."""
        (kind, depths), (term,) = total.detail, total.args
        factor = next((each for each in term.args if term.op == "multiply" and column not in each.variables), None)
        if factor is None or all(each.args[0] is True for each in loads(factor)):
            return reduce_over(kind, tuple(sorted(depths, key=self._count)), term)
        outer = [each for each in axes(node.output.shape) if each in factor.variables and each is not row]
        variables = (*outer, *(each for each in depths if each in factor.variables), row)
        windows = self._stored(f"{node.output.name}.windows", factor, variables)
        self.nodes.append(Compute(*windows, origins=node.origins))
        return _replaced(total, {factor: windows[0][variables]})

    def _stored(self, name: str, value: Expr, variables: tuple[Expr, ...]) -> tuple[Tensor, Term]:
        """A tensor with an axis for each of the variables of `value`, and its formula."""
        shape = tuple(each.extent for each in variables)
        tensor = Tensor(f"{name}{len(self.nodes)}", value.dtype, shape, value.low, value.high)
        return tensor, substitute(value, dict(zip(variables, axes(shape), strict=True)))

    def _without_pairs(self, node: Compute, totals: list[Expr]) -> Compute:
        """Gives a node of its own to each deep one that was fused with other reductions, as for the nearest point."""
        stored: dict[Expr, Term] = {}
        for total in totals:
            if (
                self._count(*total.detail[1]) >= _SHALLOWEST_STORED
                and not reductions(*total.args)
                and self._pair(total)
            ):
                variables = tuple(_in_order(total))
                tensor, body = self._stored(f"{node.output.name}.pairs", total, variables)
                self.nodes.append(self.blocked(Compute(tensor, body, origins=node.origins)))
                stored[total] = tensor[variables]
        return node.rewritten(lambda body: _replaced(body, stored)) if stored else node

    def _pair(self, total: Expr) -> tuple[Expr, Expr] | None:
        """The variables for the columns and for the rows of a tile."""
        sources = loads(total)
        is_indirect = bool(loads(*(arg for each in sources for arg in each.args)))
        if total.dtype in (BOOL, INDEX) or is_indirect or self._count(*total.detail[1]) < _SHORTEST:
            return None
        pairs = [(c, r) for c, r in itertools.permutations(_in_order(total)[::-1], 2) if self._suits(sources, r, c)]
        return max(pairs, key=lambda pair: self._is_constant(sources, pair[0]), default=None)

    def _count(self, *variables: Expr) -> int:
        return math.prod(self._hint(each.extent) for each in variables)

    def _is_constant(self, sources: list[Expr], column: Expr) -> bool:
        return all(each.detail in self._constants for each in sources if column in each.variables)

    def _suits(self, sources: list[Expr], row: Expr, column: Expr) -> bool:
        left, right = ([each for each in sources if axis in each.variables] for axis in (row, column))
        if not left or not right or not set(left).isdisjoint(right):
            return False
        # Weights are packed once, so a batch that is small in the example alone is no reason against it.
        may_grow = self._is_constant(sources, column) and not isinstance(row.extent, int)
        # A window that slides would be packed once for each of its taps.
        is_compact = all(self._count(*each.variables) <= self._hint(each.detail.size) for each in right)
        return is_compact and self._count(column) >= _SHORTEST and (may_grow or self._count(row) >= _SHORTEST)

    def _packed(self, node: Compute, source: Expr, total: Expr, column: Expr, width: int) -> Term:
        outer = [each for each in axes(node.output.shape) if each in source.variables and each is not column]
        depths = [each for each in total.detail[1] if each in source.variables]
        shape = (*(v.extent for v in outer), (column.extent + width - 1) // width, *(v.extent for v in depths), width)
        *own, lane = axes(shape)
        position = own.pop(len(outer)) * width + lane
        element = substitute(source, {**dict(zip([*outer, *depths], own, strict=True)), column: position})
        panels = Tensor(f"{node.output.name}.panels{len(self.nodes)}", source.dtype, shape)
        self.nodes.append(Compute(panels, when(position < column.extent, element, 0), origins=node.origins))
        return panels[(*outer, column // width, *depths, column % width)]
