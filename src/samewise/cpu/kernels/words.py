"""The arithmetic of kernels whose lanes each hold a word of narrow integers, and sum its products on their own."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from samewise.codegen.builder import Operand, Register
from samewise.codegen.instructions import kind_of
from samewise.codegen.kernel import Frame
from samewise.ir.formats import FORMATS, Format

# Adding this rounds a float to a whole number, which is then in its low bits.
ROUNDER = 1.5 * 2.0**23


class Words:
    """A word is `length` integers of `bits`. Those on the dot's left have `offset` added, if it takes no signs."""

    def __init__(self, frame: Frame, form: Format) -> None:
        self._target, self._f, self.lanes = frame.target, frame.function, frame.target.lanes
        self.dot = dot = frame.target.dot_for(form)
        self.length, self.bits = dot.products_per_word, dot.left.bits
        self.offset = 0 if dot.left.is_signed else 1 << dot.left.bits - 1

    def zeros(self) -> Register:
        """Sums to start from."""
        return self._f.constant(0, kind_of(self.dot.sum), self.lanes * 32 // self.dot.sum.bits)

    def add(self, sums: Register, left: Register, right: Register) -> Register:
        return self.dot.add(sums, left.reinterpret(kind_of(self.dot.left)), right.reinterpret(kind_of(self.dot.right)))

    def without_offset(self, sums: Register, right: Register) -> Register:
        """`sums`, less what the offset will add to the products with `right`."""
        if not self.offset:
            return sums
        offsets = self._f.constant(self.offset, kind_of(self.dot.left), self.lanes * self.length)
        return sums - self.add(self.zeros(), offsets, right)

    def broadcast(self, place: Register) -> Register:
        return self._f.like(self._f.load(place), "float", self.lanes)

    def rounded(self, x: Register, factor: Operand, offset: int = 0) -> Register:
        """Only its low bits count."""
        return self._f.fma(x, factor, ROUNDER + offset).reinterpret("i32")

    def joined(self, integers: Sequence[Register]) -> Register:
        parts = (self._f.binary("shl", each & (1 << self.bits) - 1, k * self.bits) for k, each in enumerate(integers))
        return functools.reduce(Register.__or__, parts)

    def as_floats(self, sums: Register) -> Register:
        f = self._f
        if sums.kind == "i16":
            # A word has a lane for each strand, and the dot of int16 adds neighbours.
            widening = self._target.dot_for(FORMATS["int16"])
            sums = widening.add(f.constant(0, "i32", self.lanes), sums, f.constant(1, "i16", sums.lanes))
        return sums.convert("sitofp", "float")


def magnitude(x: Register) -> Register:
    return x.function.intrinsic("fabs", x)


def larger(a: Register, b: Register) -> Register:
    """Of floats that are not negative. Their bits have the same order, with NaN above all."""
    return a.function.intrinsic("umax", a.reinterpret("i32"), b.reinterpret("i32")).reinterpret("float")


def anywhere(mask: Register) -> Register:
    return mask.function.call(f"llvm.vector.reduce.or.{mask.mangled}", [mask], "i1")
