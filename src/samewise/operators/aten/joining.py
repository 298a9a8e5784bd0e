"""Operators that put tensors side by side."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from samewise.errors import Unsupported
from samewise.ir.dtypes import DType
from samewise.ir.elements import masked, when
from samewise.ir.expr import Shape, Term, axes, highest, lowest
from samewise.ir.graph import Concatenation
from samewise.ir.scalars import all_of, cast, constant, inside, maximum, select
from samewise.ir.sizes import running_totals
from samewise.operators.aten.casts import converted, scalar
from samewise.operators.aten.views import meshgrid
from samewise.operators.broadcasting import broadcast_to, result_type
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Contents, Storage, Value, inserted, of_parts, removed, replaced, whole

# One formula, which fuses with its neighbours, serves this many parts. Where their lengths are known, its kernel is cut
# at their borders. Otherwise each element costs as much as all the parts.
_MOST_PARTS, _MOST_FIXED_PARTS = 8, 64


def joined(op: Call, parts: Sequence[Value], axis: int, dtype: DType) -> Value:
    """The parts one after another along `axis`, in which alone they may differ."""
    if dtype.is_complex:
        halves = zip(*(converted(op, part, dtype).parts() for part in parts), strict=True)
        return of_parts(*(joined(op, half, axis, dtype.part) for half in halves))
    others = removed(parts[0].shape, axis)
    for part in parts[1:]:
        message = f"needs equal sizes outside dimension {axis}, but has {{}} and {{}}"
        others = op.same_shape(others, removed(part.shape, axis), message)
    parts = [part for part in parts if part.shape[axis] != 0]
    lengths = tuple(part.shape[axis] for part in parts)
    if len(parts) > (_MOST_FIXED_PARTS if all(isinstance(n, int) for n in lengths) else _MOST_PARTS):
        formulas = tuple(cast(x[axes(inserted(others, axis, n))], dtype) for x, n in zip(parts, lengths, strict=True))
        shape = inserted(others, axis, running_totals(lengths)[-1])
        output = op.builder.tensor(dtype, shape, min(map(lowest, formulas)), max(map(highest, formulas)))
        return op.define(Concatenation(output, axis, lengths, formulas, origins=op.origins))
    starts = [0, *itertools.accumulate(lengths)]

    def element(*indices: Term) -> Term:
        index, result = indices[axis], None
        for part, start, end in reversed(list(zip(parts, starts, starts[1:], strict=False))):
            value = cast(part[replaced(indices, axis, index - start)], dtype)
            value = masked(value, all_of(index >= start, index < end))
            result = value if result is None else select(index < end, value, result)
        return constant(0, dtype) if result is None else result

    return op.compute(inserted(others, axis, starts[-1]), element, dtype)


@lowers("cat.default", "concat.default", "concatenate.default")
def cat(op: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    # A tensor of shape (0,) may stand beside tensors of any rank, and counts only for the result's type.
    rank = max(x.rank for x in tensors)
    fitting = [x for x in tensors if x.rank == rank and -rank <= dim < rank]
    for x in tensors:
        if x.rank != rank or not fitting:
            error = RuntimeError if fitting else IndexError
            op.require(x.is_empty, f"cannot join shape {{}} along dimension {dim}", x.shape, error=error)
    return joined(op, fitting or tensors, dim % rank, result_type(*tensors))


@lowers("stack")
def stack(op: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    return cat(op, [x.unsqueezed(dim) for x in tensors], dim)


@lowers("hstack")
def hstack(op: Call, tensors: Sequence[Value]) -> Value:
    return cat(op, [_with_rank(x, 1) for x in tensors], int(tensors[0].rank > 1))


@lowers("vstack", "row_stack")
def vstack(op: Call, tensors: Sequence[Value]) -> Value:
    return cat(op, [_with_rank(x, 2) for x in tensors], 0)


@lowers("dstack")
def dstack(op: Call, tensors: Sequence[Value]) -> Value:
    return cat(op, [x if x.rank > 2 else _with_rank(x, 2).unsqueezed(2) for x in tensors], 2)


@lowers("column_stack")
def column_stack(op: Call, tensors: Sequence[Value]) -> Value:
    return cat(op, [x if x.rank > 1 else _with_rank(x, 1).unsqueezed(1) for x in tensors], 1)


@lowers("pad_sequence")
def pad_sequence(op: Call, sequences: Sequence[Value], batch_first: bool, padding: Term, side: str = "right") -> Value:
    """The first sequence gives the type, and the shape of a step, to which the steps of the others broadcast."""
    if len({x.rank for x in sequences}) > 1:
        raise Unsupported("pad_sequence of tensors of several ranks")
    longest = _largest([x.shape[0] for x in sequences])
    step, filler = sequences[0].shape[1:], scalar(op, padding, op.dtype)

    def padded(x: Value) -> Value:
        x, start = broadcast_to(op, x, (x.shape[0], *step)), 0 if side == "right" else longest - x.shape[0]

        def element(index: Term, *rest: Term) -> Term:
            return when(inside(index - start, x.shape[0]), cast(x[(index - start, *rest)], op.dtype), filler)

        return op.compute((longest, *step), element)

    return stack(op, list(map(padded, sequences)), 0 if batch_first else 1)


@lowers("block_diag")
def block_diag(op: Call, tensors: Sequence[Value]) -> Value:
    blocks = [_with_rank(x, 2) for x in tensors]
    if len(blocks) > _MOST_PARTS:
        starts = running_totals([block.shape[1] for block in blocks])
        return joined(
            op, [_widened(op, x, start, starts[-1]) for x, start in zip(blocks, starts, strict=False)], 0, op.dtype
        )
    tops, lefts = ([0, *itertools.accumulate(block.shape[k] for block in blocks)] for k in (0, 1))

    def element(row: Term, column: Term) -> Term:
        result = constant(0, op.dtype)
        for block, top, left in zip(blocks, tops, lefts, strict=False):
            place = row - top, column - left
            result = when(all_of(*map(inside, place, block.shape)), cast(block[place], op.dtype), result)
        return result

    return op.compute((tops[-1] if blocks else 1, lefts[-1]), element)


@lowers("cartesian_prod")
def cartesian_prod(op: Call, tensors: tuple[Value, ...]) -> Value:
    if len(tensors) == 1:
        return tensors[0].alias()
    return stack(op, [grid.reshaped((grid.numel,)) for grid in meshgrid(op, tensors)], 1)


def _largest(sizes: Sequence[Term]) -> Term:
    """By halves, so that many sizes make no deep formula."""
    half = len(sizes) // 2
    return maximum(_largest(sizes[:half]), _largest(sizes[half:])) if half else sizes[0]


def _widened(op: Call, block: Value, start: Term, width: Term) -> Value:
    """The rows of `block`, from column `start` on among zeros."""

    def element(indices: Shape) -> Term:
        row, column = indices[0], indices[1] - start
        return when(inside(column, block.shape[1]), cast(block[row, column], op.dtype), 0)

    return whole(Storage(op.dtype, (block.shape[0], width), Contents(element)))


def _with_rank(x: Value, rank: int) -> Value:
    while x.rank < rank:
        x = x.unsqueezed(0)
    return x
