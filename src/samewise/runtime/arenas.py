"""The working memory of a model: an arena for each call that is under way, kept for the next while it fits."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from samewise.calls.arrays import Arrays
from samewise.ir.dtypes import DType
from samewise.system import memory

# After this many calls, the arenas that none of them had a use for are freed.
_CALLS_PER_ROUND = 128
# Fresh pages cost far more than a call, so an arena may be this many times too large, and a small one always stays.
_SLACK, _SMALL = 2, 1 << 20

Arena = tuple[memory.Block, int]


class Arenas:
    """Each step on the list is atomic, and the counts may be off by a call, so threads need no lock."""

    is_guarded = False

    def __init__(self) -> None:
        self._free: list[Arena] = []
        self._calls = self._largest = self._unused = 0

    def take(self, size: int) -> Arena:
        """A block of at least `size` bytes, and its address. Raises MemoryError if there is none to be had."""
        self._calls += 1
        if self._calls >= _CALLS_PER_ROUND:
            self._trim()
        try:
            arena = self._free.pop()
        except IndexError:
            arena = None
        if arena is None or len(arena[0]) < size:
            del arena
            block = memory.allocate(size)
            arena = block, block.ctypes.data
        if size > self._largest:
            self._largest = size
        if len(self._free) < self._unused:
            self._unused = len(self._free)
        return arena

    def give_back(self, arena: Arena) -> None:
        self._free.append(arena)

    def _trim(self) -> None:
        most, unused = max(_SLACK * self._largest, _SMALL), self._unused
        self._calls = self._largest = 0
        with contextlib.suppress(IndexError):
            for position in range(len(self._free)):
                arena = self._free.pop(0)
                if len(arena[0]) <= (_SMALL if position < unused else most):
                    self._free.append(arena)
        self._unused = len(self._free)


class GuardedArenas(Arenas):
    """Each block is new, and ends at a page that cannot be read."""

    is_guarded = True

    def take(self, size: int) -> Arena:
        block = memory.allocate_guarded(size)
        return block, block.ctypes.data

    def give_back(self, arena: Arena) -> None:
        pass


def guarded(arrays: Arrays, shape: tuple[int, ...], dtype: DType) -> Any:
    """As `arrays.empty`, with an unreadable page at its end."""
    if 0 in shape:
        return arrays.empty(shape, dtype)
    block = memory.allocate_guarded(math.prod(shape) * dtype.itemsize)
    return arrays.receive(block.view(dtype.numpy).reshape(shape), dtype)
