"""The short-time Fourier transform, and its inverse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samewise.errors import Unsupported
from samewise.ir.dtypes import DType
from samewise.ir.elements import reduce, when
from samewise.ir.expr import Term, dtype_of
from samewise.ir.fourier import Signal
from samewise.ir.scalars import all_of, cast, equal, inside, maximum, minimum, not_
from samewise.operators.aten.complex_functions import magnitude
from samewise.operators.aten.fourier import completed, transformed
from samewise.operators.aten.padding import constant_pad, pad
from samewise.operators.broadcasting import promote_types
from samewise.operators.call import Call
from samewise.operators.registry import holds_for_complex, lowers
from samewise.operators.values import Value

holds_for_complex("stft", "istft")

# Eager refuses to divide by a sum of squared windows that is less.
_LEAST_ENVELOPE = 1e-11


@lowers("stft.default")
def stft(
    op: Call,
    x: Value,
    size: Term,
    hop: Term,
    window_size: Term,
    window: Value | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None = None,
) -> Value:
    dtype = promote_types(x.dtype, window.dtype) if window else x.dtype
    op.require(all_of(size > 0, size <= x.shape[-1]), "cannot take frames of {} from {} samples", size, x.shape[-1])
    size, hop, window_size = _framing(op, size, hop, window_size, window)
    if align_to_window:
        if not op.guard(equal((size - window_size) % 2, 0)):
            raise Unsupported("stft aligns a window that cannot be centred in its frame")
        x = constant_pad(op, x, ((size - window_size) // 2,) * 2)
    weights = _centred(op, window, window_size, size, dtype)
    is_weighted = window is not None or window_size != size

    def sample(*i: Term) -> Term:
        value = x.read((*i[:-2], i[-2] * hop + i[-1]), dtype)
        return value * weights[i[-1]] if is_weighted else value

    frames = op.compute((*x.shape[:-1], (x.shape[-1] - size) // hop + 1, size), sample, dtype)
    signal, last = Signal.COMPLEX if dtype.is_complex else Signal.REAL, x.rank
    spectra = transformed(op, frames, last, size, signal, False, 0.5 * normalized)
    if onesided is False and not dtype.is_complex:
        spectra = completed(op, spectra, [last], size)
    result, order = spectra.moved(-1, -2), (*range(last - 1), last, last - 1)
    if dtype.is_complex if return_complex is None else return_complex:
        return result.laid_out(order)
    return result.as_real().laid_out((*order, last + 1))


@lowers("stft.center")
def centred_stft(
    op: Call, x: Value, size: Term, hop: Term, window_size: Term, window: Value, center: bool, mode: str, *rest: Any
) -> Value:
    if center:
        x = pad(op, x.unsqueezed(0), (size // 2, size // 2), mode).selected(0, 0)
    elif rest[3:] == (True,):
        raise Unsupported("stft aligns its window with a padding of its own")
    return stft(op, x, size, hop, window_size, window, *rest[:3])


@lowers("istft")
def istft(
    op: Call,
    x: Value,
    size: Term,
    hop: Term,
    window_size: Term,
    window: Value | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Term,
    return_complex: bool,
) -> Value:
    (bins, count), dtype = x.shape[-2:], op.dtype
    op.require(not_(x.is_empty), "cannot take an empty spectrogram of shape {}", x.shape)
    is_half, is_whole = equal(bins, size // 2 + 1), equal(bins, size)
    fits = is_whole if return_complex or onesided is False else is_half if onesided else is_half | is_whole
    op.require(fits, "cannot make frames of {} samples from {} frequencies", size, bins)
    size, hop, window_size = _framing(op, size, hop, window_size, window)
    op.require(hop <= window_size, "needs a hop of at most the window's {} samples, not {}", window_size, hop)
    signal = Signal.COMPLEX if return_complex else Signal.HERMITIAN
    frames = transformed(op, x, x.rank - 2, size, signal, True, 0.5 if normalized else 1)
    weights = _centred(op, window, window_size, size, window.dtype if window else x.dtype.part)

    total, start = size + hop * (count - 1), size // 2 if center else 0
    wanted = total - 2 * start if length is None else length
    if not op.guard(length is None or length >= 0) or (center and length is None and not op.guard(size > 1)):
        raise Unsupported("istft counts the end of its signal from the other side")
    covered = minimum(wanted, total - start)
    op.require(covered > 0, "would give no samples for {} frames of {}", count, size)

    def overlapped(time: Term, element: Callable[[Term, Term], Term]) -> Term:
        """The sum of `element(frame, place)` over the frames that cover a sample."""

        def term(back: Term) -> Term:
            frame, place = (time + start) // hop - back, (time + start) % hop + back * hop
            return when(all_of(inside(frame, count), place < size), element(frame, place), 0)

        return reduce("sum", [(size + hop - 1) // hop], term)

    envelope = op.compute((covered,), lambda t: overlapped(t, lambda _, k: weights[k] * weights[k]), weights.dtype)
    message = "has a window whose overlapping squares add up to nearly zero"
    op.require_all((covered,), lambda t: not_(_size_of(envelope[t]) < _LEAST_ENVELOPE), message)

    def sample(*i: Term) -> Term:
        added = overlapped(i[-1], lambda n, k: frames.read((*i[:-1], k, n), dtype) * weights.read((k,), dtype))
        return when(i[-1] < covered, added / envelope.read(i[-1:], dtype), 0)

    return op.compute((*x.shape[:-2], wanted), sample)


def _size_of(element: Term) -> Term:
    return magnitude(element) if dtype_of(element).is_complex else abs(element)


def _framing(op: Call, size: Term, hop: Term, window_size: Term, window: Value | None) -> list[Term]:
    """The sizes of a frame, of the step between frames and of the window, checked."""
    hop, window_size = size // 4 if hop is None else hop, size if window_size is None else window_size
    op.require(hop > 0, "needs a hop of at least one sample, not {}", hop)
    op.require(all_of(window_size > 0, window_size <= size), "cannot fit a window of {} in {}", window_size, size)
    if window is not None:
        op.same_size(window.shape[0], window_size, "has a window of {} samples, and needs one of {}")
    return [maximum(each, 1) for each in (size, hop, window_size)]


def _centred(op: Call, window: Value | None, window_size: Term, size: Term, dtype: DType) -> Value:
    """The window in the middle of a frame, among zeros. By default it is of ones."""

    def element(index: Term) -> Term:
        place = index - (size - window_size) // 2
        return when(inside(place, window_size), cast(window[place] if window else 1, dtype), 0)

    return op.compute((size,), element, dtype)
