"""The kernel of `IntegerProduct`.

A task rounds a block of rows into scratch, each with all its taps, and runs a share of the panels past it. So narrow
activations never leave the core's caches, and no row's scale depends on another row.
"""

from __future__ import annotations

import contextlib
import math

from samewise.codegen.builder import Register
from samewise.codegen.emitter import Emitter
from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.cpu.kernels.epilogues import TileEpilogue
from samewise.cpu.kernels.grid import Grid
from samewise.cpu.kernels.integer_tiles import IntegerTiles
from samewise.cpu.kernels.paired_tiles import PairedTiles
from samewise.cpu.kernels.tiles import WEIGHT_BYTES_PER_CYCLE, Prefetch, by_height, heights_up_to, outgrows_caches
from samewise.ir.expr import variable
from samewise.ir.layout import as_one_axis, linear_in
from samewise.ir.tiled import IntegerProduct

# This much of a panel stays in the first-level cache while the tiles of a block pass.
_PIECE_BYTES = 16 << 10
# From this many rows on, a block is worth a widened copy of narrow weights.
_FEWEST_PAIRED_ROWS = 16


def integer_product_kernel(node: IntegerProduct, context: Context) -> Kernel:
    return _Generator(node, Frame(context)).kernel()


def copy_balanced(emit: Emitter, node: IntegerProduct, source: Register, place: Register) -> None:
    """Copies one tap of a row, ready to be rounded. One that is shorter than a vector runs over into what follows."""
    frame, f, depth, lanes = emit.frame, emit.f, node.depth, emit.frame.target.lanes
    count = 2 * lanes if depth.extent % (2 * lanes) == 0 else lanes
    # A last vector that overlaps the one before it costs less than masks.
    overlaps = depth.extent > lanes and depth.extent % lanes
    with f.loop(0, frame.size(depth.extent), count) as first:
        k = f.minimum(first, frame.size(depth.extent - lanes)) if overlaps else first
        mask = None if overlaps else emit.vector_at(depth, k).active
        x = f.load(source.at(k), lanes=count, mask=mask)
        if node.balance:
            gains, shifts = (f.load(frame.pointer(t).at(k), lanes=count, mask=mask) for t in node.balance)
            x = f.fma(x, gains, shifts)
        f.store(x, place.at(k))


class _Generator:
    def __init__(self, node: IntegerProduct, frame: Frame) -> None:
        self.node, self.frame, self.f, self.emit = node, frame, frame.function, Emitter(frame)
        parts = frame, node.tile, node.weights, frame.pointer(node.overflow)
        self.paired = PairedTiles(*parts) if frame.target.pairs(node.weights.format) else None
        self.tiles = self.paired.narrow if self.paired else IntegerTiles(*parts)
        self.height, self.width = node.tile.rows, self.tiles.width
        self.rows, self.panels = math.prod(v.extent for v in node.rows), -(-node.column.extent // self.width)
        self.depth = node.depth.extent * math.prod(v.extent for v in node.taps)
        self.row = variable(2 if self.rows == 1 else self.rows)
        left = frame.flattened(node.left)
        terms = [linear_in(left.args[1], node.depth)[0], left.args[0]]
        self.source, (self.start, self.inside) = left.detail, as_one_axis(node.rows, self.row, terms)
        self.epilogue = TileEpilogue(self.emit, node, self.row, self.width)
        self.epilogue.offer_rows()
        self.heights = [1] if self.rows == 1 else sorted({1, *heights_up_to(self.height)})
        self.weight_bytes = node.panels.size * node.panels.dtype.itemsize
        # Weights that stay in cache are run past a few rows. Others are read once for as many as can be.
        room = frame.target.cache // 2
        fitting = room // self.tiles.tile_bytes
        least, most = (2, min(max(fitting // 2, 2), 8)) if self.weight_bytes <= room else (8, min(max(fitting, 12), 48))
        self.grid = Grid(frame, self.rows, self.height, self.panels, least, most)

    def kernel(self) -> Kernel:
        frame, f, tiles = self.frame, self.f, self.tiles
        self.stride = tiles.groups * tiles.size + 2 * frame.target.lanes
        self.floats = frame.scratch(4 * self.height * self.stride)
        self.packed = frame.scratch(self.grid.block_tiles * tiles.tile_bytes)
        self.sums = frame.scratch(4 * self.grid.block_tiles * self.height * self.width)
        if self.inside is not True:
            self.zeros = frame.scratch(4 * (self.node.depth.extent + frame.target.lanes))
            with f.loop(0, frame.size(self.node.depth.extent), frame.target.lanes) as k:
                f.store(f.constant(0.0, "float", frame.target.lanes), self.zeros.at(k))
        self.is_large = outgrows_caches(frame, self.node.output)
        with self.grid.each_task() as (first, count, start, end):
            with f.loop(0, count, self.height) as row:
                self._round_tile(first + row, count - row, self._packed_at(row))
            with f.loop(start, end) as panel:
                # The next kernel's weights lie after ours, and are often as large.
                leap = f.select((panel + 1).equals(end), frame.size(self.panels) - end + start, 0)
                self._multiply(first, count, panel, leap)
        steps = self.rows * self.depth
        cycles = (steps // tiles.dot.products_per_word + 8 * self.rows) * self.panels * self.node.tile.vectors
        cycles += steps // 2 + self.weight_bytes // WEIGHT_BYTES_PER_CYCLE
        return frame.finish("integers", self.node, self.grid.count, cycles, 2 * steps * self.node.column.extent)

    def _packed_at(self, row: Register) -> Register:
        return self.packed.at(row // self.height * self.frame.size(self.tiles.tile_bytes), "i8")

    def _round_tile(self, first: Register, count: Register, packed: Register) -> None:
        """The rows that fill up the last tile repeat the last real one."""
        frame, f, emit, node = self.frame, self.f, self.emit, self.node
        lanes, stride, depth = frame.target.lanes, frame.size(self.stride), frame.size(node.depth.extent)
        with f.loop(0, f.minimum(count, self.height)) as i, emit.scope({self.row: first + i}):
            place = f.variable(self.floats.at(i * stride))
            with contextlib.ExitStack() as loops:
                for tap in node.taps:
                    emit.hoist([self.start, self.inside])
                    loops.enter_context(emit.scope({tap: loops.enter_context(f.loop(0, frame.size(tap.extent)))}))
                source = frame.pointer(self.source).at(emit.index(self.start))
                source = source if self.inside is True else f.select(emit(self.inside), source, self.zeros)
                copy_balanced(emit, node, source, place.get())
                place.set(place.get().at(depth))
            with f.loop(0, frame.size(self.tiles.groups * self.tiles.size - self.depth), lanes) as k:
                f.store(f.constant(0.0, "float", lanes), place.get().at(k))
        rows = [self.floats.at(f.minimum(count - 1, i) * stride) for i in range(self.heights[-1])]
        (self.paired or self.tiles).pack(rows, packed)

    def _multiply(self, first: Register, count: Register, number: Register, leap: Register) -> None:
        frame, f, tiles, paired = self.frame, self.f, self.tiles, self.paired
        fitting = max(_PIECE_BYTES // (paired or tiles).weight_group_bytes, 1)
        groups, piece, is_tall = frame.size(tiles.groups), frame.size(fitting), count >= _FEWEST_PAIRED_ROWS
        panel, left = tiles.panel(number), number * self.width
        with f.loop(0, groups, piece) as start:
            end = f.minimum(start + piece, groups)
            is_last = end.equals(groups)
            following = tiles.moved(panel, end + f.select(is_last, leap * groups, 0))
            prefetch = Prefetch(following.integers, (count + (self.height - 1)) // self.height, tiles.round_bytes)
            if paired is not None:
                wide = paired.room(panel, start, fitting)
                with f.when(is_tall), f.loop(start, end) as group:
                    paired.widen(panel, wide, group)
            with f.loop(0, count, self.height) as row:
                sums, packed = self.sums.at(f.select(piece < groups, row * self.width, 0)), self._packed_at(row)

                def tile(height: int) -> None:
                    with f.loop(start, end) as group:
                        tiles.add_group(height, packed, panel, group, sums, prefetch)

                with f.when(is_last & self.is_large):
                    self.epilogue.prefetch(first + row, left)
                if paired is not None:
                    with f.when(is_tall), f.loop(start, end) as group:
                        paired.add_group(self.height, packed, wide, group, sums, prefetch)
                with contextlib.nullcontext() if paired is None else f.when(~is_tall):
                    by_height(f, count - row, self.heights, tile)
                with f.when(is_last):
                    self.epilogue.store(sums, first + row, f.minimum(count - row, self.height), left)
