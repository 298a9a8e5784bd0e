"""The kernel of `Product`: matrix products, and convolutions without a copy of their input.

A task is a block of rows times one panel of columns. A light epilogue takes the sums of a whole tile from their
registers. Otherwise they go to it through the first-level cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from samewise.codegen.builder import Register
from samewise.codegen.emitter import Emitter
from samewise.codegen.instructions import cast, kind_of
from samewise.codegen.kernel import THREADS, Context, Frame, Kernel
from samewise.cpu.kernels.epilogues import TileEpilogue
from samewise.cpu.kernels.row_table import RowTable
from samewise.cpu.kernels.tiles import (
    LONGEST_SUM,
    LOW_TILE,
    WEIGHT_BYTES_PER_CYCLE,
    Accumulators,
    Prefetch,
    Steps,
    by_height,
    even_part,
    heights_up_to,
    outgrows_caches,
    unrolling,
)
from samewise.ir.dtypes import FLOAT32
from samewise.ir.expr import Expr, lowest, variable
from samewise.ir.scalars import clamp, equal, maximum, select
from samewise.ir.tiled import Product

_TASKS_PER_THREAD = 6
_LONG_DEPTH = 256


def product_kernel(node: Product, context: Context) -> Kernel:
    return _Generator(node, Frame(context)).kernel()


class _Generator:
    def __init__(self, node: Product, frame: Frame) -> None:
        self.node, self.frame, self.f, self.emit = node, frame, frame.function, Emitter(frame)
        self.lanes, self.height = frame.target.lanes, node.tile.rows
        self.width = node.tile.vectors * self.lanes
        self.batches, self.rows, self.taps = (
            math.prod(v.extent for v in vs) for vs in (node.batch, node.rows, node.taps)
        )
        self.depth = node.depth.extent if isinstance(node.depth, Expr) else 1
        self.panels = (node.column.extent + self.width - 1) // self.width
        # One row is still a variable, so that a vector of rows can be made of it.
        self.row = variable(2 if self.rows == 1 else self.rows)
        self.table = RowTable(self.emit, node, self.row)
        self.epilogue = TileEpilogue(self.emit, node, self.row, self.width)
        self.epilogue.offer_rows()
        self.kind, self.itemsize = kind_of(node.panels.dtype), node.panels.dtype.itemsize
        self.heights = [1] if self.rows == 1 else heights_up_to(self.height)
        self._choose_blocks()

    def _choose_blocks(self) -> None:
        cache, height = self.frame.target.cache, self.height
        # A piece of the panel stays in the second-level cache while the next is fetched beside it.
        most = min(cache // 5 // (4 * self.width), LONGEST_SUM)
        self.unrolled = unrolling(self.node.tile, self.depth)
        self.depth_step = even_part(self.depth // self.unrolled, most // self.unrolled) * self.unrolled
        self.tap_step = even_part(self.taps, maximum(most // maximum(self.depth, 1), 1))
        self.is_split = (self.depth_step < self.depth) | (self.tap_step < self.taps)
        # Weights that stay in cache are run past a few rows. Others are read once for as many rows as can be.
        weights = self.panels * self.taps * self.depth * self.width * self.itemsize
        weights *= 1 if self.table.group_stride is None else self.batches
        tiles = (self.rows + height - 1) // height
        shared = tiles * self.panels * self.batches // (THREADS * select(weights <= cache // 2, _TASKS_PER_THREAD, 2))
        limit = select(weights <= cache // 2, 8, clamp(cache // (4 * height * maximum(self.depth, 1)), 24, 48))
        self.block = even_part(tiles, clamp(shared, 1, limit)) * height

    def kernel(self) -> Kernel:
        frame, f, node, group_stride = self.frame, self.f, self.node, self.table.group_stride
        blocks, members = (self.rows + self.block - 1) // self.block, [each.extent for each in node.batch]
        # Which rows the table holds.
        filled = frame.memory()
        self.table.allocate(self.block)
        self.sums = frame.scratch(select(self.is_split, self.block, self.height) * self.width * 4)
        self.is_large = outgrows_caches(frame, node.output)
        rows, most = frame.units(self.rows), frame.size(self.block)
        # The place of the blocks among the loops.
        position = len(members) if group_stride is None else 0
        counts = [*members[:position], (rows.end - rows.start + most - 1) // most, *members[position:], self.panels]
        with frame.tasks(counts, rows) as (*batch, panel):
            first = rows.start + batch.pop(position) * most
            count, number = f.minimum(most, rows.end - first), f.constant(0)
            for extent, index in zip(members, batch, strict=True):
                number = number * frame.size(extent) + index
            with self.emit.scope(dict(zip(node.batch, batch, strict=True))):
                key = first + number * frame.size(self.rows) if position else first
                with f.when(~filled.get().equals(key)):
                    self.table.fill(first, count)
                    filled.set(key)
                self.skipped = f.constant(0) if group_stride is None else number * frame.size(group_stride)
                if node.choice != 0:
                    number = self.emit(frame.flattened(node.choice))
                size = frame.size(self.taps * self.depth * self.width)
                weights = frame.pointer(node.panels).at((number * frame.size(self.panels) + panel) * size, self.kind)
                # Where threads share out the panels, a thread's last is followed by its first in the next kernel.
                # That kernel's weights lie after ours, and are often as large.
                is_by_panels = equal(blocks * self.batches, 1)
                run = frame.size(select(is_by_panels, maximum(self.panels // THREADS, 1), self.panels))
                leap = f.select(((panel + 1) % run).equals(0), frame.size(self.panels) - run, 0)
                self._block(first, count, panel, weights, leap * size)
        steps = self.batches * self.rows * self.taps * self.depth
        cycles = (steps + 8 * self.batches * self.rows) * self.panels * node.tile.vectors
        cycles += node.panels.size * self.itemsize // WEIGHT_BYTES_PER_CYCLE
        return frame.finish(
            "product", node, self.batches * blocks * self.panels, cycles, 2 * steps * node.column.extent
        )

    def _block(self, first: Register, count: Register, panel: Register, weights: Register, leap: Register) -> None:
        frame, f = self.frame, self.f
        taps, depth, all_columns = map(frame.size, (self.taps, self.depth, self.node.column.extent))
        tap_step, depth_step = frame.size(self.tap_step), frame.size(self.depth_step)
        tiles = (count + (self.height - 1)) // self.height
        # Only where every tile is low, so that no sum depends on how the rows are cut up.
        low = max(height for height in self.heights if height <= LOW_TILE)
        is_streamed = frame.size(self.rows) <= low if lowest(self.depth) >= _LONG_DEPTH else None
        spacing = frame.size(select(self.is_split, self.width, 0))
        with f.loop(0, taps, tap_step) as tap, f.loop(0, frame.size(maximum(self.depth, 1)), depth_step) as k:
            tap_end, k_end = f.minimum(tap + tap_step, taps), f.minimum(k + depth_step, depth)
            is_last = tap_end.equals(taps) & k_end.equals(depth)
            following = weights.at(((tap_end - 1) * depth + k_end) * self.width + f.select(is_last, leap, 0), self.kind)
            prefetch = Prefetch(following, tiles, self.itemsize * self.width * self.unrolled)
            steps = Steps(k + self.skipped, k_end + self.skipped, self.unrolled, prefetch, is_streamed)
            wide = self._widened(weights, tap * depth + k, (tap_end - 1) * depth + k_end, count)
            with f.loop(0, count, self.height) as row:
                kept, left, stored = self.sums.at(row * spacing), panel * self.width, f.label()

                def tile(columns: int | None, height: int) -> None:
                    source, dtype = (weights, self.node.panels.dtype) if height == self.heights[0] else (wide, FLOAT32)
                    sums = Accumulators(f, height, self.node.tile.vectors, self.lanes, columns, dtype)
                    with f.loop(tap, tap_end) as t:
                        own = source.at((t * depth - self.skipped) * self.width, sums.kind)
                        sums.add_products(self.table.starts(t, row, height), frame.size(self.table.stride), own, steps)
                    with f.when((tap | k) > 0):
                        sums.add(kept, self.width)
                    if height == self.height and self.epilogue.is_light:
                        is_whole = (count - row >= height) & (left + sum(sums.widths) <= all_columns)
                        with f.when(is_last & is_whole):
                            self.epilogue.store_registers(sums, first + row, left)
                            f.jump(stored)
                    sums.store(kept, self.width)

                with f.when(is_last & self.is_large):
                    self.epilogue.prefetch(first + row, left)
                for columns in self._each_width(panel):
                    by_height(f, count - row, self.heights, functools.partial(tile, columns))
                with f.when(is_last):
                    self.epilogue.store(kept, first + row, f.minimum(count - row, self.height), left)
                f.place(stored)

    def _widened(self, weights: Register, start: Register, end: Register, count: Register) -> Register:
        """A panel in float32, of which the steps from `start` to `end` can be read.

        Widening in the inner loop takes the place of multiplications, so only the lowest tile does that.
        """
        frame, f, dtype = self.frame, self.f, self.node.panels.dtype
        if dtype is FLOAT32 or len(self.heights) == 1:
            return weights
        wide = frame.scratch(self.tap_step * self.depth_step * self.width * 4).at(0 - start * self.width)
        with f.when(count > self.heights[0]), f.loop(start * self.width, end * self.width, self.width) as k:
            for j in range(0, self.width, self.lanes):
                narrow = f.load(weights.at(k + j, self.kind), self.kind, self.lanes)
                f.store(cast(narrow, dtype, FLOAT32), wide.at(k + j))
        return wide

    def _each_width(self, panel: Register) -> Iterator[int | None]:
        """Gives the columns of each shape of tile, inside the branch for the panels that have it."""
        last = self.node.tile.last_columns
        if last is None or self.panels == 1:
            yield last
            return
        is_narrow = panel.equals(self.frame.size(self.panels - 1))
        with self.f.when(~is_narrow):
            yield None
        with self.f.when(is_narrow):
            yield last
