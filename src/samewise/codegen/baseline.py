"""The instructions that every CPU of an architecture has, for code that must run whatever the model's target is."""

from __future__ import annotations

import ctypes
import dataclasses
import platform

from samewise.codegen.targets import TARGETS, Target, runnable_targets
from samewise.errors import Unsupported

_X86_64 = dataclasses.replace(TARGETS["avx2"], name="sse2", cpu="x86-64", features="", needs=(), dots=())


def baseline_of(target: Target) -> Target:
    return _X86_64 if target.architecture == "x86_64" else target


def host_target() -> Target:
    """The best target of this machine, or else the baseline of an x86 CPU that is too old for any."""
    if runnable := runnable_targets():
        return TARGETS[runnable[0]]
    if platform.machine().lower() not in ("x86_64", "amd64"):
        raise Unsupported(f"samewise generates no code for {platform.machine()}")
    # Without F16C, the code calls GCC's runtime to convert float16.
    ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)
    return _X86_64
