"""Gives each temporary a place in the arena, apart from all that are alive at the same time."""

from __future__ import annotations

from collections.abc import Callable

from samewise.codegen.builder import Function, Register
from samewise.codegen.words import Words
from samewise.compiler.planner.format import ARENA_BYTES, MOST_BYTES, NONE, Block, Head, Planning, Rows
from samewise.system.memory import LINE


def place_function() -> Function:
    """The largest block goes first, and each takes the lowest gap that holds it. Gives the end of the highest.

    The arena starts with a byte for each flag. A launch's top is the end of all that is alive during it.
    """
    p = Planning("place")
    f, count, tops = p.function, p.blueprint[Head.TEMPORARIES], p.area(Head.TOP_AREA)
    latest = p.area(Head.PLACED_AREA)
    placed = Rows(latest.after(1), Block)
    _reuse(p, latest, placed)
    latest[0] = NONE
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
        placed[number] = block._replace(offset=offset)
        _insert(order, k, number, lambda other: p.blocks[other].offset > offset)
        with f.loop(block.first_use, block.last_use + 1) as launch:
            tops[launch] = f.maximum(tops[launch], end)
        total.set(f.maximum(total.get(), end))
    p.workspace[ARENA_BYTES] = latest[0] = total.get()
    f.leave(total.get())
    return f


def _reuse(p: Planning, latest: Words, placed: Rows[Block]) -> None:
    """Leaves with the latest plan's places if that had the same blocks, as the steps of decoding mostly do."""
    f, differs = p.function, p.function.label()
    f.jump(differs, latest[0].equals(NONE))
    with f.loop(0, p.blueprint[Head.TEMPORARIES]) as k:
        new, old = p.blocks[k], placed[k]
        is_as_long = new.first_use.equals(old.first_use) & new.last_use.equals(old.last_use)
        f.jump(differs, ~(is_as_long & new.size.equals(old.size)))
        p.blocks.update(k, offset=old.offset)
        p.values[p.tensors[k].offset] = old.offset
    p.workspace[ARENA_BYTES] = latest[0]
    f.leave(latest[0])
    f.place(differs)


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
