"""Memory whose contents have a name and never change: the weights of a loaded file, plain or packed."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np

from samewise.system.memory import require_room


class Sealed(mmap.mmap):
    """`name` settles its bytes. If it `is_file`, the system can read its pages again when they are wanted."""

    name: str
    is_file: bool

    def array(self, size: int) -> np.ndarray[Any, Any]:
        array = np.frombuffer(self, np.uint8, size)
        array.flags.writeable = False
        return array


def in_memory(name: str, size: int, pieces: Iterable[bytes | memoryview]) -> Sealed:
    require_room(size)
    memory = Sealed(-1, max(size, 1), mmap.MAP_PRIVATE)
    memory.name, memory.is_file = name, False
    for piece in pieces:
        memory.write(piece)
    return memory


def place_of(array: np.ndarray[Any, Any]) -> tuple[str, int, tuple[int, ...]] | None:
    """For a view of sealed memory, the name of that, and the view's offset and strides."""
    memory = _memory_of(array)
    return None if memory is None else (memory.name, array.ctypes.data - memory.array(0).ctypes.data, array.strides)


def release_pages(arrays: Iterable[Any]) -> None:
    """Takes the files that these arrays are mapped from out of the process's memory, until they are next read."""
    for memory in {id(each): each for each in map(_memory_of, arrays)}.values():
        if memory is not None and memory.is_file:
            memory.madvise(mmap.MADV_DONTNEED)


def _memory_of(array: Any) -> Sealed | None:
    while array is not None and not isinstance(array, Sealed):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array
