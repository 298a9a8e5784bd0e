"""Tries every model that has no result yet, and writes the table."""

from __future__ import annotations

import argparse
import dataclasses
import json
import multiprocessing
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

from samewise.codegen.targets import target_to_run
from samewise.options import read_options
from samewise.runtime.engine import Engine
from zoo import table, trial
from zoo.trial import Result

# A process takes seconds to import the libraries, and gives back all its memory when it ends.
_BATCH = 12


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m zoo", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the models whose name has one of these, as in timm/ or rcnn")
    parser.add_argument("--no-timing", action="store_true", help="only compare with eager, on small inputs")
    parser.add_argument("--seconds", type=float, default=0.3, help="how long to time each contestant (default: 0.3)")
    parser.add_argument("--again", choices=["all", "failed"], help="try these again, though they have a result")
    parser.add_argument("--results", type=Path, default=Path(".zoo"), help="the folder of results (default: .zoo)")
    parser.add_argument("--table", type=Path, help="where to write the table (default: beside the results)")
    options = parser.parse_args()
    everything = [f"{group}/{name}" for group, module in trial.GROUPS.items() for name in module.names()]
    names = [name for name in everything if not options.words or any(word in name for word in options.words)]
    if not names:
        parser.error(f"no model's name has {' or '.join(options.words)} in it")

    options.results.mkdir(parents=True, exist_ok=True)
    log = options.results / ("untimed.jsonl" if options.no_timing else "timed.jsonl")
    known = _read(log)
    kept = {name for name, result in known.items() if result.verdict == "same" or options.again is None}
    waiting = [name for name in names if name not in kept or options.again == "all"]
    while waiting:
        _run_batch(waiting, 0 if options.no_timing else options.seconds, log)

    known = _read(log)
    setting = (
        f"Written by `make zoo` with PyTorch {torch.__version__}, on {platform.machine()} "
        f"({target_to_run(read_options().target).name}, threads: {Engine(read_options()).threads})."
    )
    page = table.page([known[name] for name in everything if name in known], setting)
    (options.table or log.with_suffix(".md")).write_text(page)
    print(*table.summary([known[name] for name in names]), sep="\n")
    return int(any(known[name].verdict in ("wrong", "broken") for name in names))


def _read(log: Path) -> dict[str, Result]:
    lines = log.read_text().splitlines() if log.exists() else []
    return {result.name: result for result in (Result(**json.loads(line)) for line in lines)}


def _run_batch(waiting: list[str], seconds: float, log: Path) -> None:
    """Takes models off `waiting`, until the batch is full or its process dies."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for name in waiting[:_BATCH]:
            is_dead = False
            try:
                result = process.submit(trial.run, name, seconds).result()
            except BrokenProcessPool:
                result, is_dead = Result(name, "wrong", "its process died"), True
            waiting.remove(name)
            with log.open("a") as file:
                file.write(json.dumps(dataclasses.asdict(result)) + "\n")
            gain = f"{result.eager / result.ours:.2f}x" if result.eager and result.ours else ""
            print(f"{name}: {result.verdict} {gain} {result.note}", flush=True)
            if is_dead:
                return


if __name__ == "__main__":
    sys.exit(main())
