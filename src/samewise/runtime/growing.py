"""Finds or makes the room for the caches that a program appends to, and gives their longer views."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samewise.calls.arrays import NUMPY, Arrays, torch_arrays
from samewise.calls.rooms import register, room_of, rooms
from samewise.calls.signatures import TensorKind
from samewise.errors import Unsupported
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Alias, Graph
from samewise.passes.append_in_place import Growth
from samewise.runtime.device import Places, Values

# A smaller cache is copied in no time, and stays contiguous.
_LEAST_BYTES = 1 << 12
# With half as much again each time, an element is copied twice on average.
_SPARE_SHARE, _LEAST_SPARE = 2, 64


class _Home(NamedTuple):
    """Where a cache lies in this call: `tensor` begins at place `start` of each block, and grows to `length`."""

    tensor: Any
    capacity: int
    start: int
    length: int


class Growing:
    def __init__(self, growths: Sequence[Growth]) -> None:
        self._growths = growths
        # The sizes that most often need no evaluating: what each gains, and how much of the whole its result lacks.
        self._added = [each.joined.shape[each.axis] - each.old.shape[each.axis] for each in growths]
        self._dropped = [each.joined.shape[each.axis] - each.result.shape[each.axis] for each in growths]
        self._kinds = [TensorKind(each.old.dtype.value, len(each.old.shape), None) for each in growths]

    def begin(self, values: Values, places: Places) -> list[_Home]:
        value, homes = Evaluator(values), []
        for (old, axis, _, memory, _, _), added in zip(self._growths, self._added, strict=True):
            tensor = places.pop(old)
            # Describing the call has checked the room of a tensor that is free.
            room, length = rooms.get(id(tensor)), tensor.shape[axis] + value(added)
            is_ours = room is not None and room.is_free and room.axis == axis
            if room is not None and is_ours and room.start + length <= room.capacity:
                home = _Home(tensor, room.capacity, room.start, length)
            else:
                # Only a cache that has come back unshared is likely to do so again. Beams are reordered each time.
                has_spare = is_ours and tensor.nbytes >= _LEAST_BYTES
                spare = max(length // _SPARE_SHARE, _LEAST_SPARE) if has_spare else 0
                home = _moved(torch_arrays().adopt(tensor, old.dtype), axis, length, spare)
            places[memory], values[memory.shape[axis]] = home.tensor, home.capacity
            homes.append(home)
        return homes

    def finish(self, homes: Sequence[_Home], values: Values, places: Places, arrays: Arrays) -> None:
        value, own = Evaluator(values), torch_arrays()
        for growth, home, dropped, kind in zip(self._growths, homes, self._dropped, self._kinds, strict=True):
            (tensor, capacity, first, length), axis, skipped = home, growth.axis, value(growth.start)
            shape, strides = list(tensor.shape), tensor.stride()
            shape[axis] = length - value(dropped)
            # A view would keep the old tensor alive.
            grown = own.empty((0,), growth.old.dtype)
            grown.set_(tensor.untyped_storage(), tensor.storage_offset() + skipped * strides[axis], shape, strides)
            if arrays is NUMPY:
                grown = NUMPY.receive(grown.contiguous(), growth.old.dtype)
            else:
                register(grown, axis, capacity, first + skipped, (grown.data_ptr(), grown.shape, strides), kind)
            places[growth.result] = grown


def _moved(tensor: Any, axis: int, length: int, spare: int) -> _Home:
    """A copy with room for `length` and so many more. Those are zeros, since pickling a tensor saves all its memory."""
    torch, shape = torch_arrays().torch, list(tensor.shape)
    held, shape[axis] = shape[axis], length + spare
    home = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
    if home.numel():
        # PyTorch's own copy would wake its threads, which then spin beside ours.
        blocks, step = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) * tensor.itemsize
        room = room_of(tensor)
        source = tensor if room is None or room.axis == axis else tensor.contiguous()
        stride = (room.capacity if room is not None and source is tensor else held) * step
        target = _bytes_at(home, blocks, shape[axis] * step, shape[axis] * step)
        target[:, : held * step] = _bytes_at(source, blocks, held * step, stride)
        target[:, length * step :] = 0
    return _Home(home, length + spare, 0, length)


def _bytes_at(tensor: Any, blocks: int, size: int, stride: int) -> np.ndarray[Any, Any]:
    memory = (ctypes.c_char * ((blocks - 1) * stride + size)).from_address(tensor.data_ptr())
    return np.ndarray((blocks, size), np.uint8, memoryview(memory), strides=(stride, 1))


def compact_others(graph: Graph, places: Places) -> None:
    """A tensor that has room passes for a contiguous one, so a program that does not grow it takes a copy."""
    for external in graph.externals:
        tensor = places.get(external.tensor)
        if id(tensor) in rooms and not external.flat and tensor is not None and not tensor.is_contiguous():
            is_viewed = any(isinstance(each, Alias) and each.base in external.positions for each in graph.results)
            if is_viewed or any(written is external for written, _ in graph.writes):
                raise Unsupported(f"the model appends to {external.tensor} in one call, and changes it in another")
            places[external.tensor] = tensor.contiguous()
