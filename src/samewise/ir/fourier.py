"""The nodes of a discrete Fourier transform, and the sizes that they and their kernels agree on."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from samewise.ir.dtypes import FLOAT32, FLOAT64
from samewise.ir.elements import Tensor
from samewise.ir.expr import Shape, Term
from samewise.ir.graph import Definition
from samewise.ir.scalars import all_of, equal, select

# A length with another prime factor is transformed by way of a convolution.
RADICES = (4, 2, 3, 5, 7, 11, 13)
# Kernels work on whole vectors of up to 16 lanes, and may overrun a line by one before it and by five after it.
MARGIN_BEFORE, MARGIN_AFTER = 16, 80


class Signal(enum.Enum):
    """What is transformed. Of a Hermitian line, only the first `length // 2 + 1` elements are stored."""

    COMPLEX = "complex"
    REAL = "real"  # Its transform is Hermitian.
    HERMITIAN = "Hermitian"  # Its transform is real.


@dataclass(frozen=True)
class Transform:
    """The forward transform of `length` elements."""

    signal: Signal
    length: Term

    @property
    def is_halved(self) -> Term:
        """An even number of real elements is taken as half as many complex ones."""
        return self.signal is not Signal.COMPLEX and equal(self.length % 2, 0)

    @property
    def points(self) -> Term:
        """The length of the complex transform that does the work."""
        return select(self.is_halved, self.length // 2, self.length)

    @property
    def radices(self) -> tuple[int, ...] | None:
        """Those whose powers make up `points`, if that is a constant and they do."""
        if not isinstance(rest := self.points, int):
            return None
        used = []
        for radix in RADICES:
            while rest > 1 and rest % radix == 0:
                rest //= radix
                used.append(radix)
        return tuple(dict.fromkeys(used)) if rest == 1 else None

    @property
    def room(self) -> Term:
        """The elements of a line with its margins. The convolution is less than three times as long as `points`."""
        return (3 * self.points + 15) // 16 * 16 + MARGIN_BEFORE + MARGIN_AFTER

    @property
    def table_shape(self) -> Shape:
        """Complex lines, each as two of floats. Only the convolution needs the last two."""
        return (4 if self.radices is None else 2, 2, self.room)

    @property
    def read(self) -> Term:
        return self.length // 2 + 1 if self.signal is Signal.HERMITIAN else self.length

    def output_shape(self, batch: Shape) -> Shape:
        """A complex result has its real parts first, and then its imaginary parts."""
        if self.signal is Signal.HERMITIAN:
            return (*batch, self.length)
        return (2, *batch, self.length // 2 + 1 if self.signal is Signal.REAL else self.length)


@dataclass(frozen=True, eq=False)
class FourierTable(Definition):
    """The roots of unity and other factors that a transform needs."""

    transform: Transform

    @property
    def sizes(self) -> Shape:
        return (self.transform.length,)

    @property
    def fits(self) -> Term:
        """Whether the kernel stays inside its tensor."""
        is_table = self.output.dtype in (FLOAT32, FLOAT64) and self.output.shape == self.transform.table_shape
        return all_of(is_table, self.transform.length > 0)


@dataclass(frozen=True, eq=False)
class Fourier(Definition):
    """`scale` times the transform of each line along the last axis. `parts` are the real ones, then any imaginary."""

    transform: Transform
    parts: tuple[Tensor, ...]
    table: Tensor
    scale: Term

    FORMULAS = ("scale",)

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (*self.parts, self.table)

    @property
    def sizes(self) -> Shape:
        return (self.transform.length,)

    @property
    def batch(self) -> Shape:
        return self.parts[0].shape[:-1]

    @property
    def fits(self) -> Term:
        """Whether the kernel stays inside its tensors."""
        transform, count = self.transform, 1 if self.transform.signal is Signal.REAL else 2
        return (
            [part.shape for part in self.parts] == [(*self.batch, transform.read)] * count
            and self.output.shape == transform.output_shape(self.batch)
            and all(tensor.dtype is self.output.dtype for tensor in self.whole_inputs)
            and FourierTable(self.table, transform, origins=()).fits
        )
