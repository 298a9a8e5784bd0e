"""The dots that this machine has beyond its target's. None is used before it has agreed with its emulation."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import sys

import numpy as np
from llvmlite import binding

from samewise.codegen import code
from samewise.codegen.builder import Function, module
from samewise.codegen.dots import Dot
from samewise.codegen.instructions import kind_of
from samewise.codegen.targets import EXTENDED, Target

_TRIALS = 64
# Where Linux tells a process that the CPU has `sdot`.
AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20


@functools.cache
def with_extension(target: Target) -> Target:
    """A target that this machine runs, with its extension if the machine has that."""
    extended = EXTENDED.get(target.name)
    is_here = extended is not None and all(_has(name) for name in extended.needs if name not in target.needs)
    return extended if extended is not None and is_here else target


@functools.cache
def with_checked_dots(target: Target) -> Target:
    """Without its dots, unless they all give on this machine what their emulations do."""
    is_sound = all(agrees_with_emulation(dot, target) for dot in target.dots)
    return target if is_sound else dataclasses.replace(target, dots=())


def trial_text(dot: Dot, target: Target) -> str:
    """`i32 trial(ptr bytes)` counts the trials, of three vectors each, in which the dot and its emulation differ."""
    f, size = Function("trial", ["ptr"], "i32"), 4 * target.lanes
    differences = f.variable(0, "i32")
    with f.loop(0, 3 * size * _TRIALS, 3 * size) as start:
        operands = [
            f.load(f.parameters[0].at(start + k * size, "i8"), kind_of(dtype), size // dtype.itemsize)
            for k, dtype in enumerate((dot.sum, dot.left, dot.right))
        ]
        same = dot.add(*operands).equals(dot.emulated.add(*operands))
        differs = ~f.call(f"llvm.vector.reduce.and.{same.mangled}", [same], "i1")
        differences.set(differences.get() + differs.resize("i32", signed=False))
    f.leave(differences.get())
    return module(f)


def agrees_with_emulation(dot: Dot, target: Target) -> bool:
    library = code.link_module(trial_text(dot, target), ["trial"], target)
    operands = np.random.default_rng(0).bytes(3 * 4 * target.lanes * _TRIALS)
    return not ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)(library.addresses["trial"])(operands)


def _has(feature: str) -> bool:
    if feature != "dotprod":
        return bool(binding.get_host_cpu_features().get(feature))
    # Every Arm CPU of Apple's that runs macOS has it.
    return sys.platform == "darwin" or bool(ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
