"""Tiles for narrow weights that take half the multiplications, by Winograd's inner product.

For two words of a row and of a column, `(a + v) * (b + u)` is `a*u + b*v + a*b + u*v`. The last two terms are found
beforehand, and the sums start from minus those. Integers wrap around, so the result is exactly the plain one. There are
as many instructions, but three in four are additions, for which a core has more ports.

A word of a chunk's first half is paired with the one at the same place in the second.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from samewise.codegen.builder import Register, Variable
from samewise.codegen.kernel import Frame
from samewise.cpu.kernels.integer_tiles import VECTOR_BYTES, IntegerTiles, Panel
from samewise.ir.formats import CHUNK
from samewise.ir.tiled import IntegerWeights, Tile


class PairedTiles(IntegerTiles):
    """They read a copy of the `narrow` tiles' weights in int16. The start of each row lies after the rows' scales."""

    def __init__(self, frame: Frame, tile: Tile, weights: IntegerWeights, overflow: Register) -> None:
        assert 2 * tile.rows <= CHUNK
        wide = dataclasses.replace(weights.format, weights=weights.format.weights._replace(bits=16))
        super().__init__(frame, tile, dataclasses.replace(weights, format=wide), overflow)
        self.narrow, self._half = IntegerTiles(frame, tile, weights, overflow), self.steps_per_chunk // 2

    def pack(self, rows: Sequence[Register], packed: Register) -> None:
        super().pack(rows, packed)
        frame, f, lanes = self.frame, self.f, VECTOR_BYTES // 2
        with f.loop(0, frame.size(self.groups)) as group:
            head = self._group_at(packed, group)
            cells = [f.variable(self._words.zeros()) for _ in range(0, len(rows), 2)]
            with f.loop(0, frame.size(self.size // CHUNK)) as k:
                for n, cell in enumerate(cells):
                    both = f.load(self._chunk_at(head, k).at(n * VECTOR_BYTES, "i8"), "i16", lanes)
                    cell.set(self.dot.add(cell.get(), both, f.shuffle(both, both, [*range(lanes // 2, lanes)] * 2)))
            for n, cell in enumerate(cells):
                # A vector has two rows, and each of those has two words in a half.
                terms = 0 - cell.get()
                f.store(f.shuffle(terms, terms, (0, 2)) + f.shuffle(terms, terms, (1, 3)), head.at(CHUNK // 2 + 2 * n))

    def room(self, panel: Panel, first: Register, groups: int) -> Panel:
        """The same panel, with its integers and starts in scratch for that many groups from `first`."""
        integers, starts = (self.frame.scratch(groups * n) for n in (self.weight_group_bytes, 4 * self.width))
        return self.moved(Panel(integers, panel.scales, starts), 0 - first)._replace(scales=panel.scales)

    def widen(self, panel: Panel, room: Panel, group: Register) -> None:
        f, narrow, columns = self.f, self.narrow, range(0, self.width, self.lanes)
        source, (integers, _, starts) = narrow.moved(panel, group).integers, self.moved(room, group)
        cells = [f.variable(self._words.zeros()) for _ in columns]
        with f.loop(0, self.frame.size(self.size // CHUNK)) as k:
            chunk, copy = source.at(k * narrow.round_bytes, "i8"), integers.at(k * self.round_bytes, "i8")
            steps = [narrow.load_weights(chunk, step) for step in range(self.steps_per_chunk)]
            for n, (j, cell) in enumerate(zip(columns, cells, strict=True)):
                for step, vectors in enumerate(steps):
                    f.store(vectors[n], copy.at(step * self.width + j))
                for step in range(self._half):
                    cell.set(self.dot.add(cell.get(), steps[step][n], steps[step + self._half][n]))
        assert starts is not None
        for j, cell in zip(columns, cells, strict=True):
            f.store(0 - cell.get(), starts.at(j))

    def _accumulators(self, height: int, head: Register, panel: Panel) -> list[list[Variable]]:
        tile = super()._accumulators(height, head, panel)
        for i, row in enumerate(tile):
            start = self._words.broadcast(head.at(CHUNK // 2 + i)).reinterpret("i32")
            for cell in row:
                cell.set(cell.get() + start)
        return tile

    def _add_chunk(self, chunk: Register, tiles: Sequence[tuple[Register, list[list[Variable]]]]) -> None:
        ((integers, cells),) = tiles
        for step in range(self._half):
            early, late = (self.load_weights(integers, k) for k in (step, step + self._half))
            for i, row in enumerate(cells):
                a, b = (self._broadcast(chunk, i, k) for k in (step, step + self._half))
                for cell, u, v in zip(row, early, late, strict=True):
                    cell.set(self.dot.add(cell.get(), a + v, b + u))
