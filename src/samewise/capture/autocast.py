"""Turns autocast on and off. Its casts reach the dispatch mode as operators, so a trace runs with it off."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from samewise.calls.autocast import NO_AUTOCAST, Autocast, autocast_in_force

_PREFIX = "autocast_"


@contextlib.contextmanager
def autocast_set_to(state: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for device, dtype, was in zip(state._fields, state, autocast_in_force(), strict=True):
            if dtype != was:
                undo.callback(torch.set_autocast_enabled, device, was is not None)
                torch.set_autocast_enabled(device, dtype is not None)
            if dtype not in (was, None):
                undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
                torch.set_autocast_dtype(device, getattr(torch, dtype))
                undo.enter_context(without_cached_casts())
        yield


def without_autocast() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if autocast_in_force() is NO_AUTOCAST else autocast_set_to(NO_AUTOCAST)


@contextlib.contextmanager
def without_cached_casts() -> Iterator[None]:
    """A weight's cast from an earlier call would look like a weight of its own."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


@dataclass(frozen=True)
class UnderAutocast:
    """An operator that must run with autocast on. A trace names it as in `autocast_cpu_bfloat16.gru.input`."""

    operator: Any
    device: str
    dtype: str

    @staticmethod
    def named(name: str) -> UnderAutocast | None:
        namespace, family, overload = [*name.split("."), "", ""][:3]
        if not namespace.startswith(_PREFIX):
            return None
        return UnderAutocast(getattr(getattr(torch.ops.aten, family), overload), *namespace.split("_")[1:])

    def __str__(self) -> str:
        return f"{_PREFIX}{self.device}_{self.dtype}.{str(self.operator).removeprefix('aten.')}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with autocast_set_to(Autocast(**{self.device: self.dtype})):
            return self.operator(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.operator, name)
