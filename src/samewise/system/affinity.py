"""The CPUs that our threads may run on.

Under OMP_PROC_BIND and its kin, OpenMP pins the thread that imports PyTorch to one of its places, and new threads
inherit that. The process was given all of the places.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path


def usable_cpus() -> set[int]:
    """The calling thread's affinity, or all of OpenMP's places if that affinity is one of them."""
    every = set(range(os.cpu_count() or 1))
    if sys.platform != "linux":
        return every
    own = os.sched_getaffinity(0)
    places = _openmp_places() if len(own) < len(every) else []
    return own.union(*places) if own in places else own


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """Threads that start in this block may run on all of `usable_cpus`."""
    with contextlib.ExitStack() as undo:
        if sys.platform == "linux" and (usable := usable_cpus()) != (own := os.sched_getaffinity(0)):
            os.sched_setaffinity(0, usable)
            undo.callback(os.sched_setaffinity, 0, own)
        yield


def _openmp_places() -> list[set[int]]:
    """Of each runtime in the process: GNU's, LLVM's or Intel's. Wheels bring their own, under altered names."""
    places = []
    with contextlib.suppress(OSError, AttributeError):
        mapped = os.fsdecode(Path("/proc/self/maps").read_bytes())
        for path in set(re.findall(r" (/.*/lib[gi]?omp5?[-.][^/\n]*)$", mapped, re.MULTILINE)):
            runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for place in range(runtime.omp_get_num_places()):
                cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, cpus)
                places.append(set(cpus))
    return places
