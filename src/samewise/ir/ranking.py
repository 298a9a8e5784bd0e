"""The nodes that stand in for a `Sort` on a CPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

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
    """What a `Sort` of `keys` would hold at `rank` in the row that has the row-major number `row`.

    It looks first among the outputs of a `Shortlist`, if it has them.
    """

    keys: Tensor
    row: Term
    rank: Term
    shortlist: tuple[Tensor, ...] = ()

    FORMULAS = ("row", "rank")

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.keys, *self.shortlist)


@dataclass(frozen=True, eq=False)
class Shortlist(Definition):
    """For each element of a `Ranked`, two rows: the positions and the keys in a range where it most likely is.

    Each part of the keys' row has its lists at its own start. `tallies` has a pair for each: how many of its keys come
    before the range, and how many are listed.
    """

    keys: Tensor
    row: Term
    rank: Term
    tallies: Tensor

    MOST_PARTS: ClassVar[int] = 256

    FORMULAS = ("row", "rank")

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.keys,)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output, self.tallies)
