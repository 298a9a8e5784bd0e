"""Rounds the keys and values of attention in a lower format, once for all the queries that read them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from samewise.codegen.dots import FMA, Dot
from samewise.codegen.targets import Target
from samewise.cpu.passes.tiling import Scheduler
from samewise.cpu.passes.tiling_integers import assume_no_overflow, overflow_flag
from samewise.cpu.passes.words import tile_dot, word_dot, word_of
from samewise.ir.dtypes import FLOAT32, INT32, DType
from samewise.ir.elements import reduce, when
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, axes, variable, variables_of
from samewise.ir.formats import TINY, Rounding
from samewise.ir.graph import Attention
from samewise.ir.integer_layers import IntegerAttention, before_rounding
from samewise.ir.rewriting import substitute
from samewise.ir.scalars import bitcast, bitwise, call, cast, maximum, select, sqrt

# Cycles for a vector of scores: for its softmax, and in integers for rescaling it and for rounding its weights.
_SOFTMAX, _RESCALE = 20.0, 2.0
# Cycles to round a vector of keys or values, and to start the kernels that do so.
_ROUND, _START = 6.0, 1e4


def attention_cycles(target: Target, hint: Evaluator, node: Attention, rounding: Rounding | None) -> float:
    """On one core, for the kernel whose lanes hold queries."""
    *batch, rows, channels = hint.shape(node.output.shape)
    keys, width = hint(node.position.extent), hint(node.depth.extent) + channels
    dot = word_dot(target, rounding) or tile_dot(target, rounding) or FMA
    scores = keys * -(-rows // target.lanes) / (2 if node.is_causal else 1)
    cycles = math.prod(batch) * scores * (width / dot.rate + _SOFTMAX)
    if dot.rows > 1:
        cycles += math.prod(batch) * (scores * 3 * _RESCALE + (keys + rows) * width / target.lanes * _ROUND / 2)
    elif dot is not FMA:
        cycles += math.prod(batch) * (scores * _RESCALE + (keys + rows) * width / target.lanes * _ROUND) + _START
    return float(cycles)


def schedule_integer_attention(scheduler: Scheduler, node: Attention, dot: Dot, sharing: tuple[int, int]) -> None:
    """`sharing` is an axis of the batch, and how many neighbours along it have the same keys and values."""
    assert node.rounding is not None
    form, rows = node.rounding.format, _Rows(scheduler, node, sharing)
    # This splits the bits of a sum about evenly between the values and a block of weights.
    value_range = min(form.weights.peak, math.sqrt(form.activations.norm * form.weights.norm) / 2)
    key, key_step = _rounded_keys(rows, dot, *form.activations[1:])
    value, value_peak = _rounded_values(rows, dot, value_range)
    parts: dict[str, Any] = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    parts.update(key=key, key_step=key_step, value=value, value_peak=value_peak, value_range=value_range)
    scheduler.nodes.append(IntegerAttention(**parts, format=form, overflow=(overflow := overflow_flag(node.output))))
    assume_no_overflow(scheduler, node, overflow)


class _Rows:
    """Makes tensors with a block for each member of the batch that has keys or values of its own.

    There are `count` positions: none in a call that another kernel serves.
    """

    def __init__(self, scheduler: Scheduler, node: Attention, sharing: tuple[int, int]) -> None:
        self._scheduler, self.node, (shared, members) = scheduler, node, sharing
        *batch, _, self.channel = axes(node.output.shape)
        used = variables_of(node.key) | variables_of(node.value)
        self._sharers = {each: members if k == shared else 1 for k, each in enumerate(batch) if each in used}
        self.count = select(node.output.shape[-2] > 0, node.position.extent, 0)

    def compute(self, shape: Shape, element: Callable[..., Term], dtype: DType = FLOAT32) -> Callable[..., Term]:
        """Both `element` and the function that loads it take the indices of `shape`, in the node's own batch."""
        sharers = self._sharers

        def body(*indices: Term) -> Term:
            # The tensor's own axes may be the very variables that stand for others in the node.
            own = [variable(extent) for extent in shape]
            pairs = zip((*sharers, *own), indices, strict=True)
            return substitute(
                element(*own), {k: index * sharers.get(k, 1) for k, index in pairs if isinstance(k, Expr)}
            )

        blocks = [axis.extent // members for axis, members in sharers.items()]
        tensor = self._scheduler.compute(self.node, (*blocks, *shape), body, dtype=dtype)
        return lambda *indices: tensor[(*(axis // members for axis, members in sharers.items()), *indices)]


def _rounded_keys(rows: _Rows, dot: Dot, peak: float, norm: float) -> tuple[Term, Term]:
    node, word = rows.node, dot.products_per_word
    depth = node.depth.extent

    def key(position: Term, k: Term) -> Term:
        return substitute(node.key, {node.position: position, node.depth: k})

    def step_of(position: Term) -> Term:
        squares = reduce("sum", [depth], lambda k: (x := key(position, k)) * x)
        step = sqrt(squares + TINY) / before_rounding(norm, sqrt(cast(depth, FLOAT32)) / 2)
        return _finite(maximum(step, _peak(depth, lambda k: key(position, k)) / peak) if peak < norm else step)

    step = rows.compute((rows.count,), step_of)

    def integer(position: Term, k: Term) -> Term:
        signed = cast(call("rint", when(k < depth, key(position, k), 0) * (1 / step(position))), dot.right)
        return signed if dot.left.is_signed else bitwise("xor", signed, dot.right.lowest)

    integers = rows.compute((rows.count, (depth + word - 1) // word * word), integer, dot.right)
    return integers(node.position, 0), step(node.position)


def _rounded_values(rows: _Rows, dot: Dot, value_range: float) -> tuple[Term, Term]:
    node, word = rows.node, dot.products_per_word
    channels, words = node.output.shape[-1], (rows.count + word - 1) // word

    def value(position: Term, channel: Term) -> Term:
        place = {node.position: position, **({rows.channel: channel} if channels != 1 else {})}
        return when(position < node.position.extent, substitute(node.value, place), 0)

    peak = rows.compute((words * word,), lambda at: _finite(_peak(channels, lambda c: value(at, c)) + TINY))

    def word_at(number: Term, channel: Term) -> Term:
        return word_of(dot, lambda k: value(number * word + k, channel) * (value_range / peak(number * word + k)))

    return rows.compute((words, channels), word_at, INT32)(node.position // word, 0), peak(node.position)


def _peak(extent: Term, element: Callable[[Term], Term]) -> Term:
    """The bits of magnitudes have their order, with NaN above all, and are faster to compare."""
    return bitcast(reduce("max", [extent], lambda k: bitcast(abs(element(k)), INT32)), FLOAT32)


def _finite(x: Term) -> Term:
    return select(x < math.inf, x, math.nan)
