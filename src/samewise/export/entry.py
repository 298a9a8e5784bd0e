"""`NAME_run`: finds the variant that holds for a call, as a loaded model does."""

from __future__ import annotations

from collections.abc import Sequence

from samewise.codegen.builder import Function
from samewise.codegen.targets import Target
from samewise.export.calling import ProgramWriter
from samewise.export.handle import MUTEX, close_function, open_function
from samewise.export.interface import DATA, TENSOR_WORDS, Status
from samewise.export.native import Routine
from samewise.export.programs import CodePath
from samewise.export.threads import pool_functions
from samewise.export.weights import Weights


def entry_functions(
    name: str, paths: Sequence[CodePath], weights: Weights, target: Target
) -> tuple[list[Function], list[Function]]:
    """The functions of the header, and those that they call. `weights` gains all that they read."""
    variants = [
        [ProgramWriter(f"program.{k}.{j}", path, each, weights, target).write() for j, each in enumerate(path.programs)]
        for k, path in enumerate(paths)
    ]
    run = _run_function(name, variants, paths)
    public = [open_function(name, weights, target), run, close_function(name)]
    return public, [*(each for own in variants for each in own), *pool_functions()]


def _run_function(name: str, variants: Sequence[Sequence[Routine]], paths: Sequence[CodePath]) -> Routine:
    output_count, has_state = len(paths[0].outputs), any(path.has_state for path in paths)
    f = Routine(f"{name}_run", ["ptr", "ptr", "ptr"])
    model, inputs, outputs, message = f.parameters
    if output_count:
        f.require(~outputs.equals(f.null), Status.BAD_INPUT, "outputs is NULL")
        f.clear(outputs, 8 * TENSOR_WORDS * output_count)
    if paths[0].inputs:
        f.require(~inputs.equals(f.null), Status.BAD_INPUT, "inputs is NULL")
    f.require(~model.equals(f.null), Status.BAD_INPUT, "the model is NULL")
    best, said, latest = f.variable(Status.NEEDS_GENERAL + 1, "i32"), f.variable(f.null), f.variable(f.null)
    answered = f.label()
    if has_state:
        f.call("pthread_mutex_lock", [model.at(MUTEX, "i64")], "i32")
    for programs in variants:
        status = f.variable(Status.NEEDS_GENERAL, "i32")
        for program in programs:
            with f.when(status.get().equals(Status.NEEDS_GENERAL)):
                status.set(f.invoke(f"@{program.name}", [model, inputs, outputs, latest.slot], "i32"))
        # The lowest status says most: eager's error, then a path that was not saved, then another signature.
        is_final = status.get().equals(Status.OK) | status.get().equals(Status.NO_MEMORY)
        with f.when(is_final | (status.get() < best.get())):
            best.set(status.get())
            said.set(latest.get())
        f.jump(answered, is_final)
    f.place(answered)
    if has_state:
        f.call("pthread_mutex_unlock", [model.at(MUTEX, "i64")], "i32")
    with f.when(best.get().equals(Status.OK)):
        f.leave(best.get())
    with f.loop(0, output_count) as k:
        f.free(f.word(outputs, k * TENSOR_WORDS + DATA, "ptr"))
        f.clear(outputs.at(k * TENSOR_WORDS, "i64"), 8 * TENSOR_WORDS)
    with f.when(~message.equals(f.null)):
        f.store(said.get(), message)
    f.status.set(f.select(best.get() > Status.BAD_WEIGHTS, f.constant(Status.NOT_SAVED, "i32"), best.get()))
    f.finish()
    f.leave(f.status.get())
    return f
