"""Races samewise, eager and torch.compile on a GPU: `python -m benchmark.gpu`. Nothing is downloaded.

Each network and dtype has a process. They compile side by side, and then take turns on the idle machine.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

import samewise
from benchmark import workloads

NETWORKS = ("effnetv2", "mobilenetv3", "resnet50", "unet", "bert", "minilm")
PEERS = ("eager", "default", "reduce-overhead")
_TURNS, _SECONDS_A_TURN, _WARMING_CALLS = 5, 0.04, 5

Engine = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Row:
    """`seconds` is the median call of each engine. `errors` are of samewise and eager, against full float32."""

    network: str
    dtype: str
    batch: int
    seconds: dict[str, float]
    errors: tuple[float, float]
    first_result: float


def _contest(network: str, dtype: str, batches: Sequence[int], peers: Sequence[str], gate: Any, turn: Any) -> list[Row]:
    try:
        with torch.no_grad():
            return _rows(network, dtype, batches, peers, gate, turn)
    except BaseException:
        gate.abort()
        raise


def _rows(network: str, dtype: str, batches: Sequence[int], peers: Sequence[str], gate: Any, turn: Any) -> list[Row]:
    torch.set_num_threads(1)
    workload, kind = workloads.build(network), getattr(torch, dtype)
    exact = workload.model.cuda()
    model = copy.deepcopy(exact).to(kind)
    calls = {batch: [x.cuda() for x in workloads.inputs_of(network, batch)] for batch in batches}
    narrow = {batch: [x.to(kind) if x.is_floating_point() else x for x in xs] for batch, xs in calls.items()}
    gate.wait()

    start = time.perf_counter()
    ours = samewise.compile(model, narrow[batches[0]], fallback=False)
    ours(*narrow[batches[0]]).cpu()
    first_result = time.perf_counter() - start
    gate.wait()

    engines: dict[str, Engine] = {"samewise": ours}
    engines |= {each: model if each == "eager" else torch.compile(model, mode=each, dynamic=False) for each in peers}
    for engine, inputs, _ in itertools.product(engines.values(), narrow.values(), range(_WARMING_CALLS)):
        engine(*inputs)
    assert ours.variants == 1
    errors = {batch: _errors(exact, calls[batch], ours(*xs), model(*xs)) for batch, xs in narrow.items()}
    gate.wait()
    with turn:
        seconds = {batch: _medians(engines, inputs) for batch, inputs in narrow.items()}
    gate.wait()
    return [Row(network, dtype, batch, seconds[batch], errors[batch], first_result) for batch in batches]


def _errors(exact: Engine, inputs: Sequence[torch.Tensor], *results: torch.Tensor) -> Any:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = exact(*inputs)
    return tuple(float((each - expected).norm() / expected.norm()) for each in results)


def _medians(engines: dict[str, Engine], inputs: Sequence[torch.Tensor]) -> dict[str, float]:
    """A call lasts until its result is ready on the GPU."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _, (name, engine) in itertools.product(range(_TURNS), engines.items()):
        end = time.perf_counter() + _SECONDS_A_TURN
        while (start := time.perf_counter()) < end:
            engine(*inputs)
            torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def table(rows: Sequence[Row], peers: Sequence[str]) -> str:
    modes = [each for each in peers if each != "eager"]
    head = [
        "Network",
        "Dtype",
        "Batch",
        "samewise",
        *peers,
        "Eager over ours",
        "Better mode over ours",
        "Error (eager's)",
    ]
    lines = [[*head, "First result"], ["---", "---", *["--:"] * (len(head) - 1)]]
    for row in sorted(rows, key=lambda row: (row.batch, row.dtype != "float32")):
        ours = row.seconds["samewise"]
        rivals = row.seconds.get("eager"), min((row.seconds[each] for each in modes), default=None)
        cells = [f"{seconds * 1e3:.3f} ms" for seconds in row.seconds.values()]
        cells += [f"{each / ours:.2f}" if each else "" for each in rivals]
        cells += ["{:.0e} ({:.0e})".format(*row.errors), f"{row.first_result:.1f} s"]
        lines.append([row.network, row.dtype, str(row.batch), *cells])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmark.gpu", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument(
        "--dtypes", nargs="+", choices=("float32", "float16", "bfloat16"), default=("float32", "bfloat16")
    )
    parser.add_argument("--batches", nargs="+", type=int, default=(1, 32))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="eager, and modes of torch.compile")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no NVIDIA GPU")
    contests, processes = (
        list(itertools.product(options.networks, options.dtypes)),
        multiprocessing.get_context("spawn"),
    )
    with tempfile.TemporaryDirectory() as folder, processes.Manager() as manager:
        # The first result is timed with empty caches, the driver's too.
        os.environ.update(SAMEWISE_CACHE_DIR=folder, CUDA_CACHE_PATH=folder, TORCHINDUCTOR_COMPILE_THREADS="1")
        shared = options.batches, options.peers, manager.Barrier(len(contests)), manager.Lock()
        with ProcessPoolExecutor(len(contests), processes) as pool:
            futures = [pool.submit(_contest, *contest, *shared) for contest in contests]
    # One failure breaks the barrier for all the others.
    futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
    rows = [row for future in futures for row in future.result()]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n\n{table(rows, options.peers)}")


if __name__ == "__main__":
    main()
