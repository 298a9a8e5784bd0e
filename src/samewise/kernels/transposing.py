"""The loop nest for a formula that is read along one axis and stored along another.

A task is a square: its lines are computed along the first axis, turned in registers, and stored along the second. So no
element is gathered or scattered, and each cache line is met once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Term, variables_of
from samewise.ir.graph import Node
from samewise.ir.layout import stride_along
from samewise.ir.rewriting import reductions
from samewise.kernels.emitter import Emitter, Lanes
from samewise.kernels.instructions import stored_kind
from samewise.kernels.kernel import Frame, Kernel
from samewise.kernels.vectorising import likely
from samewise.target.builder import Register

# The cost of turning a vector, in the units of `LaneChooser`.
_TURNING = 8


def transposing_kernel(
    frame: Frame, node: Node, output: Tensor, variables: Sequence[Expr], address: Term, value: Term
) -> Kernel | None:
    """None where a plain nest is as good, and `frame` is then untouched."""
    emit, f, side = Emitter(frame), frame.function, frame.target.lanes
    if output.dtype.bits != 32 or len(variables) < 2 or stride_along(address, variables[-1]) != 1 or reductions(value):
        return None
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

    def lanes(along: Expr, first: Register, count: Register) -> Lanes:
        return Lanes(along, first, side, None if along.extent % side == 0 else f.first_lanes(count, side))

    with frame.tasks(counts) as (*place, row, column), emit.scope(dict(zip(outer, place, strict=True))):
        top, left = row * side, column * side
        height, width = (f.minimum(frame.size(v.extent) - at, side) for v, at in ((read, top), (written, left)))
        with emit.scope(lanes=lanes(read, top, height)):
            emit.hoist([value])
            with f.loop(0, width) as j, emit.scope({written: left + j}):
                f.store(f.like(emit(value), kind, side), square.at(j * side, kind))
        lines = _transposed([f.load(square.at(j * side, kind), kind, side) for j in range(side)])
        for k, line in enumerate(lines):
            f.store(line, square.at(k * side, kind))
        with emit.scope(lanes=lanes(written, left, width)), f.loop(0, height) as i, emit.scope({read: top + i}):
            emit.store(output, address, f.load(square.at(i * side, kind), kind, side))
    cycles = math.prod(each.extent for each in variables) * max(round(64 * cost / elements), 32) // 64
    return frame.finish("transpose", node, math.prod(counts), cycles)


def _transposed(lines: list[Register]) -> list[Register]:
    """Each round swaps one bit of an element's line with that bit of its lane."""
    f, side = lines[0].function, len(lines)
    for bit in (1 << k for k in range(side.bit_length() - 1)):
        lower = [side + lane - bit if lane & bit else lane for lane in range(side)]
        upper = [side + lane if lane & bit else lane + bit for lane in range(side)]
        lines = [f.shuffle(lines[i & ~bit], lines[i | bit], upper if i & bit else lower) for i in range(side)]
    return lines
