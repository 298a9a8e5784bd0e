"""Functions of floats. Those that networks spend time in are polynomials in float32; the rest call libm."""

from __future__ import annotations

import math
from collections.abc import Sequence

from samewise.codegen import trigonometry
from samewise.codegen.builder import BYTES, Register
from samewise.codegen.trigonometry import polynomial

_INTRINSICS = ("floor", "ceil", "trunc", "rint", "sqrt", "copysign")

# Near-minimax fits, highest power first, each good to about one unit in the last place.
# (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2
_EXP = (0.0013814613, 0.00836870984, 0.0416683874, 0.166665207, 0.499999935)
# (log(1 + f) - f + f**2 / 2) / f**3 for sqrt(1/2) <= 1 + f <= sqrt(2)
_LOG = (-0.0763449303, 0.127615756, -0.131601831, 0.142017582, -0.166233573, 0.200012269, -0.25000821, 0.333333317)
# (tanh(x) / x - 1) / x**2, in x**2, for |x| <= 0.625
_TANH = (-0.00571704451, 0.0206505868, -0.0537434979, 0.133314913, -0.333332839)
# erf(x) / x - 1, in x**2, for |x| <= 0.95
_ERF_NEAR = (-0.000588677611, 0.00497311725, -0.0267533348, 0.112814665, -0.376124627, 0.128379145)
# log2(erfc(x)) / x for 0.95 <= x <= 4
_ERF_FAR = (0.000304273315, -0.00460320657, 0.032915569, -0.151698969, -0.917266417, -1.62806797)
# The same from 0 on, which is good to 2e-7 absolutely, and so to few digits near 0.
_ERF_COARSE = (0.000100221424, -0.000461576377, -0.00230222705, 0.0294524991, -0.148963659, -0.918328647, -1.62791373)
# (2**r - 1) / r for |r| <= 1/2
_EXP2 = (0.00132647269, 0.00967151266, 0.0555073374, 0.240222421, 0.693146978)

# Few bits, so that a small multiple of it is exact.
_LOG_2_HIGH = 0.693359375
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH
# Adding this leaves a small float's nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23


def apply(name: str, operands: Sequence[Register], has_scalef: bool) -> Register:
    x, f = operands[0], operands[0].function
    if name in _INTRINSICS:
        return f.intrinsic(name, *operands)
    if x.kind == "float" and name in POLYNOMIALS:
        return POLYNOMIALS[name](x, has_scalef)
    if name == "one_plus_decay":
        return apply("exp", [0.0 - x], has_scalef) + 1.0
    operands = f.alike(*operands)
    if x.kind == "float" and operands[0].lanes > 1:
        if name in ("sin", "cos"):
            return trigonometry.sine(x, int(name == "cos"), lambda: _by_libm(name, operands))
        if name == "atan2":
            return trigonometry.angle(*operands)
    return _by_libm(name, operands)


def _by_libm(name: str, operands: Sequence[Register]) -> Register:
    x, f, lanes = operands[0], operands[0].function, operands[0].lanes
    name = name_in_c(name, x.kind)
    if lanes == 1:
        return f.call(name, operands, x.kind)
    slots = [f.stack(lanes * BYTES[x.kind]) for _ in operands]
    for operand, slot in zip(operands, slots, strict=True):
        f.store(operand, slot)
    with f.loop(0, lanes) as lane:
        f.store(
            f.call(name, [f.load(slot.at(lane, x.kind), x.kind) for slot in slots], x.kind), slots[0].at(lane, x.kind)
        )
    return f.load(slots[0], x.kind, lanes)


def is_in_libm(name: str, kind: str) -> bool:
    """Whether `apply` would call a function for a scalar."""
    return name not in (*_INTRINSICS, "one_plus_decay") and not (kind == "float" and name in POLYNOMIALS)


def name_in_c(name: str, kind: str) -> str:
    return name.removeprefix("coarse_") + ("f" if kind == "float" else "")


def at_least(x: Register, bound: float | Register) -> Register:
    """One instruction on x86, and NaN stays NaN."""
    return x.function.select(x < bound, bound, x)


def at_most(x: Register, bound: float | Register) -> Register:
    return x.function.select(x > bound, bound, x)


def exp(x: Register, has_scalef: bool) -> Register:
    f = x.function
    shifted, power, rest = _reduced(at_most(at_least(x, -104.0), 89.0))
    mantissa = f.fma(polynomial(rest, (*_EXP, 1.0)), rest, 1.0)
    if has_scalef and x.lanes % 16 == 0:
        return _scalef(mantissa, power)
    # Two factors, since the power alone may not be a normal float where the result is one.
    whole = shifted.convert("bitcast", "i32") - 0x4B400000
    half = f.binary("ashr", whole, 1)
    for part in (half, whole - half):
        mantissa = mantissa * f.binary("shl", part + 127, 23).convert("bitcast", "float")
    return mantissa


def softmax_weight(x: Register) -> Register:
    """`exp` of at most 0, but 0 where it is too small to count beside 1. Denormal products are very slow."""
    shifted, _, rest = _reduced(at_least(x, -80.0), bias=127)
    return polynomial(rest, (*_EXP, 1.0, 1.0)) * x.function.select(x < -80.0, 0.0, _as_exponent(shifted))


def _one_plus_decay(x: Register, _: bool) -> Register:
    """`1 + exp(-x)`. Beside the 1, no result is small enough to need care, so one power of two does."""
    # Half the power is a float even where the power is not, and the polynomial is doubled for it.
    shifted, _power, rest = _reduced(at_most(at_least(x, -89.0), 80.0), bias=126, sign=-1)
    rising = [2 * each * (-1) ** k for k, each in enumerate(reversed((*_EXP, 1.0, 1.0)))]
    return x.function.fma(polynomial(rest, rising[::-1]), _as_exponent(shifted), 1.0)


def _reduced(x: Register, bias: int = 0, sign: int = 1) -> tuple[Register, Register, Register]:
    """`exp(sign * x)` is `2**power * exp(sign * rest)`. The low bits of `shifted` hold `power + bias`."""
    f = x.function
    shifted = f.fma(x, sign / math.log(2), _ROUNDER + bias)
    power = shifted - (_ROUNDER + bias)
    rest = f.fma(power, -sign * _LOG_2_LOW, f.fma(power, -sign * _LOG_2_HIGH, x))
    return shifted, power, rest


def _as_exponent(shifted: Register) -> Register:
    """The power of two whose biased exponent is in the low bits of `shifted`."""
    return shifted.function.binary("shl", shifted.convert("bitcast", "i32"), 23).convert("bitcast", "float")


def _scalef(mantissa: Register, power: Register) -> Register:
    f = mantissa.function
    if mantissa.lanes > 16:
        halves = (range(mantissa.lanes // 2), range(mantissa.lanes // 2, mantissa.lanes))
        low, high = (_scalef(f.shuffle(mantissa, mantissa, half), f.shuffle(power, power, half)) for half in halves)
        return f.shuffle(low, high, range(mantissa.lanes))
    every_lane, current_rounding = f.constant(-1, "i16"), f.constant(4, "i32")
    return f.call(
        "llvm.x86.avx512.mask.scalef.ps.512", [mantissa, power, mantissa, every_lane, current_rounding], "float", 16
    )


def _log(x: Register, _: bool) -> Register:
    f = x.function
    tiny = x < 2.0**-126
    bits = f.select(tiny, x * 2.0**24, x).convert("bitcast", "i32")
    root_half = 0x3F3504F3
    exponent = f.binary("ashr", bits - root_half, 23)
    rest = (bits - f.binary("shl", exponent, 23)).convert("bitcast", "float") - 1.0
    power = exponent.convert("sitofp", "float")
    power = f.select(tiny, power - 24.0, power)
    small = f.fma(polynomial(rest, (*_LOG, -0.5)), rest * rest, power * _LOG_2_LOW)
    result = f.select(x < math.inf, f.fma(power, _LOG_2_HIGH, rest + small), x)
    return f.select(x < 0.0, math.nan, f.select(x.equals(0.0), -math.inf, result))


def _tanh(x: Register, has_scalef: bool) -> Register:
    f = x.function
    size, square = f.intrinsic("fabs", x), x * x
    near = f.fma(polynomial(square, _TANH) * square, size, size)
    far = 1.0 - f.binary("fdiv", 2.0, exp(size + size, has_scalef) + 1.0)
    return f.intrinsic("copysign", f.select(size < 0.625, near, far), x)


def _erf(x: Register, has_scalef: bool) -> Register:
    f = x.function
    size = at_most(f.intrinsic("fabs", x), 4.0)
    near = f.fma(polynomial(size * size, _ERF_NEAR), size, size)
    return f.intrinsic("copysign", f.select(size >= 0.95, _one_less_erfc(size, _ERF_FAR), near), x)


def _coarse_erf(x: Register, _: bool) -> Register:
    f = x.function
    return f.intrinsic("copysign", _one_less_erfc(at_most(f.intrinsic("fabs", x), 4.0), _ERF_COARSE), x)


def _one_less_erfc(size: Register, logarithm: Sequence[float]) -> Register:
    f, ratio = size.function, polynomial(size, logarithm)
    shifted = f.fma(ratio, size, _ROUNDER + 127)
    rest = f.fma(ratio, size, (_ROUNDER + 127) - shifted)
    return f.fma(polynomial(rest, [-each for each in (*_EXP2, 1.0)]), _as_exponent(shifted), 1.0)


POLYNOMIALS = {
    "exp": exp,
    "log": _log,
    "tanh": _tanh,
    "erf": _erf,
    "coarse_erf": _coarse_erf,
    "one_plus_decay": _one_plus_decay,
}
