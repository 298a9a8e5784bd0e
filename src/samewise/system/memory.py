"""Aligned blocks of memory, and the places of tensors in an arena."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from samewise.system import host

Block: TypeAlias = "np.ndarray[Any, np.dtype[np.uint8]]"

LINE = 64
_HUGE_PAGE = 1 << 21
_SURELY_FITS = 1 << 26


def guards_pages() -> bool:
    """With SAMEWISE_GUARD_PAGES, every tensor ends at a page that cannot be read: a kernel that strays is stopped."""
    return bool(os.environ.get("SAMEWISE_GUARD_PAGES"))


def allocate(size: int, huge: bool = True) -> Block:
    """Raises MemoryError if there is no such block to be had. `huge` pages suit a block that will be used again."""
    if size > _SURELY_FITS and size > (most := host.memory_limit()):
        raise MemoryError(f"cannot allocate {size} bytes: this process may have {most} in all")
    # NumPy asks for huge pages from 4 MiB on, and gets them only where the block covers a whole one.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 and huge else LINE
    block = np.empty(-(-size // alignment) * alignment + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + size]


def allocate_guarded(size: int) -> Block:
    page = mmap.PAGESIZE
    pages = -(-size // page)
    block = np.frombuffer(mmap.mmap(-1, (pages + 2) * page), np.uint8)
    block[:] = 0xFF  # NaN, as a float.
    for guard in (0, pages + 1):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + guard * page), ctypes.c_size_t(page), 0)
    return block[(pages + 1) * page - size : (pages + 1) * page]


def place(sizes: Sequence[int], conflicts: Sequence[Sequence[int]]) -> tuple[list[int], int]:
    """Offsets for blocks, and their total. `conflicts` lists, for each, those that are alive at the same time.

    The largest goes first, and each takes the lowest gap that holds it.
    """
    offsets, total = [-1] * len(sizes), 0
    for block in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        start = 0
        for offset, size in sorted((offsets[other], sizes[other]) for other in conflicts[block] if offsets[other] >= 0):
            if start + sizes[block] <= offset:
                break
            start = max(start, offset + -(-size // LINE) * LINE)
        offsets[block], total = start, max(total, start + sizes[block])
    return offsets, -(-total // LINE) * LINE
