"""`--tolerance` and `--calibration`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from samewise.cli.calls import call_with, recordings_of
from samewise.cli.files import files_in, read_arrays
from samewise.cli.fitting import fitted
from samewise.cli.models import Source, compile_source
from samewise.cli.reporting import CommandError
from samewise.options import read_options


def add_tolerance_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance", type=float, metavar="T", help="lower precision while the relative error stays within T, as 0.01"
    )
    parser.add_argument(
        "--calibration",
        nargs="+",
        action="extend",
        default=[],
        type=Path,
        metavar="FILE",
        help="inputs to measure that error on: a file for each call, as for `samewise run`, or folders of them",
    )


def require_valid_tolerance(options: argparse.Namespace) -> None:
    if options.calibration and options.tolerance is None:
        raise CommandError("--calibration serves a tolerance: add one, as in --tolerance 0.01")
    try:
        read_options(tolerance=options.tolerance)
    except ValueError as error:
        raise CommandError(str(error)) from None


def tolerance_settings(source: Source, options: argparse.Namespace, **settings: Any) -> dict[str, Any]:
    """The `settings` of `samewise.compile`, with those that the two options stand for."""
    if not options.calibration:
        return {**settings, "tolerance": options.tolerance}
    from samewise.precision.samples import MOST_SAMPLES, Sample

    paths = list(dict.fromkeys(path for each in options.calibration for path in files_in(each)))[:MOST_SAMPLES]
    # Only a trace knows the names and the dtypes of the model's inputs.
    plain, samples = compile_source(source, **settings), []
    for path in paths:
        try:
            samples.append(Sample(*call_with(plain, fitted(recordings_of(plain), read_arrays(path), True)[0])))
        except CommandError as refusal:
            raise CommandError(f"cannot calibrate on {path}: {refusal}") from None
    return {**settings, "tolerance": options.tolerance, "calibration": samples}
