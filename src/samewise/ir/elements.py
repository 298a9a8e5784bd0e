"""Tensors, and the expressions that read them: loads and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from samewise.ir import pairs, scalars
from samewise.ir.dtypes import BOOL, INDEX, DType
from samewise.ir.expr import Expr, Shape, Term, dtype_of, highest, lowest, make, variable, varies


@dataclass(frozen=True, eq=False)
class Tensor:
    """The name of an array that is defined once. `low` and `high` bound its elements, if they are known."""

    name: str
    dtype: DType
    shape: Shape
    low: Any = None
    high: Any = None

    def __repr__(self) -> str:
        return self.name

    @property
    def size(self) -> Term:
        return math.prod(self.shape)

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape of a weight, which no call changes."""
        extents = tuple(extent for extent in self.shape if isinstance(extent, int))
        assert len(extents) == len(self.shape), f"{self} has shape {self.shape}"
        return extents

    def __getitem__(self, indices: Term) -> Term:
        return load(self, indices if isinstance(indices, tuple) else (indices,))


def load(tensor: Tensor, indices: Shape, mask: Term = True) -> Term:
    """One element. Where `mask` is false nothing is read, and the value is arbitrary."""
    if len(indices) != len(tensor.shape) or any(dtype_of(index) is not INDEX for index in indices):
        raise TypeError(f"{tensor} of rank {len(tensor.shape)} cannot be indexed by {indices}")
    if mask is False or 0 in tensor.shape:
        return scalars.constant(0, tensor.dtype)
    indices = tuple(0 if extent == 1 else index for index, extent in zip(indices, tensor.shape, strict=True))
    return make("load", tensor.dtype, (mask, *indices), tensor, tensor.low, tensor.high)


def masked(value: Term, mask: Term) -> Term:
    """`value`, reading nothing where `mask` is false."""
    from samewise.ir.rewriting import replace_loads

    if mask is True:
        return value
    return replace_loads(value, lambda tensor, indices, own: load(tensor, indices, scalars.all_of(mask, own)))


def when(condition: Term, value: Term, otherwise: Term) -> Term:
    """Like `select`, but `value` may be out of bounds where `condition` is false."""
    return scalars.select(condition, masked(value, condition), otherwise)


COMBINE: dict[str, Callable[[Term, Term], Term]] = {
    "sum": scalars.add,
    "prod": scalars.multiply,
    "max": scalars.maximum,
    "min": scalars.minimum,
}


def identity(kind: str, dtype: DType) -> Term:
    ends = (-(2**62), 2**62) if dtype is INDEX else (dtype.lowest, dtype.highest)
    return scalars.constant({"sum": 0, "prod": 1, "max": ends[0], "min": ends[1]}[kind], dtype)


def reduce(kind: str, extents: Sequence[Term], element: Callable[..., Term]) -> Term:
    """The "sum", "prod", "max" or "min" of `element(*indices)`, in any order. NaN wins a "max" and a "min".

    Of bools, "max" is any and "min" is all. An extent depends on sizes alone; mask what a shorter window leaves out.
    """
    if any(map(varies, extents)):
        raise TypeError("the extent of a reduction must be a size")
    indices = [variable(scalars.maximum(extent, 0)) for extent in extents]
    return reduce_over(kind, tuple(index for index in indices if isinstance(index, Expr)), element(*indices))


def reduce_over(kind: str, variables: tuple[Expr, ...], body: Term) -> Term:
    body = scalars.cast(body, dtype_of(body))
    dtype = dtype_of(body)
    if dtype.is_half or (dtype.is_complex and kind != "sum"):
        raise TypeError(f"a reduction cannot be of {dtype}")
    if dtype.is_complex:
        return pairs.by_parts(functools.partial(reduce_over, kind, variables), body)
    if dtype is BOOL:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    empty = identity(kind, dtype)
    if not variables:
        # A sum starts from +0, and so is never -0.
        return body + empty if kind == "sum" and dtype.is_float else body
    if body == empty or any(each.extent == 0 for each in variables):
        return empty
    low = high = None
    if not dtype.is_float and kind != "prod":
        count = highest(math.prod(each.extent for each in variables)) if kind == "sum" else 1
        ends = [lowest(body) * count, highest(body) * count]
        if kind == "sum" or any(lowest(each.extent) <= 0 for each in variables):
            ends.append(lowest(empty))
        low, high = min(ends), max(ends)
    return make("reduce", dtype, (body,), (kind, variables), low, high)
