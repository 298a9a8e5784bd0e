"""Gives each temporary a place in the arena, apart from all that are alive at the same time."""

from __future__ import annotations

from collections.abc import Callable

from samewise.codegen.builder import Function, Register
from samewise.codegen.words import Words
from samewise.compiler.planner.format import ARENA_BYTES, MOST_BYTES, Head, Planning
from samewise.system.memory import LINE


def place_function() -> Function:
    """The largest block goes first, and each takes the lowest gap that holds it. Gives the end of the highest.

    The arena starts with a byte for each flag. A launch's top is the end of all that is alive during it.
    """
    p = Planning("place")
    f, count, tops = p.function, p.blueprint[Head.TEMPORARIES], p.area(Head.TOP_AREA)
    bottom = whole_lines(p.blueprint[Head.FLAGS])
    with f.loop(0, p.count(Head.LAUNCHES)) as k:
        tops[k] = bottom
    # Before block `k` is placed, the first `k` of these are in the order of their offsets, and the rest of their sizes.
    order, total = p.area(Head.ORDER_AREA), f.variable(bottom)
    with f.loop(0, count) as k:
        size = p.blocks[k].size
        _insert(order, k, k, lambda other: p.blocks[other].size < size)
    with f.loop(0, count) as k:
        block, start, is_placed = p.blocks[number := order[k]], f.variable(bottom), f.label()
        with f.loop(0, k) as j:
            other = p.blocks[order[j]]
            f.jump(is_placed, start.get() + block.size <= other.offset)
            with f.when((other.first_use <= block.last_use) & (block.first_use <= other.last_use)):
                start.set(f.maximum(start.get(), other.offset + whole_lines(other.size)))
        f.place(is_placed)
        offset = start.get()
        with f.when((end := offset + whole_lines(block.size)) >= MOST_BYTES):
            f.leave(end)
        p.blocks.update(number, offset=offset)
        p.values[p.tensors[number].offset] = offset
        _insert(order, k, number, lambda other: p.blocks[other].offset > offset)
        with f.loop(block.first_use, block.last_use + 1) as launch:
            tops[launch] = f.maximum(tops[launch], end)
        total.set(f.maximum(total.get(), end))
    p.workspace[ARENA_BYTES] = total.get()
    f.leave(total.get())
    return f


def whole_lines(size: Register) -> Register:
    return (size + (LINE - 1)) & -LINE


def _insert(items: Words, count: Register, item: Register, comes_later: Callable[[Register], Register]) -> None:
    """Puts an item among `count` sorted ones."""
    f = item.function
    gap = f.variable(count)
    with f.forever() as found:
        f.jump(found, gap.get().equals(0))
        f.jump(found, ~comes_later(before := items[gap.get() - 1]))
        items[gap.get()] = before
        gap.set(gap.get() - 1)
    items[gap.get()] = item
