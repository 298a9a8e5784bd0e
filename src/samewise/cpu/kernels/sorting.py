"""The kernel of `Sort`: a merge sort of each row, on pairs of key and position.

Where only the first few are wanted, a short buffer is filled, sorted and cut back, again and again. The last key that
it kept then turns away nearly all that follow.
"""

from __future__ import annotations

import math

from samewise.codegen.builder import Register, Variable
from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.ir.graph import Sort
from samewise.ir.scalars import maximum, minimum

_SHORTEST_BUFFER = 32


def sort_kernel(node: Sort, context: Context) -> Kernel:
    frame = Frame(context)
    f = frame.function
    extent, wanted, rows = node.keys.shape[-1], node.output.shape[-1], math.prod(node.keys.shape[:-1])
    room = minimum(extent, maximum(2 * wanted, _SHORTEST_BUFFER))
    length, kept = frame.size(extent), frame.size(wanted)
    # One spare pair, since a merge looks at the head of a run that has ended.
    pairs, spare = (f.variable(frame.scratch(16 * (room + 1))) for _ in range(2))

    with f.when(kept > 0), f.loop(frame.first, frame.last) as row:
        keys = frame.pointer(node.keys).at(row * length, "i64")
        seen, held, worst = f.variable(0), f.variable(0), f.variable(0)
        with f.forever() as done:
            is_first = seen.get().equals(0)
            with f.forever() as full:
                position, count = seen.get(), held.get()
                f.jump(full, (position >= length) | (count >= frame.size(room)))
                key = f.load(keys.at(position, "i64"), "i64")
                f.store(key, pairs.get().at(2 * count, "i64"))
                f.store(position, pairs.get().at(2 * count + 1, "i64"))
                held.set(count + (is_first | (key < worst.get())).resize("i64", signed=False))
                seen.set(position + 1)
            _merge_sort(pairs, spare, held.get())
            f.jump(done, seen.get() >= length)
            held.set(kept)
            worst.set(_key(pairs.get(), kept - 1))
        with f.loop(0, kept) as k:
            position = f.load(pairs.get().at(2 * k + 1, "i64"), "i64")
            f.store(position, frame.pointer(node.output).at(row * kept + k, "i64"))
    return frame.finish("sort", node, rows, rows * (4 * extent + 100 * room))


def _key(pairs: Register, position: Register) -> Register:
    return pairs.function.load(pairs.at(2 * position, "i64"), "i64")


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
