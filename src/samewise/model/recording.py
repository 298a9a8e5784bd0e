"""One call of a model -> a variant that has been held against a plain run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from samewise.calls.signatures import Signature, overlapping, with_constants
from samewise.calls.trees import Structure
from samewise.capture import Capture, capture, find_difference
from samewise.capture.carrying import Carrier, Uncarried
from samewise.capture.holders import END, WHOLE, Place
from samewise.capture.logs import is_log
from samewise.capture.runs import LOCK, survey_of
from samewise.capture.survey import Survey
from samewise.errors import Unsupported
from samewise.model.other_size import at_another_size, has_valid_data, with_other_values
from samewise.runtime.variant import Recording, Variant

# A trace that computes more elements than this is checked against a plain run at one size, and not at two.
_MOST_ELEMENTS_CHECKED_TWICE = 1 << 24


class ModelRaised(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


class Traced(NamedTuple):
    """A recording, with the call that it came from and all that the model reached in it."""

    recording: Recording
    captured: Capture
    survey: Survey
    carrier: Carrier
    structure: Structure
    inputs: Sequence[Any]

    @property
    def written(self) -> list[torch.Tensor]:
        return [self.captured.weights[k] for k in self.captured.written]

    @property
    def folded(self) -> list[torch.Tensor]:
        """The weights that last, and that the trace only reads."""
        pairs = enumerate(zip(self.captured.trace.weights, self.captured.weights, strict=True))
        return [tensor for k, (weight, tensor) in pairs if not weight.literal and k not in self.captured.written]


def trace_call(
    carrier: Carrier,
    signature: Signature,
    leaves: Sequence[Any],
    fixed: dict[int, Any],
    released: Sequence[torch.Tensor],
) -> Traced:
    """`fixed` are the numbers to take as constants, and `released` the weights whose values must not be."""
    inputs, structure = with_constants(signature[0], leaves, list(fixed))
    with LOCK:
        survey = survey_of(carrier, structure)
        try:
            captured = capture(carrier, structure, inputs, survey)
        except (Unsupported, Uncarried):
            raise
        except Exception as error:
            raise ModelRaised(error) from None
    if read := [place for place in carrier.carried if place.key is END and not is_log(place, survey)]:
        raise Uncarried([Place(place.holder, WHOLE) for place in read])
    changing = set(map(id, released))
    state = tuple(k for k, tensor in enumerate(captured.weights) if id(tensor) in changing)
    recording = Recording(
        signature, fixed, overlapping(inputs), captured.trace, captured.weights, captured.result, state
    )
    return Traced(recording, captured, survey, carrier, structure, inputs)


def check_against_plain_run(traced: Traced, variant: Variant) -> None:
    """Raises `Unsupported` on a difference."""
    graph, inputs = variant.program.graph, traced.inputs

    def valid(*makers: Callable[[], list[Any] | None]) -> list[Any] | None:
        calls = (make() for make in makers)
        return next((call for call in calls if call is not None and has_valid_data(variant, call)), None)

    resized = at_another_size(graph, inputs)
    other = valid(lambda: with_other_values(resized or inputs), lambda: resized)
    elements = sum(
        math.prod(getattr(each, "shape", ())) for step in traced.captured.trace.steps for each in step.results
    )
    is_once_enough = elements > _MOST_ELEMENTS_CHECKED_TWICE and graph.is_one_segment and other is not None
    first, second = (other, None) if is_once_enough and other is not None else (inputs, other)
    # What a cache that only grows holds for the example may depend on a larger call before it.
    larger = valid(lambda: at_another_size(graph, inputs, larger=True)) if traced.captured.changed else None
    later = (larger, inputs) if larger else ()
    model = traced.carrier, traced.structure
    if difference := find_difference(*model, first, traced.captured, second, *later, survey=traced.survey):
        raise Unsupported(difference)
