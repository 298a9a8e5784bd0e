"""The tasks of a kernel that prepares its rows before it multiplies them: blocks of rows, times shares of the panels.

Each share prepares its rows again, and each block reads the weights again, so there are few: enough for the threads.
The rows are the units of a `Region`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from samewise.codegen.builder import Register
from samewise.codegen.kernel import THREADS, Frame
from samewise.ir.expr import Term
from samewise.ir.scalars import clamp, equal, maximum, minimum, select


class Task(NamedTuple):
    """That many `rows` from `first`, and the panels from `start` to before `end`."""

    first: Register
    rows: Register
    start: Register
    end: Register


class Grid:
    """A block is at most `most` tiles of `height` rows, and has fewer than `least` only if a thread would be idle."""

    def __init__(self, frame: Frame, rows: Term, height: int, panels: Term, least: int, most: int) -> None:
        self._frame, self._rows, self._panels = frame, rows, panels
        tiles = (rows + height - 1) // height
        needed, is_tall = (tiles + most - 1) // most, tiles >= THREADS * least
        whole_rounds = minimum((needed + THREADS - 1) // THREADS * THREADS, tiles)
        enough = clamp((THREADS + panels - 1) // panels, 1, maximum(rows, 1))
        self._blocks = blocks = maximum(select(is_tall, whole_rounds, maximum(needed, tiles // least)), enough)
        # Where there are more blocks than tiles, each takes a part of one.
        self._unit = select(blocks > tiles, 1, height)
        shares = select(equal(THREADS % blocks, 0), THREADS // blocks, (3 * THREADS + blocks - 1) // blocks)
        self._shares = maximum(select(is_tall, 1, minimum(shares, panels)), 1)
        self.block_tiles = clamp((tiles + blocks - 1) // blocks, 1, most)
        self._block_units = select(blocks > tiles, height, self.block_tiles)
        self.count = blocks * self._shares * minimum(rows, 1)

    @contextlib.contextmanager
    def each_task(self) -> Iterator[Task]:
        frame, f, size = self._frame, self._frame.function, self._frame.size
        rows, unit = frame.units(self._rows), size(self._unit)
        count, most = rows.end - rows.start, size(self._block_units)
        units = (count + unit - 1) // unit
        blocks = f.select(frame.is_stage, (units + most - 1) // most, size(self._blocks))
        shares = f.select(frame.is_stage, 1, size(self._shares))
        with frame.tasks([blocks, shares], rows) as (block, share):
            first, last = (rows.start + (block + k) * units // blocks * unit for k in (0, 1))
            start, end = ((share + k) * size(self._panels) // shares for k in (0, 1))
            yield Task(first, f.minimum(last, rows.end) - first, start, end)
