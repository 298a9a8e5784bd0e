"""A compiled model that has the original at hand. It follows its changes, and traces a call that it has no code for."""

from __future__ import annotations

import contextlib
import copy
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from samewise.capture import (
    autocast_dtypes,
    callers_stack_level,
    first_positions,
    generator_states,
    is_autocast_on,
    notices_repeats,
    rehearse,
    set_generator_states,
)
from samewise.capture.carrying import Carrier, Uncarried
from samewise.capture.functions import COMPUTES_GRADIENTS
from samewise.capture.holders import Place
from samewise.capture.runs import LOCK, survey_of
from samewise.capture.survey import Proxy
from samewise.compiled import CompiledModel, Fallback
from samewise.confirming import Confirmations
from samewise.errors import CompileError, DeviceFailure, FallbackWarning, Unsupported, located
from samewise.following.calls import Binding, bound, edited_containers, finished, require_apart, run_in_eager
from samewise.following.situations import Follower, Situation
from samewise.following.target import Target
from samewise.ir.graph import Failure
from samewise.merging import merged
from samewise.paths import has_late_guard, pinned_count
from samewise.recording import ModelRaised, Traced, check_against_plain_run, trace_call
from samewise.runtime.device import Stopwatch
from samewise.runtime.effects import Effects
from samewise.runtime.engine import Engine
from samewise.runtime.fallback import RaisedInPyTorch
from samewise.runtime.program import Miss
from samewise.runtime.progress import Progress
from samewise.runtime.signatures import Invocation, Signature, as_tensors, describe, is_array
from samewise.runtime.trees import unflatten
from samewise.runtime.variant import Variant
from samewise.saving.examples import Examples

if TYPE_CHECKING:
    from samewise.parts import Parts

MOST_VARIANTS = 8
NEEDS_GRADIENTS = Fallback("the whole model", "an argument requires gradients, and they are enabled")
# A call that no trace could hold is tried again when the model has changed, but only this often in all.
_MOST_REFUSALS = 3
_REPEATS = "a tensor is repeated"
# Code that has one of these names may differentiate, so it must find gradients as its caller left them.
_DIFFERENTIATING = ("backward", "grad")


class LiveModel(CompiledModel, Proxy):
    """A call is the caller's `own` until it is bound to a situation, which adds the carried places to it."""

    def __init__(self, model: Callable[..., Any], engine: Engine, may_fall_back: bool) -> None:
        super().__init__(engine)
        self._target, self._may_fall_back = Target(model), may_fall_back
        self._follower, self._examples = Follower(model, engine), Examples()
        self._default_dtype = torch.get_default_dtype()
        self._is_deterministic = torch.are_deterministic_algorithms_enabled()
        # The own signatures that are traced no more, whatever the model's state.
        self._settled: set[Signature] = set()
        self._refusals: Counter[Signature] = Counter()
        self._may_differentiate = False
        self._confirmations = Confirmations()
        # Those of `_settled` for which only the model's own `forward` runs in PyTorch, and its layers are `_parts`.
        self._split: set[Signature] = set()
        self._parts: Parts | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self._target
        if target.running and threading.get_ident() in target.running:
            return target.forward(*args, **kwargs)
        if target.recording and threading.get_ident() in target.recording:
            with target.entered():
                return target.callable_for(self)(*args, **kwargs)
        return self._invoke(self._describe(args, kwargs))

    def _originals(self) -> tuple[object, ...]:
        return self._target.model, self._target.forward

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Where `inspect.signature` looks, for a library that asks what a `forward` takes."""
        return self._target.forward

    def __copy__(self) -> LiveModel:
        """Another compiled model of the same original."""
        return self._twin(self._target)

    def __deepcopy__(self, memo: dict[int, Any]) -> LiveModel:
        """A compiled model of a deep copy of the original, which may in its turn refer to this one."""
        twin = memo[id(self)] = self._twin(self._target)
        twin._target = copy.deepcopy(twin._target, memo)
        twin._follower = Follower(twin._target.model, twin._engine)
        return twin

    def _twin(self, target: Target) -> LiveModel:
        twin = LiveModel(target.model, self._engine.twin(), self._may_fall_back)
        twin._target, twin._examples = target.twin(), copy.copy(self._examples)
        return twin

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compiles for a call without making it."""
        own = self._describe(args, kwargs)
        while True:
            with contextlib.suppress(_Moved):
                self._trace(self._bound(own, self._situation()), [])
                break
        if self._parts is not None and own.signature in self._split:
            with self._parts.under(self._target.module, None):
                self._rehearse(self._bound(own, self._situation()))

    def _all_variants(self) -> list[Variant]:
        parts = list(self._parts.compiled.values()) if self._parts else []
        return [*super()._all_variants(), *(variant for part in parts for variant in part._all_variants())]

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        call = describe(args, kwargs)
        if len(kwargs) > 1:
            call = self._target.with_order(call, kwargs)
        if self._engine.has_gpus and torch.are_deterministic_algorithms_enabled() != self._is_deterministic:
            call = call.set_apart("the other setting of deterministic algorithms")
        if torch.get_default_dtype() is self._default_dtype and not is_autocast_on():
            return call
        return call.set_apart(f"default {torch.get_default_dtype()}, autocast {autocast_dtypes()}")

    def _is_repeatable(self, call: Invocation) -> bool:
        known = self._variants.get(call.signature, ())
        return super()._is_repeatable(call) and all(each.recording.result.cls is not Effects for each in known)

    def _situation(self) -> Situation:
        situation = self._follower.situation()
        self._variants = situation.variants
        return situation

    def _invoke(self, call: Invocation, stopwatch: Stopwatch | None = None) -> Any:
        if torch.is_grad_enabled():
            for leaf in call.leaves:
                if getattr(leaf, "requires_grad", False):
                    self._report([NEEDS_GRADIENTS])
                    return self._run_eagerly(call, stopwatch, with_gradients=True)
        latest = self._follower.latest
        if self._settled and call.signature in self._settled and not (latest and latest.family(call.signature)):
            return self._run_eagerly(call, stopwatch)
        while True:
            situation = self._situation()
            try:
                if situation.carried:
                    with self._engine.state_lock:
                        if situation is self._follower.latest:
                            return self._answer(self._bound(call, situation), stopwatch)
                    continue
                if stopwatch is None and (len(call.leaves) == 1 or not _has_repeats(call)):
                    for variant in situation.variants.get(call.signature, ()):
                        result = variant.recording.result
                        if (
                            result.cls is not Effects
                            and (made := variant.run_again(call.leaves, call.arrays)) is not None
                        ):
                            return unflatten(result, made)
                return self._answer(self._bound(call, situation), stopwatch)
            except _Moved:
                continue

    def _bound(self, own: Invocation, situation: Situation) -> Invocation:
        call = bound(own, situation)
        return bound(own.set_apart(_REPEATS), situation) if _has_repeats(call) and self._notices_repeats(call) else call

    def _notices_repeats(self, call: Invocation) -> bool:
        """`a is b` cannot be intercepted, so the first call that repeats a tensor is tried both ways in PyTorch."""
        key, repeats = (call.signature, first_positions(call.leaves)), call.binding.situation.repeats
        if repeats.get(key) is None:
            if call.given is None or len(set(key[1])) == len(key[1]) or self._is_eager(call):
                return False
            with self._engine.lock, self._target.entered(to_record=True):
                try:
                    written = self._follower.weights.released
                    repeats[key] = notices_repeats(self._carrier(call), call.signature[0], call.leaves, written)
                except Uncarried as request:
                    self._carry(call, request.places)
        return bool(repeats.get(key))

    def _answer(self, call: Invocation, stopwatch: Stopwatch | None) -> Any:
        tried = call.binding.situation.variants.get(call.signature, ())
        if self._fallbacks and any(variant.may_draw for variant in tried):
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
        progress: Progress | None = None,
    ) -> Any:
        if call.binding.values and variant.program.graph.writes:
            require_apart(variant, inputs, len(call.leaves) - len(call.binding.own.leaves))
        result = variant.recording.result
        containers = edited_containers(call.binding, result) if result.cls is Effects else None
        return finished(call, super()._run(variant, inputs, call, stopwatch, progress), containers)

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
        checks = [(variant, miss) for variant, miss in misses if miss.reason.failure is Failure.CHECK]
        self._confirmations.raise_if_known(checks)
        with self._engine.lock:
            if self._is_eager(call):
                variant = None
            elif situation is not self._follower.latest or situation.variants.get(call.signature, ()) != tuple(tried):
                raise _Moved
            else:
                variant = self._trace(call, checks)
        if variant is None:
            return self._run_eagerly(own, stopwatch)
        inputs = variant.inputs_of(call.leaves)
        try:
            if inputs is None:
                raise Unsupported("an argument shares its memory with a buffer that the model writes")
            return self._run(variant, inputs, call, stopwatch)
        except (Miss, RaisedInPyTorch) as miss:
            # Rounding can tip a comparison or a count the other way than in the traced run.
            situation.keep_only(lambda each: each is not variant)
            origin = miss.reason.origin if isinstance(miss, Miss) else None
            self._report([Fallback("one call", "its own trace does not hold for it in compiled code", origin)])
            return self._run_eagerly(own, stopwatch)

    def _trace(self, call: Invocation, checks: list[tuple[Variant, Miss]]) -> Variant | None:
        """A new variant, or None if the call must run in PyTorch. Raises what the model raises, or `_Moved`."""
        situation, own, _ = call.binding
        try:
            variant = self._record_freeing_numbers(call)
            self._report(_fallbacks_of(variant))
            others = situation.variants.get(call.signature, ())
            replaced, variant = merged(others, variant, self._follower.before_folding)
            variant.program.build()
        except Uncarried as request:
            self._carry(call, request.places)
        except _TooManyPaths as refusal:
            self._split_up(call, refusal)
        except Unsupported as refusal:
            tensors = [leaf for leaf in as_tensors(call.leaves) if is_array(leaf)]
            if len(set(map(id, tensors))) < len(tensors) and all(
                (x.is_cpu or x.is_cuda) and x.layout is torch.strided for x in tensors
            ):
                # A trace makes two objects of a repeated tensor, and so misses what eager has against that.
                with contextlib.suppress(Unsupported):
                    self._rehearse(call)
            self._give_up(call, refusal)
        except ModelRaised as raised:
            raise self._confirmations.explained(raised.error, checks) from None
        else:
            situation.variants[call.signature] = (*(each for each in others if each is not replaced), variant)
            situation.families[call.signature] = own.signature
            self._examples.add(own, variant, situation)
            return variant
        return None

    def _carry(self, call: Invocation, places: Sequence[Place]) -> None:
        """Raises `_Moved`, unless the call must run in PyTorch."""
        model, structure = self._carrier(call), call.signature[0]
        try:
            if call.binding.situation.widenings >= 2 * MOST_VARIANTS and self._may_fall_back:
                self._settled.add(call.binding.own.signature)
                raise Unsupported(f"the model keeps finding new places for its state, such as {places[0].name}")
            with LOCK:
                self._follower.carry(
                    call.binding.situation, places, lambda each: survey_of(model.carrying(each), structure)
                )
        except Unsupported as refusal:
            self._give_up(call, refusal)
            return
        raise _Moved

    def _carrier(self, call: Invocation) -> Carrier:
        situation, own, _ = call.binding
        model, order = self._target.callable_for(self), self._target.order_of(own.signature)
        return Carrier(model, situation.carried, situation.survey, order, stores=True)

    def _rehearse(self, call: Invocation) -> None:
        with self._target.entered(to_record=True):
            rehearse(self._carrier(call), call.signature[0], as_tensors(call.leaves), self._follower.weights.released)

    def _record_freeing_numbers(self, call: Invocation) -> Variant:
        """Numbers that are not steady are inputs, unless that costs a fallback."""
        numbers = {k: leaf for k, leaf in enumerate(call.leaves) if not is_array(leaf)}
        steady = self._steady_numbers(call, numbers)
        try:
            variant = self._record(call, steady)
            if len(steady) == len(numbers) or not _fallbacks_of(variant):
                return variant
        except Unsupported as refusal:
            if len(steady) == len(numbers) or isinstance(refusal, _TooManyPaths):
                raise
        return self._record(call, numbers)

    def _steady_numbers(self, call: Invocation, numbers: dict[int, Any]) -> dict[int, Any]:
        """An argument is a constant until a call brings another value for it. A carried number is known to change."""
        situation, own, _ = call.binding
        earlier = [variant.recording.fixed for variant in situation.family(own.signature)]
        given = {k: value for k, value in numbers.items() if k < len(own.leaves)}
        return {k: v for k, v in given.items() if all(repr(each.get(k)) == repr(v) for each in earlier)}

    def _record(self, call: Invocation, fixed: dict[int, Any]) -> Variant:
        if _REPEATS in call.signature[1]:
            raise Unsupported("the model notices that two of its arguments are one object")
        follower = self._follower
        if follower.restless is not None and self._may_fall_back:
            self._settled.add(call.binding.own.signature)
            raise Unsupported(f"{follower.restless} keeps changing, and each change takes a new trace")
        with self._target.entered(to_record=True):
            leaves = as_tensors(call.leaves)
            traced = trace_call(self._carrier(call), call.signature, leaves, fixed, follower.weights.released)
            if self._may_fall_back:
                self._require_few_paths(call, traced)
            follower.note(call.binding.situation, traced.survey, traced.folded)
            variant = Variant(traced.recording, self._engine, follower.before_folding)
            check_against_plain_run(traced, variant)
        for tensor in traced.written:
            follower.release(tensor)
        return variant

    def _has_too_many_variants(self, call: Invocation) -> bool:
        situation, own, _ = call.binding
        return len(situation.family(own.signature)) >= MOST_VARIANTS

    def _require_few_paths(self, call: Invocation, traced: Traced) -> None:
        if self._has_too_many_variants(call):
            guards = (step.origin for step in reversed(traced.recording.trace.steps) if step.operator == "guard")
            refusal = _TooManyPaths(f"it takes more than {MOST_VARIANTS} paths", next(guards, None))
        elif (origin := pinned_count(traced.recording)) is not None:
            refusal = _TooManyPaths("its Python depends on a count that comes from the data", origin)
        else:
            return
        for tensor in traced.written:
            self._follower.release(tensor)
        raise refusal

    def _give_up(self, call: Invocation, refusal: Unsupported) -> None:
        situation, own, _ = call.binding
        self._report([Fallback("the whole model", refusal.reason, refusal.origin)], refusal)
        is_named = not situation.survey.mentioned.isdisjoint(_DIFFERENTIATING)
        self._may_differentiate |= is_named or refusal.reason.startswith(COMPUTES_GRADIENTS)
        self._refusals[own.signature] += own.signature not in situation.eager
        situation.eager.add(own.signature)
        if self._refusals[own.signature] >= _MOST_REFUSALS or isinstance(refusal, DeviceFailure):
            self._settled.add(own.signature)
        if isinstance(refusal, DeviceFailure):
            situation.variants.pop(call.signature, None)

    @property
    def _own_code(self) -> str:
        return "the model's own forward"

    def _split_up(self, call: Invocation, refusal: Unsupported) -> None:
        from samewise.parts import Parts

        situation, own, _ = call.binding
        self._report([Fallback(self._own_code, refusal.reason, refusal.origin)], refusal)
        self._parts = self._parts or Parts(self._target.model, self._engine, self._report)
        self._split.add(own.signature)
        self._settled.add(own.signature)
        # A variant that learns from the data that it does not hold would do much of the work twice.
        family = situation.family(own.signature)
        situation.keep_only(lambda each: each not in family or not has_late_guard(each.program.graph))

    def _report(self, fallbacks: list[Fallback], cause: Exception | None = None) -> None:
        if fallbacks and not self._may_fall_back:
            first = fallbacks[0]
            cure = "with fallback=True, this would run in PyTorch"
            raise CompileError(located(f"cannot compile {first.what}: {first.reason}", first.origin, cure)) from cause
        is_first = not self._fallbacks
        self._fallbacks.update(dict.fromkeys(fallbacks))
        if fallbacks and is_first:
            more = f"\n  and {len(self._fallbacks) - 1} more: see .fallbacks" if len(self._fallbacks) > 1 else ""
            warnings.warn(f"{fallbacks[0]}{more}", FallbackWarning, stacklevel=callers_stack_level())

    def _run_eagerly(self, own: Invocation, stopwatch: Stopwatch | None = None, with_gradients: bool = False) -> Any:
        parts = self._parts if own.signature in self._split and not with_gradients else None
        with (
            contextlib.nullcontext() if with_gradients or (self._may_differentiate and not parts) else torch.no_grad(),
            parts.under(self._target.module, stopwatch) if parts else contextlib.nullcontext(),
            self._target.entered(),
        ):
            return run_in_eager(self._target.callable_for(self), own)


def _has_repeats(call: Invocation) -> bool:
    return len(set(map(id, call.leaves))) < len(call.leaves)


class _Moved(Exception):
    """The call must start again: it has more places to carry, or another thread has traced meanwhile."""


class _TooManyPaths(Unsupported):
    """Tracing on would not pay."""


def _fallbacks_of(variant: Variant) -> list[Fallback]:
    return [Fallback(node.step.operator, node.why, node.step.origin) for node in variant.program.graph.fallbacks]
