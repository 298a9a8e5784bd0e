"""Finds the runs of kernels that take a large batch a slice at a time, so that what they pass on stays in cache."""

from __future__ import annotations

from samewise.codegen.builder import Function, Register
from samewise.compiler.planner.format import NONE, Block, Head, LaunchRow, Planning, Run

# Each slice computes the sizes again.
_MOST_SLICES = 256


def slice_bytes(cache: int) -> int:
    """What a thread can count on: its own cache, and a modest share of the one that all have."""
    return cache + (3 << 19)


def slice_function() -> Function:
    """Fills in the runs, with one that no launch reaches at their end, and the blocks' sizes and lifetimes."""
    p = Planning("slice")
    f, values, launches = p.function, p.values, p.count(Head.LAUNCHES)
    largest, found = f.variable(0), f.variable(0)
    with f.loop(0, p.count(Head.TENSORS)) as k:
        tensor = p.tensors[k]
        p.blocks[k] = Block(0, values[tensor.size], tensor.first_use, tensor.last_use, 0)
        with f.when(k < p.blueprint[Head.TEMPORARIES]):
            largest.set(f.maximum(largest.get(), values[tensor.size]))
    room, position = values[p.blueprint[Head.THREADS]] * p.blueprint[Head.SLICE_BYTES], f.variable(0)

    with f.when(largest.get() > room), f.forever() as finished:
        f.jump(finished, position.get() >= launches)
        start, batch = position.get(), p.launches[position.get()].batch
        first, last, heaviest = f.variable(NONE), f.variable(NONE), f.variable(0)
        total = f.select(batch.equals(NONE), 0, values[f.maximum(batch, 0)])
        with f.when(total > 1), f.forever() as ended:
            f.jump(ended, (k := position.get()) >= launches)
            f.jump(ended, ~(launch := p.launches[k]).batch.equals(batch))
            f.jump(ended, ~_pays(p, launch, total, room))
            with f.when(values[launch.own_bytes] > room * 2):
                first.set(f.select(first.get().equals(NONE), k, first.get()))
                last.set(k)
                heaviest.set(f.maximum(heaviest.get(), values[launch.own_bytes]))
            position.set(k + 1)
        position.set(f.maximum(position.get(), start + 1))
        with f.when(first.get() < last.get()), f.when(p.launches[first.get()].node < p.launches[last.get()].node):
            most = f.maximum(room // (heaviest.get() // total), _rounded_up(total, f.constant(_MOST_SLICES)))
            run = Run(first.get(), last.get(), batch, total, _rounded_up(total, _rounded_up(total, most)))
            p.runs[found.get()] = run
            found.set(found.get() + 1)
            _adapt_blocks(p, run)
    p.runs[found.get()] = Run(launches, launches, NONE, 0, 0)
    f.leave(found.get())
    return f


def _pays(p: Planning, launch: LaunchRow, total: Register, room: Register) -> Register:
    """Each slice reads the weights again, which must cost less than sending its tensors through memory."""
    return p.values[launch.common_bytes] <= p.function.maximum(p.values[launch.own_bytes] // total, room)


def _adapt_blocks(p: Planning, run: Run) -> None:
    """What lives within a run holds one slice, and what enters or leaves it is there for all its slices."""
    f = p.function
    with f.loop(0, p.blueprint[Head.TEMPORARIES]) as k:
        block = p.blocks[k]
        is_within = (run.first <= block.first_use) & (block.last_use <= run.last)
        with f.when(is_within):
            p.blocks.update(k, size=block.size // run.total * run.members, is_slice=1)
        with f.when(~is_within & (block.first_use <= run.last) & (run.first <= block.last_use)):
            first, last = f.minimum(block.first_use, run.first), f.maximum(block.last_use, run.last)
            p.blocks.update(k, first_use=first, last_use=last)


def _rounded_up(a: Register, b: Register) -> Register:
    return (a + b - 1) // b
