"""The planner: native code that takes a segment from the sizes of a call to its last kernel.

One planner serves every model, live, loaded or exported. What it knows of a segment is data, a `Blueprint`, so a model
adds nothing for LLVM to compile and a new size costs microseconds. It has three entry points, on a workspace:

- `samewise_prepare(workspace, blueprint, kernels)` ties a new workspace to a segment and its kernels' addresses.
- `samewise_plan(workspace)` computes the sizes from the inputs, tests the conditions, chooses the slices and the
  chains, and lays out the arena.
- `samewise_run(workspace)` runs the kernels, given the addresses of the arena, the pool and the tensors.
"""

from __future__ import annotations

from samewise.codegen.builder import Function, module
from samewise.codegen.targets import Target
from samewise.compiler.planner.arithmetic import evaluate_function
from samewise.compiler.planner.banding import bands_function
from samewise.compiler.planner.chaining import chain_function
from samewise.compiler.planner.format import (
    ARENA_BYTES,
    IS_SHARED,
    KERNELS,
    MOST_BYTES,
    NONE,
    TABLES,
    Head,
    Outcome,
    Planning,
)
from samewise.compiler.planner.placing import place_function
from samewise.compiler.planner.slicing import slice_function
from samewise.compiler.planner.stepping import run_function, walk_function
from samewise.cpu.pool import pool_functions

ENTRY_POINTS = ("samewise_prepare", "samewise_plan", "samewise_run")


def planner_text(target: Target, *others: Function) -> str:
    """A module with the planner and the pool of threads, and `others` that call them."""
    planning = _plan_function(), evaluate_function(), slice_function(), chain_function(), place_function()
    running = run_function(), walk_function(), bands_function()
    return module(_prepare_function(), *planning, *running, *pool_functions(target), *others)


def _prepare_function() -> Function:
    f = Function("samewise_prepare", ["ptr", "ptr", "ptr"])
    workspace, blueprint, kernels = f.parameters
    f.store(blueprint, workspace.at(TABLES, "i64"))
    f.store(kernels, workspace.at(KERNELS, "i64"))
    Planning.within(f, workspace).area(Head.PLACED_AREA)[0] = NONE
    return f


def _plan_function() -> Function:
    """Gives an `Outcome`, or the number of the first condition that does not hold."""
    p = Planning("samewise_plan", linkage="")
    f, values = p.function, p.values
    for k, (initial,) in p.rows(Head.REGISTERS, 1):
        values[k] = initial
    for k, (register,) in p.rows(Head.INPUTS, 1):
        values[register] = p.area(Head.INPUT_AREA)[k]
    outcome = p.call("evaluate", f.constant(1))
    with f.when(~outcome.equals(Outcome.DONE)):
        f.leave(outcome)
    for _, (register,) in p.rows(Head.AMOUNTS, 1):
        with f.when(values[register] >= MOST_BYTES):
            f.leave(f.constant(Outcome.TOO_LARGE))
    for k, (register,) in p.rows(Head.EXTENTS, 1):
        p.area(Head.EXTENT_AREA)[k] = values[register]
    p.call("slice")
    p.call("chain")
    with f.when(p.call("place") >= MOST_BYTES):
        f.leave(f.constant(Outcome.TOO_LARGE))
    p.workspace[IS_SHARED] = 0
    p.rewind()
    p.call("walk", f.constant(0))
    p.rewind()
    f.leave(f.select(p.workspace[ARENA_BYTES] < MOST_BYTES, f.constant(Outcome.DONE), Outcome.TOO_LARGE))
    return f
