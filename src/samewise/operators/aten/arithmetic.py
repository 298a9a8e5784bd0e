"""Sums, products, quotients and powers of elements."""

from __future__ import annotations

import math
from collections.abc import Callable

from samewise.errors import Unsupported
from samewise.ir import scalars
from samewise.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT64, INDEX, DType
from samewise.ir.expr import Term, dtype_of, highest, lowest
from samewise.ir.scalars import (
    all_of,
    any_of,
    bitwise,
    call,
    cast,
    constant,
    constant_value,
    equal,
    floor,
    fma,
    is_nan,
    select,
    sqrt,
    unequal,
)
from samewise.operators.aten.casts import (
    common_type,
    float_type,
    floating,
    parameter,
    pointwise,
    rounded,
    scalar,
)
from samewise.operators.broadcasting import Operand, broadcast_shape, elementwise
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value


def _scaled_sum(op: Call, a: Operand, b: Operand, alpha: Term) -> Value:
    dtype = common_type(op, a, b)
    # Eager multiplies a complex number even by 1, so that an infinite part makes NaN of the other.
    if constant_value(alpha) == 1 and not dtype.is_complex:
        return pointwise(op, scalars.add, a, b)
    if constant_value(alpha) == -1 and dtype is not BOOL and not dtype.is_complex:
        return pointwise(op, scalars.subtract, a, b)
    factor = rounded(scalar(op, alpha, dtype), dtype)
    return pointwise(op, lambda p, q: fma(q, factor, p), a, b)


@lowers("add")
def add(op: Call, a: Operand, b: Operand, alpha: Term = 1) -> Value:
    return _scaled_sum(op, a, b, alpha)


@lowers("sub", "subtract")
def sub(op: Call, a: Operand, b: Operand, alpha: Term = 1) -> Value:
    return _scaled_sum(op, a, b, -alpha)


@lowers("rsub")
def rsub(op: Call, a: Operand, b: Operand, alpha: Term = 1) -> Value:
    return sub(op, b, a, alpha)


def _with_wide_scalar(op: Call, function: Callable[[Term, Term], Term], a: Operand, b: Operand, dtype: DType) -> Value:
    """Products and quotients of 16-bit floats take a second operand of one element in float32, unrounded."""
    return elementwise(op, lambda p, q: function(rounded(p, dtype), _wide_if_single(q, b, dtype)), a, b, result=dtype)


def _wide_if_single(x: Term, operand: Operand, dtype: DType) -> Term:
    single = not isinstance(operand, Value) or equal(operand.numel, 1)
    return select(single, cast(x, dtype.computed_as), rounded(x, dtype))


@lowers("mul", "multiply")
def mul(op: Call, a: Operand, b: Operand) -> Value:
    return _with_wide_scalar(op, scalars.multiply, a, b, common_type(op, a, b))


def _require_divisor(op: Call, a: Operand, b: Operand, dtype: DType) -> None:
    """The kernel tests each divisor as it meets it, so an empty result divides by nothing."""
    shape = broadcast_shape(op, *(x.shape for x in (a, b) if isinstance(x, Value)))
    empty = any_of(*(equal(extent, 0) for extent in shape))
    message = "ZeroDivisionError: an integer is divided by zero"
    if isinstance(b, Value):
        op.require_all(b.shape, lambda *indices: any_of(empty, unequal(b.read(indices, dtype), 0)), message)
    else:
        op.require(any_of(empty, unequal(cast(b, dtype), 0)), message)


def _integer_division(op: Call, function: Callable[[Term, Term], Term], a: Operand, b: Operand) -> Value:
    _require_divisor(op, a, b, common_type(op, a, b))
    return pointwise(op, function, a, b)


def _has_wrong_sign(rest: Term, divisor: Term) -> Term:
    return all_of(unequal(rest, 0), unequal(divisor < 0, rest < 0))


def _floor_quotient(a: Term, b: Term) -> Term:
    """Python's `a // b` of floats, which differs from `floor(a / b)` where the quotient rounds up to a whole number."""
    rest = call("fmod", a, b)
    exact = (a - rest) / b
    exact = select(_has_wrong_sign(rest, b), exact - 1, exact)
    whole = floor(exact)
    whole = select(exact - whole > 0.5, whole + 1, whole)
    return select(equal(b, 0), a / b, select(equal(exact, 0), call("copysign", 0.0, a / b), whole))


@lowers("div", "divide", "true_divide")
def div(op: Call, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return _with_wide_scalar(op, scalars.divide, a, b, float_type(op, a, b))
    dtype = common_type(op, a, b)
    if not dtype.is_float:
        return _integer_division(op, scalars.floordiv if rounding_mode == "floor" else scalars.truncdiv, a, b)
    if rounding_mode == "floor":
        return _with_wide_scalar(op, _floor_quotient, a, b, dtype)
    return _with_wide_scalar(op, lambda p, q: call("trunc", _wide_if_single(p / q, b, dtype)), a, b, dtype)


@lowers("floor_divide")
def floor_divide(op: Call, a: Operand, b: Operand) -> Value:
    return div(op, a, b, rounding_mode="floor")


@lowers("remainder")
def remainder(op: Call, a: Operand, b: Operand) -> Value:
    def of_floats(p: Term, q: Term) -> Term:
        rest = call("fmod", p, q)
        return select(_has_wrong_sign(rest, q), rest + q, rest)

    if common_type(op, a, b).is_float:
        return pointwise(op, of_floats, a, b)
    return _integer_division(op, scalars.mod, a, b)


@lowers("fmod")
def fmod(op: Call, a: Operand, b: Operand) -> Value:
    if common_type(op, a, b).is_float:
        return pointwise(op, lambda p, q: call("fmod", p, q), a, b)
    return _integer_division(op, lambda p, q: p - scalars.truncdiv(p, q) * q, a, b)


@lowers("neg", "negative")
def neg(op: Call, x: Value) -> Value:
    return pointwise(op, scalars.negate, x)


@lowers("abs", "absolute")
def absolute(op: Call, x: Value) -> Value:
    return pointwise(op, scalars.absolute, x)


@lowers("sign", "sgn")
def sign(op: Call, x: Value) -> Value:
    if x.dtype is BOOL:
        return x.alias()
    return pointwise(op, lambda p: cast(p > 0, p.dtype) - cast(p < 0, p.dtype), x)


@lowers("reciprocal")
def reciprocal(op: Call, x: Value) -> Value:
    return floating(op, lambda p: 1 / p, x)


def _integer_power(base: Term, exponent: Term) -> Term:
    """By squaring. Under a negative exponent only 1 and -1 leave anything."""
    dtype = dtype_of(base)
    power, square = constant(1, dtype), base
    for bit in range(int(max(highest(exponent), 1)).bit_length()):
        power = select(unequal(bitwise("and", exponent, 1 << bit), 0), power * square, power)
        square = square * square
    if lowest(exponent) >= 0:
        return power
    unit = select(unequal(bitwise("and", exponent, 1), 0), base, 1)
    return select(exponent < 0, select(any_of(equal(base, 1), equal(base, -1)), unit, 0), power)


# Eager has kernels of its own for these exponents. The roots differ from `pow` at -0.0 and at minus infinity.
_SIMPLE_POWERS: dict[float, Callable[[Term], Term]] = {
    0: lambda x: 1,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
}


def _power_of_number(op: Call, x: Value, exponent: Term, dtype: DType) -> Value:
    known = constant_value(exponent)
    if not dtype.is_float:
        whole = cast(exponent, INDEX)
        op.require(whole >= 0, "cannot raise integers to the negative power {}", whole)
        if dtype is BOOL:
            return elementwise(op, lambda p: any_of(p, equal(whole, 0)), x, dtype=dtype, result=dtype)
        power = scalar(op, whole, dtype)
        return elementwise(op, lambda p: _integer_power(p, power), x, dtype=dtype, result=dtype)
    if dtype is BFLOAT16 and known in (3, -2):  # Its kernel rounds the square.
        finish = scalars.multiply if known == 3 else lambda square, _: 1 / square
        return elementwise(op, lambda p: finish(rounded(p * p, dtype), p), x, dtype=dtype, result=dtype)
    if known in _SIMPLE_POWERS and not (dtype is FLOAT16 and abs(known) == 0.5):
        return elementwise(op, _SIMPLE_POWERS[known], x, dtype=dtype, result=dtype)
    power = rounded(scalar(op, exponent, dtype) if dtype.is_half else exponent, dtype)

    def element(p: Term) -> Term:
        result = call("pow", p, power)
        if known is None and dtype_of(exponent).is_float and dtype is not FLOAT16:
            for root in (0.5, -0.5):
                result = select(equal(exponent, root), _SIMPLE_POWERS[root](p), result)
        return result

    return elementwise(op, element, x, dtype=dtype, result=dtype)


def _power(op: Call, a: Operand, b: Operand, dtype: DType) -> Value:
    if not isinstance(b, Value):
        assert isinstance(a, Value)
        return _power_of_number(op, a, b, dtype)
    if dtype is BOOL:
        raise Unsupported("a power of bools")
    function = (lambda p, q: call("pow", p, q)) if dtype.is_float else _integer_power
    return elementwise(op, function, a, b, dtype=dtype, result=dtype)


@lowers("pow")
def power(op: Call, a: Operand, b: Operand) -> Value:
    return _power(op, a, b, common_type(op, a, b))


@lowers("float_power")
def float_power(op: Call, a: Operand, b: Operand) -> Value:
    return _power(op, a, b, FLOAT64)


@lowers("square")
def square(op: Call, x: Value) -> Value:
    return power(op, x, 2)


@lowers("maximum", "max.other", "max.out")
def maximum(op: Call, a: Operand, b: Operand) -> Value:
    return pointwise(op, scalars.maximum, a, b)


@lowers("minimum", "min.other", "min.out")
def minimum(op: Call, a: Operand, b: Operand) -> Value:
    return pointwise(op, scalars.minimum, a, b)


@lowers("fmax", "fmin")
def extreme_ignoring_nan(op: Call, a: Value, b: Value) -> Value:
    """Of two zeros this gives the first, where `maximum` and `minimum` give the second."""
    is_max = op.name.startswith("fmax")
    return pointwise(op, lambda p, q: select(is_nan(p), q, select(p < q if is_max else q < p, q, p)), a, b)


@lowers("clamp", "clip")
def clamp(op: Call, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    given = [(pick, end) for pick, end in ((scalars.maximum, low), (scalars.minimum, high)) if end is not None]
    dtype = common_type(op, x, *(end for _, end in given))
    ends = [end if isinstance(end, Value) else scalar(op, end, dtype) for _, end in given]

    def element(p: Term, *limits: Term) -> Term:
        for (pick, _), limit in zip(given, limits, strict=True):
            p = pick(limit, p)
        return p

    return elementwise(op, element, x, *ends, dtype=dtype, result=dtype)


@lowers("clamp_min")
def clamp_min(op: Call, x: Value, low: Operand) -> Value:
    return clamp(op, x, low, None)


@lowers("clamp_max")
def clamp_max(op: Call, x: Value, high: Operand) -> Value:
    return clamp(op, x, None, high)


@lowers("addcmul")
def addcmul(op: Call, x: Value, a: Value, b: Value, *, value: Term = 1) -> Value:
    factor = parameter(op, value, common_type(op, x, a, b))
    return pointwise(op, lambda base, p, q: base + factor * p * q, x, a, b)


@lowers("addcdiv")
def addcdiv(op: Call, x: Value, a: Value, b: Value, *, value: Term = 1) -> Value:
    factor = parameter(op, value, common_type(op, x, a, b))
    return pointwise(op, lambda base, p, q: base + factor * p / q, x, a, b)


@lowers("lerp")
def lerp(op: Call, start: Value, end: Value, weight: Operand) -> Value:
    def element(p: Term, q: Term, w: Term) -> Term:
        # Measured from the nearer end, so that both ends are exact.
        near = abs(w) < 0.5
        return fma(select(near, w, w - 1), q - p, select(near, p, q))

    if isinstance(weight, Value):
        return pointwise(op, element, start, end, weight)
    fixed = parameter(op, weight, common_type(op, start, end))
    return pointwise(op, lambda p, q: element(p, q, fixed), start, end)


@lowers("deg2rad", "rad2deg")
def change_angle_unit(op: Call, x: Value) -> Value:
    factor = math.pi / 180 if op.name.startswith("deg2rad") else 180 / math.pi
    return floating(op, lambda p: p * factor, x)
