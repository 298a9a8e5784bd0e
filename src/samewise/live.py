"""A compiled model that has the original at hand, and so can trace a call that it has no code for."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from samewise.capture import (
    Capture,
    autocast_dtypes,
    callers_stack_level,
    capture,
    find_difference,
    first_positions,
    generator_states,
    is_autocast_on,
    notices_repeats,
    operands_of,
    origin_of,
    rehearse,
    set_generator_states,
)
from samewise.compiled import CompiledModel, Fallback
from samewise.errors import CompileError, DeviceFailure, FallbackWarning, Unsupported, located
from samewise.ir import graph
from samewise.ir.graph import Failure
from samewise.merging import without_idle_guard
from samewise.other_size import at_another_size, has_valid_data
from samewise.paths import has_late_guard, pinned_count
from samewise.runtime.arrays import NUMPY
from samewise.runtime.device import Stopwatch
from samewise.runtime.engine import Engine
from samewise.runtime.fallback import RaisedInPyTorch
from samewise.runtime.program import Miss
from samewise.runtime.signatures import (
    Invocation,
    Signature,
    as_tensors,
    describe,
    is_array,
    overlapping,
    with_constants,
)
from samewise.runtime.trees import Structure, flatten, unflatten
from samewise.runtime.variant import Recording, Variant, error_for
from samewise.weights import WeightWatch

if TYPE_CHECKING:
    from samewise.parts import Parts

MOST_VARIANTS = 8
# A model that takes longer than this to trace is checked against a plain run at one size, and not at two.
_SLOW_SECONDS = 0.4
_REPEATS = "a tensor is repeated"


class LiveModel(CompiledModel):
    def __init__(self, model: Callable[..., Any], engine: Engine, may_fall_back: bool) -> None:
        super().__init__(engine)
        self._model, self._may_fall_back = model, may_fall_back
        self._default_dtype = torch.get_default_dtype()
        self._is_deterministic = torch.are_deterministic_algorithms_enabled()
        self._eager: set[Signature] = set()
        # The checks that PyTorch has been seen to raise for, which need no trace the next time.
        self._confirmed: set[tuple[Variant, int, str]] = set()
        owner = getattr(model, "__self__", model)
        self._module = owner if isinstance(owner, torch.nn.Module) else None
        self._weights = WeightWatch(self._module)
        # Those of `_eager` for which only the model's own `forward` runs in PyTorch, and its layers are `_parts`.
        self._split: set[Signature] = set()
        self._parts: Parts | None = None
        self._repeats: dict[tuple[Signature, tuple[int, ...]], bool | None] = {}

    def _all_variants(self) -> list[Variant]:
        parts = list(self._parts.compiled.values()) if self._parts else []
        return [*super()._all_variants(), *(variant for part in parts for variant in part._all_variants())]

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        call = describe(args, kwargs)
        if len(call.leaves) > 1 and len(set(map(id, call.leaves))) < len(call.leaves) and self._notices_repeats(call):
            return _set_apart(call, _REPEATS)
        if self._engine.has_gpus and torch.are_deterministic_algorithms_enabled() != self._is_deterministic:
            call = _set_apart(call, "the other setting of deterministic algorithms")
        if torch.get_default_dtype() is self._default_dtype and not is_autocast_on():
            return call
        return _set_apart(call, f"default {torch.get_default_dtype()}, autocast {autocast_dtypes()}")

    def _notices_repeats(self, call: Invocation) -> bool:
        """`a is b` cannot be intercepted, so the first call that repeats a tensor is tried both ways in PyTorch."""
        key = call.signature, first_positions(call.leaves)
        if self._repeats.get(key) is None:
            if call.given is None or len(set(key[1])) == len(key[1]):
                self._repeats[key] = False
            else:
                with self._engine.lock:
                    written = self._weights.released
                    self._repeats[key] = notices_repeats(self._model, call.signature[0], call.leaves, written)
        return bool(self._repeats[key])

    def _invoke(self, call: Invocation, stopwatch: Stopwatch | None = None) -> Any:
        # Only an operator in PyTorch can draw random numbers.
        call = call._replace(random_state=generator_states()) if self._fallbacks and self._variants else call
        try:
            return super()._invoke(call, stopwatch)
        except RaisedInPyTorch:
            # The model may catch it, or may have raised another error sooner.
            return self._missed(call, self._variants.get(call.signature, ()), [], stopwatch)
        except Unsupported as refusal:
            self._give_up(call, refusal)
            return self._run_eagerly(call, stopwatch)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compiles for a call without making it."""
        call = self._describe(args, kwargs)
        self._trace(call, [], may_split=True)
        if self._parts is not None and call.signature in self._split:
            with self._parts.under(self._module, None):
                rehearse(self._model, call.signature[0], as_tensors(call.leaves), self._weights.released)

    def _missed(
        self,
        call: Invocation,
        tried: Sequence[Variant],
        misses: list[tuple[Variant, Miss]],
        stopwatch: Stopwatch | None,
    ) -> Any:
        if call.random_state is not None and tried:
            set_generator_states(call.random_state)  # Drawing again would favour the paths that are traced.
        checks = [(variant, miss) for variant, miss in misses if miss.reason.failure is Failure.CHECK]
        for failed, miss in checks:
            if (failed, miss.reason.step, miss.reason.message) in self._confirmed:
                raise error_for(miss)
        with self._engine.lock:
            is_outdated = call.signature not in self._eager and self._variants.get(call.signature, ()) != tuple(tried)
            variant = None if is_outdated or call.signature in self._eager else self._trace(call, checks, True)
        if is_outdated:
            return self._invoke(call, stopwatch)  # Another thread has traced meanwhile.
        if variant is None:
            return self._run_eagerly(call, stopwatch)
        inputs = variant.inputs_of(call.leaves)
        try:
            if inputs is None:
                raise Unsupported("an argument shares its memory with a buffer that the model writes")
            return self._run(variant, inputs, call, stopwatch)
        except (Miss, RaisedInPyTorch) as miss:
            # Rounding can tip a comparison or a count the other way than in the traced run.
            self._variants[call.signature] = tuple(
                each for each in self._variants[call.signature] if each is not variant
            )
            origin = miss.reason.origin if isinstance(miss, Miss) else None
            self._report([Fallback("one call", "its own trace does not hold for it in compiled code", origin)])
            return self._run_eagerly(call, stopwatch)

    def _trace(self, call: Invocation, checks: list[tuple[Variant, Miss]], may_split: bool = False) -> Variant | None:
        """A new variant, or None if the call must run in PyTorch. Raises what the model raises."""
        self._require_unchanged()
        leaves, may_split = as_tensors(call.leaves), may_split and self._may_fall_back
        numbers = {k: leaf for k, leaf in enumerate(leaves) if not is_array(leaf)}
        steady = self._steady_numbers(call.signature, numbers)
        try:
            try:
                variant = self._record(call.signature, leaves, steady, may_split)
            except Unsupported as refusal:
                if steady == numbers or isinstance(refusal, _TooManyPaths):
                    raise
                variant = None
            if variant is None or (len(steady) < len(numbers) and _fallbacks_of(variant)):
                variant = self._record(call.signature, leaves, numbers, may_split)
        except _TooManyPaths as refusal:
            self._split_up(call, refusal)
            return None
        except Unsupported as refusal:
            tensors = [leaf for leaf in leaves if is_array(leaf)]
            if len(set(map(id, tensors))) < len(tensors) and all(
                (x.is_cpu or x.is_cuda) and x.layout is torch.strided for x in tensors
            ):
                # A trace makes two objects of a repeated tensor, and so misses what eager has against that.
                rehearse(self._model, call.signature[0], leaves, self._weights.released)
            self._give_up(call, refusal)
            return None
        except _ModelRaised as raised:
            raise self._explained(raised.error, checks) from None
        self._report(_fallbacks_of(variant))
        others = self._variants.get(call.signature, ())
        replaced, variant = self._merged(others, variant)
        try:
            variant.program.build()
        except Unsupported as refusal:
            self._give_up(call, refusal)
            return None
        self._variants[call.signature] = (*(each for each in others if each is not replaced), variant)
        return variant

    def _merged(self, others: Sequence[Variant], new: Variant) -> tuple[Variant | None, Variant]:
        """One of `others` and a variant that serves its calls and those of `new`; or else None and `new`."""
        for old in others:
            if (recording := without_idle_guard(old.recording, new.recording)) is not None:
                both = Variant(recording, self._engine, self._require_unchanged)
                # Lowering has guards of its own, which follow the example.
                if both.program.holds_for(new.program.graph.example):
                    return old, both
        return None, new

    def _steady_numbers(self, signature: Signature, numbers: dict[int, Any]) -> dict[int, Any]:
        """A number is a constant until a call brings another value for it."""
        earlier = [variant.recording.fixed for variant in self._variants.get(signature, ())]
        return {k: v for k, v in numbers.items() if all(repr(each.get(k)) == repr(v) for each in earlier)}

    def _record(
        self, signature: Signature, leaves: Sequence[Any], fixed: dict[int, Any], may_split: bool = False
    ) -> Variant:
        if _REPEATS in signature[1]:
            raise Unsupported("the model notices that two of its arguments are one object")
        inputs, structure = with_constants(signature[0], leaves, list(fixed))
        start = time.perf_counter()
        try:
            captured = capture(self._model, structure, inputs)
        except Unsupported:
            raise
        except Exception as error:
            raise _ModelRaised(error) from None
        is_slow = time.perf_counter() - start > _SLOW_SECONDS
        released = set(map(id, self._weights.released))
        state = tuple(k for k, tensor in enumerate(captured.weights) if id(tensor) in released)
        parts = captured.trace, captured.weights, captured.result
        recording = Recording(signature, fixed, overlapping(inputs), *parts, state)
        self._accept(captured)
        if may_split:
            self._require_few_paths(recording, captured)
        variant = Variant(recording, self._engine, self._require_unchanged)
        self._check_against_plain_run(structure, inputs, captured, variant, is_slow)
        pairs = enumerate(zip(captured.trace.weights, captured.weights, strict=True))
        self._weights.add(
            [(weight.name, tensor) for k, (weight, tensor) in pairs if not weight.literal and k not in captured.written]
        )
        for k in captured.written:
            self._require_only_state(captured.weights[k])
        return variant

    def _accept(self, captured: Capture) -> None:
        """May raise `Unsupported`, for a trace that would do for a whole model."""

    def _has_too_many_variants(self, signature: Signature) -> bool:
        return len(self._variants.get(signature, ())) >= MOST_VARIANTS

    def _require_few_paths(self, recording: Recording, captured: Capture) -> None:
        if self._has_too_many_variants(recording.signature):
            guards = (step.origin for step in reversed(recording.trace.steps) if step.operator == "guard")
            refusal = _TooManyPaths(f"it takes more than {MOST_VARIANTS} paths", next(guards, None))
        elif (origin := pinned_count(recording)) is not None:
            refusal = _TooManyPaths("its Python depends on a count that comes from the data", origin)
        else:
            return
        for k in captured.written:
            self._require_only_state(captured.weights[k])
        raise refusal

    def _check_against_plain_run(
        self, structure: Structure, inputs: Sequence[Any], captured: Capture, variant: Variant, is_slow: bool
    ) -> None:
        def resized(larger: bool) -> list[Any] | None:
            other = at_another_size(variant.program.graph, inputs, larger)
            return other if other is not None and has_valid_data(variant, other) else None

        other, is_whole = resized(larger=False), variant.program.graph.is_one_segment
        first, second = (other, None) if is_slow and is_whole and other is not None else (inputs, other)
        # What a cache that only grows holds for the example may depend on a larger call before it.
        later = (larger, inputs) if captured.changed and (larger := resized(larger=True)) else ()
        if difference := find_difference(self._model, structure, first, captured, second, *later):
            raise Unsupported(difference)

    def _require_only_state(self, tensor: torch.Tensor) -> None:
        """A weight that this trace writes is state from now on, so no earlier variant may have taken it as fixed."""
        self._weights.release(tensor)
        for signature, variants in self._variants.items():
            self._variants[signature] = tuple(each for each in variants if not each.takes_as_fixed(tensor))

    def _explained(self, error: Exception, checks: list[tuple[Variant, Miss]]) -> Exception:
        operands = operands_of(error)
        for variant, miss in checks:
            if miss.reason.error == type(error).__name__:
                self._confirmed.add((variant, miss.reason.step, miss.reason.message))
                return error_for(miss, f"PyTorch says: {error}")
        if len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError):
            error.args = (located(error.args[0], origin_of(error), operands),)
        return error

    def _give_up(self, call: Invocation, refusal: Unsupported) -> None:
        self._report([Fallback("the whole model", refusal.reason, refusal.origin)], refusal)
        self._eager.add(call.signature)
        if isinstance(refusal, DeviceFailure):
            self._variants.pop(call.signature, None)

    @property
    def _own_code(self) -> str:
        return "the model's own forward"

    def _split_up(self, call: Invocation, refusal: Unsupported) -> None:
        from samewise.parts import Parts

        self._report([Fallback(self._own_code, refusal.reason, refusal.origin)], refusal)
        self._parts = self._parts or Parts(self._model, self._engine, self._report)
        self._split.add(call.signature)
        self._eager.add(call.signature)
        # A variant that learns from the data that it does not hold would do much of the work twice.
        variants = self._variants.get(call.signature, ())
        self._variants[call.signature] = tuple(each for each in variants if not has_late_guard(each.program.graph))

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

    def _run_eagerly(self, call: Invocation, stopwatch: Stopwatch | None = None) -> Any:
        args, kwargs = (
            call.given
            if call.arrays is not NUMPY and call.given
            else unflatten(call.signature[0], as_tensors(call.leaves))
        )
        parts = self._parts if call.signature in self._split else None
        if parts is not None and (changed := self._weights.changes(torch.nn.Parameter)):
            raise _outdated("this call runs partly in PyTorch", changed[0])
        with torch.no_grad(), parts.under(self._module, stopwatch) if parts else contextlib.nullcontext():
            result = self._model(*args, **kwargs)
        if call.arrays is not NUMPY:
            return result
        for original, copy in call.copies:
            if copy.flags.writeable:
                original[...] = copy
        leaves, structure = flatten(result, lambda value: isinstance(value, torch.Tensor))
        return unflatten(structure, [np.asarray(leaf.detach().cpu()) for leaf in leaves])

    def _require_unchanged(self) -> None:
        """New code is made from the model as it is now, and must not mix that with what older code holds."""
        if self._variants and not self._eager and (changed := self._weights.changes()):
            raise _outdated("this call needs new code", changed[0])


def _set_apart(call: Invocation, circumstance: str) -> Invocation:
    """The call with a signature that no call without that circumstance has."""
    return call._replace(signature=(call.signature[0], (*call.signature[1], circumstance)))


def _outdated(need: str, changed: str) -> CompileError:
    return CompileError(f"{need}, and {changed} has changed since the model was compiled: compile again")


class _TooManyPaths(Unsupported):
    """Tracing on would not pay."""


class _ModelRaised(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


def _fallbacks_of(variant: Variant) -> list[Fallback]:
    nodes = (node for node in variant.program.graph.nodes if isinstance(node, graph.Fallback))
    return [Fallback(node.step.operator, node.why, node.step.origin) for node in nodes]
