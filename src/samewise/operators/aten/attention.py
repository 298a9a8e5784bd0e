"""Scaled dot-product attention."""

from __future__ import annotations

import math

from samewise.errors import Unsupported
from samewise.ir.dtypes import BOOL, FLOAT32, FLOAT64
from samewise.ir.elements import reduce
from samewise.ir.expr import Expr, Term, axes, variable
from samewise.ir.graph import Attention
from samewise.ir.scalars import all_of, any_of, cast, equal, exp, not_, select, sqrt
from samewise.operators.aten.products import matrix_product, rounded
from samewise.operators.broadcasting import broadcast_shape, broadcast_to
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, replaced


@lowers("scaled_dot_product_attention")
def attention(
    op: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    dropout: Term = 0.0,
    is_causal: bool = False,
    *,
    scale: Term | None = None,
    enable_gqa: bool = False,
) -> Value:
    if op.pin(dropout) != 0:
        raise Unsupported("attention with dropout is random")
    is_fused = is_causal and _is_fused(query, key, value)
    if enable_gqa:
        key, value = (_repeat_heads(op, x, query.shape[-3]) for x in (key, value))
    extent = op.same_size(query.shape[-1], key.shape[-1], "has queries of width {} and keys of width {}")
    batch = broadcast_shape(op, query.shape[:-2], key.shape[:-2])
    rows, dtype = query.shape[-2], query.dtype.computed_as
    mask = mask and broadcast_to(op, mask, (*batch, rows, key.shape[-2]))
    length = op.same_size(key.shape[-2], value.shape[-2], "has {} keys and {} values")
    batch = broadcast_shape(op, batch, value.shape[:-2])
    mask = mask and broadcast_to(op, mask, (*batch, *mask.shape[-2:]))
    query, key, value = (broadcast_to(op, x, (*batch, *x.shape[-2:])) for x in (query, key, value))
    factor = cast(1 / sqrt(cast(extent, FLOAT64)) if scale is None else scale, dtype)
    zero, never = cast(0, dtype), cast(-math.inf, dtype)

    def visible(*indices: Term) -> Term:
        return not is_causal or any_of(indices[-1] <= indices[-2], not_(is_fused))

    def bias(*indices: Term) -> Term:
        given = zero
        if mask is not None:
            given = select(mask[indices], zero, never) if mask.dtype is BOOL else mask.read(indices, dtype)
        return select(any_of(indices[-1] <= indices[-2], is_fused), given, never) if is_causal else given

    shape, depth, position = (*batch, rows, value.shape[-1]), variable(extent), variable(length)
    is_loop = isinstance(depth, Expr) and isinstance(position, Expr) and 0 not in (extent, length, *shape)
    if dtype is FLOAT32 and is_loop and op.assume(extent > 0):
        *outer, row, channel = axes(shape)
        operands = (
            query.read((*outer, row, depth)),
            key.read((*outer, position, depth)),
            value.read((*outer, position, channel)),
        )
        parts = op.builder.tensor(dtype, shape), depth, position, *operands, bias(*outer, row, position), factor
        hiding = visible(*outer, row, position), is_fused is not False and mask is None
        return rounded(op, op.define(Attention(*parts, *hiding, precision=query.dtype, origins=op.origins)))

    products = matrix_product(op, query, key.moved(-1, -2))
    # The default scale of no width is infinite, and eager applies it to no element.
    factor = select(equal(extent, 0), zero, factor)
    scores = op.compute(products.shape, lambda *i: select(visible(*i), products[i] * factor + bias(*i), never), dtype)

    def weight(*indices: Term) -> Term:
        largest = reduce("max", [length], lambda k: scores[replaced(indices, -1, k)])
        total = reduce("sum", [length], lambda k: exp(scores[replaced(indices, -1, k)] - largest))
        return select(equal(largest, never), zero, exp(scores[indices] - largest) / total)

    return rounded(op, matrix_product(op, op.compute(scores.shape, weight, dtype), value))


def _is_fused(query: Value, key: Value, value: Value) -> Term:
    """Whether eager takes its fused kernel, which overwrites the scores of later keys. The other adds -inf to them."""
    if not query.rank == key.rank == value.rank or query.rank not in (3, 4):
        return False
    batches = [equal(query.shape[0], x.shape[0]) for x in (key, value)] if query.rank == 4 else []
    rows = (equal(x.strides[-1], 1) for x in (query, key, value))
    return all_of(equal(query.shape[-1], value.shape[-1]), *batches, *rows)


def _repeat_heads(op: Call, x: Value, heads: Term) -> Value:
    own = x.shape[-3]
    op.require((own > 0) & equal(heads % own, 0), "cannot share {} heads among {} heads of queries", own, heads)
    return x.view(replaced(x.shape, -3, heads), lambda i: replaced(i, -3, i[-3] // (heads // own)))
