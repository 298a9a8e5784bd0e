"""Products in which each group of rows has a matrix of its own, as in a mixture of experts."""

from __future__ import annotations

from typing import Any

from samewise.errors import Unsupported
from samewise.ir.dtypes import INDEX, INT64
from samewise.ir.elements import reduce, when
from samewise.ir.expr import Term
from samewise.ir.scalars import cast, clamp, equal, maximum, minimum
from samewise.operators.aten.products import matrix_product
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value

# A block of this many rows uses a matrix enough to hide fetching it.
_MOST_ROWS = 48


@lowers("_grouped_mm")
def grouped_mm(
    op: Call, x: Value, matrices: Value, ends: Value | None = None, bias: Value | None = None, out_dtype: Any = None
) -> Value:
    """The rows are dealt into blocks of one height, each of one group, and those are a batch of products."""
    if x.rank != 2 or matrices.rank != 3 or ends is None or bias is not None:
        raise Unsupported("_grouped_mm is compiled for a matrix whose groups of rows each have a matrix")
    for size in (x.shape[1], *matrices.shape, *x.strides[1:], *matrices.strides):
        op.pin(size)  # Eager has rules for their alignment.
    op.guard(equal(x.strides[0] * x.dtype.itemsize % 16, 0))
    rows, groups = x.shape[0], op.same_size(ends.shape[0], op.pin(matrices.shape[0]), "has {} offsets for {} matrices")

    def end(group: Term) -> Term:
        return clamp(cast(ends[group], INDEX), 0, rows)

    def start(group: Term) -> Term:
        return when(group > 0, end(group - 1), 0)

    # Eager lets groups overlap. No model does, and such a call runs in PyTorch.
    op.require_all((groups,), lambda g: cast(ends[g], INDEX) >= start(g), "needs offsets that do not fall")
    height = clamp(rows // groups, 1, _MOST_ROWS)
    blocks = minimum(rows, rows // height + groups)

    def blocks_before(group: Term) -> Term:
        return reduce(
            "sum", [groups], lambda g: when(g < group, (maximum(end(g) - start(g), 0) + height - 1) // height, 0)
        )

    def group_of(place: Term, limit: Any) -> Term:
        return minimum(reduce("sum", [groups], lambda g: cast(limit(g) <= place, INDEX)), groups - 1)

    def table(length: Term, element: Any) -> Any:
        stored = op.compute((length,), element, INT64)
        return lambda k: cast(stored[k], INDEX)

    first_block = table(groups + 1, blocks_before)
    owner = table(blocks, lambda block: clamp(group_of(block, lambda g: first_block(g + 1)), 0, groups - 1))
    first_row = table(blocks, lambda block: start(owner(block)) + (block - first_block(owner(block))) * height)
    left = op.compute((blocks, height, x.shape[1]), lambda b, r, k: x[clamp(first_row(b) + r, 0, rows - 1), k], x.dtype)
    product = matrix_product(op, left, matrices.view((blocks, *matrices.shape[1:]), lambda i: (owner(i[0]), *i[1:])))
    group = table(rows, lambda row: clamp(group_of(row, end), 0, groups - 1))
    place = table(rows, lambda row: first_block(group(row)) * height + row - start(group(row)))

    def element(row: Term, column: Term) -> Term:
        at = clamp(place(row), 0, blocks * height - 1)
        return when(row < end(groups - 1), product[at // height, at % height, column], 0)

    return op.compute((rows, matrices.shape[2]), element)
