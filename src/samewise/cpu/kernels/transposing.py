"""The loop nest for a formula that is read along one axis and stored along another.

Lines are computed along the first axis, transposed in registers, and stored along the second. So no element is
gathered or scattered, and each cache line is met once. A task is a square, or a strip if the second axis is as short as
an image's colours.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from samewise.codegen.builder import Operand, Register
from samewise.codegen.emitter import Emitter, Lanes
from samewise.codegen.instructions import stored_kind
from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.codegen.vectorising import likely
from samewise.ir.dtypes import BOOL
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Term, axes, variables_of
from samewise.ir.graph import Node
from samewise.ir.layout import order_of, stride_along
from samewise.ir.rewriting import loads, reductions, substitute

# The cost of transposing a vector, in the units of `LaneChooser`.
_TURNING = 8
# The formula is repeated for each line of a strip. Its length hides the set-up of a task.
_WIDEST_STRIP, _STRIP_LENGTH = 4, 512
# Every target interleaves the narrow elements of two vectors of this width in one instruction.
_NARROW_BITS = 128
_LONG = 128
# From this many elements on, strips pay even if their lines are gathered or take two registers.
_LARGE = 1 << 15


def transposing_kernel(
    frame: Frame, node: Node, output: Tensor, variables: Sequence[Expr], address: Term, value: Term
) -> Kernel | None:
    """None where a plain nest is as good, and `frame` is then untouched."""
    emit, f, side = Emitter(frame), frame.function, frame.target.lanes
    is_narrow = output.dtype.bits < 32
    if output.dtype is BOOL or len(variables) < 2 or stride_along(address, variables[-1]) != 1 or reductions(value):
        return None
    if not is_narrow and _suits_strips(variables, address, value, frame, output):
        return _strips(frame, node, output, variables, address, value)
    if output.dtype.bits > 32:
        return None
    side = _NARROW_BITS // output.dtype.bits if is_narrow else side
    written, (cost, read) = variables[-1], emit.chooser.best(variables, [value], 0)
    if read is None or read is written or written not in variables_of(value):
        return None
    if min(likely(each.extent, frame.context.hint) for each in (read, written)) < side:
        return None
    elements = emit.chooser.count(address)
    cost += _TURNING * elements / side
    if cost >= emit.chooser.best(variables, [value], address)[0]:
        return None

    kind, square = stored_kind(output.dtype), f.stack(4 * side * side)
    outer = [each for each in variables if each not in (read, written)]
    counts = [*(each.extent for each in outer), *((each.extent + side - 1) // side for each in (read, written))]

    # Masks are slow on most processors, so where whole squares are the rule they have code of their own.
    has_whole = is_narrow or min(frame.context.hint(each.extent) for each in (read, written)) >= _LONG

    def fill_and_store(top: Register, left: Register, height: Operand, width: Operand) -> None:
        def lanes(along: Expr, first: Register, count: Operand) -> Lanes:
            if not has_whole:
                return emit.vector_at(along, first)
            return Lanes(along, first, side, f.first_lanes(count, side) if isinstance(count, Register) else None)

        with emit.scope(lanes=lanes(read, top, height)):
            emit.hoist([value])
            with f.loop(0, width) as j, emit.scope({written: left + j}):
                f.store(f.like(emit(value), kind, side), square.at(j * side, kind))
        if is_narrow:
            _transpose_narrow(square, side, kind)
        else:
            transpose_square(square, side, square, side, side, kind)
        with emit.scope(lanes=lanes(written, left, width)), f.loop(0, height) as i, emit.scope({read: top + i}):
            emit.store(output, address, f.load(square.at(i * side, kind), kind, side))

    with frame.tasks(counts) as (*place, row, column), emit.scope(dict(zip(outer, place, strict=True))):
        top, left = row * side, column * side
        height, width = (f.minimum(frame.size(v.extent) - at, side) for v, at in ((read, top), (written, left)))
        if has_whole:
            is_whole = (height + width).equals(2 * side)
            with f.when(is_whole):
                fill_and_store(top, left, side, side)
        with f.when(~is_whole) if has_whole else contextlib.nullcontext():
            fill_and_store(top, left, height, width)
    cycles = math.prod(each.extent for each in variables) * max(round(64 * cost / elements), 32) // 64
    return frame.finish("transpose", node, math.prod(counts), cycles)


def strip_axis(output: Tensor, context: Context) -> Term | None:
    """The short innermost axis of a large tensor, along which any formula without reductions is stored in strips."""
    if output.dtype.bits < 32 or len(output.shape) < 2 or context.hint(output.size) < _LARGE:
        return None
    last = order_of(output, context.orders)[-1]
    return axes(output.shape)[last] if output.shape[last] in range(2, _WIDEST_STRIP + 1) else None


def _suits_strips(variables: Sequence[Expr], address: Term, value: Term, frame: Frame, output: Tensor) -> bool:
    read, written = variables[-2:]
    if not isinstance(written.extent, int) or not 2 <= written.extent <= _WIDEST_STRIP:
        return False
    is_in_rows = all(stride_along(each.args[1], read) in (0, 1, 2) for each in loads(value))
    is_long = likely(read.extent, frame.context.hint) >= frame.target.lanes
    is_worth_code = (is_in_rows and output.dtype.bits == 32) or frame.context.hint(output.size) >= _LARGE
    return is_worth_code and is_long and stride_along(address, read) == written.extent


def _strips(frame: Frame, node: Node, output: Tensor, variables: Sequence[Expr], address: Term, value: Term) -> Kernel:
    emit, f, kind, (*outer, read, written) = Emitter(frame), frame.function, stored_kind(output.dtype), variables
    assert isinstance(written.extent, int)
    lines = [substitute(value, {written: j}) for j in range(written.extent)]
    corner = substitute(address, {read: 0, written: 0})
    counts = [*(each.extent for each in outer), (read.extent + _STRIP_LENGTH - 1) // _STRIP_LENGTH]

    def store_interleaved() -> None:
        assert emit.lanes is not None
        count, active = emit.lanes.count, emit.lanes.active
        parts = [f.like(emit(line), kind, count) for line in (*lines, lines[0], lines[0])]
        low, high = (f.shuffle(parts[k], parts[k + 1], range(2 * count)) for k in (0, 2))
        order = [(lane, j) for lane in range(count) for j in range(len(lines))]
        mask = active and f.shuffle(active, active, [lane for lane, _ in order])
        place = frame.pointer(output).at(emit.index(corner) + emit.lanes.first * len(lines), kind)
        f.store(f.shuffle(low, high, [j * count + lane for lane, j in order]), place, mask)

    with frame.tasks(counts) as (*place, strip), emit.scope(dict(zip(outer, place, strict=True))):
        emit.hoist([*lines, corner])
        end = f.minimum((strip + 1) * _STRIP_LENGTH, frame.size(read.extent))
        emit.sweep(read, strip * _STRIP_LENGTH, end, frame.target.lanes, store_interleaved)
    return frame.finish("transpose", node, math.prod(counts), math.prod(each.extent for each in variables) // 2)


def _transpose_narrow(square: Register, side: int, kind: str) -> None:
    """Each round interleaves the upper half of the lines with the lower."""
    f, half = square.function, side // 2
    lines = [f.load(square.at(j * side, kind), kind, side) for j in range(side)]
    picks = [[start + lane // 2 + lane % 2 * side for lane in range(side)] for start in (0, half)]
    for _ in range(half.bit_length()):
        lines = [f.shuffle(lines[i // 2], lines[i // 2 + half], picks[i % 2]) for i in range(side)]
    for k, line in enumerate(lines):
        f.store(line, square.at(k * side, kind))


def transpose_square(source: Register, stride: int, target: Register, target_stride: int, side: int, kind: str) -> None:
    """Stores the transpose of a square. Each round swaps one bit of an element's line with that bit of its lane."""
    f = source.function
    lines = [f.load(source.at(j * stride, kind), kind, side) for j in range(side)]
    for bit in (1 << k for k in range(side.bit_length() - 1)):
        lower = [side + lane - bit if lane & bit else lane for lane in range(side)]
        upper = [side + lane if lane & bit else lane + bit for lane in range(side)]
        lines = [f.shuffle(lines[i & ~bit], lines[i | bit], upper if i & bit else lower) for i in range(side)]
    for k, line in enumerate(lines):
        f.store(line, target.at(k * target_stride, kind))
