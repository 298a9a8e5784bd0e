"""Sines, cosines and angles of whole vectors, each good to about two units in the last place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from samewise.codegen.builder import Register

# Near-minimax fits in x**2, highest power first.
# (sin(x) / x - 1) / x**2 and (cos(x) - 1 + x**2 / 2) / x**4 for |x| <= pi / 4
_SINE = (-0.000195140848, 0.00833215505, -0.166666546)
_COSINE = (2.44348459e-05, -0.00138873371, 0.0416666463)
# The same two by their series, for float64
_LONG_SINE, _LONG_COSINE = ([(-1) ** (k // 2) / math.factorial(k) for k in range(n, 2, -2)] for n in (17, 18))
# (atan(x) / x - 1) / x**2 for |x| <= 1
_ARCTANGENT = (
    *(0.00292068866, -0.0163679137, 0.0432118375, -0.0755221231),
    *(0.106660037, -0.142110551, 0.199937728, -0.333331527),
)
# What float64 leaves out of pi / 2, and what it leaves out of that.
_QUARTER_TURN_LOW, _QUARTER_TURN_LOWEST = math.cos(math.pi / 2), -1.4973849048591698e-33
# Up to here, the number of quarter turns fits in 32 bits and those hold enough digits of pi.
_LARGEST_ANGLE = 2.0**30
_LONGEST_CHAIN = 9


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    if x.kind == "double" and len(coefficients) > _LONGEST_CHAIN:
        # Two chains of half the length run at once. The largest term still comes last.
        square = x * x
        odd, even = (polynomial(square, coefficients[end::-2][::-1]) for end in (-3, -2))
        return x.function.fma(x.function.fma(odd, x, even), x, coefficients[-1])
    total = x.function.like(coefficients[0], x.kind, x.lanes)
    for coefficient in coefficients[1:]:
        total = x.function.fma(total, x, coefficient)
    return total


def sine(x: Register, quarter_turns: int, by_libm: Callable[[], Register]) -> Register:
    """Of `x` plus that many quarter turns. `by_libm` emits the same, for a vector that has a huge angle."""
    f, wide = x.function, x.convert("fpext", "double")
    turns = f.intrinsic("rint", wide * (2 / math.pi))
    rest = f.fma(turns, -_QUARTER_TURN_LOW, f.fma(turns, -math.pi / 2, wide))
    if x.kind == "double":
        rest = f.fma(turns, -_QUARTER_TURN_LOWEST, rest)
    rest = rest.convert("fptrunc", x.kind)
    of_sine, of_cosine = (_LONG_SINE, _LONG_COSINE) if x.kind == "double" else (_SINE, _COSINE)
    # Adding this leaves a whole number in the low bits of the sum.
    quadrant = (turns + 1.5 * 2**52).convert("bitcast", "i64").resize("i32") + quarter_turns
    square = rest * rest
    odd = f.select(x.equals(0.0), x, f.fma(polynomial(square, of_sine) * square, rest, rest))
    value = f.select((quadrant & 1).equals(0), odd, polynomial(square, (*of_cosine, -0.5, 1.0)))
    result = f.variable(f.select((quadrant & 2).equals(0), value, value * -1.0))
    is_huge = f.intrinsic("fabs", x) > _LARGEST_ANGLE
    with f.when(f.call(f"llvm.vector.reduce.or.{is_huge.mangled}", [is_huge], "i1")):
        result.set(f.select(is_huge, by_libm(), result.get()))
    return result.get()


def angle(y: Register, x: Register) -> Register:
    """C's `atan2`, of float32."""
    f = x.function
    across, up = f.intrinsic("fabs", x), f.intrinsic("fabs", y)
    is_steep = up > across
    smaller, larger = f.select(is_steep, across, up), f.select(is_steep, up, across)
    # Two zeros and two infinities have no quotient.
    ratio = f.select(smaller.equals(larger), f.select(larger > 0.0, f.like(1.0, "float"), 0.0), smaller / larger)
    square = ratio * ratio
    turned = f.fma(polynomial(square, _ARCTANGENT) * square, ratio, ratio)
    turned = f.select(is_steep, math.pi / 2 - turned, turned)
    turned = f.select(x.convert("bitcast", "i32") < 0, math.pi - turned, turned)
    return f.intrinsic("copysign", turned, y)
