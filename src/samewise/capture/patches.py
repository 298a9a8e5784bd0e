"""What is swapped in Python and PyTorch while a model is traced. Other threads get the behaviour that they had."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samewise.capture import fast_paths, private, substitutes
from samewise.capture.marks import generator_states
from samewise.capture.origins import Locator, call_layer
from samewise.capture.stand_ins import code_with_stand_ins
from samewise.capture.survey import Survey
from samewise.errors import Unsupported

_OVERRIDE_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


@contextlib.contextmanager
def patched(survey: Survey, locator: Locator) -> Iterator[None]:
    thread = threading.get_ident()
    is_active = True
    rewritten = 0
    seeding = _Seeding()

    def on_this_thread(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def choose(*args: Any, **kwargs: Any) -> Any:
            if is_active and threading.get_ident() == thread:
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        return choose

    def swap(owner: object, name: str, replacement: Callable[..., Any]) -> None:
        original = vars(owner)[name]
        undo.callback(setattr, owner, name, original)
        setattr(owner, name, on_this_thread(original, replacement))

    def install_stand_ins() -> None:
        nonlocal rewritten
        for function in survey.functions[rewritten:]:
            if (code := code_with_stand_ins(function)) is not function.__code__:
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code
        rewritten = len(survey.functions)

    def call_module(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer = locator.layer
        if survey.name_of(module) is None:
            with private.unobserved():
                survey.extend(module, f"{outer}.{type(module).__name__}".lstrip("."))
            install_stand_ins()
        locator.layer = survey.name_of(module) or ""
        try:
            return call_layer(locator.layer, original, (module, *args), kwargs)
        finally:
            locator.layer = outer

    with contextlib.ExitStack() as undo:
        install_stand_ins()
        swap(torch.nn.Module, "__call__", call_module)
        swap(torch.ScriptFunction, "__call__", _call_script)
        # Libraries then skip their shortcuts that depend on data.
        swap(torch.compiler, "is_compiling", lambda _: True)
        swap(*private.CHECK, _check)
        swap(torch.nn.TransformerEncoder, "forward", fast_paths.encode)
        swap(*private.FAST_ATTENTION, lambda _, *args, **kwargs: fast_paths.attend(*args, **kwargs))
        swap(*private.FAST_ENCODER_LAYER, lambda _, *args, **kwargs: fast_paths.encode_layer(*args, **kwargs))
        # Layers that noticed the mode would leave the path that they take in eager.
        swap(torch.overrides, "has_torch_function", lambda *_: False)
        swap(torch, "cond", _choose_branch)
        swap(torch, "manual_seed", seeding.set_state)
        swap(torch, "set_rng_state", seeding.set_state)
        # These functions would hand themselves to the mode, which is off while it handles a call. They read sizes.
        for module in (torch.nn.functional, torch.functional):
            for name in vars(module).keys() & _OVERRIDE_TESTS:
                swap(module, name, _has_substitute)
        undo.callback(private.set_size_method, "numel", torch.Size.numel)
        private.set_size_method("numel", on_this_thread(torch.Size.numel, lambda _, size: math.prod(size)))
        try:
            yield
        finally:
            is_active = False  # A module that was imported meanwhile may have kept a replacement.
    if seeding.matters():
        raise Unsupported("the model sets the state of the random generator")


class _Seeding:
    """A trace does not record seeding, so it holds only if the model draws nothing and puts the generator back."""

    def __init__(self) -> None:
        self._initial = self._latest = _generator_state()
        self._was_set = self._has_drawn = False

    def set_state(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._has_drawn |= _generator_state() != self._latest
        result = original(*args, **kwargs)
        self._was_set, self._latest = True, _generator_state()
        return result

    def matters(self) -> bool:
        return self._was_set and (self._has_drawn or not _generator_state() == self._latest == self._initial)


def _generator_state() -> bytes:
    with private.unobserved():
        return b"".join(state.numpy().tobytes() for state in generator_states())


def _call_script(original: Any, script: object, /, *args: Any, **kwargs: Any) -> Any:
    python = private.python_behind(script)
    return original(script, *args, **kwargs) if python is None else python(*args, **kwargs)


def _has_substitute(_: Any, *operands: Any) -> bool:
    # Between this frame and the function that asks lies the choice by thread.
    return substitutes.has_substitute(sys._getframe(2).f_code, operands)


def _choose_branch(_: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """`torch.cond`, as the `if` that it stands for."""
    return (true_fn if pred else false_fn)(*operands)


def _check(original: Any, error_type: type, condition: object, message: object) -> None:
    if condition is not True:
        original(error_type, condition, message)
