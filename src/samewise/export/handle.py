"""`NAME_open` and `NAME_close`: the weights in memory."""

from __future__ import annotations

from samewise.codegen.builder import Function, Register
from samewise.codegen.targets import Target
from samewise.export.cpu_check import require_cpu
from samewise.export.interface import MAX_THREADS, Status
from samewise.export.native import Routine
from samewise.export.weights import Weights
from samewise.system.memory import LINE

# The words of a model. The weights follow in the same block, and the buffers that it writes are among them.
WEIGHTS, THREADS, ARENA, MUTEX = range(4)
_HEAD_BYTES = 2 * LINE


def open_function(name: str, weights: Weights, target: Target) -> Routine:
    f = Routine(f"{name}_open", ["ptr", "i32", "ptr"])
    path, threads, result, _ = f.parameters
    file, block = f.variable(f.null), f.variable(f.null)
    f.require(~result.equals(f.null), Status.BAD_INPUT, "the place for the model is NULL")
    f.store(f.null, result)
    require_cpu(f, target)
    f.require(~path.equals(f.null), Status.BAD_INPUT, "the path is NULL")
    f.require((threads >= 1) & (threads <= MAX_THREADS), Status.BAD_INPUT, f"threads must be from 1 to {MAX_THREADS}")
    file.set(f.call("fopen", [path, f.string("rb")], "ptr"))
    f.require(~file.get().equals(f.null), Status.BAD_WEIGHTS, "the file of weights cannot be opened")
    block.set(model := f.allocate(_HEAD_BYTES + weights.size + 1))
    contents, foreign = model.at(_HEAD_BYTES, "i8"), "the file of weights is damaged, or is of another export"
    # Asking for one more byte shows a file that is too long.
    count = f.call("fread", [contents, f.constant(1), f.constant(weights.size + 1), file.get()], "i64")
    f.require(count.equals(weights.size), Status.BAD_WEIGHTS, foreign)
    checksum = f.variable(0)
    with f.loop(0, weights.size // 8) as k:
        checksum.set(checksum.get() + f.word(contents, k) * (k * 2 + 1))
    f.require(checksum.get().equals(weights.checksum), Status.BAD_WEIGHTS, foreign)
    threads = threads.resize("i64")
    for position, value in {WEIGHTS: contents, THREADS: threads, ARENA: f.null}.items():
        f.set_word(model, position, value)
    f.call("pthread_mutex_init", [model.at(MUTEX, "i64"), f.null], "i32")
    f.store(model, result)
    block.set(f.null)
    f.finish()
    f.free(block.get())
    with f.when(~file.get().equals(f.null)):
        f.call("fclose", [file.get()], "i32")
    f.leave(f.status.get())
    return f


def close_function(name: str) -> Function:
    f = Function(f"{name}_close", ["ptr"])
    (model,) = f.parameters
    with f.when(~model.equals(Register(f, "null", "ptr"))):
        f.call("free", [f.load(model.at(ARENA, "i64"), "ptr")])
        f.call("pthread_mutex_destroy", [model.at(MUTEX, "i64")], "i32")
        f.call("free", [model])
    return f
