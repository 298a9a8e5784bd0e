"""Complex elements. Each is a "pair" of two real expressions, so an operation on it is real arithmetic at once.

Pairs exist while an operator is lowered. No tensor of a graph is complex, and no node's formula holds a pair.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from samewise.ir import expr as ir
from samewise.ir import scalars


def pair(real: ir.Term, imaginary: ir.Term) -> ir.Term:
    """`imaginary` is given the type of `real`."""
    part = ir.dtype_of(real)
    return ir.make("pair", part.complex, (scalars.cast(real, part), scalars.cast(imaginary, part)))


def by_parts(function: Callable[..., ir.Term], *operands: ir.Term) -> ir.Term:
    """`function` of the real parts, paired with that of the imaginary parts."""
    return pair(*map(function, *(z.args for z in operands)))


def conjugate(z: ir.Term) -> ir.Term:
    return pair(z.args[0], -z.args[1])


def _multiply(z: ir.Term, w: ir.Term) -> ir.Term:
    (a, b), (c, d) = z.args, w.args
    return pair(a * c - b * d, a * d + b * c)


def _divide(z: ir.Term, w: ir.Term) -> ir.Term:
    """Smith's method, as in eager: the ratio of the divisor's parts cannot overflow where their squares would."""
    (a, b), (c, d) = z.args, w.args
    either = functools.partial(scalars.select, abs(c) >= abs(d))
    larger, smaller = either(c, d), either(d, c)
    ratio = smaller / larger
    scale = 1 / (larger + smaller * ratio)
    quotient = pair(either(a + b * ratio, a * ratio + b) * scale, either(b - a * ratio, b * ratio - a) * scale)
    return scalars.select(_equal(w, scalars.constant(0, w.dtype)), pair(a * float("inf"), b * float("inf")), quotient)


def _equal(z: ir.Term, w: ir.Term) -> ir.Term:
    return scalars.all_of(*map(scalars.equal, z.args, w.args))


# What has no entry, such as an order, has no meaning for complex numbers.
OPERATIONS: Mapping[str, Callable[..., ir.Term]] = {
    "add": lambda z, w: by_parts(scalars.add, z, w),
    "subtract": lambda z, w: by_parts(scalars.subtract, z, w),
    "negate": lambda z: by_parts(scalars.negate, z),
    "multiply": _multiply,
    "divide": _divide,
    "equal": _equal,
}
