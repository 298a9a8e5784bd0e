"""Whether the inputs of a square are even enough for Winograd's method: no 3x3 window's are far below the largest.

Magnitudes are compared by their bits, as integers. Those have the same order, with NaN above infinity.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Sequence

from samewise.codegen.builder import Operand, Register
from samewise.cpu.kernels.windows import Ending, Pixels
from samewise.ir.tiled import Winograd
from samewise.ir.winograd import LARGEST_INPUT, MOST_BINADES_APART, SMALLEST_INPUT

_MANTISSA_BITS = 23


class Evenness:
    """The test of the square that `pixels` points at. It must be shown all of the square's inputs first."""

    def __init__(self, pixels: Pixels, ending: Ending, node: Winograd) -> None:
        self._pixels, self._ending, self._node = pixels, ending, node
        self._frame, self._f = pixels.frame, pixels.frame.function
        self._largest = self._f.variable(0, "i32", self._frame.target.lanes)

    def include(self, inputs: Iterable[Register]) -> None:
        self._largest.set(self._f.maximum(self._largest.get(), _largest_magnitude(inputs)))

    def holds(self, top: Register, left: Register) -> Register:
        """`top` and `left` are the square's place in the output, since windows past its edge do not count."""
        f, side, lanes = self._f, self._node.side, self._largest.get()
        largest = f.call(f"llvm.vector.reduce.smax.{lanes.mangled}", [lanes], "i32")
        least = f.maximum(largest - (MOST_BINADES_APART << _MANTISSA_BITS), _bits(SMALLEST_INPUT))
        is_even = f.variable(largest <= _bits(LARGEST_INPUT))
        # Each window holds one of the four middle pixels, so those settle most squares.
        middle = (side // 2, side // 2 + 1)
        with f.when(~self._each_reaches([[(i, j)] for i in middle for j in middle], least)):
            rows, columns = map(self._frame.size, self._node.extents[2:])
            with (
                f.loop(0, f.minimum(rows - top, side)) as y,
                f.loop(0, f.minimum(columns - left, side)) as x,
                f.when(is_even.get()),
            ):
                is_even.set(self._each_reaches([[(y + i, x + j) for i in range(3) for j in range(3)]], least))
        return is_even.get()

    def _each_reaches(self, groups: Sequence[Sequence[tuple[Operand, Operand]]], least: Register) -> Register:
        """Whether each group of pixels has a magnitude of `least` or more, in any channel."""
        f, channels, count = self._f, self._node.input.shape[1], self._frame.target.lanes
        largest = [f.variable(0, "i32", count) for _ in groups]
        with f.loop(0, self._frame.size(channels), count) as c:
            lanes = self._ending.lanes(channels, c)
            for own, group in zip(largest, groups, strict=True):
                own.set(f.maximum(own.get(), _largest_magnitude(self._pixels.load(*at, lanes) for at in group)))
        reached = (own.get() >= least for own in largest)
        anywhere = (f.call(f"llvm.vector.reduce.or.{each.mangled}", [each], "i1") for each in reached)
        return functools.reduce(Register.__and__, anywhere)


def _largest_magnitude(vectors: Iterable[Register]) -> Register:
    magnitudes = [each.convert("bitcast", "i32") & 0x7FFFFFFF for each in vectors]
    return functools.reduce(magnitudes[0].function.maximum, magnitudes)


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack(">f", value), "big")
