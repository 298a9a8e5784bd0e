"""Tensors of ours that have room to grow along one axis, as a cache of keys or values does.

Eager's `cat` copies the whole cache for each token. We write the new part after the old, and make the tensor longer.
That is invisible only while nothing else refers to it or to its memory.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from typing import Any

from samewise.calls.signatures import Invocation, TensorKind


@dataclass(frozen=True, eq=False, slots=True)
class Layout:
    """Each block of memory has `capacity` places along `axis`: `start` before the tensor, and `spare` after it.

    `kind` is that of eager's tensor. A model's caches share a few of these, so a token works out few.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    is_inference: bool
    kind: TensorKind
    axis: int
    capacity: int
    start: int
    spare: int


@dataclass(slots=True)
class Room:
    """How one tensor was left."""

    layout: Layout
    address: int
    watcher: object


# By the `id` of each such tensor, while it lives.
rooms: dict[int, Room] = {}


def register(tensor: Any, layout: Layout) -> Room:
    key = id(tensor)
    # In a callback that is written in Python, a Ctrl-C would be ignored.
    room = rooms[key] = Room(layout, tensor.data_ptr(), weakref.ref(tensor, functools.partial(rooms.pop, key)))
    return room


def room_of(tensor: Any) -> Room | None:
    """A tensor that its owner has reshaped in place, or given other memory, loses its room."""
    if (room := rooms.get(id(tensor))) is None:
        return None
    layout = room.layout
    is_alike = tensor.shape == layout.shape and tensor.stride() == layout.strides and tensor.dtype is layout.dtype
    if is_alike and tensor.data_ptr() == room.address:
        return room
    rooms.pop(id(tensor), None)
    return None


def compacted(call: Invocation) -> Invocation:
    """The call, with a contiguous copy of each tensor that has room and that its signature calls contiguous."""
    pairs = zip(call.leaves, call.signature[1], strict=False)
    copies = {id(x): x.contiguous() for x, kind in pairs if (room := room_of(x)) and kind == room.layout.kind}
    return call._replace(leaves=[copies.get(id(leaf), leaf) for leaf in call.leaves])
