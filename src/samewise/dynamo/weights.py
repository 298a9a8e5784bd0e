"""Notices that weights have changed, and lets the graphs of one model share what is packed of them."""

from __future__ import annotations

import ctypes
import itertools
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch

from samewise.capture import version_of
from samewise.options import Options
from samewise.runtime.engine import Engine
from samewise.system import forking

Stamps: TypeAlias = "list[tuple[Any, ...]]"

# Batch norm updates its statistics without counting a write, so a small buffer is known by its contents too.
_MOST_COMPARED_BYTES = 1 << 16


def stamps_of(weights: Iterable[torch.Tensor]) -> Stamps:
    weights = list(weights)
    small = [x for x in weights if _is_compared(x)]
    contents = {id(x): ctypes.string_at(x.data_ptr(), x.nbytes) for x in small if x.is_cpu}
    if on_gpu := [x for x in small if not x.is_cpu]:
        # One copy for all, since each waits for the GPU.
        joined = torch.cat([x.view(-1).view(torch.uint8) for x in on_gpu]).cpu().numpy().tobytes()
        ends = itertools.accumulate(x.nbytes for x in on_gpu)
        contents.update((id(x), joined[end - x.nbytes : end]) for x, end in zip(on_gpu, ends, strict=True))
    return [(*version_of(x), contents.get(id(x))) for x in weights]


def _is_compared(x: torch.Tensor) -> bool:
    return type(x) is not torch.nn.Parameter and 0 < x.nbytes <= _MOST_COMPARED_BYTES and x.is_contiguous()


class Packing:
    """An engine, whose store knows weights by their address, and the state in which it has seen each of them."""

    def __init__(self, options: Options) -> None:
        self.engine, self.settings = Engine(options), options
        self.stamps: dict[int, tuple[Any, ...]] = {}
        # While these live, no other tensor can have one of the addresses.
        self.weights: dict[int, torch.Tensor] = {}


_by_address: weakref.WeakValueDictionary[int, Packing] = weakref.WeakValueDictionary()
_lock = forking.awaited(threading.RLock())


def packing_for(weights: Sequence[torch.Tensor], stamps: Stamps, options: Options, outdated: Packing | None) -> Packing:
    """That of another graph with some of these weights, if none of them has changed since; or else a new one."""
    addresses = [weight.data_ptr() for weight in weights]
    now = dict(zip(addresses, stamps, strict=True))

    def fits(packing: Packing) -> bool:
        agrees = all(packing.stamps.get(address, stamp) == stamp for address, stamp in now.items())
        return agrees and packing is not outdated and packing.settings == options

    with _lock:
        known = dict.fromkeys(filter(None, map(_by_address.get, addresses)))
        packing = next(filter(fits, known), None) or Packing(options)
        packing.stamps.update(now)
        packing.weights.update(zip(addresses, weights, strict=True))
        _by_address.update(dict.fromkeys(addresses, packing))
    return packing
