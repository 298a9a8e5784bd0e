"""Chooses the kernels of the mixed formats, and packs their weights."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from samewise.cpu.passes.costs import mixed_grouping, mixed_tile, takes_band
from samewise.cpu.passes.tiling import Epilogue, Scheduler
from samewise.cpu.passes.tiling_integers import (
    Loops,
    assume_no_overflow,
    balanced,
    overflow_flag,
    rounded,
    schedule_integers,
    unflattened,
)
from samewise.ir.dtypes import BFLOAT16, FLOAT32, INT32
from samewise.ir.elements import reduce, when
from samewise.ir.expr import Shape, Term, fixed_extent
from samewise.ir.formats import Format
from samewise.ir.graph import Attention, Convolution, MatMul
from samewise.ir.mixed import Band, MixedAttention, MixedProduct, MixedWeights
from samewise.ir.rewriting import substitute
from samewise.ir.scalars import cast, equal, select


def schedule_lowered(
    scheduler: Scheduler,
    node: MatMul | Convolution,
    epilogue: Epilogue,
    place: Shape,
    loops: Loops,
    left: Term,
    right: Term,
    taps: Shape = (),
) -> None:
    """For a node with any `rounding`. `place` is its own index, and `taps` has a term for each axis of a window."""
    assert node.rounding is not None
    form, target = node.rounding.format, scheduler.target
    if form.operands is None:
        schedule_integers(scheduler, node, epilogue, place, loops, left, right)
        return
    output, formula, store = epilogue.at(place)
    formula, right, balance = balanced(scheduler, node, loops, formula, right)
    dot, extents, columns, band = target.dot_for(form), loops.extents, fixed_extent(loops.column), None
    inputs = extents[-1]
    if takes_band(target, scheduler.hint, node, form):
        band = Band(place[0], *(0, *place[2:])[-2:], *(0, *taps)[-2:])
        extents[-1] += -inputs % dot.step

    def weight(column: Term, k: Term) -> Term:
        indices = unflattened(k, extents)
        values = dict(zip((loops.column, *loops.taps, loops.depth), (column, *indices), strict=True))
        return when(
            (column < columns) & (k < math.prod(extents)) & (indices[-1] < inputs), substitute(right, values), 0
        )

    tile = mixed_tile(target, dot, columns)
    width = tile.vectors * target.lanes
    weights = _packed(scheduler, node, form, -(-columns // width), width, math.prod(extents), weight)
    overflow = None if node.precision is form.operands and form.parts == 1 else overflow_flag(output)
    parts: tuple[Any, ...] = ((), *loops, left, weights.values, tile, weights, overflow, balance, band)
    scheduler.nodes.append(MixedProduct(output, formula, store, *parts, origins=epilogue.origins))
    if overflow is not None:
        assume_no_overflow(scheduler, node, overflow)


def schedule_mixed_attention(scheduler: Scheduler, node: Attention) -> None:
    assert node.rounding is not None
    parts: dict[str, Any] = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    overflow = overflow_flag(node.output)
    scheduler.nodes.append(MixedAttention(**parts, format=node.rounding.format, overflow=overflow))
    assume_no_overflow(scheduler, node, overflow)


def _packed(
    scheduler: Scheduler,
    node: MatMul | Convolution,
    form: Format,
    panels: int,
    width: int,
    depth: int,
    weight: Callable[[Term, Term], Term],
) -> MixedWeights:
    """`weight(column, k)` is zero beyond the matrix."""
    dot = scheduler.target.dot_for(form)
    (groups, size), scales, starts = mixed_grouping(form, dot, depth), None, None
    if not form.is_float:
        matrix = scheduler.compute(node, (panels * width, groups * size), weight)
        integers, steps = rounded(scheduler, node, form, matrix, size)

        def start(panel: Term, group: Term, column: Term) -> Term:
            return (
                reduce("sum", [size], lambda k: cast(integers[panel * width + column, group * size + k], INT32)) * -128
            )

        scales = scheduler.compute(node, (panels, groups, width), lambda p, g, column: steps[p * width + column, g])
        starts = None if dot.left.is_signed else scheduler.compute(node, scales.shape, start, dtype=INT32)

    def element(panel: Term, step: Term, part: Term, word: Term, column: Term, k: Term) -> Term:
        at = panel * width + column, step * dot.step + word * dot.depth + k
        if not form.is_float:
            return integers[at]
        high = cast(whole := weight(*at), BFLOAT16)
        return select(equal(part, 0), high, cast(whole - cast(high, FLOAT32), BFLOAT16))

    shape = (panels, groups * size // dot.step, form.parts, dot.step // dot.depth, width, dot.depth)
    return MixedWeights(form, groups, size, scheduler.compute(node, shape, element, dtype=dot.right), scales, starts)
