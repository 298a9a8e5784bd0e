"""The machine that a run is on: its name, its cores, and the rates at which they multiply and read."""

from __future__ import annotations

import ctypes
import functools
import operator
import platform
import re
import subprocess
import sys
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from samewise.codegen import code
from samewise.codegen.builder import Function, module
from samewise.codegen.targets import TARGETS, runnable_targets
from samewise.cpu import peak
from samewise.system import affinity

# About 50 ms a try.
_STEPS = 20_000_000
_TRIES = 10


def processor() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()} ({llvm.get_host_cpu_name()})"


def cores() -> int:
    return len(affinity.usable_cpus())


def peak_flops(threads: int) -> float:
    """Float32 operations a second, with every thread running fused multiply-adds on registers alone."""
    target = TARGETS[runnable_targets()[0]]
    library = code.link_module(peak.peak_text(target), [peak.NAME], target)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(library.addresses[peak.NAME])
    sums = peak.chains(target) * target.lanes
    durations = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIES):
            start = time.perf_counter()
            list(pool.map(lambda _: spin(_STEPS, (ctypes.c_float * sums)()), range(threads)))
            durations.append(time.perf_counter() - start)
    return 2 * sums * _STEPS * threads / min(durations)


def read_bandwidth(threads: int) -> float:
    """Bytes a second from memory, with every thread reading its own share along several streams."""
    target, streams, size = TARGETS[runnable_targets()[0]], 8, (1 << 30) // threads // 4096 * 4096
    f = Function("read", ["ptr"], "float")
    sums = [f.variable(0.0, "float", target.lanes) for _ in range(streams)]
    # Streams that lie a power of two apart would meet in the caches' sets.
    length = size // 4 // streams - 1040
    with f.loop(0, length, target.lanes) as k:
        for number, total in enumerate(sums):
            total.set(total.get() + f.load(f.parameters[0].at(k + number * length), lanes=target.lanes))
    whole = functools.reduce(operator.add, (total.get() for total in sums))
    f.leave(functools.reduce(operator.add, (f.lane(whole, k) for k in range(target.lanes))))
    library = code.link_module(module(f), ["read"], target)
    read, shares = (
        ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_void_p)(library.addresses["read"]),
        np.ones((threads, size // 4), "f"),
    )
    with ThreadPoolExecutor(threads) as pool:
        tries = timeit.repeat(
            lambda: list(pool.map(read, (row.ctypes.data for row in shares))), number=1, repeat=_TRIES
        )
    return 4 * length * streams * threads / min(tries)
