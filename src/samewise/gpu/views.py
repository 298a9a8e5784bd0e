"""The operands of a library call, as strided views of tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from samewise.gpu.nodes import Gemm
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Shape, Term, axes, variables_of, varies
from samewise.ir.graph import Attention
from samewise.ir.layout import Orders, address, linear_in

# For each axis of a view, the variables that count along it, from the outermost. An axis of one element may have none.
Groups = Sequence[Sequence[Expr]]


class View(NamedTuple):
    """Strides and the offset count elements."""

    tensor: Tensor
    shape: Shape
    strides: Shape
    offset: Term


def whole_view(tensor: Tensor, orders: Orders) -> View:
    units = [tuple(int(k == axis) for k in range(len(tensor.shape))) for axis in range(len(tensor.shape))]
    return View(tensor, tensor.shape, tuple(address(tensor, unit, orders) for unit in units), 0)


def view_of(operand: Term, groups: Groups, orders: Orders) -> View | None:
    """None, unless the operand is one load that moves by a fixed stride along each axis, and never backwards."""
    if not isinstance(operand, Expr) or operand.op != "load" or operand.args[0] is not True:
        return None
    place = address(operand.detail, operand.args[1:], orders)
    strides: list[Any] = []
    for group in groups:
        steps = []
        for variable in group:
            place, step, rest = linear_in(place, variable)
            if rest != 0 or varies(step) or (step >= 0) is not True:
                return None
            steps.append(step)
        if any(outer != step * v.extent for outer, step, v in zip(steps, steps[1:], group[1:], strict=False)):
            return None
        strides.append(steps[-1] if steps else None)
    if varies(place):
        return None
    shape = tuple(math.prod(each.extent for each in group) for group in groups)
    for k in reversed(range(len(groups))):
        if strides[k] is None:  # Any stride is right, and libraries look for this one.
            strides[k] = strides[k + 1] * shape[k + 1] if k + 1 < len(groups) else 1
    return View(operand.detail, shape, tuple(strides), place)


def gemm_groups(node: Gemm) -> dict[str, Groups]:
    """The rows are the last axes before the column on which the right factor does not depend. The rest is the batch."""
    *outer, column = _variables(*axes(node.output.shape))
    variables = [each for group in outer for each in group]
    count = max((k + 1 for k, each in enumerate(variables) if each in variables_of(node.right)), default=0)
    batch = [variables[:count]] if count else []
    return {"left": [*batch, variables[count:], [node.depth]], "right": [*batch, [node.depth], column]}


def attention_groups(node: Attention) -> dict[str, Groups]:
    """The fused kernels take just two axes of batch."""
    *outer, row, channel = _variables(*axes(node.output.shape))
    batch = [[each for group in outer[:-1] for each in group], outer[-1] if outer else []]
    depth, position = [node.depth], [node.position]
    return {
        "query": [*batch, row, depth],
        "key": [*batch, position, depth],
        "value": [*batch, position, channel],
        "bias": [*batch, row, position],
    }


def _variables(*indices: Term) -> list[list[Expr]]:
    return [[index] if isinstance(index, Expr) else [] for index in indices]
