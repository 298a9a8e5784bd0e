"""Runs a GPU's kernels on the CPU, from the very IR that becomes PTX.

The blocks of a grid run one after another. A block's threads are coroutines that give way at each barrier, and a
shuffle is an exchange through memory between two barriers. Library calls get CPU tensors.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import re
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from samewise.codegen import code, instructions
from samewise.codegen.builder import Function, Register, module
from samewise.codegen.targets import SIMULATED_CUDA, target_to_run
from samewise.gpu.driver import Work
from samewise.gpu.kernels.kernel import (
    BARRIER,
    BLOCK_INDEX,
    LIBDEVICE,
    QUICK_DIVISION,
    QUICK_EXP2,
    SHUFFLE,
    THREAD_INDEX,
    Launch,
)
from samewise.ir.dtypes import BFLOAT16, FLOAT32
from samewise.system import forking

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_HEAD = re.compile(r"define ptx_kernel void @\w+\((.*)\) #0 \{")
# Shared memory is a global variable here.
_lock = forking.awaited(threading.RLock())

_COROUTINE_START = """\
%id = call token @llvm.coro.id(i32 0, ptr null, ptr null, ptr null)
%size = call i64 @llvm.coro.size.i64()
%above = add i64 %size, 63
%lines = and i64 %above, -64
%frame = call ptr @aligned_alloc(i64 64, i64 %lines)
%handle = call ptr @llvm.coro.begin(token %id, ptr %frame)"""
_COROUTINE_END = """\
finished:
%final = call i8 @llvm.coro.suspend(token none, i1 true)
br label %suspended
suspended:
call void @llvm.coro.end(ptr %handle, i1 false, token none)
ret ptr %handle
}
declare token @llvm.coro.id(i32, ptr, ptr, ptr)
declare i64 @llvm.coro.size.i64()
declare ptr @llvm.coro.begin(token, ptr)
declare i8 @llvm.coro.suspend(token, i1)
declare void @llvm.coro.end(ptr, i1, token)
declare ptr @aligned_alloc(i64, i64)
@exchange = internal global [1024 x i32] zeroinitializer"""


class Simulator:
    device = torch.device("cpu")

    def load(self, kernels: Sequence[Launch], threads: int) -> tuple[dict[str, Any], object]:
        target = target_to_run(SIMULATED_CUDA)
        libraries = code.link([dataclasses.replace(each, text=for_host(each)) for each in kernels], target, threads)
        return {name: _ENTRY(library.addresses[name]) for name, library in libraries.items()}, libraries

    def current(self) -> contextlib.AbstractContextManager[int]:
        return contextlib.nullcontext(0)

    def launch(self, entry: Any, blocks: int, threads: int, words: Sequence[int], stream: int) -> None:
        with _lock:
            entry((ctypes.c_int64 * len(words))(*words), blocks)

    def finish(self) -> None:
        pass

    def time(self, work: Callable[[], None]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def circumstances(self, stream: int) -> Hashable | None:
        return None

    def record(self, work: Callable[..., list[torch.Tensor]], like: Sequence[torch.Tensor], size: int) -> Work | None:
        return None


def for_host(kernel: Launch) -> str:
    """The kernel as `void (i64* arguments, i64 blocks)`."""
    text = (
        kernel.text.replace(f"@{LIBDEVICE}", "@")
        .replace(QUICK_EXP2, "llvm.exp2.f32")
        .replace(' syncscope("device")', "")
    )
    head, *lines = text.splitlines()
    end = lines.index("}")
    body, rest = lines[:end], [line for line in lines[end + 1 :] if "@llvm.nvvm" not in line]
    parameters = _HEAD.fullmatch(head)[1]  # type: ignore[index]
    gives_way = any(BARRIER in line or SHUFFLE in line for line in body)
    body = [_for_host(line, number, gives_way) for number, line in enumerate(body)]
    signature = f"@thread({parameters}, i32 %block, i32 %thread)"
    if gives_way:
        thread = [f"define internal ptr {signature} presplitcoroutine {{", _COROUTINE_START, *body, _COROUTINE_END]
    else:
        thread = [f"define internal void {signature} {{", *body, "}"]
    kinds = [each.split()[0] for each in parameters.split(", ")]
    grid = module(_grid(kernel, kinds, gives_way), _to_bfloat16())
    return "\n".join(
        [*thread, *(line for line in rest if not line.startswith("attributes") and line not in grid), grid]
    )


def _for_host(line: str, number: int, gives_way: bool) -> str:
    def suspension(label: str) -> str:
        return (
            f"%{label}.how = call i8 @llvm.coro.suspend(token none, i1 false)\n"
            f"switch i8 %{label}.how, label %suspended [i8 0, label %{label}]\n{label}:"
        )

    result = line.partition(" = ")[0]
    if THREAD_INDEX in line or BLOCK_INDEX in line:
        return f"{result} = add i32 {'%thread' if THREAD_INDEX in line else '%block'}, 0"
    if QUICK_DIVISION in line:
        above, below = _operands(line)
        return f"{result} = fdiv {above}, {below.removeprefix('float')}"
    if BARRIER in line:
        return suspension(f"resumed{number}")
    if SHUFFLE in line:
        _, word, flipped, _ = _operands(line)
        return "\n".join(
            [
                f"{result}.own = getelementptr i32, ptr @exchange, i32 %thread",
                f"store {word}, ptr {result}.own",
                suspension(f"offered{number}"),
                f"{result}.partner = xor {flipped}, %thread",
                f"{result}.theirs = getelementptr i32, ptr @exchange, i32 {result}.partner",
                f"{result} = load i32, ptr {result}.theirs",
                suspension(f"taken{number}"),
            ]
        )
    return "br label %finished" if gives_way and line == "ret void" else line


def _operands(call: str) -> list[str]:
    return call[call.index("(") + 1 : -1].split(", ")


def _grid(kernel: Launch, kinds: Sequence[str], gives_way: bool) -> Function:
    f = Function(kernel.name, ["ptr", "i64"])
    words, blocks = f.parameters
    arguments = [f.load(words.at(k, "i64"), kind) for k, kind in enumerate(kinds)]
    handles = f.stack(8 * kernel.threads)
    with f.loop(0, blocks) as block:
        with f.loop(0, kernel.threads) as thread:
            handle = f.invoke(
                "@thread", [*arguments, block.resize("i32"), thread.resize("i32")], "ptr" if gives_way else "void"
            )
            if gives_way:
                f.store(handle, handles.at(thread, "ptr"))
        if gives_way:
            _resume_in_turn(f, handles, kernel.threads)
    return f


def _resume_in_turn(f: Function, handles: Register, threads: int) -> None:
    """A barrier that some threads miss would hang a GPU. Here it stops the process."""
    with f.forever() as ended:
        is_done = f.call("llvm.coro.done", [f.load(handles, "ptr")], "i1")
        with (
            f.loop(1, threads) as thread,
            f.when(is_done ^ f.call("llvm.coro.done", [f.load(handles.at(thread, "ptr"), "ptr")], "i1")),
        ):
            f.call("llvm.trap", [])
        f.jump(ended, is_done)
        with f.loop(0, threads) as thread:
            f.call("llvm.coro.resume", [f.load(handles.at(thread, "ptr"), "ptr")])
    with f.loop(0, threads) as thread:
        f.call("free", [f.load(handles.at(thread, "ptr"), "ptr")])


def _to_bfloat16() -> Function:
    """What LLVM calls on a CPU that has no instruction for it."""
    f = Function("__truncsfbf2", ["float"], "bfloat", linkage="weak")
    f.leave(instructions.cast(f.parameters[0], FLOAT32, BFLOAT16).convert("bitcast", "bfloat"))
    return f
