"""Guesses the cycles of a product in each format, from its sizes and the target's dots. No clock is read."""

from __future__ import annotations

import math

from samewise.codegen import amx
from samewise.codegen.dots import FMA, TDPBSSD, Dot
from samewise.codegen.targets import Target
from samewise.ir.dtypes import BFLOAT16
from samewise.ir.evaluation import Evaluator
from samewise.ir.formats import FORMATS, Format, Rounding
from samewise.ir.graph import Convolution, MatMul
from samewise.ir.tiled import Tile

# With fewer input channels than this, one tap is too little work for the pointers that it loads.
_FEWEST_CHANNELS = 8
# Under this many channels, Winograd's transforms cost more than they save.
_FEWEST_WINOGRAD_CHANNELS = 12
# Squares of side 4 take four times the weights. Past this many bytes of them, that pays only on a large image.
_MOST_WINOGRAD_BYTES, _LARGE_IMAGE = 10 << 20, 400
# Vector instructions that take this many cycles: for a vector of transformed inputs or sums, to gather a vector of
# activations, to round eight of them, and to turn a vector of one group's sums into floats.
_TRANSFORM, _GATHER, _ROUND, _RESCALE = 4.0, 1.3, 2.0, 2.0
# The same for each row of a tile: to find one of its taps, and the scale of one of its groups.
_TAP, _SCALE = 8.0, 14.0
# How often a pixel of a band is converted, since the bands of tasks overlap.
_HALO = 1.5
# What a core gets from memory while the others want it too.
_BYTES_PER_CYCLE = 4.0


def integer_tile(target: Target, columns: int, is_paired: bool = False) -> Tile:
    """An even number of vectors, since two share their bytes in int4. One register is left for a product."""
    if is_paired:
        # Both operands take twice the registers, and so do their sums.
        return Tile(4, 2)
    tiles = [Tile(min(8, (target.registers - vectors - 2) // vectors), vectors) for vectors in (4, 2)]
    return min((each for each in tiles if each.rows >= 4), key=lambda each: -columns % (each.vectors * target.lanes))


def mixed_tile(target: Target, dot: Dot, columns: int) -> Tile:
    return integer_tile(target, columns) if dot.rows == 1 else Tile(amx.SIDE, amx.SIDE // target.lanes)


def mixed_grouping(form: Format, dot: Dot, depth: int) -> tuple[int, int]:
    """As `Format.grouping`, in whole steps. Several groups are cut where the dots of all targets can cut them."""
    groups = -(-depth // form.group)
    unit = dot.step if groups == 1 else TDPBSSD.step
    return groups, -(-depth // (groups * unit)) * unit


def joined_taps(node: Convolution) -> int:
    """The taps along the last axis lie in a row in memory, and count as further channels if no border cuts them."""
    _, inputs, *kernel = node.weight.fixed_shape
    return kernel[-1] if inputs < _FEWEST_CHANNELS and node.groups == 1 and node.dilation[-1] == 1 else 1


def winograd_side(hint: Evaluator, node: Convolution, rounding: Rounding | None) -> int | None:
    """The side of the squares, if the node takes Winograd's method."""
    outputs, inputs, *kernel = node.weight.fixed_shape
    is_plain = (kernel, node.stride, node.dilation, node.groups) == ([3, 3], (1, 1), (1, 1), 1)
    if not is_plain or min(outputs, inputs) < _FEWEST_WINOGRAD_CHANNELS:
        return None
    if rounding is None:
        return 4 if _rows(hint, node) >= _LARGE_IMAGE or 4 * 36 * outputs * inputs <= _MOST_WINOGRAD_BYTES else 2
    return rounding.side if math.prod(rounding.format.grouping(inputs)) == inputs else None


def takes_band(target: Target, hint: Evaluator, node: MatMul | Convolution, form: Format) -> bool:
    """Whether a mixed product converts each pixel once for all taps. Integers need a scale for each window."""
    if not isinstance(node, Convolution) or not form.is_float or joined_taps(node) > 1:
        return False
    outputs, inputs, *kernel = node.weight.fixed_shape
    if {*node.stride, *node.dilation} != {1} or len(kernel) > 2 or math.prod(kernel) == 1:
        return False
    gathering = _mixed(target, form, _rows(hint, node), math.prod(kernel), inputs, outputs)
    return _banded(target, hint, node, form) < gathering


def exact_rounding(target: Target, hint: Evaluator, node: MatMul | Convolution) -> Rounding | None:
    """The format that a node takes with no tolerance: bfloat16, if that is what its operands are and it pays."""
    form = FORMATS["bfloat16"]
    if node.precision is not BFLOAT16 or not target.runs(form):
        return None
    if isinstance(node, Convolution):
        side = winograd_side(hint, node, None)
        if side and _convolution(target, hint, node, None, side) < _convolution(target, hint, node, form, None):
            return None
    return Rounding(form)


def cycles(target: Target, hint: Evaluator, node: MatMul | Convolution, rounding: Rounding | None) -> float:
    """On one core. The node has one matrix of weights, and without a `rounding` it stays as it is.

    A format that the target lacks takes for ever.
    """
    rounding = rounding or exact_rounding(target, hint, node)
    form = rounding.format if rounding else None
    if isinstance(node, Convolution):
        return _convolution(target, hint, node, form, winograd_side(hint, node, rounding))
    return _product(target, node, form, _rows(hint, node), 1, hint(node.depth.extent), hint(node.output.shape[-1]))


def cycles_row_by_row(target: Target, hint: Evaluator, node: MatMul, rounding: Rounding | None) -> float:
    """The same, if each row came in a call of its own."""
    form, depth, columns = rounding.format if rounding else None, hint(node.depth.extent), hint(node.output.shape[-1])
    return _rows(hint, node) * _product(target, node, form, 1, 1, depth, columns)


def _rows(hint: Evaluator, node: MatMul | Convolution) -> int:
    shape = node.output.shape
    return math.prod(max(hint(n), 1) for n in (shape[:-1] if isinstance(node, MatMul) else (shape[0], *shape[2:])))


def _convolution(target: Target, hint: Evaluator, node: Convolution, form: Format | None, side: int | None) -> float:
    outputs, inputs, *kernel = node.weight.fixed_shape
    if form is not None and target.runs(form) and takes_band(target, hint, node, form):
        return _banded(target, hint, node, form)
    if side is None:
        joined = joined_taps(node)
        return _product(target, node, form, _rows(hint, node), math.prod(kernel) // joined, inputs * joined, outputs)
    images, _, *extents = hint.shape(node.output.shape)
    squares = max(images * math.prod(-(-extent // side) for extent in extents), 1)
    transforms = squares * (inputs + outputs) / target.lanes * _TRANSFORM
    return (side + 2) ** 2 * (_product(target, node, form, squares, 1, inputs, outputs, is_gathered=True) + transforms)


def _product(
    target: Target,
    node: MatMul | Convolution,
    form: Format | None,
    rows: int,
    taps: int,
    inputs: int,
    columns: int,
    is_gathered: bool = False,
) -> float:
    lanes, depth = target.lanes, taps * inputs
    if form is None:
        weight_bytes = depth * columns * (4 if is_gathered else node.precision.itemsize)
        return math.hypot(rows * depth * -(-columns // lanes) / FMA.per_cycle, weight_bytes / _BYTES_PER_CYCLE)
    if form.operands is not None:
        return _mixed(target, form, rows, taps, inputs, columns) if target.runs(form) else math.inf
    dot, tile, (groups, size) = target.dot_for(form), integer_tile(target, columns), form.grouping(depth)
    vectors = -(-columns // (tile.vectors * lanes)) * tile.vectors
    # Each load of narrow weights takes instructions to widen them, and each row of a tile shares those.
    widening = (dot.right.bits > form.weights.bits) + dot.right.is_float + (form.weights.bits < 8)
    dots = (rows + widening * -(-rows // tile.rows) / 2) * vectors * groups * size / dot.products_per_word
    multiplying = dots / dot.per_cycle
    if target.pairs(form) and not is_gathered:
        multiplying = (rows + 1) * vectors * groups * size / dot.products_per_word / dot.paired_per_cycle
    multiplying += rows * vectors * groups * _RESCALE
    rounding = groups * (size / 8 * _ROUND + _SCALE) + (0 if is_gathered else depth / lanes * _GATHER + taps * _TAP)
    weight_bytes = vectors * lanes * groups * (size * form.weights.bits // 8 + (4 if dot.left.is_signed else 8))
    return math.hypot(multiplying, weight_bytes / _BYTES_PER_CYCLE) + rows * rounding


def _banded(target: Target, hint: Evaluator, node: Convolution, form: Format) -> float:
    """The padding at the end of each line of pixels is multiplied too."""
    (outputs, inputs, *kernel), step = node.weight.fixed_shape, target.dot_for(form).step
    width, taps = max(hint(node.output.shape[-1]), 1), math.prod(kernel)
    rows = _rows(hint, node) * (width + kernel[-1] - 1) // width
    return _mixed(target, form, rows, taps, -(-inputs // step) * step, outputs, converted=_HALO)


def _mixed(
    target: Target, form: Format, rows: int, taps: int, inputs: int, columns: int, converted: float | None = None
) -> float:
    """That many taps are `converted` for each row, if not all."""
    dot, lanes = target.dot_for(form), target.lanes
    tile, (groups, size) = mixed_tile(target, dot, columns), mixed_grouping(form, dot, taps * inputs)
    vectors = -(-columns // (tile.vectors * lanes)) * tile.vectors
    multiplying = -(-rows // dot.rows) * dot.rows * vectors * groups * size * len(form.products) / dot.rate
    multiplying += rows * vectors * groups * (0 if form.is_float and dot.rows == 1 else _RESCALE)
    each_vector, scaling = (_GATHER * form.parts**2, 0) if form.is_float else (_GATHER + _ROUND, 2 * groups * _SCALE)
    converting = (converted or taps) * (inputs / lanes * each_vector + _TAP) + scaling
    weight_bytes = vectors * lanes * groups * size * form.parts * dot.right.itemsize
    return math.hypot(multiplying, weight_bytes / _BYTES_PER_CYCLE) + rows * converting
