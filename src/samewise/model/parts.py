"""Runs a `forward` in PyTorch, with the layers that it calls compiled.

This is for Python that takes too many paths to trace them all, such as a loop over detections. The model is not
changed: its own code runs, and while it does, this thread's calls of its layers come here.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samewise.calls.signatures import Invocation
from samewise.capture import private
from samewise.capture.survey import Survey
from samewise.errors import Unsupported
from samewise.model.fallbacks import Fallback, Fallbacks
from samewise.model.following.original import Original
from samewise.model.live import LiveModel
from samewise.model.tracing import MOST_VARIANTS
from samewise.runtime.device import Stopwatch
from samewise.runtime.engine import Engine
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

    def __init__(self, model: object, engine: Engine, fallbacks: Fallbacks) -> None:
        self.engine, self.fallbacks, self.survey = engine, fallbacks, Survey(model)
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
            return self.compiled[id(module)].call_timed(args, kwargs, stopwatch)


class Part(LiveModel):
    """A layer. What passes between it and its callers by attribute is followed as for any model."""

    # A number that a caller passes is most often a size.
    FIXES_NUMBERS = False
    _parts: Parts

    def __init__(self, module: Module, name: str, parts: Parts) -> None:
        # A class's own `__call__` has run by the time that a call comes here.
        has_own_call = type(module).__call__ is not Module.__call__
        super().__init__(
            Original(private.call_with_hooks(module) if has_own_call else module), parts.engine, parts.fallbacks
        )
        self._parts, self._name = parts, name or type(module).__name__
        self._has_stopped = False

    def call_timed(self, args: tuple[Any, ...], kwargs: dict[str, Any], stopwatch: Stopwatch | None) -> Any:
        call = self.describe(args, kwargs)
        if call.given is None:
            self._has_stopped = True
            self.fallbacks.report([Fallback(self._own_code, "its caller gives it a NumPy array")])
        return self._run_eagerly(call, stopwatch) if self._has_stopped else self.invoke(call, stopwatch)

    @property
    def _own_code(self) -> str:
        return f'the forward of layer "{self._name}"'

    def _has_too_many_variants(self, call: Invocation) -> bool:
        return sum(map(len, self._variants.values())) + len(self._settled) >= MOST_VARIANTS

    def _give_up(self, call: Invocation, refusal: Unsupported) -> None:
        self._split_up(call, refusal)

    def _split_up(self, call: Invocation, refusal: Unsupported) -> None:
        super()._split_up(call, refusal)
        self._has_stopped |= self._has_too_many_variants(call)

    def _run_eagerly(self, own: Invocation, stopwatch: Stopwatch | None = None, with_gradients: bool = False) -> Any:
        args, kwargs = own.arguments
        with self._parts.under(self.original.module, stopwatch):
            return self.original.model(*args, **kwargs)

    def all_variants(self) -> list[Variant]:
        return [variant for variants in self._variants.values() for variant in variants]
