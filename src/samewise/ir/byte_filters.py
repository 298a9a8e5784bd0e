"""The node that resizes an image of bytes along one axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from samewise.ir.dtypes import INT16, UINT8
from samewise.ir.elements import Tensor
from samewise.ir.expr import Shape, Term, axes
from samewise.ir.graph import Definition
from samewise.ir.scalars import all_of, equal


@dataclass(frozen=True, eq=False)
class ByteFilter(Definition):
    """A filter in fixed point along `axis`, one of the last two of four. `source` is a formula with `length` there.

    Output `i` is the sum of its first `taps` weights times the bytes from `start` on, shifted right by `bits`, rounded
    and saturated. `start` is a formula of `i`. Its weight `k` is `weights[k // BLOCK, i, k % BLOCK]`, and is 0 from
    `taps` on and beyond the source's end.
    """

    axis: int
    source: Term
    length: Term
    start: Term
    weights: Tensor
    taps: Term
    bits: Term

    FORMULAS = ("source", "start", "taps", "bits")
    # The table of weights has whole groups of outputs, and whole blocks of taps.
    GROUP: ClassVar[int] = 8
    BLOCK: ClassVar[int] = 16

    @classmethod
    def padded(cls, outputs: Term) -> Term:
        return (outputs + cls.GROUP - 1) // cls.GROUP * cls.GROUP

    @property
    def source_axes(self) -> Shape:
        return axes(tuple(self.length if k == self.axis else n for k, n in enumerate(self.output.shape)))

    @property
    def fits(self) -> Term:
        """Whether its tensors have the types and shapes that a kernel relies on."""
        output, weights = self.output, self.weights
        forms = (output.dtype, len(output.shape), weights.dtype, weights.shape[2:])
        if forms != (UINT8, 4, INT16, (self.BLOCK,)):
            return False
        return all_of(equal(weights.shape[1], self.padded(output.shape[self.axis])), self.length > 0)

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.weights,)

    @property
    def loop_variables(self) -> Shape:
        return (*axes(self.output.shape), self.source_axes[self.axis])

    @property
    def sizes(self) -> Shape:
        return (self.length,)
