"""The kernels of `Ranked` and `Shortlist`.

Threads share a long row by Floyd and Rivest's method. All find from one sample two keys that the wanted one is nearly
sure to lie between, and each lists the positions between them in its part of the row. One then selects among those few.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from samewise.codegen.builder import Register
from samewise.codegen.emitter import Emitter
from samewise.codegen.kernel import THREADS, Context, Frame, Kernel
from samewise.cpu.kernels.radix import Bound, bit_length, radix_select, sampled_position, set_word, word
from samewise.ir.dtypes import INT64
from samewise.ir.expr import Shape, Term, axes
from samewise.ir.ranking import Ranked, Shortlist
from samewise.ir.scalars import clamp, maximum, minimum

_SHORTEST_PART = 16_384
# The keys that are compared at once. About one of them is listed.
_SIFTED = 32
# A sample has the square of a power of two: up to this, and up to one in so many bits' worth of the keys.
_LARGEST_ROOT, _SPARSITY_BITS = 128, 6


class _Task(NamedTuple):
    """A part of the search for one result, which has the row-major `number`. `keys` is its row."""

    keys: Register
    rank: Register
    number: Register
    part: Register


@contextlib.contextmanager
def _tasks(frame: Frame, node: Ranked | Shortlist, shape: Shape, parts: Term) -> Iterator[_Task]:
    f, emit, length = frame.function, Emitter(frame), frame.size(node.keys.shape[-1])
    with frame.tasks([*shape, parts]) as (*place, part), emit.scope(dict(zip(axes(shape), place, strict=True))):
        row, rank = (emit.index(each) for each in frame.flattened_all([node.row, node.rank]))
        number = f.constant(0)
        for extent, index in zip(shape, place, strict=True):
            number = number * frame.size(extent) + index
        keys = frame.pointer(node.keys).at(row * length, "i64")
        yield _Task(keys, f.minimum(f.maximum(rank, 0), length - 1), number, part)


def _parts(shape: Shape, extent: Term) -> Term:
    """A short row has none."""
    return minimum(clamp(THREADS // maximum(math.prod(shape), 1), 1, Shortlist.MOST_PARTS), extent // _SHORTEST_PART)


def ranked_kernel(node: Ranked, context: Context) -> Kernel:
    frame, shape, extent = Frame(context), node.output.shape, node.keys.shape[-1]
    f, length, candidates = frame.function, frame.size(extent), frame.scratch(8 * extent)
    with _tasks(frame, node, shape, 1) as task:
        found, done = f.variable(0), f.label()
        if node.shortlist:
            count, rank = _join_parts(frame, node, task, candidates)
            with f.when((rank >= 0) & (rank < count)):
                positions = frame.pointer(node.shortlist[0]).at(2 * task.number * length, "i64")
                found.set(word(positions, radix_select(positions.at(length, "i64"), candidates, count, rank)))
                f.jump(done)
        with f.when(length > 0):
            _list_all(candidates, length)
            found.set(radix_select(task.keys, candidates, length, task.rank))
        f.place(done)
        set_word(frame.pointer(node.output), task.number, found.get())
    return frame.finish("select", node, math.prod(shape), (1 if node.shortlist else 8) * math.prod(shape) * extent)


def _join_parts(frame: Frame, node: Ranked, task: _Task, candidates: Register) -> tuple[Register, Register]:
    """Lists the places that all parts have filled. Gives their number, and the wanted rank among them."""
    f, extent, tallies = frame.function, node.keys.shape[-1], frame.pointer(node.shortlist[1])
    length, parts = frame.size(extent), frame.size(_parts(node.output.shape, extent))
    count, rank = f.variable(0), f.variable(task.rank)
    with f.loop(0, parts) as part:
        early, listed = (word(tallies, 2 * (task.number * Shortlist.MOST_PARTS + part) + k) for k in range(2))
        start = part * length // parts
        with f.loop(0, listed) as k:
            set_word(candidates, count.get() + k, start + k)
        count.set(count.get() + listed)
        rank.set(rank.get() - early)
    return count.get(), rank.get()


def shortlist_kernel(node: Shortlist, context: Context) -> Kernel:
    frame, shape, extent = Frame(context), node.output.shape[:-2], node.keys.shape[-1]
    f, length, parts = frame.function, frame.size(extent), _parts(shape, extent)
    sample, candidates = (frame.scratch(8 * minimum(extent, _LARGEST_ROOT**2)) for _ in range(2))
    with _tasks(frame, node, shape, parts) as task:
        low, high = _bounds(task, length, sample, candidates)
        start, end = (each * length // frame.size(parts) for each in (task.part, task.part + 1))
        own = frame.pointer(node.output).at(2 * task.number * length + start, "i64")
        early, listed = f.variable(0), f.variable(0)

        def sift(first: Register, active: Register | None) -> None:
            keys = f.load(task.keys.at(first, "i64"), "i64", _SIFTED, active)
            positions = f.sequence(range(_SIFTED), "i64") + first
            before, below = (_bits(bound.is_after(keys, positions) & (active or 1)) for bound in (low, high))
            early.set(early.get() + f.intrinsic("ctpop", before))
            left = f.variable(below & ~before)
            with f.forever() as done:
                f.jump(done, (bits := left.get()).equals(0))
                position = first + f.call("llvm.cttz.i64", [bits, f.constant(0, "i1")], "i64")
                set_word(own, listed.get(), position)
                set_word(own, length + listed.get(), word(task.keys, position))
                listed.set(listed.get() + 1)
                left.set(bits & bits - 1)

        whole = end - (end - start) % _SIFTED
        with f.loop(start, whole, _SIFTED) as first:
            sift(first, None)
        sift(whole, f.first_lanes(end - whole, _SIFTED))
        place = 2 * (task.number * Shortlist.MOST_PARTS + task.part)
        set_word(frame.pointer(node.tallies), place, f.vector([early.get(), listed.get()]))
    return frame.finish("shortlist", node, math.prod(shape) * parts, 2 * math.prod(shape) * extent)


def _bounds(task: _Task, length: Register, sample: Register, candidates: Register) -> list[Bound]:
    """They are twice the root of the sample's size from the wanted rank in it, which is four standard deviations."""
    f = length.function
    root = f.minimum(f.binary("shl", 1, (bit_length(length) - _SPARSITY_BITS) // 2), _LARGEST_ROOT)
    size = root * root
    spacing = length // size
    with f.loop(0, size) as k:
        set_word(sample, k, word(task.keys, sampled_position(k, spacing)))
    bounds = []
    for margin, key_end, end in ((-2, INT64.lowest, f.constant(0)), (2, INT64.highest, length)):
        rank, key, position = task.rank * size // length + margin * root, f.variable(key_end), f.variable(end)
        with f.when((rank >= 0) & (rank < size)):
            _list_all(candidates, size)
            found = radix_select(sample, candidates, size, rank)
            key.set(word(sample, found))
            position.set(sampled_position(found, spacing))
        bounds.append(Bound(key.get(), position.get()))
    return bounds


def _list_all(candidates: Register, count: Register) -> None:
    with count.function.loop(0, count) as k:
        set_word(candidates, k, k)


def _bits(mask: Register) -> Register:
    return mask.function.emit(f"bitcast {mask} to i{mask.lanes}", f"i{mask.lanes}").resize("i64", signed=False)
