"""Notices when a model's tensors have changed since they were read.

`.data`, NumPy, fused optimisers and batch norm write without PyTorch counting it, and inference tensors have no count.
So a few words of each weight on the CPU are compared too, at other places in each call. `remote` does so on a GPU.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from samewise.calls.arrays import span_of
from samewise.capture import private, version_of
from samewise.capture.recorder import objection_to
from samewise.model.following.layouts import rows_of_tensor
from samewise.model.following.remote import RemoteSample, RemoteSamples, remote_sample
from samewise.model.following.words import ALL_BITS, Words

# The samples come round again after this many calls.
_ROUNDS = 16
# How many elements one call compares. They are evenly spread, so a write to half of a weight in one piece always
# shows. One to a random half shows at once 15 times in 16 if the weight is a vector, and 255 times in 256 otherwise.
_SAMPLES_OF_A_VECTOR, _SAMPLES = 4, 8
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# A model with this few tensors can afford more samples of each.
_FEW_TENSORS, _ROUNDS_AT_ONCE = 32, 4

_Rows = np.ndarray[Any, Any]


class _Watched(NamedTuple):
    """`alias` keeps the memory alive. `version` is None unless code holds the values, and so are `samples`."""

    tensor: torch.Tensor
    alias: torch.Tensor
    geometry: tuple[Any, ...]
    version: tuple[int | None, int] | None
    samples: _Rows | RemoteSample | None


class WeightChanges(NamedTuple):
    """No trace holds for a tensor that is `reshaped`. For one that is `rewritten`, only what was folded is old."""

    reshaped: list[torch.Tensor]
    rewritten: list[torch.Tensor]


class WeightWatch:
    """Only `holds` may be called without a lock."""

    def __init__(self) -> None:
        self._watched: dict[int, _Watched] = {}
        self._released: dict[int, torch.Tensor] = {}
        self._tabulate()

    @property
    def released(self) -> list[torch.Tensor]:
        """The tensors that code reads anew in each call, since the model or its user keeps writing to them."""
        return list(self._released.values())

    @property
    def folded(self) -> list[torch.Tensor]:
        """The tensors whose values are watched."""
        return [each.tensor for each in self._watched.values() if each.version is not None]

    def add(self, reachable: Iterable[torch.Tensor], folded: Iterable[torch.Tensor]) -> None:
        """A trace may have asked for the shape of any tensor that is `reachable`."""
        for tensor in folded:
            is_new = id(tensor) not in self._watched or self._watched[id(tensor)].version is None
            if is_new and id(tensor) not in self._released and _is_plain(tensor):
                self._watched[id(tensor)] = _as_it_is(tensor, True)
        for tensor in reachable:
            if id(tensor) not in self._watched and _is_plain(tensor):
                self._watched[id(tensor)] = _as_it_is(tensor, False)
        self._tabulate()

    def release(self, tensor: torch.Tensor) -> None:
        self._released[id(tensor)] = tensor
        self._watched[id(tensor)] = _as_it_is(tensor, False)
        self._tabulate()

    def forget(self, kept: Iterable[torch.Tensor] = ()) -> None:
        """Stops watching. Of the released tensors, those that are `kept` stay so."""
        self._watched, self._released = {}, {id(x): x for x in kept if id(x) in self._released}
        self._tabulate()

    def holds(self) -> bool:
        """If not, `changes` has the last word."""
        headers, rounds, remote, _ = self._tables
        if headers is None:
            is_unmoved = not any(_is_reshaped(each) or _is_counted(each) for each in list(self._watched.values()))
        else:
            is_unmoved = headers.first_change() is None
        return is_unmoved and next(rounds).first_change() is None and (remote is None or remote.hold())

    def changes(self) -> WeightChanges:
        """What has changed is taken as it is now, so each change is told once."""
        watched = list(self._watched.values())
        reshaped = [each.tensor for each in watched if _is_reshaped(each)]
        rewritten = [each.tensor for each in watched if _is_counted(each) or _differs(each)]
        for tensor in (*reshaped, *rewritten):
            if _is_plain(tensor):
                self._watched[id(tensor)] = _as_it_is(tensor, self._watched[id(tensor)].version is not None)
            else:
                self._watched.pop(id(tensor), None)
        self._tabulate()
        return WeightChanges(reshaped, rewritten)

    def _tabulate(self) -> None:
        watched = list(self._watched.values())
        rows = [rows_of_tensor(each.tensor, each.version is not None) for each in watched]
        headers = None if None in rows else Words([row for each in rows for row in each or ()])
        if any(_is_reshaped(each) or _is_counted(each) for each in watched):
            headers = None  # They would vouch for a change that has not been told.
        samples = [each.samples for each in watched if isinstance(each.samples, np.ndarray)]
        remote = [each.samples for each in watched if isinstance(each.samples, RemoteSample)]
        table = np.concatenate(samples, axis=1) if samples else np.empty((_ROUNDS, 0, 3), np.uint64)
        rounds = np.split(table, _ROUNDS // _ROUNDS_AT_ONCE if len(samples) <= _FEW_TENSORS else _ROUNDS)
        # A call that is under way keeps the memory that its tables point to.
        self._tables = (
            headers,
            itertools.cycle([Words(each) for each in rounds]),
            RemoteSamples(remote) if remote else None,
            watched,
        )


def _is_plain(tensor: torch.Tensor) -> bool:
    """Offloading can take a tensor's memory away and leave its shape."""
    if objection_to(tensor) is not None:
        return False
    span = span_of(tuple(tensor.shape), tensor.stride())
    return (
        not span or (int(tensor.storage_offset()) + span) * tensor.element_size() <= tensor.untyped_storage().nbytes()
    )


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset()


def _as_it_is(tensor: torch.Tensor, with_values: bool) -> _Watched:
    with private.unobserved():
        sample = _sample if _is_in_host_memory(tensor) else remote_sample
        samples = sample(tensor) if with_values and tensor.numel() else None
        return _Watched(
            tensor, tensor.detach(), _geometry(tensor), version_of(tensor) if with_values else None, samples
        )


def _is_in_host_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _is_reshaped(each: _Watched) -> bool:
    return not _is_plain(each.tensor) or _geometry(each.tensor) != each.geometry


def _is_counted(each: _Watched) -> bool:
    return each.version is not None and (bool(objection_to(each.tensor)) or version_of(each.tensor) != each.version)


def _differs(each: _Watched) -> bool:
    """Only for a tensor whose memory has not moved."""
    if isinstance(each.samples, RemoteSample):
        return not RemoteSamples([each.samples]).hold()
    return each.samples is not None and Words(each.samples).first_change() is not None


def _sample(tensor: torch.Tensor) -> _Rows:
    """For each round, the rows of the aligned words that have some of its elements."""
    total, size, start = tensor.numel(), tensor.element_size(), tensor.data_ptr()
    count = min(total, _SAMPLES_OF_A_VECTOR if tensor.dim() < 2 else _SAMPLES)
    # Each sample has its own phase, or all would fall in one column of a matrix.
    phases = (np.arange(_ROUNDS)[:, None] * _GOLDEN_RATIO + np.arange(count) * 2**0.5) % 1
    numbers = np.minimum(((np.arange(count) + phases) * total / count).astype(np.int64), total - 1)
    indices = np.unravel_index(numbers, tuple(tensor.shape) or (1,))
    offsets = sum((index * stride for index, stride in zip(indices, tensor.stride(), strict=False)), 0 * numbers) * size
    span = span_of(tuple(tensor.shape), tensor.stride()) * size
    words = (start + offsets) // 8 * 8
    # The rest of a word counts too, if it lies inside a tensor that has no gaps.
    first, end = (start, start + span) if span == total * size else (start + offsets, start + offsets + size)
    below, above = (np.clip(n, 0, 7).astype(np.uint64) * np.uint64(8) for n in (first - words, words + 8 - end))
    masks = (np.uint64(ALL_BITS) << below) & (np.uint64(ALL_BITS) >> above)
    lowest = start // 8 * 8
    memory = np.ctypeslib.as_array((ctypes.c_uint64 * ((start + span - lowest + 7) // 8)).from_address(lowest))
    return np.stack([words.astype(np.uint64), masks, memory[(words - lowest) // 8] & masks], axis=-1)
