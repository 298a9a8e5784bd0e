"""`interpolate`: nearest, linear and cubic. Source positions are rounded as eager's CPU kernels round them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from samewise.ir.dtypes import BOOL, FLOAT32, FLOAT64, INDEX, INT64, DType
from samewise.ir.expr import Shape, Term, axes
from samewise.ir.layout import channels_last
from samewise.ir.scalars import all_of, any_of, cast, clamp, equal, floor, fma, maximum, minimum, select
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value

_EXACT_IN_FLOAT32 = 2**24
# Up to this sum of the output's height and width, eager uses its kernels for channels-last tensors on any tensor.
_SMALL_OUTPUT = 128

# The elements that one output is made of along an axis: a position and a weight for each.
Taps = Sequence[tuple[Term, Term]]


@dataclass(frozen=True)
class Axis:
    """An axis that is resized from `source` elements to `target`, by `factor` if the caller gave one."""

    source: Term
    target: Term
    factor: Term | None

    def step(self, dtype: DType, align_corners: Term = False) -> Term:
        """The distance in the input between neighbouring outputs."""
        step = cast(self.source, dtype) / cast(self.target, dtype)
        if self.factor is not None:
            factor = cast(self.factor, FLOAT64)
            step = select(factor > 0, cast(1 / factor, dtype), step)
        aligned = select(self.target > 1, cast(self.source - 1, dtype) / cast(self.target - 1, dtype), 0)
        return select(align_corners, aligned, step)

    def centre(self, index: Term, dtype: DType, align_corners: Term) -> Term:
        step, index = self.step(dtype, align_corners), cast(index, dtype)
        return select(align_corners, step * index, fma(step, index + 0.5, -0.5))

    def inside(self, position: Term) -> Term:
        return clamp(cast(position, INT64), 0, cast(maximum(self.source - 1, 0), INT64))

    def split(self, centre: Term, dtype: DType) -> tuple[Term, Term]:
        """The element at or before `centre`, and the way from there to the next. Eager floors in float32."""
        whole = minimum(cast(floor(cast(centre, FLOAT32)), INT64), cast(self.source - 1, INT64))
        return whole, clamp(centre - cast(whole, dtype), 0, 1)


def resized_axes(op: Call, x: Value, sizes: Shape | None, factors: Shape) -> list[Axis]:
    """From the arguments of either overload: `.vec` has one optional list of factors, the other one for each axis."""
    plane = x.shape[2:]
    if op.step.operator.endswith(".vec"):
        factors = factors[0] or (None,) * len(plane)
    if sizes is None:
        sizes = tuple(cast(cast(n, FLOAT64) * cast(f, FLOAT64), INDEX) for n, f in zip(plane, factors, strict=True))
    filled = all_of(*(extent > 0 for extent in (*x.shape[1:], *sizes)))
    op.require(filled, "needs sizes greater than 0, but resizes {} to {}", x.shape, sizes)
    return [Axis(n, maximum(size, 0), factor) for n, size, factor in zip(plane, sizes, factors, strict=True)]


def _uses_channels_last_kernel(x: Value, along: Sequence[Axis]) -> Term:
    if x.rank == 3:
        return False
    small = x.rank == 4 and sum(axis.target for axis in along) <= _SMALL_OUTPUT
    return any_of(small, all_of(x.is_dense(channels_last(x.rank)), x.shape[1] > 3))


@lowers("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
@lowers("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d")
def nearest(op: Call, x: Value, sizes: Shape | None, *factors: Term) -> Value:
    along, exact = resized_axes(op, x, sizes, factors), "exact" in op.name
    is_special = _uses_channels_last_kernel(x, along)
    dtype = FLOAT64 if x.dtype is FLOAT64 else FLOAT32

    def position(axis: Axis, index: Term) -> Term:
        if exact:
            centre = axis.centre(index, dtype, False)
            general = cast(maximum(centre, 0), FLOAT64) + 0.5
            special = (cast(index, FLOAT64) + 0.5) * cast(axis.step(FLOAT32), FLOAT64)
        else:
            general, special = (cast(index, each) * axis.step(each) for each in (dtype, FLOAT32))
        general, special = (cast(floor(cast(each, FLOAT32)), INT64) for each in (general, special))
        if not exact:
            # That kernel ignores the factor where the size stays or doubles.
            special = select(equal(axis.target, 2 * axis.source), cast(index // 2, INT64), special)
            special = select(equal(axis.target, axis.source), cast(index, INT64), special)
        return axis.inside(select(is_special, special, general))

    def source(axis: Axis) -> Callable[[Term], Term]:
        for times in (1, 2, 4, 8):
            regular = axis.target == axis.source * times and axis.factor in (None, times)
            if regular and op.assume(axis.target <= _EXACT_IN_FLOAT32 // 2):
                return lambda index: index // times
        table = op.compute((axis.target,), functools.partial(position, axis), INT64)
        return lambda index: cast(table[index], INDEX)

    sources = list(map(source, along))
    shape = (*x.shape[:2], *(axis.target for axis in along))
    return op.compute(shape, lambda n, c, *i: x[(n, c, *(f(k) for f, k in zip(sources, i, strict=True)))], x.dtype)


def linear_taps(axis: Axis, index: Term, dtype: DType, align_corners: Term) -> Taps:
    whole, share = axis.split(maximum(axis.centre(index, dtype, align_corners), 0), dtype)
    # Eager ignores the factor where the size stays.
    kept, same = equal(axis.source, axis.target), cast(index, INT64)
    share = select(kept, 0, share)
    return [(select(kept, same, whole), 1 - share), (select(kept, same, whole + 1), share)]


def cubic_weights(share: Term, a: float = -0.75) -> list[Term]:
    """Keys' weights of the four elements around a point that lies `share` of the way from the second to the third."""

    def near(x: Term) -> Term:
        return fma(fma(x, a + 2, -(a + 3)) * x, x, 1)

    def far(x: Term) -> Term:
        return fma(fma(fma(x, a, -5 * a), x, 8 * a), x, -4 * a)

    return [far(share + 1), near(share), near(1 - share), far(1 - share + 1)]


def cubic_taps(axis: Axis, index: Term, dtype: DType, align_corners: Term) -> Taps:
    whole, share = axis.split(axis.centre(index, dtype, align_corners), dtype)
    return [(whole + k, weight) for k, weight in enumerate(cubic_weights(share), -1)]


def weighted_sum(taps: Sequence[Taps], element: Callable[..., Term]) -> Term:
    """The sum of `element(*positions)` over a tap of each axis, times their weights. The last axis is summed first."""
    if not taps:
        return element()
    total = None
    for position, weight in taps[0]:
        value = weighted_sum(taps[1:], functools.partial(element, position))
        total = value * weight if total is None else fma(value, weight, total)
    return total


@lowers("upsample_linear1d", "upsample_trilinear3d")
def interpolated(op: Call, x: Value, sizes: Shape | None, align_corners: Term, *factors: Term) -> Value:
    along, dtype = resized_axes(op, x, sizes, factors), x.dtype.computed_as
    taps_at = cubic_taps if "cubic" in op.name else linear_taps

    def tables(axis: Axis) -> list[tuple[Value, Value]]:
        shape = (axis.target,)
        return [
            (
                op.compute(shape, lambda _, p=position: axis.inside(p), INT64),
                op.compute(shape, lambda _, w=weight: w, dtype),
            )
            for position, weight in taps_at(axis, axes(shape)[0], dtype, cast(align_corners, BOOL))
        ]

    tabled = list(map(tables, along))

    def element(n: Term, c: Term, *indices: Term) -> Term:
        taps = [[(cast(p[i], INDEX), w[i]) for p, w in each] for each, i in zip(tabled, indices, strict=True)]
        return weighted_sum(taps, lambda *place: x.read((n, c, *place)))

    return op.compute((*x.shape[:2], *(axis.target for axis in along)), element, x.dtype)
