"""Finite differences and the trapezoidal rule: operators on neighbours along one axis."""

from __future__ import annotations

from samewise.errors import Unsupported
from samewise.ir.dtypes import BOOL
from samewise.ir.elements import when
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import add, cast, clamp, equal, maximum, minimum, multiply, select, subtract, unequal
from samewise.operators.aten.joining import cat
from samewise.operators.aten.reductions import Reduction, elements_as, sum_
from samewise.operators.aten.scans import accumulator, scan
from samewise.operators.broadcasting import Operand, elementwise, result_type
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, removed, replaced


def _neighbours(x: Value, axis: int) -> tuple[Value, Value]:
    """Each element but the first along `axis`, and the one before it."""
    length = maximum(x.shape[axis] - 1, 0)
    return x.sliced(axis, 1, length), x.sliced(axis, 0, length)


def _differences(op: Call, x: Value, axis: int) -> Value:
    return elementwise(
        op, unequal if x.dtype is BOOL else subtract, *_neighbours(x, axis), dtype=x.dtype, result=x.dtype
    )


@lowers("diff")
def diff(
    op: Call, x: Value, n: int = 1, dim: int = -1, before: Value | None = None, after: Value | None = None
) -> Value:
    axis, parts = x.axis(dim), tuple(part for part in (before, x, after) if part is not None)
    for part in parts:
        op.same_shape(removed(part.shape, axis), removed(x.shape, axis), "cannot join slices of shapes {} and {}")
    if n and len(parts) > 1:
        x = cat(op, parts, axis)
    if n and op.step.writes:
        op.require(x.shape[axis] > 0, "cannot store the differences of an empty dimension", error=IndexError)
    for _ in range(n):
        x = _differences(op, x, axis)
    return x


def _gradient_along(op: Call, x: Value, axis: int, spacing: Operand, edge_order: int) -> Value:
    """The slope of the parabola through three neighbours; at an edge of order 1, of the line through two."""
    last, read, wide = x.shape[axis] - 1, elements_as(x, op.dtype), op.dtype.computed_as

    def element(*i: Term) -> Term:
        here = i[axis]
        middle = clamp(here, 1, maximum(last - 1, 1))
        places = middle - 1, middle, minimum(middle + 1, maximum(last, 1))
        p, q, r = (read(replaced(i, axis, place)) for place in places)
        if isinstance(spacing, Value) and spacing.rank:
            u, v, w = (spacing.read((place,), wide) for place in places)
            g, h = v - u, w - v
            inner = -h / (g * (g + h)) * p + (h - g) / (g * h) * q + g / (h * (g + h)) * r
            first = -(2.0 * g + h) / (g * (g + h)) * p + (g + h) / (g * h) * q - g / (h * (g + h)) * r
            final = h / (g * (g + h)) * p - (g + h) / (g * h) * q + (2.0 * h + g) / (h * (g + h)) * r
        else:
            g = h = cast(spacing[()] if isinstance(spacing, Value) else spacing, wide)
            inner = (r - p) / g / 2.0
            first, final = (-1.5 * p + 2.0 * q - 0.5 * r) / g, (0.5 * p - 2.0 * q + 1.5 * r) / g
        if edge_order == 1:
            first, final = (q - p) / g, select(last > 1, (r - q) / h, (q - p) / g)
        return select(equal(here, 0), first, select(equal(here, last), final, inner))

    return op.compute(x.shape, element)


@lowers("gradient")
def gradient(
    op: Call,
    x: Value,
    *,
    spacing: Term | tuple[Operand, ...] = None,
    dim: int | tuple[int, ...] | None = None,
    edge_order: int = 1,
) -> list[Value]:
    chosen = range(x.rank) if dim is None else [x.axis(k) for k in (dim if isinstance(dim, tuple) else (dim,))]
    spacings = spacing if isinstance(spacing, tuple) else (1.0 if spacing is None else spacing,) * len(chosen)
    if x.dtype.is_half or any(each.dtype is not op.dtype for each in op.examples):
        raise Unsupported("gradient of 16-bit floats, or with spacings of several types")
    for axis, each in zip(chosen, spacings, strict=True):
        op.require(
            x.shape[axis] > edge_order, f"needs more than {edge_order} elements along each axis of {{}}", x.shape
        )
        if isinstance(each, Value) and each.rank and not op.guard(equal(each.shape[0], x.shape[axis])):
            raise Unsupported("gradient has not one coordinate for each element")
    return [_gradient_along(op, x, axis, each, edge_order) for axis, each in zip(chosen, spacings, strict=True)]


def _doubled_areas(op: Call, y: Value, x: Value, axis: int) -> Value:
    if x.rank == 1:
        op.same_size(x.shape[0], y.shape[axis], "got {} points for {} values")
        x = x.reshaped(replaced((1,) * y.rank, axis, x.shape[0]))
    elif x.rank < y.rank:
        x = x.reshaped((1,) * (y.rank - x.rank) + x.shape)
    if x.rank != y.rank or not op.guard(x.shape[axis] > 0):
        raise Unsupported("the points of a trapezoid have more axes than its values, or no element")
    heights = elementwise(op, add, *_neighbours(y, axis), dtype=y.dtype, result=y.dtype)
    widths = _differences(op, x, axis)
    dtype = result_type(heights, widths)
    return elementwise(op, multiply, heights, widths, dtype=dtype, result=dtype)


@lowers("trapezoid", "trapz")
def trapezoid(op: Call, y: Value, x: Value | None = None, *, dx: Term = 1, dim: int = -1) -> Value:
    axis = y.axis(dim)
    length, lanes = y.shape[axis], Reduction(y.shape, axis)
    # Without elements eager gives zeros in the type and the shape of `y`, whatever `x` is.
    if (y.dtype is not op.dtype or not y.dtype.is_float or x is not None) and not op.guard(length > 0):
        return lanes.compute(op, lambda _: 0)
    if x is not None:
        return elementwise(op, lambda a: a * 0.5, sum_(op, _doubled_areas(op, y, x, axis), axis), dtype=op.dtype)
    read = elements_as(y, op.dtype)

    def element(at: Shape) -> Term:
        ends = cast(y.read(replaced(at, axis, 0)) + y.read(replaced(at, axis, length - 1)), y.dtype)
        total = lanes.of("sum", at, read)
        return when(length > 0, (total - cast(ends, total.dtype) * 0.5) * cast(dx, total.dtype), 0.0)

    return lanes.compute(op, element)


@lowers("cumulative_trapezoid")
def cumulative_trapezoid(op: Call, y: Value, x: Value | None = None, *, dx: Term = 1, dim: int = -1) -> Value:
    axis = y.axis(dim)
    if x is None:
        heights = elementwise(op, add, *_neighbours(y, axis), dtype=y.dtype, result=y.dtype)
        areas = elementwise(op, lambda a: cast(dx, a.dtype) * 0.5 * a, heights, dtype=op.dtype)
    else:
        areas = elementwise(op, lambda a: a * 0.5, _doubled_areas(op, y, x, axis), dtype=op.dtype)
    running = scan(op, areas.shape, axis, areas.read, add, accumulator(op.dtype))
    return op.compute(areas.shape, lambda *i: running[i])
