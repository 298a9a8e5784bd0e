"""The node of a scan that keeps its running value out of memory."""

from __future__ import annotations

from dataclasses import dataclass

from samewise.ir.dtypes import DType
from samewise.ir.expr import Expr, Shape, Term, axes, make
from samewise.ir.graph import Definition


@dataclass(frozen=True, eq=False)
class Scan(Definition):
    """Along `axis`, a running value starts as the first `element`, and then becomes `combined` with each other one.

    `combined` is an associative formula of `running` and `following`. What is stored is `result`, a formula of
    `running` and of the output's axes.
    """

    axis: int
    running: Expr
    following: Expr
    element: Term
    combined: Term
    result: Term

    FORMULAS = ("element", "combined", "result")

    @property
    def loop_variables(self) -> Shape:
        return (*axes(self.output.shape), self.running, self.following)

    @property
    def stored(self) -> tuple[Term, ...]:
        return (self.result,)


def operand(name: str, dtype: DType) -> Expr:
    return make("variable", dtype, (0,), name)
