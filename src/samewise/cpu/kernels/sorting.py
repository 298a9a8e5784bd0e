"""The kernel of `Sort`: a radix sort of long rows, and a merge sort of short ones on pairs of key and position.

Where only the first few are wanted, a short buffer is filled, sorted and cut back, again and again. The last key that
it kept then turns away nearly all that follow. A handful are kept in order by insertion.

Threads share a row by ranges of its keys, which each finds from the same sample. So none waits for another.
"""

from __future__ import annotations

import math

from samewise.codegen.builder import Register, Variable
from samewise.codegen.kernel import THREADS, Context, Frame, Kernel
from samewise.cpu.kernels.radix import Bound, radix_sort, sampled_position, set_word, word
from samewise.ir.dtypes import INT64
from samewise.ir.expr import Term, highest
from samewise.ir.graph import Sort
from samewise.ir.ranking import SharedSort
from samewise.ir.scalars import clamp, maximum, minimum

_MOST_INSERTED, _LONGEST_MERGED = 16, 128
# The keys that are turned away with one test.
_SKIPPED = 16
# A thread's part is long enough to hide the sort of the sample, which is large enough to make the parts even.
_SHORTEST_PART, _SAMPLE = 16_384, 512


def sort_kernel(node: Sort, context: Context) -> Kernel:
    frame = Frame(context)
    f = frame.function
    extent, wanted, rows = node.keys.shape[-1], node.output.shape[-1], math.prod(node.keys.shape[:-1])
    has_radix = wanted == extent and highest(extent) > _LONGEST_MERGED
    room = minimum(extent, _SAMPLE if has_radix else 2 * wanted)
    parts: Term = 1
    if isinstance(node, SharedSort):
        parts = clamp(minimum(THREADS // maximum(rows, 1), extent // _SHORTEST_PART), 1, _SAMPLE)
    length, kept = frame.size(extent), frame.size(wanted)
    # One spare pair, since a merge looks at the head of a run that has ended.
    pairs, spare = (f.variable(frame.scratch(16 * (room + 1))) for _ in range(2))

    with f.when(kept > 0), frame.tasks([rows, parts]) as (row, part):
        keys, output = (
            frame.pointer(node.keys).at(row * length, "i64"),
            frame.pointer(node.output).at(row * kept, "i64"),
        )
        is_long = (length > _LONGEST_MERGED) & has_radix
        with f.when(~is_long):
            with f.when(kept <= _MOST_INSERTED):
                _insert_first(keys, length, kept, pairs.get())
            with f.when(kept > _MOST_INSERTED):
                _sort_first(keys, length, kept, frame.size(room), pairs, spare)
            with f.loop(0, kept) as k:
                set_word(output, k, word(pairs.get(), 2 * k + 1))
        if has_radix:
            with f.when(is_long):
                if isinstance(node, SharedSort):
                    others = frame.pointer(node.spare).at(row * length, "i64")
                else:
                    others = frame.scratch(8 * extent)
                radix_sort(keys, length, *_bounds(keys, length, part, frame.size(parts), pairs, spare), output, others)
    return frame.finish("sort", node, rows * parts, rows * (30 * extent if has_radix else 4 * extent + 100 * room))


def _bounds(
    keys: Register, length: Register, part: Register, parts: Register, pairs: Variable, spare: Variable
) -> tuple[Bound, Bound]:
    """Where a part of the sorted row starts and ends."""
    f = keys.function
    ends = [[f.variable(key), f.variable(position)] for key, position in ((INT64.lowest, 0), (INT64.highest, length))]
    with f.when(parts > 1):
        with f.loop(0, _SAMPLE) as k:
            position = sampled_position(k, length // _SAMPLE)
            f.store(f.vector([word(keys, position), position]), pairs.get().at(2 * k, "i64"))
        _merge_sort(pairs, spare, f.constant(_SAMPLE))
        for end, border in zip(ends, (part, part + 1), strict=True):
            with f.when((border > 0) & (border < parts)):
                for offset, variable in enumerate(end):
                    variable.set(word(pairs.get(), 2 * (border * _SAMPLE // parts) + offset))
    low, high = (Bound(key.get(), position.get()) for key, position in ends)
    return low, high


def _insert_first(keys: Register, length: Register, kept: Register, pairs: Register) -> None:
    """Like `_sort_first`, for so few that each can be moved to its place at once."""
    f = keys.function
    worst, seen = f.variable(0), f.variable(0)
    with f.forever() as done:
        with f.when(seen.get() >= kept):
            _skip_worse(keys, length, seen, worst.get())
        f.jump(done, (position := seen.get()) >= length)
        seen.set(position + 1)
        key = word(keys, position)
        with f.when((key < worst.get()) | (position < kept)):
            last = f.minimum(position, kept - 1)
            place = f.variable(last)
            with f.forever() as found:
                f.jump(found, place.get() <= 0)
                f.jump(found, _key(pairs, place.get() - 1) <= key)
                set_word(pairs, 2 * place.get(), f.load(pairs.at(2 * place.get() - 2, "i64"), "i64", 2))
                place.set(place.get() - 1)
            set_word(pairs, 2 * place.get(), f.vector([key, position]))
            worst.set(_key(pairs, last))


def _sort_first(
    keys: Register, length: Register, kept: Register, room: Register, pairs: Variable, spare: Variable
) -> None:
    """Leaves the first `kept` of the sorted row in `pairs`."""
    f = keys.function
    seen, held, worst = f.variable(0), f.variable(0), f.variable(0)
    with f.forever() as done:
        is_first = seen.get().equals(0)
        with f.forever() as full:
            with f.when(~is_first):
                _skip_worse(keys, length, seen, worst.get())
            position, count = seen.get(), held.get()
            f.jump(full, (position >= length) | (count >= room))
            key = word(keys, position)
            set_word(pairs.get(), 2 * count, key)
            set_word(pairs.get(), 2 * count + 1, position)
            held.set(count + (is_first | (key < worst.get())).resize("i64", signed=False))
            seen.set(position + 1)
        _merge_sort(pairs, spare, held.get())
        f.jump(done, seen.get() >= length)
        held.set(kept)
        worst.set(_key(pairs.get(), kept - 1))


def _skip_worse(keys: Register, length: Register, position: Variable, worst: Register) -> None:
    """Moves on to the next key under `worst`, or else to less than a vector from the end."""
    f = keys.function
    with f.forever() as done:
        f.jump(done, position.get() + _SKIPPED > length)
        better = f.load(keys.at(position.get(), "i64"), "i64", _SKIPPED) < worst
        bits = f.emit(f"bitcast {better} to i{_SKIPPED}", f"i{_SKIPPED}")
        with f.when(~bits.equals(0)):
            skipped = f.call(f"llvm.cttz.{bits.kind}", [bits, f.constant(0, "i1")], bits.kind)
            position.set(position.get() + skipped.resize("i64", signed=False))
            f.jump(done)
        position.set(position.get() + _SKIPPED)


def _key(pairs: Register, position: Register) -> Register:
    return word(pairs, 2 * position)


def _merge_sort(pairs: Variable, spare: Variable, length: Register) -> None:
    """Merges from one buffer to the other without a branch, and swaps them, until `pairs` is one run."""
    f = length.function
    run = f.variable(1)
    with f.forever() as done:
        old, new, width = pairs.get(), spare.get(), run.get()
        f.jump(done, width >= length)
        with f.loop(0, length, 2 * width) as start:
            middle, end = f.minimum(start + width, length), f.minimum(start + 2 * width, length)
            left, right = f.variable(start), f.variable(middle)
            with f.loop(start, end) as k:
                a, b = left.get(), right.get()
                from_right = (a >= middle) | ((b < end) & (_key(old, b) < _key(old, a)))
                f.store(f.load(old.at(2 * f.select(from_right, b, a), "i64"), "i64", 2), new.at(2 * k, "i64"))
                step = from_right.resize("i64", signed=False)
                left.set(a + 1 - step)
                right.set(b + step)
        pairs.set(new)
        spare.set(old)
        run.set(2 * width)
