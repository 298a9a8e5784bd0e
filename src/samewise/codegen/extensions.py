"""The dots that this machine has beyond its target's. None is used before it has agreed with its emulation."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import sys

import numpy as np
from llvmlite import binding

from samewise.codegen import amx, code
from samewise.codegen.builder import Function, Register, module
from samewise.codegen.dots import DPBF16PS, Dot
from samewise.codegen.instructions import kind_of
from samewise.codegen.targets import EXTENSIONS, Target, extended

_TRIALS = 16
# Where Linux tells a process of an Arm CPU's features: the entry of `getauxval`, and its bit.
ARM_FLAGS = {"dotprod": (16, 1 << 20), "bf16": (26, 1 << 14)}
# The system call `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`.
REQUEST_FOR_TILES = (158, 0x1023, 18)


@functools.cache
def with_extensions(target: Target) -> Target:
    """A target that this machine runs, with each extension that the machine has. Virtual ones hide any of them."""
    target = extended(target, (each for each in EXTENSIONS.get(target.name, ()) if all(map(_has, each.needs))))
    if DPBF16PS in target.dots and not _has("sse4a"):
        # Only on AMD's cores, which that feature marks, is it faster than float32.
        return dataclasses.replace(target, dots=tuple(dot for dot in target.dots if dot != DPBF16PS))
    return target


@functools.cache
def with_checked_dots(target: Target) -> Target:
    """With only the dots that this process may use, and that give on this machine what their emulations do."""
    allowed = (dot for dot in target.dots if dot.rows == 1 or dot.intrinsic is None or _may_use_tiles())
    sound = [dot for dot in allowed if agrees_with_emulation(dot, target)]
    # Sums of 16 bits are widened by the dot that takes such operands.
    kept = (dot for dot in sound if dot.sum.bits == 32 or any(other.left is dot.sum for other in sound))
    return dataclasses.replace(target, dots=tuple(kept))


def trial_text(dot: Dot, target: Target) -> str:
    """`void trial(ptr sums, ptr left, ptr right)` adds a product to each of `_TRIALS` vectors or tiles of sums. The
    emulation does the same to as many more.
    """
    f, size = Function("trial", ["ptr"] * 3), _operand_bytes(dot, target)
    for number, each in enumerate((dot, dot.emulated)):
        with f.loop(0, size * _TRIALS, size) as start:
            sums, left, right = (pointer.at(start, "i8") for pointer in f.parameters)
            _add_product(each, size, sums.at(number * size * _TRIALS, "i8"), left, right)
    return module(f)


def agrees_with_emulation(dot: Dot, target: Target) -> bool:
    library = code.link_module(trial_text(dot, target), ["trial"], target)
    random, size = np.random.default_rng(0), _operand_bytes(dot, target) * _TRIALS
    sums, left, right = random.integers(0, 256, (3, size), np.uint8)
    if dot.sum.is_float:
        # Sums of these are exact, in whatever order and however an instruction rounds.
        whole = random.integers(-255, 256, (3, size // 2)).astype(np.float32)
        sums, (left, right) = whole[0, ::2], (whole[1:].view(np.uint32) >> 16).astype(np.uint16)
    results = np.stack([sums, sums])
    trial = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library.addresses["trial"])
    trial(results.ctypes.data, left.ctypes.data, right.ctypes.data)
    return np.array_equal(*results)


def _operand_bytes(dot: Dot, target: Target) -> int:
    return 4 * target.lanes if dot.rows == 1 else amx.TILE_BYTES


def _add_product(dot: Dot, size: int, *places: Register) -> None:
    f = places[0].function
    if dot.rows == 1:
        typed = zip(places, (dot.sum, dot.left, dot.right), strict=True)
        f.store(dot.add(*(f.load(place, kind_of(dtype), size // dtype.itemsize) for place, dtype in typed)), places[0])
        return
    tiles = amx.tiles_for(f, dot)
    with tiles.configured():
        for tile, place in enumerate(places):
            tiles.load(tile, place, amx.ROW_BYTES)
        tiles.add_product(0, 1, 2)
        tiles.store(0, places[0], amx.ROW_BYTES)


@functools.cache
def _may_use_tiles() -> bool:
    """Linux grants it to all threads, and to children of `fork`. It refuses if a stack for signals is too small."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, REQUEST_FOR_TILES))


def _has(feature: str) -> bool:
    if feature not in ARM_FLAGS:
        return bool(binding.get_host_cpu_features().get(feature))
    if sys.platform != "linux":
        # Every Arm CPU of Apple's that runs macOS has `sdot`.
        return sys.platform == "darwin" and feature == "dotprod"
    entry, bit = ARM_FLAGS[feature]
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) & bit)
