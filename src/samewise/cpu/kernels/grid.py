"""The tasks of a kernel that prepares its rows before it multiplies them: blocks of rows, times shares of the panels.

Each share prepares its rows again, and each block reads the weights again, so there are few: enough for the threads.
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
        self._unit, self._units = select(blocks > tiles, 1, height), select(blocks > tiles, rows, tiles)
        shares = select(equal(THREADS % blocks, 0), THREADS // blocks, (3 * THREADS + blocks - 1) // blocks)
        self._shares = maximum(select(is_tall, 1, minimum(shares, panels)), 1)
        self.block_tiles = clamp((tiles + blocks - 1) // blocks, 1, most)
        self.count = blocks * self._shares * minimum(rows, 1)

    @contextlib.contextmanager
    def each_task(self) -> Iterator[Task]:
        size = self._frame.size
        with self._frame.tasks([self._blocks, self._shares]) as (block, share):
            first, last = ((block + k) * size(self._units) // size(self._blocks) * size(self._unit) for k in (0, 1))
            start, end = ((share + k) * size(self._panels) // size(self._shares) for k in (0, 1))
            yield Task(first, self._frame.function.minimum(last, size(self._rows)) - first, start, end)
