"""The numbers that the header and the object file agree on. Compiled programs depend on them, so none may change."""

from __future__ import annotations

import enum

from samewise.ir.dtypes import DType

MAX_RANK = 8
MAX_THREADS = 1024

# The words of a `samewise_tensor`.
DATA, DTYPE, RANK, SHAPE = range(4)
TENSOR_WORDS = SHAPE + MAX_RANK

_DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"),
    *("complex64", "complex128"),
)
DTYPE_CODES = {DType(name): code for code, name in enumerate(_DTYPES, 1)}


class Status(enum.IntEnum):
    OK = 0
    BAD_INPUT = 1
    NOT_SAVED = 2
    NO_MEMORY = 3
    BAD_WEIGHTS = 4
    BAD_CPU = 5
    # These two pass between the functions of an object file, and never reach its caller.
    OTHER_SIGNATURE = 101
    NEEDS_GENERAL = 102
