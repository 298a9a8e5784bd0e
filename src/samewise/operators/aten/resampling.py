"""`interpolate` of images one axis after the other, as Pillow does it: with antialiasing, and for bytes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from samewise.ir.byte_filters import ByteFilter
from samewise.ir.dtypes import BOOL, FLOAT64, INDEX, INT16, INT32, INT64, UINT8, DType
from samewise.ir.elements import reduce, when
from samewise.ir.expr import Shape, Term, axes
from samewise.ir.scalars import absolute, all_of, bitwise, call, cast, ceil, clamp, equal, maximum, select
from samewise.operators.aten.pooling import over_taps
from samewise.operators.aten.resizing import Axis, cubic_weights, interpolated, resized_axes
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, replaced

_MOST_FRACTION_BITS = 22  # Eager sums bytes times weights in 32 bits, and keeps two to spare.
_MOST_COLOURS = 4


@dataclass(frozen=True)
class _Filter:
    """For each output, a first position in the input and a weight for each tap. `peak` sets the precision."""

    starts: Value
    weights: Value
    peak: Term
    covers: Callable[[Term, Term], Term]


def _triangle(x: Term) -> Term:
    return select(x < 1, 1 - x, 0)


def _cubic(x: Term) -> Term:
    a = -0.5
    return select(
        x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, select(x < 2, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a, 0)
    )


def _lanczos(x: Term) -> Term:
    def sinc(y: Term) -> Term:
        return select(equal(y, 0), 1, call("sin", y * math.pi) / (y * math.pi))

    return select(x < 3, sinc(x) * sinc(x / 3), 0)


_KERNELS = {"bilinear": (_triangle, 1), "bicubic": (_cubic, 2), "lanczos": (_lanczos, 3)}


def _antialiasing(op: Call, axis: Axis, dtype: DType, align_corners: Term) -> _Filter:
    kernel, radius = next(found for name, found in _KERNELS.items() if name in op.name)
    step = axis.step(dtype, align_corners)
    stretch = maximum(step, 1)
    support = stretch * radius
    taps = clamp(cast(ceil(support), INDEX) * 2 + 1, 0, axis.source)

    def centre(index: Term) -> Term:
        return cast(cast(step, FLOAT64) * (cast(index, FLOAT64) + 0.5), dtype)

    def edge(index: Term, reach: Term) -> Term:
        return clamp(cast(cast(centre(index) + reach, FLOAT64) + 0.5, INT64), 0, cast(axis.source, INT64))

    starts = op.compute((axis.target,), lambda i: edge(i, -support), INT64)
    ends = op.compute((axis.target,), lambda i: edge(i, support), INT64)

    def covers(index: Term, tap: Term) -> Term:
        return starts[index] + cast(tap, INT64) < ends[index]

    def unscaled(index: Term, tap: Term) -> Term:
        distance = cast(cast(starts[index] + cast(tap, INT64), dtype) - centre(index), FLOAT64) + 0.5
        return select(covers(index, tap), kernel(absolute(cast(distance * cast(1 / stretch, FLOAT64), dtype))), 0)

    shape = (axis.target, taps)
    raw = op.compute(shape, unscaled, dtype)
    totals = op.compute((axis.target,), lambda i: reduce("sum", (taps,), lambda k: raw[i, k]), dtype)
    weights = op.compute(shape, lambda i, k: raw[i, k] / select(equal(totals[i], 0), 1, totals[i]), dtype)
    return _Filter(starts, weights, reduce("max", shape, lambda *i: weights[i]), covers)


def _plain(op: Call, axis: Axis, align_corners: Term) -> _Filter:
    """Weights that fall beyond an edge are added to the edge's own before they are rounded."""
    is_cubic = "cubic" in op.name
    shape = (axis.target, 4 if is_cubic else 2)

    def split(index: Term) -> tuple[Term, Term]:
        centre = axis.centre(index, FLOAT64, align_corners)
        return axis.split(centre if is_cubic else maximum(centre, 0), FLOAT64)

    def position(index: Term, tap: Term) -> Term:
        return axis.inside(split(index)[0] + cast(tap - is_cubic, INT64))

    def weight_at(index: Term, place: Term, last_tap: Term) -> Term:
        share = split(index)[1]
        weights = enumerate(cubic_weights(share) if is_cubic else (1 - share, share))
        return sum(select(all_of(last_tap >= k, equal(position(index, k), place)), weight, 0) for k, weight in weights)

    starts = op.compute(shape[:1], lambda i: position(i, 0), INT64)
    weights = op.compute(shape, lambda i, k: weight_at(i, starts[i] + cast(k, INT64), shape[1]), FLOAT64)
    return _Filter(starts, weights, reduce("max", shape, lambda i, k: weight_at(i, position(i, k), k)), lambda *_: True)


def _filtered_floats(op: Call, x: Value, axis: int, along: _Filter) -> Value:
    target, taps = along.weights.shape
    last = cast(maximum(x.shape[axis] - 1, 0), INT64)
    positions = op.compute((target, taps), lambda i, k: clamp(along.starts[i] + cast(k, INT64), 0, last), INT64)

    def element(*indices: Term) -> Term:
        def product(tap: Term) -> Term:
            place = replaced(indices, axis, cast(positions[indices[axis], tap], INDEX))
            return select(along.covers(indices[axis], tap), x.read(place) * along.weights[indices[axis], tap], 0)

        # Eager skips an axis whose size stays, whatever the factor.
        return when(equal(x.shape[axis], target), x[indices], cast(over_taps("sum", (taps,), product), x.dtype))

    return op.compute(replaced(x.shape, axis, target), element, x.dtype)


def _in_fixed_point(op: Call, along: _Filter) -> tuple[Value, Term]:
    """The weights as integers that fit 16 bits, and the bits of their fraction."""
    peak = op.compute((), lambda: along.peak, FLOAT64)[()]
    roomy = (cast(peak * 2 ** (bits + 1) + 0.5 < 2**15, INT32) for bits in range(_MOST_FRACTION_BITS))
    bits = op.compute((), lambda: sum(roomy), INT32)[()]

    def rounded(*indices: Term) -> Term:
        scaled = along.weights[indices] * cast(bitwise("shift_left", 1, bits), FLOAT64)
        return scaled + call("copysign", 0.5, scaled)

    return op.compute(along.weights.shape, rounded, INT32), bits


def _filtered_bytes(op: Call, x: Value, axis: int, along: _Filter) -> Value:
    """An axis whose size stays has the filter that changes nothing."""
    (weights, bits), (target, taps) = _in_fixed_point(op, along), along.weights.shape
    is_kept = equal(x.shape[axis], target)

    def padded(block: Term, index: Term, within: Term) -> Term:
        tap = block * ByteFilter.BLOCK + within
        weight = when(all_of(index < target, tap < taps), weights[index, tap], 0)
        return select(is_kept, cast(equal(tap, 0), INT32), weight)

    blocks = (taps + ByteFilter.BLOCK - 1) // ByteFilter.BLOCK
    table = op.tensor_of(op.compute((blocks, ByteFilter.padded(target), ByteFilter.BLOCK), padded, INT16))
    longest = reduce("max", weights.shape, lambda i, k: select(equal(weights[i, k], 0), 0, cast(k + 1, INT64)))
    used = op.compute((), lambda: select(is_kept, 1, longest), INT64)[()]
    output = op.builder.tensor(UINT8, replaced(x.shape, axis, target))
    index = axes(output.shape)[axis]
    start = select(is_kept, cast(index, INT64), along.starts[index])
    fields = x[axes(x.shape)], x.shape[axis], start, table, used, select(is_kept, 0, bits)
    return op.define(ByteFilter(output, axis, *fields, origins=op.origins))


def _separately(op: Call, x: Value, along: list[Axis], filter_for: Callable[[Axis], _Filter]) -> Value:
    filtered = _filtered_bytes if x.dtype is UINT8 else _filtered_floats
    if x.dtype is UINT8 and op.hint(x.strides[1]) == 1 < (colours := op.hint(x.shape[1])) <= _MOST_COLOURS:
        # Colours that are known to lie side by side are filtered together.
        op.assume(all_of(equal(x.shape[1], colours), equal(x.strides[3], colours)))
    return filtered(op, filtered(op, x, 3, filter_for(along[1])), 2, filter_for(along[0]))


@lowers("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")
def antialiased(op: Call, x: Value, sizes: Shape | None, align_corners: Term, *factors: Term) -> Value:
    dtype = x.dtype.computed_as if x.dtype.is_float else FLOAT64
    filter_for = functools.partial(_antialiasing, op, dtype=dtype, align_corners=cast(align_corners, BOOL))
    return _separately(op, x, resized_axes(op, x, sizes, factors), filter_for)


@lowers("upsample_bilinear2d", "upsample_bicubic2d")
def interpolated_image(op: Call, x: Value, sizes: Shape | None, align_corners: Term, *factors: Term) -> Value:
    if x.dtype.is_float:
        return interpolated(op, x, sizes, align_corners, *factors)
    filter_for = functools.partial(_plain, op, align_corners=cast(align_corners, BOOL))
    return _separately(op, x, resized_axes(op, x, sizes, factors), filter_for)
