"""Exponentials and logarithms of whole vectors of float64, by their series, each good to about two roundings.

The functions of float32 that would magnify its own roundings are made of them too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from samewise.codegen.builder import Register
from samewise.codegen.trigonometry import polynomial

# (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2, and (2 * atanh(s) / s - 2) / s**2, in s**2, for |s| <= 0.172
_EXP = tuple(1 / math.factorial(k) for k in range(14, 1, -1))
_ATANH = tuple(2 / k for k in range(23, 1, -2))
# The high part has 32 bits, so that its product with any exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Adding this leaves a small number's nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**52
_ROOT_HALF = 0x3FE6A09E667F3BCD
# Stirling's series, in 1 / x**2, which is good to 1e-14 from 7 on, and sin(pi * r) / (pi * r), in r**2, for |r| <= 1/2
_STIRLING, _SHIFT = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12), 6
_SINC = tuple((-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(9, -1, -1))


def _reduced(x: Register, low: float) -> tuple[Register, Register]:
    """`exp(x)` is `2**power * (1 + near)`, for `x` from `low` up to where it overflows."""
    f = x.function
    x = f.select(x < low, low, f.select(x > 710.0, 710.0, x))
    power = f.fma(x, 1 / math.log(2), _ROUNDER) - _ROUNDER
    rest = f.fma(power, -_LOG_2_LOW, f.fma(power, -_LOG_2_HIGH, x))
    return power, f.fma(polynomial(rest, _EXP), rest * rest, rest)


def _two_to(power: Register) -> Register:
    biased = (power + (_ROUNDER + 1023)).convert("bitcast", "i64")
    return power.function.binary("shl", biased, 52).convert("bitcast", "double")


def _exp(x: Register) -> Register:
    power, near = _reduced(x, -746.0)
    # Two factors, since the power alone may not be a normal number where the result is one.
    half = x.function.intrinsic("floor", power * 0.5)
    return (near + 1.0) * _two_to(half) * _two_to(power - half)


def _expm1(x: Register) -> Register:
    f, (power, near) = x.function, _reduced(x, -40.0)
    half = _two_to(power - 1.0)
    return f.intrinsic("copysign", f.select(power.equals(0.0), near, f.fma(half, near, half - 0.5) * 2.0), x)


def _tanh(x: Register) -> Register:
    f = x.function
    less = _expm1(f.intrinsic("fabs", x) * -2.0)
    return f.intrinsic("copysign", less / (less + 2.0), x)


def _log(x: Register) -> Register:
    f, is_tiny = x.function, x < 2.0**-1022
    bits = f.select(is_tiny, x * 2.0**54, x).convert("bitcast", "i64")
    biased = f.binary("lshr", bits + ((1023 << 52) - _ROOT_HALF), 52)
    rest = (bits - f.binary("shl", biased - 1023, 52)).convert("bitcast", "double") - 1.0
    power = (biased | 0x4330000000000000).convert("bitcast", "double") - (2.0**52 + 1023)
    power = f.select(is_tiny, power - 54.0, power)
    # The logarithm of 1 + rest is twice the atanh of this ratio, and twice the ratio is rest - ratio * rest.
    ratio = rest / (rest + 2.0)
    small = f.fma(ratio, f.fma(polynomial(ratio * ratio, _ATANH), ratio * ratio, 0.0 - rest), power * _LOG_2_LOW)
    result = f.select(x < math.inf, f.fma(power, _LOG_2_HIGH, rest + small), x)
    return f.select(x < 0.0, math.nan, f.select(x.equals(0.0), -math.inf, result))


def _log1p(x: Register) -> Register:
    f, total = x.function, x + 1.0
    lost = f.select((total > 0.0) & (total < 2.0**53), (x - (total - 1.0)) / total, 0.0)
    return f.intrinsic("copysign", _log(total) + lost, x)


def power_of_floats(base: Register, exponent: Register) -> Register:
    f, size = base.function, base.function.intrinsic("fabs", base)
    logarithm = _log(size.convert("fpext", "double")) * exponent.convert("fpext", "double")
    is_one = (
        exponent.equals(0.0) | base.equals(1.0) | (size.equals(1.0) & f.intrinsic("fabs", exponent).equals(math.inf))
    )
    value = f.select(is_one, 1.0, _exp(logarithm).convert("fptrunc", "float"))
    is_whole, is_even = (f.intrinsic("rint", each).equals(each) for each in (exponent, exponent * 0.5))
    value = f.select(is_whole & ~is_even, f.intrinsic("copysign", value, base), value)
    return f.select(~is_whole & (base < 0.0) & (size < math.inf), math.nan, value)


def lgamma_of_float(x: Register) -> Register:
    """By Stirling's series a few steps further on, and by reflection for a negative `x`."""
    f, is_negative = x.function, x < 0.0
    size = f.intrinsic("fabs", x).convert("fpext", "double")
    far, steps = size + float(_SHIFT), functools.reduce(Register.__mul__, (size + float(k) for k in range(1, _SHIFT)))
    inverse, part = f.binary("fdiv", 1.0, far), f.intrinsic("fabs", size - f.intrinsic("rint", size))
    series = f.fma(polynomial(inverse * inverse, _STIRLING), inverse, math.log(2 * math.pi) / 2)
    steps = f.select(is_negative, steps / (polynomial(part * part, _SINC) * part), steps * size)
    value = (f.fma(far - 0.5, _log(far), series - far) - _log(steps)).convert("fptrunc", "float")
    value = f.select(x.equals(1.0) | x.equals(2.0), 0.0, f.select(is_negative, 0.0 - value, value))
    return f.select(size.equals(math.inf), math.inf, value)


FUNCTIONS: dict[str, Callable[[Register], Register]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
}
