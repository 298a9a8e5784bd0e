"""Attention for a few queries, as when text is generated a token at a time."""

from __future__ import annotations

from dataclasses import dataclass

from samewise.ir.expr import Expr, Shape, Term, axes
from samewise.ir.graph import Definition


@dataclass(frozen=True, eq=False)
class AttentionPieces(Definition):
    """What each piece of `piece_length` keys adds to an `Attention`, whose formulas these are.

    The output's axes are (*batch, member, piece, slot). The members of a group differ in their queries, biases and
    visibility alone. The slots hold the sum of the values for each `channel`, weighted by `exp(score - largest)`, then
    that largest score, then the sum of the weights.
    """

    piece_length: int
    depth: Expr
    position: Expr
    channel: Expr
    query: Term
    key: Term
    value: Term
    bias: Term
    scale: Term
    visible: Term

    FORMULAS = ("query", "key", "value", "bias", "scale", "visible")

    @property
    def loop_variables(self) -> Shape:
        return (*axes(self.output.shape)[:-2], self.depth, self.position, self.channel)

    @property
    def sizes(self) -> Shape:
        return self.depth.extent, self.position.extent
