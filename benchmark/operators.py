"""Times each compiled entry of the operator table against eager, in float32 on one thread.

python -m benchmark.operators [PATTERN...] [--slice N] [--elements N] [--worst N]

An entry's call is one of PyTorch's own samples, grown until its largest tensor has about a million elements. A time is
the least CPU time of several calls, and includes the fixed cost of a call.
"""

from __future__ import annotations

import argparse
import fnmatch
import math
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import samewise
from benchmark.tables import duration, markdown
from conformance import entries
from conformance.calls import Call
from conformance.comparison import tensors_in
from conformance.report import read_document
from conformance.verdicts import Status, Trial

_TABLE = Path(__file__).parents[1] / "docs" / "operators.md"
_SLOWER = 1.25
# What eager does sooner is a view, and no work. What takes longer is large enough, whatever its tensors are.
_LEAST_SECONDS, _MOST_SECONDS = 20e-6, 10e-3
# What a call costs besides its kernels, once a million elements have driven its Python out of the caches.
_CALL_SECONDS = 40e-6
# A busy machine slows either side for many calls in a row, so the two take turns while this time lasts.
_MOST_TURNS, _SECONDS_OF_TURNS = 8, 0.15
_SAMPLES_TRIED = 8


class Timing(NamedTuple):
    entry: str
    call: Call
    ours: float
    eager: float

    @property
    def ratio(self) -> float:
        return self.ours / self.eager


def _seconds(function: Callable[..., Any], call: Call, calls: int = 3) -> float:
    times: list[float] = []
    while len(times) < calls or (calls > 1 and sum(times) < 0.005):
        start = time.process_time()
        function(*call.args, **call.kwargs)
        times.append(time.process_time() - start)
    return min(times)


def _scaled(sample: Call, factor: int, axes: int) -> Call:
    """With the first `axes` of each tensor longer. Sizes that matched still match, and values keep their range."""

    def scaled(x: torch.Tensor) -> torch.Tensor:
        shape = [n * factor if n > 1 and k < axes else n for k, n in enumerate(x.shape)]
        if x.numel() < 2:
            return x
        if x.is_floating_point() and not torch.equal(x, x.round()) and x.isfinite().all():
            return torch.empty(shape, dtype=x.dtype).uniform_(x.min().item(), x.max().item())
        return x.flatten()[torch.randint(x.numel(), shape)]

    return sample.mapped(f"{factor} times", scaled)


def _grown(function: Callable[..., Any], sample: Call, axes: int, elements: int) -> Call | None:
    """In steps, since a result may grow much faster than the arguments. None if eager refuses a larger call."""
    rank = max(sum(n > 1 for n in x.shape[:axes]) for x in sample.tensors)
    factor = 2
    while rank:
        call, start = _scaled(sample, factor, axes), time.process_time()
        try:
            result = function(*call.args, **call.kwargs)
        except Exception:
            return None
        is_slow = time.process_time() - start > _MOST_SECONDS and _seconds(function, call, 1) > _MOST_SECONDS
        largest = max(x.numel() for x in (*call.tensors, *tensors_in(result)))
        if largest > elements * 0.6 or is_slow:
            return call
        factor = math.ceil(factor * min(elements / largest, 8) ** (1 / rank))
    return None


def _large_calls(trial: Trial, elements: int) -> Iterator[Call]:
    def is_plain(call: Call) -> bool:
        tensors = call.tensors
        return bool(tensors) and all(x.layout == torch.strided and x.is_contiguous() and x.numel() for x in tensors)

    # Few long axes are more like a model's tensors than many short ones.
    samples = sorted(
        filter(is_plain, entries.samples(trial, 0)),
        key=lambda call: (abs(sum(n > 1 for n in call.tensors[0].shape) - 2), -sum(x.numel() for x in call.tensors)),
    )
    for axes in (sys.maxsize, 1):
        grown = (_grown(entries.function(trial), sample, axes, elements) for sample in samples[:_SAMPLES_TRIED])
        yield from filter(None, grown)


def _timing(entry: str, elements: int) -> Timing | None:
    trial = Trial(entry, "float32", "function")
    function = entries.function(trial)
    if (call := next(_large_calls(trial, elements), None)) is None or _seconds(function, call) < _LEAST_SECONDS:
        return None
    try:
        compiled = samewise.compile(function, call.args, example_kwargs=call.kwargs or None, fallback=False, threads=1)
    except samewise.CompileError:
        return None
    turns: list[tuple[float, float]] = []
    start = time.process_time()
    while not turns or (len(turns) < _MOST_TURNS and time.process_time() - start < _SECONDS_OF_TURNS):
        turns.append((_seconds(compiled, call), _seconds(function, call)))
    return Timing(entry, call, *map(min, zip(*turns, strict=True)))


@torch.no_grad()
def measure(names: list[str], elements: int, worst: int) -> str:
    """A summary and the `worst` entries, in Markdown."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    timings = sorted(filter(None, (_timing(name, elements) for name in names)), key=lambda each: -each.ratio)
    if not timings:
        return "None of these entries has a large call that does any work."
    slower, middle = sum(each.ratio > _SLOWER for each in timings), timings[len(timings) // 2].ratio
    by_call = sum(each.ours - _CALL_SECONDS <= _SLOWER * each.eager < each.ours for each in timings)
    rows = [
        [f"`{t.entry}`", f"`{str(t.call).partition(': ')[2]}`", duration(t.ours), duration(t.eager), f"{t.ratio:.2f}"]
        for t in timings[:worst]
    ]
    summary = (
        f"Of {len(timings)} entries, {slower} take over {_SLOWER} times as long as eager. The median is {middle:.2f}.\n"
        f"{by_call} of those are over by no more than the fixed cost of a call, {duration(_CALL_SECONDS)}.\n"
        f"{len(names) - len(timings)} more are not timed: they are views, or have no large call that compiles."
    )
    return f"{summary}\n\n{markdown(['Entry', 'Call', 'samewise', 'Eager', 'Ratio'], rows, text_columns=2)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="such as add '*conv*' (default: all)")
    parser.add_argument("--slice", type=int, metavar="N", help="a seeded choice of N entries")
    parser.add_argument("--elements", type=int, default=1 << 20, metavar="N", help="of the largest tensor")
    parser.add_argument("--worst", type=int, default=10, metavar="N", help="the rows of the table")
    options = parser.parse_args()
    _, statuses = read_document(_TABLE.read_text(encoding="utf-8"))
    names = [name for name in entries.NAMES if statuses.get((name, "float32")) == Status.SAME.value]
    names = [name for name in names if any(fnmatch.fnmatch(name, each) for each in options.patterns or ["*"])]
    if not names:
        parser.error("no compiled entry of docs/operators.md has such a name")
    if min(options.elements, 1 if options.slice is None else options.slice) < 1:
        parser.error("--slice and --elements must be at least 1")
    names = random.Random(0).sample(names, min(options.slice, len(names))) if options.slice else names
    print(measure(names, options.elements, options.worst))


if __name__ == "__main__":
    main()
