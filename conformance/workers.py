"""Runs trials in other processes, so that a crash or a hang costs one verdict and not the run."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import time
import traceback
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, wait

from conformance.calls import Call
from conformance.judge import judge
from conformance.verdicts import Effort, Status, Trial, Verdict

# Machine code stays mapped for the life of a process.
_TRIALS_IN_A_LIFE = 100


class _Progress(ctypes.Structure):
    """Shared memory, which outlives a worker's crash."""

    _fields_ = (("since", ctypes.c_double), ("in_eager", ctypes.c_bool), ("call", ctypes.c_char * 512))


def run(trials: Iterable[Trial], effort: Effort, jobs: int, patience: float) -> Iterator[Verdict]:
    """Verdicts as they arrive. One call, with its compilation, may take `patience` seconds."""
    waiting = deque((trial, frozenset[str]()) for trial in trials)
    busy: list[_Worker] = []
    idle: list[_Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(effort))
                busy[-1].begin(*waiting.popleft())
            ready = wait([worker.pipe for worker in busy], timeout=1)
            for worker in [worker for worker in busy if worker.pipe in ready or worker.silence > patience]:
                busy.remove(worker)
                verdict = worker.answer() if worker.pipe in ready else None
                # A wrong kernel may have damaged the heap, and the next trial would take the blame.
                if verdict and verdict.status != Status.WRONG and worker.served < _TRIALS_IN_A_LIFE:
                    idle.append(worker)
                else:
                    worker.stop()
                if verdict is None:
                    call = worker.progress.call.decode(errors="replace")
                    label = call.partition(":")[0]
                    if worker.progress.in_eager and label not in worker.fatal_to_eager:
                        waiting.appendleft((worker.trial, worker.fatal_to_eager | {label}))
                        continue
                    reason = worker.cause_of_death() if worker.pipe in ready else f"hangs for {patience:g} s"
                    verdict = Verdict(worker.trial, effort, Status.WRONG, call, reason)
                yield verdict
    finally:
        for worker in busy + idle:
            worker.stop()


class _Worker:
    def __init__(self, effort: Effort) -> None:
        # A forked worker starts with the operator database loaded, which takes many seconds. CUDA survives no fork.
        processes = multiprocessing.get_context("fork" if effort.device == "cpu" else "spawn")
        self.progress = processes.RawValue(_Progress)
        self.pipe, theirs = processes.Pipe()
        self._process = processes.Process(target=_serve, args=(theirs, self.pipe, self.progress, effort), daemon=True)
        self._process.start()
        theirs.close()
        self.served = 0

    @property
    def silence(self) -> float:
        return time.monotonic() - self.progress.since

    def begin(self, trial: Trial, fatal_to_eager: frozenset[str]) -> None:
        self.trial, self.fatal_to_eager = trial, fatal_to_eager
        self.served += 1
        self.progress.since, self.progress.in_eager, self.progress.call = time.monotonic(), False, b"drawing samples"
        self.pipe.send((trial, fatal_to_eager))

    def answer(self) -> Verdict | None:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            return None

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()

    def cause_of_death(self) -> str:
        code = self._process.exitcode or 0
        return f"kills the process with {signal.Signals(-code).name if code < 0 else f'status {code}'}"


def _serve(pipe: Connection, parents_end: Connection, progress: _Progress, effort: Effort) -> None:
    # With the parent's end closed here, the parent's death ends this process too.
    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    # LAPACK reports bad arguments on standard output, in the middle of the report.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def announce(call: Call, in_eager: bool) -> None:
        progress.since, progress.in_eager = time.monotonic(), in_eager
        if in_eager:
            progress.call = str(call).encode()[:511]

    while True:
        try:
            trial, fatal_to_eager = pipe.recv()
        except EOFError:
            return
        try:
            verdict = judge(trial, effort, announce, fatal_to_eager)
        except Exception:
            reason = f"cannot be judged: {traceback.format_exc(limit=-2)}"
            verdict = Verdict(trial, effort, Status.WRONG, progress.call.decode(errors="replace"), reason)
        pipe.send(verdict)
