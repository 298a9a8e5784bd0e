"""Makes a new variant for a call of a live model, or says why there can be none."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from samewise.calls.effects import overwritten_leaves
from samewise.calls.rooms import compacted
from samewise.calls.signatures import Invocation, as_tensors, is_array
from samewise.capture import first_positions, notices_repeats, rehearse
from samewise.capture.carrying import Carrier
from samewise.capture.holders import Place
from samewise.capture.passengers import has_tripwire, touches
from samewise.capture.runs import LOCK, survey_of
from samewise.errors import Unsupported
from samewise.model.fallbacks import operators_in_pytorch
from samewise.model.following.original import Original
from samewise.model.following.situations import Follower
from samewise.model.paths import pinned_count
from samewise.model.recording import ModelRaised, Traced, check_against_plain_run, trace_call
from samewise.runtime.engine import Engine
from samewise.runtime.variant import Variant
from samewise.system.collector import seldom_collected

MOST_VARIANTS = 8
# Marks the signature of a call in which the model notices that two arguments are one object.
REPEATS = "a tensor is repeated"


class TooManyPaths(Unsupported):
    """Tracing on would not pay."""


class Restless(Unsupported):
    """The model changes so often that no trace would last."""


class NeedsPassengers(Exception):
    """The call must be traced with the lists that its signature leaves out."""


class Tracer:
    """Traces calls that are bound to a situation. Use it under the engine's lock.

    It `fixes_numbers` if a number among the arguments is a constant until a call brings another value for it.
    """

    def __init__(self, original: Original, follower: Follower, engine: Engine, fixes_numbers: bool) -> None:
        self._original, self._follower, self._engine = original, follower, engine
        self._fixes_numbers, self._may_fall_back = fixes_numbers, engine.options.fallback

    @seldom_collected()
    def variant_for(self, call: Invocation, is_one_too_many: bool) -> Variant:
        """Raises `Unsupported`, `Uncarried`, `ModelRaised` or `NeedsPassengers`."""
        if not has_tripwire(call.signature[0]):
            return self._freeing_numbers(call, is_one_too_many)
        before = touches.count
        with contextlib.suppress(Unsupported, ModelRaised):
            variant = self._freeing_numbers(call, is_one_too_many)
            if touches.count == before and not has_tripwire(variant.recording.result):
                return variant
        raise NeedsPassengers

    def _freeing_numbers(self, call: Invocation, is_one_too_many: bool) -> Variant:
        """Numbers that vary are inputs, unless that costs a fallback."""
        numbers = {k: leaf for k, leaf in enumerate(call.leaves) if not is_array(leaf)}
        steady = _steady_numbers(call, numbers) if self._fixes_numbers else {}
        try:
            variant = self._record(call, steady, is_one_too_many, may_free=True)
            if len(variant.recording.fixed) == len(numbers) or not operators_in_pytorch(variant):
                return variant
        except Unsupported as refusal:
            if not numbers or isinstance(refusal, TooManyPaths):
                raise
        return self._record(call, numbers, is_one_too_many, may_free=False)

    def carry(self, call: Invocation, places: Sequence[Place]) -> None:
        """Moves to a situation in which these places come with each call. Raises `Unsupported` if they cannot."""
        model, structure, situation = self._carrier(call), call.signature[0], call.binding.situation
        if situation.widenings >= 2 * MOST_VARIANTS and self._may_fall_back:
            raise Restless(f"the model keeps finding new places for its state, such as {places[0].name}")
        with LOCK:
            self._follower.carry(situation, places, lambda each: survey_of(model.carrying(each), structure))

    def rehearse(self, call: Invocation) -> None:
        """Runs the call in PyTorch on copies, and undoes what it writes."""
        with self._original.entered(to_record=True):
            rehearse(self._carrier(call), call.signature[0], as_tensors(call.leaves), self._follower.weights.released)

    def notices_repeats(self, call: Invocation) -> bool | None:
        """`a is b` cannot be intercepted, so a call that repeats a tensor is tried both ways. Raises `Uncarried`."""
        positions = first_positions(call.leaves)
        if call.given is None or len(set(positions)) == len(positions):
            return None
        if has_tripwire(call.signature[0]):
            raise NeedsPassengers
        with self._original.entered(to_record=True):
            return notices_repeats(
                self._carrier(call), call.signature[0], compacted(call).leaves, self._follower.weights.released
            )

    def _carrier(self, call: Invocation) -> Carrier:
        situation, own, _ = call.binding
        order = self._original.order_of(own.signature)
        return Carrier(self._original.callable, situation.carried, situation.survey, order, stores=True)

    def _record(self, call: Invocation, fixed: dict[int, Any], is_one_too_many: bool, may_free: bool) -> Variant:
        if REPEATS in call.signature[1]:
            raise Unsupported("the model notices that two of its arguments are one object")
        follower = self._follower
        if follower.restless is not None and self._may_fall_back:
            raise Restless(f"{follower.restless} keeps changing, and each change takes a new trace")
        with self._original.entered(to_record=True):
            leaves = as_tensors(call.leaves)
            traced = trace_call(self._carrier(call), call.signature, leaves, fixed, follower.weights.released)
            # A count that the model keeps in an argument, such as a cache's length, will be another in the next call.
            if may_free and (counts := overwritten_leaves(call.signature[0], traced.recording.result) & fixed.keys()):
                fixed = {position: number for position, number in fixed.items() if position not in counts}
                traced = trace_call(self._carrier(call), call.signature, leaves, fixed, follower.weights.released)
            if self._may_fall_back and (refusal := _too_many_paths(traced, is_one_too_many)):
                self._release_written(traced)
                raise refusal
            follower.note(call.binding.situation, traced.survey, traced.folded)
            variant = Variant(traced.recording, self._engine)
            check_against_plain_run(traced, variant)
        self._release_written(traced)
        return variant

    def _release_written(self, traced: Traced) -> None:
        for tensor in traced.written:
            self._follower.release(tensor)


def _steady_numbers(call: Invocation, numbers: dict[int, Any]) -> dict[int, Any]:
    """The arguments that have had one value so far. A carried number is known to change."""
    situation, own, _ = call.binding
    earlier = [variant.recording.fixed for variant in situation.family(own.signature)]
    given = {k: value for k, value in numbers.items() if k < len(own.leaves)}
    return {k: v for k, v in given.items() if all(repr(each.get(k)) == repr(v) for each in earlier)}


def _too_many_paths(traced: Traced, is_one_too_many: bool) -> TooManyPaths | None:
    if is_one_too_many:
        guards = (step.origin for step in reversed(traced.recording.trace.steps) if step.operator == "guard")
        return TooManyPaths(f"it takes more than {MOST_VARIANTS} paths", next(guards, None))
    origin = pinned_count(traced.recording)
    return TooManyPaths("its Python depends on a count that comes from the data", origin) if origin else None
