"""Runs a model's samples with a plan that it has not adopted, and leaves no mark on it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from samewise.calls.arrays import Arrays
from samewise.calls.effects import Effects
from samewise.calls.signatures import is_leaf
from samewise.calls.trees import flatten, leaf_names
from samewise.capture.runs import LOCK, tensors_kept
from samewise.capture.survey import Survey
from samewise.ir.formats import Layer, PrecisionPlan
from samewise.ir.graph import Contraction
from samewise.ir.trace import Slot
from samewise.model.dispatching import Interposer
from samewise.model.live import LiveModel
from samewise.passes.apply_plan import layers_of
from samewise.passes.prune import prune
from samewise.precision.decisions import Choice, choices_in, name_of
from samewise.precision.measuring import Outcome, deviation
from samewise.precision.samples import Sample, copies_of
from samewise.runtime.variant import Recording, Variant
from samewise.system.progress import Activity

Item = TypeVar("Item")
Tensors = dict[Hashable, torch.Tensor]


class Anatomy(NamedTuple):
    """A variant's nodes that can be lowered, and its choices. `watched` are the slots that those read and make."""

    layers: dict[Contraction, Layer]
    choices: list[Choice]
    watched: tuple[Slot, ...]


class DecisionName(NamedTuple):
    """The operator of that name on a line of the model, and how many came before it there in the call."""

    operator: str
    line: str
    earlier: int


class Seen(NamedTuple):
    """What the results of a call do not show: the floats that feed decisions or become state, and the decisions."""

    floats: Tensors
    decisions: dict[Hashable, list[torch.Tensor]]


class Runner:
    """Makes the calls of the samples. For a model with state, the calls before each are made too, in their order."""

    def __init__(self, model: LiveModel, samples: Sequence[Sample], activity: Activity) -> None:
        self.model, self.samples, self._activity = model, samples, activity
        self.anatomy = functools.cache(_anatomy)
        self._expected: list[Tensors] = []
        # A cycle would keep the variants that a plan replaces, and their weights, until the next collection.
        self._unlowered = Trial(weakref.proxy(self), PrecisionPlan())
        self._seen: dict[int, Seen] = {}

    def counted(self, items: Sequence[Item], title: str) -> Iterator[Item]:
        """Shows how far it has got."""
        for number, item in enumerate(items, 1):
            self._activity.doing = f"calibrating: {title}, {number} of {len(items)}"
            yield item

    def run_eagerly(self) -> None:
        """Raises `ValueError` if the model rejects a sample."""
        original = self.model.original
        with self._unmarked(), original.entered(to_record=True):
            for number, sample in enumerate(self.counted(self.samples, "running PyTorch")):
                args, kwargs = sample.arguments()
                try:
                    result = original.callable(*args, **kwargs)
                except Exception as error:
                    message = f"the model rejects calibration sample {number}: {type(error).__name__}: {error}"
                    raise ValueError(message) from error
                self._expected.append(_floats_in(result))

    def run(
        self, numbers: Collection[int], interposer: Interposer, title: str, done: Callable[[int, Any], None]
    ) -> None:
        """Calls `done` with the number and the result of each sample that it runs."""
        model = self.model
        with self._unmarked():
            order = range(max(numbers, default=-1) + 1) if model.has_state() else sorted(numbers)
            for number in self.counted(order, title):
                done(number, model.invoke(model.describe(*self.samples[number].arguments()), interposer))

    def judge(self, trial: Trial, numbers: Collection[int]) -> list[Outcome]:
        """Results are held against eager's. What eager does not show is held against the model with nothing lowered."""
        missing = [number for number in numbers if number not in trial.outcomes]
        found: dict[int, tuple[Tensors, Seen]] = {}
        title = f"checking {len(trial.plan.roundings)} lowered layers"
        self.run(missing, trial, title, lambda n, result: found.update({n: (_floats_in(result), trial.take_seen())}))
        if unseen := [n for n, (_, seen) in found.items() if any(seen) and n not in self._seen]:
            plain = self._unlowered
            self.run(unseen, plain, "running float32", lambda n, _: self._seen.update({n: plain.take_seen()}))
        for number, (results, seen) in found.items():
            trial.outcomes[number] = _compared(results, seen, self._expected[number], self._seen.get(number))
        return [trial.outcomes[number] for number in numbers]

    @contextlib.contextmanager
    def _unmarked(self) -> Iterator[None]:
        with LOCK:
            survey = Survey(self.model.original.model)
            loose = [tensor for tensor in survey.tensors if not isinstance(tensor, torch.nn.Parameter)]
            try:
                with tensors_kept(survey, [*loose, *self.model.follower.weights.released], draws=True):
                    yield
            finally:
                survey.restore()


class Trial(Interposer):
    """Runs a twin of each variant, which has the plan and also gives the variant's watched slots.

    `change` is made to each recording besides.
    """

    def __init__(
        self, runner: Runner, plan: PrecisionPlan, change: Callable[[Recording], Recording] = lambda each: each
    ) -> None:
        self._runner, self.plan, self._change = runner, plan, change
        self.outcomes: dict[int, Outcome] = {}
        self._twins: dict[Variant, Variant] = {}
        self._seen, self._counts = Seen({}, {}), Counter[Hashable]()

    def adopted(self, variant: Variant) -> Variant:
        """The variant with the plan, and with no more results than its own."""
        twin = self._twins.get(variant)
        if twin is None or self._runner.anatomy(variant).watched:
            twin = Variant(variant.recording, variant.engine, self.plan)
            twin.program.build()
        return twin

    def take_seen(self) -> Seen:
        """Since it was last taken."""
        seen, self._seen, self._counts = self._seen, Seen({}, {}), Counter()
        return seen

    def run(self, variant: Variant, inputs: Sequence[Any], arrays: Arrays) -> list[Any]:
        recording, (_, choices, watched) = variant.recording, self._runner.anatomy(variant)
        trace = recording.trace
        if variant not in self._twins:
            longer = dataclasses.replace(trace, outputs=(*trace.outputs, *watched))
            twin = dataclasses.replace(self._change(recording), trace=longer)
            self._twins[variant] = Variant(twin, variant.engine, self.plan)
        results = self._twins[variant].run(inputs, arrays)
        own, values = results[: len(trace.outputs)], dict(zip(watched, results[len(trace.outputs) :], strict=True))
        for number, floats, outcomes in choices:
            origin = trace.steps[number].origin
            place = name_of(trace.steps[number]), f"{Path(origin.file).name}:{origin.line}"
            name = DecisionName(*place, self._next(place))
            self._note(name, [values[slot] for slot in floats])
            self._seen.decisions[name] = copies_of([values[slot] for slot in outcomes])
        leaves = (*inputs, *recording.weights)
        kept = [leaves[k] for external, _ in variant.program.graph.writes for k in external.positions]
        # The results of a part go to Python, which may decide on them.
        kept += own if recording.result.cls is Effects or self._runner.model.has_parts else []
        self._note(("kept", len(kept), self._next("kept")), kept)
        return own

    def _next(self, name: Hashable) -> int:
        self._counts[name] += 1
        return self._counts[name] - 1

    def _note(self, name: Hashable, values: Sequence[Any]) -> None:
        self._seen.floats.update(((name, path), x) for path, x in _floats_in(list(values)).items())


def _anatomy(variant: Variant) -> Anatomy:
    layers = {} if variant.device.is_gpu else layers_of(prune(variant.program.graph))
    choices = choices_in(variant.recording.trace, {node.step for node in layers})
    watched = dict.fromkeys(slot for each in choices for slot in (*each.floats, *each.outcomes))
    return Anatomy(layers, choices, tuple(watched))


def _floats_in(result: Any) -> Tensors:
    """Copies, by name."""
    leaves, structure = flatten(result, is_leaf)
    tensors = (torch.tensor(x, dtype=torch.float64) if isinstance(x, float) else x for x in copies_of(leaves))
    named = zip(leaf_names(structure, "result"), tensors, strict=True)
    return {name: x for name, x in named if torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())}


def _compared(results: Tensors, seen: Seen, expected: Tensors, unlowered: Seen | None) -> Outcome:
    """Shapes differ only after a decision has changed, and that is counted as such."""
    unlowered = unlowered or Seen({}, {})
    ours, theirs = {**results, **seen.floats}, {**expected, **unlowered.floats}
    shared = (name for name, x in ours.items() if name in theirs and x.shape == theirs[name].shape)
    decisions = {
        name: name not in seen.decisions or not all(map(torch.equal, seen.decisions[name], outcomes))
        for name, outcomes in unlowered.decisions.items()
        if outcomes
    }
    return Outcome({name: deviation(ours[name], theirs[name]) for name in shared}, decisions)
