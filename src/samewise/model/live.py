"""A model whose original is at hand: it follows the original's changes, and traces a call that it has no code for."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from samewise.calls.effects import Effects
from samewise.calls.rooms import compacted
from samewise.calls.signatures import Invocation, Signature, as_tensors, is_array
from samewise.calls.trees import unflatten
from samewise.capture import (
    first_positions,
    generator_states,
    set_generator_states,
)
from samewise.capture.carrying import Uncarried
from samewise.capture.functions import COMPUTES_GRADIENTS
from samewise.capture.holders import Place
from samewise.capture.survey import Proxy
from samewise.errors import DeviceFailure, Unsupported
from samewise.ir.graph import Failure
from samewise.model.confirming import Confirmations
from samewise.model.describing import Describer
from samewise.model.dispatching import Dispatcher
from samewise.model.examples import Examples
from samewise.model.fallbacks import Fallback, Fallbacks, operators_in_pytorch
from samewise.model.following.calls import Binding, bound, edited_containers, finished, require_apart, run_in_eager
from samewise.model.following.original import Original
from samewise.model.following.situations import Follower, Situation
from samewise.model.merging import merged
from samewise.model.paths import has_late_guard
from samewise.model.reasons import why_compiling
from samewise.model.recording import ModelRaised
from samewise.model.tracing import MOST_VARIANTS, REPEATS, NeedsPassengers, Restless, TooManyPaths, Tracer
from samewise.runtime.device import Stopwatch
from samewise.runtime.engine import Engine
from samewise.runtime.fallback import RaisedInPyTorch
from samewise.runtime.prefix import SharedPrefix
from samewise.runtime.program import Miss
from samewise.runtime.variant import Variant
from samewise.system.progress import progress

if TYPE_CHECKING:
    from samewise.model.parts import Parts

NEEDS_GRADIENTS = Fallback("the whole model", "an argument requires gradients, and they are enabled")
# A call that no trace could hold is tried again when the model has changed, but only this often in all.
_MOST_REFUSALS = 3
# Code that has one of these names may differentiate, so it must find gradients as its caller left them.
_DIFFERENTIATING = ("backward", "grad")


class LiveModel(Dispatcher, Proxy):
    """Sends each call to a variant, to the tracer or to PyTorch.

    A call is the caller's `own` until it is bound to a situation, which adds the carried places to it.
    """

    # Whether a number among the arguments is a constant until a call brings another value for it.
    FIXES_NUMBERS = True

    def __init__(self, original: Original, engine: Engine, fallbacks: Fallbacks | None = None) -> None:
        super().__init__(engine, fallbacks)
        self.original, self.follower, self.examples = original, Follower(original.model, engine), Examples()
        self._tracer = Tracer(original, self.follower, engine, self.FIXES_NUMBERS)
        self._describer = Describer(original, engine)
        # The own signatures that are traced no more, whatever the model's state.
        self._settled: set[Signature] = set()
        self._refusals: Counter[Signature] = Counter()
        self._may_differentiate = False
        self._confirmations = Confirmations()
        # Those of `_settled` for which only the model's own `forward` runs in PyTorch, and its layers are `_parts`.
        self._split: set[Signature] = set()
        self._parts: Parts | None = None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        original = self.original
        if original.running and threading.get_ident() in original.running:
            return original.forward(*args, **kwargs)
        if original.recording and threading.get_ident() in original.recording:
            with original.entered():
                return original.callable(*args, **kwargs)
        return self.invoke(self.describe(args, kwargs))

    def _originals(self) -> tuple[object, ...]:
        return self.original.model, self.original.forward

    def twin(self, memo: dict[int, Any] | None = None) -> LiveModel:
        """One with no variants yet. With the `memo` of `copy.deepcopy`, its original is a deep copy."""
        original = self.original.twin()
        twin = self._new_like(original if memo is None else copy.deepcopy(original, memo))
        twin.examples = copy.copy(self.examples)
        return twin

    def _new_like(self, original: Original) -> LiveModel:
        return LiveModel(original, self.engine.twin())

    @property
    def has_parts(self) -> bool:
        return self._parts is not None

    def has_state(self) -> bool:
        """Whether a call may depend on those before it, or on a path that has not been traced."""
        variants = self.all_variants()
        has_effects = any(each.state or each.recording.result.cls is Effects for each in variants)
        return has_effects or not variants or bool(self.fallbacks.listed)

    def replace_variants(self, change: Callable[[Variant], Variant]) -> None:
        """Those of its present situation, and of its parts."""
        for model in (self, *(self._parts.compiled.values() if self._parts else ())):
            model._variants.update({key: tuple(map(change, variants)) for key, variants in model._variants.items()})

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compiles for a call without making it."""
        own = self.describe(args, kwargs)
        while True:
            try:
                self._trace(self._bound(own, self.situation()), [])
                break
            except _Moved:
                continue
            except NeedsPassengers:
                own = self._with_passengers(own)
        if self._parts is not None and own.signature in self._split:
            with self._parts.under(self.original.module, None):
                self._tracer.rehearse(self._bound(own, self.situation()))

    def all_variants(self) -> list[Variant]:
        parts = list(self._parts.compiled.values()) if self._parts else []
        return [*super().all_variants(), *(variant for part in parts for variant in part.all_variants())]

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        return self._describer.describe(args, kwargs)

    def is_repeatable(self, call: Invocation) -> bool:
        known = self._variants.get(call.signature, ())
        return super().is_repeatable(call) and all(each.recording.result.cls is not Effects for each in known)

    def situation(self) -> Situation:
        situation = self.follower.situation()
        self._variants = situation.variants
        return situation

    def invoke(self, call: Invocation, stopwatch: Stopwatch | None = None) -> Any:
        if torch.is_grad_enabled():
            for leaf in call.leaves:
                if getattr(leaf, "requires_grad", False):
                    self.fallbacks.report([NEEDS_GRADIENTS])
                    return self._run_eagerly(call, stopwatch, with_gradients=True)
        return self._dispatch(call, stopwatch, may_cut_short=stopwatch is None)

    def _dispatch(self, call: Invocation, stopwatch: Stopwatch | None, may_cut_short: bool) -> Any:
        """If it `may_cut_short`, a plain variant is run without `_run`."""
        latest = self.follower.latest
        if self._settled and call.signature in self._settled and not (latest and latest.family(call.signature)):
            return self._run_eagerly(call, stopwatch)
        while True:
            situation = self.situation()
            try:
                if situation.carried:
                    with self.engine.state_lock:
                        if situation is self.follower.latest:
                            return self._answer(self._bound(call, situation), stopwatch)
                    continue
                if may_cut_short and not call.copies and (len(call.leaves) == 1 or not _has_repeats(call)):
                    for variant in situation.variants.get(call.signature, ()):
                        if (made := variant.try_plainly(call.leaves, call.arrays)) is not None:
                            return unflatten(variant.recording.result, made)
                return self._answer(self._bound(call, situation), stopwatch)
            except _Moved:
                continue
            except NeedsPassengers:
                return self._dispatch(self._with_passengers(call), stopwatch, may_cut_short)

    def _with_passengers(self, own: Invocation) -> Invocation:
        self._describer.keep_passengers(own)
        return self.describe(*own.arguments)

    def _bound(self, own: Invocation, situation: Situation) -> Invocation:
        call = bound(own, situation)
        return bound(own.set_apart(REPEATS), situation) if _has_repeats(call) and self._notices_repeats(call) else call

    def _notices_repeats(self, call: Invocation) -> bool:
        key, repeats = (call.signature, first_positions(call.leaves)), call.binding.situation.repeats
        if repeats.get(key) is None and not self._is_eager(call):
            with self.engine.lock:
                try:
                    repeats[key] = self._tracer.notices_repeats(call)
                except Uncarried as request:
                    self._carry(call, request.places)
        return bool(repeats.get(key))

    def _answer(self, call: Invocation, stopwatch: Stopwatch | None) -> Any:
        tried = call.binding.situation.variants.get(call.signature, ())
        if self.fallbacks.listed and any(variant.may_draw for variant in tried):
            call = call._replace(random_state=generator_states())
        try:
            try:
                return self._try(tried, call, stopwatch)
            except RaisedInPyTorch:
                # The model may catch it, or may have raised another error sooner.
                return self._missed(call, tried, [], stopwatch)
        except Unsupported as refusal:
            self._give_up(call, refusal)
        return self._run_eagerly(call.binding.own, stopwatch)

    def _run(
        self,
        variant: Variant,
        inputs: Sequence[Any],
        call: Invocation,
        stopwatch: Stopwatch | None,
        prefix: SharedPrefix | None = None,
    ) -> Any:
        if call.binding.values and variant.program.graph.writes:
            require_apart(variant, inputs, len(call.leaves) - len(call.binding.own.leaves))
        result = variant.recording.result
        containers = edited_containers(call.binding, result) if result.cls is Effects else None
        return finished(call, variant, self._outputs(variant, inputs, call, stopwatch, prefix), containers)

    def _is_eager(self, call: Invocation) -> bool:
        situation, own, _ = call.binding
        return own.signature in self._settled or own.signature in situation.eager

    def _missed(
        self,
        call: Invocation,
        tried: Sequence[Variant],
        misses: list[tuple[Variant, Miss]],
        stopwatch: Stopwatch | None,
    ) -> Any:
        binding: Binding = call.binding
        situation, own, _ = binding
        if call.random_state is not None:
            set_generator_states(call.random_state)  # Drawing again would favour the paths that are traced.
        self._confirmations.raise_if_known(_failed_checks(misses))
        with self.engine.lock:
            if self._is_eager(call):
                variant = None
            elif situation is not self.follower.latest or situation.variants.get(call.signature, ()) != tuple(tried):
                raise _Moved
            else:
                variant = self._trace(call, misses)
        if variant is None:
            return self._run_eagerly(own, stopwatch)
        inputs = variant.inputs_of(call.leaves)
        try:
            if inputs is None:
                raise Unsupported("an argument shares its memory with a buffer that the model writes")
            # Lower precision might tip a comparison the other way than in the traced run.
            is_delicate = variant.plan is not None and has_late_guard(variant.program.graph)
            return self._run(variant.unlowered if is_delicate else variant, inputs, call, stopwatch)
        except (Miss, RaisedInPyTorch) as miss:
            # Rounding can tip a comparison or a count the other way than in the traced run.
            situation.keep_only(lambda each: each is not variant)
            origin = miss.reason.origin if isinstance(miss, Miss) else None
            self.fallbacks.report([Fallback("one call", "its own trace does not hold for it in compiled code", origin)])
            return self._run_eagerly(own, stopwatch)

    def _trace(self, call: Invocation, misses: list[tuple[Variant, Miss]]) -> Variant | None:
        """A new variant, or None if the call must run in PyTorch. Raises what the model raises, or `_Moved`."""
        situation, own, _ = call.binding
        call, own = compacted(call), compacted(own)
        try:
            with progress(why_compiling(self.original.name, call, misses, self.follower), is_command=False):
                variant = self._tracer.variant_for(call, self._has_too_many_variants(call))
                self.fallbacks.report(operators_in_pytorch(variant))
                others = situation.variants.get(call.signature, ())
                replaced, variant = merged(others, variant)
                variant.program.build()
        except Uncarried as request:
            self._carry(call, request.places)
        except TooManyPaths as refusal:
            self._split_up(call, refusal)
        except Unsupported as refusal:
            tensors = [leaf for leaf in as_tensors(call.leaves) if is_array(leaf)]
            if len(set(map(id, tensors))) < len(tensors) and all(
                (x.is_cpu or x.is_cuda) and x.layout is torch.strided for x in tensors
            ):
                # A trace makes two objects of a repeated tensor, and so misses what eager has against that.
                with contextlib.suppress(Unsupported):
                    self._tracer.rehearse(call)
            self._give_up(call, refusal)
        except ModelRaised as raised:
            raise self._confirmations.explained(raised.error, _failed_checks(misses)) from None
        else:
            situation.variants[call.signature] = (*(each for each in others if each is not replaced), variant)
            situation.families[call.signature] = own.signature
            self.examples.add(own, variant, situation)
            self._describer.expects_rooms |= variant.program.grows
            return variant
        return None

    def _carry(self, call: Invocation, places: Sequence[Place]) -> None:
        """Raises `_Moved`, unless the call must run in PyTorch."""
        try:
            self._tracer.carry(call, places)
        except Unsupported as refusal:
            self._give_up(call, refusal)
            return
        raise _Moved

    def _has_too_many_variants(self, call: Invocation) -> bool:
        situation, own, _ = call.binding
        return len(situation.family(own.signature)) >= MOST_VARIANTS

    def _give_up(self, call: Invocation, refusal: Unsupported) -> None:
        situation, own, _ = call.binding
        self.fallbacks.report([Fallback("the whole model", refusal.reason, refusal.origin)], refusal)
        is_named = not situation.survey.mentioned.isdisjoint(_DIFFERENTIATING)
        self._may_differentiate |= is_named or refusal.reason.startswith(COMPUTES_GRADIENTS)
        self._refusals[own.signature] += own.signature not in situation.eager
        situation.eager.add(own.signature)
        if self._refusals[own.signature] >= _MOST_REFUSALS or isinstance(refusal, DeviceFailure | Restless):
            self._settled.add(own.signature)
        if isinstance(refusal, DeviceFailure):
            situation.variants.pop(call.signature, None)

    @property
    def _own_code(self) -> str:
        return "the model's own forward"

    def _split_up(self, call: Invocation, refusal: Unsupported) -> None:
        from samewise.model.parts import Parts

        situation, own, _ = call.binding
        self.fallbacks.report([Fallback(self._own_code, refusal.reason, refusal.origin)], refusal)
        self._parts = self._parts or Parts(self.original.model, self.engine, self.fallbacks)
        self._split.add(own.signature)
        self._settled.add(own.signature)
        # A variant that learns from the data that it does not hold would do much of the work twice.
        family = situation.family(own.signature)
        situation.keep_only(lambda each: each not in family or not has_late_guard(each.program.graph))

    def _run_eagerly(self, own: Invocation, stopwatch: Stopwatch | None = None, with_gradients: bool = False) -> Any:
        parts = self._parts if own.signature in self._split and not with_gradients else None
        with (
            contextlib.nullcontext() if with_gradients or (self._may_differentiate and not parts) else torch.no_grad(),
            parts.under(self.original.module, stopwatch) if parts else contextlib.nullcontext(),
            self.original.entered(),
        ):
            return run_in_eager(self.original.callable, own)


def _failed_checks(misses: Sequence[tuple[Variant, Miss]]) -> list[tuple[Variant, Miss]]:
    return [(variant, miss) for variant, miss in misses if miss.reason.failure is Failure.CHECK]


def _has_repeats(call: Invocation) -> bool:
    return len(set(map(id, call.leaves))) < len(call.leaves)


class _Moved(Exception):
    """The call must start again: it has more places to carry, or another thread has traced meanwhile."""
