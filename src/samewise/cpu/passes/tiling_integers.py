"""Chooses the kernel of a product in a lower format, and rounds and packs its weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from samewise.cpu.passes.costs import integer_tile
from samewise.cpu.passes.tiling import Epilogue, Scheduler
from samewise.ir.dtypes import BFLOAT16, BOOL, FLOAT32, INT8, INT16, INT32
from samewise.ir.elements import Tensor, reduce, when
from samewise.ir.expr import Expr, Shape, Term, fixed_extent
from samewise.ir.formats import Format, Rounding
from samewise.ir.graph import Contraction, DataCheck, Failure, Reason
from samewise.ir.rewriting import substitute
from samewise.ir.scalars import bitwise, call, cast, equal, maximum, select, sqrt
from samewise.ir.tiled import SUM, IntegerProduct, IntegerWeights, Tile


class Loops(NamedTuple):
    """The variables of a product."""

    rows: tuple[Expr, ...]
    column: Expr
    taps: tuple[Expr, ...]
    depth: Expr

    @property
    def extents(self) -> list[int]:
        """Of the taps and the depth."""
        return [fixed_extent(each) for each in (*self.taps, self.depth)]


def schedule_integers(
    scheduler: Scheduler, node: Contraction, epilogue: Epilogue, place: Shape, loops: Loops, left: Term, right: Term
) -> None:
    """`place` is the node's own index."""
    assert node.rounding is not None
    output, formula, store = epilogue.at(place)
    formula, right, balance = balanced(scheduler, node, loops, formula, right)
    matrix, extents = scheduler.stored(node, right, (loops.column, *loops.taps, loops.depth)).detail, loops.extents

    def weight(own: Term, k: Term) -> Term:
        return matrix[(own, *unflattened(k, extents))]

    columns = fixed_extent(loops.column)
    tile = integer_tile(scheduler.target, columns, scheduler.target.pairs(node.rounding.format))
    weights = round_weights(scheduler, node, node.rounding.format, tile, columns, math.prod(extents), weight)
    overflow = overflow_flag(output)
    parts: tuple[Any, ...] = ((), *loops, left, weights.integers, tile, weights, overflow, balance)
    scheduler.nodes.append(IntegerProduct(output, formula, store, *parts, origins=epilogue.origins))
    assume_no_overflow(scheduler, node, overflow)


def unflattened(k: Term, extents: Sequence[int]) -> list[Term]:
    return [k // math.prod(extents[n + 1 :]) % extent for n, extent in enumerate(extents)]


def balanced(
    scheduler: Scheduler, node: Contraction, loops: Loops, formula: Term, right: Term
) -> tuple[Term, Term, tuple[Tensor, ...]]:
    """The epilogue and the weights that undo the node's centres and gains, and the kernel's tables for those.

    Floats need neither. The bias makes up for what the rounding of their weights does to the centres.
    """
    assert node.rounding is not None
    _, column, taps, depth = loops
    if (tables := _tables(scheduler, node.rounding, fixed_extent(depth))) is None:
        return formula, right, ()
    centres, gains, shifts = tables
    is_float = node.rounding.format.is_float
    exact = (right - cast(cast(right, BFLOAT16), FLOAT32) if is_float else right) * centres[depth]

    def bias_of(own: Term) -> Term:
        return reduce("sum", loops.extents, lambda *k: substitute(exact, _bound((column, *taps, depth), (own, *k))))

    formula = substitute(formula, {SUM: SUM + scheduler.compute(node, [column.extent], bias_of)[column]})
    return (formula, right, ()) if is_float else (formula, right / gains[depth], (gains, shifts))


def overflow_flag(output: Tensor) -> Tensor:
    return Tensor(f"{output.name}.overflow", BOOL, ())


def assume_no_overflow(scheduler: Scheduler, node: Contraction, overflow: Tensor) -> None:
    """What an infinity gives depends on the signs of weights that may have been rounded to zero."""
    reason = Reason(Failure.ASSUMPTION, node.step, node.origins[-1])
    scheduler.nodes.append(DataCheck(overflow, reason, origins=node.origins))


def round_weights(
    scheduler: Scheduler,
    node: Contraction,
    form: Format,
    tile: Tile,
    columns: int,
    depth: int,
    weight: Callable[[Term, Term], Term],
) -> IntegerWeights:
    """Packs the matrix whose elements are `weight(column, k)`."""
    dot, width = scheduler.target.dot_for(form), tile.vectors * scheduler.target.lanes
    (groups, size), panels = form.grouping(depth), -(-columns // width)

    def padded(column: Term, k: Term) -> Term:
        return when((column < columns) & (k < depth), weight(column, k), 0)

    matrix = scheduler.compute(node, (panels * width, groups * size), padded)
    integers, steps = rounded(scheduler, node, form, matrix, size)
    word = dot.products_per_word

    def packed(panel: Term, step: Term, column: Term, k: Term) -> Term:
        low, high = (integers[panel * width + column + half, step * word + k] for half in (0, width // 2))
        return bitwise("or", bitwise("and", low, 15), high * 16) if form.weights.bits == 4 else low

    def start(panel: Term, group: Term, column: Term, lane: Term) -> Term:
        def term(step: Term, k: Term) -> Term:
            return cast(integers[panel * width + column, group * size + step * word + lane * dot.depth + k], INT32)

        return cast(reduce("sum", (size // word, dot.depth), term) * -(1 << dot.left.bits - 1), dot.sum)

    shape = (panels, groups * size // word, width // 2 if form.weights.bits == 4 else width, word)
    scales = scheduler.compute(node, (panels, groups, width), lambda p, g, column: steps[p * width + column, g])
    starts = None
    if not dot.left.is_signed:
        starts = scheduler.compute(node, (panels, groups, width, word // dot.depth), start, dtype=dot.sum)
    packing = scheduler.compute(node, shape, packed, dtype=integers.dtype)
    return IntegerWeights(form, groups, size, packing, scales, starts)


def rounded(scheduler: Scheduler, node: Contraction, form: Format, matrix: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The integers of a matrix of [column, k], and what a unit stands for in each group of each column."""
    (columns, depth), (bits, peak, norm) = matrix.fixed_shape, form.weights

    def largest_of(column: Term, group: Term) -> Term:
        found = reduce("max", [size], lambda k: abs(matrix[column, group * size + k]))
        return select(equal(found, 0), 1.0, found)

    largest = scheduler.compute(node, (columns, depth // size), largest_of)

    def share_of(column: Term, group: Term) -> Term:
        """The unit over the largest element. Squares of weights that are not first divided by that could underflow."""

        def element(k: Term) -> Term:
            return matrix[column, group * size + k] / largest[column, group]

        def strand_norm(first: int) -> Term:
            run = 2 * form.strands
            return sqrt(reduce("sum", (2, size // run), lambda k, n: (x := element(n * run + first + k)) * x))

        share = cast(1 / peak, FLOAT32)
        for strand in range(form.strands if norm < math.inf else 0):
            share = maximum(share, strand_norm(2 * strand) / norm)
        if form.strands > 1:
            pairs = reduce("max", [size // 2], lambda n: abs(element(2 * n) + element(2 * n + 1)))
            share = maximum(share, pairs / peak)
        return share

    shares, dtype = scheduler.compute(node, largest.shape, share_of), INT16 if bits > 8 else INT8

    def integer(column: Term, group: Term, k: Term) -> Term:
        scaled = matrix[column, group * size + k] / largest[column, group] / shares[column, group]
        return cast(call("rint", scaled), dtype)

    grouped = scheduler.compute(node, (*largest.shape, size), integer, dtype=dtype)
    integers = scheduler.compute(node, matrix.shape, lambda c, k: grouped[c, k // size, k % size], dtype=dtype)
    return integers, scheduler.compute(node, largest.shape, lambda *i: largest[i] * shares[i])


def _tables(scheduler: Scheduler, rounding: Rounding, depth: int) -> list[Tensor] | None:
    """The centres, the gains and what is added after the gains. The channels may come several times in the depth."""
    if rounding.centres is None or rounding.gains is None:
        return None
    tables = (rounding.centres, rounding.gains, -rounding.centres * rounding.gains)
    return [scheduler.table(np.resize(table, depth)) for table in tables]


def _bound(variables: Sequence[Expr], values: Sequence[Term]) -> dict[Expr, Term]:
    return dict(zip(variables, values, strict=True))
