"""What each scalar operation gives on plain numbers. Constant folding and the evaluation of sizes share it."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from samewise.ir.dtypes import BFLOAT16, BOOL, FLOAT64, INDEX, DType


def _ieee(function: Callable[..., Any]) -> Callable[..., float]:
    def quiet(*values: float) -> float:
        with np.errstate(all="ignore"):
            return float(function(*map(np.float64, values)))

    return quiet


def _libm(name: str, otherwise: Callable[..., Any]) -> Callable[..., float]:
    """Python's own function, which sizes must match to the last bit, with IEEE's answer where Python raises."""

    def function(*values: float) -> float:
        try:
            return float(getattr(math, name)(*values))
        except (ValueError, OverflowError):
            return _ieee(otherwise)(*values)

    return function


def _truncdiv(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# Functions of floats, under their names in C where they have one.
MATH: Mapping[str, Callable[..., float]] = {
    **{name: _ieee(getattr(np, name)) for name in ("floor", "ceil", "trunc", "rint", "sqrt", "copysign", "exp2")},
    **{name: _libm(name, getattr(np, name)) for name in ("exp", "expm1", "log", "log2", "log10", "log1p", "fmod")},
    **{name: _libm(name, getattr(np, name)) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot")},
    **{f"a{name}": _libm(f"a{name}", getattr(np, f"arc{name}")) for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": _libm(f"a{name}", getattr(np, f"arc{name}")) for name in ("sinh", "cosh", "tanh")},
    "pow": _libm("pow", np.power),
    "erf": math.erf,
    "coarse_erf": math.erf,  # For adding to 1: it need not be accurate relative to a result near 0.
    "one_plus_decay": _ieee(lambda x: 1 + np.exp(-x)),  # What the logistic function divides by.
    "erfc": math.erfc,
    "lgamma": _libm("lgamma", lambda _: math.inf),
}

OPERATIONS: Mapping[str, Callable[..., Any]] = {
    **MATH,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda a, b: a / b if b else _ieee(np.divide)(a, b),
    "fma": lambda a, b, c: a * b + c,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "truncdiv": _truncdiv,
    "negate": operator.neg,
    "absolute": abs,
    "minimum": lambda a, b: a if a != a or a < b else b,
    "maximum": lambda a, b: a if a != a or a > b else b,
    "less": operator.lt,
    "at_most": operator.le,
    "equal": operator.eq,
    "nonnegative": lambda a: a >= 0,
    "zero": lambda a: a == 0,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.not_,
    "shift_left": lambda a, b: a << b % 64,
    "shift_right": lambda a, b: a >> b % 64,
    "select": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "cast": lambda a: a,
    "product": lambda *factors: math.prod(factors),
}


def apply(op: str, dtype: DType, values: Sequence[Any]) -> Any:
    return convert(OPERATIONS[op](*values), dtype)


def convert(value: Any, dtype: DType) -> Any:
    """The value as `dtype` holds it: integers wrap, and floats round."""
    if dtype is BOOL:
        return bool(value)
    if dtype.is_integer:
        whole = int(value) if not isinstance(value, float) or math.isfinite(value) else -(2**63)
        return whole if dtype is INDEX else (whole - int(dtype.lowest)) % 2**dtype.bits + int(dtype.lowest)
    if dtype is FLOAT64:
        return float(value)
    with np.errstate(all="ignore"):
        single = float(np.float32(np.int64(value) if isinstance(value, int) and abs(value) < 2**63 else value))
        if dtype is not BFLOAT16:
            return float(dtype.numpy.type(single)) if dtype.is_half else single
    bits = struct.unpack("I", struct.pack("f", single))[0]
    return single if single != single else from_bits((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, dtype)


def to_bits(value: Any, dtype: DType) -> int:
    if dtype is BFLOAT16:
        return int(struct.unpack("I", struct.pack("f", value))[0] >> 16)
    if dtype.is_float:
        return int.from_bytes(struct.pack("<" + {16: "e", 32: "f", 64: "d"}[dtype.bits], value), "little")
    return int(int(value) % 2**dtype.bits)


def from_bits(bits: int, dtype: DType) -> Any:
    if dtype is BFLOAT16:
        return struct.unpack("f", struct.pack("I", bits << 16))[0]
    if dtype.is_float:
        return struct.unpack("<" + {16: "e", 32: "f", 64: "d"}[dtype.bits], bits.to_bytes(dtype.itemsize, "little"))[0]
    return convert(bits, DType.INT64 if dtype is INDEX else dtype)
