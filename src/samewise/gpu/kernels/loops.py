"""The kernels of `Compute`: a thread for each element, or a group of threads for each long reduction."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

from samewise.gpu.kernels.emitter import Emitter
from samewise.gpu.kernels.groups import (
    ENOUGH_THREADS,
    MOST_THREADS,
    THREADS,
    Groups,
    best_width,
    fitting_width,
    group_of,
    power_of_two,
)
from samewise.gpu.kernels.kernel import WARP, Context, Frame, Launch
from samewise.gpu.nodes import is_long
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Term, axes
from samewise.ir.graph import Node, Piece
from samewise.ir.layout import merge_axes, order_of, stride_along
from samewise.ir.rewriting import loads, reductions
from samewise.ir.scalars import equal, maximum, minimum, select


def fill_kernels(node: Node, output: Tensor, body: Term, context: Context) -> list[Launch]:
    return piece_kernels(node, output, Piece(axes(output.shape), axes(output.shape), body), context)


def piece_kernels(node: Node, output: Tensor, piece: Piece, context: Context) -> list[Launch]:
    def begin() -> tuple[Emitter, list[Expr], list[Term]]:
        frame = Frame(context)
        ordered = [each for k in order_of(output, context.orders) if isinstance(each := piece.variables[k], Expr)]
        terms = [frame.address(output, piece.indices), frame.flattened(piece.value)]
        return Emitter(frame), *merge_axes(ordered, terms)

    emit, variables, terms = begin()
    if shared_reductions(terms, variables):
        return [_by_groups(node, output, emit, variables, terms)]
    width = fitting_width(variables[-1], terms, output.dtype.itemsize) if variables else 1
    kernel = _by_threads(node, output, emit, variables, terms, width)
    if not variables or width > 1 or isinstance(variables[-1].extent, int) or context.runs_once:
        return [kernel]
    # Whether vectors fit depends on the sizes, so there are both kernels. In each call, one has nothing to do.
    width = best_width(variables[-1], terms, output.dtype.itemsize)
    fits, wide = equal(variables[-1].extent % width, 0), _by_threads(node, output, *begin(), width)
    return [
        dataclasses.replace(wide, tasks=select(fits, wide.tasks, 0)),
        dataclasses.replace(kernel, tasks=select(fits, 0, kernel.tasks)),
    ]


def shared_reductions(terms: Sequence[Term], variables: Sequence[Expr]) -> list[Expr]:
    """The long ones that `variables` settle, each after those that it holds."""
    return [each for each in reductions(*terms) if is_long(each) and each.variables <= set(variables)]


def _with_vectors(emit: Emitter, variables: list[Expr], terms: list[Term], width: int) -> tuple[list[Expr], list[Term]]:
    if width == 1:
        return variables, terms
    coarse, terms = emit.in_vectors(variables[-1], width, terms)
    return [*variables[:-1], *([coarse] if isinstance(coarse, Expr) else [])], terms


def _by_threads(
    node: Node, output: Tensor, emit: Emitter, variables: list[Expr], terms: list[Term], width: int
) -> Launch:
    variables, (address, value) = _with_vectors(emit, variables, terms, width)
    groups = Groups(emit, variables, 1, THREADS)
    emit.store(output, address, emit(value))
    return emit.frame.finish("loops", node, groups.blocks, THREADS)


def _by_groups(node: Node, output: Tensor, emit: Emitter, variables: list[Expr], terms: list[Term]) -> Launch:
    """The reductions' variables make the items. The members then share the other axes, as the row of a softmax."""
    shared = shared_reductions(terms, variables)
    outer = [each for each in variables if any(each in reduction.variables for reduction in shared)]
    inner = [each for each in variables if each not in outer]
    source = max(loads(*shared), key=lambda each: len(each.variables), default=None)
    is_interleaved = bool(outer) and source is not None and stride_along(source.args[1], outer[-1]) == 1
    lengths = [math.prod(each.extent for each in loop) for loop in (inner, *(each.detail[1] for each in shared))]
    length = functools.reduce(maximum, lengths)
    everything = list(variables)
    if is_interleaved:
        outer, terms = _with_vectors(emit, outer, terms, fitting_width(outer[-1], terms))
        everything = [*outer, *inner, *(v for term in terms if isinstance(term, Expr) for v in term.variables)]
    elif source is not None:
        length = length // (16 // max(source.dtype.itemsize, 2))
    members, threads = _geometry(math.prod(each.extent for each in outer), length, is_interleaved)
    groups = Groups(emit, outer, members, threads, is_interleaved)
    for reduction in shared_reductions(terms, everything):
        emit.bind({reduction: groups.reduce(reduction)})
    for (address, value), is_own in groups.shares(inner, terms, output.dtype.itemsize):
        result = emit(value)
        with groups.only_if(is_own):
            emit.store(output, address, result)
    return emit.frame.finish("reduction", node, groups.blocks * minimum(lengths[0], 1), threads)


def _geometry(items: Term, length: Term, is_interleaved: bool) -> tuple[Term, int]:
    """The threads of a group and of a block, for items that each take `length` loads."""
    filling = ENOUGH_THREADS // maximum(items, 1)
    if is_interleaved:
        # Four groups side by side read whole sectors. No thread adds up so many terms that rounding would show.
        return power_of_two(minimum(length // 4, maximum(filling, length // 256)), MOST_THREADS // 4), MOST_THREADS
    if isinstance(length, int):
        return group_of(max(min(length, WARP), -(-length // 3)))
    return group_of(minimum(length, maximum(maximum(filling, length // 32), WARP)))
