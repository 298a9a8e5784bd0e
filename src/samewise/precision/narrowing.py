"""Holds the weights of lowered layers in half the bytes: int16, with a scale for each index of the first axis."""

from __future__ import annotations

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def can_be_narrowed(weight: Array) -> bool:
    is_plain = weight.dtype == np.float32 and weight.ndim > 1 and weight.size > 0 and weight.flags.c_contiguous
    return bool(is_plain and np.isfinite(weight).all())


def narrowed(weight: Array) -> tuple[Array, Array]:
    """No weight becomes zero, since that would make NaN of an infinite input."""
    rows = weight.reshape(len(weight), -1)
    scales = np.maximum(np.abs(rows).max(1) / np.float32(32767), np.finfo(np.float32).tiny)
    integers = np.rint(rows / scales[:, None]).clip(-32767, 32767)
    return np.where(integers == 0, np.sign(rows), integers).astype(np.int16).reshape(weight.shape), scales


def widened(integers: Array, scales: Array) -> Array:
    weight: Array = integers * scales.reshape(-1, *[1] * (integers.ndim - 1))
    return weight
