"""Keeps the sizes and tensors of a trace out of `functools.lru_cache`, where they would outlive it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samewise.calls.trees import flatten
from samewise.capture.origins import is_installed, is_machinery
from samewise.capture.recorder import Recorder
from samewise.capture.symbols import is_symbolic, is_tensor_or_symbolic

MEMOISED: Any = type(functools.cache(len))

_CALL = vars(MEMOISED)["__call__"]
# `tp_flags` is this word of a type in CPython, and `Py_TPFLAGS_IMMUTABLETYPE` is this bit of it.
_FLAGS_WORD, _IS_IMMUTABLE = 21, 1 << 8
_LEFT_ALONE = ("samewise.", "torch.", "typing")


@contextlib.contextmanager
def calls_diverted(divert: Callable[[Any], Callable[..., Any]]) -> Iterator[None]:
    """Inside, a memoised function is called by what `divert` makes of the usual way to call one."""
    diverted = divert(_CALL)

    def call(cached: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_left = str(getattr(cached, "__module__", "")).startswith(_LEFT_ALONE)
        return (_CALL if is_left else diverted)(cached, *args, **kwargs)

    outer = vars(MEMOISED)["__call__"]
    _set_call(call)
    try:
        yield
    finally:
        _set_call(outer)


def _set_call(call: object) -> None:
    """The class is written in C and refuses assignment, but a cache can be anywhere, and only its class is known."""
    flags = ctypes.c_ulong.from_address(id(MEMOISED) + _FLAGS_WORD * ctypes.sizeof(ctypes.c_void_p))
    lock = MEMOISED.__flags__ & _IS_IMMUTABLE if flags.value == MEMOISED.__flags__ else 0
    flags.value ^= lock
    try:
        MEMOISED.__call__ = call
    finally:
        flags.value ^= lock


def is_users(cached: Any) -> bool:
    code = getattr(cached.__wrapped__, "__code__", None)
    return code is None or not (is_installed(code.co_filename) or is_machinery(code.co_filename))


def name_of(cached: Any) -> str:
    return f"{getattr(cached, '__name__', 'a memoised function')}()"


def is_traced(arguments: Any, recorder: Recorder) -> bool:
    """Whether they hold a size or a tensor of this trace."""
    leaves: list[torch.Tensor] = flatten(arguments, is_tensor_or_symbolic)[0]
    return any(is_symbolic(leaf) or not recorder.is_constant_shape(leaf) for leaf in leaves)


def look_through(cached: Any, args: tuple[Any, ...], kwargs: dict[str, Any], recorder: Recorder) -> Any:
    """Calls the function behind the cache, which gives the same unless it leaves something to chance."""
    had_drawn, recorder.has_drawn = recorder.has_drawn, False
    try:
        result = cached.__wrapped__(*args, **kwargs)
        if recorder.has_drawn:
            recorder.refuse(f"{name_of(cached)} keeps random numbers for each of its arguments")
        recorder.protect(flatten(result, torch.is_tensor)[0], f"a tensor that {name_of(cached)} keeps is written")
    finally:
        recorder.has_drawn |= had_drawn
    return result
