"""One engine in a process of its own, so that its threads and its memory are not mistaken for another's."""

from __future__ import annotations

import dataclasses
import gc
import os
import statistics
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmark import memory
from benchmark.engines import ENGINES, Run
from benchmark.results import Entry
from benchmark.workloads import Workload

_TURN_SECONDS = 0.4
_LEAST_CALLS = 2


def compete(pipe: Connection, entry: Entry, workload_file: Path, folder: Path) -> None:
    """Prepares the engine, then takes a turn whenever asked. After each, it sends the entry as it then stands."""
    os.setpgrp()
    folder.mkdir()
    os.environ.update(SAMEWISE_CACHE_DIR=str(folder), TORCHINDUCTOR_CACHE_DIR=str(folder))
    warnings.simplefilter("ignore")
    # The peers print pages of progress, some of it from C++.
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    torch.set_num_threads(entry.threads)
    torch.set_grad_enabled(False)
    try:
        workload, expected, judged = torch.load(workload_file, weights_only=False)
        memory.reset_peak()
        baseline = memory.peak_bytes()

        start = time.perf_counter()
        run = ENGINES[entry.engine].prepare(workload, entry.threads, folder)
        result = run()
        entry = dataclasses.replace(
            entry,
            first_result_seconds=time.perf_counter() - start,
            peak_bytes=memory.peak_bytes() - baseline,
            error=float(
                (torch.as_tensor(result).reshape(expected.shape) - expected).abs().max() / expected.abs().max()
            ),
        )
        entry = dataclasses.replace(entry, rms=rms_error(run, workload, judged)) if judged else entry
        del result
        gc.collect()
        memory.reset_peak()
        pipe.send(entry)

        durations: list[float] = []
        while pipe.recv():
            durations += (turn := _turn(run))
            entry = dataclasses.replace(entry, turns=[*entry.turns, statistics.median(turn)])
            running = max(0, memory.peak_bytes() - baseline)
            seconds, peak = statistics.median(durations), max(running, entry.peak_bytes)
            pipe.send(dataclasses.replace(entry, seconds=seconds, running_bytes=running, peak_bytes=peak))
    except Exception as error:
        pipe.send(dataclasses.replace(entry, failure=f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"))


def rms_error(run: Run, workload: Workload, expected: list[torch.Tensor]) -> float:
    """Every engine reads the workload's own inputs, so each judged call is copied there."""
    results = []
    for call in workload.judged:
        for place, x in zip(workload.inputs, call, strict=True):
            place.copy_(x)
        results.append(torch.as_tensor(run()).clone())
    return float((torch.stack(results) - torch.stack(expected)).norm() / torch.stack(expected).norm())


def _turn(run: Run) -> list[float]:
    run()  # The caches hold the last contestant's data.
    durations: list[float] = []
    deadline = time.perf_counter() + _TURN_SECONDS
    while len(durations) < _LEAST_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        durations.append(time.perf_counter() - start)
    return durations
