"""Softmax, and the layers that rescale a tensor by its own statistics or by stored ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from samewise.errors import Unsupported
from samewise.ir.dtypes import FLOAT64, UINT8, DType
from samewise.ir.elements import when
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import all_of, any_of, cast, equal, exp, fma, is_finite, log, maximum, not_, select, sqrt
from samewise.operators.aten.reductions import Element, Reduction, elements_as, square
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, flat_index


def _shifted(lanes: Reduction, at: Shape, read: Element) -> tuple[Term, Term]:
    """The lane's largest element, and the sum of the exponentials once that is taken off."""
    largest = lanes.of("max", at, read)
    return largest, lanes.of("sum", at, lambda i: exp(read(i) - largest))


@lowers("softmax", "_softmax", "special_softmax", "_safe_softmax")
def softmax(op: Call, x: Value, dim: int, *_: Any, **__: Any) -> Value:
    lanes, read = Reduction(x.shape, dim), elements_as(x, op.dtype)

    def element(*at: Term) -> Term:
        largest, total = _shifted(lanes, at, read)
        result = exp(read(at) - largest) * (1.0 / total)
        return select(equal(largest, -math.inf), 0.0, result) if op.name == "_safe_softmax" else result

    return op.compute(x.shape, element)


@lowers("log_softmax", "_log_softmax", "special_log_softmax")
def log_softmax(op: Call, x: Value, dim: int, *_: Any, **__: Any) -> Value:
    lanes, read = Reduction(x.shape, dim), elements_as(x, op.dtype)

    def stored(value: Term) -> Term:
        """Along the last axis, eager keeps the sum and its logarithm in the result's type."""
        return cast(cast(value, op.dtype), value.dtype) if x.axis(dim) == x.rank - 1 else value

    def element(*at: Term) -> Term:
        largest, total = _shifted(lanes, at, read)
        return read(at) - largest - stored(log(stored(total)))

    return op.compute(x.shape, element)


def _inverse_deviation(variance: Term, eps: Term) -> Term:
    return 1.0 / sqrt(variance + cast(eps, variance.dtype))


def _affine(normal: Term, weight: Value | None, bias: Value | None, index: Shape) -> Term:
    scale = 1.0 if weight is None else weight.read(index, normal.dtype)
    return normal * scale if bias is None else fma(normal, scale, bias.read(index, normal.dtype))


def _trailing(op: Call, x: Value, shape: Shape, *parameters: Value | None) -> Reduction:
    for parameter in parameters:
        if parameter is not None:
            op.same_shape(parameter.shape, shape, "has a parameter of shape {}, and normalizes shape {}")
    op.same_shape(x.shape[-len(shape) :], shape, "got an input that ends in {}, and normalizes shape {}")
    return Reduction(x.shape, tuple(range(-len(shape), 0)), keepdim=True)


@lowers("layer_norm")
def layer_norm(
    op: Call, x: Value, shape: Shape, weight: Value | None, bias: Value | None, eps: Term, _cudnn: bool = True
) -> Value:
    lanes = _trailing(op, x, shape, weight, bias)

    def element(*at: Term) -> Term:
        mean, variance = lanes.moments(at, x.read)
        return _affine((x.read(at) - mean) * _inverse_deviation(variance, eps), weight, bias, at[-len(shape) :])

    return op.compute(x.shape, element)


def _result_dtype(op: Call, position: int) -> DType:
    dtype = op.examples[position].dtype
    assert isinstance(dtype, DType)
    return dtype


@lowers("native_layer_norm")
def native_layer_norm(op: Call, x: Value, shape: Shape, *rest: Any) -> tuple[Value, Value, Value]:
    result = layer_norm(op, x, shape, *rest)
    lanes, dtype = _trailing(op, x, shape), _result_dtype(op, 1)

    def centre(at: Shape) -> Term:
        """Eager's running mean is NaN after an infinity."""
        plain = lanes.mean(at, x.read)
        return select(lanes.count > 0, select(is_finite(plain), plain, math.nan), 0.0)

    mean = lanes.compute(op, centre, dtype)
    return result, mean, lanes.compute(op, lambda at: _inverse_deviation(lanes.moments(at, x.read)[1], rest[2]), dtype)


@lowers("rms_norm")
def rms_norm(op: Call, x: Value, shape: Shape, weight: Value | None = None, eps: Term = None) -> Value:
    lanes = _trailing(op, x, shape, weight)
    if eps is None:
        eps = 2.0**-52 if x.dtype is FLOAT64 else 2.0**-23

    def element(*at: Term) -> Term:
        scale = _inverse_deviation(lanes.mean(at, lambda i: square(x.read(i))), eps)
        return _affine(x.read(at) * scale, weight, None, at[-len(shape) :])

    return op.compute(x.shape, element)


def _rescale(
    op: Call,
    x: Value,
    shape: Shape,
    statistics: Callable[[Shape], tuple[Term, Term]],
    weight: Value | None,
    bias: Value | None,
) -> Value:
    """One fma for each element. `shape` is (channels,) or (batch, channels), over which `statistics` gives the mean
    and the inverse deviation.
    """
    dtype = x.dtype.computed_as
    scale = op.compute(shape, lambda *i: _affine(statistics(i)[1], weight, None, i[-1:]), dtype)

    def offset(*i: Term) -> Term:
        return (0.0 if bias is None else bias.read(i[-1:], dtype)) - statistics(i)[0] * scale[i]

    shift = op.compute(shape, offset, dtype)
    return op.compute(x.shape, lambda *i: fma(x.read(i), scale[i[2 - len(shape) : 2]], shift[i[2 - len(shape) : 2]]))


def _per_channel(op: Call, x: Value, parameter: Value | None) -> Value | None:
    """A parameter as one element for each channel. Eager does not look at its size if the input is empty."""
    if parameter is None:
        return None
    channels, flat = x.shape[1], parameter.reshaped((parameter.numel,))
    if op.assume(equal(channels, flat.numel)):
        return flat
    fits = any_of(equal(channels, flat.numel), x.is_empty)
    op.require(fits, "has a parameter of {} elements, and the input has {} channels", flat.numel, channels)
    return op.compute((channels,), lambda c: when(c < flat.numel, flat[c], cast(0, flat.dtype)), flat.dtype)


def _moments(op: Call, x: Value, lanes: Reduction) -> tuple[Value, Value]:
    """The mean and the biased variance of each lane."""
    dtype = x.dtype.computed_as
    mean = lanes.compute(op, lambda at: lanes.mean(at, x.read), dtype)

    def variance(at: Shape) -> Term:
        centre = mean[tuple(index for k, index in enumerate(at) if k not in lanes.axes)]
        return lanes.mean(at, lambda i: square(x.read(i) - centre))

    return mean, lanes.compute(op, variance, dtype)


def _require_first(op: Call, is_empty: Term, *parameters: Value | None) -> None:
    """For an empty input, eager takes the first element of the weight and of the bias."""
    for parameter in parameters:
        if parameter is not None:
            op.require(not_(all_of(is_empty, parameter.is_empty)), "has an empty parameter", error=IndexError)


def _track(op: Call, x: Value, running: Value | None, observed: Callable[[Term], Term], momentum: Term) -> None:
    """Moves a running statistic towards what was observed of each channel, unless the input is empty."""
    if running is None:
        return
    dtype = x.dtype.computed_as
    share = cast(momentum, dtype)

    def element(*i: Term) -> Term:
        old, channel = running.read(i, dtype), flat_index(i, running.shape)
        return when(not_(x.is_empty), share * observed(channel) + (1.0 - share) * old, old)

    op.overwritten[running] = op.compute(running.shape, element, running.dtype)


def _unbiased(variance: Term, lanes: Reduction) -> Term:
    return variance * cast(lanes.count, variance.dtype) / cast(lanes.count - 1, variance.dtype)


def _batch_norm(
    op: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    training: bool,
    momentum: Term,
    eps: Term,
) -> tuple[Value, Value, Value]:
    """The result, and the mean and the inverse deviation that gave it."""
    mean, variance, weight, bias = (_per_channel(op, x, p) for p in (running_mean, running_variance, weight, bias))
    dtype, channels = x.dtype.computed_as, x.shape[1:2]
    if training or mean is None or variance is None:
        lanes = Reduction(x.shape, (0, *range(2, x.rank)))
        mean, variance = _moments(op, x, lanes)
        _track(op, x, running_mean, mean.__getitem__, momentum)
        _track(op, x, running_variance, lambda c: _unbiased(variance[c], lanes), momentum)

    def inverse_at(c: Term) -> Term:
        spread = variance.read((c,), dtype)
        return select(all_of(training, equal(eps, 0), equal(spread, 0)), 0.0, _inverse_deviation(spread, eps))

    inverse = op.compute(channels, inverse_at, dtype)
    return _rescale(op, x, channels, lambda i: (mean.read(i, dtype), inverse[i]), weight, bias), mean, inverse


@lowers("batch_norm")
def batch_norm(op: Call, x: Value, weight: Value | None, bias: Value | None, *rest: Any) -> Value:
    _require_first(op, x.is_empty, weight, bias)
    if x.rank < 2:
        op.require(x.is_empty, "needs an axis of channels in shape {}", x.shape)
        op.overwritten.update((each, each.copy()) for each in rest[:2] if each is not None)
        return x
    return _batch_norm(op, x, weight, bias, *rest[:5])[0]


@lowers("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
@lowers("_batch_norm_with_update", "_batch_norm_no_update")
def native_batch_norm(op: Call, x: Value, weight: Value | None, bias: Value | None, *rest: Any) -> list[Value]:
    """These differ in which of the running statistics and the flag for training they spell out."""
    *given, momentum, eps = rest
    training = given.pop() if isinstance(given[-1], bool) else op.name == "_batch_norm_with_update"
    running = given or [None, None]
    if training:
        op.require(not_(x.is_empty), "needs an input with elements, not shape {}", x.shape)
    else:
        op.overwritten.update((each, each.copy()) for each in given if each is not None)
    result, mean, inverse = _batch_norm(op, x, weight, bias, running[0], running[1], training, momentum, eps)
    shape = mean.shape if training else (0,)
    saved = [op.compute(shape, each.__getitem__, _result_dtype(op, 1)) for each in (mean, inverse)]
    return [result, *saved, op.compute((0,), lambda _: 0, UINT8)][: len(op.examples)]


@lowers("instance_norm")
def instance_norm(
    op: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    own_statistics: bool,
    momentum: Term,
    eps: Term,
    _cudnn: bool = True,
) -> Value:
    batch = x.shape[0]
    if weight is not None or bias is not None:  # Eager repeats them for each sample, and calls `batch_norm`.
        op.require(batch > 0, "has parameters and no sample", error=IndexError)
    _require_first(op, x.is_empty, weight, bias)
    if running_mean is not None and not op.guard(not_(x.is_empty)):
        raise Unsupported("instance_norm of an empty input spoils its running statistics")
    if not own_statistics:
        return _batch_norm(op, x, weight, bias, running_mean, running_variance, False, momentum, eps)[0]
    _, _, weight, bias = (_per_channel(op, x, p) for p in (running_mean, running_variance, weight, bias))
    if x.rank < 3:
        raise Unsupported("instance_norm of an input without spatial axes")
    lanes, samples = Reduction(x.shape, tuple(range(2, x.rank))), Reduction(x.shape[:2], 0)
    mean, variance = _moments(op, x, lanes)
    _track(op, x, running_mean, lambda c: samples.mean((0, c), mean.read), momentum)
    _track(op, x, running_variance, lambda c: _unbiased(samples.mean((0, c), variance.read), lanes), momentum)
    return _rescale(op, x, x.shape[:2], lambda i: (mean[i], _inverse_deviation(variance[i], eps)), weight, bias)


@lowers("group_norm")
def group_norm(
    op: Call, x: Value, groups: Term, weight: Value | None, bias: Value | None, eps: Term, _cudnn: bool = True
) -> Value:
    return _by_groups(op, x, groups, weight, bias, eps)[0]


@lowers("native_group_norm")
def native_group_norm(
    op: Call, x: Value, weight: Value | None, bias: Value | None, *arguments: Term
) -> tuple[Value, Value, Value]:
    *sizes, groups, eps = arguments
    if x.rank < 2 or not op.guard(all_of(*map(equal, sizes, (*x.shape[:2], math.prod(x.shape[2:]))))):
        raise Unsupported("native_group_norm is told sizes that are not those of its input")
    result, mean, variance = _by_groups(op, x, groups, weight, bias, eps)
    dtype = _result_dtype(op, 1)
    scale = op.compute(mean.shape, lambda *i: _inverse_deviation(variance[i], eps), dtype)
    return result, op.compute(mean.shape, lambda *i: select(is_finite(mean[i]), mean[i], math.nan), dtype), scale


def _by_groups(
    op: Call, x: Value, groups: Term, weight: Value | None, bias: Value | None, eps: Term
) -> tuple[Value, Value, Value]:
    """The result, and the mean and the variance of each group."""
    batch, channels, *space = x.shape
    op.require(groups > 0, "needs at least one group, not {}", groups)
    groups = maximum(groups, 1)
    op.require(equal(channels % groups, 0), "cannot split {} channels into {} groups", channels, groups)
    for parameter in (weight, bias):
        if parameter is not None:
            op.same_shape(parameter.shape, (channels,), "has a parameter of shape {}, and the channels have shape {}")
    op.require(all_of(*(extent > 0 for extent in (channels, *space))), "needs samples with elements, not {}", x.shape)
    width = channels // groups
    grouped = x.view((batch, groups, width, *space), lambda i: (i[0], i[1] * width + i[2], *i[3:]))
    mean, variance = _moments(op, grouped, Reduction(grouped.shape, tuple(range(2, grouped.rank))))

    def of_group(i: Shape) -> tuple[Term, Term]:
        group = i[0], i[1] // maximum(width, 1)
        return mean[group], _inverse_deviation(variance[group], eps)

    return _rescale(op, x, (batch, channels), of_group, weight, bias), mean, variance
