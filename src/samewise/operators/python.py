"""The steps of a trace that are no ATen operator: Python's arithmetic, and its questions about tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

from samewise.errors import Unsupported
from samewise.ir import scalars
from samewise.ir.dtypes import BOOL, FLOAT64, INDEX, INT64, DType
from samewise.ir.expr import Shape, Term, dtype_of, highest, lowest
from samewise.ir.layout import channels_last
from samewise.ir.scalars import all_of, any_of, call, cast, constant_value, equal, is_finite, is_nan, not_, select
from samewise.ir.trace import Named, NumberExample
from samewise.operators.aliasing import settle_strides
from samewise.operators.call import Call
from samewise.operators.values import Value, flat_index


def memory_order(memory_format: Named | None, rank: int) -> tuple[int, ...]:
    last = memory_format is not None and memory_format.name.startswith("channels_last")
    return channels_last(rank) if last else tuple(range(rank))


def names_an_order(memory_format: object) -> TypeGuard[Named]:
    return isinstance(memory_format, Named) and not memory_format.name.startswith("preserve")


def in_format(result: Value, x: Value, memory_format: object) -> Value:
    """Marks a copy of `x` with the order that a `memory_format` argument gives it."""
    if names_an_order(memory_format):
        return result.laid_out(memory_order(memory_format, x.rank))
    return result.laid_out_like(x)


def _is_contiguous(op: Call, x: Value, memory_format: Named | None = None) -> Term:
    ranks = {"channels_last": 4, "channels_last_3d": 5}
    if memory_format is not None and ranks.get(memory_format.name, x.rank) != x.rank:
        return False
    settle_strides(op, x)
    return x.is_dense(memory_order(memory_format, x.rank))


def _stride(op: Call, x: Value, axis: int) -> Term:
    settle_strides(op, x)
    return x.strides[axis]


def _storage_offset(op: Call, x: Value) -> Term:
    if x.root.position is not None:
        raise Unsupported("the model reads the storage offset of an argument", op.step.origin)
    return x.offset


def _item(op: Call, x: Value) -> Term:
    op.require(equal(x.numel, 1), "needs a tensor of one element, not of {}", x.numel)
    example = op.step.results[0]
    assert isinstance(example, NumberExample)
    return op.read(x[(0,) * x.rank], example.value, "item", low=-1)


def _tensor(op: Call, numbers: Shape, shape: Shape) -> Value:
    for number in numbers:
        if op.dtype.is_integer and op.dtype is not INT64:
            fits = all_of(number >= op.dtype.lowest, number <= op.dtype.highest)
            op.guard(fits)

    def element(*indices: Term) -> Term:
        chosen = cast(0, op.dtype)
        for position, number in enumerate(numbers):
            chosen = select(equal(flat_index(indices, shape), position), cast(number, op.dtype), chosen)
        return chosen

    return op.compute(shape, element)


def _guard(op: Call, number: Term, expected: Any) -> tuple[()]:
    if isinstance(expected, float):
        holds = equal(scalars.bitcast(cast(number, FLOAT64), INT64), scalars.bitcast(cast(expected, FLOAT64), INT64))
        holds = is_nan(number) if math.isnan(expected) else equal(number, expected) if expected else holds
    elif isinstance(expected, bool) and dtype_of(number) is BOOL:
        holds = number if expected else not_(number)
    else:
        holds = equal(*_promoted(number, expected))
    if not op.guard(holds):
        raise Unsupported("a size has another value than in PyTorch", op.step.origin)
    return ()


def _rounding(op: Call, floored: Shape, rounded: Shape) -> tuple[()]:
    shapes = [tuple(cast(size, INDEX) for size in shape) for shape in (floored, rounded)]
    op.builder.roundings.append((shapes[0], shapes[1], op.step.origin))
    return ()


def _promoted(*numbers: Term) -> list[Term]:
    dtype = FLOAT64 if any(dtype_of(number).is_float for number in numbers) else INDEX
    return [cast(number, dtype) for number in numbers]


def _arithmetic(function: Callable[..., Term]) -> Callable[..., Term]:
    return lambda op, *numbers: function(*_promoted(*numbers))


def _nonzero(op: Call, divisor: Term) -> None:
    op.require(scalars.unequal(divisor, 0), "divides by zero", error=ZeroDivisionError)


def _truediv(op: Call, a: Term, b: Term) -> Term:
    _nonzero(op, _promoted(b)[0])
    return cast(a, FLOAT64) / cast(b, FLOAT64)


def _divmod(op: Call, a: Term, b: Term) -> tuple[Term, Term]:
    a, b = _promoted(a, b)
    _nonzero(op, b)
    if dtype_of(a) is INDEX:
        return a // b, a % b
    rest = call("fmod", a, b)
    wrong_sign = all_of(scalars.unequal(rest, 0), scalars.unequal(b < 0, rest < 0))
    exact = (a - rest) / b - cast(wrong_sign, FLOAT64)
    quotient = select(equal(exact, 0), call("copysign", exact, a / b), scalars.floor(exact + 0.5))
    return quotient, select(equal(rest, 0), call("copysign", rest, b), select(wrong_sign, rest + b, rest))


def _pow(op: Call, a: Term, b: Term) -> Term:
    a, b = _promoted(a, b)
    if dtype_of(a) is INDEX and (exponent := op.pin(b)) >= 0:
        return math.prod([a] * exponent) if exponent <= 8 else op.pin(a) ** exponent
    a, b = cast(a, FLOAT64), cast(b, FLOAT64)
    op.require(any_of(scalars.unequal(a, 0), b >= 0), "raises zero to a negative power", error=ZeroDivisionError)
    power = call("pow", a, b)
    op.guard(is_finite(power))  # Python gives a complex number, or raises.
    return power


def _whole(rounding: str) -> Callable[[Call, Term], Term]:
    def rule(op: Call, x: Term) -> Term:
        if not dtype_of(x).is_float:
            return cast(x, INDEX)
        whole = cast(call(rounding, x), INDEX)
        if lowest(whole) <= -(2**63):
            op.require(not_(is_nan(x)), "cannot make an integer of NaN", error=ValueError)
            op.require(is_finite(x), "cannot make an integer of infinity", error=OverflowError)
        return whole

    return rule


def _round(op: Call, x: Term, digits: Term | None = None) -> Term:
    return _whole("rint")(op, x) if digits is None else round(op.pin(x), op.pin(digits))


def _function(name: str, defined: Callable[[Term], Term]) -> Callable[[Call, Term], Term]:
    def rule(op: Call, x: Term) -> Term:
        op.require(defined(_promoted(x)[0]), "is not defined for {}", x, error=ValueError)
        return call(name, cast(x, FLOAT64))

    return rule


def _extreme(larger: bool) -> Callable[[Call, Term, Term], Term]:
    def rule(op: Call, a: Term, b: Term) -> Term:
        p, q = _promoted(a, b)
        if dtype_of(a) is not dtype_of(b):
            # Python returns one of the two as it is, so the type of the result depends on which.
            return b if op.guard(q > p if larger else q < p) else a
        if dtype_of(a) is INDEX:
            return scalars.maximum(a, b) if larger else scalars.minimum(a, b)
        return select(q > p if larger else q < p, b, a)

    return rule


def _bitwise(name: str) -> Callable[[Call, Term, Term], Term]:
    return lambda op, a, b: scalars.bitwise(name, *((a, b) if dtype_of(a) is dtype_of(b) is BOOL else _promoted(a, b)))


STEPS: Mapping[str, Callable[..., Any]] = {
    "size": lambda op, x, axis: x.shape[axis],
    "stride": _stride,
    "storage_offset": _storage_offset,
    "is_contiguous": _is_contiguous,
    "item": _item,
    "tensor": _tensor,
    "guard": _guard,
    "rounding": _rounding,
    "number.add": _arithmetic(scalars.add),
    "number.sub": _arithmetic(scalars.subtract),
    "number.mul": _arithmetic(scalars.multiply),
    "number.neg": _arithmetic(scalars.negate),
    "number.abs": _arithmetic(scalars.absolute),
    "number.eq": _arithmetic(equal),
    "number.ne": _arithmetic(scalars.unequal),
    "number.lt": _arithmetic(scalars.less),
    "number.le": _arithmetic(scalars.at_most),
    "number.gt": _arithmetic(lambda a, b: scalars.less(b, a)),
    "number.ge": _arithmetic(lambda a, b: scalars.at_most(b, a)),
    "number.truediv": _truediv,
    "number.floordiv": lambda op, a, b: _divmod(op, a, b)[0],
    "number.mod": lambda op, a, b: _divmod(op, a, b)[1],
    "number.pow": _pow,
    "number.lshift": lambda op, a, b: cast(a, INDEX) * (1 << op.pin(b)),
    "number.rshift": lambda op, a, b: cast(a, INDEX) // (1 << op.pin(b)),
    **{f"number.{name}": _whole(name) for name in ("floor", "ceil", "trunc")},
    "number.round": _round,
    "number.sqrt": _function("sqrt", lambda x: not_(scalars.less(x, 0))),
    "number.log": _function("log", lambda x: not_(scalars.at_most(x, 0))),
    "number.log2": _function("log2", lambda x: not_(scalars.at_most(x, 0))),
    "number.exp": _function("exp", lambda x: not_(scalars.less(709, x))),
    **{f"number.{name}": _bitwise(name) for name in ("and", "or", "xor")},
    "number.not": lambda op, x: not_(cast(x, BOOL)),
    "number.max": _extreme(larger=True),
    "number.min": _extreme(larger=False),
    "number.float": lambda op, x: cast(x, FLOAT64),
    "number.select": lambda op, condition, a, b: select(cast(condition, BOOL), *_promoted(a, b)),
}


def as_traced(op: Call, number: Term, example: NumberExample) -> Term:
    """A step's number, of the type that Python gave, and plain if it is constant."""
    dtype: DType = dtype_of(example.value)
    number = cast(number, dtype)
    value = op.hint(number)
    if value != example.value and (value == value or example.value == example.value):
        raise Unsupported(f"{op.name} gives {value} where PyTorch gives {example.value}", op.step.origin)
    if dtype is INDEX and op.name.startswith("number.") and max(-lowest(number), highest(number)) > 2**400:
        return op.pin(number)
    return number if constant_value(number) is None else constant_value(number)
