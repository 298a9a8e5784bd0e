"""Convolutions and transposed convolutions, in one to three dimensions."""

from __future__ import annotations

import math
from typing import Any

from samewise.ir.dtypes import FLOAT32
from samewise.ir.elements import reduce, when
from samewise.ir.expr import Shape, Term
from samewise.ir.graph import Convolution
from samewise.ir.scalars import all_of, any_of, cast, equal, inside, is_finite, maximum, select
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, as_shape, flat_index, unflat_index


@lowers("conv1d", "conv2d", "conv3d")
def conv(
    op: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Shape,
    padding: Shape | str,
    dilation: Shape,
    groups: int,
) -> Value:
    if x.rank < weight.rank:
        return conv(op, x.unsqueezed(0), weight, bias, stride, padding, dilation, groups).selected(0, 0)
    stride, dilation, groups = _each_axis(op, stride, weight), _each_axis(op, dilation, weight), op.pin(groups)
    weight = _of_fixed_shape(op, weight)
    spans = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    if isinstance(padding, str):
        before = tuple(span // 2 if padding == "same" else 0 for span in spans)
        after = tuple(span - span // 2 if padding == "same" else 0 for span in spans)
    else:
        before = after = padding * (len(spans) // len(padding))
    _check(op, x, weight, bias, weight.shape[0], weight.shape[1] * groups, groups, before)
    padded = tuple(n + p + q for n, p, q in zip(x.shape[2:], before, after, strict=True))
    fits = all_of(*(n > span for n, span in zip(padded, spans, strict=True)))
    op.require(fits, "has a kernel of size {} that is larger than its padded input, {}", weight.shape[2:], padded)
    _check_not_empty(op, x)
    extents = [(n - span - 1) // s + 1 for n, span, s in zip(padded, spans, stride, strict=True)]
    channels = _output_channels(op, x, weight.shape[0])
    return _with_bias(
        op, _correlate(op, x, weight, (x.shape[0], channels, *extents), stride, before, dilation, groups), bias
    )


@lowers("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    op: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Shape,
    padding: Shape,
    output_padding: Shape,
    groups: int,
    dilation: Shape,
) -> Value:
    if x.rank < weight.rank:
        batched = x.unsqueezed(0)
        return conv_transpose(op, batched, weight, bias, stride, padding, output_padding, groups, dilation).selected(
            0, 0
        )
    stride, dilation, padding = (_each_axis(op, each, weight) for each in (stride, dilation, padding))
    extra, groups = output_padding * (len(stride) // len(output_padding)), op.pin(groups)
    weight = _of_fixed_shape(op, weight)
    _check(op, x, weight, bias, weight.shape[1] * groups, weight.shape[0], groups, (*padding, *extra))
    _check_not_empty(op, x)
    geometry = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, extra, strict=True)
    extents = tuple((n - 1) * s - 2 * p + d * (k - 1) + e + 1 for n, k, s, p, d, e in geometry)
    # Eager gives an empty batch whatever shape the formula yields, without running a kernel that could object.
    skipped = any_of(equal(x.shape[0], 0), equal(x.shape[1], 0))
    small = all_of(*(e < maximum(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)))
    op.require(any_of(small, skipped), "needs an output padding under the stride or the dilation, not {}", extra)
    message = "would give an empty output: size {} from input size {}"
    positive = all_of(*(n > 0 for n in extents))
    op.require(all_of(*(n >= 0 for n in extents)), message, extents, x.shape[2:], advice=positive)
    filled = any_of(positive, skipped)
    op.require(any_of(filled, _may_use_onednn(x, weight, groups)), message, extents, x.shape[2:], advice=positive)
    op.guard(filled)
    shape = as_shape((x.shape[0], _output_channels(op, x, weight.shape[1] * groups), *extents))
    return _with_bias(op, _spread(op, x, weight, shape, stride, padding, dilation, groups), bias)


@lowers("convolution", "_convolution")
def convolution(
    op: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
    *_: bool,
) -> Value:
    if transposed:
        return conv_transpose(op, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(op, x, weight, bias, stride, padding, dilation, groups)


def _each_axis(op: Call, numbers: Shape, weight: Value) -> tuple[int, ...]:
    return tuple(map(op.pin, numbers)) * ((weight.rank - 2) // len(numbers))


def _of_fixed_shape(op: Call, weight: Value) -> Value:
    """The tuned kernels need to know the shape of a weight, which seldom changes even if the weight is an input."""
    shape = tuple(map(op.hint, weight.shape))
    if shape == weight.shape or not weight.dtype.is_float or 0 in shape or op.step.raised:
        return weight
    if op.builder.general or not op.assume(all_of(*map(equal, weight.shape, shape))):
        return weight
    return weight.view(shape, tuple)


def _check(
    op: Call, x: Value, weight: Value, bias: Value | None, outputs: Term, inputs: Term, groups: int, pads: Shape
) -> None:
    op.require(all_of(*(p >= 0 for p in pads)), "cannot have negative padding, {}", tuple(pads))
    divisible = all_of(weight.shape[0] >= groups, equal(weight.shape[0] % groups, 0))
    op.require(divisible, f"cannot split a weight of shape {{}} into {groups} groups", weight.shape)
    op.require(equal(x.shape[1], inputs), "expects {} channels, and its input has shape {}", inputs, x.shape)
    if bias is not None:
        op.same_size(bias.shape[0], outputs, "has a bias of {} elements for {} channels")
    filled = any_of(all_of(*(k > 0 for k in weight.shape[1:])), equal(x.shape[0], 0), equal(x.shape[1], 0))
    op.require(filled, "cannot have an empty weight, of shape {}", weight.shape)


def _may_use_onednn(x: Value, weight: Value, groups: int) -> Term:
    """oneDNN gives an empty output where PyTorch's own kernel raises. Which of the two runs depends on the build and
    on the threads too, so past this condition only PyTorch can tell.
    """
    is_wide = weight.rank > 3 and all_of(weight.shape[-1] > 3, weight.shape[-2] > 3)
    return x.dtype.computed_as is FLOAT32 and any_of(groups > 1, is_wide, x.shape[0] > 1, x.numel > 20480)


def _check_not_empty(op: Call, x: Value) -> None:
    allowed = any_of(all_of(*(n > 0 for n in x.shape[2:])), equal(x.shape[0], 0), equal(x.shape[1], 0))
    op.require(allowed, "accepts an empty batch, but not an input of shape {}", x.shape)


def _output_channels(op: Call, x: Value, channels: Term) -> Term:
    """Eager makes no channels of none."""
    return channels if op.assume(x.shape[1] > 0) else select(equal(x.shape[1], 0), 0, channels)


def _with_bias(op: Call, sums: Value, bias: Value | None) -> Value:
    return op.compute(sums.shape, lambda *i: sums[i] if bias is None else sums[i] + bias.read(i[1:2], sums.dtype))


def _is_static(weight: Value, channels: Term) -> bool:
    return all(isinstance(n, int) and n > 0 for n in (*weight.shape, channels))


def _is_tiled(x: Value, weight: Value, channels: Term) -> bool:
    return _is_static(weight, channels) and x.dtype.computed_as is FLOAT32


def _correlate(
    op: Call,
    x: Value,
    weight: Value,
    shape: Shape,
    stride: tuple[Any, ...],
    before: Shape,
    dilation: tuple[Any, ...],
    groups: int,
) -> Value:
    shape, dtype = as_shape(shape), x.dtype.computed_as
    if x.to_storage is None and (padded := op.builder.zero_padded.get(x.storage.contents)):
        unpadded, earlier, later = padded
        if (*earlier[:2], *later[:2]) == (0, 0, 0, 0):
            x, before = unpadded, tuple(p + q for p, q in zip(before, earlier[2:], strict=True))
    if _is_tiled(x, weight, shape[1]) and 0 not in shape:
        x = x.view((shape[0], weight.shape[1] * groups, *x.shape[2:]), tuple) if not isinstance(x.shape[1], int) else x
        operands = [
            each if each.dtype is dtype else op.compute(each.shape, lambda *i, v=each: v[i], dtype)
            for each in (x, weight)
        ]
        source, filters = map(op.tensor_of, operands)
        output = op.builder.tensor(dtype, shape)
        geometry = stride, before, dilation, groups
        return op.define(Convolution(output, source, filters, *geometry, precision=x.dtype, origins=op.origins))

    def element(n: Term, channel: Term, *place: Term) -> Term:
        first = channel // (shape[1] // groups) * weight.shape[1] if groups > 1 else 0

        def term(c: Term, *taps: Term) -> Term:
            at = [o * s - p + t * d for o, s, p, t, d in zip(place, stride, before, taps, dilation, strict=True)]
            return when(all_of(*map(inside, at, x.shape[2:])), x.read((n, first + c, *at)), 0) * weight.read(
                (channel, c, *taps)
            )

        return reduce("sum", weight.shape[1:], term)

    return op.compute(shape, element, dtype)


def _spread(
    op: Call, x: Value, weight: Value, shape: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Value:
    inputs, outputs, kernel = weight.shape[0] // groups, weight.shape[1], weight.shape[2:]
    if _is_static(weight, shape[1]) and all(1 in pair for pair in zip(stride, dilation, strict=True)):
        is_even = all(k % s == 0 for k, s in zip(kernel, stride, strict=True))
        is_constant = _is_tiled(x, weight, shape[1]) and weight.storage.contents.tensor in op.builder.constants
        if (is_even and is_constant) or not op.builder.general:
            if not is_constant:
                # The phases meet zeros around the input, which would turn an infinite weight into NaN.
                op.assume_all(weight.shape, lambda *indices: is_finite(weight.read(indices)))
            if not is_even:
                # The missing taps become zeros, which would turn an infinity into NaN where eager has none.
                op.assume_all(x.shape, lambda *indices: is_finite(x.read(indices)))
            return _spread_by_phases(op, x, weight, shape, stride, padding, dilation, groups)

    def element(n: Term, channel: Term, *place: Term) -> Term:
        first = channel // outputs * inputs if groups > 1 else 0

        def term(c: Term, *taps: Term) -> Term:
            reach = [o + p - t * d for o, p, t, d in zip(place, padding, taps, dilation, strict=True)]
            at = [r // s for r, s in zip(reach, stride, strict=True)]
            lands = all_of(
                *(equal(r % s, 0) for r, s in zip(reach, stride, strict=True)), *map(inside, at, x.shape[2:])
            )
            own = channel % outputs if groups > 1 else channel
            return when(lands, x.read((n, first + c, *at)) * weight.read((first + c, own, *taps)), 0)

        return reduce("sum", (inputs, *kernel), term)

    return op.compute(shape, element, x.dtype.computed_as)


def _spread_by_phases(
    op: Call, x: Value, weight: Value, shape: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Value:
    """Outputs whose positions are equal modulo the stride share their taps, so each such phase is a plain convolution.
    All phases are computed at once as further channels, and then interleaved. No axis has a stride and a dilation.
    """
    inputs, outputs, kernel = weight.shape[0] // groups, weight.shape[1], weight.shape[2:]
    taps = [-(-k // s) for k, s in zip(kernel, stride, strict=True)]
    channels, dtype = (groups, *stride, outputs), x.dtype.computed_as

    def rearranged(channel: Term, c: Term, *tap: Term) -> Term:
        group, *phase, own = unflat_index(channel, channels)
        at = [r + s * (count - 1 - t) for r, s, count, t in zip(phase, stride, taps, tap, strict=True)]
        return when(all_of(*map(inside, at, kernel)), weight.read((group * inputs + c, own, *at)), cast(0, dtype))

    filters = op.compute((math.prod(channels), inputs, *taps), rearranged, dtype)
    extents = [(n - 1 + p) // s + 1 for n, p, s in zip(shape[2:], padding, stride, strict=True)]
    before, ones = tuple(d * (count - 1) for d, count in zip(dilation, taps, strict=True)), (1,) * len(taps)
    phases = _correlate(op, x, filters, (shape[0], filters.shape[0], *extents), ones, before, dilation, groups)

    def interleaved(indices: Shape) -> Shape:
        reach = [o + p for o, p in zip(indices[2:], padding, strict=True)]
        phase = (r % s for r, s in zip(reach, stride, strict=True))
        channel = flat_index((indices[1] // outputs, *phase, indices[1] % outputs), channels)
        return indices[0], channel, *(r // s for r, s in zip(reach, stride, strict=True))

    return phases.view(shape, interleaved)
