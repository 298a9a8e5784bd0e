"""Reads images at points that are data: `grid_sample` and the grids of `affine_grid`."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

from samewise.errors import Unsupported
from samewise.ir.dtypes import BOOL, INDEX, INT32, INT64, DType
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import (
    absolute,
    add,
    all_of,
    call,
    cast,
    clamp,
    equal,
    floor,
    fma,
    is_nan,
    maximum,
    minimum,
    select,
)
from samewise.operators.aten.casts import rounded
from samewise.operators.aten.resizing import cubic_weights
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, flat_index

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def position_at(coordinate: Term, extent: Term, dtype: DType = INT64) -> Term:
    """The element at a whole coordinate. It is in bounds whatever the coordinate, if the axis is not empty.

    `dtype` must hold twice the extent.
    """
    tame = select(all_of(coordinate >= 0, coordinate < 2 ** (dtype.bits - 2)), coordinate, 0)
    return clamp(cast(tame, dtype), 0, cast(clamp(extent - 1, 0, dtype.highest), dtype))


@dataclass(frozen=True)
class _Axis:
    """Eager's kernel for images works on vectors, and rounds and treats NaN unlike its kernel for volumes."""

    extent: Term
    dtype: DType
    padding: int
    align_corners: Term
    of_image: bool

    @property
    def last(self) -> Term:
        return cast(self.extent - 1, self.dtype)

    def coordinate(self, x: Term) -> Term:
        """From -1 and 1 at the edges to the numbers of elements."""
        size = cast(self.extent, self.dtype)
        return select(self.align_corners, (x + 1) * (self.last * 0.5), fma(x + 1, size * 0.5, -0.5))

    def padded(self, x: Term) -> Term:
        if self.padding == _REFLECTION:
            low = select(self.align_corners, cast(0, self.dtype), -0.5)
            period = select(self.align_corners, self.last, self.last + 1) * 2
            way = absolute(x - low)
            rest = fma(-call("trunc", way / period), period, way) if self.of_image else call("fmod", way, period)
            x = select(equal(period, 0), 0, minimum(rest, period - rest) + low)
        if self.padding == _ZEROS:
            return x
        return select(is_nan(x), 0 if self.of_image else self.last, clamp(x, 0, self.last))

    def taps(self, x: Term, mode: int) -> list[tuple[Term, Term]]:
        """Whole coordinates and their weights."""
        if mode == _NEAREST:
            return [(call("rint", x), 1)]
        whole = floor(x)
        if mode == _LINEAR:
            return [(whole, 1 - (x - whole)), (whole + 1, x - whole)]
        return [(self.padded(whole + k), weight) for k, weight in enumerate(cubic_weights(x - whole), -1)]


@lowers("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(op: Call, x: Value, grid: Value, mode: Term, padding: Term, align_corners: Term) -> Value:
    mode, padding, plane, dtype = op.pin(mode), op.pin(padding), x.shape[2:], x.dtype.computed_as
    batch = op.same_size(x.shape[0], grid.shape[0], "has {} inputs and {} grids")
    op.same_size(grid.shape[-1], len(plane), "has {} coordinates for {} dimensions")
    op.require(all_of(*(extent > 0 for extent in plane)), "cannot sample the empty shape {}", x.shape)
    if x.dtype.is_half:
        raise Unsupported("grid_sample rounds its coordinates to 16 bits at every step")
    along = [_Axis(extent, dtype, padding, cast(align_corners, BOOL), len(plane) == 2) for extent in plane]

    def coordinates(k: int) -> Value:
        def element(*indices: Term) -> Term:
            coordinate = along[k].coordinate(grid.read((*indices, len(plane) - 1 - k), dtype))
            return coordinate if mode == _CUBIC else along[k].padded(coordinate)

        return op.compute(grid.shape[:-1], element, dtype)

    points = list(map(coordinates, range(len(plane))))
    # Few processors convert floats to wider integers, or multiply those, a vector at a time.
    counted = INT32 if op.assume(math.prod(plane) < 2**30) else INT64
    flat = x.reshaped((*x.shape[:2], math.prod(plane))) if x.to_storage is None else None

    def value_at(image: Term, channel: Term, wholes: list[Term]) -> Term:
        place = [position_at(whole, extent, counted) for whole, extent in zip(wholes, plane, strict=True)]
        if flat is None:
            return x.read((image, channel, *(cast(each, INDEX) for each in place)))
        offset = flat_index(tuple(place), tuple(cast(extent, counted) for extent in plane))
        return flat.read((image, channel, cast(maximum(offset, 0), INDEX)))

    def element(image: Term, channel: Term, *indices: Term) -> Term:
        parts = []
        for taps in itertools.product(
            *(a.taps(p[(image, *indices)], mode) for a, p in zip(along, points, strict=True))
        ):
            wholes, weight = [whole for whole, _ in taps], math.prod(weight for _, weight in taps)
            held = all_of(*(all_of(w >= 0, w <= a.last) for w, a in zip(wholes, along, strict=True)))
            value = value_at(image, channel, wholes)
            parts.append(select(held, value, 0) * weight if len(plane) == 2 else select(held, value * weight, 0))
        return functools.reduce(add, parts)

    return op.compute((batch, x.shape[1], *grid.shape[1:-1]), element, x.dtype)


@lowers("affine_grid_generator")
def affine_grid(op: Call, theta: Value, sizes: Shape, align_corners: Term) -> Value:
    plane, dtype = sizes[2:], theta.dtype.computed_as
    op.same_shape(theta.shape, (sizes[0], len(plane), len(plane) + 1), "has matrices of shape {}, not {}")
    op.require(all_of(*(extent >= 0 for extent in plane)), "needs sizes of at least 0, not {}", sizes)

    def spaced(index: Term, extent: Term) -> Term:
        """`linspace(-1, 1, extent)`, shrunk to the centres of the elements unless the corners are aligned."""
        last, size = cast(extent - 1, dtype), cast(extent, dtype)
        step = rounded(2 / last, theta.dtype)
        rising, falling = fma(step, cast(index, dtype), -1), fma(-step, cast(extent - 1 - index, dtype), 1)
        corner = rounded(select(index < extent // 2, rising, falling), theta.dtype)
        centre = rounded(rounded(corner * last, theta.dtype) / size, theta.dtype)
        return select(extent > 1, select(cast(align_corners, BOOL), corner, centre), 0)

    def element(image: Term, *indices: Term) -> Term:
        *place, row = indices
        point = [*reversed(list(map(spaced, place, plane))), 1]
        return functools.reduce(add, (theta.read((image, row, k)) * each for k, each in enumerate(point)))

    return op.compute((sizes[0], *plane, len(plane)), element, theta.dtype)
