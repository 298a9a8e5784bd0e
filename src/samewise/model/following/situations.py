"""Finds the situation that a model is in: one state of its Python, with the variants that were traced in it."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from samewise.calls.signatures import Signature, is_leaf
from samewise.calls.trees import flatten, walk
from samewise.capture.carrying import can_be_set, keywords_for
from samewise.capture.holders import ABSENT, Elements, Place
from samewise.capture.references import can_be_rebuilt
from samewise.capture.runs import LOCK
from samewise.capture.state import slots_that_follow
from samewise.capture.survey import Survey
from samewise.errors import Unsupported
from samewise.model.following.python import Change, PythonWatch
from samewise.model.following.weights import WeightWatch
from samewise.runtime.engine import Engine
from samewise.runtime.variant import Recording, Variant
from samewise.system.progress import progress

# A model can go back to any of this many situations without being traced again.
_MOST_SITUATIONS = 8
# Code that has served fewer calls than this was not worth making.
_LEAST_CALLS = 8
# After so many such short lives in a row, a tensor is read in each call. A parameter would lose most by it.
_SHORT_LIVES_OF_A_BUFFER, _SHORT_LIVES_OF_A_PARAMETER = 3, 16
# After so many, something that cannot be an input is called restless.
_SHORT_LIVES_OF_A_GUARD = 32
# A larger value costs too much to take apart in each call.
_MOST_CARRIED_NODES = 256


class Situation:
    """While `watch` holds, the model differs from call to call only in its `carried` places and its weights' values.

    `families` gives for each signature that of the caller's own arguments, and those in `eager` run in PyTorch.
    `widenings` counts the traces that have added to the carried places.
    """

    def __init__(self, survey: Survey, carried: Sequence[Place], widenings: int = 0) -> None:
        self.widenings = widenings
        self.survey, self.carried, self.watch = survey, tuple(carried), PythonWatch(survey)
        self.keywords = keywords_for(carried)
        self.variants: dict[Signature, tuple[Variant, ...]] = {}
        self.families: dict[Signature, Signature] = {}
        self.eager: set[Signature] = set()
        self.repeats: dict[tuple[Signature, tuple[int, ...]], bool | None] = {}

    def family(self, own: Signature) -> list[Variant]:
        members = (self.variants.get(signature, ()) for signature, each in list(self.families.items()) if each == own)
        return [variant for variants in members for variant in variants]

    def keep_only(self, is_kept: Callable[[Variant], bool]) -> None:
        for signature, variants in list(self.variants.items()):
            self.variants[signature] = tuple(filter(is_kept, variants))


class Follower:
    """`restless` names a place that keeps changing, and that can only be a guard."""

    def __init__(self, model: object, engine: Engine) -> None:
        self._model, self._engine = model, engine
        self.weights = WeightWatch()
        self.latest: Situation | None = None
        self.restless: str | None = None
        # Whether it has ever left variants behind.
        self.has_moved = False
        self.last_change: str | None = None
        self._earlier: list[Situation] = []
        # While set, the watches may hold again though the variants are still the old ones.
        self._is_busy = False
        self._calls = self._calls_at_refolding = self._calls_at_change = 0
        self._changed: set[Hashable] = set()
        self._short_lives: Counter[Hashable] = Counter()

    def situation(self) -> Situation:
        self._calls += 1
        situation = self.latest
        if situation is not None and situation.watch.holds() and self.weights.holds() and not self._is_busy:
            return situation
        # A trace on another thread changes the model for a while.
        with self._engine.lock, LOCK:
            self._is_busy = True
            try:
                self._follow_weights()
                return self._follow_python()
            finally:
                self._is_busy = False

    def carry(self, situation: Situation, places: Sequence[Place], survey: Callable[[Sequence[Place]], Survey]) -> None:
        """Replaces a situation by one that carries these places too. `survey` reaches as far as the call does."""
        whole = {place.holder.identity for place in places if isinstance(place.holder, Elements)}
        wanted = [*(place for place in situation.carried if place.holder.identity not in whole), *places]
        carried = _reachable(wanted, survey(wanted))
        if {(each.identity, each.is_guard) for each in carried} <= {
            (x.identity, x.is_guard) for x in situation.carried
        }:
            raise Unsupported(f"the model keeps state in Python, in {places[0].name}, which a call cannot reach")
        self._earlier = [each for each in self._earlier if each is not situation]
        self.latest, self.has_moved = Situation(Survey(self._model, carried), carried, situation.widenings + 1), True

    def note(self, situation: Situation, survey: Survey, folded: Sequence[torch.Tensor]) -> None:
        """Watches all that a new trace has reached."""
        situation.survey.mentioned.update(survey.mentioned)
        situation.watch.add(survey)
        self.weights.add(survey.tensors, folded)

    def release(self, tensor: torch.Tensor) -> None:
        """A weight that a trace writes is state from now on, so no earlier variant may have taken it as fixed."""
        self.weights.release(tensor)
        for situation in self._situations():
            situation.keep_only(lambda variant: not variant.takes_as_fixed(tensor))

    def _situations(self) -> list[Situation]:
        return [*self._earlier, self.latest] if self.latest else []

    def _follow_weights(self) -> None:
        reshaped, rewritten = self.weights.changes()
        if reshaped or rewritten:
            self._engine.forget_plan()
        if reshaped and self.latest is not None:
            self.last_change = "the shape, type or device of a weight"
            self._start_afresh(Situation(Survey(self._model, self.latest.carried), self.latest.carried))
        elif rewritten and self.latest is not None:
            is_short = self._calls - self._calls_at_refolding < _LEAST_CALLS
            self._calls_at_refolding = self._calls
            for tensor in rewritten:
                lives = self._short_lives[id(tensor)] = self._short_lives[id(tensor)] + 1 if is_short else 0
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                if lives >= (_SHORT_LIVES_OF_A_PARAMETER if is_parameter else _SHORT_LIVES_OF_A_BUFFER):
                    self.weights.release(tensor)
            self.last_change = self.latest.survey.name_of(rewritten[0]) or "a weight"
            with progress(f"packing weights again: {self.last_change} has changed", is_command=False):
                self._refold(self.latest, rewritten)

    def _refold(self, situation: Situation, rewritten: Sequence[torch.Tensor]) -> None:
        """The traces still hold, so they are only lowered again. Their kernels and other weights are reused."""
        self._earlier = []
        outdated, changed = dict(situation.variants), set(map(id, rewritten))
        situation.variants.clear()
        situation.eager.clear()
        for signature, variants in outdated.items():
            again = [self._lowered_again(variant, changed) for variant in variants]
            situation.variants[signature] = tuple(filter(None, again))
            self.has_moved |= None in again

    def _lowered_again(self, old: Variant, changed: set[int]) -> Variant | None:
        """None if the trace may have depended on the old values."""
        recording, released = old.recording, set(map(id, self.weights.released))
        if _python_reads(recording, changed):
            return None
        state = tuple(k for k, tensor in enumerate(recording.weights) if id(tensor) in released)
        try:
            new = Variant(dataclasses.replace(recording, state=state), self._engine)
            if len(new.program.graph.fallbacks) > len(old.program.graph.fallbacks):
                return None
            new.program.build()
        except Unsupported:
            return None
        return new

    def _follow_python(self) -> Situation:
        left = self.latest
        changes = left.watch.changes() if left is not None else []
        if left is not None and not changes:
            return left
        self.last_change = changes[0].place.name if changes else None
        for earlier in self._earlier:
            if left is not None and not earlier.watch.changes():
                self._earlier = [*(each for each in self._earlier if each is not earlier), left]
                self.latest = earlier
                return earlier
        wanted = [*left.carried, *self._to_carry(changes, left.survey)] if left is not None else []
        survey = Survey(self._model, wanted)
        new = Situation(survey, _reachable(wanted, survey))
        if left is None:
            self.latest = new
        elif all(survey.name_of(tensor) is not None for tensor in self.weights.folded):
            self._earlier, self.latest = [*self._earlier, left][1 - _MOST_SITUATIONS :], new
        else:
            self._start_afresh(new)
        if left is not None:
            self.has_moved = True
            self._engine.forget_plan()
        return new

    def _start_afresh(self, situation: Situation) -> None:
        """Lets go of all weights, so that those which the model has dropped are freed."""
        self._earlier, self.latest, self.has_moved = [], situation, True
        self.weights.forget(situation.survey.tensors)

    def _to_carry(self, changes: Sequence[Change], survey: Survey) -> list[Place]:
        """A place that has changed before becomes an input, if it holds numbers or tensors."""
        places = [
            place for place, value in changes if place.identity in self._changed and _is_input(place, value, survey)
        ]
        self._changed.update(place.identity for place, _ in changes)
        is_short, self._calls_at_change = self._calls - self._calls_at_change < _LEAST_CALLS, self._calls
        for holder, place in {place.holder.identity: place for place, _ in changes if place not in places}.items():
            self._short_lives[holder] = self._short_lives[holder] + 1 if is_short else 0
            if self._short_lives[holder] >= _SHORT_LIVES_OF_A_GUARD:
                self.restless = place.name
        return places


def _reachable(places: Sequence[Place], survey: Survey) -> list[Place]:
    return list({place.identity: place for place in places if place.holder.identity in survey.holders}.values())


def _is_input(place: Place, value: Any, survey: Survey) -> bool:
    if not can_be_set(place) or value is ABSENT or not can_be_rebuilt(value, survey):
        return False
    leaves, structure = flatten(value, is_leaf)
    nodes = [node for _, node in walk(structure)]
    is_data = all(type(leaf) in (int, float, torch.Tensor) for leaf in leaves)
    has_parts = bool(leaves) or structure.kind not in ("constant", "array")
    return is_data and has_parts and len(nodes) <= _MOST_CARRIED_NODES and all(each.kind != "opaque" for each in nodes)


def _python_reads(recording: Recording, changed: set[int]) -> bool:
    """Whether the model's Python got a number that comes from these weights alone."""
    trace = recording.trace
    pairs = zip(trace.weights, recording.weights, strict=True)
    following = slots_that_follow(trace, {weight.example.slot for weight, tensor in pairs if id(tensor) in changed})
    given = slots_that_follow(trace, {each.example.slot for each in trace.inputs})
    return any(step.operator == "item" and step.arguments[0] in following - given for step in trace.steps)
