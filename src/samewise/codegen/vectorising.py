"""Chooses the variable whose values fill the lanes of a vector."""

from __future__ import annotations

import math
from collections.abc import Sequence

from samewise.codegen.maths import POLYNOMIALS
from samewise.ir import numbers, sizes
from samewise.ir.bounds import never_negative
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Term, lowest, variables_of, varies
from samewise.ir.layout import linear_in, stride_along
from samewise.ir.rewriting import walk

# The example may be smaller than the calls to come, down to a single row.
_LEAST_SYMBOLIC_EXTENT = 12
# Rough cycles for each element that is gathered or scattered, and for adding up the lanes of a vector.
_GATHER = 1.5
_ACROSS_LANES = 12.0
# The instructions that pick the lanes out of a window.
_WINDOW = 3


def likely(extent: Term, hint: Evaluator) -> int:
    return extent if isinstance(extent, int) else max(int(hint(extent)), _LEAST_SYMBOLIC_EXTENT)


def window_of(address: Term, lane: Expr, count: int, is_aligned: bool = True) -> list[int] | None:
    """How far each lane's element is from the first lane's, if that is constant and two vectors hold them all.

    Such are every second element, and each element twice. If `is_aligned`, the first lane is a multiple of `count`.
    """
    _, step, rest = linear_in(address, lane)
    if not isinstance(step, int) or (rest != 0 and not is_aligned):
        return None
    offsets = [step * k for k in range(count)]
    for term, coefficient in sizes.terms(rest)[0].items():
        for factor in (each for each in sizes.factors(term) if lane in each.variables):
            own = _offsets_of_division(factor, lane, count)
            if own is None or (any(own) and factor is not term):
                return None
            offsets = [offset + coefficient * each for offset, each in zip(offsets, own, strict=True)]
    return offsets if max(offsets) - min(offsets) < 2 * count else None


def _offsets_of_division(term: Expr, lane: Expr, count: int) -> list[int] | None:
    if term.op not in ("floordiv", "mod"):
        return None
    shift, divisor, divide = term.args[0] - lane, term.args[1], numbers.OPERATIONS[term.op]
    if not (isinstance(shift, int) and isinstance(divisor, int)):
        return None
    # Either a vector holds whole periods, or it lies within one.
    repeats = count % divisor == 0 or divisor % count == shift % count == 0
    return [divide(shift + k, divisor) - divide(shift, divisor) for k in range(count)] if repeats else None


def _steps(index: Term, lane: Expr) -> tuple[float, float]:
    """The least and the most that an index moves for a step of `lane`."""
    if lane not in variables_of(index) or index is lane:
        return (1, 1) if index is lane else (0, 0)
    if index.op == "sum":
        ends = [sorted(c * end for end in _steps(term, lane)) for term, c in sizes.terms(index)[0].items()]
        return sum(least for least, _ in ends), sum(most for _, most in ends)
    if index.op in ("minimum", "maximum"):
        ends = [list(_steps(arg, lane)) for arg in index.args]
        return min(least for least, _ in ends), max(most for _, most in ends)
    if index.op == "mod" and _steps(index.args[0], lane) == (1, 1) and lowest(index.args[1]) >= 0:
        return -math.inf, math.inf if varies(index.args[1]) else 1
    if index.op == "select" and index.args[0].op == "nonnegative":
        # It wraps around, if the condition changes once and the index then falls back.
        direction = _steps(index.args[0].args[0], lane)
        later, earlier = index.args[1:] if direction == (1, 1) else index.args[:0:-1]
        falls = all(never_negative(a - b) for a in _branches(earlier) for b in _branches(later))
        if direction in ((1, 1), (-1, -1)) and falls:
            return -math.inf, max(_steps(earlier, lane)[1], _steps(later, lane)[1])
    return -math.inf, math.inf


def _branches(index: Term) -> list[Term]:
    is_choice = isinstance(index, Expr) and index.op == "select"
    return [each for arg in index.args[1:] for each in _branches(arg)] if is_choice else [index]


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

    def is_mostly_in_a_row(self, address: Term, lane: Expr) -> bool:
        """Whether it moves by one element for most steps of `lane` and by less for the rest, as at a reflected edge.

        A vector's elements then lie in a row if its first and last do.
        """
        least, most = _steps(address, lane)
        return least < most == 1 and likely(lane.extent, self._hint) >= 4 * self._lanes

    def _share(self, term: Term, lane: Expr | None) -> float:
        """The instructions that one value of `term` takes."""
        if lane is None or lane not in variables_of(term):
            return 1.0
        # How well the example's size fills the last vector says nothing of the next call's.
        extent = lane.extent if isinstance(lane.extent, int) else self._lanes
        return 1.2 * -(-extent // self._lanes) / max(extent, 1)

    def _access(self, term: Term, address: Term, lane: Expr | None) -> float:
        cost = 1.0
        if lane is not None and stride_along(address, lane) not in (0, 1):
            window, cost = window_of(address, lane, self._lanes), _GATHER * self._lanes
            is_whole_load = term is not address and lane not in variables_of(term.args[0])
            if window == list(range(self._lanes)):
                cost = 1
            elif window and is_whole_load and likely(lane.extent, self._hint) >= self._lanes:
                cost = _WINDOW
            elif is_whole_load and self.is_mostly_in_a_row(address, lane):
                cost = 2 * _WINDOW
        return self.count(term) * self._share(term, lane) * cost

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
