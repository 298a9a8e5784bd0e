"""Chooses the kernels of matrix products."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from samewise.cpu.passes.exact_halves import exact_half
from samewise.cpu.passes.tiling import Epilogue, Scheduler
from samewise.cpu.passes.tiling_integers import Loops
from samewise.cpu.passes.tiling_mixed import schedule_lowered
from samewise.ir.dtypes import BFLOAT16, FLOAT32, DType
from samewise.ir.elements import Tensor, masked, reduce, when
from samewise.ir.expr import Expr, Term, axes, dtype_of, variable, variables_of
from samewise.ir.graph import Attention, MatMul
from samewise.ir.layout import address, stride_along
from samewise.ir.rewriting import loads, substitute
from samewise.ir.scalars import all_of, any_of, cast, not_, select
from samewise.ir.tiled import Product

# With fewer columns than this, most lanes of a tile would be idle: dot products are faster.
FEWEST_COLUMNS = 4
# Unless the number of columns varies and there are many short rows: a loop for each of those costs more than a tile.
_DEEP, _MANY_ROWS = 16, 64


def schedule_matmul(scheduler: Scheduler, node: MatMul, epilogue: Epilogue) -> None:
    *outer, columns = node.output.shape
    is_narrow = all_of(columns < FEWEST_COLUMNS, any_of(node.depth.extent >= _DEEP, math.prod(outer) < _MANY_ROWS))
    if (columns < FEWEST_COLUMNS) is True:
        scheduler.plainly(epilogue, _dot_products(node))
    elif scheduler.hint(is_narrow):
        # Other calls may suit a tile, so there are both kernels. In each call, one has nothing to do.
        narrow, wide = _only_if(node, is_narrow, "narrow"), _only_if(node, not_(is_narrow), "wide")
        own = [each for each in axes(narrow.output.shape) if each in variables_of(narrow.right)]
        narrow = dataclasses.replace(narrow, right=scheduler.stored(node, narrow.right, [*own, node.depth]))
        scheduler.plainly(Epilogue(narrow, None), _dot_products(narrow))
        _schedule_tiles(scheduler, wide, Epilogue(wide, None))
        scheduler.plainly(
            epilogue, lambda *i: when(is_narrow, narrow.output[i], masked(wide.output[i], not_(is_narrow)))
        )
    else:
        _schedule_tiles(scheduler, node, epilogue)


def _only_if(node: MatMul, condition: Term, name: str) -> MatMul:
    """The same product where `condition` holds, and otherwise one without columns."""
    *outer, columns = node.output.shape
    output = Tensor(f"{node.output.name}.{name}", node.output.dtype, (*outer, select(condition, columns, 0)))
    right = substitute(node.right, {axes(node.output.shape)[-1]: axes(output.shape)[-1]})
    return dataclasses.replace(node, output=output, right=right)


def _dot_products(node: MatMul) -> Callable[..., Term]:
    def element(*indices: Term) -> Term:
        values = dict(zip(axes(node.output.shape), indices, strict=True))
        return reduce(
            "sum", [node.depth.extent], lambda k: substitute(node.left * node.right, {**values, node.depth: k})
        )

    return element


def _schedule_tiles(scheduler: Scheduler, node: MatMul, epilogue: Epilogue) -> None:
    variables, columns = axes(node.output.shape), node.output.shape[-1]
    outer, column = [each for each in variables[:-1] if isinstance(each, Expr)], variables[-1]
    batch = tuple(each for each in outer if each in variables_of(node.right))
    rows = tuple(each for each in outer if each not in batch)
    if node.rounding is not None:
        loops, left = Loops(rows, column, (), node.depth), _whole_rows(scheduler, node, rows)
        schedule_lowered(scheduler, node, epilogue, variables, loops, left, node.right)
        return
    left = strided(scheduler, node, node.left, [*batch, *rows], node.depth)
    tile = scheduler.tile(columns, is_ragged=True)
    width = tile.vectors * scheduler.target.lanes

    choice: Term = 0
    right, matrices = node.right, batch
    if chosen := node.choice_among(scheduler.constants):
        # All the matrices are packed, once, and each member of the batch picks its own.
        element, axis = chosen
        indices, matrices = list(element.args[1:]), (variable(element.detail.shape[axis]),)
        choice, indices[axis] = indices[axis], matrices[0]
        right = cast(element.detail[tuple(indices)], right.dtype)
    dtype = _exact_half(scheduler, right) or scheduler.panel_dtype(node, [each.detail for each in loads(right)])

    def packed(*indices: Term) -> Term:
        *own, panel, k, lane = indices
        values = {**dict(zip(matrices, own, strict=True)), node.depth: k, column: panel * width + lane}
        return when(panel * width + lane < columns, cast(substitute(right, values), dtype), 0)

    shape = (*(each.extent for each in matrices), (columns + width - 1) // width, node.depth.extent, width)
    panels = scheduler.compute(node, shape, packed, dtype=dtype)
    fused = epilogue.at(variables)
    scheduler.nodes.append(
        Product(
            *fused, batch, rows, column, (), node.depth, left, panels, tile, choice=choice, origins=epilogue.origins
        )
    )


def _whole_rows(scheduler: Scheduler, node: MatMul, rows: tuple[Expr, ...]) -> Term:
    """The left factor as one load that moves by one along the depth. A mixed product reads bfloat16 as it lies."""
    assert node.rounding is not None
    left = node.left
    if node.rounding.format.operands and getattr(left, "op", "") == "cast" and dtype_of(left.args[0]) is BFLOAT16:
        left = left.args[0]
    is_load = isinstance(left, Expr) and left.op == "load" and left.args[0] is True
    if is_load and stride_along(address(left.detail, left.args[1:], scheduler.orders), node.depth) == 1:
        return left
    return scheduler.stored(node, node.left, [*(each for each in rows if each in variables_of(left)), node.depth])


def _exact_half(scheduler: Scheduler, right: Term) -> DType | None:
    """The type in which a weight takes half the memory and loses nothing. One that stays in cache gains no time."""
    weight = right.detail if isinstance(right, Expr) and right.op == "load" and right.dtype is FLOAT32 else None
    array = scheduler.arrays.get(weight) if weight is not None and weight.dtype is FLOAT32 else None
    return exact_half(array) if array is not None and array.nbytes > scheduler.target.cache // 2 else None


def strided(scheduler: Scheduler, node: MatMul | Attention, operand: Term, outer: list[Term], *along: Term) -> Term:
    """`operand` as one load that moves by a fixed stride along some variables, of which the first is innermost."""
    if isinstance(operand, Expr) and operand.op == "load" and operand.args[0] is True:
        place = address(operand.detail, operand.args[1:], scheduler.orders)
        if all(stride_along(place, each) is not None for each in along):
            return operand
    return scheduler.stored(node, operand, [*(each for each in outer if each in variables_of(operand)), along[0]])
