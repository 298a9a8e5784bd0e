"""All that lowering may know of a constant. It never sees the array, so equal summaries give equal graphs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from samewise.ir import numbers
from samewise.ir.dtypes import BFLOAT16, DType


@dataclass(frozen=True)
class Summary:
    """`ends` are the least and the greatest of integers. `only` is the element of an array that has just one."""

    shape: tuple[int, ...]
    ends: tuple[int, ...] = ()
    only: bool | int | float | None = None


def summary_of(array: Any, dtype: DType) -> Summary:
    """Of more than one float, `array` may be a tensor on a GPU: only its shape is read."""
    shape = tuple(array.shape)
    size = math.prod(shape)
    ends = (int(array.min()), int(array.max())) if size and not dtype.is_float else ()
    if size != 1:
        return Summary(shape, ends)
    return Summary(shape, ends, numbers.from_bits(array.item(), dtype) if dtype is BFLOAT16 else array.item())
