"""The inner loops of a mixed product: one tile's sums for each group, in AMX's registers or in vectors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from samewise.codegen import amx
from samewise.codegen.builder import Register
from samewise.codegen.instructions import kind_of
from samewise.cpu.kernels.mixed_rows import Slots
from samewise.cpu.kernels.tiles import by_height, heights_up_to


class VectorTiles:
    """The sums that it stores are [group, row, column], of the dot's type."""

    def __init__(self, slots: Slots) -> None:
        self.slots, self.frame, self.f, self.dot = slots, slots.frame, slots.f, slots.dot
        self.tile, weights = slots.node.tile, slots.node.weights
        self.width, self.steps = self.tile.vectors * self.frame.target.lanes, weights.group_size // self.dot.step
        self._part_bytes = self.dot.step * self.width * self.dot.right.itemsize
        self.step_bytes = weights.format.parts * self._part_bytes
        self._groups, self._steps = self.frame.size(weights.groups), self.frame.size(self.steps)

    def ready(self) -> AbstractContextManager[None]:
        """Goes around all calls of `multiply`."""
        return contextlib.nullcontext()

    def multiply(
        self, rows: Register, count: Register, panel: Register, sums: Register, beside: Callable[[], None]
    ) -> None:
        """At least `count` slots from `rows`, times a panel. `beside` emits other work for each step."""
        f, dot, lanes = self.f, self.dot, self.frame.target.lanes

        def tile(height: int) -> None:
            starts = [rows.at(self.slots.stride * i, "i8") for i in range(height)]
            with self._each_group(sums) as (group, own):
                cells = [[f.variable(0, kind_of(dot.sum), lanes) for _ in range(self.tile.vectors)] for _ in starts]
                with self._each_step(group, panel) as (offset, weights):
                    beside()
                    for word in range(dot.step // dot.depth):
                        places = (weights.at(word * self.width + j) for j in range(0, self.width, lanes))
                        right = [f.load(place, kind_of(dot.right), lanes * dot.depth) for place in places]
                        for start, row in zip(starts, cells, strict=True):
                            left = f.like(f.load(start.at(offset, "i8").at(word)), "float", lanes)
                            for cell, vector in zip(row, right, strict=True):
                                cell.set(dot.add(cell.get(), left.reinterpret(kind_of(dot.left)), vector))
                for k, cell in enumerate(cell for row in cells for cell in row):
                    f.store(cell.get(), own.at(k * lanes))

        by_height(f, count, heights_up_to(self.tile.rows), tile)

    @contextlib.contextmanager
    def _each_group(self, sums: Register) -> Iterator[tuple[Register, Register]]:
        with self.f.loop(0, self._groups) as group:
            yield group, sums.at(group * (self.tile.rows * self.width))

    @contextlib.contextmanager
    def _each_step(self, group: Register, panel: Register) -> Iterator[tuple[Register, Register]]:
        """Gives the bytes from the start of each row, and the step's weights."""
        with self.f.loop(group * self._steps, (group + 1) * self._steps) as step:
            yield self.slots.offset(step), panel.at(step * self.step_bytes, "i8")


class MatrixTiles(VectorTiles):
    """A square of AMX's tiles, or its upper half for 16 rows or fewer.

    Even one row takes them. They outrun the memory that its weights come from, and vector dots would round its sums
    unlike those of a batch.
    """

    def __init__(self, slots: Slots) -> None:
        super().__init__(slots)
        self._tiles = amx.tiles_for(self.f, self.dot)

    def ready(self) -> AbstractContextManager[None]:
        return self._tiles.configured()

    def multiply(
        self, rows: Register, count: Register, panel: Register, sums: Register, beside: Callable[[], None]
    ) -> None:
        tiles, slots, products, is_tall = self._tiles, self.slots, self.slots.format.products, count > amx.ROWS
        with self._each_group(sums) as (group, own):
            tiles.clear_square()
            with self._each_step(group, panel) as (offset, weights):
                for (i, j), held in zip(products, [(-1, -1), *products], strict=False):
                    left = None if i == held[0] else rows.at(offset + slots.part_stride * i, "i8")
                    right = None if j == held[1] else weights.at(j * self._part_bytes, "i8")
                    tiles.add_to_square(left, slots.stride, right, is_tall)
                beside()
            tiles.store_square(own, is_tall)
