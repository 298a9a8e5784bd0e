"""Finds the graph of a long trace in the cache, if any process has lowered just that trace before."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import io
import pickle
from collections.abc import Callable
from typing import Any

from samewise.ir.graph import Graph
from samewise.ir.trace import Named, Step, Trace
from samewise.system.memo import remembered

# A shorter trace is compiled in a fraction of a second, and programs make many of them.
FEWEST_STEPS = 100


def recalled(trace: Trace, settings: object, lower: Callable[[], Graph], is_kept: Callable[[Graph], bool]) -> Graph:
    """`lower()`, which the trace and the `settings` must settle. Those are plain data."""
    if len(trace.steps) < FEWEST_STEPS or any(map(_holds_an_object, trace.steps)):
        return lower()
    file = io.BytesIO()
    _Describer(file).dump((trace, settings))
    return remembered(
        f"trace {hashlib.sha256(file.getbuffer()).hexdigest()}",
        (),
        lambda: graph.named() if is_kept(graph := lower()) else graph,
        lambda graph: graph.name is not None,
    )


def _holds_an_object(step: Step) -> bool:
    """Such as a sparse weight, which means nothing to another process."""
    return any(
        isinstance(each, Named) and each.kind == "object" for each in (*step.arguments, *dict(step.keywords).values())
    )


class _Describer(pickle.Pickler):
    """Writes the same data as the same bytes, whichever objects it shares. 1 is not 1.0 here, nor is 0.0 -0.0."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True

    def reducer_override(self, item: Any) -> Any:
        kind: type = type(item)
        names = _fields_of(kind)
        return NotImplemented if names is None else (kind, tuple([getattr(item, name) for name in names]))


@functools.cache
def _fields_of(kind: type) -> list[str] | None:
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None
