"""Walks through the launches of a planned segment: once to measure their scratch, and in each call to run them."""

from __future__ import annotations

import time

from samewise.codegen.builder import Function, Register, Variable
from samewise.codegen.words import Words
from samewise.compiler.planner import banding
from samewise.compiler.planner.format import (
    ARENA_BYTES,
    BASES,
    IS_SHARED,
    JOB,
    KERNELS,
    LATEST,
    NEXT_LAUNCH,
    NEXT_MEMBER,
    NEXT_RUN,
    NONE,
    PATIENCE,
    Head,
    Outcome,
    Planning,
    Run,
)
from samewise.compiler.planner.sharing import chunk_size
from samewise.cpu import pool


def run_function() -> Function:
    """Gives an `Outcome`, or the number of the first flag that a kernel has set."""
    p = Planning("samewise_run", linkage="")
    f, flags = p.function, p.workspace.pointer(BASES + pool.ARENA)
    is_at_start = (p.workspace[NEXT_LAUNCH] | p.workspace[NEXT_MEMBER]).equals(0)
    with f.when(is_at_start), f.loop(0, p.blueprint[Head.FLAGS]) as k:
        f.store(f.constant(0, "i8"), flags.at(k, "i8"))
    with f.when(p.call("walk", f.constant(1)).equals(Outcome.PAUSED)):
        f.leave(f.constant(Outcome.PAUSED))
    p.rewind()
    with f.loop(0, p.blueprint[Head.FLAGS]) as k, f.when(~f.load(flags.at(k, "i8"), "i8").equals(0)):
        f.leave(k)
    f.leave(f.constant(Outcome.DONE))
    return f


def walk_function() -> Function:
    """Goes on from the workspace's next launch. If its word is 0 it only measures."""
    p = Planning("walk", words=1)
    f, workspace, launches = p.function, p.workspace, p.count(Head.LAUNCHES)
    is_real, has_pool = f.parameters[1].equals(1), f.variable(0, "i1")
    may_pause, deadline = is_real & (workspace[PATIENCE] >= 0) & (launches > 1), f.variable(0)
    with f.when(may_pause):
        deadline.set(_now(f) + workspace[PATIENCE])
    workspace[LATEST] = NONE
    with f.forever() as stopped:
        f.jump(stopped, (k := workspace[NEXT_LAUNCH]) >= launches)
        run, start = p.runs[workspace[NEXT_RUN]], workspace[NEXT_MEMBER]
        with f.when(k.equals(run.first)):
            _turn_to(p, run, start, f.minimum(run.members, run.total - start))
        has_tasks = p.values[p.launches[k].tasks] > 0
        with f.when(has_tasks):
            _launch(p, k, is_real, has_pool)
        k = f.maximum(k, p.chains[k].last)
        workspace[NEXT_LAUNCH] = k + 1
        with f.when(k.equals(run.last)):
            is_over = start + run.members >= run.total
            workspace[NEXT_MEMBER] = f.select(is_over, 0, start + run.members)
            workspace[NEXT_LAUNCH] = f.select(is_over, k + 1, run.first)
            with f.when(is_over):
                _turn_to(p, run, f.constant(0), run.total)
                workspace[NEXT_RUN] += 1
        with f.when(may_pause & has_tasks):
            f.jump(stopped, _now(f) >= deadline.get())
    with f.when(has_pool.get()):
        pool.release(workspace.pointer(BASES + pool.POOL))
    f.leave(f.select(workspace[NEXT_LAUNCH] < launches, f.constant(Outcome.PAUSED), Outcome.DONE))
    return f


def _turn_to(p: Planning, run: Run, start: Register, members: Register) -> None:
    """Sets the registers for so many members of the batch, from `start` on."""
    f, values = p.function, p.values
    values[run.batch] = members
    p.call("evaluate", f.constant(0))
    with f.loop(0, p.count(Head.TENSORS)) as k:
        tensor, block = p.tensors[k], p.blocks[k]
        with f.when(tensor.batch.equals(run.batch) & block.is_slice.equals(0)):
            values[tensor.offset] = block.offset + start * (values[tensor.size] // members)


def _launch(p: Planning, number: Register, is_real: Register, has_pool: Variable) -> None:
    """Of a kernel, or of the chain that it starts.

    The scratch is at the end of the arena, where a large one lies over tensors that are dead by then.
    """
    f, workspace, values, chain = p.function, p.workspace, p.values, p.chains[number]
    threads, is_chain = values[p.blueprint[Head.THREADS]], chain.last > number
    counted, cycles, needed = f.variable(values[p.launches[number].tasks]), f.variable(0), f.variable(0)
    with f.loop(number, f.maximum(number, chain.last) + 1) as k:
        cycles.set(cycles.get() + values[p.launches[k].cycles])
        needed.set(f.maximum(needed.get(), values[p.launches[k].scratch]))
    with f.when(is_chain):
        counted.set(values[p.stages[number].images] * banding.bands_of(p, chain))
        needed.set(needed.get() + banding.own_scratch(p, chain))
    tasks, stride = counted.get(), needed.get()
    chunk = chunk_size(tasks, cycles.get(), threads)
    scratch = stride * f.select(chunk < tasks, threads, 1)
    with f.when(~is_real):
        workspace[ARENA_BYTES] = f.maximum(workspace[ARENA_BYTES], p.area(Head.TOP_AREA)[number] + scratch)
        workspace[IS_SHARED] |= (chunk < tasks).resize("i64", signed=False)
    with f.when(is_real):
        arguments, job, start = p.area(Head.ARGUMENT_AREA), workspace.after(JOB), workspace[ARENA_BYTES] - scratch
        with f.when(~is_chain):
            p.copy_arguments(number, arguments)
            job[pool.FUNCTION] = Words(workspace.pointer(KERNELS))[number]
        with f.when(is_chain):
            arguments[banding.WORKSPACE], arguments[banding.FIRST_LAUNCH] = workspace.start, number
            job[pool.FUNCTION] = Register(f, "@bands", "ptr")
        # The first word of each thread's scratch is its `Frame.memory`.
        with f.loop(start, start + scratch, stride) as offset:
            Words(workspace.pointer(BASES + pool.ARENA).at(offset, "i8"))[0] = NONE
        job[pool.ARGUMENTS], job[pool.TASKS], job[pool.CHUNK] = arguments.start, tasks, chunk
        job[pool.SCRATCH], job[pool.SCRATCH_STRIDE] = start, stride
        has_pool.set(pool.launch(job.start, workspace.after(BASES).start, has_pool.get()))
        workspace[LATEST] = number


def _now(f: Function) -> Register:
    """In nanoseconds."""
    moment = Words(f.stack(16))
    f.call("clock_gettime", [f.constant(time.CLOCK_MONOTONIC, "i32"), moment.start], "i32")
    return moment[0] * 10**9 + moment[1]
