"""Arithmetic and functions of complex numbers. Zeros, infinities and NaN give what C's complex functions do."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from samewise.errors import Unsupported
from samewise.ir.dtypes import FLOAT64
from samewise.ir.expr import Term
from samewise.ir.pairs import by_parts, pair
from samewise.ir.scalars import (
    add,
    all_of,
    any_of,
    call,
    cast,
    constant_value,
    equal,
    exp,
    is_finite,
    log,
    not_,
    select,
    sqrt,
)
from samewise.operators.aten import contractions
from samewise.operators.aten.casts import common_type, converted, floating
from samewise.operators.broadcasting import Operand, elementwise
from samewise.operators.call import Call
from samewise.operators.registry import holds_for_complex, lowers_complex, rule_for
from samewise.operators.values import Value

_ARITHMETIC = """add sub subtract rsub mul multiply div divide true_divide neg negative reciprocal addcmul addcdiv eq ne
    not_equal logical_and logical_or logical_xor logical_not isnan sum mean cumsum diff trace count_nonzero any all
    equal nonzero nonzero_numpy argwhere sum_to_size"""
_PRODUCTS = """mm bmm matmul linalg_matmul addmm baddbmm addbmm addmv addr linear dot mv outer ger kron tensordot inner
    einsum cross linalg_cross"""
holds_for_complex(*_ARITHMETIC.split(), *_PRODUCTS.split())


@lowers_complex("complex")
def from_parts(op: Call, real: Value, imaginary: Value) -> Value:
    return elementwise(op, pair, real, imaginary)


@lowers_complex("polar")
def polar(op: Call, size: Value, angle: Value) -> Value:
    return elementwise(op, lambda r, t: pair(r * call("cos", t), r * call("sin", t)), size, angle)


def magnitude(z: Term) -> Term:
    """Squares of float32 cannot overflow in float64, and that root takes whole vectors where `hypot` takes none."""
    if z.dtype.part is FLOAT64:
        return call("hypot", *z.args)
    a, b = (cast(part, FLOAT64) for part in z.args)
    return select(_is_infinite(z), math.inf, cast(sqrt(a * a + b * b), z.dtype.part))


def _is_infinite(z: Term) -> Term:
    return any_of(*(equal(abs(part), math.inf) for part in z.args))


def _angle(z: Term) -> Term:
    return call("atan2", z.args[1], z.args[0])


def _sign(z: Term) -> Term:
    size = magnitude(z)
    return select(equal(size, 0), 0, by_parts(lambda part: part / size, z))


def _times(size: Term, factor: Term) -> Term:
    """A zero stays one, even times infinity or NaN."""
    return select(equal(factor, 0), factor, size * factor)


def _exp(z: Term) -> Term:
    a, b = z.args
    # In two factors, since the size may overflow where a part does not.
    first, second = exp(select(a > 64, a / 2, a)), select(a > 64, exp(a / 2), 1)
    value = pair(first * call("cos", b) * second, _times(second, _times(first, call("sin", b))))
    has_no_angle = all_of(equal(abs(a), math.inf), not_(is_finite(b)))
    return select(has_no_angle, pair(first, select(a < 0, first, math.nan)), value)


def _log(z: Term) -> Term:
    """Near the unit circle the logarithm of a rounded size would have no correct digit."""
    wide = cast(z, FLOAT64.complex)
    size, (a, b) = magnitude(wide), map(abs, wide.args)
    larger, smaller = select(a < b, b, a), select(a < b, a, b)
    near = call("log1p", (larger - 1) * (larger + 1) + smaller * smaller) / 2
    return pair(cast(select(abs(size - 1) < 0.25, near, log(size)), z.dtype.part), _angle(z))


def _sqrt(z: Term) -> Term:
    a, b = z.args
    larger = sqrt(magnitude(z) / 2 + abs(a) / 2)
    smaller = select(equal(larger, 0), 0, abs(b) / (2 * larger))
    root = pair(select(a < 0, smaller, larger), call("copysign", select(a < 0, larger, smaller), b))
    return select(equal(abs(b), math.inf), pair(abs(b), b), root)


def _square(z: Term) -> Term:
    return z * z


_FUNCTIONS: dict[str, Callable[[Term], Term]] = {
    "abs absolute": magnitude,
    "angle": _angle,
    "sgn": _sign,
    "exp": _exp,
    "log": _log,
    "log2": lambda z: _log(z) / math.log(2),
    "log10": lambda z: _log(z) / math.log(10),
    "sqrt": _sqrt,
    "rsqrt": lambda z: 1 / _sqrt(z),
    "square": _square,
    "isinf": _is_infinite,
    "isfinite": lambda z: all_of(*map(is_finite, z.args)),
    "isreal": lambda z: equal(z.args[1], 0),
}


def _of_elements(function: Callable[[Term], Term], op: Call, z: Value) -> Value:
    if not z.is_complex:
        raise Unsupported(f"{op.name} of real numbers is stored as complex ones")
    return elementwise(op, function, z)


for _names, _function in _FUNCTIONS.items():
    lowers_complex(*_names.split())(functools.partial(_of_elements, _function))

# Eager has kernels of its own for these exponents.
_SIMPLE_POWERS: dict[Any, Callable[[Term], Term]] = {
    0: lambda z: 1,
    1: lambda z: z,
    2: _square,
    3: lambda z: z * z * z,
    -1: lambda z: 1 / z,
    -2: lambda z: 1 / (z * z),
    0.5: _sqrt,
    -0.5: lambda z: 1 / _sqrt(z),
}


@lowers_complex("pow")
def power(op: Call, base: Operand, exponent: Operand) -> Value:
    if not isinstance(exponent, Value):
        exponent = exponent if constant_value(exponent) is not None else op.pin(exponent)
        if exponent in _SIMPLE_POWERS:
            dtype = common_type(op, base, exponent)
            return elementwise(op, _SIMPLE_POWERS[exponent], base, dtype=dtype, result=dtype)
    elif not isinstance(base, Value) and op.pin(base) == 1:
        return op.compute(exponent.shape, lambda *_: 1)
    return floating(op, lambda z, w: _exp(w * _log(z)), base, exponent)


@lowers_complex("vdot")
def vdot(op: Call, a: Value, b: Value) -> Value:
    return contractions.dot(op, a.conjugated(), b)


@lowers_complex("linalg_vecdot")
def vecdot(op: Call, a: Value, b: Value, *, dim: int = -1) -> Value:
    return contractions.vecdot(op, a.conjugated(), b, dim=dim)


@lowers_complex(*(f"{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2)))
def convolution(op: Call, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> Value:
    (a, b), (c, d), (real, imaginary) = x.parts(), weight.parts(), bias.parts() if bias else (None, None)
    operands = (a, c, real), (a, d, imaginary), (b, c, None), (b, d, None)
    ac, ad, bc, bd = (_of_floats(op, *each, *geometry) for each in operands)
    return op.compute(ac.shape, lambda *i: pair(ac[i] - bd[i], ad[i] + bc[i]))


@lowers_complex("var", "std")
def variance(op: Call, z: Value, *arguments: Any, **options: Any) -> Value:
    combine = add if op.name == "var" else functools.partial(call, "hypot")
    return elementwise(op, combine, *(_of_floats(op, part, *arguments, **options) for part in z.parts()))


@lowers_complex("norm", "frobenius_norm", "linalg_vector_norm", "linalg_matrix_norm", "linalg_norm")
def norm(op: Call, z: Value, *arguments: Any, **options: Any) -> Value:
    """Any norm that needs no singular values is that of the magnitudes."""
    sizes = elementwise(op, magnitude, converted(op, z, op.dtype.complex), result=op.dtype)
    return _of_floats(op, sizes, *arguments, **options)


def _of_floats(op: Call, *arguments: Any, **options: Any) -> Value:
    """The operator's ordinary rule, as if eager had given a real result."""
    rule, results = rule_for(op.step.operator), [dataclasses.replace(each, dtype=op.dtype.part) for each in op.examples]
    assert rule is not None
    step = dataclasses.replace(op.step, results=tuple(results))
    return rule(Call(op.builder, step, op.number), *arguments, **options)  # type: ignore[no-any-return]
