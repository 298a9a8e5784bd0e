"""Attention and depthwise convolutions in a lower format.

Their integers come in *words* of 32 bits, each with the neighbours along the sum that a dot takes at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from samewise.ir.dtypes import FLOAT32
from samewise.ir.elements import Tensor
from samewise.ir.expr import Term
from samewise.ir.formats import Format
from samewise.ir.graph import Attention
from samewise.ir.scalars import cast, maximum
from samewise.ir.tiled import Window

# The channels of a depthwise layer that are rounded together: a line of the cache.
SHARE = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerAttention(Attention):
    """Each key and each value has a scale of its own, so one that is masked changes nothing for the others.

    `key` loads the first integer of [position, depth], whose rows are whole words, and `key_step` is their unit.
    `value` loads the first word of [word of positions, channel], in which `value_range` stands for `value_peak`.
    Both scales are NaN for a row that is not finite. It sets the flag `overflow` wherever it gives NaN.
    """

    format: Format
    key_step: Term
    value_peak: Term
    value_range: float
    overflow: Tensor

    FORMULAS: ClassVar[tuple[str, ...]] = (*Attention.FORMULAS, "key_step", "value_peak")

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output, self.overflow)


@dataclass(frozen=True, eq=False)
class IntegerDepthwise(Window):
    """One channel to a group, and no gaps between the taps of a row. The channels are padded to whole shares.

    `words` is [share, kernel row, word of taps, channel], and `scales` has the unit of each channel. The floats of
    `filters`, which is [share, kernel row, kernel column, channel], serve where the input is not finite.
    """

    stride: tuple[int, ...]
    row_step: int
    format: Format
    words: Tensor
    scales: Tensor

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.input, self.filters, self.words, self.scales)


def before_rounding(bound: float, growth: Term) -> Term:
    """The norm at which to round, if it may then be `bound`. Rounding adds at most `growth`, or doubles it."""
    return maximum(bound - cast(growth, FLOAT32), bound / 2)
