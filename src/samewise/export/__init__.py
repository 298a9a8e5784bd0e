"""A saved model -> an object file, a header and the weights, for hosts that have no Python."""

from __future__ import annotations

import re
from collections.abc import Sequence

from samewise.codegen.builder import module
from samewise.codegen.targets import Target
from samewise.compiler.planner import planner_text
from samewise.export.entry import entry_functions
from samewise.export.header import header_text
from samewise.export.linking import object_file
from samewise.export.programs import paths_of
from samewise.export.weights import Weights
from samewise.runtime.variant import Recording


def export_c(recordings: Sequence[Recording], name: str, target: Target) -> dict[str, list[bytes | memoryview]]:
    """The contents of each file, by its name. Raises `CompileError` for a model that C's interface cannot express."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name.lower() == "samewise":
        raise ValueError(f"the name must be an identifier of C, other than samewise, and {name!r} is not")
    paths, weights = paths_of(recordings, target), Weights()
    public, private = entry_functions(name, paths, weights, target)
    programs = [program for path in paths for program in path.programs]
    kernels = dict.fromkeys(
        kernel.text for program in programs for each in program.segments() for kernel in each.kernels
    )
    texts = [module(*public, *private), planner_text(target), *kernels]
    return {
        f"{name}.weights": weights.pieces,
        f"{name}.o": [object_file(texts, [function.name for function in public], target)],
        f"{name}.h": [header_text(name, paths, target).encode()],
    }
