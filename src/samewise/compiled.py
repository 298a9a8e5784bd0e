"""`CompiledModel`: finds the variant that holds for a call, and runs it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samewise.errors import located
from samewise.explaining import Explanation, explain
from samewise.ir.graph import Failure
from samewise.ir.trace import Origin
from samewise.profiling import Profile, profile
from samewise.runtime.device import Stopwatch
from samewise.runtime.engine import Engine
from samewise.runtime.pool import thread_count
from samewise.runtime.program import Miss
from samewise.runtime.progress import Progress
from samewise.runtime.signatures import Invocation, Signature, copy_back, describe, require_separate
from samewise.runtime.trees import unflatten
from samewise.runtime.variant import Variant
from samewise.target import forking

if TYPE_CHECKING:
    from samewise.saving.exploring import Exploration


@dataclass(frozen=True)
class Fallback:
    """Something that runs in PyTorch: `what` is an operator, a `forward`, or "the whole model"."""

    what: str
    reason: str
    origin: Origin | None = None

    def __str__(self) -> str:
        return located(f"{self.what} runs in PyTorch: {self.reason}", self.origin)


class CompiledModel:
    """A model as native code. Call it as the model is called: tensors give tensors, and NumPy arrays give arrays."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._variants: dict[Signature, tuple[Variant, ...]] = {}
        self._fallbacks: dict[Fallback, None] = {}
        self._exploration: Exploration | None = None
        forking.awaited(engine.state_lock)
        forking.awaited(engine.lock)

    @property
    def variants(self) -> int:
        """How many traces it holds: 1, unless the model's Python has taken another path."""
        return len(self._all_variants())

    @property
    def fallbacks(self) -> list[Fallback]:
        """What runs in PyTorch, each with the reason and the user's line."""
        return list(self._fallbacks)

    @property
    def threads(self) -> int:
        """How many threads one call may use. It can be set."""
        return self._engine.threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        self._engine.threads = thread_count(count)

    def explain(self) -> Explanation:
        """The sizes that it accepts, its results' shapes as formulas, its guards and fallbacks, and what was fused."""
        return explain(self._all_variants(), self.fallbacks)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._describe(args, kwargs)
        for variant in self._variants.get(call.signature, ()):
            if (results := variant.run_again(call.leaves, call.arrays)) is not None:
                return unflatten(variant.recording.result, results)
        return self._invoke(call)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Prints each kernel of a call with its layers, its time, its GFLOP/s and its share of the FMA peak.

        The call is made several times, unless the model writes to an argument, a buffer or an attribute.
        """
        call = self._describe(args, kwargs)
        once = not self._is_repeatable(call)
        is_on_gpu = any(variant.device is not self._engine.cpu for variant in self._all_variants())
        found = profile(
            lambda stopwatch: self._invoke(call, stopwatch),
            None if is_on_gpu else self._engine.cpu.target,
            self.threads,
            once,
        )
        print(found)
        return found

    def save(self, path: str | os.PathLike[str]) -> list[str]:
        """Writes one file, atomically, which `samewise.load` runs on any CPU and without PyTorch.

        The model is first traced on the paths that other sizes would take. The result describes each path that the
        file still lacks: a call that takes it will raise, unless such a call has been made before saving.
        """
        from samewise.saving.container import write_atomically

        pieces, uncovered = self._packed()
        write_atomically(Path(path), pieces)
        return uncovered

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the saved file. The target and the number of threads are those of the process that unpickles."""
        from samewise.saving.model import load_bytes

        return load_bytes, (b"".join(self._packed()[0]),)

    def _packed(self) -> tuple[list[bytes | memoryview], list[str]]:
        """The saved file in pieces, and the paths that it lacks."""
        from samewise.saving.exploring import pack_explored

        return pack_explored(self)  # type: ignore[arg-type]  # A model that came from a file has its own way.

    def _all_variants(self) -> list[Variant]:
        return [variant for variants in self._variants.values() for variant in variants]

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        return describe(args, kwargs)

    def _is_repeatable(self, call: Invocation) -> bool:
        known = self._variants.get(call.signature, ())
        return bool(known) and not any(variant.program.graph.writes for variant in known)

    def _invoke(self, call: Invocation, stopwatch: Stopwatch | None = None) -> Any:
        return self._try(self._variants.get(call.signature, ()), call, stopwatch)

    def _try(self, tried: Sequence[Variant], call: Invocation, stopwatch: Stopwatch | None) -> Any:
        misses: list[tuple[Variant, Miss]] = []
        progress = Progress() if len(tried) > 1 else None
        for variant in tried:
            is_answered, result = self._attempt(variant, call, stopwatch, misses, progress)
            if is_answered:
                return result
        return self._missed(call, tried, misses, stopwatch)

    def _attempt(
        self,
        variant: Variant,
        call: Invocation,
        stopwatch: Stopwatch | None,
        misses: list[tuple[Variant, Miss]],
        progress: Progress | None = None,
    ) -> tuple[bool, Any]:
        """Whether the variant holds for the call, and if so the result. A condition that fails is added to `misses`."""
        inputs = variant.inputs_of(call.leaves)
        if inputs is None:
            return False, None
        if call.copies and variant.program.graph.writes:
            require_separate(call)
        try:
            return True, self._run(variant, inputs, call, stopwatch, progress)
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
        progress: Progress | None = None,
    ) -> Any:
        results = variant.run(inputs, call.arrays, stopwatch, progress)
        if call.copies:
            positions = [k for external, _ in variant.program.graph.writes for k in external.positions]
            copy_back(call, [inputs[k] for k in positions if k < len(inputs)])
        return unflatten(variant.recording.result, results)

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
