"""The nodes that stand in for a `Sort` on a CPU."""

from __future__ import annotations

from dataclasses import dataclass

from samewise.ir.elements import Tensor
from samewise.ir.expr import Term
from samewise.ir.graph import Definition, Sort


@dataclass(frozen=True, eq=False)
class SharedSort(Sort):
    """A sort of whole rows, of which several threads may each do a part. They share `spare`, shaped like the output."""

    spare: Tensor

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output, self.spare)


@dataclass(frozen=True, eq=False)
class Ranked(Definition):
    """What a `Sort` of `keys` would hold at `rank` in the row that has the row-major number `row`."""

    keys: Tensor
    row: Term
    rank: Term

    FORMULAS = ("row", "rank")

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.keys,)
