"""Chooses the kernels of matrix products and attention."""

from __future__ import annotations

import dataclasses

from samewise.ir.elements import reduce, when
from samewise.ir.expr import Expr, Term, axes, variables_of
from samewise.ir.graph import Attention, MatMul
from samewise.ir.layout import address, stride_along
from samewise.ir.rewriting import substitute
from samewise.ir.tiled import Product
from samewise.passes.tiling import Epilogue, Scheduler

# With fewer columns than this, most lanes of a tile would be idle: dot products are faster.
FEWEST_COLUMNS = 4


def schedule_matmul(scheduler: Scheduler, node: MatMul, epilogue: Epilogue) -> None:
    variables, columns = axes(node.output.shape), node.output.shape[-1]
    if isinstance(columns, int) and columns < FEWEST_COLUMNS:

        def element(*indices: Term) -> Term:
            values = dict(zip(variables, indices, strict=True))
            return reduce(
                "sum", [node.depth.extent], lambda k: substitute(node.left * node.right, {**values, node.depth: k})
            )

        scheduler.plainly(epilogue, element)
        return
    outer, column = [each for each in variables[:-1] if isinstance(each, Expr)], variables[-1]
    batch = tuple(each for each in outer if each in variables_of(node.right))
    rows = tuple(each for each in outer if each not in batch)
    left = _strided(scheduler, node, node.left, [*batch, *rows], node.depth)
    tile = scheduler.tile(columns, is_ragged=True)
    width = tile.vectors * scheduler.target.lanes

    def packed(*indices: Term) -> Term:
        *own, panel, k, lane = indices
        values = {**dict(zip(batch, own, strict=True)), node.depth: k, column: panel * width + lane}
        return when(panel * width + lane < columns, substitute(node.right, values), 0)

    shape = (*(each.extent for each in batch), (columns + width - 1) // width, node.depth.extent, width)
    panels = scheduler.compute(node, shape, packed)
    fused = epilogue.at(variables)
    scheduler.nodes.append(
        Product(*fused, batch, rows, column, (), node.depth, left, panels, tile, origins=epilogue.origins)
    )


def schedule_attention(scheduler: Scheduler, node: Attention) -> None:
    *batch, _, channel = axes(node.output.shape)
    key = _strided(scheduler, node, node.key, [*batch, node.position], node.depth, node.position)
    value = _strided(scheduler, node, node.value, [*batch, node.position], channel, node.position)
    scheduler.nodes.append(dataclasses.replace(node, key=key, value=value))


def _strided(scheduler: Scheduler, node: MatMul | Attention, operand: Term, outer: list[Term], *along: Term) -> Term:
    """`operand` as one load that moves by a fixed stride along some variables, of which the first is innermost."""
    if isinstance(operand, Expr) and operand.op == "load" and operand.args[0] is True:
        place = address(operand.detail, operand.args[1:], scheduler.orders)
        if all(stride_along(place, each) is not None for each in along):
            return operand
    return scheduler.stored(node, operand, [*(each for each in outer if each in variables_of(operand)), along[0]])
