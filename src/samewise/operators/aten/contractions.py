"""Products that are a matrix product in another arrangement, or that need no sum at all."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from samewise.errors import Unsupported
from samewise.ir.elements import reduce
from samewise.ir.expr import Term
from samewise.ir.scalars import all_of, any_of, cast, clamp, equal, is_finite, maximum, multiply, not_, select, sqrt
from samewise.operators.aten.products import matrix_product, rounded, scaled_sum
from samewise.operators.aten.reductions import Reduction, elements_as, sum_
from samewise.operators.broadcasting import broadcast_shape, broadcast_to, elementwise
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, replaced

_MISMATCH = "cannot contract a dimension of size {} with one of size {}"


def contract(op: Call, a: Value, b: Value, batch: int, depth: int) -> Value:
    """Shapes (*batch, *rows, *depth) and (*batch, *depth, *columns) give (*batch, *rows, *columns).

    `batch` and `depth` count axes, whose sizes the caller has checked.
    """
    shared, rows, columns = a.shape[:batch], a.shape[batch : a.rank - depth], b.shape[batch + depth :]
    inner = math.prod(a.shape[a.rank - depth :])
    b = b.view((*shared, *a.shape[a.rank - depth :], *columns), tuple)
    left, right = a.reshaped((*shared, math.prod(rows), inner)), b.reshaped((*shared, inner, math.prod(columns)))
    return matrix_product(op, left, right).reshaped((*shared, *rows, *columns))


def narrowed(op: Call, x: Value, axis: int, other: Term) -> Value:
    """`x` ready to be contracted with an axis of size `other`. If just one of the two is 1, eager sums the other
    before it multiplies, which shows when a factor is infinite.
    """
    own = x.shape[axis]
    if op.assume(equal(own, other)):
        return x
    op.require(any_of(equal(own, other), equal(own, 1), equal(other, 1)), _MISMATCH, own, other)
    kept, summed = select(equal(own, other), own, 1), select(equal(own, other), 1, own)

    def element(*i: Term) -> Term:
        return reduce("sum", (summed,), lambda k: x.read(replaced(i, axis, i[axis] + k)))

    return op.compute(replaced(x.shape, axis, kept), element, x.dtype)


def _product(op: Call, a: Value, b: Value, batch: int = 0) -> Value:
    op.same_shape(a.shape[:batch], b.shape[:batch], "got batches of shapes {} and {}")
    op.same_size(a.shape[-1], b.shape[batch], _MISMATCH)
    return contract(op, a, b, batch, 1)


@lowers("dot", "vdot", "mv")
def dot(op: Call, a: Value, b: Value) -> Value:
    depth = op.same_size(a.shape[-1], b.shape[0], _MISMATCH)
    return op.compute(a.shape[:-1], lambda *row: reduce("sum", (depth,), lambda k: a.read((*row, k)) * b.read((k,))))


@lowers("linalg_vecdot")
def vecdot(op: Call, a: Value, b: Value, *, dim: int = -1) -> Value:
    return dot(op, a, b) if a.rank == b.rank == 1 else sum_(op, elementwise(op, multiply, a, b, dtype=op.dtype), dim)


@lowers("outer", "ger")
def outer(op: Call, a: Value, b: Value) -> Value:
    return elementwise(op, multiply, a.unsqueezed(1), b, dtype=op.dtype)


@lowers("kron")
def kron(op: Call, a: Value, b: Value) -> Value:
    a, b = (x.reshaped((1,) * (max(a.rank, b.rank) - x.rank) + x.shape) for x in (a, b))

    def element(*indices: Term) -> Term:
        which = tuple(index // block for index, block in zip(indices, b.shape, strict=True))
        where = tuple(index % block for index, block in zip(indices, b.shape, strict=True))
        return multiply(elements_as(a, op.dtype)(which), elements_as(b, op.dtype)(where))

    return op.compute(map(multiply, a.shape, b.shape), element)


@lowers("cross", "linalg_cross")
def cross(op: Call, a: Value, b: Value, dim: int | None = None) -> Value:
    if dim is None:
        op.require(any_of(*(equal(extent, 3) for extent in a.shape)), "needs a dimension of size 3 in {}", a.shape)
        dim = next(k for k, extent in enumerate(a.shape) if op.guard(equal(extent, 3)))
    op.require(all_of(equal(a.shape[dim], 3), equal(b.shape[dim], 3)), "needs vectors of 3 elements")
    shape = broadcast_shape(op, a.shape, b.shape)
    p, q = broadcast_to(op, a, shape), broadcast_to(op, b, shape)

    def element(*i: Term) -> Term:
        second, third = (replaced(i, dim, (i[dim] + step) % 3) for step in (1, 2))
        left, right = (cast(cast(p.read(j) * q.read(k), op.dtype), wide) for j, k in ((second, third), (third, second)))
        return left - right

    wide = op.dtype.computed_as
    return op.compute(shape, element)


@lowers("addmv")
def addmv(op: Call, x: Value, matrix: Value, vector: Value, *, beta: Term = 1, alpha: Term = 1) -> Value:
    result = scaled_sum(op, x, _product(op, matrix, vector), beta, alpha)
    if not op.guard(any_of(not_(matrix.is_empty), equal(beta, 0), x.rank == 1 and equal(x.numel, result.numel))):
        raise Unsupported("addmv of an empty matrix does not broadcast its addend")
    return result


@lowers("addr")
def addr(op: Call, x: Value, a: Value, b: Value, *, beta: Term = 1, alpha: Term = 1) -> Value:
    wide = op.dtype.computed_as

    def element(added: Term, p: Term, q: Term) -> Term:
        scaled = multiply(multiply(cast(alpha, wide), p), q)
        return select(equal(cast(beta, wide), 0), scaled, scaled + multiply(cast(beta, wide), added))

    return elementwise(op, element, broadcast_to(op, x, (*a.shape, *b.shape)), a.unsqueezed(1), b, dtype=op.dtype)


@lowers("baddbmm.default", "baddbmm.out")
def baddbmm(op: Call, x: Value, a: Value, b: Value, *, beta: Term = 1, alpha: Term = 1) -> Value:
    return scaled_sum(op, x, _product(op, a, b, 1), beta, alpha)


@lowers("addbmm")
def addbmm(op: Call, x: Value, a: Value, b: Value, *, beta: Term = 1, alpha: Term = 1) -> Value:
    op.same_shape(a.shape[::2], b.shape[:2], "cannot contract sizes {} with sizes {}")
    return scaled_sum(op, x, contract(op, a.moved(1, 0), b, 0, 2), beta, alpha)


@lowers("tensordot")
def tensordot(op: Call, a: Value, b: Value, left: Sequence[int], right: Sequence[int]) -> Value:
    left, right = [a.axis(k) for k in left], [b.axis(k) for k in right]
    a = a.permuted([*(k for k in range(a.rank) if k not in left), *left])
    b = b.permuted([*right, *(k for k in range(b.rank) if k not in right)])
    rows = a.rank - len(left)
    for k in range(len(left)):
        a, b = narrowed(op, a, rows + k, b.shape[k]), narrowed(op, b, k, a.shape[rows + k])
    return rounded(op, contract(op, a, b, 0, len(left)))


@lowers("inner")
def inner(op: Call, a: Value, b: Value) -> Value:
    if not (a.rank and b.rank):
        return elementwise(op, multiply, a, b, dtype=op.dtype)
    return rounded(op, _product(op, a, b.moved(-1, 0)))


@lowers("bilinear")
def bilinear(op: Call, a: Value, b: Value, weight: Value, bias: Value | None = None) -> Value:
    op.same_shape(a.shape[:-1], b.shape[:-1], "got batches of shapes {} and {}")
    half = _product(op, a, weight.moved(1, 0))
    depth, wide = op.same_size(b.shape[-1], weight.shape[2], _MISMATCH), op.dtype.computed_as
    if bias is not None:
        op.same_shape(bias.shape, weight.shape[:1], "has a bias of shape {} for outputs of shape {}")

    def element(*i: Term) -> Term:
        total = reduce("sum", (depth,), lambda k: half.read((*i, k), wide) * b.read((*i[:-1], k), wide))
        return total if bias is None else total + bias.read(i[-1:], wide)

    return op.compute(half.shape[:-1], element)


@lowers("linalg_multi_dot", "chain_matmul")
def multi_dot(op: Call, factors: tuple[Value, ...]) -> Value:
    """In the cheapest order, as in eager. Only infinities can tell one order from another."""
    sizes = [factors[0].shape[0] if factors[0].rank == 2 else 1]
    sizes += [op.same_size(a.shape[-1], b.shape[0], _MISMATCH) for a, b in itertools.pairwise(factors)]
    sizes.append(factors[-1].shape[1] if factors[-1].rank == 2 else 1)
    holds = op.guard if op.builder.general else op.hint

    @functools.cache
    def plan(start: int, end: int) -> tuple[Term, int]:
        """The cost of multiplying some of the factors, and where to split them."""
        best: tuple[Term, int] = 0, end
        # Eager breaks a tie to the left among three factors, and otherwise to the right.
        for split in range(start + 1, end)[:: -1 if len(factors) == 3 else 1]:
            cost = plan(start, split)[0] + plan(split, end)[0] + sizes[start] * sizes[split] * sizes[end]
            if best[1] == end or holds(cost < best[0]):
                best = cost, split
        return best

    def chain(start: int, end: int) -> Value:
        split = plan(start, end)[1]
        return factors[start] if split == end else rounded(op, _product(op, chain(start, split), chain(split, end)))

    result = chain(0, len(factors))
    if len(factors) > 2 and not op.builder.general:
        op.assume_all(result.shape, lambda *i: is_finite(result.read(i)))
    return result


@lowers("matrix_power", "linalg_matrix_power")
def matrix_power(op: Call, x: Value, power: int) -> Value:
    op.same_size(x.shape[-2], x.shape[-1], "needs square matrices, not {} by {}")
    if power < 0:
        raise Unsupported("a negative power of a matrix needs its inverse")
    if power == 0:
        return op.compute(x.shape, lambda *i: equal(i[-2], i[-1]))
    squares = [x]
    while len(squares) < power.bit_length():
        squares.append(rounded(op, _product(op, squares[-1], squares[-1], x.rank - 2)))
    chosen = [square for bit, square in enumerate(squares) if power >> bit & 1]
    # The order of the factors decides where infinities become NaN.
    chosen = chosen[::-1] if power == 3 else chosen
    return functools.reduce(lambda a, b: rounded(op, _product(op, a, b, x.rank - 2)), chosen)


@lowers("cov")
def cov(
    op: Call, x: Value, *, correction: Term = 1, fweights: Value | None = None, aweights: Value | None = None
) -> Value:
    x = x.reshaped((1, 1, *x.shape)[-2:])
    lanes, wide = Reduction(x.shape, 1), op.dtype.computed_as
    given = [each.reshaped((each.numel,)) for each in (fweights, aweights) if each is not None]
    for each in given:
        op.same_size(each.numel, lanes.count, "got {} weights for {} observations")
        op.require_all(each.shape, lambda k, each=each: each.read((k,)) >= 0, "cannot have a negative weight")

    def weight(k: Term) -> Term:
        return functools.reduce(multiply, (each.read((k,), wide) for each in given), cast(1, wide))

    total = reduce("sum", lanes.extents, weight) if given else cast(lanes.count, wide)
    op.require(not given or not_(equal(total, 0)), "has weights whose sum is 0")
    lost = cast(correction, wide)
    if aweights is not None and correction != 0:
        lost = lost * reduce("sum", lanes.extents, lambda k: weight(k) * given[-1].read((k,), wide)) / total
    if fweights is None and correction == 1:
        lost = select(equal(lanes.count, 1), total, lost)

    def deviation(*at: Term) -> Term:
        return x.read(at, wide) - lanes.of("sum", at, lambda i: x.read(i, wide) * weight(i[1])) / total

    centred = op.compute(x.shape, deviation)
    sums = _product(op, centred, op.compute(x.shape, lambda *i: centred.read(i) * weight(i[1])).moved(0, 1))
    freedom = op.compute((), lambda: maximum(total - lost, 0.0), wide)
    result = op.compute(sums.shape, lambda *i: sums.read(i, wide) / freedom[()])
    return result.selected(0, 0).selected(0, 0) if op.guard(equal(x.shape[0], 1)) else result


@lowers("corrcoef")
def corrcoef(op: Call, x: Value) -> Value:
    covariance = cov(op, x)

    def element(*i: Term) -> Term:
        if not i:
            return covariance.read(()) / covariance.read(())
        down, across = (sqrt(covariance.read((k, k))) for k in i)
        return clamp(covariance.read(i) / down / across, -1.0, 1.0)

    return op.compute(covariance.shape, element)
