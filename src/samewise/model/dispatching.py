"""Finds the variant that holds for a call, and runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from samewise.calls.arrays import Arrays
from samewise.calls.signatures import Invocation, Signature, copy_back, require_separate
from samewise.calls.trees import unflatten
from samewise.codegen.kernel import Kernel
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Failure
from samewise.model.fallbacks import Fallbacks
from samewise.runtime.device import Stopwatch
from samewise.runtime.engine import Engine
from samewise.runtime.prefix import SharedPrefix
from samewise.runtime.program import Miss
from samewise.runtime.variant import Variant


class Interposer:
    """Given to a call in the place of a stopwatch, it runs each variant that the call comes to, in its own way."""

    def __call__(self, kernel: Kernel, value: Evaluator, seconds: float) -> None:
        """It times nothing."""

    def run(self, variant: Variant, inputs: Sequence[Any], arrays: Arrays) -> list[Any]:
        return variant.run(inputs, arrays)


class Dispatcher:
    """The variants of a model, by signature. A subclass says what becomes of a call that none of them holds for."""

    def __init__(self, engine: Engine, fallbacks: Fallbacks | None = None) -> None:
        self.engine, self.fallbacks = engine, fallbacks or Fallbacks(engine.options.fallback)
        self._variants: dict[Signature, tuple[Variant, ...]] = {}

    def all_variants(self) -> list[Variant]:
        return [variant for variants in self._variants.values() for variant in variants]

    def count_variants(self) -> int:
        return len(self.all_variants())

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        raise NotImplementedError

    def is_repeatable(self, call: Invocation) -> bool:
        """Whether making the call again would change nothing."""
        known = self._variants.get(call.signature, ())
        return bool(known) and not any(variant.program.graph.writes for variant in known)

    def invoke(self, call: Invocation, stopwatch: Stopwatch | None = None) -> Any:
        return self._try(self._variants.get(call.signature, ()), call, stopwatch)

    def _try(self, tried: Sequence[Variant], call: Invocation, stopwatch: Stopwatch | None) -> Any:
        misses: list[tuple[Variant, Miss]] = []
        prefix = SharedPrefix() if len(tried) > 1 else None
        for variant in tried:
            is_answered, result = self._attempt(variant, call, stopwatch, misses, prefix)
            if is_answered:
                return result
        is_answered, result = self._attempt_unlowered(call, stopwatch, misses)
        return result if is_answered else self._missed(call, tried, misses, stopwatch)

    def _attempt_unlowered(
        self, call: Invocation, stopwatch: Stopwatch | None, misses: list[tuple[Variant, Miss]]
    ) -> tuple[bool, Any]:
        """Lower precision may tip a comparison. That must neither raise nor ask for a path that eager does not take."""
        for variant, miss in [each for each in misses if each[1].may_come_of_rounding]:
            misses.remove((variant, miss))
            again: list[tuple[Variant, Miss]] = []
            own = None if isinstance(stopwatch, Interposer) else stopwatch
            is_answered, result = self._attempt(variant.unlowered, call, own, again)
            if is_answered:
                return True, result
            misses += [(variant, each) for _, each in again]
        return False, None

    def _attempt(
        self,
        variant: Variant,
        call: Invocation,
        stopwatch: Stopwatch | None,
        misses: list[tuple[Variant, Miss]],
        prefix: SharedPrefix | None = None,
    ) -> tuple[bool, Any]:
        """Whether the variant holds for the call, and if so the result. A condition that fails is added to `misses`."""
        inputs = variant.inputs_of(call.leaves)
        if inputs is None:
            return False, None
        if call.copies and variant.program.graph.writes:
            require_separate(call)
        try:
            return True, self._run(variant, inputs, call, stopwatch, prefix)
        except Miss as miss:
            if miss.reason.failure is Failure.CHECK:
                miss = variant.first_failure(miss, inputs, call.arrays)
            misses.append((variant, miss.with_traceback(None)))
            return False, None

    def _run(
        self,
        variant: Variant,
        inputs: Sequence[Any],
        call: Invocation,
        stopwatch: Stopwatch | None,
        prefix: SharedPrefix | None = None,
    ) -> Any:
        return unflatten(variant.recording.result, self._outputs(variant, inputs, call, stopwatch, prefix))

    def _outputs(
        self,
        variant: Variant,
        inputs: Sequence[Any],
        call: Invocation,
        stopwatch: Stopwatch | None,
        prefix: SharedPrefix | None,
    ) -> list[Any]:
        if isinstance(stopwatch, Interposer):
            results = stopwatch.run(variant, inputs, call.arrays)
        else:
            results = variant.run(inputs, call.arrays, stopwatch, prefix, call.free)
        if call.copies:
            positions = [k for external, _ in variant.program.graph.writes for k in external.positions]
            copy_back(call, [inputs[k] for k in positions if k < len(inputs)])
        return results

    def _add(self, variant: Variant) -> None:
        signature = variant.recording.signature
        self._variants[signature] = (*self._variants.get(signature, ()), variant)

    def _missed(
        self,
        call: Invocation,
        tried: Sequence[Variant],
        misses: list[tuple[Variant, Miss]],
        stopwatch: Stopwatch | None,
    ) -> Any:
        """Answers a call that none of the `tried` variants holds for."""
        raise NotImplementedError
