"""Races samewise against its peers, and prints Markdown. Exits with 1 if samewise fails or differs from eager.

  python -m benchmark [WORKLOAD...]      a model, model@size (resnet50@16x224x224, bert@4x384), `extra` or `all`
  python -m benchmark scaling [PART...]  threads, sizes, attention, overhead
  python -m benchmark precision [WORKLOAD...]  time against error, on pretrained models: real-resnet50 and others
  python -m benchmark NAME [--help]      one of: audio costs generation growth loading sentences

A time is the median over all turns. The first result is timed from the model, with an empty cache, and includes any
export. Memory is what an engine adds to a process that already holds PyTorch and the model.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from benchmark import machine, pretrained, scaling, tables, tradeoffs, workloads
from benchmark.chart import chart
from benchmark.engines import ENGINES, IN_FLOAT32, LOWERING
from benchmark.race import race
from benchmark.results import Entry, Results

_GROUPS = {"extra": workloads.EXTRA, "all": workloads.STANDARD + workloads.EXTRA}
# Modules that are programs of their own.
_OTHERS = ("audio", "costs", "generation", "growth", "loading", "sentences")
_PACKAGES = ("samewise", "torch", "onnxruntime", "openvino", "lightgbm", "tl2cgen")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmark", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(workloads.STANDARD)}")
    add("--engines", type=lambda text: text.split(","), help=f"some of {','.join(ENGINES)}")
    add("--threads", type=int, default=machine.cores(), help="default: all cores")
    add("--turns", type=int, default=5, help="for each engine")
    add("--json", type=Path, metavar="FILE", help="write the results")
    add("--from", type=Path, metavar="FILE", dest="source", help="read results, and measure nothing")
    add("--chart", type=Path, metavar="FILE.svg")
    return parser


def _measure(names: list[str], engines: Iterable[str], options: argparse.Namespace) -> Results:
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    versions = {name: installed[name] for name in _PACKAGES if name in installed}
    results = Results(machine.processor(), options.threads, 0, versions, ())
    for name in names:
        print(f"racing {name}", file=sys.stderr)
        # Other work on the machine can only lower the peak, so the best of several measurements is the truest.
        peak = max(results.peak_flops, machine.peak_flops(options.threads))
        finished = race(name, [Entry(engine, options.threads) for engine in engines], options.turns)
        results = dataclasses.replace(results, peak_flops=peak, races=(*results.races, finished))
        if options.json:
            results.write(options.json)
    return results


def _trade_precision(names: list[str], options: argparse.Namespace) -> int:
    results = Results.read(options.source) if options.source else _measure(names, options.engines or LOWERING, options)
    faults = list(tradeoffs.faults(results))
    heading = f"{results.processor}, {results.threads} threads."
    print(heading, tradeoffs.times(results), tradeoffs.leads(results), *(fault for _, fault in faults), sep="\n\n")
    if options.chart:
        options.chart.write_text(tradeoffs.chart(results), encoding="utf-8")
    return int(any(entry.is_ours for entry, _ in faults))


def main() -> int:
    if sys.argv[1:] and sys.argv[1] in _OTHERS:
        os.execv(sys.executable, [sys.executable, "-m", f"benchmark.{sys.argv[1]}", *sys.argv[2:]])
    parser = _parser()
    options = parser.parse_args()
    engines = LOWERING if options.names[:1] == ["precision"] else IN_FLOAT32
    if not set(options.engines or ()) <= set(engines):
        parser.error(f"the engines are {','.join(engines)}")
    if min(options.threads, options.turns) < 1:
        parser.error("--threads and --turns must be at least 1")
    if options.names[:1] == ["scaling"]:
        parts = options.names[1:] or scaling.PARTS
        if not set(parts) <= set(scaling.PARTS) or options.json or options.source or options.chart:
            parser.error(f"scaling takes some of {' '.join(scaling.PARTS)}, and neither reads nor writes files")
        for part in parts:
            print(scaling.measure(part, options.engines or ["samewise"], options.threads, options.turns), end="\n\n")
        return 0
    if engines is LOWERING:
        if not set(names := options.names[1:] or list(pretrained.BUILDERS)) <= set(pretrained.BUILDERS):
            parser.error(f"precision takes some of {' '.join(pretrained.BUILDERS)}")
        return _trade_precision(names, options)

    names = [name for word in options.names or workloads.STANDARD for name in _GROUPS.get(word, [word])]
    try:
        for name in names:
            workloads.parse(name)
    except ValueError as error:
        parser.error(str(error))
    results = Results.read(options.source) if options.source else _measure(names, options.engines or engines, options)
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    heading = f"{tables.conditions(results)}.\n{versions}."
    print(heading, tables.details(results), tables.summary(results), *tables.failures(results.races), sep="\n\n")
    if options.chart:
        options.chart.write_text(chart(results), encoding="utf-8")
    return int(any(entry.is_ours and not entry.placed for one in results.races for entry in one.entries))


if __name__ == "__main__":
    sys.exit(main())
