"""Finds or makes the room for the caches that a program appends to, and lengthens them once a call has succeeded."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samewise.calls.arrays import NUMPY, torch_arrays
from samewise.calls.rooms import Layout, Room, register, room_of, rooms
from samewise.calls.signatures import TensorKind
from samewise.errors import Unsupported
from samewise.ir.dtypes import DType
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Term
from samewise.ir.graph import Alias, External, Graph
from samewise.ir.rewriting import symbols
from samewise.passes.append_in_place import Growth
from samewise.runtime.device import Places, Values

# A smaller cache is copied in no time, and stays contiguous.
_LEAST_BYTES = 1 << 12
# With half as much again each time, an element is copied twice on average.
_SPARE_SHARE, _LEAST_SPARE = 2, 64
# A model has a few shapes of cache, and several threads may each be at another length.
_MOST_LAYOUTS = 64

# For each cache: the tensor that holds it in this call, its room, and its layout once the call has succeeded.
Homes: TypeAlias = "list[tuple[Any, Room, Layout]]"


class _Change(NamedTuple):
    """So many places are `added` at the end. The result is longer by its `gain`, and starts `skipped` places on."""

    axis: int
    added: Term
    gain: Term
    skipped: Term


class Growing:
    def __init__(self, growths: Sequence[Growth]) -> None:
        changes: dict[_Change, int] = {}
        self._caches, self._results = [], [each.result for each in growths]
        for old, axis, joined, memory, result, start in growths:
            change = _Change(axis, joined.shape[axis] - old.shape[axis], result.shape[axis] - old.shape[axis], start)
            self._caches.append((old, memory, memory.shape[axis], result, changes.setdefault(change, len(changes))))
        self._changes, self._symbols = list(changes), symbols(*(term for change in changes for term in change))

    def begin(self, values: Values, places: Places, free: Mapping[int, Room]) -> Homes:
        """Only a cache that is among the `free` may be its own home."""
        value, homes = Evaluator({each: values[each] for each in self._symbols}), []
        changes = list(map(value.shape, self._changes))
        for old, memory, capacity, result, number in self._caches:
            tensor, (axis, added, gain, skipped) = places.pop(old), changes[number]
            room = free.get(id(tensor))
            if room is None or room.layout.axis != axis or room.layout.spare < added:
                # Only a cache that has come back unshared is likely to do so again. Beams are reordered each time.
                has_spare = room is not None and room.layout.axis == axis and tensor.nbytes >= _LEAST_BYTES
                tensor, room = _moved(torch_arrays().adopt(tensor, old.dtype), old.dtype, axis, added, has_spare)
            places[memory] = places[result] = tensor
            values[capacity] = room.layout.capacity
            homes.append((tensor, room, _changed(room.layout, gain, skipped)))
        return homes

    def finish(self, homes: Homes) -> None:
        """The caller may have the homes, so nothing must fail after this."""
        for tensor, room, layout in homes:
            if layout.start:
                tensor.as_strided_(layout.shape, layout.strides, layout.start * layout.strides[layout.axis])
            else:
                tensor.as_strided_(layout.shape, layout.strides)
            room.layout, room.address = layout, tensor.data_ptr()

    def finish_as_arrays(self, homes: Homes, places: Places) -> None:
        """For a call of NumPy's arrays, which have no room."""
        self.finish(homes)
        places.update({each: NUMPY.receive(places[each].contiguous(), each.dtype) for each in self._results})


@functools.lru_cache(_MOST_LAYOUTS)
def _changed(old: Layout, gain: int, skipped: int) -> Layout:
    shape = tuple(extent + gain * (k == old.axis) for k, extent in enumerate(old.shape))
    return dataclasses.replace(old, shape=shape, start=old.start + skipped, spare=old.spare - gain - skipped)


@functools.lru_cache(_MOST_LAYOUTS)
def _new_layout(shape: tuple[int, ...], dtype: DType, is_inference: bool, axis: int, spare: int) -> Layout:
    whole = [max(extent + spare * (k == axis), 1) for k, extent in enumerate(shape)]
    strides, kind = (
        tuple(math.prod(whole[k + 1 :]) for k in range(len(shape))),
        TensorKind(dtype.value, len(shape), None),
    )
    return Layout(shape, strides, torch_arrays().dtypes[dtype], is_inference, kind, axis, shape[axis] + spare, 0, spare)


def _moved(tensor: Any, dtype: DType, axis: int, added: int, has_spare: bool) -> tuple[Any, Room]:
    """A copy with room for what is `added`. Any more is zeros, since pickling a tensor saves all its memory."""
    torch, shape = torch_arrays().torch, tuple(tensor.shape)
    held, length = shape[axis], shape[axis] + added
    capacity = length + (max(length // _SPARE_SHARE, _LEAST_SPARE) if has_spare else 0)
    home = torch.empty(*shape[:axis], capacity, *shape[axis + 1 :], dtype=tensor.dtype, device=tensor.device)
    if home.numel():
        # PyTorch's own copy would wake its threads, which then spin beside ours.
        blocks, step = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) * tensor.itemsize
        room = room_of(tensor)
        source = tensor if room is None or room.layout.axis == axis else tensor.contiguous()
        stride = (room.layout.capacity if room is not None and source is tensor else held) * step
        target = _bytes_at(home, blocks, capacity * step, capacity * step)
        target[:, : held * step] = _bytes_at(source, blocks, held * step, stride)
        target[:, length * step :] = 0
    return home, register(home, _new_layout(shape, dtype, home.is_inference(), axis, capacity - held))


def _bytes_at(tensor: Any, blocks: int, size: int, stride: int) -> np.ndarray[Any, Any]:
    memory = (ctypes.c_char * ((blocks - 1) * stride + size)).from_address(tensor.data_ptr())
    return np.ndarray((blocks, size), np.uint8, memoryview(memory), strides=(stride, 1))


def compact_others(graph: Graph, others: Sequence[External], places: Places) -> None:
    """A tensor that has room passes for a contiguous one, so a program that does not grow it takes a copy."""
    for external in others:
        tensor = places[external.tensor]
        if id(tensor) in rooms and not tensor.is_contiguous():
            is_viewed = any(isinstance(each, Alias) and each.base in external.positions for each in graph.results)
            if is_viewed or any(written is external for written, _ in graph.writes):
                raise Unsupported(f"the model appends to {external.tensor} in one call, and changes it in another")
            places[external.tensor] = tensor.contiguous()
