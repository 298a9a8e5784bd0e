"""Element types, named as PyTorch names them."""

from __future__ import annotations

import enum
import math

import numpy as np


class DType(enum.Enum):
    """An element type. `INDEX` is the type of sizes: a whole number that never wraps.

    A complex type is that of a caller's tensor or of an element in lowering. A graph holds its parts as floats.
    """

    BOOL = "bool"
    UINT8 = "uint8"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"
    INDEX = "index"

    def __init__(self, label: str) -> None:
        self.is_float = "float" in label
        self.is_complex = "complex" in label
        self.is_integer = not (self.is_float or self.is_complex) and label != "bool"
        self.is_signed = label not in ("bool", "uint8")
        self.bits = {"bool": 8, "index": 64}.get(label) or int(label.lstrip("abcdefghijklmnopqrstuvwxyz"))
        self.itemsize = self.bits // 8
        self.is_half = self.is_float and self.bits == 16
        # NumPy has no bfloat16, so its bits travel as uint16.
        self.numpy: np.dtype[np.generic] = np.dtype({"bfloat16": "uint16", "index": "int64"}.get(label, label))
        self.lowest: float = -math.inf
        self.highest: float = math.inf
        if label == "bool":
            self.lowest, self.highest = 0, 1
        elif self.is_integer and label != "index":
            self.lowest = -(2 ** (self.bits - 1)) if self.is_signed else 0
            self.highest = self.lowest + 2**self.bits - 1

    __hash__ = object.__hash__  # Enum hashes its name in Python, and types key every table of expressions.

    def __repr__(self) -> str:
        return str(self.value)

    __str__ = __repr__

    @property
    def computed_as(self) -> DType:
        """The type of arithmetic on this one: eager widens 16-bit floats, and rounds each operator's result."""
        return DType.FLOAT32 if self.is_half else self

    @property
    def part(self) -> DType:
        """The type of the real part."""
        return DType(f"float{self.bits // 2}") if self.is_complex else self

    @property
    def complex(self) -> DType:
        """The narrowest complex type that holds this float."""
        return DType.COMPLEX128 if self.part is DType.FLOAT64 else DType.COMPLEX64


BOOL, UINT8, INT8, INT16, INT32, INT64 = DType.BOOL, DType.UINT8, DType.INT8, DType.INT16, DType.INT32, DType.INT64
FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INDEX = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64, DType.INDEX
