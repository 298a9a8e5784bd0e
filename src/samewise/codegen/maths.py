"""Functions of floats. The common ones are polynomials, some for whole vectors only; the rest call libm."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from samewise.codegen import doubles, trigonometry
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
# The function of `_EXP` by its series, for where no 1 is added to it.
_EXPM1 = tuple(1 / math.factorial(k) for k in range(8, 1, -1))
# erfc(x) * exp(x**2) / t, in t - 1/2, for t = 2 / (2 + x) and 0 <= x <= 10.2
_ERFC = (
    *(0.012930923, -0.0682018455, 0.0462011916, 0.0975038424, -0.102932179),
    *(-0.172033673, 0.145742162, 0.558943333, 0.687160946, 0.510791356),
)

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
    if x.lanes > 1 and name in ("sin", "cos"):
        return trigonometry.sine(x, int(name == "cos"), lambda: _by_libm(name, operands))
    if x.lanes > 1 and name == "tan":
        return apply("sin", operands, has_scalef) / apply("cos", operands, has_scalef)
    if x.kind == "float" and operands[0].lanes > 1:
        if name in _OF_TWO_VECTORS:
            return _OF_TWO_VECTORS[name](*operands)
        if name in _OF_VECTORS:
            return _OF_VECTORS[name](x, has_scalef)
    if x.kind == "double" and x.lanes > 1 and name in doubles.FUNCTIONS:
        return doubles.FUNCTIONS[name](x)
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
    return _scaled_exp(*_reduced(at_most(at_least(x, -104.0), 89.0)), has_scalef)


def _scaled_exp(shifted: Register, power: Register, rest: Register, has_scalef: bool) -> Register:
    f = rest.function
    mantissa = f.fma(polynomial(rest, (*_EXP, 1.0)), rest, 1.0)
    if has_scalef and rest.lanes % 16 == 0:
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
    f, (power, rest) = x.function, _near_one(x)
    small = f.fma(polynomial(rest, (*_LOG, -0.5)), rest * rest, power * _LOG_2_LOW)
    return _at_ends_of_log(x, lambda: f.fma(power, _LOG_2_HIGH, rest + small))


def _near_one(x: Register) -> tuple[Register, Register]:
    """`x` is `2**power * (1 + rest)`."""
    f = x.function
    tiny = x < 2.0**-126
    bits = f.select(tiny, x * 2.0**24, x).convert("bitcast", "i32")
    root_half = 0x3F3504F3
    exponent = f.binary("ashr", bits - root_half, 23)
    rest = (bits - f.binary("shl", exponent, 23)).convert("bitcast", "float") - 1.0
    power = exponent.convert("sitofp", "float")
    return f.select(tiny, power - 24.0, power), rest


def _at_ends_of_log(x: Register, logarithm: Callable[[], Register]) -> Register:
    f = x.function
    result = f.select(x < math.inf, logarithm(), x)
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


def _exp2(x: Register, has_scalef: bool) -> Register:
    x = at_most(at_least(x, -151.0), 129.0)
    shifted = x + _ROUNDER
    power = shifted - _ROUNDER
    return _scaled_exp(shifted, power, (x - power) * math.log(2), has_scalef)


def _expm1(x: Register, _: bool) -> Register:
    f = x.function
    shifted, power, rest = _reduced(at_most(at_least(x, -30.0), 89.0), bias=126)
    # Half the power of two is a float even where the power is not.
    near, half = f.fma(polynomial(rest, _EXPM1), rest * rest, rest), _as_exponent(shifted)
    return f.intrinsic("copysign", f.select(power.equals(0.0), near, f.fma(half, near, half - 0.5) * 2.0), x)


def _log_to_base(base: int, x: Register, _: bool) -> Register:
    """It ends in float64, so that a power of the base gives a whole number."""
    power, rest = _near_one(x)
    small = polynomial(rest, (*_LOG, -0.5)) * (rest * rest)
    power, rest, small = (each.convert("fpext", "double") for each in (power, rest, small))
    wide = x.function.fma(power, math.log(2, base), (rest + small) * (1 / math.log(base)))
    return _at_ends_of_log(x, lambda: wide.convert("fptrunc", "float"))


def _log1p(x: Register, has_scalef: bool) -> Register:
    """The logarithm of the rounded sum, and the first order of what the rounding lost."""
    f, total = x.function, x + 1.0
    lost = f.select((total > 0.0) & (total < 2.0**24), (x - (total - 1.0)) / total, 0.0)
    return f.intrinsic("copysign", _log(total, has_scalef) + lost, x)


def _atanh(x: Register, has_scalef: bool) -> Register:
    size = x.function.intrinsic("fabs", x)
    return x.function.intrinsic("copysign", _log1p((size + size) / (1.0 - size), has_scalef) * 0.5, x)


def _erfc(x: Register, has_scalef: bool) -> Register:
    f = x.function
    size = at_most(f.intrinsic("fabs", x), 10.2)
    share, square = f.binary("fdiv", 2.0, size + 2.0), size * size
    scale = polynomial(share - 0.5, _ERFC) * share
    # What the square loses to rounding would grow in the exponential.
    tail = f.fma(f.fma(0.0 - size, size, square), scale, scale) * exp(0.0 - square, has_scalef)
    return f.select(size < 0.5, 1.0 - _erf(x, has_scalef), f.select(x < 0.0, 2.0 - tail, tail))


def _other_side(x: Register) -> Register:
    """Of a right triangle whose hypotenuse is 1."""
    return x.function.intrinsic("sqrt", x.function.fma(0.0 - x, x, 1.0))


def _hypot(a: Register, b: Register) -> Register:
    f, (p, q) = a.function, (each.convert("fpext", "double") for each in (a, b))
    is_infinite = f.intrinsic("fabs", a).equals(math.inf) | f.intrinsic("fabs", b).equals(math.inf)
    return f.select(is_infinite, math.inf, f.intrinsic("sqrt", f.fma(p, p, q * q)).convert("fptrunc", "float"))


def _fmod(a: Register, b: Register) -> Register:
    """Exact in float64, where the quotient is too short to be rounded up to a whole number."""
    f, (p, q) = a.function, (each.convert("fpext", "double") for each in (a, b))
    quotient = f.intrinsic("trunc", p / q)
    result = f.variable(f.intrinsic("copysign", f.fma(0.0 - quotient, q, p).convert("fptrunc", "float"), a))
    is_hard = ~((f.intrinsic("fabs", quotient) < 2.0**26) & (f.intrinsic("fabs", b) < math.inf))
    with f.when(f.call(f"llvm.vector.reduce.or.{is_hard.mangled}", [is_hard], "i1")):
        result.set(_by_libm("fmod", [a, b]))
    return result.get()


# For vectors alone: libm is as fast for one element.
_OF_VECTORS: dict[str, Callable[[Register, bool], Register]] = {
    "exp2": _exp2,
    "expm1": _expm1,
    "log2": functools.partial(_log_to_base, 2),
    "log10": functools.partial(_log_to_base, 10),
    "log1p": _log1p,
    "atanh": _atanh,
    "erfc": _erfc,
    "lgamma": lambda x, _: doubles.lgamma_of_float(x),
    "atan": lambda x, _: trigonometry.angle(x, x.function.like(1.0, x.kind, x.lanes)),
    "asin": lambda x, _: trigonometry.angle(x, _other_side(x)),
    "acos": lambda x, _: trigonometry.angle(_other_side(x), x),
}
_OF_TWO_VECTORS: dict[str, Callable[[Register, Register], Register]] = {
    "atan2": trigonometry.angle,
    "hypot": _hypot,
    "fmod": _fmod,
    "pow": doubles.power_of_floats,
}

POLYNOMIALS = {
    "exp": exp,
    "log": _log,
    "tanh": _tanh,
    "erf": _erf,
    "coarse_erf": _coarse_erf,
    "one_plus_decay": _one_plus_decay,
}
