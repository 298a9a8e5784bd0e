"""Makes one variant of two traces that differ only in a guard.

Python must know `length > 1` to evaluate `length > 1 and is_causal`, and then often does the same either way.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

from samewise.ir.expr import Term
from samewise.ir.graph import Condition
from samewise.ir.scalars import not_
from samewise.ir.trace import NumberExample, Step, TensorExample
from samewise.runtime.variant import Recording, Variant, lower_recording


def merged(others: Sequence[Variant], new: Variant) -> tuple[Variant | None, Variant]:
    """One of `others` and a variant that serves its calls and those of `new`; or else None and `new`."""
    for old in others:
        if (recording := without_idle_guard(old.recording, new.recording)) is not None:
            both = Variant(recording, new.engine)
            # Lowering has guards of its own, which follow the example.
            if both.program.holds_for(new.program.graph.example):
                return old, both
    return None, new


def without_idle_guard(old: Recording, new: Recording) -> Recording | None:
    """`old` less its guards on one condition, if `new` has the opposite guards there and is otherwise the same."""
    first, second = old.trace, new.trace
    if _outline(old) != _outline(new) or len(first.steps) != len(second.steps):
        return None
    for weight, a, b in zip(first.weights, old.weights, new.weights, strict=True):
        if a is not b and not (weight.literal and repr(a.tolist()) == repr(b.tolist())):
            return None
    pairs = enumerate(zip(first.steps, second.steps, strict=True))
    differing = {number: (a, b) for number, (a, b) in pairs if _effect(a) != _effect(b)}
    # Once it is guarded, a bool reaches later steps as a constant, and those are equal.
    if not differing or not all(_are_opposite_guards(a, b) for a, b in differing.values()):
        return None
    if len(differing) > 1:
        # Each layer may ask again. If they are different questions, no trace has seen the mixed answers.
        asked, opposite = (_conditions(recording, differing) for recording in (old, new))
        if len(asked) != 1 or opposite != [not_(asked[0])]:
            return None
    steps = tuple(step for number, step in enumerate(first.steps) if number not in differing)
    return dataclasses.replace(old, trace=dataclasses.replace(first, steps=steps))


def take_one_path(first: Recording, second: Recording) -> bool:
    return (first.signature, _outline(first)) == (second.signature, _outline(second)) and list(
        map(_effect, first.trace.steps)
    ) == list(map(_effect, second.trace.steps))


def _are_opposite_guards(a: Step, b: Step) -> bool:
    return a.operator == b.operator == "guard" and a.arguments[0] == b.arguments[0] and type(a.arguments[1]) is bool


def _conditions(recording: Recording, steps: Container[int]) -> list[Term]:
    nodes = lower_recording(recording, general=True).nodes
    return [node.holds for node in nodes if isinstance(node, Condition) and node.reason.step in steps]


def _outline(recording: Recording) -> tuple[Any, ...]:
    trace = recording.trace
    return repr(recording.fixed), recording.groups, recording.result, recording.state, trace.weights, trace.outputs


def _effect(step: Step) -> tuple[Any, ...]:
    """All of a step but the example's sizes. As text, 1 is not 1.0, and 0.0 is not -0.0."""
    operands = repr((step.arguments, step.keywords))
    return step.operator, operands, step.writes, step.raised, step.in_script, *map(_kind, step.results)


def _kind(result: TensorExample | NumberExample | None) -> Any:
    if isinstance(result, TensorExample):
        return result.slot, result.dtype, len(result.shape), result.shares
    return result and (result.slot, type(result.value))
