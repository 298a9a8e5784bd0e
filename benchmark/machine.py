"""The machine that a run is on: its name, its cores, and the rate at which they multiply and add."""

from __future__ import annotations

import ctypes
import platform
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm

from samewise.codegen import code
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
