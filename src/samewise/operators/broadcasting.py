"""Broadcasting and type promotion, which every elementwise operator shares."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

from samewise.ir.dtypes import BOOL, FLOAT32, FLOAT64, INDEX, INT16, INT64, UINT8, DType
from samewise.ir.expr import Shape, Term, dtype_of
from samewise.ir.scalars import any_of, cast, equal, select
from samewise.operators.call import Call, simpler
from samewise.operators.values import Value

Operand: TypeAlias = "Value | Term"  # A tensor, or a number that may be symbolic.

_DEFAULTS = {FLOAT64: FLOAT32, INDEX: INT64, DType.COMPLEX128: DType.COMPLEX64}


def broadcast_shape(op: Call, *shapes: Shape, error: type[Exception] = RuntimeError) -> Shape:
    result: list[Term] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for k, b in enumerate(shape, len(result) - len(shape)):
            a = result[k]
            if b in (a, 1):
                continue
            if a == 1 or op.assume(equal(a, b)):
                result[k] = b if a == 1 else simpler(a, b)
            elif op.assume(equal(a, 1)):
                result[k] = b
            elif not op.assume(equal(b, 1)):
                fits = any_of(equal(a, b), equal(a, 1), equal(b, 1))
                op.require(fits, f"cannot broadcast size {{}} with size {{}} at dimension {k}", a, b, error=error)
                result[k] = a if isinstance(a, int) else b if isinstance(b, int) else select(equal(a, 1), b, a)
    return tuple(result)


def broadcast_to(op: Call, x: Value, shape: Shape) -> Value:
    """A view of `x` with that shape, requiring each of its sizes to be the same or 1."""
    op.require(x.rank <= len(shape), "cannot broadcast shape {} to shape {}", x.shape, shape)
    if x.shape == shape:
        return x.alias()
    added = len(shape) - x.rank
    steps: list[Term] = []
    for own, wanted in zip(x.shape, shape[added:], strict=True):
        if own == wanted or (own != 1 and op.assume(equal(own, wanted))):
            steps.append(1)
        elif op.assume(equal(own, 1)):
            steps.append(0)
        else:
            fits = any_of(equal(own, wanted), equal(own, 1))
            op.require(fits, "cannot broadcast shape {} to shape {}", x.shape, shape)
            steps.append(select(equal(own, 1), 0, 1))
    return x.view(shape, lambda indices: tuple(i * step for i, step in zip(indices[added:], steps, strict=True)))


def elementwise(
    op: Call, function: Callable[..., Term], *operands: Operand, dtype: DType | None = None, result: DType | None = None
) -> Value:
    """`function` of the operands' elements, broadcast. With a `dtype`, each is first cast to it and then widened
    for arithmetic; without, each comes as it is. The result is cast to `result`: by default, to eager's type.
    """
    shape = broadcast_shape(op, *(x.shape for x in operands if isinstance(x, Value)))
    spread = [broadcast_to(op, x, shape) if isinstance(x, Value) else x for x in operands]

    def element(*indices: Term) -> Term:
        values = [x[indices] if isinstance(x, Value) else x for x in spread]
        return function(*(cast(cast(x, dtype), dtype.computed_as) if dtype else x for x in values))

    return op.compute(shape, element, result).laid_out_like(*(x for x in operands if isinstance(x, Value)))


def promote_types(a: DType, b: DType) -> DType:
    if a.is_complex or b.is_complex:
        return promote_types(a.part, b.part).complex
    if _category(a) != _category(b):
        return max(a, b, key=_category)
    if a is not b and a.bits == b.bits:
        return FLOAT32 if a.is_float else INT16 if UINT8 in (a, b) else a
    return max(a, b, key=lambda dtype: dtype.bits)


def result_type(*operands: Operand) -> DType:
    """`torch.result_type`: a tensor without axes, and still more a number, counts only if it is of a higher kind."""
    tiers: list[list[DType]] = [[], [], []]
    for x in operands:
        if isinstance(x, Value):
            tiers[0 if x.rank else 1].append(x.dtype)
        else:
            tiers[2].append(_DEFAULTS.get(dtype_of(x), dtype_of(x)))
    types = [functools.reduce(promote_types, tier) for tier in tiers if tier]
    # Floats of a higher tier become complex at their own precision.
    precision = max((dtype.part for dtype in types), key=_category)
    return precision.complex if any(dtype.is_complex for dtype in types) else precision


def _category(dtype: DType) -> int:
    return 0 if dtype is BOOL else 2 if dtype.is_float else 1
