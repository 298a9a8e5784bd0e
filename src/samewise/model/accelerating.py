"""Sends the calls of a module, and those that reach its layers from outside it, to compiled code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samewise.capture import private
from samewise.capture.survey import Proxy
from samewise.model.differentiable import DifferentiableModel
from samewise.model.fallbacks import Fallback, Fallbacks
from samewise.model.following.original import Original
from samewise.runtime.engine import Engine

Module = torch.nn.Module

_TRAINING = Fallback("the whole model", "it is in training mode: call its eval() to have it compiled")
_TRANSFORMED = Fallback("a call", "it is under a transform of torch.func, a dispatch mode or forward-mode autograd")
# `nn.Module.__call__` calls this attribute in its own place, and copies and pickles of a module leave it out.
_LAYER_CALL = private.COMPILED_CALL[1]


class Acceleration:
    """What the entries of one module share. `exceptions` are the fallbacks that lie in a call, not in the model.

    The module's own `forward` is a model of `own_kind`, on the `engine`. A tolerance is a promise about its results
    alone, so a layer that is called from outside it has none.
    """

    def __init__(self, engine: Engine, own_kind: type[DifferentiableModel] = DifferentiableModel) -> None:
        plain = dataclasses.replace(engine.options, tolerance=None, calibration=None)
        self.own_kind, self.engine_of_layers = own_kind, engine if engine.options.tolerance is None else Engine(plain)
        self.engine, self.fallbacks, self.exceptions = engine, Fallbacks(engine.options.fallback), Fallbacks(True)
        # A layer that the module has let go of must be freed, and one that outlives it must not keep the others.
        self.entries: weakref.WeakKeyDictionary[Entry, None] = weakref.WeakKeyDictionary()
        self.plain_threads: list[int] = []

    @property
    def models(self) -> list[DifferentiableModel]:
        """Those of the entries that have been used."""
        return [entry.model for entry in self.entries if "model" in vars(entry)]

    def enter_layers(self, layers: list[Module]) -> None:
        """Gives an entry to each layer that is not compiled in some way already."""
        for layer in layers:
            is_accelerated = isinstance(getattr(vars(layer).get("forward"), "entry", None), Entry)
            if vars(layer).get(_LAYER_CALL) is None and not is_accelerated:
                vars(layer)[_LAYER_CALL] = Entry(self, layer, None)

    def leave_layers(self) -> None:
        for entry in list(self.entries):
            if vars(entry.module).get(_LAYER_CALL) is entry:
                leave_layer(entry.module)

    @contextlib.contextmanager
    def plainly(self) -> Iterator[None]:
        """Inside, this thread's calls of the module and its layers run in PyTorch."""
        self.plain_threads.append(threading.get_ident())
        try:
            yield
        finally:
            self.plain_threads.remove(threading.get_ident())


def leave_layer(layer: Module) -> None:
    if isinstance(vars(layer).get(_LAYER_CALL), Entry):
        del vars(layer)[_LAYER_CALL]


def _is_traced_by_pytorch() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


class ClassForward(Proxy):
    """The `forward` that a module's class has at the time of a call. Users replace it, and so does a trace."""

    def __init__(self, module: Module) -> None:
        self.__self__ = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        cls = type(self.__self__)
        return inspect.getattr_static(cls, "forward").__get__(self.__self__, cls)  # type: ignore[no-any-return]

    def _originals(self) -> tuple[object, ...]:
        return self.__self__, self.__wrapped__


class Entry(Proxy):
    """Stands for the `forward` of a module, or else for a whole call of it, with its hooks."""

    def __init__(self, acceleration: Acceleration, module: Module, forward: Callable[..., Any] | None) -> None:
        self._acceleration, self.module, self._forward = acceleration, module, forward
        self._plain = forward or private.call_with_hooks(module)
        acceleration.entries[self] = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        acceleration, thread = self._acceleration, threading.get_ident()
        if thread in acceleration.plain_threads or thread in Original.recording or _is_traced_by_pytorch():
            return self._plain(*args, **kwargs)
        if self.module.training or private.is_transformed():
            acceleration.exceptions.report([_TRAINING if self.module.training else _TRANSFORMED])
            with acceleration.plainly():
                return self._plain(*args, **kwargs)
        model = self.model
        if thread in model.original.running:
            return self._plain(*args, **kwargs)
        return model.invoke(model.describe(args, kwargs))

    @functools.cached_property
    def model(self) -> DifferentiableModel:
        # A class's own `__call__` has run by the time that a call comes here.
        is_whole = self._forward is None and type(self.module).__call__ is Module.__call__
        original, shared = Original(self.module if is_whole else self._plain, self.module), self._acceleration
        kind, engine = (
            (shared.own_kind, shared.engine) if self._forward else (DifferentiableModel, shared.engine_of_layers)
        )
        return kind(original, engine, shared.fallbacks, shared.exceptions, shared.plainly)

    def _originals(self) -> tuple[object, ...]:
        return self.module, self._forward

    def __reduce__(self) -> tuple[Any, ...]:
        """For a layer whose class copies all its attributes. The module's `forward` makes the entries anew."""
        return type(None), ()
