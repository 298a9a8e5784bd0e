"""Compares samewise with eager PyTorch on PyTorch's own operator samples. Exits with 1 if any entry is wrong.

Verdicts are kept, and a trial that has one is not run again unless --fresh or --redo says so.
"""

from __future__ import annotations

import argparse
import fnmatch
import gc
import os
import random
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from conformance import report
from conformance.verdicts import DTYPES, FORMS, Effort, Journal, Status, Trial

_ROOT = Path(__file__).parent.parent


def _some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = list(choices) if text == "all" else text.split(",")
        if not set(chosen) <= set(choices):
            raise argparse.ArgumentTypeError(f"expected `all`, or some of {','.join(choices)}")
        return chosen

    return parse


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("expected at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m conformance", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="entries or patterns, with or without `nn.functional.`: add 'conv*' (default: all)")
    add("--dtypes", type=_some_of(DTYPES), default=DTYPES, help="separated by commas (default: all)")
    add("--forms", type=_some_of(FORMS), default=["function"], help="function (the default), inplace, out, or all")
    add("--samples", type=_positive, metavar="N", help="a seeded choice of N samples of each entry (default: all)")
    add("--slice", type=_positive, metavar="N", help="a seeded choice of N trials, each one entry in one dtype")
    add("--harsh", action="store_true", help="also call with sizes that do not fit, NaN, infinity and bad indices")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where the samples lie, and eager runs")
    add("--seed", type=int, default=0)
    add("--fresh", action="store_true", help="run again whatever has a verdict")
    add("--redo", type=_some_of([status.value for status in Status]), default=[], help="such as wrong,refused")
    add("--report", action="store_true", help="run nothing, and print the verdicts that there are")
    add("--table", action="store_true", help="write docs/operators.md from all verdicts that there are")
    add("--jobs", type=_positive, default=os.cpu_count(), help="worker processes")
    add("--patience", type=float, default=120, metavar="SECONDS", help="a call that takes longer has hung")
    add("--folder", type=Path, default=_ROOT / ".conformance", help="for verdicts and machine code")
    return parser


def _matches(name: str, pattern: str) -> bool:
    """`div` also matches its variants, such as `div.floor_rounding`."""
    spellings = (name, name.removeprefix("nn.functional."))
    return any(fnmatch.fnmatchcase(text, pattern + suffix) for text in spellings for suffix in ("", ".*"))


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    os.environ.setdefault("SAMEWISE_CACHE_DIR", str(options.folder / "cache"))
    # The workers fill the cores, and OpenMP's threads do not survive a fork.
    os.environ.setdefault("SAMEWISE_THREADS", "1")
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # With TF32, the order of a sum shows in the third digit.
    warnings.simplefilter("ignore")
    # Some operators warn from C++, where Python's filters do not reach.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Some releases of PyTorch's test package parse the command line when they are imported.
    del sys.argv[1:]
    import torch

    from conformance import entries, workers

    # A collection in a worker would otherwise copy every page that it shares with this process.
    gc.freeze()

    for pattern in options.names:
        if not any(_matches(name, pattern) for name in entries.NAMES):
            parser.error(f"no entry matches {pattern!r}")
    names = [name for name in entries.NAMES if any(_matches(name, pattern) for pattern in options.names or "*")]
    trials = [Trial(name, dtype, form) for dtype in options.dtypes for name in names for form in options.forms]
    trials = list(filter(entries.exists, trials))
    if options.slice:
        trials = random.Random(options.seed).sample(trials, min(options.slice, len(trials)))

    journal = Journal(options.folder)
    effort = Effort(options.samples, options.harsh, options.seed, options.device)

    def is_due(trial: Trial) -> bool:
        known = journal.verdicts.get(trial)
        return options.fresh or known is None or known.status.value in options.redo or not known.effort.covers(effort)

    due = [] if options.report else list(filter(is_due, trials))
    try:
        for done, verdict in enumerate(workers.run(due, effort, options.jobs, options.patience), 1):
            journal.add(verdict)
            if done % 100 == 0:
                print(f"{done} of {len(due)}: {verdict.trial}", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted. The same command without --fresh goes on from here.", file=sys.stderr)
        return 130

    verdicts = [journal.verdicts[trial] for trial in trials if trial in journal.verdicts]
    print(*report.findings(verdicts), "", *report.totals(verdicts), sep="\n")
    if options.table:
        (_ROOT / "docs").mkdir(exist_ok=True)
        page = report.document(list(journal.verdicts.values()), torch.__version__.partition("+")[0])
        (_ROOT / "docs" / "operators.md").write_text(page)
    return int(any(verdict.status == Status.WRONG for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
