"""Tells a cache from state, when a run has changed attributes of the model that its trace will not set.

A cache is rebuilt from sizes and constants, so a trace from the initial state is right for every call. State carries
something from one call to the next. The model runs once more on the same input, and state shows in one of three ways:
it changes again, the result changes, or the second run uses data that the first one left behind.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from samewise.calls.trees import flatten, unflatten
from samewise.capture.comparison import describe_difference, snapshot
from samewise.capture.runs import TracedRun
from samewise.capture.schemas import operator_named
from samewise.capture.survey import Survey
from samewise.capture.symbols import is_symbolic, is_tensor_or_symbolic, node_of
from samewise.errors import Unsupported
from samewise.ir.trace import Slot, Step, TensorExample, Trace

_READ_NO_DATA = ("size", "stride", "storage_offset", "is_contiguous")
_FACTORIES = tuple(
    f"aten.{spelling}."
    for content in ("empty", "zeros", "ones", "full")
    for spelling in (f"{content}_like", f"new_{content}")
)


def refuse_state(first: TracedRun, survey: Survey, run_again: Callable[[], TracedRun], is_strict: bool) -> list[str]:
    """The names of what `first` changed in the model. Raises `Unsupported` if that matters to the next call.

    With `is_strict` the user may look too, so the changes must be a setting up that holds nothing of the call.
    """
    changes = {place.name: value for place, value in survey.changes()}
    if not changes:
        return []
    from_data = _slots_that_follow_data(first.trace)
    kept = [(name, leaf) for name, value in changes.items() for leaf in flatten(value, is_tensor_or_symbolic)[0]]
    after_first = {name: snapshot(value) for name, value in changes.items()}
    first_result = snapshot(unflatten(first.result, first.outputs))
    for name, value in changes.items():
        survey.extend(value, name)
    second = run_again()

    after_second = {place.name: snapshot(value) for place, value in survey.changes()}
    for name in {**after_first, **after_second}:
        if name not in after_first or name not in after_second:
            raise carried_over(name)
        if describe_difference(after_second[name], after_first[name], name):
            raise carried_over(name)
    if is_strict and _new_weights(first, second):
        raise carried_over(next(iter(changes)))
    written = {id(second.recorder.weight_tensors[index]) for index in second.recorder.written_weights}
    for name, leaf in kept:
        if is_symbolic(leaf):
            is_state = node_of(leaf).recorder is first.recorder and node_of(leaf).slot in from_data
        else:
            slot, is_read = first.recorder.known_slot(leaf), second.recorder.known_slot(leaf) is not None
            is_new = slot is not None and not first.recorder.is_constant_shape(leaf)
            is_state = is_new and is_read and (slot in from_data or id(leaf) in written)
        if is_state or (is_strict and (is_symbolic(leaf) or not first.recorder.is_constant_shape(leaf))):
            raise carried_over(name)
    if describe_difference(snapshot(unflatten(second.result, second.outputs)), first_result, "result"):
        raise carried_over(next(iter(changes)))
    return list(changes)


def _new_weights(first: TracedRun, second: TracedRun) -> list[torch.Tensor]:
    known = set(map(id, first.recorder.weight_tensors))
    pairs = zip(second.trace.weights, second.recorder.weight_tensors, strict=True)
    return [tensor for weight, tensor in pairs if not weight.literal and id(tensor) not in known]


def carried_over(name: str) -> Unsupported:
    return Unsupported(f"the model keeps state in Python: {name} carries over from one call to the next")


def _slots_that_follow_data(trace: Trace) -> set[Slot]:
    """The slots whose values depend on the elements of an input, or on chance."""
    given = {each.example.slot for each in trace.inputs if isinstance(each.example, TensorExample)}
    return slots_that_follow(trace, given, is_random)


def slots_that_follow(
    trace: Trace, sources: set[Slot], is_source: Callable[[Step], bool] = lambda _: False
) -> set[Slot]:
    """The slots whose values depend on the elements of `sources`, or on a step that `is_source`."""
    bases: dict[Slot, Slot] = {}
    following = set(sources)
    for step in trace.steps:
        results: list[Any] = [result for result in step.results if result is not None]
        for result in results:
            if isinstance(result, TensorExample) and result.shares is not None:
                bases[result.slot] = bases.get(result.shares, result.shares)
        if step.operator in _READ_NO_DATA or step.operator.startswith(_FACTORIES):
            continue
        if is_source(step) or any(bases.get(slot, slot) in following for slot in step.reads):
            following.update(bases.get(slot, slot) for slot in (*step.writes, *(result.slot for result in results)))
    return following | {view for view, base in bases.items() if base in following}


def is_random(step: Step) -> bool:
    return step.operator.startswith("aten.") and torch.Tag.nondeterministic_seeded in operator_named(step.operator).tags
