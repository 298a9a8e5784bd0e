"""Operators that move or repeat elements by a fixed pattern."""

from __future__ import annotations

import math

from samewise.errors import Unsupported
from samewise.ir.elements import when
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import absolute, all_of, equal, inside, maximum, minimum, not_, select
from samewise.operators.aten.pooling import over_taps, per_axis
from samewise.operators.aten.views import diagonal, transpose
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, as_shape, replaced


@lowers("flip")
def flip(op: Call, x: Value, dims: tuple[int, ...]) -> Value:
    flipped = set(map(x.axis, dims))
    result = op.compute(x.shape, lambda *i: x[[n - 1 - i[k] if k in flipped else i[k] for k, n in enumerate(x.shape)]])
    return result.laid_out_like(x)


@lowers("flipud", "fliplr")
def flip_one(op: Call, x: Value) -> Value:
    return flip(op, x, (int(op.name == "fliplr"),))


@lowers("rot90")
def rot90(op: Call, x: Value, turns: Term = 1, dims: tuple[int, int] = (0, 1)) -> Value:
    turns = op.pin(turns % 4)
    if turns == 0:
        return x.alias().laid_out(range(x.rank))
    flipped = flip(op, x, ((), dims[1:], dims, dims[:1])[turns])
    return transpose(op, flipped, *dims).laid_out_like(transpose(op, x, *dims)) if turns % 2 else flipped


@lowers("roll")
def roll(op: Call, x: Value, shifts: Shape, dims: tuple[int, ...] = ()) -> Value:
    if not dims:
        return roll(op, x.reshaped((x.numel,)), shifts, (0,)).reshaped(x.shape)
    if not all(-x.rank <= dim < x.rank for dim in dims):
        op.require(x.is_empty, f"has no dimensions {dims}", error=IndexError)
        return x.alias()

    def element(*indices: Term) -> Term:
        for dim, shift in zip(dims, shifts, strict=True):
            index = indices[dim] - shift % maximum(x.shape[dim], 1)
            indices = replaced(indices, dim, select(index < 0, index + x.shape[dim], index))
        return x[indices]

    return op.compute(x.shape, element)


@lowers("fft_fftshift", "fft_ifftshift")
def shift_spectrum(op: Call, x: Value, dims: tuple[int, ...] | None = None) -> Value:
    dims = tuple(range(x.rank)) if dims is None else dims
    if not dims:
        raise Unsupported(f"{op.name} along no axis")
    return roll(op, x, tuple((x.shape[dim] + (op.name == "fft_ifftshift")) // 2 for dim in dims), dims)


@lowers("repeat", "tile")
def repeat(op: Call, x: Value, times: Shape) -> Value:
    times = (1,) * (x.rank - len(times)) + times
    while x.rank < len(times):
        x = x.unsqueezed(0)
    shape = [extent * each for extent, each in zip(x.shape, times, strict=True)]
    op.require(all_of(*(extent >= 0 for extent in shape)), "cannot repeat shape {} {} times", x.shape, times)
    return op.compute(shape, lambda *i: x[[index % extent for index, extent in zip(i, x.shape, strict=True)]])


@lowers("diag_embed")
def diag_embed(op: Call, x: Value, offset: Term = 0, dim1: int = -2, dim2: int = -1) -> Value:
    side = x.shape[-1] + absolute(offset)

    def element(*indices: Term) -> Term:
        *batch, row, column = indices
        # A row has one element to place, which is loaded once.
        position = row + minimum(offset, 0)
        return select(equal(column - row, offset), when(inside(position, x.shape[-1]), x[(*batch, position)], 0), 0)

    matrices = op.compute((*x.shape[:-1], side, side), element, x.dtype)
    placed = {matrices.axis(dim1): x.rank - 1, matrices.axis(dim2): x.rank}
    batch = iter(range(x.rank))
    return matrices.permuted([placed[k] if k in placed else next(batch) for k in range(matrices.rank)])


@lowers("diag")
def diag(op: Call, x: Value, offset: Term = 0) -> Value:
    return diag_embed(op, x, offset) if x.rank == 1 else diagonal(op, x, offset)


@lowers("diagflat")
def diagflat(op: Call, x: Value, offset: Term = 0) -> Value:
    return diag_embed(op, x.reshaped((x.numel,)), offset)


def _divisor(op: Call, factor: Term) -> Term:
    op.require(factor > 0, "needs a positive factor, not {}", factor)
    return maximum(factor, 1)


@lowers("pixel_shuffle")
def pixel_shuffle(op: Call, x: Value, factor: Term) -> Value:
    factor, (*batch, channels, height, width) = _divisor(op, factor), x.shape
    op.require(equal(channels % (factor * factor), 0), "cannot spread {} channels by a factor of {}", channels, factor)

    def element(*indices: Term) -> Term:
        *outer, channel, row, column = indices
        return x[
            (*outer, (channel * factor + row % factor) * factor + column % factor, row // factor, column // factor)
        ]

    return op.compute((*batch, channels // (factor * factor), height * factor, width * factor), element)


@lowers("pixel_unshuffle")
def pixel_unshuffle(op: Call, x: Value, factor: Term) -> Value:
    factor, (*batch, channels, height, width) = _divisor(op, factor), x.shape
    divides = all_of(equal(height % factor, 0), equal(width % factor, 0))
    op.require(divides, "cannot divide shape {} by a factor of {}", x.shape, factor)

    def element(*indices: Term) -> Term:
        *outer, channel, row, column = indices
        row, column = row * factor + channel // factor % factor, column * factor + channel % factor
        return x[(*outer, channel // (factor * factor), row, column)]

    shape = (*batch, channels * factor * factor, height // factor, width // factor)
    if not op.assume(not_(x.is_empty)):
        # Eager returns an empty input as it is.
        shape = tuple(select(x.is_empty, old, new) for old, new in zip(x.shape, shape, strict=True))
    return op.compute(shape, element)


@lowers("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(op: Call, x: Value, groups: Term) -> Value:
    groups, channels = _divisor(op, groups), x.shape[1]
    op.require(equal(channels % groups, 0), "cannot divide {} channels into {} groups", channels, groups)
    return op.compute(x.shape, lambda n, c, *i: x[(n, c % groups * (channels // groups) + c // groups, *i)])


def _patches(op: Call, plane: Shape, *geometry: Shape) -> tuple[Shape, ...]:
    """The number of patches along each axis of `plane`; then the kernel, dilation, padding and stride."""
    kernel, dilation, padding, stride = (per_axis(each, 2) for each in geometry)
    valid = all_of(*(each > 0 for each in kernel + dilation + stride), *(each >= 0 for each in padding))
    op.require(valid, "needs a positive kernel {}, dilation {} and stride {}", kernel, dilation, stride)
    kernel, dilation, stride = (tuple(maximum(n, 1) for n in each) for each in (kernel, dilation, stride))
    counts = [(plane[k] + 2 * padding[k] - dilation[k] * (kernel[k] - 1) - 1) // stride[k] + 1 for k in (0, 1)]
    op.require(all_of(*(count > 0 for count in counts)), "has no room for a kernel of {} in {}", kernel, plane)
    return as_shape(counts), kernel, dilation, padding, stride


@lowers("im2col")
def im2col(op: Call, x: Value, *geometry: Shape) -> Value:
    *batch, channels, height, width = x.shape
    op.require(all_of(channels > 0, height > 0, width > 0), "allows only the batch of {} to be empty", x.shape)
    counts, kernel, dilation, padding, stride = _patches(op, (height, width), *geometry)

    def element(*indices: Term) -> Term:
        place = [indices[k - 2] * stride[k] + indices[k - 4] * dilation[k] - padding[k] for k in (0, 1)]
        return when(all_of(*map(inside, place, (height, width))), x[(*indices[:-4], *place)], 0)

    patches = op.compute((*batch, channels, *kernel, *counts), element)
    return patches.reshaped((*batch, channels * math.prod(kernel), math.prod(counts)))


@lowers("col2im")
def col2im(op: Call, x: Value, plane: Shape, *geometry: Shape) -> Value:
    *batch, depth, length = x.shape
    plane = per_axis(plane, 2)
    counts, kernel, dilation, padding, stride = _patches(op, plane, *geometry)
    taps = math.prod(kernel)
    fits = all_of(depth > 0, equal(depth % taps, 0), equal(length, math.prod(counts)), *(n > 0 for n in plane))
    op.require(fits, "cannot fold shape {} into {} with a kernel of {}", x.shape, plane, kernel)

    def element(*indices: Term) -> Term:
        *outer, channel = indices[:-2]

        def part(*tap: Term) -> Term:
            starts = [indices[k - 2] + padding[k] - tap[k] * dilation[k] for k in (0, 1)]
            row, column = (starts[k] // stride[k] for k in (0, 1))
            held = all_of(*(equal(starts[k] % stride[k], 0) for k in (0, 1)), *map(inside, (row, column), counts))
            place = channel * taps + tap[0] * kernel[1] + tap[1], row * counts[1] + column
            return when(held, x.read((*outer, *place)), 0)

        return over_taps("sum", kernel, part)

    return op.compute((*batch, depth // taps, *plane), element)
