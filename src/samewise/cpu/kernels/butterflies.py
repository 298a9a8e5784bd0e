"""The passes of a fast Fourier transform in Stockham's order, which needs no reordering afterwards.

A line is held as its real parts and its imaginary parts, and each pass goes from one such buffer to the other. Several
lines may be interleaved. Elements that go through the same butterfly then lie in runs, which fill the vectors.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from samewise.codegen.builder import Function, Operand, Register
from samewise.codegen.instructions import kind_of
from samewise.codegen.kernel import Frame
from samewise.ir.elements import Tensor
from samewise.ir.expr import Term
from samewise.ir.fourier import MARGIN_BEFORE, RADICES, Transform

CONVOLUTION_RADICES = (4, 2, 3)


@dataclass(frozen=True)
class Complex:
    real: Register
    imaginary: Register

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: Complex) -> Complex:
        fma, (a, b), (c, d) = self.real.function.fma, self.parts, other.parts
        return Complex(fma(a, c, b * d * -1.0), fma(a, d, b * c))

    @property
    def parts(self) -> tuple[Register, Register]:
        return self.real, self.imaginary

    def conjugate(self) -> Complex:
        return Complex(self.real, self.imaginary * -1.0)

    def times_minus_i(self) -> Complex:
        return Complex(self.imaginary, self.real * -1.0)

    def plus_scaled(self, other: Complex, factor: float) -> Complex:
        fma = self.real.function.fma
        return Complex(fma(other.real, factor, self.real), fma(other.imaginary, factor, self.imaginary))


@dataclass(frozen=True)
class Line:
    """Points to the two parts of complex elements, which are of `kind`."""

    real: Register
    imaginary: Register
    kind: str

    @property
    def parts(self) -> tuple[Register, Register]:
        return self.real, self.imaginary

    def at(self, offset: Operand) -> Line:
        return Line(self.real.at(offset, self.kind), self.imaginary.at(offset, self.kind), self.kind)

    def load(self, lanes: int) -> Complex:
        return Complex(*(part.function.load(part, self.kind, lanes) for part in self.parts))

    def store(self, value: Complex) -> None:
        for part, pointer in zip(value.parts, self.parts, strict=True):
            pointer.function.store(part, pointer)


class Table(NamedTuple):
    """The lines of a `FourierTable`. `roots` go once round the circle in `Workspace.span` steps, and `half_roots` half
    round in the transform's points. `spectrum` is the transform of the conjugate of `chirp`, over the span.
    """

    roots: Line
    half_roots: Line
    chirp: Line
    spectrum: Line


class Workspace:
    """A thread's two buffers for `lines` interleaved lines, and the transform between them.

    Where `points` has a large prime factor, the transform `is_convolved`, by Bluestein's method. The passes then cover
    a `span` of at least twice as many elements; otherwise that is `points`.
    """

    def __init__(self, frame: Frame, transform: Transform, table: Tensor, lines: Term = 1) -> None:
        f, dtype = frame.function, table.dtype
        self.f, self.kind, self.lanes = f, kind_of(dtype), frame.target.lanes * 32 // dtype.bits
        self.points, self.lines = frame.size(transform.points), frame.size(lines)
        room, plane = frame.size(transform.room), transform.room * lines
        start = frame.pointer(table).at(MARGIN_BEFORE, self.kind)
        self.table = Table(*(Line(start, start.at(room, self.kind), self.kind).at(2 * k * room) for k in range(4)))
        scratch = [frame.scratch(plane * dtype.itemsize).at(MARGIN_BEFORE, self.kind) for _ in range(4)]
        self._buffers = [f.variable(pointer) for pointer in scratch]
        self.is_convolved: bool | Register = transform.radices is None
        self.radices = CONVOLUTION_RADICES if transform.radices is None else transform.radices
        if not isinstance(transform.points, int):
            self.is_convolved, self.radices = ~_without_radices(self.points).equals(1), RADICES
        self.span = self.points
        if self.is_convolved is not False:
            self.span = f.select(f.like(self.is_convolved, "i1"), _convolution_length(self.points), self.points)

    @property
    def current(self) -> Line:
        return Line(self._buffers[0].get(), self._buffers[1].get(), self.kind)

    @property
    def spare(self) -> Line:
        return Line(self._buffers[2].get(), self._buffers[3].get(), self.kind)

    def swap(self) -> None:
        for buffer, pointer in zip(self._buffers, (*self.spare.parts, *self.current.parts), strict=True):
            buffer.set(pointer)

    def zeros(self) -> Complex:
        return Complex(*[self.f.constant(0, self.kind, self.lanes)] * 2)

    def run_passes(self, radices: Sequence[int]) -> None:
        """Replaces `current` with its transform. `span` is a product of powers of `radices`."""
        f = self.f
        rest, done = f.variable(self.span), f.variable(1)
        for radix in radices:
            with f.forever() as finished:
                f.jump(finished, ~(rest.get() % radix).equals(0))
                count, step = rest.get() // radix, done.get()
                if radix == 4:
                    is_single = (step * self.lines).equals(1)
                    with f.when(is_single):
                        self._first_pass(count)
                with f.when(~is_single) if radix == 4 else contextlib.nullcontext():
                    self._pass(radix, count, step)
                self.swap()
                rest.set(count)
                done.set(step * radix)

    def _pass(self, radix: int, count: Register, step: Register) -> None:
        """`count` butterflies, each for a run of elements. A run that is shorter than a vector spills into those that
        are stored after it. The last vector of a longer one overlaps the one before.
        """
        f, run, source, target = self.f, step * self.lines, self.current, self.spare
        last = f.maximum(run - self.lanes, 0)
        with f.loop(0, count) as butterfly:
            roots = [self.table.roots.at(butterfly * step * k).load(1) for k in range(1, radix)]
            read, written = source.at(butterfly * run), target.at(butterfly * run * radix)
            with f.loop(0, run, self.lanes) as start:
                place = f.minimum(start, last)
                first, *others = _transformed([read.at(place + count * run * j).load(self.lanes) for j in range(radix)])
                written.at(place).store(first)
                for k, (value, root) in enumerate(zip(others, roots, strict=True), 1):
                    written.at(place + run * k).store(value * root)

    def _first_pass(self, count: Register) -> None:
        """Of radix 4, for runs of one element: the lanes take different butterflies."""
        f, lanes, source, target = self.f, self.lanes, self.current, self.spare
        with f.loop(0, count, lanes) as start:
            a, b, c, d = _transformed([source.at(start + count * j).load(lanes) for j in range(4)])
            root = self.table.roots.at(start).load(lanes)
            square = root * root
            values = a, b * root, c * square, d * (square * root)
            target.at(4 * start).store(Complex(*map(interleaved, zip(*(z.parts for z in values), strict=True))))


@contextlib.contextmanager
def branch(f: Function, condition: bool | Register) -> Iterator[None]:
    """`Function.when`, for a condition that may be known to hold."""
    with contextlib.nullcontext() if condition is True else f.when(f.like(condition, "i1")):
        yield


def interleaved(vectors: Sequence[Register]) -> Register:
    """One vector with the first lane of each, then the second of each, and so on. Their number is a power of two."""
    f, count, lanes = vectors[0].function, len(vectors), vectors[0].lanes
    while len(vectors) > 2:
        vectors = [f.shuffle(a, b, range(2 * a.lanes)) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return f.shuffle(vectors[0], vectors[1], [k * lanes + lane for lane in range(lanes) for k in range(count)])


def _transformed(values: Sequence[Complex]) -> list[Complex]:
    """The transform of 2, 4 or an odd number of values."""
    first, radix = values[0], len(values)
    if radix == 2:
        return [first + values[1], first - values[1]]
    if radix == 4:
        (a, b), (c, d) = _transformed(values[::2]), _transformed(values[1::2])
        return [a + c, b + d.times_minus_i(), a - c, b - d.times_minus_i()]
    # Elements j and radix - j meet the same cosine and opposite sines, and so do results.
    half = range(1, radix // 2 + 1)
    sums, differences = [values[j] + values[-j] for j in half], [values[j] - values[-j] for j in half]
    results = [functools.reduce(Complex.__add__, sums, first)] * radix
    for k in half:
        even, odd = first, Complex(*(part * math.sin(math.tau * k / radix) for part in differences[0].parts))
        for j in half:
            angle = math.tau * (j * k % radix) / radix
            even = even.plus_scaled(sums[j - 1], math.cos(angle))
            odd = odd.plus_scaled(differences[j - 1], math.sin(angle)) if j > 1 else odd
        results[k], results[-k] = even + odd.times_minus_i(), even - odd.times_minus_i()
    return results


def _without_radices(number: Register) -> Register:
    f = number.function
    rest = f.variable(number)
    for radix in RADICES:
        with f.forever() as finished:
            f.jump(finished, ~(rest.get() % radix).equals(0))
            rest.set(rest.get() // radix)
    return rest.get()


def _convolution_length(points: Register) -> Register:
    """The least power of two, or three times one, at which a convolution of `points` elements does not wrap around."""
    f, least = points.function, 2 * points - 1
    power = f.variable(4)
    with f.forever() as finished:
        f.jump(finished, power.get() >= least)
        power.set(2 * power.get())
    shorter = power.get() // 4 * 3
    return f.select(shorter >= least, shorter, power.get())
