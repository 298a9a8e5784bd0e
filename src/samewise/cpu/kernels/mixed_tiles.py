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

# The first of AMX's registers for each operand. The four before them hold sums.
_LEFT, _RIGHT = 4, 6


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
    """Two by two of AMX's tiles, or one by two for 16 rows or fewer.

    Even one row takes them. They outrun the memory that its weights come from, and vector dots round sums otherwise.
    """

    def __init__(self, slots: Slots) -> None:
        super().__init__(slots)
        self._tiles = amx.tiles_for(self.f, self.dot)

    def ready(self) -> AbstractContextManager[None]:
        return self._tiles.configured()

    def multiply(
        self, rows: Register, count: Register, panel: Register, sums: Register, beside: Callable[[], None]
    ) -> None:
        f, tiles, is_tall = self.f, self._tiles, count > amx.ROWS
        with self._each_group(sums) as (group, own):
            for tile in range(4):
                tiles.zero(tile)
            with self._each_step(group, panel) as (offset, weights):
                self._step(rows.at(offset, "i8"), weights, is_tall)
                beside()
            for i in range(2):
                with f.when(is_tall) if i else contextlib.nullcontext():
                    for j in range(2):
                        tiles.store(2 * i + j, own.at((i * self.width + j) * amx.ROWS), 4 * self.width)

    def _step(self, rows: Register, weights: Register, is_tall: Register) -> None:
        """Tiles are not renamed, so each is loaded as late as can be: when the products that read it have started."""
        tiles, slots, products = self._tiles, self.slots, self.slots.format.products
        for (left, right), (held_left, held_right) in zip(products, [(-1, -1), *products], strict=False):
            for i in range(2):
                with self.f.when(is_tall) if i else contextlib.nullcontext():
                    if left != held_left:
                        place = rows.at(slots.part_stride * left + slots.stride * (i * amx.ROWS), "i8")
                        tiles.load(_LEFT + i, place, slots.stride)
                    for j in range(2):
                        if right != held_right and i == 0:
                            place = weights.at(right * self._part_bytes + j * amx.ROW_BYTES, "i8")
                            tiles.load(_RIGHT + j, place, 4 * self.width)
                        tiles.add_product(2 * i + j, _LEFT + i, _RIGHT + j)
