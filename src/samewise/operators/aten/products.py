"""Matrix products."""

from __future__ import annotations

import math

from samewise.ir import pairs
from samewise.ir.dtypes import FLOAT32
from samewise.ir.elements import reduce
from samewise.ir.expr import Expr, Shape, Term, axes, variable
from samewise.ir.graph import MatMul
from samewise.ir.scalars import all_of, cast, equal, select
from samewise.operators.broadcasting import broadcast_shape, broadcast_to
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value

_TINY, _MANY = 4, 128


def matrix_product(op: Call, a: Value, b: Value) -> Value:
    """`a @ b` for two tensors of at least two axes, whose batches broadcast. It is not yet rounded to 16 bits."""
    op.require(equal(a.shape[-1], b.shape[-2]), "cannot multiply matrices of shapes {} and {}", a.shape, b.shape)
    extent = op.same_size(a.shape[-1], b.shape[-2], "cannot multiply {} columns with {} rows")
    batch = broadcast_shape(op, a.shape[:-2], b.shape[:-2])
    a, b = (broadcast_to(op, x, (*batch, *x.shape[-2:])) for x in (a, b))
    shape, dtype = (*batch, a.shape[-2], b.shape[-1]), a.dtype.computed_as
    if dtype.is_complex:
        ac, ad, bc, bd = (matrix_product(op, left, right) for left in a.parts() for right in b.parts())
        return op.compute(shape, lambda *i: pairs.pair(ac[i] - bd[i], ad[i] + bc[i]), dtype)

    def factors(indices: tuple[Term, ...], k: Term) -> tuple[Term, Term]:
        return a.read((*indices[:-1], k), dtype), b.read((*indices[:-2], k, indices[-1]), dtype)

    def element(*indices: Term) -> Term:
        return reduce("sum", [extent], lambda k: (pair := factors(indices, k))[0] * pair[1])

    depth = variable(extent)
    if dtype is not FLOAT32 or not isinstance(depth, Expr) or 0 in (extent, *shape) or _is_shallow(op, shape, extent):
        return op.compute(shape, element, dtype)
    output = op.builder.tensor(dtype, shape)
    return op.define(MatMul(output, depth, *factors(axes(shape), depth), precision=a.dtype, origins=op.origins))


def _is_shallow(op: Call, shape: Shape, depth: Term) -> bool:
    """Whether it is a large outer product, or one of many tiny matrices. Those sizes then seldom vary, and a plain
    formula for just them is faster than a tile.
    """
    *batch, rows, columns = shape
    if op.hint(math.prod(batch)) >= _MANY and max(map(op.hint, (rows, depth, columns))) <= _TINY:
        return op.assume(all_of(*(equal(each, op.hint(each)) for each in (rows, depth, columns))))
    return min(op.hint(rows), op.hint(columns)) >= _MANY and op.assume(equal(depth, 1))


def scaled_sum(op: Call, addend: Value, product: Value, beta: Term, alpha: Term) -> Value:
    """`beta * addend + alpha * product`. With a `beta` of zero, eager ignores even a NaN in `addend`."""
    addend, dtype = broadcast_to(op, addend, product.shape), product.dtype.computed_as
    beta, alpha = cast(beta, dtype), cast(alpha, dtype)

    def element(*indices: Term) -> Term:
        scaled = product.read(indices, dtype) * alpha
        return select(equal(beta, 0), scaled, scaled + addend.read(indices, dtype) * beta)

    return op.compute(product.shape, element)


def rounded(op: Call, x: Value) -> Value:
    return x if x.dtype is op.dtype else op.compute(x.shape, lambda *indices: x[indices])


@lowers("mm.default", "mm.out")
def mm(op: Call, a: Value, b: Value) -> Value:
    return rounded(op, matrix_product(op, a, b))


@lowers("bmm.default", "bmm.out")
def bmm(op: Call, a: Value, b: Value) -> Value:
    op.same_size(a.shape[0], b.shape[0], "needs batches of one size, not {} and {}")
    return mm(op, a, b)


@lowers("matmul", "linalg_matmul")
def matmul(op: Call, a: Value, b: Value) -> Value:
    return rounded(op, _vectors_too(op, a, b))


@lowers("addmm.default", "addmm.out")
def addmm(op: Call, addend: Value, a: Value, b: Value, *, beta: Term = 1, alpha: Term = 1) -> Value:
    return scaled_sum(op, addend, matrix_product(op, a, b), beta, alpha)


@lowers("linear")
def linear(op: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = _vectors_too(op, x, weight.permuted(reversed(range(weight.rank))))
    return rounded(op, product) if bias is None else scaled_sum(op, bias, product, 1, 1)


def _vectors_too(op: Call, a: Value, b: Value) -> Value:
    product = matrix_product(op, a.unsqueezed(0) if a.rank == 1 else a, b.unsqueezed(1) if b.rank == 1 else b)
    if a.rank == 1:
        product = product.selected(product.rank - 2, 0)
    return product.selected(product.rank - 1, 0) if b.rank == 1 else product
