"""Autocast in a trace. Its casts reach the dispatch mode as operators of their own, so a trace runs with it off.

An operator that autocast has no rule for is recorded whole, without the casts inside it. The plain run then differs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

_DEVICES = ("cpu", "cuda")


def autocast_dtypes() -> dict[str, torch.dtype]:
    """For each kind of device on which autocast is on, what it casts to."""
    return {device: torch.get_autocast_dtype(device) for device in _DEVICES if torch.is_autocast_enabled(device)}


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    devices = list(autocast_dtypes())
    for device in devices:
        torch.set_autocast_enabled(device, False)
    try:
        yield
    finally:
        for device in devices:
            torch.set_autocast_enabled(device, True)


@contextlib.contextmanager
def without_cached_casts() -> Iterator[None]:
    """A weight's cast from an earlier call would look like a weight of its own."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
