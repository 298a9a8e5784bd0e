"""All that differs between Linux and macOS."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import re
import sys
from pathlib import Path

from samewise.system.affinity import usable_cpus

_IS_MAC = sys.platform == "darwin"

MATH_LIBRARY = "libSystem.dylib" if _IS_MAC else "libm.so.6"


def triple(architecture: str) -> str:
    """It decides the format of object files."""
    return f"{architecture}-apple-macosx11.0" if _IS_MAC else f"{architecture}-unknown-linux-gnu"


def prefer_huge_pages(pages: mmap.mmap) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The kernel may have been built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)


def release_free_memory() -> None:
    """glibc keeps freed blocks for later, which after a burst of work can be far more than the process will need."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def cache_home() -> Path:
    default = "~/Library/Caches" if _IS_MAC else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default))  # noqa: PTH111  (It never raises.)


def core_cache(cpu: Path | None = None) -> int | None:
    """The bytes of second-level cache for each core, if the system tells. `cpu` is the folder that describes one."""
    with contextlib.suppress(OSError, ValueError, KeyError, StopIteration, ZeroDivisionError):
        if _IS_MAC:
            return _system_number("hw.perflevel0.l2cachesize") // _system_number("hw.perflevel0.cpusperl2")
        cpu = cpu or Path(f"/sys/devices/system/cpu/cpu{min(usable_cpus())}")
        second = next(each for each in cpu.glob("cache/index*") if int((each / "level").read_text()) == 2)
        size = (second / "size").read_text().strip()
        sharers, siblings = (
            int(mask.read_text().replace(",", ""), 16).bit_count()
            for mask in (second / "shared_cpu_map", cpu / "topology/thread_siblings")
        )
        return (int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]) // max(sharers // siblings, 1)
    return None


def _system_number(name: str) -> int:
    """0 if macOS has none of that name."""
    number = ctypes.c_int64()
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(number), ctypes.byref(ctypes.c_size_t(8)), None, 0)
    return number.value


def available_cores(process: Path = Path("/proc/self")) -> int:
    """The CPUs that this process may run on, or fewer if its container has a quota."""
    cores = len(usable_cpus())
    for group in _control_groups(process, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError, ZeroDivisionError):  # No quota reads "max", or is negative.
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def memory_limit(process: Path = Path("/proc/self")) -> int:
    """The bytes of the machine, or of the container. The system promises more, and kills the process that uses it."""
    most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _control_groups(process, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                most = min(most, int((group / name).read_text()))
    return most


def _control_groups(process: Path, controller: str) -> list[Path]:
    """The folders of the process's group and of those around it, whose limits all apply, in cgroup v1 and v2."""
    try:
        groups, mounts = (os.fsdecode((process / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:
        return []
    # The one group of v2 names no controller.
    own = {name: path for names, path in re.findall(r"^\d+:(.*?):(.*)", groups, re.M) for name in names.split(",")}
    folders = []
    for root, mount, kind, options in re.findall(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)", mounts, re.M):
        if kind == "cgroup2" or controller in options.split(","):
            # A container's mount shows only a subtree, from `root`.
            group = Path(own.get("" if kind == "cgroup2" else controller, root))
            inner = group.relative_to(root) if group.is_relative_to(root) else Path()
            folders += [Path(mount, each) for each in (inner, *inner.parents)]
    return folders
