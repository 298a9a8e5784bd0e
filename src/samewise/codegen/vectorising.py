"""Chooses the variable whose values fill the lanes of a vector."""

from __future__ import annotations

import math
from collections.abc import Sequence

from samewise.codegen.maths import POLYNOMIALS
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Term, variables_of, varies
from samewise.ir.layout import stride_along
from samewise.ir.rewriting import walk

# The example may be smaller than the calls to come, down to a single row.
_LEAST_SYMBOLIC_EXTENT = 12
# Rough cycles for each element that is gathered or scattered, and for adding up the lanes of a vector.
_GATHER = 1.5
_ACROSS_LANES = 12.0


def likely(extent: Term, hint: Evaluator) -> int:
    return extent if isinstance(extent, int) else max(int(hint(extent)), _LEAST_SYMBOLIC_EXTENT)


class LaneChooser:
    """Estimates cycles, in terms whose loads are flattened. A store counts as a load of its address."""

    def __init__(self, hint: Evaluator, lanes: int) -> None:
        self._hint, self._lanes = hint, lanes
        self._reductions: dict[Expr, tuple[float, Expr | None]] = {}

    def best(self, candidates: Sequence[Expr], terms: Sequence[Term], store: Term) -> tuple[float, Expr | None]:
        options = [
            (self._cost(terms, lane) + self._access(store, store, lane), lane) for lane in (*candidates[::-1], None)
        ]
        return min(options, key=lambda option: option[0])

    def of_reduction(self, node: Expr) -> tuple[float, Expr | None]:
        """For a reduction that is computed on its own, and not one to each lane of something else."""
        if node not in self._reductions:
            options = [
                (
                    self._cost(node.args, lane, node) + (_ACROSS_LANES * self.count(node) if lane is not None else 0),
                    lane,
                )
                for lane in (*node.detail[1][::-1], None)
            ]
            self._reductions[node] = min(options, key=lambda option: option[0])
        return self._reductions[node]

    def count(self, term: Term) -> int:
        return math.prod(likely(each.extent, self._hint) for each in variables_of(term))

    def _share(self, term: Term, lane: Expr | None) -> float:
        """The instructions that one value of `term` takes."""
        if lane is None or lane not in variables_of(term):
            return 1.0
        # How well the example's size fills the last vector says nothing of the next call's.
        extent = lane.extent if isinstance(lane.extent, int) else self._lanes
        return 1.2 * -(-extent // self._lanes) / max(extent, 1)

    def _access(self, term: Term, address: Term, lane: Expr | None) -> float:
        strided = lane is not None and stride_along(address, lane) not in (0, 1)
        return self.count(term) * self._share(term, lane) * (_GATHER * self._lanes if strided else 1)

    def _cost(self, terms: Sequence[Term], lane: Expr | None, reduction: Expr | None = None) -> float:
        total = self.count(reduction.args[0]) * self._share(reduction.args[0], lane) if reduction is not None else 0.0

        def enter(node: Expr) -> bool:
            nonlocal total
            if node.op == "reduce":
                total += self._cost(node.args, lane, node) if lane in node.variables else self.of_reduction(node)[0]
                return False
            return varies(node) and node.op not in ("variable",) and (node.reads or node.op not in ("sum", "product"))

        for node in walk(terms, enter):
            if node.op == "load":
                cost = self._access(node, node.args[1], lane)
            else:
                cost = self.count(node) * self._share(node, lane) * (10 if node.op in POLYNOMIALS else 1)
            total += cost
        return total
