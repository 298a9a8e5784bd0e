"""An export's pools: as in `cpu.pool.Pools`, one for each number of threads, which lives as long as the process."""

from __future__ import annotations

from samewise.codegen.builder import Function, Register
from samewise.export.interface import MAX_THREADS, Status
from samewise.export.native import Routine

_POOLS = f"@pools = private global [{MAX_THREADS + 1} x ptr] zeroinitializer, align 8"


def pool_for(f: Routine, threads: Register) -> Register:
    """Starts the pool if this process has none."""
    place = _pools(f).at(threads, "ptr")
    with f.when(_read(place).equals(f.null)):
        status = f.invoke("@start_pool", [threads, f.null], "i32")
        f.require(status.equals(Status.OK), Status.NO_MEMORY, "out of memory")
    return _read(place)


def pool_functions() -> list[Function]:
    """Those that `pool_for` needs in its module."""
    return [_start_pool(), _forget_pools()]


def _pools(f: Function) -> Register:
    f.declarations[_POOLS] = None
    return Register(f, "@pools", "ptr")


def _read(place: Register) -> Register:
    return place.function.emit(f"load atomic ptr, {place} acquire, align 8", "ptr")


def _start_pool() -> Routine:
    f = Routine("start_pool", ["i64"])
    threads, _ = f.parameters
    registered = f.call("pthread_atfork", [f.null, f.null, Register(f, "@forget_pools", "ptr")], "i32")
    f.require(registered.equals(0), Status.NO_MEMORY, "out of memory")
    place = _pools(f).at(threads, "ptr")
    words = f.call("samewise_new_pool", [threads], "ptr")
    f.require(~words.equals(f.null), Status.NO_MEMORY, "out of memory")
    outcome = f.emit(f"cmpxchg {place}, {f.null}, {words} acq_rel acquire", "{ptr, i1}")
    is_new = f.emit(f"extractvalue {outcome}, 1", "i1")
    with f.when(is_new):
        f.call("samewise_start_pool", [words])
    f.free(f.select(is_new, f.null, words))
    f.finish()
    f.leave(f.status.get())
    return f


def _forget_pools() -> Function:
    """Runs in the child of a `fork`, which has none of the threads, and may have a pool's lock that one held."""
    f = Function("forget_pools", [])
    with f.loop(0, MAX_THREADS + 1) as threads:
        f.store(Register(f, "null", "ptr"), _pools(f).at(threads, "ptr"))
    return f
