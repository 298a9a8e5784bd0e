"""The native driver that runs a table of kernels, and the threads that help it.

Each thread has a range of chunks, as one word: it takes from the front of its own, then from the back of the others'.
A job is over when its chunks are done, so a thread that is asleep or descheduled delays nobody. A thread reads the job
only after it has won a chunk, which is why a stale one cannot mistake one job for the next.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading

from samewise.codegen import code
from samewise.codegen.baseline import baseline_of, host_target
from samewise.codegen.builder import Function, Register, module
from samewise.codegen.targets import Target
from samewise.system import affinity
from samewise.system.memory import allocate

# A table is these words for each kernel. Scratch starts at an offset in the arena, and has a stride for each thread.
FUNCTION, ARGUMENTS, TASKS, CHUNK, SCRATCH, SCRATCH_STRIDE, ENTRY = range(7)
# The first positions of `bases`.
ABSOLUTE, ARENA, POOL, FIRST_TENSOR = range(4)

# Words of a pool. What different threads write lies in different cache lines.
_THREADS, _SLEEPERS, _IS_BUSY = 0, 1, 8
_JOB, _BASES, _FLOAT_MODE = 16, 17, 18
_DONE, _MUTEX, _WAKE, _RANGES, _RANGE_STRIDE = 32, 48, 64, 80, 16
# Rounds of waiting before a thread sleeps: under a millisecond between calls, and longer within one.
_IDLE_SPINS, _BUSY_SPINS = 1 << 13, 1 << 19
_YIELD_EVERY = 1 << 10


def driver_text(target: Target) -> str:
    return module(_take_chunks(target), _worker(target), _run(target))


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
    f = Function("samewise_worker", ["ptr"], "ptr")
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


def _run(target: Target) -> Function:
    """Runs `count` entries of a table. If another call has the pool, this one runs on its own thread."""
    f = Function("samewise_run", ["ptr", "i64", "ptr"])
    table, count, bases = f.parameters
    pool, has_pool = f.load(_word(bases, POOL), "ptr"), f.variable(0, "i1")
    with f.loop(0, count) as k:
        entry = _word(table, k * ENTRY)
        tasks, chunk = (f.load(_word(entry, position), "i64") for position in (TASKS, CHUNK))
        with f.when((chunk < tasks) & ~has_pool.get()):
            has_pool.set(_modify("xchg", _word(pool, _IS_BUSY), 1).equals(0))
        is_shared = (chunk < tasks) & has_pool.get()
        with f.when(~is_shared):
            _call(entry, bases, 0, f.constant(0), tasks)
        with f.when(is_shared):
            threads, chunks = f.load(_word(pool, _THREADS), "i64"), (tasks + chunk - 1) // chunk
            f.store(entry, _word(pool, _JOB))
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
    with f.when(has_pool.get()):
        _write(_word(pool, _IS_BUSY), 0)
    return f


class Driver:
    """The linked driver, and a pool for each number of threads that has been asked for."""

    def __init__(self, target: Target) -> None:
        self._library = code.link_module(driver_text(target), ("samewise_run", "samewise_worker"), target)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
        self.run = signature(self._library.addresses["samewise_run"])
        self._memory: list[object] = []
        self._forget_threads()
        os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        self._pools: dict[int, int] = {}
        self._lock = threading.Lock()

    def pool(self, threads: int) -> int:
        """The address of a pool. Its threads live as long as the process."""
        if threads not in self._pools:
            with self._lock, affinity.unpinned():
                self._pools[threads] = self._pools.get(threads) or self._start(threads)
        return self._pools[threads]

    def _start(self, threads: int) -> int:
        words = allocate(8 * (_RANGES + threads * _RANGE_STRIDE)).view("int64")
        self._memory.append(words)
        # The threads still run while Python shuts down, so neither their memory nor their code may be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        address, libc = int(words.ctypes.data), ctypes.CDLL(None)
        words[:] = 0
        words[_THREADS] = threads
        libc.pthread_mutex_init(ctypes.c_void_p(address + 8 * _MUTEX), None)
        libc.pthread_cond_init(ctypes.c_void_p(address + 8 * _WAKE), None)
        worker = ctypes.c_void_p(self._library.addresses["samewise_worker"])
        for thread in range(1, threads):
            own = _RANGES + thread * _RANGE_STRIDE
            words[own + 1 : own + 3] = address, thread
            # If a thread cannot be had, the caller takes its chunks.
            libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, worker, ctypes.c_void_p(address + 8 * own))
        return address


@functools.cache
def driver() -> Driver:
    return Driver(baseline_of(host_target()))
