"""Finds the float32 weights that 16 bits hold exactly, as they do in a model that was published at that width."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from samewise.ir.dtypes import BFLOAT16, FLOAT16, DType

Array: TypeAlias = "np.ndarray[Any, Any]"

# So many elements stay in cache for the several passes over them, and most weights fail on the first such piece.
_PIECE = 1 << 16
_LARGEST_FLOAT16 = 65504


def exact_half(weight: Array) -> DType | None:
    """A type of 16 bits from which each element of a float32 array comes back as it is."""

    def holds(test: Callable[[Array], bool]) -> bool:
        pieces: Any = np.nditer(weight, ["external_loop", "buffered", "zerosize_ok"], buffersize=_PIECE)
        return all(map(test, pieces))

    return BFLOAT16 if holds(_is_bfloat16) else FLOAT16 if holds(_is_float16) else None


def _is_bfloat16(piece: Array) -> bool:
    return _ends_in_zeros(piece, 16)


def _is_float16(piece: Array) -> bool:
    """NumPy takes ten times as long to convert. Adding a half rounds to 2**-24, which is the least step of float16."""
    if not _ends_in_zeros(piece, 13) or not (sizes := np.abs(piece)).max() <= _LARGEST_FLOAT16:
        return False
    return np.array_equal((sizes + np.float32(0.5) - np.float32(0.5)).view(np.uint32), sizes.view(np.uint32))


def _ends_in_zeros(piece: Array, bits: int) -> bool:
    return not np.bitwise_or.reduce(piece.view(np.uint32)) % (1 << bits)
