"""Changes of type, copies and fills, and the conversions that other operators apply to their operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samewise.errors import Unsupported
from samewise.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, INT8, INT16, INT32, INT64, UINT8, DType
from samewise.ir.expr import Shape, Term, dtype_of
from samewise.ir.scalars import (
    all_of,
    any_of,
    bitcast,
    bitwise,
    cast,
    constant_value,
    equal,
    is_finite,
    not_,
    select,
    unequal,
)
from samewise.ir.trace import Named
from samewise.operators.aliasing import view_or_copy
from samewise.operators.broadcasting import Operand, broadcast_to, elementwise, result_type
from samewise.operators.call import Call
from samewise.operators.python import in_format, memory_order, names_an_order
from samewise.operators.registry import lowers
from samewise.operators.values import Value

LARGEST_FINITE = {
    FLOAT16: 65504.0,
    BFLOAT16: 3.3895313892515355e38,
    FLOAT32: 3.4028234663852886e38,
    FLOAT64: 1.7976931348623157e308,
}
INTEGER_OF_WIDTH = {8: INT8, 16: INT16, 32: INT32, 64: INT64}


def common_type(op: Call, *operands: Operand) -> DType:
    """The type that eager computes in, which is not that of the result for `lt`, `add_` or `out=`."""
    dtype = result_type(*operands)
    return float_type(op, *operands) if dtype.is_float else dtype


def float_type(op: Call, *operands: Operand) -> DType:
    """The same for an operator that makes floats of integers: where no tensor is of floats, the default type."""
    if any(x.dtype.part.is_float if isinstance(x, Value) else dtype_of(x).is_complex for x in operands):
        return result_type(*operands)
    return FLOAT64 if op.dtype is FLOAT64 and not op.step.writes else FLOAT32


def pointwise(op: Call, function: Callable[..., Term], *operands: Operand) -> Value:
    """`function` of the operands in their common type."""
    dtype = common_type(op, *operands)
    return elementwise(op, function, *operands, dtype=dtype, result=dtype)


def floating(op: Call, function: Callable[..., Term], *operands: Operand) -> Value:
    """`function` of the operands as floats."""
    dtype = float_type(op, *operands)
    return elementwise(op, function, *operands, dtype=dtype, result=dtype)


def rounded(x: Term, dtype: DType) -> Term:
    """`x` as `dtype` holds it, ready for arithmetic."""
    return cast(cast(x, dtype), dtype.computed_as)


def fits(number: Term, dtype: DType) -> Term:
    """Whether `c10::checked_convert` accepts a number. An unsigned type takes negative integers, and wraps them."""
    source = dtype_of(number)
    if source.is_complex and dtype is not BOOL:
        real, imaginary = cast(number, source).args
        return all_of(fits(real, dtype.part), fits(imaginary, dtype.part) if dtype.is_complex else equal(imaginary, 0))
    dtype = dtype.part
    if dtype in (BOOL, FLOAT64, source) or source is BOOL:
        return True
    if source.is_float:
        number = cast(number, FLOAT64)
        if dtype.is_float:
            return any_of(not_(is_finite(number)), abs(number) <= LARGEST_FINITE[dtype])
        return all_of(number >= float(dtype.lowest), number < dtype.highest + 1.0)
    if dtype is INT64 or (dtype.is_float and dtype is not FLOAT16):
        return True
    number = cast(number, INDEX)
    low, high = {FLOAT16: (-65504, 65504), UINT8: (-255, 255)}.get(dtype, (dtype.lowest, dtype.highest))
    return all_of(number >= low, number <= high)


def scalar(op: Call, number: Operand, dtype: DType) -> Term:
    """A `Scalar` argument, or the element of a tensor that is read as one, converted with eager's check."""
    if isinstance(number, Value):
        number = number[(0,) * number.rank]
    if constant_value(number) is None or op.step.raised or fits(number, dtype) is False:
        op.require(fits(number, dtype), f"value cannot be converted to type {dtype} without overflow")
    return cast(number, dtype)


def parameter(op: Call, number: Operand, dtype: DType) -> Term:
    """A `Scalar` that a kernel on `dtype` holds in the type of its arithmetic, so unrounded for a 16-bit float."""
    return scalar(op, number, dtype.computed_as)


def converted(op: Call, x: Value, dtype: DType) -> Value:
    return x.alias() if x.dtype is dtype else op.compute(x.shape, lambda *indices: x[indices], dtype)


def require_plain(options: dict[str, Any]) -> None:
    """Refuses the keywords that ask for anything but a strided tensor on the CPU or on an NVIDIA GPU."""
    for option in options.values():
        is_placement = isinstance(option, Named) and option.kind in ("device", "layout")
        if is_placement and option.name.partition(":")[0] not in ("cpu", "cuda", "strided"):
            raise Unsupported(f"the {option.kind} {option.name} is not supported")


def _looks_channels_last(x: Value) -> Term:
    """PyTorch's `suggest_memory_format`, which goes by the order of the strides and allows gaps."""
    if x.rank not in (4, 5):
        return False
    conditions = [unequal(x.strides[1], 0), not_(x.is_empty)]
    least: Term = 0
    for axis in (1, *range(x.rank - 1, 1, -1), 0):
        conditions.append(x.strides[axis] >= least)
        if axis == 0:
            conditions.append(unequal(least, x.strides[1]))
        least = x.strides[axis] * x.shape[axis]
    return all_of(*conditions)


@lowers("to")
def to(op: Call, x: Value, *arguments: Any, **options: Any) -> Value:
    require_plain({**options, **{str(k): each for k, each in enumerate(arguments)}})
    memory_format = arguments[-1] if arguments else options.get("memory_format")
    copies = arguments[-2] if arguments else options.get("copy")
    if x.dtype is not op.dtype or copies:
        return in_format(converted(op, x, op.dtype), x, memory_format)
    if not names_an_order(memory_format):
        return x.alias()
    wants_last = memory_format.name.startswith("channels_last")
    order = memory_order(memory_format, x.rank)
    return view_or_copy(x, lambda: equal(_looks_channels_last(x), wants_last), order)


@lowers("_to_copy", "type_as")
def to_copy(op: Call, x: Value, *_: Any, **options: Any) -> Value:
    require_plain(options)
    return in_format(converted(op, x, op.dtype), x, options.get("memory_format"))


@lowers("copy.default", "copy_.default")
def copy(op: Call, x: Value, source: Operand, non_blocking: bool = False) -> Value:
    if not isinstance(source, Value):
        return op.compute(x.shape, lambda *_: source, x.dtype)
    return converted(op, broadcast_to(op, source, x.shape), x.dtype)


@lowers("fill")
def fill(op: Call, x: Value, value: Operand) -> Value:
    element = value[()] if isinstance(value, Value) else fill_value(op, value, x.dtype, x.numel)
    return op.compute(x.shape, lambda *_: element, x.dtype)


def fill_value(op: Call, value: Term, dtype: DType, count: Term) -> Term:
    """A single 16-bit float is filled by a path of its own, which overflows to infinity without complaint."""
    if not dtype.is_half:
        return scalar(op, value, dtype)
    allowed = any_of(fits(value, dtype), equal(count, 1))
    op.require(allowed, f"value cannot be converted to type {dtype} without overflow")
    return cast(value, dtype)


@lowers("zero")
def zero(op: Call, x: Value) -> Value:
    return op.compute(x.shape, lambda *_: 0, x.dtype)


@lowers("where.self", "where.ScalarOther", "where.ScalarSelf", "where.Scalar")
def where(op: Call, condition: Value, a: Operand, b: Operand) -> Value:
    dtype = common_type(op, a, b)
    a, b = (x if isinstance(x, Value) else fill_value(op, x, dtype, 1) for x in (a, b))
    return elementwise(
        op, lambda c, p, q: select(cast(c, BOOL), cast(p, dtype), cast(q, dtype)), condition, a, b, result=dtype
    )


@lowers("masked_fill")
def masked_fill(op: Call, x: Value, mask: Value, value: Operand) -> Value:
    filler = scalar(op, value, x.dtype)
    return elementwise(op, lambda old, hit: select(cast(hit, BOOL), filler, old), x, mask, result=x.dtype)


@lowers("view.dtype")
def view_as_type(op: Call, x: Value, dtype: DType) -> Value:
    """At another width the result is a copy here. That is refused if a write or a result could show it."""
    if x.dtype is op.dtype or (x.dtype.bits == op.dtype.bits and BOOL not in (x.dtype, op.dtype)):
        return x.retyped(op.dtype)

    def is_view() -> Term:
        raise Unsupported("the model depends on the sharing of memory between types of different widths")

    def layout() -> tuple[Shape, Term]:
        *strides, offset = (each * x.dtype.bits // dtype.bits for each in (*x.strides, x.offset))
        return (*strides[:-1], *x.strides[-1:]), offset

    result = reinterpreted(op, x, dtype)
    result.root, result.links, result.view_if, result.layout = x.root, x.links, is_view, layout
    return result


@lowers("view_copy.dtype")
def reinterpreted(op: Call, x: Value, dtype: DType) -> Value:
    if x.dtype is BOOL and dtype.bits == 8:
        return op.compute(x.shape, lambda *indices: x[indices])
    if BOOL in (x.dtype, dtype):
        raise Unsupported("the bytes of a tensor are viewed as bools, or bools as a wider type")
    narrow, wide = sorted((x.dtype, dtype), key=lambda each: each.bits)
    ratio, word = wide.bits // narrow.bits, INTEGER_OF_WIDTH[wide.bits]
    if ratio == 1:
        return op.compute(x.shape, lambda *indices: bitcast(x[indices], dtype))
    op.require(equal(x.strides[-1], 1), "needs a last stride of 1 to change the size of the elements")
    if dtype is narrow:

        def piece(*indices: Term) -> Term:
            bits = bitcast(x[(*indices[:-1], indices[-1] // ratio)], word)
            shifted = bitwise("shift_right", bits, cast(indices[-1] % ratio * narrow.bits, word))
            return bitcast(cast(shifted, INTEGER_OF_WIDTH[narrow.bits]), dtype)

        return op.compute((*x.shape[:-1], x.shape[-1] * ratio), piece)
    aligned = all_of(*(equal(each % ratio, 0) for each in (x.shape[-1], x.offset, *x.strides[:-1])))
    op.require(aligned, f"needs a last size, an offset and strides that {ratio} divides")

    def joined(*indices: Term) -> Term:
        bits = cast(0, word)
        for k in range(ratio):
            part = bitcast(x[(*indices[:-1], indices[-1] * ratio + k)], INTEGER_OF_WIDTH[narrow.bits])
            bits |= bitwise("shift_left", cast(part, word) & 2**narrow.bits - 1, k * narrow.bits)
        return bitcast(bits, dtype)

    return op.compute((*x.shape[:-1], x.shape[-1] // ratio), joined)
