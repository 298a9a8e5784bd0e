"""Code that asks the CPU for a target's instructions, and itself runs on any CPU of the architecture."""

from __future__ import annotations

import sys
from typing import NamedTuple

from samewise.codegen.builder import Register
from samewise.codegen.extensions import ARM_FLAGS, REQUEST_FOR_TILES
from samewise.codegen.targets import Target
from samewise.export.interface import Status
from samewise.export.native import Routine


class _Flag(NamedTuple):
    """Where `cpuid` reports a feature."""

    leaf: int
    register: int
    bit: int
    subleaf: int = 0


_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000001
_FLAGS = {
    "fma": _Flag(1, _ECX, 12),
    "movbe": _Flag(1, _ECX, 22),
    "osxsave": _Flag(1, _ECX, 27),
    "avx": _Flag(1, _ECX, 28),
    "f16c": _Flag(1, _ECX, 29),
    "bmi": _Flag(7, _EBX, 3),
    "avx2": _Flag(7, _EBX, 5),
    "bmi2": _Flag(7, _EBX, 8),
    "avx512f": _Flag(7, _EBX, 16),
    "avx512dq": _Flag(7, _EBX, 17),
    "avx512cd": _Flag(7, _EBX, 28),
    "avx512bw": _Flag(7, _EBX, 30),
    "avx512vl": _Flag(7, _EBX, 31),
    "avx512vnni": _Flag(7, _ECX, 11),
    "amx-bf16": _Flag(7, _EDX, 22),
    "amx-tile": _Flag(7, _EDX, 24),
    "amx-int8": _Flag(7, _EDX, 25),
    "avx512bf16": _Flag(7, _EAX, 5, subleaf=1),
    "avxvnni": _Flag(7, _EAX, 4, subleaf=1),
    "lzcnt": _Flag(_EXTENDED, _ECX, 5),
}
# The registers that the operating system must save for a thread, as bits of XCR0, by the lanes of a vector.
_SAVED_STATE = {8: 0b110, 16: 0b1110_0110}

# `void (i32 leaf, ptr registers, i32 subleaf)`. LLVM has no intrinsic for it, and llvmlite assembles only for the host.
_CPUID = bytes.fromhex(
    "53"  # push %rbx
    "89f8 89d1 0fa2"  # mov %edi, %eax; mov %edx, %ecx; cpuid
    "8906 895e04 894e08 89560c"  # mov %eax, (%rsi), and so on for %ebx, %ecx and %edx
    "5b c3"  # pop %rbx; ret
)


def require_cpu(f: Routine, target: Target) -> None:
    """Every 64-bit Arm CPU has NEON, and every one that runs macOS has `sdot`. Only Linux is asked for more."""
    refusal = f"this CPU cannot run code for {target.name}: export the model for another target"
    if target.architecture != "x86_64":
        if sys.platform == "linux":
            for entry, bit in (ARM_FLAGS[name] for name in target.needs):
                f.require(_has(f.call("getauxval", [f.constant(entry)], "i64"), bit), Status.BAD_CPU, refusal)
        elif "bf16" in target.needs:
            f.require(f.constant(False, "i1"), Status.BAD_CPU, refusal)
        return
    code = "".join(f"\\{byte:02X}" for byte in _CPUID)
    head = f'define internal void @cpuid(i32 %a, ptr %b, i32 %c) naked noinline prologue [{len(_CPUID)} x i8] c"{code}"'
    f.declarations[f"{head} {{\nret void\n}}"] = None
    registers = f.stack(16)
    # A CPU that has the first two has all of these leaves, and `xgetbv`.
    for flag in (_FLAGS[name] for name in ("osxsave", "avx", "bmi", *target.needs)):
        f.invoke("@cpuid", [f.constant(flag.leaf, "i32"), registers, f.constant(flag.subleaf, "i32")])
        f.require(_has(f.load(registers.at(flag.register, "i32"), "i32"), 1 << flag.bit), Status.BAD_CPU, refusal)
    saved = f.call("llvm.x86.xgetbv", [f.constant(0, "i32")], "i64")
    f.require(_has(saved, _SAVED_STATE[target.lanes]), Status.BAD_CPU, refusal)
    if "amx-tile" in target.needs:
        answer = f.call("syscall", [f.constant(word) for word in REQUEST_FOR_TILES], "i64")
        f.require(answer.equals(0), Status.BAD_CPU, "Linux refuses this process AMX: export for another target")


def _has(word: Register, bits: int) -> Register:
    return (word & bits).equals(bits)
