"""Chooses the kernel of a convolution."""

from __future__ import annotations

from typing import Any

from samewise.cpu.passes.costs import integer_tile, joined_taps, winograd_side
from samewise.cpu.passes.tiling import Epilogue, Scheduler
from samewise.cpu.passes.tiling_integer_depthwise import schedule_integer_depthwise
from samewise.cpu.passes.tiling_integers import Loops, assume_no_overflow, overflow_flag, round_weights
from samewise.cpu.passes.tiling_mixed import schedule_lowered
from samewise.cpu.passes.tiling_products import FEWEST_COLUMNS
from samewise.cpu.passes.trained_filters import looks_trained
from samewise.cpu.passes.words import word_dot
from samewise.ir.dtypes import FLOAT32, FLOAT64
from samewise.ir.elements import Tensor, load, reduce, when
from samewise.ir.expr import Expr, Shape, Term, axes, variable
from samewise.ir.graph import Convolution
from samewise.ir.layout import channels_last, lies_in
from samewise.ir.scalars import all_of, cast, inside
from samewise.ir.tiled import Depthwise, IntegerWinograd, Product, Winograd
from samewise.ir.winograd import filter_transform

# A row of the kernel is unrolled.
_WIDEST_DEPTHWISE = 64


def schedule_convolution(scheduler: Scheduler, node: Convolution, epilogue: Epilogue) -> None:
    outputs = node.weight.shape[0]
    if node.groups > 1 and (dot := word_dot(scheduler.target, node.rounding)):
        schedule_integer_depthwise(scheduler, node, epilogue, dot, _window(scheduler, node, epilogue))
    elif _suits_depthwise(scheduler, node):
        _depthwise(scheduler, node, epilogue)
    elif outputs // node.groups < FEWEST_COLUMNS:
        _plain(scheduler, node, epilogue)
    elif side := _winograd_side(scheduler, node):
        _winograd(scheduler, node, epilogue, side)
    else:
        _product(scheduler, node, epilogue)


def _channels_last(scheduler: Scheduler, node: Convolution) -> Tensor:
    order, source = channels_last(len(node.input.shape)), node.input
    if lies_in(source, order, scheduler.orders):
        return source
    return scheduler.compute(node, source.shape, lambda *indices: source[indices], order)


def _reach(node: Convolution, place: Shape, taps: Shape) -> tuple[list[Term], Term]:
    """Where a tap falls in the input, and whether that is inside."""
    at = [
        o * s - p + t * d for o, s, p, t, d in zip(place, node.stride, node.padding, taps, node.dilation, strict=True)
    ]
    return at, all_of(*map(inside, at, node.input.shape[2:]))


def _plain(scheduler: Scheduler, node: Convolution, epilogue: Epilogue) -> None:
    source, weight = _channels_last(scheduler, node), node.weight
    outputs, inputs = weight.shape[0] // node.groups, weight.shape[1]
    order = (*range(2, len(weight.shape)), 0, 1)
    filters = scheduler.compute(node, weight.shape, lambda *indices: weight[indices], order)

    def element(image: Term, channel: Term, *place: Term) -> Term:
        def term(*indices: Term) -> Term:
            at, is_inside = _reach(node, place, indices[:-1])
            pixel = when(is_inside, source[(image, channel // outputs * inputs + indices[-1], *at)], 0)
            return pixel * filters[(channel, indices[-1], *indices[:-1])]

        return reduce("sum", (*weight.shape[2:], inputs), term)

    scheduler.plainly(epilogue, element)


def _product(scheduler: Scheduler, node: Convolution, epilogue: Epilogue) -> None:
    weight = node.weight
    outputs, inputs, kernel = weight.shape[0] // node.groups, weight.shape[1], weight.shape[2:]
    image, _, *place = axes(node.output.shape)
    group, column = variable(node.groups), variable(outputs)
    joined = joined_taps(node)
    taps = [variable(extent) for extent in (*kernel[:-1], kernel[-1] // joined)]
    depth = variable(inputs * joined)
    if joined > 1:
        reach = zip(node.output.shape[2:], node.stride, kernel, node.dilation, strict=True)
        shape = (node.input.shape[0], inputs, *(abs(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in reach))

        def padded(n: Term, c: Term, *at: Term) -> Term:
            shifted = [index - p for index, p in zip(at, node.padding, strict=True)]
            return when(all_of(*map(inside, shifted, node.input.shape[2:])), node.input[(n, c, *shifted)], 0)

        at, _ = _reach(node, tuple(place), (*taps[:-1], depth // inputs))
        source = scheduler.compute(node, shape, padded, channels_last(len(shape)))
        left = source[(image, depth % inputs, *(index + p for index, p in zip(at, node.padding, strict=True)))]
    else:
        at, is_inside = _reach(node, tuple(place), tuple(taps))
        left = load(_channels_last(scheduler, node), (image, group * inputs + depth, *at), is_inside)
    if node.rounding is not None:
        right = weight[(column, depth % inputs, *taps[:-1], taps[-1] + depth // inputs)]
        loops = Loops(_variables(image, *place), column, _variables(*taps), depth)
        schedule_lowered(scheduler, node, epilogue, (image, column, *place), loops, left, right, tuple(taps))
        return
    tile, dtype = scheduler.tile(outputs, is_ragged=True), scheduler.panel_dtype(node, [weight])
    width = tile.vectors * scheduler.target.lanes

    def packed(own: Term, panel: Term, *indices: Term) -> Term:
        *tap, k, lane = indices
        element = weight[(own * outputs + panel * width + lane, k % inputs, *tap[:-1], tap[-1] + k // inputs)]
        return when(panel * width + lane < outputs, cast(element, dtype), 0)

    shape = (node.groups, -(-outputs // width), *kernel[:-1], kernel[-1] // joined, inputs * joined, width)
    panels = scheduler.compute(node, shape, packed, dtype=dtype)
    fused = epilogue.at((image, group * outputs + column, *place))
    batch, rows = _variables(group), _variables(image, *place)
    scheduler.nodes.append(
        Product(*fused, batch, rows, column, _variables(*taps), depth, left, panels, tile, origins=epilogue.origins)
    )


def _window(scheduler: Scheduler, node: Convolution, epilogue: Epilogue) -> tuple[Any, ...]:
    variables = axes(node.output.shape)
    return (*epilogue.at(variables), variables, node.output.shape, _channels_last(scheduler, node), node.padding)


def _suits_depthwise(scheduler: Scheduler, node: Convolution) -> bool:
    (outputs, inputs, *kernel), lanes = node.weight.fixed_shape, scheduler.target.lanes
    # With four lanes, a group of two is all that could share a vector, and is not worth a kernel.
    # Groups also take the target's own permutation, which the machine that folds an export's constants may lack.
    can_permute = lanes > 4 and node.input not in scheduler.constants
    shares_vector = inputs == 1 or (can_permute and inputs < lanes and lanes % inputs == 0)
    is_planar = (
        len(kernel) == 2 and kernel[1] * node.dilation[1] <= _WIDEST_DEPTHWISE and node.stride[1] <= _WIDEST_DEPTHWISE
    )
    return is_planar and node.groups > 1 and outputs == inputs * node.groups and shares_vector


def _depthwise(scheduler: Scheduler, node: Convolution, epilogue: Epilogue) -> None:
    lanes, (channels, group, height, width) = scheduler.target.lanes, node.weight.shape

    def packed(block: Term, i: Term, member: Term, j: Term, lane: Term) -> Term:
        return when(block * lanes + lane < channels, node.weight[block * lanes + lane, member, i, j], 0)

    filters = scheduler.compute(node, (-(-channels // lanes), height, group, width, lanes), packed)
    parts: tuple[Any, ...] = (*_window(scheduler, node, epilogue), filters, node.stride, node.dilation)
    scheduler.nodes.append(Depthwise(*parts, origins=epilogue.origins))


def _winograd_side(scheduler: Scheduler, node: Convolution) -> int | None:
    if node.weight not in scheduler.constants or node.input in scheduler.constants:
        return None
    return winograd_side(scheduler.hint, node, node.rounding)


def _winograd(scheduler: Scheduler, node: Convolution, epilogue: Epilogue, side: int) -> None:
    (outputs, inputs), span = node.weight.fixed_shape[:2], side + 2
    tile = scheduler.tile(outputs) if node.rounding is None else integer_tile(scheduler.target, outputs)
    width = tile.vectors * scheduler.target.lanes
    transform, panels = scheduler.table(filter_transform(side)), -(-outputs // width)

    def packed(panel: Term, tap: Term, c: Term, lane: Term) -> Term:
        return when(panel * width + lane < outputs, node.weight[panel * width + lane, c, tap // 3, tap % 3], 0)

    taps = scheduler.compute(node, (panels, 9, inputs, width), packed)

    def at_point(panel: Term, point: Term, c: Term, lane: Term) -> Term:
        def term(i: Term, j: Term) -> Term:
            weight = cast(taps[panel, i * 3 + j, c, lane], FLOAT64)
            return transform[point // span, i] * transform[point % span, j] * weight

        return cast(reduce("sum", (3, 3), term), FLOAT32)

    filters = scheduler.compute(node, (panels, span * span, inputs, width), at_point)
    is_trained = looks_trained(scheduler, node, taps)
    window, method = _window(scheduler, node, epilogue), (side, tile, taps, is_trained)
    parts: tuple[Any, ...] = (*window, filters, *method)
    if node.rounding is None:
        scheduler.nodes.append(Winograd(*parts, origins=epilogue.origins))
        return

    def weight(column: Term, c: Term) -> Term:
        return filters[column // width // span**2, column // width % span**2, c, column % width]

    weights = round_weights(scheduler, node, node.rounding.format, tile, panels * span**2 * width, inputs, weight)
    parts = (*window, weights.integers, *method, weights, overflow := overflow_flag(epilogue.output))
    scheduler.nodes.append(IntegerWinograd(*parts, origins=epilogue.origins))
    assume_no_overflow(scheduler, node, overflow)


def _variables(*indices: Term) -> tuple[Expr, ...]:
    return tuple(each for each in indices if isinstance(each, Expr))
