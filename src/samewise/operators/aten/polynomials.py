"""Orthogonal polynomials, whose degree is a tensor. They run eager's recurrences, and so overflow where those do."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from samewise.ir.dtypes import FLOAT64, INT64
from samewise.ir.elements import reduce
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import (
    all_of,
    any_of,
    call,
    cast,
    clamp,
    constant,
    equal,
    is_nan,
    select,
    unequal,
)
from samewise.operators.aten.casts import floating
from samewise.operators.broadcasting import Operand
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value

# Most recurrences reach NaN by this degree, and eager stops there however high the degree is.
_FIRST_ROUND = 1024


@dataclass(frozen=True)
class _Family:
    """`following(x, k, P(k), P(k - 1))` is P(k + 1). `shortcut(x, n)` says whether P(n) is known at once, and what."""

    first: Callable[[Term], Term]
    following: Callable[[Term, Term, Term, Term], Term]
    shortcut: Callable[[Term, Term], tuple[Term, Term]]


def _evaluate(op: Call, family: _Family, x: Value, degree: Value) -> Value:
    shape, dtype = x.shape, x.dtype

    def steps_for(state: Value, i: Shape) -> Term:
        settled = any_of(family.shortcut(x[i], degree[i])[0], all_of(is_nan(state[(0, *i)]), is_nan(state[(1, *i)])))
        return select(settled, 0, degree[i])

    def advance(state: Value, start: int, stop: int) -> Value:
        """From degree `start`, to at most `stop`. The state has the latest even degree, then the latest odd one."""
        reached = reduce("max", shape, lambda *i: steps_for(state, i))
        count = op.read(cast(clamp(cast(reached, FLOAT64), start, stop), INT64) - start, 0, "degree")

        def step(current: Value, k: Term, *i: Term) -> tuple[Shape, Term, Term]:
            k += start
            place = ((k + 1) % 2, *i)
            value = family.following(x[i], cast(k, dtype), current[(k % 2, *i)], current[place])
            exact = dtype if stop == _FIRST_ROUND else FLOAT64
            return place, select(cast(k, exact) < degree.read(i, exact), value, current[place]), True

        return op.update(state, (count, *shape), step)

    initial = op.compute((2, *shape), lambda k, *i: select(equal(k, 0), 1, family.first(x[i])), dtype)
    final = advance(advance(initial, 1, _FIRST_ROUND), _FIRST_ROUND, 2**47)

    def element(*i: Term) -> Term:
        recurred = select(_is_odd(degree[i]), final[(1, *i)], final[(0, *i)])
        return select(degree[i] < 0, 0, select(*family.shortcut(x[i], degree[i]), recurred))

    return op.compute(shape, element, dtype)


def _register(name: str, family: _Family, argument: Callable[[Term], Term] = lambda x: x) -> None:
    @lowers(f"special_{name}")
    def rule(op: Call, x: Operand, degree: Operand) -> Value:
        points = floating(op, lambda p, _: argument(p), x, degree)
        # A degree stays a float, since few processors convert a vector of int64.
        whole = floating(op, lambda _, n: select(abs(n) < 2.0**63, call("trunc", n) + 0, -1), x, degree)
        return _evaluate(op, family, points, whole)


def _is_odd(n: Term) -> Term:
    return unequal(call("trunc", n * 0.5), n * 0.5)


def _alternating(value: Term, x: Term, n: Term) -> Term:
    """`value`, negated for an odd degree at a negative point."""
    return select(all_of(x < 0, _is_odd(n)), -value, value)


def _chebyshev(first: Callable[[Term], Term], wave: str, shift: float, ends: tuple[int, int]) -> _Family:
    """Between -1 and 1 it is `wave((n + shift) * t) / wave(shift * t)` at `cos(t)`. At them, it is `1 + n * end`."""

    def shortcut(x: Term, n: Term) -> tuple[Term, Term]:
        angle = call("acos", x)
        inner = call(wave, (n + shift) * angle) / call(wave, shift * angle)
        at_end = _alternating(1 + select(x < 0, n * ends[0], n * ends[1]), x, n)
        return any_of(equal(abs(x), 1), all_of(n > 6, abs(x) < 1)), select(equal(abs(x), 1), at_end, inner)

    return _Family(first, lambda x, k, last, before: (x + x) * last - before, shortcut)


for _kind, _family in {
    "t": _chebyshev(lambda x: x, "cos", 0, (0, 0)),
    "u": _chebyshev(lambda x: x + x, "sin", 1, (1, 1)),
    "v": _chebyshev(lambda x: x + x - 1, "cos", 0.5, (2, 0)),
    "w": _chebyshev(lambda x: x + x + 1, "sin", 0.5, (0, 2)),
}.items():
    _register(f"chebyshev_polynomial_{_kind}", _family)
    _register(f"shifted_chebyshev_polynomial_{_kind}", _family, lambda x: x + x - 1)


def _beyond_hermite_limit(x: Term, n: Term) -> tuple[Term, Term]:
    return n > (512 if x.dtype is FLOAT64 else 128), constant(math.nan, x.dtype)


_register(
    "hermite_polynomial_h",
    _Family(lambda x: x + x, lambda x, k, last, before: (x + x) * last - (k + k) * before, _beyond_hermite_limit),
)
_register(
    "hermite_polynomial_he",
    _Family(lambda x: x, lambda x, k, last, before: x * last - k * before, _beyond_hermite_limit),
)
_register(
    "laguerre_polynomial_l",
    _Family(
        lambda x: 1 - x,
        lambda x, k, last, before: ((k + k + (1 - x)) * last - k * before) / (k + 1),
        lambda x, n: (equal(x, 0), constant(1, x.dtype)),
    ),
)
_register(
    "legendre_polynomial_p",
    _Family(
        lambda x: x,
        lambda x, k, last, before: ((k + k + 1) * x * last - k * before) / (k + 1),
        lambda x, n: (equal(abs(x), 1), _alternating(constant(1, x.dtype), x, n)),
    ),
)
