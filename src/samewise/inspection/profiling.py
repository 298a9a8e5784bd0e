"""Where the time of a call goes, kernel by kernel."""

from __future__ import annotations

import ctypes
import functools
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from samewise.codegen import code
from samewise.codegen.kernel import Kernel
from samewise.codegen.targets import Target
from samewise.cpu import peak
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.model.dispatching import Dispatcher

_MOST_RUNS, _MOST_SECONDS = 50, 1.0
_ROW = "{:>9} {:>6} {:>8} {:>5} {:>6} {:>6}  {:9}  {:18}  {}"


@dataclass(frozen=True)
class KernelTime:
    """`flops` are those of the plain algorithm, so Winograd's can pass the peak. `size` is the bytes of its tensors."""

    kind: str
    layers: tuple[str, ...]
    shape: tuple[int, ...]
    tasks: int
    seconds: float
    flops: int
    size: int


@dataclass(frozen=True)
class Profile:
    """`peak` is the floating-point operations a second of all the threads, and None on a GPU."""

    kernels: tuple[KernelTime, ...]
    peak: float | None
    threads: int

    def __str__(self) -> str:
        total = sum(kernel.seconds for kernel in self.kernels)
        lines = [_ROW.format("µs", "time", "GFLOP/s", "peak", "GB/s", "tasks", "kernel", "result", "layers")]
        for kernel in self.kernels:
            rate, flow = kernel.flops / kernel.seconds, kernel.size / kernel.seconds
            time_taken = f"{kernel.seconds * 1e6:.1f}", f"{kernel.seconds / total:.1%}"
            speed = (f"{rate / 1e9:.1f}", f"{rate / self.peak:.0%}" if self.peak else "") if kernel.flops else ("", "")
            what = kernel.kind, "x".join(map(str, kernel.shape)), ", ".join(kernel.layers)
            lines.append(_ROW.format(*time_taken, *speed, f"{flow / 1e9:.1f}", kernel.tasks, *what))
        rate = sum(kernel.flops for kernel in self.kernels) / (total or 1)
        summary = f"{total * 1e3:.3f} ms in {len(self.kernels)} kernels, {rate / 1e9:.1f} GFLOP/s"
        if self.peak:
            summary += (
                f": {rate / self.peak:.0%} of the FMA peak of {self.threads} threads, {self.peak / 1e9:.0f} GFLOP/s"
            )
        return "\n".join([*lines, summary])

    def __repr__(self) -> str:
        return f"<profile of {len(self.kernels)} kernels, {sum(each.seconds for each in self.kernels) * 1e3:.3f} ms>"


def profile(model: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Profile:
    """Each kernel's shortest time over several calls. A call that writes is made once, as the user asked."""
    call, engine = model.describe(args, kwargs), model.engine
    once = not model.is_repeatable(call)
    runs: list[list[KernelTime]] = []
    end = time.perf_counter() + _MOST_SECONDS
    while not runs or (not once and len(runs) < _MOST_RUNS and (len(runs) < 3 or time.perf_counter() < end)):
        runs.append([])
        model.invoke(call, lambda *timing: runs[-1].append(_row(*timing)))
    alike = [run for run in runs if len(run) == len(runs[-1])]
    rows = (min(timings, key=lambda each: each.seconds) for timings in zip(*alike, strict=True))
    is_on_gpu = any(variant.device.is_gpu for variant in model.all_variants())
    return Profile(
        tuple(rows), None if is_on_gpu else engine.threads * _peak_of_one_core(engine.cpu.target), engine.threads
    )


def _row(kernel: Kernel, value: Evaluator, seconds: float) -> KernelTime:
    layers = dict.fromkeys(origin.layer or f"line {origin.line}" for origin in kernel.node.origins)
    size = sum(value(each.size) * each.dtype.itemsize for each in kernel.parameters if isinstance(each, Tensor))
    shape = value.shape(kernel.node.outputs[0].shape)
    return KernelTime(kernel.kind, tuple(layers), shape, value(kernel.tasks), seconds, value(kernel.flops), size)


@functools.cache
def _peak_of_one_core(target: Target) -> float:
    library = code.link_module(peak.peak_text(target), [peak.NAME], target)
    run = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(library.addresses[peak.NAME])
    steps, sums, best = 200_000, np.zeros(peak.chains(target) * target.lanes, np.float32), float("inf")
    for _ in range(20):
        start = time.perf_counter()
        run(steps, sums.ctypes.data)
        best = min(best, time.perf_counter() - start)
    return 2 * steps * sums.size / best
