"""Tells from one trace whether a model's Python will take many paths."""

from __future__ import annotations

from samewise.errors import Origin, Unsupported
from samewise.ir.dtypes import INDEX
from samewise.ir.graph import Condition, Failure, Graph, Read, TorchCall
from samewise.ir.rewriting import symbols
from samewise.ir.trace import Step
from samewise.runtime.variant import Recording, lower_recording

# A longer trace takes seconds to compile, which is too much to spend on learning that a count does vary.
_LONG_TRACE = 300


def pinned_count(recording: Recording) -> Origin | None:
    """Where a long trace holds for just one value of an integer that comes from the data, as a loop over hits does."""
    trace = recording.trace
    first_read = next((k for k, step in enumerate(trace.steps) if _may_read(step.operator)), len(trace.steps))
    suspects = [k for k, step in enumerate(trace.steps) if k > first_read and _may_pin(step)]
    if len(trace.steps) <= _LONG_TRACE or not suspects:
        return None
    # What follows the first such count is often the unrolled loop, which is slow to lower.
    for last in dict.fromkeys((suspects[0], suspects[min(len(suspects) - 1, 20)], suspects[-1])):
        try:
            graph = lower_recording(recording, stop=last + 1)
        except Unsupported:
            return None
        counts = {node.symbol for node in graph.nodes if isinstance(node, Read) and node.symbol.dtype is INDEX}
        for node in (node for node in graph.nodes if isinstance(node, Condition) and node.reason.step in suspects):
            if node.reason.failure is Failure.GUARD and counts.intersection(symbols(node.holds)):
                return node.reason.origin
    return None


def _may_pin(step: Step) -> bool:
    return type(step.arguments[1]) is int if step.operator == "guard" else step.operator.startswith("aten.unbind.")


def _may_read(operator: str) -> bool:
    words = ("item", "nonzero", "argwhere", "where.default", "unique", "masked_select", ".index.", "nms", "bincount")
    return any(word in operator for word in (*words, "repeat_interleave"))


def has_late_guard(graph: Graph) -> bool:
    """Whether a program may find, after some of it has run, that the model takes another path."""
    is_late = False
    for node in graph.nodes:
        is_late |= isinstance(node, Read | TorchCall)
        if is_late and isinstance(node, Condition) and node.reason.failure is Failure.GUARD:
            return True
    return False
