"""Operators that reduce some axes of a tensor to one element: sums, extremes and moments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from samewise.ir.dtypes import BOOL, FLOAT64, INT32, INT64, DType
from samewise.ir.elements import reduce
from samewise.ir.expr import Shape, Term, highest
from samewise.ir.scalars import (
    absolute,
    all_of,
    any_of,
    cast,
    equal,
    exp,
    is_finite,
    is_nan,
    log,
    maximum,
    minimum,
    not_,
    select,
    sqrt,
)
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, flat_index

Dims: TypeAlias = "int | tuple[int, ...] | None"
Element: TypeAlias = Callable[[Shape], Term]


class Reduction:
    """Some axes of a shape: all of them, if `dims` is None or empty.

    An `Element` takes a whole index of the shape. `at` is one too, and names a lane: its reduced axes are ignored.
    """

    def __init__(self, shape: Shape, dims: Dims = None, keepdim: bool = False) -> None:
        dims = (dims,) if isinstance(dims, int) else dims
        self.source, self.keepdim = shape, keepdim
        self.axes = sorted({dim % len(shape) for dim in dims} if dims and shape else range(len(shape)))
        self.extents = tuple(shape[k] for k in self.axes)
        self.count: Term = math.prod(self.extents)
        self.shape = tuple(1 if k in self.axes else n for k, n in enumerate(shape) if keepdim or k not in self.axes)

    def of(self, kind: str, at: Shape, element: Element) -> Term:
        def visit(*inner: Term) -> Term:
            placed = dict(zip(self.axes, inner, strict=True))
            return element(tuple(placed.get(k, index) for k, index in enumerate(at)))

        return reduce(kind, self.extents, visit)

    def mean(self, at: Shape, element: Element) -> Term:
        total = self.of("sum", at, element)
        return total / cast(self.count, total.dtype)

    def moments(self, at: Shape, element: Element, correction: Term = 0) -> tuple[Term, Term]:
        """The mean, and the variance about it: a second pass, since the mean of squares would cancel."""
        mean = self.mean(at, element)
        freedom = maximum(cast(self.count, FLOAT64) - cast(correction, FLOAT64), 0.0)
        return mean, self.of("sum", at, lambda i: square(element(i) - mean)) / cast(freedom, mean.dtype)

    def first(self, at: Shape, condition: Element) -> Term:
        """The row-major position in the lane of the first element that meets `condition`, or else of the last."""
        dtype = INT32 if highest(self.count) < 2**31 else INT64
        last = cast(maximum(self.count - 1, 0), dtype)

        def position(i: Shape) -> Term:
            return select(condition(i), cast(flat_index(tuple(i[k] for k in self.axes), self.extents), dtype), last)

        return minimum(self.of("min", at, position), last)

    def compute(self, op: Call, element: Element, dtype: DType | None = None) -> Value:
        """One element for each lane."""

        def of_lane(*indices: Term) -> Term:
            rest = iter(indices)
            return element(
                indices if self.keepdim else tuple(0 if k in self.axes else next(rest) for k in range(len(self.source)))
            )

        return op.compute(self.shape, of_lane, dtype)

    def require_elements(self, op: Call, error: type[Exception] = IndexError) -> None:
        filled = all_of(*(extent > 0 for extent in self.extents))
        op.require(filled, "cannot reduce an empty dimension of shape {}", self.source, error=error)


def square(x: Term) -> Term:
    return x * x


def elements_as(x: Value, dtype: DType) -> Element:
    """The elements of `x` once converted to `dtype`, widened for arithmetic."""
    return lambda i: cast(cast(x[i], dtype), dtype.computed_as)


@lowers("sum")
def sum_(op: Call, x: Value, dims: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Value:
    lanes = Reduction(x.shape, dims, keepdim)
    return lanes.compute(op, lambda at: lanes.of("sum", at, elements_as(x, op.dtype)))


@lowers("prod")
def prod(op: Call, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Value:
    lanes, read = Reduction(x.shape, dim, keepdim), elements_as(x, op.dtype)
    if not op.dtype.is_half:
        return lanes.compute(op, lambda at: lanes.of("prod", at, read))

    # Eager keeps a product in its half type, unlike a sum: each step rounds, and may overflow.
    def kept(i: Shape) -> Shape:
        return tuple(index for k, index in enumerate(i) if k not in lanes.axes)

    ones = op.compute(kept(x.shape), lambda *_: 1)
    running = op.update(ones, x.shape, lambda current, *i: (kept(i), current.read(kept(i)) * read(i), True))
    return lanes.compute(op, lambda at: running[kept(at)])


@lowers("mean")
def mean(op: Call, x: Value, dims: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Value:
    lanes = Reduction(x.shape, dims, keepdim)
    return lanes.compute(op, lambda at: lanes.mean(at, elements_as(x, op.dtype.computed_as)))


@lowers("nansum", "nanmean")
def nansum(op: Call, x: Value, dims: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Value:
    lanes = Reduction(x.shape, dims, keepdim)
    read = elements_as(x, op.dtype)

    def element(at: Shape) -> Term:
        total = lanes.of("sum", at, lambda i: select(is_nan(x.read(i)), cast(0, op.dtype.computed_as), read(i)))
        if op.name == "nansum":
            return total
        count = lanes.of("sum", at, lambda i: cast(not_(is_nan(x.read(i))), INT64))
        return cast(cast(total, op.dtype), total.dtype) / cast(count, total.dtype)

    return lanes.compute(op, element)


@lowers("count_nonzero")
def count_nonzero(op: Call, x: Value, dims: Dims = None) -> Value:
    lanes = Reduction(x.shape, dims)
    return lanes.compute(op, lambda at: lanes.of("sum", at, lambda i: cast(x.read(i, BOOL), INT64)))


@lowers("any", "all", "_is_any_true", "_is_all_true")
def any_or_all(op: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    if dims == ():  # Here alone, an empty list means no axis.
        return op.compute(x.shape, lambda *i: x.read(i, BOOL))
    lanes = Reduction(x.shape, dims, keepdim)
    kind = "max" if "any" in op.name else "min"
    return lanes.compute(op, lambda at: lanes.of(kind, at, lambda i: x.read(i, BOOL)))


@lowers("_assert_async")
def assert_true(op: Call, x: Value, message: str = "") -> None:
    op.require(equal(x.numel, 1), "needs a tensor of one element, not of {}", x.numel)
    text = message.replace("{", "{{").replace("}", "}}")
    op.require_all(x.shape, lambda *i: x.read(i, BOOL), f"fails: {text}" if text else "fails")


def extreme(op: Call, kind: str, x: Value, lanes: Reduction) -> Value:
    return lanes.compute(op, lambda at: lanes.of(kind, at, x.read), x.dtype)


def position_of_extreme(op: Call, x: Value, lanes: Reduction, best: Callable[[Shape], Term]) -> Value:
    """Eager takes the first NaN, or else the first of the best."""

    def element(at: Shape) -> Term:
        wanted = best(at)
        return lanes.first(at, lambda i: any_of(equal(x.read(i), wanted), is_nan(x.read(i))))

    return lanes.compute(op, element, INT64)


@lowers("amax", "amin", "max.default", "min.default", "max.unary_out", "min.unary_out")
def amax(op: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    lanes = Reduction(x.shape, dims, keepdim)
    lanes.require_elements(op, IndexError if dims else RuntimeError)
    return extreme(op, op.name[-3:], x, lanes)


@lowers("aminmax")
def aminmax(op: Call, x: Value, *, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    lanes = Reduction(x.shape, dim, keepdim)
    lanes.require_elements(op, RuntimeError if dim is None else IndexError)
    return [extreme(op, kind, x, lanes) for kind in ("min", "max")]


@lowers("argmax", "argmin")
def argmax(op: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    lanes = Reduction(x.shape, dim, keepdim)
    lanes.require_elements(op)
    return position_of_extreme(op, x, lanes, lambda at: lanes.of(op.name[-3:], at, x.read))


@lowers("max.dim", "min.dim", "max.dim_max", "min.dim_min")
def max_dim(op: Call, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    lanes = Reduction(x.shape, dim, keepdim)
    lanes.require_elements(op)
    best = extreme(op, op.name, x, lanes)

    def best_of(at: Shape) -> Term:
        return best.read(0 if k in lanes.axes else i for k, i in enumerate(at) if keepdim or k not in lanes.axes)

    return best, position_of_extreme(op, x, lanes, best_of)


@lowers("var", "std", "var_mean", "std_mean")
def variance(
    op: Call,
    x: Value,
    dims: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Term = None,
) -> Value | list[Value]:
    # Without dimensions, the flag comes first.
    lanes = Reduction(x.shape, None if isinstance(dims, bool) else dims, keepdim)
    if correction is None:
        correction = int(dims if isinstance(dims, bool) else unbiased)
    # Eager accumulates float32 in double, so squares that float32 cannot hold still give a deviation.
    wide = x.dtype.computed_as if x.dtype.is_half else FLOAT64
    read = elements_as(x, wide)

    def spread(at: Shape) -> Term:
        _, result = lanes.moments(at, read, correction)
        return select(lanes.count > 0, sqrt(result) if op.name.startswith("std") else result, math.nan)

    def centre(at: Shape) -> Term:
        """Eager's running mean turns to NaN at the element after an infinity."""
        spoilt = lanes.first(at, lambda i: not_(is_finite(read(i))))
        return select(cast(spoilt, INT64) < cast(lanes.count - 1, INT64), math.nan, lanes.mean(at, read))

    if not op.name.endswith("mean"):
        return lanes.compute(op, spread)
    return [lanes.compute(op, spread), lanes.compute(op, centre)]


@lowers("logsumexp", "special_logsumexp")
def logsumexp(op: Call, x: Value, dims: Dims, keepdim: bool = False) -> Value:
    lanes = Reduction(x.shape, dims, keepdim)
    read = elements_as(x, op.dtype)

    def element(at: Shape) -> Term:
        largest = lanes.of("max", at, read)
        shift = select(equal(absolute(largest), math.inf), 0.0, largest)
        return log(lanes.of("sum", at, lambda i: exp(read(i) - shift))) + shift

    return lanes.compute(op, element)


@lowers("trace")
def trace(op: Call, x: Value) -> Value:
    read = elements_as(x, op.dtype)
    return op.compute((), lambda: reduce("sum", (minimum(*x.shape),), lambda k: read((k, k))))


@lowers("sum_to_size")
def sum_to_size(op: Call, x: Value, sizes: Shape) -> Value:
    added = x.rank - len(sizes)
    fits = all_of(*(any_of(equal(size, 1), equal(size, n)) for size, n in zip(sizes, x.shape[added:], strict=True)))
    op.require(fits, "cannot sum shape {} to shape {}", x.shape, sizes)
    summed = [*range(added), *(k for k, size in enumerate(sizes, added) if op.guard(equal(size, 1)))]
    # With nothing to sum, eager returns its argument, in that argument's type.
    if sizes and not added and op.guard(all_of(*(equal(x.shape[k], 1) for k in summed))):
        return x.alias()
    result = sum_(op, x, tuple(summed), keepdim=True)
    return result.reshaped(result.shape[added:])
