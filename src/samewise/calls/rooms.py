"""Tensors of ours that have room to grow along one axis, as a cache of keys or values does.

Eager's `cat` copies the whole cache for each token. We write the new part after the old, and give the container a
longer tensor in the same memory. That is invisible only while nothing else refers to the old tensor or to its memory.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from samewise.calls.signatures import Invocation, TensorKind


@dataclass(slots=True)
class Room:
    """Each block of memory has `capacity` places along `axis`, and the tensor begins at place `start`.

    `layout` has its address, shape and strides, and `kind` is that of eager's tensor. It `is_free` if the call that is
    under way alone has it.
    """

    axis: int
    capacity: int
    start: int
    layout: tuple[Any, ...]
    kind: TensorKind
    watcher: object
    is_free: bool = False


# By the `id` of each such tensor, while it lives.
rooms: dict[int, Room] = {}


def register(tensor: Any, axis: int, capacity: int, start: int, layout: tuple[Any, ...], kind: TensorKind) -> None:
    key = id(tensor)
    # In a callback that is written in Python, a Ctrl-C would be ignored.
    rooms[key] = Room(axis, capacity, start, layout, kind, weakref.ref(tensor, functools.partial(rooms.pop, key)))


def room_of(tensor: Any) -> Room | None:
    """A tensor that its owner has reshaped in place, or given other memory, loses its room."""
    room = rooms.get(id(tensor))
    if room is None or room.layout == (tensor.data_ptr(), tensor.shape, tensor.stride()):
        return room
    rooms.pop(id(tensor), None)
    return None


def is_alone(leaves: Sequence[Any], position: int) -> bool:
    """Whether Python has just two references to a leaf: its container's, and that of `leaves`."""
    return sys.getrefcount(leaves[position]) <= _ALONE


def compacted(call: Invocation) -> Invocation:
    """The call, with a contiguous copy of each tensor that has room and that its signature calls contiguous."""
    pairs = zip(call.leaves, call.signature[1], strict=False)
    copies = {id(leaf): leaf.contiguous() for leaf, kind in pairs if (room := room_of(leaf)) and kind == room.kind}
    return call._replace(leaves=[copies.get(id(leaf), leaf) for leaf in call.leaves])


def _count_of_one_alone() -> int:
    container = [object()]
    leaves = list(container)
    return sys.getrefcount(leaves[0])


_ALONE = _count_of_one_alone()
