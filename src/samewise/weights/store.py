"""The folded tensors of all the process's models, by contents and recipe. Each lasts while some model has it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xxhash

from samewise.calls.arrays import NUMPY
from samewise.ir.dtypes import DType
from samewise.weights.sealed import place_of

_arrays: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()


def find(key: bytes) -> Any:
    return _arrays.get(key)


def add(arrays: Mapping[bytes, Any]) -> None:
    _arrays.update(arrays)


def name_of(weight: Any, dtype: DType) -> Hashable:
    """What settles the elements of an array or a tensor: its place in a checked file, or else a hash of them."""
    array = NUMPY.adopt(weight, dtype)
    contents = place_of(array) or xxhash.xxh3_128_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return dtype, array.shape, contents
