"""Norms of vectors and matrices, and the distances and similarities that are made of them."""

from __future__ import annotations

import math

from samewise.errors import Unsupported
from samewise.ir.dtypes import FLOAT64, INDEX, DType
from samewise.ir.elements import when
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import (
    absolute,
    all_of,
    any_of,
    call,
    cast,
    clamp,
    equal,
    is_finite,
    is_nan,
    maximum,
    not_,
    select,
    sqrt,
    subtract,
    unequal,
)
from samewise.operators.aten.reductions import Dims, Element, Reduction, elements_as, square
from samewise.operators.broadcasting import broadcast_shape, broadcast_to, elementwise, result_type
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, removed

_MOST_DIRECT_ROWS = 25  # With more points than this, eager's `cdist` goes through a matrix product.


def norm_of(lanes: Reduction, at: Shape, read: Element, order: float) -> Term:
    if order == 0:
        return lanes.of("sum", at, lambda i: cast(unequal(read(i), 0), read(i).dtype))
    if order == 2:
        return sqrt(lanes.of("sum", at, lambda i: square(read(i))))
    if kind := {1: "sum", math.inf: "max", -math.inf: "min"}.get(order):
        result = lanes.of(kind, at, lambda i: absolute(read(i)))
        return maximum(result, 0.0) if kind == "max" else result
    return call("pow", lanes.of("sum", at, lambda i: call("pow", absolute(read(i)), order)), 1 / order)


def _norms(op: Call, x: Value, order: float, lanes: Reduction, dtype: DType | None = None) -> Value:
    return lanes.compute(op, lambda at: norm_of(lanes, at, elements_as(x, op.dtype.computed_as), order), dtype)


@lowers("norm", "native_norm")
def norm(
    op: Call, x: Value, order: Term = 2, dims: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Value:
    return _norms(op, x, 2 if order is None else op.pin(order), Reduction(x.shape, dims, keepdim))


@lowers("frobenius_norm")
def frobenius_norm(op: Call, x: Value, dims: Dims, keepdim: bool = False) -> Value:
    return norm(op, x, 2, dims, keepdim)


@lowers("linalg_vector_norm")
def vector_norm(
    op: Call, x: Value, order: Term = 2, dims: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Value:
    order, lanes = op.pin(order), Reduction(x.shape, dims, keepdim)
    if order < 0 or order == math.inf:
        lanes.require_elements(op, RuntimeError)
    read = elements_as(x, op.dtype)

    def element(at: Shape) -> Term:
        # Eager takes no power of a lone element, which therefore cannot overflow.
        is_lone = order != 0 and all_of(*(equal(extent, 1) for extent in lanes.extents))
        first = tuple(0 if k in lanes.axes else index for k, index in enumerate(at))
        return when(is_lone, absolute(read(first)), norm_of(lanes, at, read, order))

    return lanes.compute(op, element)


@lowers("linalg_matrix_norm")
def matrix_norm(
    op: Call, x: Value, order: Term | str, dims: tuple[int, ...], keepdim: bool = False, *, dtype: DType | None = None
) -> Value:
    if order == "fro":
        return vector_norm(op, x, 2, dims, keepdim)
    if isinstance(order, str) or abs(order := op.pin(order)) == 2:
        raise Unsupported("this norm of a matrix needs its singular values")
    summed, compared = (Reduction(x.shape, dim) for dim in (dims if abs(order) == 1 else dims[::-1]))
    if order < 0 or not op.guard(compared.count > 0):
        compared.require_elements(op)

    def element(at: Shape) -> Term:
        return compared.of("max" if order > 0 else "min", at, lambda i: norm_of(summed, i, elements_as(x, op.dtype), 1))

    return Reduction(x.shape, dims, keepdim).compute(op, element)


@lowers("linalg_norm")
def linalg_norm(
    op: Call,
    x: Value,
    order: Term | str = None,
    dims: tuple[int, ...] | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Value:
    if isinstance(order, str) or (order is not None and (x.rank if dims is None else len(dims)) == 2):
        return matrix_norm(op, x, order, dims or (0, 1), keepdim)
    return vector_norm(op, x, 2 if order is None else order, dims, keepdim)


def _norms_except(op: Call, x: Value, order: float, dim: int) -> Value:
    """The norm of each slice along `dim`, in the rank of `x`. If `dim` is no axis, that of all of `x`."""
    lanes = Reduction((*x.shape, 1), tuple(k for k in range(x.rank + 1) if k != dim), keepdim=True)
    return _norms(op, x.unsqueezed(-1), order, lanes, x.dtype.computed_as).selected(x.rank, 0)


@lowers("renorm")
def renorm(op: Call, x: Value, order: Term, dim: int, limit: Term) -> Value:
    op.require(limit >= 0, "needs a maxnorm of at least 0, not {}", limit)
    limit = cast(limit, x.dtype.computed_as)
    if (order := op.pin(order)) == math.inf:
        Reduction(removed(x.shape, dim)).require_elements(op, RuntimeError)
    norms = _norms_except(op, x, order, x.axis(dim))
    factors = elementwise(op, lambda size: select(size > limit, limit / (size + 1e-7), 1.0), norms, result=x.dtype)
    return elementwise(op, lambda a, b: a * b, x, factors, dtype=x.dtype)


@lowers("norm_except_dim")
def norm_except_dim(op: Call, x: Value, order: int = 2, dim: int = 0) -> Value:
    if not op.guard(not_(x.is_empty)):
        raise Unsupported("norm_except_dim of an empty tensor")
    norms = _norms_except(op, x, order, dim if dim == -1 else x.axis(dim))
    return elementwise(op, lambda size: size, norms.reshaped(()) if dim == -1 else norms)


@lowers("_weight_norm")
def weight_norm(op: Call, direction: Value, gain: Value, dim: int = 0) -> Value:
    norms = _norms_except(op, direction, 2, dim if dim == -1 else direction.axis(dim))
    if dim != -1 and not op.guard(gain.rank == norms.rank and all_of(*map(equal, gain.shape, norms.shape))):
        raise Unsupported("_weight_norm has not one gain for each slice")
    wide = op.dtype.computed_as
    factors = elementwise(op, lambda a, b: a / b, gain, norms, dtype=wide, result=wide)
    return elementwise(op, lambda a, b: a * b, direction, factors, dtype=wide)


def _difference(op: Call, a: Value, b: Value) -> Value:
    dtype = result_type(a, b)
    return elementwise(op, subtract, a, b, dtype=dtype, result=dtype)


@lowers("dist")
def dist(op: Call, a: Value, b: Value, order: Term = 2) -> Value:
    return norm(op, _difference(op, a, b), order)


@lowers("pairwise_distance")
def pairwise_distance(op: Call, a: Value, b: Value, order: Term = 2, eps: Term = 1e-6, keepdim: bool = False) -> Value:
    moved = elementwise(op, lambda x: x + cast(eps, x.dtype), _difference(op, a, b), dtype=op.dtype)
    return norm(op, moved, order, -1, keepdim)


@lowers("cosine_similarity")
def cosine_similarity(op: Call, a: Value, b: Value, dim: int = 1, eps: Term = 1e-8) -> Value:
    shape = broadcast_shape(op, a.shape, b.shape)
    lanes = Reduction(shape, dim)
    first, second = (elements_as(broadcast_to(op, x, shape), op.dtype) for x in (a, b))
    least = cast(cast(eps, op.dtype), op.dtype.computed_as)

    def element(at: Shape) -> Term:
        p, q = (maximum(norm_of(lanes, at, read, 2), least) for read in (first, second))
        return lanes.of("sum", at, lambda i: (first(i) / p) * (second(i) / q))

    return lanes.compute(op, element)


@lowers("cdist")
def cdist(op: Call, a: Value, b: Value, order: Term = 2, mode: int | None = None) -> Value:
    order = op.pin(order)
    width = op.same_size(a.shape[-1], b.shape[-1], "got points of {} and of {} coordinates")
    shape = (*broadcast_shape(op, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2], width)
    first, second = broadcast_to(op, a.unsqueezed(-2), shape), broadcast_to(op, b.unsqueezed(-3), shape)
    lanes = Reduction(shape, -1)

    def difference(i: Shape) -> Term:
        gap = first.read(i) - second.read(i)
        # Eager's largest difference passes over NaN, unlike its norm.
        return select(is_nan(gap), 0.0, gap) if order == math.inf else gap

    direct = lanes.compute(op, lambda at: norm_of(lanes, at, difference, order))
    if order != 2 or mode == 2:
        return direct
    # The matrix product rounds worse than the differences do, and gives NaN for some of their infinities.
    is_product = mode == 1 or any_of(a.shape[-2] > _MOST_DIRECT_ROWS, b.shape[-2] > _MOST_DIRECT_ROWS)
    if not op.builder.general:
        op.assume_all(direct.shape, lambda *i: is_finite(direct.read(i)))
        return direct

    def element(at: Shape) -> Term:
        p, q, plain = first.read, second.read, direct.read(at[:-1])
        squares = lanes.of("sum", at, lambda i: square(p(i)) + square(q(i)) - 2.0 * p(i) * q(i))
        return select(all_of(is_product, not_(is_finite(plain))), sqrt(maximum(squares, 0.0)), plain)

    return lanes.compute(op, element)


@lowers("pdist")
def pdist(op: Call, x: Value, order: Term = 2) -> Value:
    (count, width), order = x.shape, op.pin(order)
    lanes = Reduction((count * (count - 1) // 2, width), -1)

    def difference(i: Shape) -> Term:
        # The pairs are the upper triangle, row by row. Its row is the root of a quadratic.
        half, last = cast(count, FLOAT64) - 0.5, maximum(count - 1, 0)
        row = clamp(cast(half - sqrt(half * half - 2.0 * cast(i[0], FLOAT64) - 1.0), INDEX), 0, last)
        other = clamp(i[0] - count * row + row * (row + 1) // 2 + row + 1, 0, last)
        return x.read((row, i[1])) - x.read((other, i[1]))

    return lanes.compute(op, lambda at: norm_of(lanes, at, difference, order))
