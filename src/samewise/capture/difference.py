"""The safety net under capture: a trace must do what the model does when nothing watches it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from samewise.calls.trees import Structure, unflatten
from samewise.capture.carrying import Uncarried
from samewise.capture.comparison import Snapshot, describe_difference, snapshot, without_undefined
from samewise.capture.marks import copy_leaves
from samewise.capture.replay import replay
from samewise.capture.runs import LOCK, Model, name_inputs, run_plain, survey_of, tensors_kept
from samewise.capture.survey import Survey
from samewise.capture.tracing import Capture, capture
from samewise.errors import Unsupported
from samewise.ir.trace import Step, Trace

# What a run leaves in its inputs, its written weights and its result, by name; or else its error.
Observation: TypeAlias = "dict[str, Snapshot] | Exception"


def find_difference(
    model: Model,
    structure: Structure,
    leaves: Sequence[Any],
    captured: Capture,
    *others: Sequence[Any] | None,
    survey: Survey | None = None,
) -> str | None:
    """How the trace differs from a plain run, on the example or on one of `others`, if it does.

    Results, writes to inputs and writes to weights are compared. Where a guard or an operator of the trace fails there
    is no difference, since such a call is traced anew. Each plain run starts from the attributes that the last one
    left, which exposes a cache that the model does not rebuild. The capture's `survey` spares a second one.
    """
    with LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The traced run has warned of the example, and the user made no other call.
        if survey is None or any(survey.changes()):
            survey = survey_of(model, structure)
        try:
            for call in (leaves, *others):
                if call is not None and (difference := _compare_call(model, structure, call, captured, survey)):
                    shapes = ", ".join(str(tuple(x.shape) if isinstance(x, torch.Tensor) else x) for x in call)
                    return f"the trace differs from a plain run on inputs {shapes}: {difference}"
        finally:
            survey.restore()
    return None


def notices_repeats(
    model: Model, structure: Structure, leaves: Sequence[Any], written: Iterable[torch.Tensor]
) -> bool | None:
    """Whether it matters that a tensor among `leaves` is there twice, as one object. A trace sees two objects.

    None if this call cannot tell, since the model raises either way. `written` are weights that it is known to write.
    """
    draws = False
    try:
        captured = capture(model, structure, leaves)
        draws = captured.draws
        written = [*written, *(captured.weights[index] for index in captured.written)]
    except Unsupported:
        return False  # The call runs in PyTorch as it is.
    except Uncarried:
        raise
    except Exception:
        pass  # It may raise for two objects alone.
    names, state = name_inputs(model, structure), {f"weight {k}": tensor for k, tensor in enumerate(written)}

    def observe(picked: Sequence[int]) -> Observation:
        survey = survey_of(model, structure)
        try:
            return _observe(
                lambda x: run_plain(model, structure, [x[k] for k in picked]), leaves, names, survey, state, draws
            )
        finally:
            survey.restore()

    with LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        apart, together = observe(range(len(leaves))), observe(first_positions(leaves))
    if isinstance(apart, Exception) or isinstance(together, Exception):
        return None if type(apart) is type(together) else True
    return any(describe_difference(apart[name], together[name], name) for name in together)


def first_positions(leaves: Sequence[Any]) -> tuple[int, ...]:
    """For each tensor, where that object first comes. Any other leaf keeps its own position."""
    seen: dict[int, int] = {}
    return tuple(seen.setdefault(id(x), k) if isinstance(x, torch.Tensor) else k for k, x in enumerate(leaves))


def _observe(
    run: Callable[[list[Any]], Any],
    leaves: Sequence[Any],
    names: Sequence[str],
    survey: Survey,
    written: Mapping[str, torch.Tensor],
    draws: bool,
) -> Observation:
    with tensors_kept(survey, written.values(), draws):
        inputs = copy_leaves(leaves)
        try:
            result = run(inputs)
        except Exception as error:
            return error
        named = {**dict(zip(names, inputs, strict=True)), **written, "the result": result}
        return {name: snapshot(value) for name, value in named.items()}


def _compare_call(
    model: Model, structure: Structure, leaves: Sequence[Any], captured: Capture, survey: Survey
) -> str | None:
    written = {captured.trace.weights[index].name: captured.weights[index] for index in captured.written}

    def observe(run: Callable[[list[Any]], Any]) -> Observation:
        return _observe(run, leaves, [each.name for each in captured.trace.inputs], survey, written, captured.draws)

    def observe_trace(filler: int) -> Observation:
        trace = with_empty_filled(captured.trace, filler)
        return observe(lambda inputs: unflatten(captured.result, replay(trace, captured.weights, inputs)))

    got = observe_trace(0)
    if isinstance(got, Exception):
        return None
    expected = observe(lambda inputs: run_plain(model, structure, inputs))
    if isinstance(expected, Exception):
        return f"the model raises {expected!r}, and the trace does not"
    # What changes with the contents of `torch.empty` is not defined, and so cannot differ.
    if any(map(_is_empty, captured.trace.steps)) and not isinstance(again := observe_trace(1), Exception):
        expected = {name: without_undefined(expected[name], got[name], again[name]) for name in expected}
    return next(filter(None, (describe_difference(got[name], expected[name], name) for name in expected)), None)


def _is_empty(step: Step) -> bool:
    return step.operator.startswith(("aten.empty", "aten.new_empty")) and step.raised is None


def with_empty_filled(trace: Trace, filler: int) -> Trace:
    steps = []
    for step in trace.steps:
        steps.append(step)
        if _is_empty(step) and (result := step.results[0]) is not None:
            steps.append(Step("aten.fill_.Scalar", (result.slot, filler), (), (result,), step.origin, (result.slot,)))
    return dataclasses.replace(trace, steps=tuple(steps))
