"""One scalar operation of the IR -> LLVM instructions, on scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Sequence

from samewise.codegen import maths
from samewise.codegen.builder import Function, Register
from samewise.ir import numbers
from samewise.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, DType
from samewise.ir.expr import Expr, Term, dtype_of, highest, lowest, varies
from samewise.ir.scalars import constant_value

_PLAIN = {"and": "and", "or": "or", "xor": "xor", "add": "add", "subtract": "sub", "multiply": "mul"}
_FLOAT = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}


def kind_of(dtype: DType) -> str:
    """The type of a register. A 16-bit float is held as its bits."""
    return {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}.get(dtype) or f"i{dtype.bits}"


def stored_kind(dtype: DType) -> str:
    return "i8" if dtype is BOOL else kind_of(dtype)


def index_kind(*terms: Term) -> str:
    """Indices that fit take half the registers, and gather faster."""
    return "i32" if all(lowest(term) >= -(2**31) and highest(term) < 2**31 for term in terms) else "i64"


def constant(f: Function, value: float, dtype: DType) -> Register:
    return f.constant(numbers.to_bits(value, dtype) if dtype.is_half else value, kind_of(dtype))


def operation(node: Expr, operands: Sequence[Register], has_scalef: bool = False) -> Register:
    op, source, f = node.op, dtype_of(node.args[-1]), operands[0].function
    if source is INDEX and op != "cast":
        values = node.args[op == "select" :]
        kind = index_kind(*values, node) if max(each.lanes for each in operands) > 1 else "i64"
        operands = [each if each.kind == "i1" else each.resize(kind) for each in operands]
    a = operands[0]
    if op == "select":
        return f.select(*operands)
    if op == "cast":
        return cast(a, source, node.dtype)
    if op == "bitcast":
        return a.convert("bitcast", kind_of(node.dtype))
    if op in ("minimum", "maximum"):
        fixed = [constant_value(arg) is not None and constant_value(arg) == constant_value(arg) for arg in node.args]
        # The short form keeps `x` in a tie, and of two zeros the result must be the second.
        if source.is_float and (fixed[0] or (fixed[1] and constant_value(node.args[1]) != 0)):
            x, bound = operands[::-1] if fixed[0] else operands
            return maths.at_least(x, bound) if op == "maximum" else maths.at_most(x, bound)
        return extreme(op == "maximum", a, operands[1], source)
    if op in ("nonnegative", "zero", "not"):
        return ~a if op == "not" else a >= 0 if op == "nonnegative" else a.equals(0)
    if op in ("equal", "less", "at_most"):
        order = "o" if source.is_float else "" if op == "equal" else "s" if source.is_signed else "u"
        return f.compare(order + {"equal": "eq", "less": "lt", "at_most": "le"}[op], *operands)
    if source.is_float:
        if op in _FLOAT:
            return f.binary(_FLOAT[op], *operands)
        if op == "negate":
            return f.emit(f"fneg {a}", a.kind, a.lanes)
        if op in ("absolute", "fma"):
            return f.intrinsic("fabs" if op == "absolute" else op, *operands)
        return maths.apply(op, operands, has_scalef)
    if op in _PLAIN:
        return f.binary(_PLAIN[op], *operands)
    if op in ("shift_left", "shift_right"):
        instruction = "shl" if op == "shift_left" else "ashr" if source.is_signed else "lshr"
        return f.binary(instruction, a, operands[1] & source.bits - 1)
    return _division(node, a, operands[1])


def combine(kind: str, a: Register, b: Register, dtype: DType) -> Register:
    """One step of a reduction of that kind."""
    if kind in ("max", "min"):
        return extreme(kind == "max", a, b, dtype)
    return a + b if kind == "sum" else a * b


def extreme(larger: bool, a: Register, b: Register, dtype: DType) -> Register:
    f = a.function
    if dtype.is_float:
        return f.select(f.compare("uno", a, a), a, f.select(a > b if larger else a < b, a, b))
    if dtype is BOOL:
        return a | b if larger else a & b
    return f.intrinsic(("s" if dtype.is_signed else "u") + ("max" if larger else "min"), a, b)


def cast(x: Register, source: DType, dtype: DType) -> Register:
    f, kind = x.function, kind_of(dtype)
    if source is FLOAT16:
        return x.convert("bitcast", "half").convert("fpext", kind)
    if dtype is FLOAT16:
        return x.convert("fptrunc", "half").convert("bitcast", kind)
    if source is BFLOAT16:
        return f.binary("shl", x.resize("i32", signed=False), 16).convert("bitcast", kind)
    if dtype is BFLOAT16:
        bits = x.convert("bitcast", "i32")
        nearest_even = f.binary("lshr", bits + 0x7FFF + (f.binary("lshr", bits, 16) & 1), 16)
        return f.select(f.compare("uno", x, x), 0x7FC0, nearest_even).resize(kind)
    if source.is_float and dtype.is_float:
        return x.convert("fpext" if dtype is FLOAT64 else "fptrunc", kind)
    if source.is_float:
        # A value that does not fit is poison to LLVM until it is frozen. Narrow types wrap, as in eager.
        whole = x.convert("fptosi", "i32" if dtype.bits <= 32 and dtype.is_signed else "i64")
        return f.emit(f"freeze {whole}", whole.kind, whole.lanes).resize(kind)
    if dtype.is_float:
        return x.convert("sitofp" if source.is_signed else "uitofp", kind)
    return x.resize(kind, source.is_signed)


def _division(node: Expr, a: Register, b: Register) -> Register:
    f, (above, below) = a.function, node.args
    # A lane that is masked off, or past the end, holds a value outside the range of its formula.
    is_positive = lowest(below) > 0 and not varies(below)
    if lowest(above) >= 0 and lowest(below) >= 0:
        b = b if is_positive else f.intrinsic("umax", b, 1)
        if a.lanes > 1 and b.lanes == 1 and constant_value(below) is None and highest(above) < 2**50:
            quotient = _divide_in_double(a, b)
            return a - quotient * b if node.op == "mod" else quotient
        return a % b if node.op == "mod" else a // b
    # The processor traps on a zero divisor, and on the lowest value divided by -1.
    negates = b.equals(-1)
    safe = b if is_positive else f.select(negates | b.equals(0), 1, b)
    quotient, rest = f.binary("sdiv", a, safe), f.binary("srem", a, safe)
    quotient = quotient if is_positive else f.select(negates, 0 - a, quotient)
    if node.op == "truncdiv":
        return quotient
    rounded_up = ~rest.equals(0) & ((rest ^ safe) < 0)
    return f.select(rounded_up, rest + safe, rest) if node.op == "mod" else f.select(rounded_up, quotient - 1, quotient)


def _divide_in_double(a: Register, b: Register) -> Register:
    """No CPU divides vectors of integers. Under 2**50, `(a + 1/2) / b` is too far from a whole number to round over."""
    f, magic = a.function, 0x4330000000000000  # 2.0**52, whose low bits count in ones.
    exact = (a.resize("i64", signed=False) | magic).convert("bitcast", "double") - (2.0**52 - 0.5)
    quotient = f.intrinsic("floor", exact * f.binary("fdiv", 1.0, b.convert("uitofp", "double")))
    return ((quotient + 2.0**52).convert("bitcast", "i64") ^ magic).resize(a.kind)
