"""The kernel of `MixedProduct`.

A task converts a block of rows into scratch, and runs a share of the panels past it, while it fetches the next panel.
AMX works beside the vector units, so there the epilogue of each tile is spread over the steps of the next.
"""

from __future__ import annotations

import math

from samewise.codegen.builder import Register
from samewise.codegen.emitter import Emitter
from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.cpu.kernels.epilogues import TileEpilogue
from samewise.cpu.kernels.grid import Grid
from samewise.cpu.kernels.mixed_rows import BandSlots, Slots
from samewise.cpu.kernels.mixed_tiles import MatrixTiles, VectorTiles
from samewise.cpu.kernels.tiles import WEIGHT_BYTES_PER_CYCLE, outgrows_caches
from samewise.ir.expr import fixed_extent, variable
from samewise.ir.mixed import MixedProduct
from samewise.system.memory import LINE

# A core gets more from memory along several streams than along one.
_STREAMS = 4
# The second-level cache of every core with AMX.
_CACHE_WITH_TILES = 2 << 20
# A block has a row for each so many bytes of weights, so that they arrive while its first use of them lasts.
_WEIGHT_BYTES_PER_ROW = 512
# A block of a band is tall, since the lines above and below it are converted too.
_FEWEST_ROWS, _FEWEST_ROWS_OF_A_BAND, _MOST_ROWS = 64, 512, 1024
# With this many rows for each, threads share out rows even where the weights are large.
_PLENTY_OF_ROWS = 256


def mixed_product_kernel(node: MixedProduct, context: Context) -> Kernel:
    return _Generator(node, Frame(context)).kernel()


class _Generator:
    def __init__(self, node: MixedProduct, frame: Frame) -> None:
        self.node, self.frame, self.f, emit = node, frame, frame.function, Emitter(frame)
        self.rows, self.height = math.prod(v.extent for v in node.rows), node.tile.rows
        row = variable(2 if self.rows == 1 else self.rows)
        self.slots = BandSlots(emit, node, row, node.band) if node.band else Slots(emit, node, row)
        self.overlaps = self.slots.dot.rows > 1
        self.tiles = MatrixTiles(self.slots) if self.overlaps else VectorTiles(self.slots)
        self.width, self.panels = self.tiles.width, node.panels.fixed_shape[0]
        self.epilogue = TileEpilogue(emit, node, row, self.width)
        self.epilogue.offer_rows()
        self.steps = node.weights.groups * self.tiles.steps
        self.panel_bytes = self.steps * self.tiles.step_bytes
        self.weight_bytes = self.panels * self.panel_bytes
        self.room = max(frame.target.cache, _CACHE_WITH_TILES if self.overlaps else 0) // 2
        self.grid = Grid(frame, self.rows, self.height, self.panels, *self._block_tiles())

    def _block_tiles(self) -> tuple[int, int]:
        """The least and the most. Threads share out the panels where that has each read fewer bytes than rows would."""
        wanted = max(self.weight_bytes // _WEIGHT_BYTES_PER_ROW, _FEWEST_ROWS)
        wanted = max(wanted, _FEWEST_ROWS_OF_A_BAND) if self.node.band else wanted
        most = min(wanted, _MOST_ROWS, max(self.room // self.slots.slot_bytes, _FEWEST_ROWS))
        least = min(self.weight_bytes // (2 * 4 * self.slots.depth), _PLENTY_OF_ROWS, most)
        return max(least // self.height, 1), -(-most // self.height)

    def kernel(self) -> Kernel:
        frame, f, node, slots = self.frame, self.f, self.node, self.slots
        slots.allocate(self.grid.block_tiles * self.height)
        size = 4 * node.weights.groups * self.height * self.width
        self.sums, self.other_sums = f.variable(frame.scratch(size)), f.variable(frame.scratch(size))
        self.floats = f.stack(4 * self.height * self.width)
        # The tile whose epilogue is still to run, on the rows from `next` to `end`. Its sums are the other ones.
        self.next, self.end, self.panel, self.first_slot = (f.variable(0) for _ in range(4))
        is_cold = f.variable(1, "i1")
        with self.tiles.ready(), self.grid.each_task() as (first, count, start, end):
            slots.convert(first, count)
            with f.loop(start, end) as panel:
                # The next kernel's weights lie after ours, and are often as large.
                following = f.select((panel + 1).equals(end), frame.size(self.panels) + start, panel + 1)
                self._multiply(first, count, panel, following, is_cold.get())
            if self.overlaps:
                self._finish_rows(first, f.constant(self.height))
            is_cold.set(frame.size(self.weight_bytes) > frame.size(self.room))
        depth, vectors = fixed_extent(node.depth) * slots.taps, self.panels * node.tile.vectors
        each_row = vectors * (round(2 * depth * len(slots.format.products) / slots.dot.rate) + 8) + slots.depth // 4
        cycles = self.rows * each_row + self.weight_bytes // WEIGHT_BYTES_PER_CYCLE
        return frame.finish("mixed", node, self.grid.count, cycles, 2 * self.rows * depth * node.column.extent)

    def _weights(self, panel: Register) -> Register:
        return self.frame.pointer(self.node.panels).at(panel * self.frame.size(self.panel_bytes), "i8")

    def _multiply(self, first: Register, count: Register, panel: Register, ahead: Register, is_cold: Register) -> None:
        """The block's tiles, times one panel. If it `is_cold`, each step fetches its share of the panel `ahead`."""
        frame, f, slots = self.frame, self.f, self.slots
        stream, following = frame.size(self.panel_bytes // _STREAMS), self._weights(ahead)
        tiles, lines = (count + (self.height - 1)) // self.height, -(-self.tiles.step_bytes // (_STREAMS * LINE))
        share, fetched = (tiles + (lines - 1)) // f.maximum(tiles, 1) * LINE, f.variable(f.select(is_cold, 0, stream))
        quota = frame.size(max(-(-self.height // self.steps), 2))

        def beside() -> None:
            with f.loop(fetched.get(), f.minimum(fetched.get() + share, stream), LINE) as offset:
                for k in range(_STREAMS):
                    f.prefetch(following.at(offset + stream * k, "i8"))
            fetched.set(fetched.get() + share)
            if self.overlaps:
                self._finish_rows(first, quota)

        row, weights, is_large = f.variable(0), self._weights(panel), outgrows_caches(frame, self.node.output)
        with f.forever() as done:
            f.jump(done, (start := row.get()) >= count)
            end, sums = slots.tile_end(start, count), self.sums.get()
            with f.when(is_large):
                self.epilogue.prefetch(first + start, panel * self.width)
            first_slot = slots.number(start)
            self.tiles.multiply(slots.start(start), slots.number(end - 1) - first_slot + 1, weights, sums, beside)
            self.sums.set(self.other_sums.get())
            self.other_sums.set(sums)
            for cell, value in (
                (self.next, start),
                (self.end, end),
                (self.panel, panel),
                (self.first_slot, first_slot),
            ):
                cell.set(value)
            if not self.overlaps:
                self._finish_rows(first, f.constant(self.height))
            row.set(end)

    def _finish_rows(self, first: Register, most: Register) -> None:
        """Runs the epilogue on some more rows of the last tile, if it has any left."""
        f, start = self.f, self.next.get()

        def sums_of(row: Register) -> Register:
            return self.other_sums.get().at((self.slots.number(row) - self.first_slot.get()) * self.width)

        with f.when(start < self.end.get()):
            count = f.minimum(self.end.get() - start, most)
            if self.slots.format.is_float and not self.node.band:
                floats = sums_of(start)
            else:
                floats = self.floats
                with f.loop(0, count) as i:
                    f.store(self._totals(sums_of(start + i), start + i), floats.at(i * self.width))
            self.epilogue.store(floats, first + start, count, self.panel.get() * self.width)
            self.next.set(start + count)

    def _totals(self, sums: Register, row: Register) -> Register:
        """One row of a tile, as floats."""
        frame, f, weights, width = self.frame, self.f, self.node.weights, self.width
        if weights.scales is None:
            return f.load(sums, lanes=width)
        total, groups, scales = f.variable(0.0, "float", width), frame.size(weights.groups), self.slots.scales(row)
        with f.loop(0, groups) as group:
            columns = (self.panel.get() * groups + group) * width
            integers = f.load(sums.at(group * (self.height * width)), "i32", width)
            if weights.starts is not None:
                integers += f.load(frame.pointer(weights.starts).at(columns), "i32", width)
            scaled = integers.convert("sitofp", "float") * f.load(
                frame.pointer(weights.scales).at(columns), lanes=width
            )
            total.set(f.fma(scaled, f.load(scales.at(group)), total.get()))
        return total.get()
