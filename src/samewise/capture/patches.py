"""What is swapped in Python and PyTorch while a model is traced. Other threads get the behaviour that they had."""

from __future__ import annotations

import contextlib
import functools
import math
import queue
import random
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import FrameType
from typing import Any

import numpy as np
import torch

from samewise.capture import fast_paths, memoised, private, substitutes
from samewise.capture.holders import Definition
from samewise.capture.marks import generator_states
from samewise.capture.origins import call_layer
from samewise.capture.recorder import Recorder
from samewise.capture.stand_ins import code_with_stand_ins
from samewise.capture.survey import Survey
from samewise.capture.torchscript.interpreter import Interpreter
from samewise.errors import Unsupported

FOREIGN_DRAW = "the model draws random numbers from Python or NumPy"

_HANDS_OVER = "the model hands work to another thread"
_HANDOVERS = (
    (ThreadPoolExecutor, "submit"),
    (ProcessPoolExecutor, "submit"),
    (queue.Queue, "put"),
)
# Told that they are being compiled, these skip a shortcut that depends on data, a warning or a hint to Dynamo. Their
# results and errors are the same either way. None stands for every function of a module.
_TOLD_OF_COMPILING: dict[str, tuple[str, ...] | None] = {
    "transformers.masking_utils": None,
    "transformers.modeling_attn_mask_utils": None,
    "transformers.modeling_utils": ("warn_if_padding_and_no_attention_mask",),
    "transformers.integrations.sdpa_attention": ("sdpa_attention_forward",),
    "transformers.cache_utils": ("lazy_initialization",),
}
# These pass the question on.
_ASKING = ("is_torchdynamo_compiling", "is_tracing")
_OVERRIDE_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


@contextlib.contextmanager
def patched(survey: Survey, recorder: Recorder) -> Iterator[None]:
    thread, locator = threading.get_ident(), recorder.locator
    is_active = True
    rewritten = 0
    seeding = _Seeding()
    asked: set[object] = set()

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
                Definition.set_aside.setdefault(function, function.__code__)
                undo.callback(Definition.set_aside.pop, function, None)
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code
        rewritten = len(survey.functions)

    def reach(value: object, name: str) -> None:
        with private.unobserved():
            survey.extend(value, name)
        install_stand_ins()

    def call_script(_: Any, script: object, /, *args: Any, **kwargs: Any) -> Any:
        return interpreter.call(script, args, kwargs)

    def call_module(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer = locator.layer
        if survey.name_of(module) is None:
            reach(module, f"{outer}.{type(module).__name__}".lstrip("."))
        locator.layer = survey.name_of(module) or ""
        try:
            return call_layer(locator.layer, original, (module, *args), kwargs)
        finally:
            locator.layer = outer

    def call_memoised(original: Any, cached: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_active
        if memoised.is_traced((args, kwargs), recorder):
            with private.unobserved():
                survey.extend(cached, memoised.name_of(cached), is_watched=False)
            install_stand_ins()
            return memoised.look_through(cached, args, kwargs, recorder)
        # What the cache keeps must be what eager would leave there.
        is_active = False
        try:
            with torch.inference_mode(False), torch.no_grad(), private.unobserved():
                result = original(cached, *args, **kwargs)
                survey.extend(result, name := memoised.name_of(cached), is_users := memoised.is_users(cached))
                if is_users and cached.cache_info().currsize and (key := (cached, args, *kwargs.items())) not in asked:
                    asked.add(key)
                    survey.watch_answer(name, functools.partial(cached, *args, **kwargs))
        finally:
            is_active = True
        install_stand_ins()
        return result

    def start_thread(original: Any, worker: threading.Thread) -> None:
        """One that can reach no tensor, such as that of a progress bar, does none of the model's work."""
        with private.unobserved():
            has_tensors = bool(Survey((worker, vars(worker))).tensors)
        if has_tensors:
            recorder.refuse(_HANDS_OVER)
        original(worker)

    def refusing(reason: str) -> Callable[..., Any]:
        return lambda *_, **__: recorder.refuse(reason)

    interpreter = Interpreter(survey, recorder, reach)
    with contextlib.ExitStack() as undo:
        install_stand_ins()
        undo.callback(survey.recall_escapes)
        undo.enter_context(memoised.calls_diverted(lambda call: on_this_thread(call, call_memoised)))
        for owner, name in _HANDOVERS:
            swap(owner, name, refusing(_HANDS_OVER))
        swap(threading.Thread, "start", start_thread)
        for generators in (random, np.random):
            for name in _drawing_functions(generators):
                swap(generators, name, refusing(FOREIGN_DRAW))
        swap(torch.nn.Module, "__call__", call_module)
        for kind in (torch.ScriptFunction, torch.ScriptMethod):
            swap(kind, "__call__", call_script)
        swap(torch.compiler, "is_compiling", _is_compiling)
        swap(*private.CHECK, _check)
        swap(torch.nn.TransformerEncoder, "forward", fast_paths.encode)
        swap(*private.FAST_ATTENTION, lambda _, *args, **kwargs: fast_paths.attend(*args, **kwargs))
        swap(*private.FAST_ENCODER_LAYER, lambda _, *args, **kwargs: fast_paths.encode_layer(*args, **kwargs))
        # Layers that noticed the mode would leave the path that they take in eager.
        swap(torch.overrides, "has_torch_function", lambda *_: False)
        swap(torch, "cond", _choose_branch)
        swap(*private.INPUT_MASK, substitutes.input_mask)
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
    interpreter.close()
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


def _drawing_functions(module: Any) -> list[str]:
    """Those that are methods of the module's hidden generator, and change it."""
    kinds = random.Random, np.random.RandomState
    methods = (name for name, value in vars(module).items() if isinstance(getattr(value, "__self__", None), kinds))
    return [name for name in methods if not name.startswith("get") or name == "getrandbits"]


def _is_compiling(original: Any) -> bool:
    # Between this frame and the function that asks lies the choice by thread.
    frame: FrameType = sys._getframe(2)
    while frame.f_code.co_name in _ASKING and frame.f_back is not None:
        frame = frame.f_back
    functions = _TOLD_OF_COMPILING.get(frame.f_globals.get("__name__", ""), ())
    return functions is None or frame.f_code.co_name in functions or bool(original())


def _has_substitute(_: Any, *operands: Any) -> bool:
    # Between this frame and the function that asks lies the choice by thread.
    return substitutes.has_substitute(sys._getframe(2).f_code, operands)


def _choose_branch(_: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """`torch.cond`, as the `if` that it stands for."""
    return (true_fn if pred else false_fn)(*operands)


def _check(original: Any, error_type: type, condition: object, message: object) -> None:
    if condition is not True:
        original(error_type, condition, message)
