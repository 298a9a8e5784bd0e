"""What a model costs besides its kernels. It needs Linux, and 4 GB of memory and of disk.

python -m benchmark.costs [PART...]    some of: sizes tiny writes interrupt weights
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import pickle
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

import samewise
from benchmark import memory, workloads
from benchmark.tables import duration, markdown

Row = tuple[str, str]


def _seconds(call: Callable[[], object], number: int = 1, repeat: int = 21) -> float:
    return statistics.median(timeit.repeat(call, number=number, repeat=repeat)) / number


def _sizes() -> Iterator[Row]:
    workload = workloads.build("minilm")
    fast, ratios = samewise.compile(workload.model, workload.inputs), []
    fast(*workload.inputs)
    for length in range(workload.inputs[0].shape[1] - 1, 3, -1):
        inputs = [x[:, :length].contiguous() for x in workload.inputs]
        first, *later = timeit.repeat(lambda inputs=inputs: fast(*inputs), number=1, repeat=6)
        ratios.append(first / statistics.median(later))
    yield "First call at a new size, over a repeated one (minilm)", f"{statistics.median(ratios):.2f}x"


def _tiny() -> Iterator[Row]:
    workload = workloads.build("tiny")
    (x,), live = workload.inputs, samewise.compile(workload.model, workload.inputs)
    loaded, array = pickle.loads(pickle.dumps(live)), x.numpy()
    for name, call in {
        "in eager": lambda: workload.model(x),
        "on a live model": lambda: live(x),
        "on a loaded model": lambda: loaded(x),
        "on a loaded model, with NumPy": lambda: loaded(array),
    }.items():
        yield f"A tiny call {name}", duration(_seconds(call, number=1000))


class _Table(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(rows, 256))

    def forward(self, row: torch.Tensor, position: torch.Tensor) -> None:
        self.rows.index_copy_(0, position, row)


def _assign(x: torch.Tensor, row: torch.Tensor) -> None:
    x[3] = row


def _writes() -> Iterator[Row]:
    for rows in (1000, 100_000):
        cases = {
            "an input": (_assign, (torch.zeros(rows, 256), torch.ones(256))),
            "a buffer": (_Table(rows), (torch.ones(1, 256), torch.tensor([3]))),
        }
        for name, (model, inputs) in cases.items():
            fast = samewise.compile(model, inputs)
            ours, eager = (_seconds(lambda each=each, inputs=inputs: each(*inputs), 10) for each in (fast, model))
            yield f"Writing one row of {name} of {rows:,}", f"{duration(ours)} (eager: {duration(eager)})"


def _interrupt() -> Iterator[Row]:
    layer = nn.Linear(1024, 1024)
    fast, x = samewise.compile(nn.Sequential(*[layer] * 100), (torch.ones(8, 1024),)), torch.ones(1000, 1024)
    whole, waits = _seconds(lambda: fast(x), repeat=1), []
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    for delay in (0.05, 0.06, 0.07, 0.08, 0.09):
        start = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, delay)
        try:
            fast(x)
        except KeyboardInterrupt:
            waits.append(time.perf_counter() - start - delay)
    signal.signal(signal.SIGALRM, earlier)
    yield f"Longest wait for Ctrl-C, in a call of 100 kernels and {duration(whole)}", duration(max(waits))


_SERVER = """
import json, re, sys, time
import numpy, samewise
def held():
    text = open("/proc/self/smaps_rollup").read()
    return numpy.array([1024 * int(re.search(rf"{name}:\\s*(\\d+)", text)[1]) for name in ("Rss", "Anonymous")])
before, start = held(), time.perf_counter()
model = samewise.load(sys.argv[1])
model(numpy.ones((8, 4096), numpy.float32))
print(json.dumps([time.perf_counter() - start, *(held() - before).tolist()]))
"""


def _weights() -> Iterator[Row]:
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(15)))
    size = sum(each.nbytes for each in model.parameters())
    fast = samewise.compile(model, (torch.ones(8, 4096),))
    with tempfile.TemporaryDirectory() as folder:
        path, environment = Path(folder) / "model.samewise", {**os.environ, "SAMEWISE_CACHE_DIR": f"{folder}/cache"}
        memory.reset_peak()
        before = memory.peak_bytes()
        fast.save(path)
        yield "Extra memory while saving, over the weights", f"{(memory.peak_bytes() - before) / size:.2f}x"
        gc.disable()
        del fast
        memory.reset_peak()
        yield "Freed by dropping a model, with no collection", f"{(before - memory.peak_bytes()) / size:.2f}x"
        gc.enable()
        for cache in ("an empty", "a warm"):
            output = subprocess.check_output([sys.executable, "-c", _SERVER, path], env=environment)
            seconds, resident, private = json.loads(output)
            yield f"From `load` to a result for {size / 1e9:.1f} GB, with {cache} cache", f"{seconds:.2f} s"
            yield (
                "Its memory over its weights, and the part that is not shared",
                f"{resident / size:.2f}x, {private / size:.2f}x",
            )


_PARTS = {"sizes": _sizes, "tiny": _tiny, "writes": _writes, "interrupt": _interrupt, "weights": _weights}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    if not set(parts := parser.parse_args().parts or list(_PARTS)) <= set(_PARTS):
        parser.error(f"the parts are {' '.join(_PARTS)}")
    torch.set_grad_enabled(False)
    print(markdown(["Cost", "Measured"], [row for part in parts for row in _PARTS[part]()]))


if __name__ == "__main__":
    main()
