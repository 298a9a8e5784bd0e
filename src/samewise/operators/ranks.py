"""Finds the tensors whose axes of length 1 make no difference to a trace, so that a `squeeze` needs no guard."""

from __future__ import annotations

from samewise.ir.trace import TensorExample, Trace

_FLATTENING = ("aten.view.default", "aten.reshape.default")


def blind_squeezes(trace: Trace) -> set[int]:
    """The steps whose result is only given another shape, perhaps after `t()`, which leaves a vector as it is."""
    seen = set(trace.outputs)
    blind = set()
    for number, step in reversed(list(enumerate(trace.steps))):
        result = step.results[0] if len(step.results) == 1 else None
        is_unseen = isinstance(result, TensorExample) and result.slot not in seen
        if is_unseen and step.operator.startswith("aten.squeeze."):
            blind.add(number)
        if step.raised or not (step.operator in _FLATTENING or (is_unseen and step.operator == "aten.t.default")):
            seen.update(step.reads)
    return blind
