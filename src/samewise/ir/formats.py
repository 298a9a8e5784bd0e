"""The number formats that a product may be lowered to, and the plan that gives one to each layer.

A format fixes the integers, whatever instructions multiply them, so its error is the same on every CPU. The depth of a
product is cut into groups. Each group of a row of activations, and of a column of weights, has a scale of its own.

Scales bound a group's Euclidean norm as well as its largest element. By Cauchy and Schwarz a sum is then no larger than
the product of two norms, so it fits a narrow accumulator, and the elements keep more bits than if each had to allow for
all the others being as large.

A *mixed* format is for CPUs whose dots take narrow operands and keep sums of 32 bits. Any other runs a finer one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from samewise.ir.dtypes import BFLOAT16, INT8, DType

# A group is a whole number of these: the elements that a kernel rounds at once.
CHUNK = 8
# Added to a scale, so that it has an inverse. It is more than all the squares of a group that underflow.
TINY = 2.0**-100


class Range(NamedTuple):
    """Integers of that many `bits`. Before rounding, no element passes `peak`, and no strand's norm passes `norm`."""

    bits: int
    peak: float
    norm: float = math.inf


@dataclass(frozen=True)
class Format:
    """`group` is the most elements that share a scale.

    A group may be two `strands`, which take turns at pairs of elements and are summed apart. The `peak` of the weights
    then holds for the sum of each pair too.

    A mixed format names the type of its `operands`. If that is a float there are no scales, and an element is the sum
    of that many `parts`. A CPU without a dot for it takes the `substitute`, or else float32.
    """

    name: str
    activations: Range
    weights: Range
    group: int
    strands: int = 1
    operands: DType | None = None
    parts: int = 1
    substitute: str | None = None

    @property
    def is_float(self) -> bool:
        return self.operands is BFLOAT16

    @property
    def products(self) -> list[tuple[int, int]]:
        """The pairs of parts that are multiplied. Each shares one with the pair before it, which then stays loaded."""
        return [(0, 0)] if self.parts == 1 else [(1, 0), (0, 0), (0, 1)]

    def grouping(self, depth: int) -> tuple[int, int]:
        """The number of groups and their size. Together they may be a little longer than `depth`."""
        groups = -(-depth // self.group)
        return groups, -(-depth // (groups * CHUNK)) * CHUNK


# Rounding adds at most half the root of a strand's length to its norm. With that, the products of these norms are
# still under 2**31, and for int8 under 2**15.
_WIDE = Range(16, 32700, 32700)
# This leaves room to add a narrow weight.
_ROOMY = Range(16, 32600, 32600)
_FLOAT, _WHOLE_ROW = Range(16, math.inf), 1 << 48
_EVERY = (
    Format("int16", _WIDE, Range(16, 32700, 65000), group=512),
    Format("int8 weights", _ROOMY, Range(8, 127), group=128),
    Format("int8", Range(8, 127, 176), Range(8, 127, 176), group=128, strands=2),
    Format("coarse int8", Range(8, 127, 174), Range(8, 127, 174), group=384, strands=2),
    Format("int4 weights", _ROOMY, Range(4, 7.49), group=64),
    Format("split bfloat16", _FLOAT, _FLOAT, group=_WHOLE_ROW, operands=BFLOAT16, parts=2),
    Format("bfloat16", _FLOAT, _FLOAT, group=_WHOLE_ROW, operands=BFLOAT16),
    Format("full int8", Range(8, 127), Range(8, 127), group=512, operands=INT8, substitute="int8 weights"),
)
FORMATS = {each.name: each for each in _EVERY}


@dataclass(frozen=True, eq=False)
class Rounding:
    """How one layer is lowered.

    Each input channel has its element of `centres` taken off, and is multiplied by that of `gains`, before it is
    rounded. The weights and a bias undo both. That spends the bits on what varies, and evens out the channels. In
    bfloat16, the centres only tell how to correct the bias for the rounding of the weights.

    A 3x3 convolution takes Winograd's method if there is a `side` for its squares. That magnifies the rounding, so it
    is no choice of the target's.
    """

    format: Format
    side: int | None = None
    centres: np.ndarray[Any, Any] | None = None
    gains: np.ndarray[Any, Any] | None = None


class Layer(NamedTuple):
    """A use of a weight, or attention, named so that it is found again in every trace of the model.

    The `inputs` and `outputs` of attention are the widths of a key and of a value, or 0 if calls may differ in them.
    """

    weight: str
    inputs: int
    outputs: int


@dataclass(frozen=True, eq=False)
class PrecisionPlan:
    """The layers that are lowered. All others stay as they are."""

    roundings: Mapping[Layer, Rounding] = field(default_factory=dict)
