"""Aligned blocks of memory."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any, TypeAlias

import numpy as np

from samewise.system import host

Block: TypeAlias = "np.ndarray[Any, np.dtype[np.uint8]]"

LINE = 64
_HUGE_PAGE = 1 << 21
_SURELY_FITS = 1 << 26


def require_room(size: int) -> None:
    if size > _SURELY_FITS and size > (most := host.memory_limit()):
        raise MemoryError(f"cannot allocate {size} bytes: this process may have {most} in all")


def allocate(size: int, huge: bool = True) -> Block:
    """Raises MemoryError if there is no such block to be had. `huge` pages suit a block that will be used again."""
    require_room(size)
    # NumPy asks for huge pages from 4 MiB on, and gets them only where the block covers a whole one.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 and huge else LINE
    block = np.empty(-(-size // alignment) * alignment + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + size]


def allocate_pages(size: int) -> tuple[mmap.mmap, int]:
    """A mapping whose pages can be given back one by one, and the offset in it of a block of that size."""
    require_room(size)
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else LINE
    try:
        pages = mmap.mmap(-1, -(-size // alignment) * alignment + alignment, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes: {error.strerror}") from None
    host.prefer_huge_pages(pages)
    return pages, -np.frombuffer(pages, np.uint8).ctypes.data % alignment


def allocate_guarded(size: int) -> Block:
    page = mmap.PAGESIZE
    pages = -(-size // page)
    block = np.frombuffer(mmap.mmap(-1, (pages + 2) * page), np.uint8)
    block[:] = 0xFF  # NaN, as a float.
    for guard in (0, pages + 1):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + guard * page), ctypes.c_size_t(page), 0)
    return block[(pages + 1) * page - size : (pages + 1) * page]
