"""The kernel of `Sort`: a merge sort with a launch for each round.

A thread finds the place of one pair of key and position, by a binary search in the run that its own is merged with.
"""

from __future__ import annotations

import math

from samewise.codegen.builder import Register
from samewise.gpu.kernels.emitter import Emitter
from samewise.gpu.kernels.groups import THREADS, Groups
from samewise.gpu.kernels.kernel import Context, Frame, Launch
from samewise.ir.dtypes import INDEX
from samewise.ir.expr import Expr, highest, variable
from samewise.ir.graph import Sort
from samewise.ir.scalars import cast, minimum


def sort_kernel(node: Sort, context: Context) -> Launch:
    frame = Frame(context)
    f, emit = frame.function, Emitter(frame)
    extent, wanted, count = node.keys.shape[-1], node.output.shape[-1], node.keys.size
    rounds = 1 + sum(cast(extent > 1 << k, INDEX) for k in range(1, int(highest(extent)).bit_length()))
    indices = variable(math.prod(node.keys.shape[:-1])), variable(extent)
    groups = Groups(emit, [each for each in indices if isinstance(each, Expr)], 1, THREADS)
    row, own = map(emit, indices)
    scratch, number = frame.round_arguments()
    length, kept, total = frame.size(extent), frame.size(wanted), frame.size(count)

    # The scratch has two buffers, each of keys and then of positions. The first round reads the keys themselves.
    is_first, half = number.equals(0), number & 1
    old, new = (scratch.at(2 * total * each + row * length, "i64") for each in (half ^ 1, half))
    keys = f.select(is_first, frame.pointer(node.keys).at(row * length, "i64"), old)

    def read(pointer: Register, index: Register) -> Register:
        return f.emit(f"load i64, {pointer.at(index, 'i64')}, align 8", "i64")

    def write(value: Register, pointer: Register, index: Register) -> None:
        f.do(f"store {value}, {pointer.at(index, 'i64')}, align 8")

    key, position, width = read(keys, own), f.variable(own), f.binary("shl", 1, number)
    with f.when(~is_first):
        position.set(read(old, total + own))
    start = own & 0 - width
    other, is_later = f.minimum(start ^ width, length), ~(own & width).equals(0)
    low, high = f.variable(other), f.variable(f.minimum(other + width, length))
    with f.forever() as found:
        f.jump(found, low.get() >= high.get())
        middle = f.binary("lshr", low.get() + high.get(), 1)
        theirs = read(keys, middle)
        comes_before = (theirs < key) | (is_later & theirs.equals(key))
        low.set(f.select(comes_before, middle + 1, low.get()))
        high.set(f.select(comes_before, high.get(), middle))
    place = (own & ~width) + low.get() - other
    is_last = (number + 1).equals(frame.size(rounds))
    with f.when(~is_last):
        write(key, new, place)
        write(position.get(), new, total + place)
    with f.when(is_last & (place < kept)):
        write(position.get(), frame.pointer(node.output), row * kept + place)
    return frame.finish("sort", node, groups.blocks * minimum(wanted, 1), THREADS, 32 * count, rounds)
