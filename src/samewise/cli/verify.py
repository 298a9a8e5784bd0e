"""Find inputs on which an engine differs from eager PyTorch.

The exit status is 0 if it is the same, 1 if there are findings, and 2 if the comparison could not run.
"""

from __future__ import annotations

import argparse
import importlib.util
import re
import runpy
import sys
from pathlib import Path
from typing import Any

import samewise
from samewise.cli.models import add_model_arguments, load_source
from samewise.cli.reporting import CommandError, Report
from samewise.system.progress import progress
from samewise.verifying import ENGINES

EXAMPLES = """\
samewise verify model.py:build --engine onnxruntime --html report.html
samewise verify timm:resnet18 --engine openvino --size 'x.shape[0]=1' --size 'x.shape[2]=32:512'
samewise verify model.py:build --engine my_engine.py:convert --budget 10
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--engine", default="samewise", help=f"{', '.join(ENGINES)}, or file.py:function (default: samewise)")
    add("--size", action="append", default=[], type=_size, metavar="AXIS=N[:N]", help="fix or bound an axis; repeat it")
    add("--budget", type=float, default=60, metavar="SECONDS", help="how long to search (default: 60)")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="when the engine counts as hung (default: 300)")
    add("--seed", type=int, default=0, metavar="N", help="for the inputs' values and random weights (default: 0)")
    add("--html", type=Path, metavar="FILE", help="also write the report as a page, with a map of sizes")
    add("--scripts", default="samewise-findings", metavar="FOLDER", help="for reproductions (default: %(default)s)")
    parser.set_defaults(error_status=2)


def run(options: argparse.Namespace) -> Report:
    if options.html and (options.html.is_dir() or not options.html.parent.is_dir()):
        raise CommandError(f"--html must name a file in a folder that exists, and not {options.html}")
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch").manual_seed(options.seed)
    engine, source = _engine(options.engine), load_source(options)
    with progress(f"verifying {options.engine}"):
        report = samewise.verify(
            source.model,
            source.args,
            example_kwargs=source.kwargs,
            engine=engine,
            sizes=dict(options.size),
            budget=options.budget,
            timeout=options.timeout,
            seed=options.seed,
            scripts=options.scripts,
        )
    if options.html:
        try:
            options.html.write_text(report.html(), encoding="utf-8", errors="replace")
        except OSError as error:
            return Report(f"{report}\n\nThe page could not be written: {error}", report.as_dict(), 2)
    return Report(str(report), report.as_dict(), 0 if report.ok else 1)


def _size(text: str) -> tuple[str, tuple[int, int]]:
    match = re.fullmatch(r"(.+)=(\d+)(?::(\d+))?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} must be like 'x.shape[0]=1' or 'x.shape[2]=32:512'")
    return match[1], (int(match[2]), int(match[3] or match[2]))


def _engine(name: str) -> Any:
    if name in ENGINES:
        return name
    if ".py:" not in name:
        raise CommandError(f"--engine must be one of {', '.join(ENGINES)}, or file.py:function, and not {name!r}")
    file, _, function = name.rpartition(":")
    sys.path.insert(0, str(Path(file).resolve(strict=True).parent))
    found = runpy.run_path(file).get(function)
    if not callable(found):
        raise CommandError(f"{file} has no function {function}")
    return found
