"""Discrete Fourier transforms along one axis or several, and the frequencies of their elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from samewise.errors import Unsupported
from samewise.ir.dtypes import FLOAT64, DType
from samewise.ir.elements import when
from samewise.ir.expr import Shape, Term
from samewise.ir.fourier import Fourier, FourierTable, Signal, Transform
from samewise.ir.pairs import conjugate
from samewise.ir.scalars import all_of, cast, equal, maximum, select, sqrt
from samewise.operators.aten.casts import converted
from samewise.operators.aten.creation import checked_shape
from samewise.operators.call import Call
from samewise.operators.registry import holds_for_complex, lowers
from samewise.operators.values import Value, as_shape, of_parts, replaced

_ONE_AXIS = [f"fft_{name}" for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")]
_SEVERAL_AXES = [name + suffix for name in _ONE_AXIS for suffix in "2n"]
holds_for_complex(*_ONE_AXIS, *_SEVERAL_AXES, "fft_fftshift", "fft_ifftshift")


def transformed(op: Call, x: Value, axis: int, length: Term, signal: Signal, is_inverse: bool, power: float) -> Value:
    """The transform along an axis that is cut or padded to fit `length`, divided by that `power` of the length.

    `x` is real just if the signal is. Of a Hermitian line, just the first half is given or returned.
    """
    transform, dtype = Transform(signal, length), x.dtype.part
    lines = _resized(op, x if axis == x.rank - 1 else x.moved(axis, -1), transform.read)
    # MKL raises for no lines at all and the other libraries do not, so this is left to a trace of such a call.
    op.guard(math.prod(lines.shape[:-1]) > 0)
    parts = [lines] if signal is Signal.REAL else (lines.conjugated() if is_inverse else lines).parts()
    if is_inverse and signal is Signal.COMPLEX:
        # Exchanging the parts before and after has the effect of conjugating twice, and needs no arithmetic.
        parts = lines.parts()[::-1]
    count = cast(transform.length, FLOAT64)
    scale = cast(1 / sqrt(count) if power == 0.5 else 1 / count if power else 1, dtype)
    tensors, table = tuple(map(op.tensor_of, parts)), _table(op, transform, dtype)
    output = op.builder.tensor(dtype, transform.output_shape(lines.shape[:-1]))
    result = op.define(Fourier(output, transform, tensors, table.output, scale, origins=op.origins))
    if signal is not Signal.HERMITIAN:
        first = int(is_inverse and signal is Signal.COMPLEX)
        result = of_parts(result.selected(0, first), result.selected(0, 1 - first))
    return (result.conjugated() if is_inverse and signal is Signal.REAL else result).moved(-1, axis)


def _resized(op: Call, x: Value, width: Term) -> Value:
    if x.shape[-1] == width or op.assume(width <= x.shape[-1]):
        return x.sliced(x.rank - 1, 0, width)
    return op.compute(replaced(x.shape, -1, width), lambda *i: when(i[-1] < x.shape[-1], x[i], 0), x.dtype)


def _table(op: Call, transform: Transform, dtype: DType) -> FourierTable:
    tables = (node for node in op.builder.nodes if isinstance(node, FourierTable))
    table = next((each for each in tables if each.transform == transform and each.output.dtype is dtype), None)
    if table is None:
        table = FourierTable(op.builder.tensor(dtype, transform.table_shape), transform, origins=op.origins)
        op.define(table)
    return table


def completed(op: Call, half: Value, axes: Sequence[int], length: Term) -> Value:
    """The whole transform of a real tensor, from the first half of the last of its `axes`."""
    half = of_parts(*half.parts())

    def element(*indices: Term) -> Term:
        is_given = indices[axes[-1]] <= length // 2
        place = list(indices)
        for axis in axes:
            mirror = length - indices[axis] if axis == axes[-1] else (-indices[axis]) % maximum(half.shape[axis], 1)
            place[axis] = select(is_given, indices[axis], mirror)
        return select(is_given, value := half[place], conjugate(value))

    return op.compute(replaced(half.shape, axes[-1], length), element, half.dtype)


@lowers(*_ONE_AXIS)
def along_one_axis(op: Call, x: Value, length: Term = None, dim: int = -1, norm: str | None = None) -> Value:
    if length is not None:
        op.require(length > 0, "needs at least one point, not {}", length)
    return along_axes(op, x, None if length is None else (length,), (dim,), norm)


@lowers(*_SEVERAL_AXES)
def along_axes(op: Call, x: Value, sizes: Shape | None, dims: Sequence[int] | None, norm: str | None = None) -> Value:
    name = op.name.removeprefix("fft_").rstrip("2n")
    if dims is None:
        dims = range(-(x.rank if sizes is None else len(sizes)), 0)
    axes, gives_real = [x.axis(dim) for dim in dims], name in ("irfft", "hfft")
    if op.step.writes and op.name in ("fft_ihfft2", "fft_ihfftn") and len(axes) == 1:
        raise Unsupported(f"PyTorch's {op.name} of one axis does not write to its out= tensor")
    lengths = _lengths(op, [x.shape[axis] for axis in axes], sizes, gives_real)
    is_inverse = name.startswith("i")
    power = 0.5 if norm == "ortho" else int(is_inverse != (norm == "forward"))
    part = x.dtype.part if x.dtype.part.is_float else op.dtype.part
    takes_real = bool(axes) and not x.is_complex and not gives_real
    x = converted(op, x, part if takes_real else part.complex)

    others = list(zip(axes, lengths, strict=True))
    last = others.pop() if takes_real or gives_real else None
    for axis, length in zip(axes, lengths, strict=True):
        # What a later transform would cut off is not worth an earlier one.
        if len(axes) > 1 and not gives_real and op.hint(length < x.shape[axis]) and op.assume(length <= x.shape[axis]):
            x = x.sliced(axis, 0, length)
    if last and takes_real:
        x = transformed(op, x, *last, Signal.REAL, is_inverse, power)
    if last and gives_real and others:
        x = _resized(op, x.moved(last[0], -1), last[1] // 2 + 1).moved(-1, last[0])
    for axis, length in reversed(others):
        x = transformed(op, x, axis, length, Signal.COMPLEX, is_inverse, power)
    if last and gives_real:
        x = transformed(op, x, *last, Signal.HERMITIAN, is_inverse, power)
    elif last and name in ("fft", "ifft"):
        x = completed(op, x, axes, last[1])
    return x.laid_out([*(k for k in range(x.rank) if k not in axes), *axes])


def _lengths(op: Call, extents: list[Term], sizes: Shape | None, gives_real: bool) -> Shape:
    """A size of -1 stands for the usual one."""
    usual = replaced(extents, -1, 2 * (extents[-1] - 1)) if gives_real else extents
    sizes = sizes or (-1,) * len(extents)
    lengths = [
        own if not op.assume(n >= 0) and op.guard(equal(n, -1)) else n for n, own in zip(sizes, usual, strict=True)
    ]
    op.require(all_of(*(n > 0 for n in lengths)), "needs at least one point on each axis, not {}", tuple(lengths))
    return as_shape(lengths)


@lowers("fft_fftfreq", "fft_rfftfreq")
def frequencies(op: Call, length: Term, spacing: Term = 1.0, **options: Any) -> Value:
    (length,), dtype = checked_shape(op, (length,), options), op.dtype.computed_as
    step = cast(1 / (cast(length, FLOAT64) * cast(spacing, FLOAT64)), dtype)
    if op.name == "fft_rfftfreq":
        return op.compute((length // 2 + 1,), lambda k: cast(cast(k, op.dtype), dtype) * step)
    return op.compute((length,), lambda k: cast(cast(select(2 * k < length, k, k - length), op.dtype), dtype) * step)
