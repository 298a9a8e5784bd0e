"""Bessel functions and Airy's, in float64. Two integrals define them all, and their smooth parts are interpolated."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable

import numpy as np

from samewise.ir.dtypes import FLOAT32, FLOAT64, DType
from samewise.ir.expr import Term, dtype_of
from samewise.ir.scalars import (
    call,
    cast,
    equal,
    exp,
    is_finite,
    log,
    select,
    sqrt,
)
from samewise.operators.approximation import Interpolant
from samewise.operators.aten.elementary import float_functions
from samewise.operators.aten.special import in_double, short_of_double

_Widening = Callable[[Callable[..., Term]], Callable[..., Term]]


def _amplitude(order: float, z: complex) -> complex:
    """K(z) * exp(z) * sqrt(2 z / pi), by Hankel's integral. Along the imaginary axis it gives J and Y too."""
    step = 1 / 16
    u = np.exp(np.arange(-90, 5, step))
    integrand = np.exp(-u) * u ** (order + 0.5) * (1 + u / (2 * z)) ** (order - 0.5)
    return complex(integrand.sum()) * step / math.gamma(order + 0.5)


def _k(order: float, x: float) -> float:
    return _amplitude(order, x).real * math.exp(-x) * math.sqrt(math.pi / (2 * x))


def _hankel(order: float, x: float) -> complex:
    """J + iY."""
    return (
        _amplitude(order, -1j * x) * cmath.exp(1j * (x - (2 * order + 1) * math.pi / 4)) * math.sqrt(2 / (math.pi * x))
    )


def _scaled_i(order: int, x: float) -> float:
    """I(x) * exp(-x), by Poisson's integral."""
    angles = (np.arange(4096) + 0.5) * (math.pi / 4096)
    return float(np.mean(np.exp(-2 * x * np.sin(angles / 2) ** 2) * (x * np.sin(angles) ** 2) ** order))


def _j_over_power(order: int, x: float) -> float:
    """J(x) / x**order, by the same integral."""
    angles = (np.arange(64) + 0.5) * (math.pi / 64)
    return float(np.mean(np.cos(x * np.cos(angles)) * np.sin(angles) ** (2 * order)))


def _of_square(reference: Callable[[float], float], end: float, dtype: DType) -> Callable[[Term], Term]:
    """An even function, up to `end`."""
    interpolant = Interpolant(lambda square: reference(math.sqrt(square)), 0, end * end, dtype)
    return lambda x: interpolant(x * x)


def _of_inverse(reference: Callable[[float], float], start: float, dtype: DType) -> Callable[[Term], Term]:
    """A function that has a limit at infinity, from `start` on."""
    interpolant = Interpolant(lambda inverse: reference(1 / inverse), 0, 1 / start, dtype)
    return lambda x: interpolant(1 / x)


def _wave(order: float, start: float, dtype: DType) -> Callable[[Term], tuple[Term, Term]]:
    """J and Y from `start` on."""
    real = _of_inverse(lambda x: _amplitude(order, -1j * x).real, start, dtype)
    imaginary = _of_inverse(lambda x: _amplitude(order, -1j * x).imag, start, dtype)

    def pair(x: Term) -> tuple[Term, Term]:
        phase = x - (2 * order + 1) * math.pi / 4
        cosine, sine, scale = call("cos", phase), call("sin", phase), sqrt(2 / math.pi / x)
        return (real(x) * cosine - imaginary(x) * sine) * scale, (real(x) * sine + imaginary(x) * cosine) * scale

    return pair


class _Order:
    """The four kinds of one order, 0 or 1, for results of one type.

    Near zero, Y and K are a logarithm times J or I, plus a smooth rest.
    """

    def __init__(self, order: int, dtype: DType) -> None:
        def y_rest(x: float) -> float:
            power = math.pow(x, order)
            return (_hankel(order, x).imag - 2 / math.pi * math.log(x) * _j_over_power(order, x) * power) * power

        def k_rest(x: float) -> float:
            i = _scaled_i(order, x) * math.exp(x)
            return (_k(order, x) + math.pow(-1, order) * math.log(x) * i) * math.pow(x, order)

        self._order = order
        self._i_near = Interpolant(lambda x: _scaled_i(order, x) / x**order, 0, 8, dtype)
        self._i_far = _of_inverse(lambda x: _scaled_i(order, x) * math.sqrt(x), 8, dtype)
        self._j_near = _of_square(lambda x: _j_over_power(order, x), 8, dtype)
        self._y_rest, self._k_rest = _of_square(y_rest, 8, dtype), _of_square(k_rest, 2, dtype)
        self._k_far = _of_inverse(lambda x: _amplitude(order, x).real * math.sqrt(math.pi / 2), 2, dtype)
        self._wave = _wave(order, 8, dtype)

    def _power(self, x: Term) -> Term:
        return x if self._order else 1.0

    def _with_parity(self, value: Term, x: Term) -> Term:
        return select(x < 0, -value, value) if self._order else value

    def scaled_i(self, x: Term) -> Term:
        size = abs(x)
        value = select(size <= 8, self._i_near(size) * self._power(size), self._i_far(size) / sqrt(size))
        return self._with_parity(value, x)

    def i(self, x: Term) -> Term:
        """The exponential is in the type of `x`, since eager's overflows before the product would."""
        return exp(abs(x)) * cast(self.scaled_i(cast(x, FLOAT64)), dtype_of(x))

    def j(self, x: Term) -> Term:
        size = abs(x)
        return self._with_parity(select(size <= 8, self._j_near(size) * self._power(size), self._wave(size)[0]), x)

    def y(self, x: Term) -> Term:
        near = self._y_rest(x) / self._power(x) + 2 / math.pi * log(x) * self._j_near(x) * self._power(x)
        return select(equal(x, 0), -math.inf, select(x <= 8, near, self._wave(x)[1]))

    def k(self, x: Term, scaled: bool = False) -> Term:
        near = self._k_rest(x) / self._power(x) - (-1) ** self._order * log(x) * self.i(x)
        far = self._k_far(x) / sqrt(x)
        near, far = (near * exp(x), far) if scaled else (near, far * exp(-x))
        return select(equal(x, 0), math.inf, select(x <= 2, near, far))


_ORDERS = {(order, dtype): _Order(order, dtype) for order in (0, 1) for dtype in (FLOAT32, FLOAT64)}


def _of_order(order: int, kind: Callable[[_Order, Term], Term], widened: _Widening = in_double) -> Callable[..., Term]:
    return lambda x: widened(functools.partial(kind, _ORDERS[order, dtype_of(x)]))(x)


for _order in (0, 1):
    float_functions(
        {
            f"special_i{_order} special_modified_bessel_i{_order}": _of_order(_order, _Order.i, lambda same: same),
            f"special_i{_order}e": _of_order(_order, _Order.scaled_i),
            f"special_bessel_j{_order}": _of_order(_order, _Order.j, short_of_double),
            f"special_bessel_y{_order}": _of_order(_order, _Order.y, short_of_double),
            f"special_modified_bessel_k{_order}": _of_order(_order, _Order.k),
            f"special_scaled_modified_bessel_k{_order}": _of_order(_order, functools.partial(_Order.k, scaled=True)),
        }
    )
bessel_i0 = _of_order(0, _Order.i, lambda same: same)


def _airy_reference(x: float) -> float:
    z = 2 / 3 * abs(x) ** 1.5
    if x > 0:
        return math.sqrt(x / 3) / math.pi * _k(1 / 3, z)
    wave = _hankel(1 / 3, z)
    return math.sqrt(-x) / 2 * (wave.real - wave.imag / math.sqrt(3))


_AIRY_NEAR = Interpolant(_airy_reference, -3, 3)
_AIRY_DECAY = _of_inverse(lambda z: _amplitude(1 / 3, z).real, 3, FLOAT32)
_AIRY_WAVE = _wave(1 / 3, 3, FLOAT32)


def _airy(x: Term) -> Term:
    root = sqrt(abs(x))
    z = 2 / 3 * abs(x) * root
    decay = _AIRY_DECAY(z) * exp(-z) / (2 * sqrt(math.pi * root))
    j, y = _AIRY_WAVE(z)
    value = select(abs(x) <= 3, _AIRY_NEAR(x), select(x > 0, decay, root / 2 * (j - y / math.sqrt(3))))
    return select(is_finite(x), value, math.nan)


float_functions(
    {
        "i0": bessel_i0,
        "special_airy_ai": short_of_double(_airy),
        "special_spherical_bessel_j0": lambda x: select(
            equal(abs(x), math.inf), 0, select(equal(x, 0), 1, call("sin", x) / x)
        ),
    }
)
