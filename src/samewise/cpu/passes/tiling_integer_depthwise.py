"""Rounds and packs the filters of a depthwise layer in a lower format."""

from __future__ import annotations

import functools
import math
from typing import Any

from samewise.codegen.dots import FMA, Dot
from samewise.codegen.targets import Target
from samewise.cpu.kernels.integer_depthwise import patch_shape
from samewise.cpu.passes.tiling import Epilogue, Scheduler
from samewise.cpu.passes.words import word_dot, word_of
from samewise.ir.dtypes import INT32
from samewise.ir.elements import reduce, when
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Term
from samewise.ir.formats import TINY, Rounding
from samewise.ir.graph import Convolution
from samewise.ir.integer_layers import SHARE, IntegerDepthwise, before_rounding
from samewise.ir.scalars import maximum

# The share of the multipliers' rate that the kernel in float32 reaches.
_EFFICIENCY = 0.7
# Cycles for a vector: to copy and round it, and to rescale and store its sums.
_ROUND, _RESCALE = 3.0, 5.5


def depthwise_cycles(target: Target, hint: Evaluator, node: Convolution, rounding: Rounding | None) -> float:
    """On one core."""
    images, channels, *extents = (max(extent, 1) for extent in hint.shape(node.output.shape))
    _, _, height, width = node.weight.fixed_shape
    vectors, dot = images * math.prod(extents) * -(-channels // target.lanes), word_dot(target, rounding)
    if dot is None:
        return float(vectors * height * width / (FMA.per_cycle * _EFFICIENCY))
    sides = zip(hint.shape(patch_shape(*extents)), node.stride, (height, width), node.dilation, strict=True)
    halo = math.prod(((side - 1) * stride + (taps - 1) * step + 1) / side for side, stride, taps, step in sides)
    return float(vectors * (height * -(-width // dot.products_per_word) / dot.per_cycle + halo * _ROUND + _RESCALE))


def schedule_integer_depthwise(
    scheduler: Scheduler, node: Convolution, epilogue: Epilogue, dot: Dot, window: tuple[Any, ...]
) -> None:
    """No sum passes the pixels' peak times the sum of a strand's magnitudes, so that sets a filter's scale."""
    assert node.rounding is not None
    form, word, (channels, _, height, width) = node.rounding.format, dot.products_per_word, node.weight.fixed_shape
    shares, steps = -(-channels // SHARE), -(-width // word)

    def tap(channel: Term, i: Term, j: Term) -> Term:
        return when((channel < channels) & (j < width), node.weight[channel, 0, i, j], 0)

    def scale_of(channel: Term) -> Term:
        def over_pairs(kind: str, first: int) -> Term:
            def pair(i: Term, step: Term) -> Term:
                return abs(tap(channel, i, step * word + first)) + abs(tap(channel, i, step * word + first + 1))

            return reduce(kind, (height, steps), pair)

        limit = before_rounding(form.weights.norm * form.activations.norm / form.activations.peak, height * steps)
        bounds = (
            maximum(over_pairs("sum", k) / limit, over_pairs("max", k) / form.weights.peak) for k in range(0, word, 2)
        )
        return functools.reduce(maximum, bounds) + TINY

    scales = scheduler.compute(node, [shares * SHARE], scale_of)

    def word_at(share: Term, i: Term, step: Term, lane: Term) -> Term:
        return word_of(dot, lambda k: tap(share * SHARE + lane, i, step * word + k) / scales[share * SHARE + lane])

    words = scheduler.compute(node, (shares, height, steps, SHARE), word_at, dtype=INT32)
    filters = scheduler.compute(node, (shares, height, width, SHARE), lambda s, i, j, c: tap(s * SHARE + c, i, j))
    parts: tuple[Any, ...] = (*window, filters, node.stride, node.dilation[0], form, words, scales)
    scheduler.nodes.append(IntegerDepthwise(*parts, origins=epilogue.origins))
