"""The node of a formula that reduces over pairs of rows, as a matrix product does, in any type and by any function."""

from __future__ import annotations

from dataclasses import dataclass

from samewise.ir.graph import Compute


@dataclass(frozen=True, eq=False)
class Blocked(Compute):
    """Its body has one reduction, none of whose loads depends on both the axis `row` and the axis `column`.

    Those that depend on the column are from panels of `width` columns, in which any of the lanes may be read.
    """

    row: int
    column: int
    width: int
