"""Maximum and average pooling in one to three dimensions, with fixed and with adaptive windows."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from samewise.ir.dtypes import BOOL, INT64
from samewise.ir.elements import COMBINE, identity, reduce, when
from samewise.ir.expr import Shape, Term, dtype_of
from samewise.ir.scalars import (
    all_of,
    any_of,
    cast,
    equal,
    is_nan,
    maximum,
    minimum,
    select,
    truncdiv,
    unequal,
)
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, flat_index, replaced

_MOST_UNROLLED = 16  # Up to here a window is written out, which spares a kernel its innermost loops.


@dataclass(frozen=True)
class Windows:
    """The `count` windows along one axis. Each has at most `taps` elements, `dilation` apart, from `start` to `end`.

    A window reaches before the axis only if it `underruns`, and has fewer than `taps` elements after its start only
    if it `overruns`. `end` lies inside the axis.
    """

    count: Term
    taps: Term
    start: Callable[[Term], Term]
    end: Callable[[Term], Term]
    underruns: bool
    overruns: bool
    dilation: Term = 1

    def tap(self, window: Term, tap: Term) -> Term:
        return self.start(window) + tap * self.dilation

    def holds(self, window: Term, tap: Term) -> Term:
        index = self.tap(window, tap)
        return all_of(not self.underruns or index >= 0, not self.overruns or index < self.end(window))

    def nearest(self, window: Term, tap: Term) -> Term:
        """An element of the window, if it is not dilated: to a maximum, one that comes twice makes no difference."""
        index = self.tap(window, tap)
        index = maximum(index, 0) if self.underruns else index
        return minimum(index, self.end(window) - 1) if self.overruns else index

    def length(self, window: Term) -> Term:
        if not self.underruns and not self.overruns:
            return self.taps
        return self.end(window) - maximum(self.start(window), 0)


def per_axis(values: Shape | Term, count: int) -> Shape:
    values = values if isinstance(values, tuple) else (values,)
    return values * count if len(values) == 1 else values


def _dimensions(op: Call) -> int:
    return int(next(filter(str.isdigit, op.name)))


def _sliding(
    op: Call, x: Value, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: Term
) -> list[Windows]:
    count = _dimensions(op)
    geometry = [per_axis(each, count) for each in (kernel, stride or kernel, padding, dilation)]
    positive = all_of(*(each > 0 for each in geometry[0] + geometry[1] + geometry[3]))
    op.require(positive, "needs a positive kernel {}, stride {} and dilation {}", kernel, stride, dilation)
    fits = all_of(*(all_of(pad >= 0, pad <= taps // 2) for taps, pad in zip(geometry[0], geometry[2], strict=True)))
    op.require(fits, "needs padding {} of at most half of the kernel {}", padding, kernel)
    op.require(all_of(*(n > 0 for n in x.shape[-count - 1 :])), "allows only the batch of {} to be empty", x.shape)
    rounds_up = bool(op.pin(ceil_mode))

    def along(extent: Term, taps: Term, step: Term, pad: Term, gap: Term) -> Windows:
        taps, step, pad, gap = maximum(taps, 1), maximum(step, 1), maximum(pad, 0), maximum(gap, 1)
        span = gap * (taps - 1) + 1
        windows = (extent + 2 * pad - span + (step - 1 if rounds_up else 0)) // step + 1
        if rounds_up:
            # A last window that would start in the padding is dropped.
            windows = windows - select((windows - 1) * step >= extent + pad, 1, 0)
        op.require(windows > 0, "has no room for a window of {} in shape {}", kernel, x.shape)
        return Windows(windows, taps, lambda i: i * step - pad, lambda _: extent, pad != 0, pad != 0 or rounds_up, gap)

    return list(map(along, x.shape[-count:], *geometry))


def _adaptive(op: Call, x: Value, counts: Shape) -> list[Windows]:
    def along(extent: Term, count: Term) -> Windows:
        count = maximum(count, 0)
        parts = maximum(count, 1)
        if extent % parts == 0:
            taps = extent // parts
            return Windows(count, taps, lambda i: i * taps, lambda i: (i + 1) * taps, False, False)
        # A window's start is rounded down by less than a whole element, and its end is rounded up.
        taps = select(equal(extent % parts, 0), extent // parts, (extent + 2 * parts - 2) // parts)
        return Windows(
            count, taps, lambda i: i * extent // parts, lambda i: ((i + 1) * extent + parts - 1) // parts, False, True
        )

    op.require(all_of(*(count >= 0 for count in counts)), "needs an output size of at least 0, not {}", counts)
    return list(map(along, x.shape[-len(counts) :], counts))


def over_taps(kind: str, taps: Sequence[Term], element: Callable[..., Term]) -> Term:
    """`reduce`, written out if it is short."""
    fixed = [range(each) for each in taps if isinstance(each, int)]
    if len(fixed) == len(taps) and 0 < math.prod(taps) <= _MOST_UNROLLED:
        return functools.reduce(COMBINE[kind], itertools.starmap(element, itertools.product(*fixed)))
    return reduce(kind, taps, element)


def _pooled_shape(x: Value, windows: Sequence[Windows]) -> Shape:
    return (*x.shape[: -len(windows)], *(each.count for each in windows))


def _over_window(
    kind: str, windows: Sequence[Windows], indices: Shape, element: Callable[[Shape], Term], neutral: Term = None
) -> Term:
    """Combines `element(index)` over the elements of the input that the output at `indices` covers."""
    outer, own = indices[: -len(windows)], indices[-len(windows) :]
    repeats = kind != "sum" and all(each.dilation == 1 for each in windows)

    def at(*taps: Term) -> Term:
        if repeats:
            return element((*outer, *map(Windows.nearest, windows, own, taps)))
        value = element((*outer, *map(Windows.tap, windows, own, taps)))
        otherwise = identity(kind, dtype_of(value)) if neutral is None else neutral
        return when(all_of(*map(Windows.holds, windows, own, taps)), value, otherwise)

    return over_taps(kind, [each.taps for each in windows], at)


def _maxima(op: Call, x: Value, windows: Sequence[Windows]) -> Value:
    return op.compute(_pooled_shape(x, windows), lambda *i: _over_window("max", windows, i, x.read), x.dtype)


def _with_indices(op: Call, x: Value, windows: Sequence[Windows]) -> tuple[Value, Value]:
    """Eager walks a window in order, and moves on to an element that is greater or NaN."""
    count = len(windows)
    maxima, plane = _maxima(op, x, windows), x.shape[-count:]

    def element(*indices: Term) -> Term:
        best = maxima.read(indices)

        def merit(place: Shape) -> Term:
            position, value = cast(flat_index(place[-count:], plane), INT64), x.read(place)
            return select(is_nan(value), position + 1, select(equal(value, best), -position, -(2**62)))

        found = _over_window("max", windows, indices, merit, -(2**62))
        # A dilated window may hold nothing at all, and then names its first tap that is not negative.
        starts = [(each.start(i), each.dilation) for each, i in zip(windows, indices[-count:], strict=True)]
        first = flat_index(tuple(select(start < 0, start % gap, start) for start, gap in starts), plane)
        return select(found > 0, found - 1, select(equal(found, -(2**62)), cast(first, INT64), -found))

    return maxima, op.compute(maxima.shape, element, INT64)


def _summed_along(op: Call, x: Value, axis: int, windows: Windows) -> Value:
    def element(*indices: Term) -> Term:
        return _over_window("sum", [windows], (indices[axis],), lambda at: x.read(replaced(indices, axis, at[0])))

    return op.compute(replaced(x.shape, axis, windows.count), element, x.dtype.computed_as)


def _averages(
    op: Call, x: Value, windows: Sequence[Windows], divisor: Callable[..., Term], *, in_turn: bool = False
) -> Value:
    """If the axes are summed `in_turn`, all but the last add whole rows, which fill vectors for any windows."""
    sums, first = x, len(windows) - 1 if in_turn else 0
    for k, each in enumerate(windows[:first]):
        sums = _summed_along(op, sums, k - len(windows), each)

    def element(*indices: Term) -> Term:
        total = _over_window("sum", windows[first:], indices, sums.read)
        by = cast(divisor(*indices[-len(windows) :]), x.dtype.computed_as)
        return total / by if x.dtype.is_float else truncdiv(total, by)

    return op.compute(_pooled_shape(x, windows), element, x.dtype)


@lowers("max_pool1d", "max_pool2d", "max_pool3d")
def max_pool(
    op: Call, x: Value, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: Term
) -> Value:
    return _maxima(op, x, _sliding(op, x, kernel, stride, padding, dilation, ceil_mode))


@lowers("max_pool1d_with_indices", "max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool_with_indices(
    op: Call, x: Value, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: Term
) -> tuple[Value, Value]:
    return _with_indices(op, x, _sliding(op, x, kernel, stride, padding, dilation, ceil_mode))


@lowers("avg_pool1d", "avg_pool2d", "avg_pool3d")
def avg_pool(
    op: Call,
    x: Value,
    kernel: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: Term,
    count_padding: Term,
    divisor: Term = None,
) -> Value:
    windows = _sliding(op, x, kernel, stride, padding, (1,), ceil_mode)
    plane, pads = x.shape[-len(windows) :], per_axis(padding, len(windows))
    if len(windows) == 3:
        roomy = all_of(*(extent >= each.taps for extent, each in zip(plane, windows, strict=True)))
        op.require(roomy, "needs an input {} as large as its kernel {}", x.shape, kernel)
    if divisor is not None:
        op.require(unequal(divisor, 0), "cannot divide by 0")
        return _averages(op, x, windows, lambda *_: divisor)
    rounds_up = op.pin(ceil_mode)

    def length(each: Windows, index: Term, extent: Term, pad: Term) -> Term:
        start = each.start(index)
        padded = minimum(each.taps, extent + pad - start) if rounds_up else each.taps
        bare = minimum(start + each.taps, extent) - maximum(start, 0) if pad != 0 else padded
        return select(cast(count_padding, BOOL), padded, bare)

    return _averages(op, x, windows, lambda *indices: math.prod(map(length, windows, indices, plane, pads)))


@lowers("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(op: Call, x: Value, counts: Shape) -> Value:
    counts = per_axis(counts, _dimensions(op))
    windows = _adaptive(op, x, counts)
    # A single output is computed by `mean`, which gives NaN for nothing.
    is_mean = not op.name.startswith("_") and all_of(*(equal(count, 1) for count in counts))
    filled = all_of(*(n > 0 for n in (x.shape[1:] if len(counts) == 3 else x.shape[-len(counts) :])))
    op.require(any_of(is_mean, filled), "cannot pool the empty shape {}", x.shape)
    in_turn = op.hint(counts[-1]) > 1 and op.hint(windows[0].taps) > 1
    return _averages(op, x, windows, lambda *i: math.prod(map(Windows.length, windows, i)), in_turn=in_turn)


@lowers("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(op: Call, x: Value, counts: Shape) -> tuple[Value, Value]:
    op.require(all_of(*(n > 0 for n in x.shape[1:])), "cannot pool the empty shape {}", x.shape)
    return _with_indices(op, x, _adaptive(op, x, per_axis(counts, _dimensions(op))))
