"""How the time to compile follows the length of a program, and how memory follows the hits of a mask.

python -m benchmark.growth [--size 1000]

Each time is the CPU time from the model to its first result, with an empty cache.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn

import samewise
from benchmark import memory
from benchmark.tables import markdown

Program = tuple[Callable[..., Any], tuple[Any, ...]]

_SMALLER = 4
_MASK_ELEMENTS, _HITS = 50_000_000, 1000


def _arguments(count: int) -> Program:
    return lambda *parts: torch.cat(parts), tuple(torch.randn(2 + k % 3, 8) for k in range(count))


def _computed(count: int) -> Program:
    return lambda x: torch.stack([(x * k).sin() for k in range(count)]), (torch.randn(3, 8),)


def _linear_layers(count: int) -> Program:
    return nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(count))), (torch.randn(4, 32),)


def _convolutions(count: int) -> Program:
    kinds = (lambda: nn.Conv2d(16, 16, 3, padding=1), lambda: nn.BatchNorm2d(16), nn.ReLU)
    return nn.Sequential(*(kinds[k % 3]() for k in range(count))).eval(), (torch.randn(1, 16, 8, 8),)


def _recurrence(count: int) -> Program:
    cell = nn.GRUCell(16, 16)

    def model(x: torch.Tensor) -> torch.Tensor:
        states = [x[:, 0]]
        for step in range(count):
            states.append(cell(x[:, step], states[-1]))
        return torch.stack(states, 1)

    return model, (torch.randn(4, count, 16),)


def _elementwise(count: int) -> Program:
    def model(x: torch.Tensor) -> torch.Tensor:
        for step in range(count):
            x = x.sin() * 0.9 + step
        return x

    return model, (torch.randn(4, 32),)


_PROGRAMS: dict[str, Callable[[int], Program]] = {
    "`cat` of arguments": _arguments,
    "`stack` of computed tensors": _computed,
    "Linear layers with ReLU": _linear_layers,
    "Convolution, batch norm and ReLU in turn": _convolutions,
    "Unrolled steps of a GRU cell": _recurrence,
    "Unrolled elementwise steps": _elementwise,
}
_SELECTIONS: dict[str, Callable[..., Any]] = {
    "`nonzero`": lambda _, mask: mask.nonzero(),
    "`x[mask]`": lambda x, mask: x[mask],
    "`masked_select`": torch.masked_select,
}


def _seconds(program: Program) -> float:
    model, inputs = program
    gc.collect()  # A model that is not yet freed would lend its machine code.
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, SAMEWISE_CACHE_DIR=folder):
        start = time.process_time()
        result = samewise.compile(model, inputs, fallback=False)(*inputs)
        seconds = time.process_time() - start
    torch.testing.assert_close(result, model(*inputs), rtol=1e-3, atol=1e-3)
    return seconds


def _added_bytes(name: str) -> int:
    """For a new process, which has no freed memory to use again."""
    select, x = _SELECTIONS[name], torch.ones(_MASK_ELEMENTS, dtype=torch.int8)
    mask = torch.zeros(_MASK_ELEMENTS, dtype=torch.bool)
    mask[:: _MASK_ELEMENTS // _HITS] = True
    compiled = samewise.compile(select, (x[:100].clone(), mask[:100].clone()), fallback=False)
    memory.reset_peak()
    before = memory.peak_bytes()
    result = compiled(x, mask)
    added = memory.peak_bytes() - before
    assert torch.equal(result, select(x, mask))
    return added


@torch.no_grad()
def measure(size: int = 1000) -> str:
    """Two tables in Markdown."""
    torch.manual_seed(0)
    _seconds(_elementwise(1))  # What the first compilation imports is no part of any.
    times = []
    for name, program in _PROGRAMS.items():
        short, long = _seconds(program(size // _SMALLER)), _seconds(program(size))
        times.append([name, f"{short:.1f} s", f"{long:.1f} s", f"{long / short:.1f}x"])
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        added = {name: pool.apply(_added_bytes, (name,)) for name in _SELECTIONS}
    sizes = [[name, f"{each / 1e6:.1f} MB", f"{each / _MASK_ELEMENTS:.2f}"] for name, each in added.items()]
    tables = (
        markdown(["Compiling", f"{size // _SMALLER:,}", f"{size:,}", f"Growth, for {_SMALLER}x"], times),
        markdown([f"{_HITS:,} hits in {_MASK_ELEMENTS:,} elements", "Memory", "Bytes for each element"], sizes),
    )
    return "\n\n".join(tables)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=1000, help="the inputs, layers or steps of the longer programs")
    print(measure(max(parser.parse_args().size, _SMALLER)))
