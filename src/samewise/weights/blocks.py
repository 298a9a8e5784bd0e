"""The memory of folded tensors on the CPU: one block for all that a program adds."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from samewise.ir.elements import Tensor
from samewise.system import memory
from samewise.weights import mapping

Array: TypeAlias = "np.ndarray[Any, Any]"


def hold(tensors: Sequence[Tensor], fill: Callable[[Sequence[Array]], None], name: str | None) -> list[Array]:
    """Arrays that `fill` has computed, in this process or, if there is a `name`, in any."""
    starts = list(itertools.accumulate((-(-_size(t) // memory.LINE) * memory.LINE for t in tensors), initial=0))
    total = starts.pop()

    def cut_from(pages: mmap.mmap, first: int = 0) -> list[Array]:
        pairs = zip(starts, tensors, strict=True)
        return [np.frombuffer(pages, np.uint8, _size(tensor), first + start) for start, tensor in pairs]

    if name is None or (shared := mapping.find(name, total)) is None:
        pages, first = memory.allocate_pages(total)
        own = cut_from(pages, first)
        fill(arrays := list(map(_shaped, own, tensors)))
        if name is None or (shared := mapping.publish(name, total, [memoryview(pages)[first : first + total]])) is None:
            for start, block in zip(starts, own, strict=True):
                _free_when_dead(block, pages, first + start)
            return arrays
    return list(map(_shaped, cut_from(shared), tensors))


def hold_guarded(tensors: Sequence[Tensor], fill: Callable[[Sequence[Array]], None]) -> list[Array]:
    """As `hold`, with an unreadable page after each."""
    fill(arrays := [_shaped(memory.allocate_guarded(_size(tensor)), tensor) for tensor in tensors])
    return arrays


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.fixed_shape) * tensor.dtype.itemsize


def _shaped(block: Array, tensor: Tensor) -> Array:
    return block.view(tensor.dtype.numpy).reshape(tensor.fixed_shape)


def _free_when_dead(array: Array, pages: mmap.mmap, start: int) -> None:
    """A program with other weights may keep the mapping alive, for the sake of those that have not changed."""
    first, last = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE, (start + array.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < last:
        weakref.finalize(array, _free, pages, first, last - first).atexit = False


def _free(pages: mmap.mmap, start: int, size: int) -> None:
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_DONTNEED, start, size)
