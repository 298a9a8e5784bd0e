"""Runs a `forward` in PyTorch, with the layers that it calls compiled.

This is for Python that takes too many paths to trace them all, such as a loop over detections. The model is not
changed: its own code runs, and while it does, this thread's calls of its layers come here.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch

from samewise.capture import Capture, private
from samewise.capture.bytecode import names_in
from samewise.capture.survey import Survey
from samewise.compiled import Fallback
from samewise.errors import Unsupported
from samewise.live import MOST_VARIANTS, LiveModel
from samewise.runtime.device import Stopwatch
from samewise.runtime.engine import Engine
from samewise.runtime.signatures import Invocation, Signature
from samewise.runtime.variant import Variant

Module = torch.nn.Module


class _Diversion(threading.local):
    """Stands in `nn.Module` for as long as some thread needs it. `divert` gives what to call in place of a layer."""

    divert: Callable[[Module], Callable[..., Any] | None] | None = None
    _lock, _users = threading.Lock(), 0

    def __get__(self, module: Module | None, _: type) -> Callable[..., Any] | None:
        return None if module is None or self.divert is None else self.divert(module)

    @contextlib.contextmanager
    def to(self, divert: Callable[[Module], Callable[..., Any] | None] | None) -> Iterator[None]:
        outer, self.divert = self.divert, divert
        self._count(1)
        try:
            yield
        finally:
            self.divert = outer
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            _Diversion._users += change
            if (_Diversion._users, change) in ((1, 1), (0, -1)):
                setattr(*private.COMPILED_CALL, self if change > 0 else None)


_diversion = _Diversion()


class Parts:
    """The layers of one model, each compiled when it is first called."""

    def __init__(self, model: object, engine: Engine, report: Callable[[list[Fallback]], None]) -> None:
        self.engine, self.report, self.survey = engine, report, Survey(model)
        self.compiled: dict[int, Part] = {}

    @contextlib.contextmanager
    def under(self, caller: object, stopwatch: Stopwatch | None) -> Iterator[None]:
        """Inside, `caller` runs in PyTorch, and so does a layer that was made during the call."""

        def divert(module: Module) -> Callable[..., Any] | None:
            if module is caller or (name := self.survey.name_of(module)) is None:
                return None
            return lambda *args, **kwargs: self._call(module, name, args, kwargs, stopwatch)

        with _diversion.to(divert):
            yield

    def _call(self, module: Module, name: str, args: Any, kwargs: dict[str, Any], stopwatch: Stopwatch | None) -> Any:
        with _diversion.to(None):
            if id(module) not in self.compiled:
                with self.engine.lock:
                    self.compiled.setdefault(id(module), Part(module, name, self))
            return self.compiled[id(module)].call(args, kwargs, stopwatch)


class Part(LiveModel):
    """Its callers are Python that no trace sees, so it watches for anything that passes between them by attribute."""

    _parts: Parts

    def __init__(self, module: Module, name: str, parts: Parts) -> None:
        # A class's own `__call__` has run by the time that a call comes here.
        has_own_call = type(module).__call__ is not Module.__call__
        super().__init__(private.call_with_hooks(module) if has_own_call else module, parts.engine, may_fall_back=True)
        self._parts, self._name, self._survey = parts, name or type(module).__name__, Survey(module)
        self._caches: set[str] = set()
        self._is_eager = False

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], stopwatch: Stopwatch | None) -> Any:
        call = self._describe(args, kwargs)
        if call.given is None:
            call = call._replace(given=(args, kwargs))
            self._stop_compiling("its caller gives it a NumPy array")
        if not self._is_eager:
            changed = [name for name, _ in self._survey.changes() if name not in self._caches]
            if changed := changed or self._weights.changed_tensors():
                self._stop_compiling(f"{changed[0]} changes between its calls")
        return self._run_eagerly(call, stopwatch) if self._is_eager else self._invoke(call, stopwatch)

    def _stop_compiling(self, reason: str) -> None:
        self._is_eager = True
        self._report([Fallback(self._own_code, reason)])

    @property
    def _own_code(self) -> str:
        return f'the forward of layer "{self._name}"'

    def _steady_numbers(self, signature: Signature, numbers: dict[int, Any]) -> dict[int, Any]:
        """A number that a caller passes is most often a size."""
        return {}

    def _has_too_many_variants(self, signature: Signature) -> bool:
        return sum(map(len, self._variants.values())) + len(self._eager) >= MOST_VARIANTS

    def _accept(self, captured: Capture) -> None:
        """Compiled code sets no attributes, so the layer must be their only reader."""
        if captured.changed:
            own = set(self._survey.functions)
            others = set().union(*(_names_used_by(each) for each in self._parts.survey.functions if each not in own))
            for name in captured.changed:
                attribute = name.rpartition(".")[2]
                if attribute in others or not attribute.isidentifier():
                    raise Unsupported(f"it sets {name}, which its callers may read")
            self._caches.update(captured.changed)

    def _give_up(self, call: Invocation, refusal: Unsupported) -> None:
        self._split_up(call, refusal)

    def _split_up(self, call: Invocation, refusal: Unsupported) -> None:
        super()._split_up(call, refusal)
        self._is_eager |= self._has_too_many_variants(call.signature)

    def _report(self, fallbacks: list[Fallback], cause: Exception | None = None) -> None:
        self._parts.report(fallbacks)

    def _run_eagerly(self, call: Invocation, stopwatch: Stopwatch | None = None) -> Any:
        assert call.given is not None
        with self._parts.under(self._module, stopwatch):
            return self._model(*call.given[0], **call.given[1])

    def _require_unchanged(self) -> None:
        """`call` has seen to that."""

    def _all_variants(self) -> list[Variant]:
        return [variant for variants in self._variants.values() for variant in variants]


def _names_used_by(function: FunctionType) -> set[str]:
    code = function.__code__
    return {*names_in(code), *code.co_freevars, *(each for each in code.co_consts if isinstance(each, str))}
