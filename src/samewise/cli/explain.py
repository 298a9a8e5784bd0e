"""Show the sizes that a model accepts, its results' shapes, its guards and fallbacks, and what was fused.

A model that is not saved is shown with the variants that `samewise compile` would save.
"""

from __future__ import annotations

import argparse

from samewise.api.compiled import CompiledModel
from samewise.cli.models import add_model_arguments, compile_source, is_saved, load_saved, load_source
from samewise.cli.reporting import CommandError, Report
from samewise.errors import CompileError
from samewise.inspection.explaining import Explanation, explain
from samewise.saving.loaded import SavedModel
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
        explanation = _as_saved(model) or model.explain()
    return Report(str(explanation), explanation.as_dict())


def _as_saved(model: CompiledModel) -> Explanation | None:
    """None if it is saved already, or cannot be."""
    if isinstance(model._model, SavedModel):
        return None
    from samewise.saving.exploring import explored

    try:
        return explain(explored(model._model).variants, model.fallbacks)
    except CompileError:
        return None
