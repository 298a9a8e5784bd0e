"""Compares scattered words of memory with what they held, in native code."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from samewise.codegen import code
from samewise.codegen.baseline import baseline_of, host_target

ALL_BITS = 2**64 - 1
# The columns of a table.
ADDRESS, MASK, EXPECTED, _COLUMNS = range(4)


_FIRST_CHANGE = """
define i64 @samewise_first_change(ptr %rows, i64 %start, i64 %count) {
entry:
  br label %head
head:
  %row = phi i64 [%start, %entry], [%next, %compare]
  %is_left = icmp slt i64 %row, %count
  br i1 %is_left, label %compare, label %done
compare:
  %first = getelementptr [3 x i64], ptr %rows, i64 %row, i64 0
  %second = getelementptr i64, ptr %first, i64 1
  %third = getelementptr i64, ptr %first, i64 2
  %address = load ptr, ptr %first
  %mask = load i64, ptr %second
  %expected = load i64, ptr %third
  %word = load i64, ptr %address
  %bits = and i64 %word, %mask
  %holds = icmp eq i64 %bits, %expected
  %next = add i64 %row, 1
  br i1 %holds, label %head, label %done
done:
  ret i64 %row
}
"""


@functools.cache
def _finder() -> tuple[Any, object]:
    """The function, and the library that must outlive it."""
    library = code.link_module(_FIRST_CHANGE, ["samewise_first_change"], baseline_of(host_target()))
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    return signature(library.addresses["samewise_first_change"]), library


class Words:
    """Rows of an aligned address, a mask and the expected bits. They are read in order, with the GIL held, up to the
    first that differs: so a row may lie in memory that is only valid while earlier rows hold.
    """

    def __init__(self, rows: Any) -> None:
        self.rows = np.ascontiguousarray(np.asarray(rows, np.uint64).reshape(-1, _COLUMNS))
        self._address, self._count, self._find = self.rows.ctypes.data, len(self.rows), _finder()[0]

    def first_change(self, start: int = 0) -> int | None:
        row = self._find(self._address, start, self._count)
        return None if row == self._count else row


def read(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def as_it_is(address: int) -> tuple[int, int, int]:
    """The row that expects a word to stay as it is now."""
    return address, ALL_BITS, read(address)
