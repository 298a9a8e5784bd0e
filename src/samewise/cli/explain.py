"""Show the sizes that a model accepts, its results' shapes, its guards and fallbacks, and what was fused."""

from __future__ import annotations

import argparse

from samewise.cli.models import add_model_arguments, compile_source, is_saved, load_saved, load_source
from samewise.cli.reporting import CommandError, Report
from samewise.system.progress import progress

EXAMPLES = """\
samewise explain model.samewise
samewise explain model.py:build --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, may_be_saved=True)


def run(options: argparse.Namespace) -> Report:
    if is_saved(options.model) and options.input:
        raise CommandError("a saved model has its example already, and takes no --input here")
    model = load_saved(options.model) if is_saved(options.model) else compile_source(load_source(options))
    with progress("generating code"):
        explanation = model.explain()
    return Report(str(explanation), explanation.as_dict())
