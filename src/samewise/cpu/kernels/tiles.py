"""The inner loop of every matrix product: a tile of sums in registers, fed by broadcasts and rows of a panel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from samewise.codegen.builder import Function, Operand, Register, Variable
from samewise.codegen.instructions import cast, kind_of
from samewise.codegen.kernel import THREADS, Frame
from samewise.ir.dtypes import FLOAT32, DType
from samewise.ir.elements import Tensor
from samewise.ir.expr import Term
from samewise.ir.scalars import maximum, minimum
from samewise.ir.tiled import Tile

# A tile this low, as in a matrix times a vector, is bound by memory, and fetches a short panel a little way ahead.
LOW_TILE, _NEAR_BYTES = 3, 3072
# What one core gets from beyond its own caches. For a few rows, this is all the time that there is.
WEIGHT_BYTES_PER_CYCLE = 6
# A longer sum is made in pieces that start from zero, which keeps its rounding near that of eager's BLAS.
LONGEST_SUM = 384


class Prefetch:
    """Fetches the piece of weights that comes next, while `tiles` tiles work through this one. Each does its share."""

    def __init__(self, start: Register, tiles: Register, bytes_per_round: int) -> None:
        self._lines = min(-(-bytes_per_round // 128), 2)
        self._place = start.function.variable(start)
        self._share = start.function.minimum((tiles + (bytes_per_round - 1)) // tiles, 64 * self._lines)

    def fetch(self) -> None:
        place = self._place.get()
        for line in range(self._lines):
            place.function.prefetch(place.at(64 * line, "i8"))
        self._place.set(place.at(self._share, "i8"))


@dataclass(frozen=True)
class Steps:
    """A range whose length is a multiple of `unrolled`.

    Where it `is_streamed`, a low tile reads each such part of it as a stream, which changes the order of the sum.
    """

    start: Operand
    end: Operand
    unrolled: int
    prefetch: Prefetch
    is_streamed: Register | None = None


def prefetch_near(weights: Register, size: int, rows: int) -> None:
    """For a low tile, fetches the `size` bytes that come a little after these."""
    for line in range(0, size if rows <= LOW_TILE else 0, 64):
        weights.function.prefetch(weights.at(_NEAR_BYTES + line, "i8"), 1)


def outgrows_caches(frame: Frame, tensor: Tensor) -> Register:
    """Whether it is worth fetching ahead. A tensor that is smaller arrives soon enough, and fetching only slows it."""
    return frame.size(tensor.size * tensor.dtype.itemsize) > frame.size(THREADS * 2 * frame.target.cache)


def unrolling(tile: Tile, depth: Term) -> int:
    """The steps in one round of the loop: enough that its counting and fetching are a small part of it."""
    most = min(max(48 // (tile.rows * tile.vectors + 1), 1), 4)
    return next(count for count in range(most + (most == 3), 0, -1) if depth % count == 0)


class Accumulators:
    """`rows` by `vectors` accumulators, each of `lanes`, that start at zero.

    With `columns`, there are only so many as hold those, and the last may be a half. Panels are of `dtype`.
    """

    def __init__(
        self, f: Function, rows: int, vectors: int, lanes: int, columns: int | None = None, dtype: DType = FLOAT32
    ) -> None:
        self.dtype, self.kind = dtype, kind_of(dtype)
        self.f, self.vectors, self.lanes = f, vectors, lanes
        self.widths = [min(lanes, columns - j) for j in range(0, columns, lanes)] if columns else [lanes] * vectors
        self.cells: list[list[Variable]] = [
            [f.variable(0.0, "float", width) for width in self.widths] for _ in range(rows)
        ]

    def add_product(self, scalars: Sequence[Register], panel: Register) -> None:
        """Adds the element at each of `scalars` times the row of vectors at `panel`."""
        f = self.f
        stored = [f.load(panel.at(j * self.lanes, self.kind), self.kind, width) for j, width in enumerate(self.widths)]
        right = [cast(each, self.dtype, FLOAT32) for each in stored]
        for row, pointer in zip(self.cells, scalars, strict=True):
            scalar = f.load(pointer)
            left = {width: f.like(scalar, "float", width) for width in dict.fromkeys(self.widths)}
            for cell, vector in zip(row, right, strict=True):
                cell.set(f.fma(left[vector.lanes], vector, cell.get()))

    def add_products(self, rows: Sequence[Register], stride: Register, panel: Register, steps: Steps) -> None:
        """`add_product` for each of a range of steps, along `rows` by `stride` and along the panel."""
        f, width = self.f, self.vectors * self.lanes
        end = steps.end
        if len(rows) <= LOW_TILE and steps.is_streamed is not None:
            # A core gets more from memory along several streams than along one, however it is told to fetch.
            part = (f.like(end, "i64") - steps.start) // steps.unrolled
            with f.when(steps.is_streamed), f.loop(steps.start, part + steps.start) as first:
                for step in (first + part * k for k in range(steps.unrolled)):
                    self.add_product([row.at(step * stride) for row in rows], panel.at(step * width, self.kind))
            end = f.select(steps.is_streamed, steps.start, end)
        with f.loop(steps.start, end, steps.unrolled) as step:
            steps.prefetch.fetch()
            scalars, vectors = [row.at(step * stride) for row in rows], panel.at(step * width, self.kind)
            prefetch_near(vectors, self.dtype.itemsize * width * steps.unrolled, len(rows))
            for k in range(steps.unrolled):
                self.add_product([each.at(stride * k) for each in scalars], vectors.at(k * width, self.kind))

    def places(self, pointer: Register, stride: Operand) -> Iterator[tuple[Variable, Register]]:
        for i, row in enumerate(self.cells):
            start = pointer.at(stride * i)
            for j, cell in enumerate(row):
                yield cell, start.at(j * self.lanes)

    def add(self, pointer: Register, stride: Operand) -> None:
        for cell, place in self.places(pointer, stride):
            cell.set(cell.get() + self.f.load(place, lanes=cell.lanes))

    def store(self, pointer: Register, stride: Operand) -> None:
        for cell, place in self.places(pointer, stride):
            self.f.store(cell.get(), place)


def heights_up_to(tallest: int) -> list[int]:
    """A few heights of tile, so that a last one wastes little."""
    return sorted({tallest, -(-2 * tallest // 3), -(-tallest // 3)})


def by_height(f: Function, rows: Register, heights: Sequence[int], body: Callable[[int], None]) -> None:
    """Runs `body` for the lowest of `heights` that holds `rows`, or else for the tallest."""
    for lower, height in zip([0, *heights], heights, strict=False):
        fits = rows > lower if height == heights[-1] else (rows > lower) & (rows <= height)
        with f.when(fits) if len(heights) > 1 else contextlib.nullcontext():
            body(height)


def even_part(total: Term, most: Term) -> Term:
    """The length of the fewest equal parts of at most `most`, and at least 1."""
    parts = maximum((total + most - 1) // most, 1)
    return maximum(minimum((total + parts - 1) // parts, most), 1)
