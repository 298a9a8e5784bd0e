"""Builds expressions, and simplifies them only where every value stays the same.

Operands must have one type; a plain number takes the type of the other operand. Nothing is promoted, so `cast`
shows every change of type. A 16-bit float can be loaded, selected and cast, and takes part in no arithmetic.
Integers wrap. Integer division never traps: by zero it gives an arbitrary value, so check the divisor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

from samewise.ir import expr as ir
from samewise.ir import numbers, pairs, sizes
from samewise.ir.dtypes import BOOL, FLOAT32, FLOAT64, INDEX, INT64, DType


def constant(value: Any, dtype: DType) -> ir.Term:
    if dtype.is_complex:
        return pairs.pair(constant(value.real, dtype.part), value.imag)
    value = numbers.convert(value.real if type(value) is complex and dtype is not BOOL else value, dtype)
    if dtype is INDEX or dtype is BOOL:
        return value
    return ir.make("constant", dtype, (), value, *((value, value) if dtype.is_integer else ()))


def constant_value(x: ir.Term) -> Any:
    """The plain number that `x` always is, or None."""
    if not isinstance(x, ir.Expr):
        return x
    return x.detail if x.op == "constant" else None


def add(a: ir.Term, b: ir.Term) -> ir.Term:
    dtype, a, b = _unify(a, b)
    if dtype is INDEX:
        return sizes.add(a, b)
    if dtype is BOOL:
        return any_of(a, b)
    if dtype.is_integer and 0 in (constant_value(a), constant_value(b)):
        return b if constant_value(a) == 0 else a
    return _node("add", dtype, (a, b), a.low + b.low, a.high + b.high)


def subtract(a: ir.Term, b: ir.Term) -> ir.Term:
    dtype, a, b = _unify(a, b)
    if dtype is INDEX:
        return sizes.add(a, b, -1)
    return _node("subtract", dtype, (a, b), a.low - b.high, a.high - b.low)


def multiply(a: ir.Term, b: ir.Term) -> ir.Term:
    dtype, a, b = _unify(a, b)
    if dtype is INDEX:
        return sizes.multiply(a, b)
    if dtype is BOOL:
        return all_of(a, b)
    if 1 in (constant_value(a), constant_value(b)):
        return b if constant_value(a) == 1 else a
    ends = [p * q for p in (a.low, a.high) for q in (b.low, b.high)]
    return _node("multiply", dtype, (a, b), min(ends), max(ends))


def fma(a: ir.Term, b: ir.Term, c: ir.Term) -> ir.Term:
    """`a * b + c`, rounded once if they are floats."""
    dtype, a, b, c = _unify(a, b, c)
    return _node("fma", dtype, (a, b, c)) if dtype.is_float else add(multiply(a, b), c)


def divide(a: ir.Term, b: ir.Term) -> ir.Term:
    dtype, a, b = _unify(a, b)
    _expect(dtype.part.is_float, "true division", dtype)
    return a if constant_value(b) == 1 else _node("divide", dtype, (a, b))


def floordiv(a: ir.Term, b: ir.Term) -> ir.Term:
    dtype, a, b = _unify(a, b)
    _expect(dtype.is_integer, "floor division", dtype)
    if dtype is INDEX:
        return sizes.floordiv(a, b)
    return _node("floordiv", dtype, (a, b), *((0, a.high // b.low) if a.low >= 0 and b.low > 0 else ()))


def mod(a: ir.Term, b: ir.Term) -> ir.Term:
    """Python's remainder of integers, which has the sign of the divisor."""
    dtype, a, b = _unify(a, b)
    _expect(dtype.is_integer, "a remainder", dtype)
    if dtype is INDEX:
        return sizes.mod(a, b)
    return _node("mod", dtype, (a, b), *((0, b.high - 1) if b.low > 0 else ()))


def truncdiv(a: ir.Term, b: ir.Term) -> ir.Term:
    """C's division of integers, which rounds towards zero."""
    dtype, a, b = _unify(a, b)
    if ir.lowest(a) >= 0 and ir.lowest(b) >= 0:
        return floordiv(a, b)
    if dtype is INDEX:
        quotient = floordiv(absolute(a), absolute(b))
        return select(equal(less(a, 0), less(b, 0)), quotient, -quotient)
    return _node("truncdiv", dtype, (a, b))


def negate(a: ir.Term) -> ir.Term:
    dtype, a = _unify(a)
    return _node("negate", dtype, (a,)) if dtype.part.is_float else subtract(0, a)


def absolute(a: ir.Term) -> ir.Term:
    dtype, a = _unify(a)
    if dtype.is_float:
        return _node("absolute", dtype, (a,))
    return a if ir.lowest(a) >= 0 else maximum(a, negate(a))


def minimum(a: ir.Term, b: ir.Term) -> ir.Term:
    """NaN if either is. A bound goes first, as in `maximum`."""
    return _extreme("minimum", a, b)


def maximum(a: ir.Term, b: ir.Term) -> ir.Term:
    """NaN if either is. A bound goes first: of two zeros, the result is then always `b`."""
    return _extreme("maximum", a, b)


def clamp(x: ir.Term, low: ir.Term, high: ir.Term) -> ir.Term:
    """A zero keeps its sign at a bound of zero."""
    return minimum(high, maximum(low, x))


def less(a: ir.Term, b: ir.Term) -> ir.Term:
    dtype, a, b = _unify(a, b)
    if dtype is INDEX:
        return sizes.nonnegative(sizes.combine(((1, b), (-1, a)), -1))
    if dtype is BOOL:
        return all_of(not_(a), b)
    if dtype.is_integer and (a.high < b.low or a.low >= b.high):
        return bool(a.high < b.low)
    return _node("less", BOOL, (a, b))


def at_most(a: ir.Term, b: ir.Term) -> ir.Term:
    dtype, a, b = _unify(a, b)
    if dtype is INDEX:
        return sizes.nonnegative(b - a)
    return _node("at_most", BOOL, (a, b)) if dtype.is_float else not_(less(b, a))


def equal(a: ir.Term, b: ir.Term) -> ir.Term:
    dtype, a, b = _unify(a, b)
    if dtype is INDEX:
        return a is b or sizes.zero(a - b)
    if dtype is BOOL:
        return not_(bitwise("xor", a, b))
    if dtype.is_integer and (a is b or a.high < b.low or a.low > b.high):
        return a is b
    return _node("equal", BOOL, (a, b))


def unequal(a: ir.Term, b: ir.Term) -> ir.Term:
    return not_(equal(a, b))


def is_nan(x: ir.Term) -> ir.Term:
    return unequal(x, x)


def is_finite(x: ir.Term) -> ir.Term:
    return less(absolute(x), math.inf) if ir.dtype_of(x).is_float else True


def inside(index: ir.Term, extent: ir.Term) -> ir.Term:
    return all_of(at_most(0, index), less(index, extent))


def not_(a: ir.Term) -> ir.Term:
    """Logical negation. Python's `~` will not do, since it makes -2 of True."""
    if not isinstance(a, ir.Expr):
        return not a
    _expect(a.dtype is BOOL, "logical negation", a.dtype)
    if a.op == "nonnegative":
        return sizes.nonnegative(-1 - a.args[0])
    return a.args[0] if a.op == "not" else ir.make("not", BOOL, (a,))


def all_of(*conditions: ir.Term) -> ir.Term:
    return _junction("and", conditions)


def any_of(*conditions: ir.Term) -> ir.Term:
    return _junction("or", conditions)


def parts_of(op: str, condition: ir.Term) -> list[ir.Term]:
    """The operands of a chain of "and" or of "or"."""
    parts = []
    while isinstance(condition, ir.Expr) and condition.op == op:
        condition, last = condition.args
        parts.append(last)
    return [condition, *reversed(parts)]


def bitwise(op: str, a: ir.Term, b: ir.Term) -> ir.Term:
    """ "and", "or", "xor", "shift_left" or "shift_right". A shift must be by less than the width."""
    dtype, a, b = _unify(a, b)
    _expect(not dtype.is_float, op, dtype)
    if dtype is INDEX:
        return cast(bitwise(op, cast(a, INT64), cast(b, INT64)), INDEX)
    if dtype is not BOOL:
        masks = [x.high for x in (a, b) if x.low >= 0]
        if op == "shift_right" and b.low == b.high and 0 <= b.low < dtype.bits:
            return _node(op, dtype, (a, b), a.low >> b.low, a.high >> b.low)
        return _node(op, dtype, (a, b), *((0, min(masks)) if op == "and" and masks else ()))
    if op != "xor":
        return _junction(op, (a, b))
    for fixed, other in ((a, b), (b, a)):
        if isinstance(fixed, bool):
            return not_(other) if fixed else other
    return ir.make("xor", BOOL, (a, b))


def select(condition: ir.Term, chosen: ir.Term, otherwise: ir.Term) -> ir.Term:
    """Both sides are computed, so both must be safe to load: see `elements.when`."""
    dtype, chosen, otherwise = _unify(chosen, otherwise, arithmetic=False)
    _expect(ir.dtype_of(condition) is BOOL, "a condition", ir.dtype_of(condition))
    if isinstance(condition, bool) or chosen == otherwise:
        return otherwise if condition is False else chosen
    if dtype is BOOL:
        return any_of(all_of(condition, chosen), all_of(not_(condition), otherwise))
    if dtype.is_complex:
        return pairs.by_parts(functools.partial(select, condition), chosen, otherwise)
    if condition.op == "not":
        condition, chosen, otherwise = condition.args[0], otherwise, chosen
    low, high = min(ir.lowest(chosen), ir.lowest(otherwise)), max(ir.highest(chosen), ir.highest(otherwise))
    return ir.make("select", dtype, (condition, chosen, otherwise), None, low, high)


def cast(x: ir.Term, dtype: DType) -> ir.Term:
    """As C++ converts: floats truncate, integers wrap, all but zero is true, and an imaginary part is dropped."""
    if (value := constant_value(x)) is not None:
        return constant(value, dtype)
    source = x.dtype
    if source is dtype:
        return x
    if (source.is_half and dtype is not FLOAT32) or (dtype.is_half and source is not FLOAT32):
        return cast(cast(x, FLOAT32), dtype)
    if dtype is BOOL:
        return unequal(x, 0)
    if source.is_complex or dtype.is_complex:
        real, imaginary = x.args if source.is_complex else (x, 0)
        return pairs.pair(cast(real, dtype.part), imaginary) if dtype.is_complex else cast(real, dtype)
    if x.op == "cast" and _holds(source, x.args[0]) and (x.args[0].dtype.is_float or not source.is_float):
        inner = x.args[0]
        if not inner.dtype.is_half or inner.dtype is dtype:
            return cast(inner, dtype)
    if dtype is INDEX and (whole := _as_index(x)) is not None:
        return whole
    known = not source.is_float and not dtype.is_float
    return ir.make("cast", dtype, (x,), None, *((x.low, x.high) if known else ()))


def bitcast(x: ir.Term, dtype: DType) -> ir.Term:
    """The same bits, read as another type of the same width."""
    source = ir.dtype_of(x)
    _expect(source.bits == dtype.bits and not {source, dtype} & {BOOL, INDEX}, f"a bitcast to {dtype}", source)
    if source is dtype:
        return x
    if (value := constant_value(x)) is not None and source.is_float:
        return constant(numbers.from_bits(numbers.to_bits(value, source), dtype), dtype)
    return ir.make("bitcast", dtype, (x,))


def call(name: str, *operands: ir.Term) -> ir.Term:
    """A function of floats, by its name in `numbers.MATH`."""
    dtype, *unified = _unify(*operands)
    _expect(dtype.is_float and name in numbers.MATH, name, dtype)
    return _node(name, dtype, tuple(unified))


exp, log, sqrt, tanh, erf, floor, ceil = (
    functools.partial(call, name) for name in ("exp", "log", "sqrt", "tanh", "erf", "floor", "ceil")
)


def _expect(holds: bool, what: str, dtype: DType) -> None:
    if not holds:
        raise TypeError(f"{what} cannot be of {dtype}")


def _unify(*operands: ir.Term, arithmetic: bool = True) -> tuple[Any, ...]:
    """The operands' one type, then the operands as terms of it."""
    for x in operands:
        if type(x) is not int and (type(x) is not ir.Expr or x.dtype is not INDEX):
            break
    else:
        return (INDEX, *operands)
    dtype = next((x.dtype for x in operands if type(x) is ir.Expr), None)
    if dtype is None:
        kinds = set(map(type, operands))
        dtype = FLOAT64 if float in kinds else INDEX if int in kinds else BOOL
        dtype = DType.COMPLEX128 if complex in kinds else dtype
    _expect(not (arithmetic and dtype.is_half), "arithmetic", dtype)
    unified: list[Any] = [dtype]
    for x in operands:
        if type(x) is ir.Expr:
            if x.dtype is not dtype:
                raise TypeError(f"operands of {dtype} and {x.dtype}: cast one")
        elif dtype is not INDEX or type(x) is not int:
            is_held = dtype.is_complex or not isinstance(x, complex if dtype.is_float else float | complex)
            _expect(is_held, f"the operand {x}", dtype)
            x = constant(x, dtype)
        unified.append(x)
    return tuple(unified)


def _node(op: str, dtype: DType, args: ir.Shape, low: Any = None, high: Any = None) -> ir.Term:
    if args[0].op == "pair":
        return pairs.OPERATIONS[op](*args)
    values = [constant_value(arg) for arg in args]
    if None not in values:
        return constant(numbers.apply(op, dtype, values), dtype)
    return ir.make(op, dtype, args, None, *(() if dtype.is_float else (low, high)))


def _extreme(op: str, a: ir.Term, b: ir.Term) -> ir.Term:
    dtype, a, b = _unify(a, b)
    if dtype is INDEX:
        return sizes.extreme(op, a, b)
    if dtype is BOOL:
        return all_of(a, b) if op == "minimum" else any_of(a, b)
    pick = min if op == "minimum" else max
    return _node(op, dtype, (a, b), pick(a.low, b.low), pick(a.high, b.high))


def _junction(op: str, conditions: Iterable[ir.Term]) -> ir.Term:
    neutral = op == "and"
    parts: dict[ir.Expr, None] = {}
    for condition in conditions:
        _expect(ir.dtype_of(condition) is BOOL, "a condition", ir.dtype_of(condition))
        if condition is (not neutral):
            return condition
        if condition is not neutral:
            parts.update(dict.fromkeys(parts_of(op, condition)))
    if any(part.op == "not" and part.args[0] in parts for part in parts):
        return not neutral
    return functools.reduce(lambda a, b: ir.make(op, BOOL, (a, b)), parts) if parts else neutral


def _holds(dtype: DType, x: ir.Expr) -> bool:
    """Whether a cast to `dtype` keeps every value of `x`."""
    if x.dtype.is_float:
        return dtype.is_float and dtype.bits > x.dtype.bits
    if dtype.is_float:
        return bool(max(-x.low, x.high) <= {FLOAT32: 2**24, FLOAT64: 2**53}.get(dtype, 2**8))
    # An index that a kernel computes is an int64, whatever its range is thought to be.
    return bool(dtype.lowest <= x.low and x.high <= dtype.highest) or (dtype is INT64 and x.dtype is INDEX)


def _as_index(x: ir.Expr) -> ir.Term | None:
    """The value of `x` in the algebra of sizes, where that is exact."""
    if x.dtype is INT64 and x.op == "select":
        return select(x.args[0], cast(x.args[1], INDEX), cast(x.args[2], INDEX))
    if x.dtype is INT64 and x.op in ("add", "subtract", "multiply") and max(-x.low, x.high) < 2**62:
        return numbers.OPERATIONS[x.op](*(cast(arg, INDEX) for arg in x.args))
    if not x.dtype.is_float:
        return None
    rounding, inner = (x.op, x.args[0]) if x.op in ("floor", "ceil", "trunc") else ("trunc", x)
    if (fraction := _as_fraction(inner)) is None:
        return None
    above, below = fraction
    if rounding == "trunc":
        return truncdiv(above, below)
    return floordiv(above + below - 1 if rounding == "ceil" else above, below)


def _as_fraction(x: ir.Expr) -> tuple[ir.Term, int] | None:
    """A fraction that lies between the same two whole numbers as `x`."""
    if x.op == "cast" and x.args[0].dtype is INDEX and _holds(x.dtype, x.args[0]):
        return x.args[0], 1
    if x.op not in ("multiply", "divide") or x.dtype is not FLOAT64:
        return None
    size, scale = x.args[::-1] if x.op == "multiply" and x.args[0].op == "constant" else x.args
    whole, factor = _as_fraction(size) if size.op == "cast" else None, constant_value(scale)
    if whole is None or factor is None or not 0 < factor < math.inf:
        return None
    above, below = factor.as_integer_ratio()
    largest = max(-whole[0].low, whole[0].high)
    if x.op == "multiply":
        return (whole[0] * above, below) if largest * above <= 2**53 and below <= 2**20 else None
    # A quotient of whole numbers under 2**53 is never rounded as far as the next whole number.
    return (whole[0], above) if below == 1 and above < 2**53 else None
