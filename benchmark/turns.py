"""Races whole programs, each in a process of its own, which may be another environment's. They take turns."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Figures = dict[str, Any]
# From a folder of its own to what it knows once it is ready, and a function that takes a turn.
Prepare = Callable[[str], tuple[Figures, Callable[[], Figures]]]


def serve(prepare: Prepare) -> None:
    """The life of one contestant, which starts with an empty cache."""
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SAMEWISE_CACHE_DIR"] = folder
        try:
            facts, turn = prepare(folder)
        except Exception as error:
            print(json.dumps({"failed": f"{type(error).__name__}: {error}"[:200]}), file=channel)
            return
        print(json.dumps(facts), file=channel)
        for _ in sys.stdin:
            print(json.dumps(turn()), file=channel)


def race(commands: Mapping[str, Sequence[str]], turns: int) -> dict[str, Figures]:
    """For each command, which calls `serve`: its facts, and the median of each figure of its turns."""
    results, running = {}, {}
    for name, command in commands.items():
        print(f"preparing {name}", file=sys.stderr)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, text=True, **pipes)
        results[name] = json.loads(process.stdout.readline() or '{"failed": "its process died"}')
        running[name] = process
    taken: dict[str, list[Figures]] = {name: [] for name in running if "failed" not in results[name]}
    for _ in range(turns):
        for name, figures in taken.items():
            time.sleep(0.25)  # The last contestant's threads are still spinning.
            print(file=running[name].stdin, flush=True)
            figures.append(json.loads(running[name].stdout.readline()))
    for process in running.values():
        process.communicate()
    for name, figures in taken.items():
        results[name] |= {key: statistics.median(each[key] for each in figures) for key in figures[0]}
    return results


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
