"""Native code that shares a kernel's tasks among a pool of threads.

Each thread has a range of chunks, as one word: it takes from the front of its own, then from the back of the others'.
A job is over when its chunks are done, so a thread that is asleep or descheduled delays nobody. A thread reads the job
only after it has won a chunk, which is why a stale one cannot mistake one job for the next.
"""

from __future__ import annotations

import ctypes
import os
import threading

from samewise.codegen.builder import Function, Register
from samewise.codegen.llvm import Library
from samewise.codegen.targets import Target
from samewise.system import affinity
from samewise.system.memory import LINE

# A job is these words. Scratch starts at an offset in the arena, and has a stride for each thread.
FUNCTION, ARGUMENTS, TASKS, CHUNK, SCRATCH, SCRATCH_STRIDE, JOB_WORDS = range(7)
# The first positions of `bases`.
WEIGHTS, ARENA, POOL, FIRST_TENSOR = range(4)

# Words of a pool. What different threads write lies in different cache lines.
_THREADS, _SLEEPERS, _IS_BUSY, _HAS_GUESTS = 0, 1, 8, 24
_JOB, _BASES, _FLOAT_MODE = 16, 17, 18
_DONE, _MUTEX, _WAKE, _RANGES, _RANGE_STRIDE = 32, 48, 64, 80, 16
# Rounds of waiting before a thread sleeps: under a millisecond between calls, and longer within one.
_IDLE_SPINS, _BUSY_SPINS = 1 << 13, 1 << 19
_YIELD_EVERY = 1 << 10


ENTRY_POINTS = ("samewise_new_pool", "samewise_start_pool")


def pool_functions(target: Target) -> list[Function]:
    """The entry points, and what `launch` needs in its module."""
    return [_new_pool(), _start_pool(), _worker(target), _take_chunks(target), _launch(target)]


def launch(job: Register, bases: Register, has_pool: Register) -> Register:
    """Emits the running of a job. Gives whether the caller now has the pool, which it must `release` in the end."""
    return job.function.invoke("@launch", [job, bases, has_pool], "i1")


def release(pool: Register) -> None:
    _write(_word(pool, _IS_BUSY), 0)


def _read(pointer: Register, order: str = "acquire") -> Register:
    return pointer.function.emit(f"load atomic i64, {pointer} {order}, align 8", "i64")


def _write(pointer: Register, value: Register | int) -> None:
    pointer.function.do(f"store atomic {pointer.function.like(value, 'i64')}, {pointer} release, align 8")


def _modify(operation: str, pointer: Register, value: Register | int) -> Register:
    f = pointer.function
    return f.emit(f"atomicrmw {operation} {pointer}, {f.like(value, 'i64')} seq_cst", "i64")


def _word(pointer: Register, position: Register | int) -> Register:
    return pointer.at(position, "i64")


def _relax(f: Function, target: Target, spins: Register) -> None:
    if target.architecture == "x86_64":
        f.call("llvm.x86.sse2.pause", [])
    else:
        f.call("llvm.aarch64.isb", [f.constant(15, "i32")])
    with f.when((spins % _YIELD_EVERY).equals(_YIELD_EVERY - 1)):
        f.call("sched_yield", [], "i32")


def _save_float_mode(place: Register, target: Target) -> None:
    """Stores the thread's own flags for rounding and for flushing denormals to zero."""
    f = place.function
    if target.architecture == "x86_64":
        f.call("llvm.x86.sse.stmxcsr", [place])
    else:
        f.store(f.call("llvm.aarch64.get.fpcr", [], "i64"), place)


def _adopt_float_mode(place: Register, target: Target) -> None:
    f = place.function
    if target.architecture == "x86_64":
        f.call("llvm.x86.sse.ldmxcsr", [place])
    else:
        f.call("llvm.aarch64.set.fpcr", [f.load(place, "i64")])


def _call(entry: Register, bases: Register, thread: Register | int, first: Register, last: Register) -> None:
    f = entry.function
    kernel, arguments = (f.load(_word(entry, position), "ptr") for position in (FUNCTION, ARGUMENTS))
    offset, stride = (f.load(_word(entry, position), "i64") for position in (SCRATCH, SCRATCH_STRIDE))
    scratch = f.load(_word(bases, ARENA), "ptr").at(offset + stride * thread, "i8")
    f.invoke(kernel.text, [arguments, bases, first, last, scratch])


def _has_chunks(word: Register) -> Register:
    return (word & 0xFFFFFFFF) < word.function.binary("lshr", word, 32)


def _take_chunks(target: Target) -> Function:
    f = Function("take_chunks", ["ptr", "i64"], linkage="internal")
    pool, thread = f.parameters
    threads, done = f.load(_word(pool, _THREADS), "i64"), f.variable(0)
    # The caller must look at every range. The others look at a few, or many cores would spend their time looking.
    with f.loop(0, f.select(thread.equals(0), threads, f.minimum(threads, 4))) as k, f.forever() as empty:
        place = _word(pool, _RANGES + (thread + k) % threads * _RANGE_STRIDE)
        word, is_own = _read(place), k.equals(0)
        f.jump(empty, ~_has_chunks(word))
        taken = f.select(is_own, word + 1, word - (1 << 32))
        outcome = f.emit(f"cmpxchg {place}, {word}, {taken} acquire monotonic", "{i64, i1}")
        with f.when(f.emit(f"extractvalue {outcome}, 1", "i1")):
            # A result must not depend on which thread computes it.
            with f.when((thread > 0) & done.get().equals(0)):
                _adopt_float_mode(_word(pool, _FLOAT_MODE), target)
            entry = f.load(_word(pool, _JOB), "ptr")
            tasks, chunk = (f.load(_word(entry, position), "i64") for position in (TASKS, CHUNK))
            first = f.select(is_own, word & 0xFFFFFFFF, f.binary("lshr", taken, 32)) * chunk
            _call(entry, f.load(_word(pool, _BASES), "ptr"), thread, first, f.minimum(first + chunk, tasks))
            done.set(done.get() + 1)
    with f.when(done.get() > 0):
        _modify("add", _word(pool, _DONE), done.get())
    return f


def _worker(target: Target) -> Function:
    """Its argument is the thread's own range, which is followed by the pool and the thread's number."""
    f = Function("worker", ["ptr"], "ptr", "internal")
    (own,) = f.parameters
    pool, thread = f.load(_word(own, 1), "ptr"), f.load(_word(own, 2), "i64")
    spins = f.variable(0)
    with f.forever():
        with f.when(_has_chunks(_read(own))):
            f.invoke("@take_chunks", [pool, thread])
            spins.set(0)
        spins.set(spins.get() + 1)
        _relax(f, target, spins.get())
        with (
            f.when(spins.get() > _IDLE_SPINS),
            f.when(_read(_word(pool, _IS_BUSY)).equals(0) | (spins.get() > _BUSY_SPINS)),
        ):
            f.call("pthread_mutex_lock", [_word(pool, _MUTEX)], "i32")
            _modify("add", _word(pool, _SLEEPERS), 1)
            with f.when(~_has_chunks(_read(own, "seq_cst"))):
                f.call("pthread_cond_wait", [_word(pool, _WAKE), _word(pool, _MUTEX)], "i32")
            f.call("pthread_mutex_unlock", [_word(pool, _MUTEX)], "i32")
            spins.set(0)
    return f


def invite(pool: Register) -> Register:
    """Emits the claim of a pool that has no threads of its own, for guests. Gives whether it has succeeded."""
    claim = pool.function.emit(f"cmpxchg {_word(pool, _HAS_GUESTS)}, i64 0, i64 1 acq_rel monotonic", "{i64, i1}")
    return pool.function.emit(f"extractvalue {claim}, 1", "i1")


def dismiss(pool: Register, have_left: bool) -> None:
    """Emits the sign for the guests to leave, or once they `have_left` the end of the claim."""
    _write(_word(pool, _HAS_GUESTS), 0 if have_left else 2)


def help_as_guest(pool: Register, thread: Register, target: Target) -> None:
    """Emits the work of another library's thread, which gets its own float mode back."""
    f, own = pool.function, _word(pool, _RANGES + thread * _RANGE_STRIDE)
    _save_float_mode(mode := f.stack(8), target)
    spins = f.variable(0)
    with f.forever() as dismissed:
        f.jump(dismissed, _read(_word(pool, _HAS_GUESTS)).equals(2))
        with f.when(_has_chunks(_read(own))):
            f.invoke("@take_chunks", [pool, thread])
        spins.set(spins.get() + 1)
        _relax(f, target, spins.get())
    _adopt_float_mode(mode, target)


def _launch(target: Target) -> Function:
    """If another call has the pool, this one runs the job on its own thread."""
    f = Function("launch", ["ptr", "ptr", "i1"], "i1", "internal")
    job, bases, had_pool = f.parameters
    pool, has_pool = f.load(_word(bases, POOL), "ptr"), f.variable(had_pool)
    tasks, chunk = (f.load(_word(job, position), "i64") for position in (TASKS, CHUNK))
    with f.when((chunk < tasks) & ~had_pool):
        has_pool.set(_modify("xchg", _word(pool, _IS_BUSY), 1).equals(0))
    with f.when(~((chunk < tasks) & has_pool.get())):
        _call(job, bases, 0, f.constant(0), tasks)
        f.leave(has_pool.get())
    threads, chunks = f.load(_word(pool, _THREADS), "i64"), (tasks + chunk - 1) // chunk
    f.store(job, _word(pool, _JOB))
    f.store(bases, _word(pool, _BASES))
    _save_float_mode(_word(pool, _FLOAT_MODE), target)
    _write(_word(pool, _DONE), 0)
    with f.loop(0, threads) as thread:
        start, end = ((chunks * (thread + j) + threads - 1) // threads for j in (0, 1))
        _write(_word(pool, _RANGES + thread * _RANGE_STRIDE), start | f.binary("shl", end, 32))
    with f.when(_read(_word(pool, _SLEEPERS)) > 0):
        f.call("pthread_mutex_lock", [_word(pool, _MUTEX)], "i32")
        _write(_word(pool, _SLEEPERS), 0)
        f.call("pthread_cond_broadcast", [_word(pool, _WAKE)], "i32")
        f.call("pthread_mutex_unlock", [_word(pool, _MUTEX)], "i32")
    f.invoke("@take_chunks", [pool, f.constant(0)])
    spins = f.variable(0)
    with f.forever() as finished:
        f.jump(finished, _read(_word(pool, _DONE)).equals(chunks))
        spins.set(spins.get() + 1)
        _relax(f, target, spins.get())
    f.leave(has_pool.get())
    return f


def _new_pool() -> Function:
    """A pool for so many threads, none of which is started, or null. Until it is started, `free` releases it."""
    f = Function("samewise_new_pool", ["i64"], "ptr")
    (threads,), null = f.parameters, Register(f, "null", "ptr")
    size = threads * _RANGE_STRIDE + _RANGES
    pool = f.call("aligned_alloc", [f.constant(LINE), size * 8], "ptr")
    with f.when(~pool.equals(null)):
        with f.loop(0, size) as k:
            f.store(f.constant(0), _word(pool, k))
        f.store(threads, _word(pool, _THREADS))
        f.call("pthread_mutex_init", [_word(pool, _MUTEX), null], "i32")
        f.call("pthread_cond_init", [_word(pool, _WAKE), null], "i32")
    f.leave(pool)
    return f


def _start_pool() -> Function:
    """The threads live as long as the process. If one cannot be had, the caller takes its chunks."""
    f = Function("samewise_start_pool", ["ptr"])
    (pool,) = f.parameters
    with f.loop(1, f.load(_word(pool, _THREADS), "i64")) as thread:
        own = _word(pool, _RANGES + thread * _RANGE_STRIDE)
        f.store(pool, _word(own, 1))
        f.store(thread, _word(own, 2))
        f.call("pthread_create", [f.stack(8), Register(f, "null", "ptr"), Register(f, "@worker", "ptr"), own], "i32")
    return f


class Pools:
    """A pool for each number of threads that has been asked for. `library` has the entry points."""

    def __init__(self, library: Library) -> None:
        new, start = (library.addresses[name] for name in ENTRY_POINTS)
        self._new = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(new)
        self._start = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(start)
        # The threads still run while Python shuts down, so their code must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
        self._forget_threads()
        os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        self._pools: dict[tuple[int, bool], int] = {}
        self._lock = threading.Lock()

    def of(self, threads: int, for_guests: bool = False) -> int:
        """The address of a pool."""
        key = threads, for_guests
        if key not in self._pools:
            with self._lock, affinity.unpinned():
                if key not in self._pools:
                    if not (address := self._new(threads)):
                        raise MemoryError("cannot allocate a pool of threads")
                    if not for_guests:
                        self._start(address)
                    self._pools[key] = address
        return self._pools[key]
