"""Runs the cases in `cases/`, and a seeded slice of `make conformance`.

A case is a public function that returns (model, calls), where the first call is the example. Nothing may fall back
to PyTorch, unless the case's file sets MAY_FALL_BACK. A function among the calls changes the model. A case that takes
an argument is given `compile`, and checks itself.
"""

import inspect
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import samewise
from conformance.report import read_document
from conformance.verdicts import Journal, Status
from sameness import assert_same_as_eager

_ROOT = Path(__file__).parent.parent


def cases():
    return [
        pytest.param(value, id=f"{file.stem}.{name}")
        for file in sorted((Path(__file__).parent / "cases").glob("*.py"))
        for name, value in runpy.run_path(str(file), run_name=file.stem).items()
        if inspect.isfunction(value) and value.__module__ == file.stem and not name.startswith("_")
    ]


def assert_case_is_the_same(case, target=None):
    def build():
        torch.manual_seed(0)
        with torch.no_grad():
            return case()

    def compile(model, *example, fallback=False):
        return samewise.compile(model, example, fallback=fallback, target=target)

    if inspect.signature(case).parameters:
        with torch.no_grad():
            case(compile)
        return
    (reference, reference_calls), (model, calls) = build(), build()
    may_fall_back = case.__globals__.get("MAY_FALL_BACK", False)
    assert_same_as_eager(
        model, *calls, reference=reference, reference_calls=reference_calls, fallback=may_fall_back, target=target
    )


def assert_slice_conforms(folder, trials, *options, lacks=()):
    """The table is the CPU's. `lacks` has the reasons for which another device is documented to fall back."""
    # In a process of its own, because importing the samples changes PyTorch's global settings.
    options = [f"--slice={trials}", "--samples=3", "--jobs=1", f"--folder={folder}", *options]
    run = subprocess.run(
        [sys.executable, "-m", "conformance", *options],
        cwd=_ROOT,
        capture_output=True,
        text=True,
    )
    verdicts = Journal(folder).verdicts.values()
    wrong = [f"{one.trial}, {one.call}: {one.reason}" for one in verdicts if one.status == Status.WRONG]
    assert not wrong, "\n".join(wrong)
    assert run.returncode == 0, run.stderr
    # A compiler that refused everything would never be wrong.
    release, table = read_document((_ROOT / "docs" / "operators.md").read_text())
    promised = [one for one in verdicts if table.get((one.trial.entry, one.trial.dtype)) == "same"]
    refused = [one for one in promised if one.status == Status.REFUSED]
    lost = [f"{one.trial}: {one.reason}" for one in refused if not any(reason in one.reason for reason in lacks)]
    # Another release of PyTorch has some other samples, and reaches some other operators.
    assert len(promised) > trials / 2
    assert len(lost) <= (0 if torch.__version__.partition("+")[0] == release else trials // 20), "\n".join(lost)
