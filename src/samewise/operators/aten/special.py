"""The error function's relatives and the gamma function's. Most are computed in float64 and then rounded."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable

from samewise.errors import Unsupported
from samewise.ir.dtypes import FLOAT32, FLOAT64, DType
from samewise.ir.elements import reduce
from samewise.ir.expr import Term, dtype_of
from samewise.ir.scalars import (
    all_of,
    any_of,
    call,
    cast,
    ceil,
    clamp,
    constant,
    equal,
    erf,
    exp,
    floor,
    fma,
    log,
    minimum,
    not_,
    select,
    sqrt,
)
from samewise.operators.approximation import Interpolant
from samewise.operators.aten.casts import (
    float_type,
    floating,
    rounded,
)
from samewise.operators.aten.elementary import float_functions
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value

# B(2), B(4), ...: the coefficients of the Euler-Maclaurin formula, and so of every asymptotic series here.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)
# So many terms are summed directly, to bring an argument to where those series are accurate.
_SHIFT = 10


def in_double(function: Callable[..., Term]) -> Callable[..., Term]:
    return lambda *operands: function(*(cast(x, FLOAT64) for x in operands))


def short_of_double(function: Callable[..., Term]) -> Callable[..., Term]:
    """For a function that eager knows to 7 to 9 digits, so that in float64 the true value would differ from it."""

    def element(*operands: Term) -> Term:
        if dtype_of(operands[0]) is FLOAT64:
            raise Unsupported("PyTorch's approximation of this function is coarser than float64")
        return in_double(function)(*operands)

    return element


def _horner(x: Term, coefficients: list[float]) -> Term:
    total: Term = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _scaled_erfc(x: Term) -> Term:
    # Beyond 26, erfc underflows.
    series = _horner(1 / (2 * x * x), [1, -1, 3, -15, 105, -945, 10395]) / (x * math.sqrt(math.pi))
    return select(x > 26, series, exp(x * x) * call("erfc", x))


@lowers("special_ndtr")
def ndtr(op: Call, x: Value) -> Value:
    """Eager composes it of other operators, and each of them rounds."""
    dtype = float_type(op, x)
    return floating(op, lambda p: rounded(1 + rounded(erf(rounded(p * math.sqrt(0.5), dtype)), dtype), dtype) * 0.5, x)


def _log_normal_cdf(x: Term) -> Term:
    t = x * math.sqrt(0.5)
    return select(x < -1, log(_scaled_erfc(-t) / 2) - t * t, call("log1p", call("erfc", t) * -0.5))


def _inverse_erf_ratio(w: float) -> float:
    """erfinv(x) / x, as a function of w = -log(1 - x * x), in which it is smooth all the way to x = 1."""
    x = math.sqrt(-math.expm1(-w))
    return -statistics.NormalDist().inv_cdf(math.exp(-w) / (1 + x) / 2) / math.sqrt(2) / x


def _inverse_erf_tail(s: float) -> float:
    return _inverse_erf_ratio(math.exp(s)) / math.exp(s / 2)


_CENTRES = {dtype: Interpolant(_inverse_erf_ratio, 0, 6, dtype) for dtype in (FLOAT32, FLOAT64)}
_TAILS = {dtype: Interpolant(_inverse_erf_tail, math.log(6), math.log(705), dtype) for dtype in (FLOAT32, FLOAT64)}
# No float32 under 1 has a w above 16.
_SHORT_TAIL = Interpolant(lambda root: _inverse_erf_ratio(root * root), math.sqrt(6), 4, FLOAT32)


def _inverse_erf(x: Term, distance: Term, dtype: DType) -> Term:
    """In float64, for a result of `dtype`. `distance` is `1 - abs(x)`, perhaps to more digits than `x` has."""
    w = -log(distance * (2 - distance))
    return x * select(equal(distance, 0), math.inf, select(w < 6, _CENTRES[dtype](w), _TAILS[dtype](log(w)) * sqrt(w)))


def _erfinv(x: Term) -> Term:
    if dtype_of(x) is FLOAT64:
        return _inverse_erf(x, 1 - abs(x), FLOAT64)
    w = -log((1 - x) * (1 + x))
    return x * select(equal(abs(x), 1), math.inf, select(w < 6, _CENTRES[FLOAT32](w), _SHORT_TAIL(sqrt(w))))


def _inverse_normal_cdf(x: Term) -> Term:
    p = cast(x, FLOAT64)
    return _inverse_erf(2 * p - 1, 2 * minimum(p, 1 - p), dtype_of(x)) * math.sqrt(2)


def _digamma(x: Term) -> Term:
    positive = select(x < 0, 1 - x, x)
    far = positive + _SHIFT
    series = _horner(1 / (far * far), [0.0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI[:7], 1))])
    value = log(far) - 0.5 / far - series - sum(1 / (positive + k) for k in range(_SHIFT))
    part = x - call("trunc", x)
    reflected = select(equal(part, 0), math.nan, value - math.pi / call("tan", part * math.pi))
    return select(equal(x, 0), call("copysign", math.inf, -x), select(x < 0, reflected, value))


def _trigamma(x: Term) -> Term:
    """As short a series as eager's, whose error of 1e-9 shows in float64. The sine, in the type of `x`, sets how
    high the poles are.
    """
    positive = select(x < 0.5, 1 - x, x)
    far = positive + 6
    series = (_horner(1 / (far * far), [1.0, *_BERNOULLI[:3]]) + 0.5 / far) / far
    value = series + sum(1 / ((positive + k) * (positive + k)) for k in range(6))
    sine = call("sin", x * math.pi)
    return select(x < 0.5, math.pi**2 / (sine * sine) - value, value)


def _zeta_of_positive(s: Term, q: Term) -> Term:
    head = reduce("sum", (_SHIFT,), lambda k: call("pow", q + cast(k, FLOAT64), -s))
    far = q + _SHIFT
    series: Term = 0.5 + far / (s - 1)
    term = s / far
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        series += term * (bernoulli / math.factorial(2 * k))
        term = term * ((s + (2 * k - 1)) / far) * ((s + 2 * k) / far)
    power = call("pow", far, -s)
    return head + select(equal(power, 0), 0, power * series)


def _zeta(s: Term, q: Term) -> Term:
    """Hurwitz's. Under a negative `q`, the negative terms are the difference of two more such sums."""
    part = q - floor(q)
    value = _zeta_of_positive(s, select(q < 0, part, q))
    negative_terms = call("pow", -1.0, s) * (_zeta_of_positive(s, ceil(q) - q) - _zeta_of_positive(s, 1 - q))
    value = select(q <= 0, select(equal(q, floor(q)), math.inf, value + negative_terms), value)
    # Where every term underflows, eager goes on to multiply zero by 23 factors of `s`, which may overflow.
    undefined = any_of(s < 1, equal(q, math.inf), all_of(equal(value, 0), s > 2.525e13))
    return select(equal(s, 1), math.inf, select(undefined, math.nan, value))


@lowers("polygamma.default", "polygamma.out", "special_polygamma")
def polygamma(op: Call, order: Term, x: Value) -> Value:
    order = op.pin(order)
    if order < 2:
        return floating(op, _trigamma if order else in_double(_digamma), x)

    def element(p: Term) -> Term:
        factorial = exp(constant(math.lgamma(order + 1), p.dtype)) * (1 if order % 2 else -1)
        return factorial * cast(_zeta(constant(order + 1, FLOAT64), cast(p, FLOAT64)), p.dtype)

    return floating(op, element, x)


@lowers("polygamma_")
def polygamma_in_place(op: Call, x: Value, order: Term) -> Value:
    return polygamma(op, order, x)


@lowers("mvlgamma", "special_multigammaln")
def mvlgamma(op: Call, x: Value, dimensions: Term) -> Value:
    count, dtype = op.unrolled(dimensions), float_type(op, x)

    def element(p: Term) -> Term:
        total = reduce(
            "sum", (count,), lambda k: rounded(call("lgamma", rounded(p - cast(k, p.dtype) / 2, dtype)), dtype)
        )
        return rounded(total, dtype) + rounded(count * (count - 1) * math.log(math.pi) / 4, dtype)

    return floating(op, element, x)


def _incomplete_gammas(a: Term, x: Term) -> tuple[Term, Term]:
    """The regularised lower and upper functions.

    The smaller of the two is integrated for `a + 1`, over the logarithm of the argument, where the integrand falls
    from its start. The trapezium rule under a double-exponential change of variable needs the same 80 points for
    every input, where a series or a continued fraction would need a loop of unknown length.
    """
    b = a + 1
    side = select(x < b, constant(-1, FLOAT64), 1)
    width = 1 / (abs(x - b) + sqrt(x))

    def sample(k: Term) -> Term:
        v = cast(k, FLOAT64) * 0.1 - 3.6
        u = width * exp(v - exp(-v))
        return exp(b * side * u - x * call("expm1", side * u)) * u * (1 + exp(-v)) * 0.1

    # log(x**b * exp(-x) / gamma(b)), whose terms cancel unless Stirling's series takes them together.
    excess = (x - b) / b
    stirling = b * (call("log1p", excess) - excess) + log(b / (2 * math.pi)) / 2 - (1 / 12 - 1 / (360 * b * b)) / b
    density = select(all_of(b > 100, abs(excess) < 0.9), stirling, b * log(x) - x - call("lgamma", b))
    tail, step = exp(density) * reduce("sum", (80,), sample), exp(density - log(x))
    lower, upper = select(x < b, tail, 1 - tail) + step, select(x < b, 1 - tail, tail) - step
    undefined = any_of(a < 0, x < 0, all_of(equal(a, 0), not_(x > 0)), all_of(equal(a, math.inf), equal(x, math.inf)))
    whole, nothing = any_of(equal(a, 0), equal(x, math.inf)), any_of(equal(x, 0), equal(a, math.inf))
    lower = select(undefined, math.nan, select(nothing, 0, select(whole, 1, clamp(lower, 0, 1))))
    return lower, select(undefined, math.nan, select(nothing, 1, select(whole, 0, clamp(upper, 0, 1))))


float_functions(
    {
        "special_erfcx": in_double(_scaled_erfc),
        "special_log_ndtr": in_double(_log_normal_cdf),
        "erfinv special_erfinv": _erfinv,
        "special_ndtri": _inverse_normal_cdf,
        "digamma special_digamma special_psi": in_double(_digamma),
        "special_zeta": in_double(_zeta),
        "igamma special_gammainc": short_of_double(lambda a, x: _incomplete_gammas(a, x)[0]),
        "igammac special_gammaincc": short_of_double(lambda a, x: _incomplete_gammas(a, x)[1]),
    }
)
