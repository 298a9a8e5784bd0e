"""Races engines on one workload. They take turns, so that a change in the machine's load falls on all alike."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmark import workloads
from benchmark.contestant import compete
from benchmark.engines import ENGINES
from benchmark.results import Entry, Race

_PROCESSES = multiprocessing.get_context("spawn")
_PATIENCE_SECONDS = 600
_FAREWELL_SECONDS = 10

# Thread pools spin for up to 200 ms before they sleep.
_PAUSE_SECONDS = 0.25

# OpenVINO sends nothing where CI is set.
_NO_TELEMETRY = {"CI": "true", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def race(name: str, entries: Sequence[Entry], turns: int) -> Race:
    """Fills in `entries`, which name an engine and a number of threads."""
    os.environ.update(_NO_TELEMETRY)
    is_forest = name.partition("@")[0] == "forest"
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        file = Path(folder) / "workload.pt"
        flops = _save(name, file)
        lanes = []
        for number, entry in enumerate(entries):
            if is_forest or not ENGINES[entry.engine].forest_only:
                lanes.append(_Lane(entry))
                cleanup.callback(lanes[-1].close)
                lanes[-1].prepare(file, Path(folder) / str(number))
        for _ in range(turns):
            for lane in lanes:
                lane.take_turn()
        return Race(name, flops, tuple(lane.entry for lane in lanes))


def _save(name: str, file: Path) -> int:
    workload = workloads.build(name)
    expected, flops = workloads.run_and_count(workload)
    with torch.no_grad():
        judged = [workload.model(*call) for call in workload.judged]
    torch.save((workload, expected, judged), file)
    return flops


class _Lane:
    """A contestant's process, seen from outside."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._process: multiprocessing.process.BaseProcess | None = None

    def prepare(self, workload_file: Path, folder: Path) -> None:
        if missing := ENGINES[self.entry.engine].missing:
            self._fail(f"not installed: pip install {' '.join(missing)}")
            return
        self._pipe, theirs = _PROCESSES.Pipe()
        self._process = _PROCESSES.Process(target=compete, args=(theirs, self.entry, workload_file, folder))
        self._process.start()
        theirs.close()
        self._listen()

    def take_turn(self) -> None:
        if not self.entry.failure:
            time.sleep(_PAUSE_SECONDS)
            with contextlib.suppress(ConnectionError):  # Listening reports a death.
                self._pipe.send(True)
            self._listen()

    def close(self) -> None:
        if self._process is not None and self._process.pid is not None:
            with contextlib.suppress(ConnectionError):
                self._pipe.send(False)
            self._process.join(_FAREWELL_SECONDS)
            # Its group includes the C compilers that a peer may have started.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
            self._process = None

    def _listen(self) -> None:
        try:
            if self._pipe.poll(_PATIENCE_SECONDS):
                self.entry = self._pipe.recv()
            else:
                self._fail(f"no result in {_PATIENCE_SECONDS} s")
        except (EOFError, ConnectionError):
            self._fail("its process died")

    def _fail(self, reason: str) -> None:
        self.entry = dataclasses.replace(self.entry, failure=reason)
        self.close()
