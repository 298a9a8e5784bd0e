"""Operators that carry a running value along one axis."""

from __future__ import annotations

import math
from collections.abc import Callable

from samewise.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from samewise.ir.elements import COMBINE, when
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import absolute, all_of, any_of, call, cast, equal, exp, is_nan, maximum, minimum, select
from samewise.operators.aten.reductions import Element, elements_as
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, replaced


def scan(
    op: Call, shape: Shape, dim: int, element: Element, combine: Callable[[Term, Term], Term], dtype: DType
) -> Value:
    """Each element combined with the result before it along `dim`, in `dtype`. `combine` is associative."""
    initial = op.compute(shape, lambda *i: element(i), dtype)
    if not shape or shape[dim] in (0, 1):
        return initial

    def step(current: Value, *before: Term) -> tuple[Shape, Term, Term]:
        here = replaced(before, dim, before[dim] + 1)
        return here, combine(current[before], current[here]), True

    return op.update(initial, replaced(shape, dim, shape[dim] - 1), step, is_scan=True)


def last_or_zero(running: Value) -> Term:
    length = running.shape[0]
    return when(length > 0, running[length - 1], cast(0, running.dtype))


def accumulator(dtype: DType) -> DType:
    """What eager carries a running value in, on the CPU."""
    return DType.COMPLEX128 if dtype.is_complex else FLOAT64 if dtype is FLOAT32 else dtype.computed_as


def _logaddexp(a: Term, b: Term) -> Term:
    low, high = minimum(a, b), maximum(a, b)
    return select(all_of(equal(low, high), equal(absolute(high), math.inf)), a, call("log1p", exp(low - high)) + high)


@lowers("cumsum", "cumprod", "logcumsumexp")
def cumulative(op: Call, x: Value, dim: int, *, dtype: DType | None = None) -> Value:
    combine = _logaddexp if op.name == "logcumsumexp" else COMBINE["sum" if "sum" in op.name else "prod"]
    running = scan(op, x.shape, dim, elements_as(x, op.dtype), combine, accumulator(op.dtype))
    # A sum starts from +0, and so is never -0.
    return op.compute(x.shape, lambda *i: running[i] + 0 if op.name.startswith("cumsum") else running[i])


@lowers("linalg_vander")
def vander(op: Call, x: Value, *, N: Term = None) -> Value:
    x = x if x.rank else x.unsqueezed(0)
    shape, read = (*x.shape, x.shape[-1] if N is None else N), elements_as(x, op.dtype)
    op.require(shape[-1] > 1, "needs more than one column, not {}", shape[-1])
    powers = scan(op, shape, -1, lambda i: select(i[-1] > 0, read(i[:-1]), 1), COMBINE["prod"], accumulator(op.dtype))
    return op.compute(shape, lambda *i: powers[i])


@lowers("cummax", "cummin")
def cumulative_extreme(op: Call, x: Value, dim: int) -> tuple[Value, Value]:
    best = scan(op, x.shape, dim, x.read, COMBINE[op.name[-3:]], x.dtype.computed_as)

    def record(i: Shape) -> Term:
        """Eager moves on to a later element that ties, and to every NaN."""
        return select(any_of(equal(x.read(i), best[i]), is_nan(x.read(i))), i[dim] if i else 0, 0)

    positions = scan(op, x.shape, dim, record, maximum, INT64)
    return best if best.dtype is x.dtype else op.compute(x.shape, lambda *i: best[i], x.dtype), positions
