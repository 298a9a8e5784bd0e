"""The kernel of a `Product` in a call that has one row, as each step of decoding has.

All its time goes to reading the weights, and a core's prefetchers get a fifth more from memory along a few long streams
than along short ones, and half as much again as with any prefetch instructions. So a task cuts its share of the panels
into parts, and multiplies a panel of each side by side.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from samewise.codegen.builder import Register
from samewise.codegen.emitter import Emitter
from samewise.codegen.instructions import kind_of
from samewise.codegen.kernel import THREADS, Context, Frame, Kernel
from samewise.cpu.kernels.epilogues import TileEpilogue
from samewise.cpu.kernels.integer_product import copy_balanced
from samewise.cpu.kernels.integer_tiles import IntegerTiles
from samewise.cpu.kernels.tiles import LONGEST_SUM, WEIGHT_BYTES_PER_CYCLE, Accumulators, even_part
from samewise.ir.expr import Expr, variable
from samewise.ir.layout import as_one_axis, linear_in
from samewise.ir.scalars import clamp, equal, minimum, select
from samewise.ir.tiled import IntegerProduct, Product

_MOST_STREAMS = 4
# Fewer weights than this are not worth a second kernel's time to compile.
_LEAST_BYTES = 1 << 16
# Each task starts its streams anew, so a thread has several only if they are this long.
_TASK_BYTES, _MOST_TASKS_PER_THREAD = 1 << 20, 16

# Emits the products of the row with these panels, whose sums it stores one after another.
_Multiply = Callable[[Sequence[Register], Register], None]


def with_gemv(node: Product, context: Context, general: Callable[[], Kernel]) -> list[Kernel]:
    """The `general` kernel, and this one if the example has one row. In each call, one of the two has no tasks."""
    rows, size = math.prod(each.extent for each in node.rows), node.panels.size * node.panels.dtype.itemsize
    is_plain = not node.batch and not node.taps and isinstance(node.depth, Expr) and node.left.args[0] is True
    is_plain = is_plain and node.choice == 0 and node.scale == 1
    if not (is_plain and context.hint(rows) == 1 and isinstance(size, int)) or size < _LEAST_BYTES:
        return [general()]
    own = _Generator(node, Frame(context), size).kernel()
    if rows == 1:
        return [own]
    other, is_one = general(), equal(rows, 1)
    return [
        dataclasses.replace(own, tasks=select(is_one, own.tasks, 0)),
        dataclasses.replace(other, tasks=select(is_one, 0, other.tasks)),
    ]


class _Generator:
    def __init__(self, node: Product, frame: Frame, size: int) -> None:
        self.node, self.frame, self.f, self.emit, self.size = node, frame, frame.function, Emitter(frame), size
        self.lanes, self.depth = frame.target.lanes, node.depth.extent
        self.width = node.tile.vectors * self.lanes
        # Besides the sums, the row's element and a vector of weights take a register each.
        self.streams = min((frame.target.registers - 2) // node.tile.vectors, _MOST_STREAMS)

    def kernel(self) -> Kernel:
        frame, f, node, emit = self.frame, self.f, self.node, self.emit
        row, left = variable(2), frame.flattened(node.left)
        place, stride, _ = linear_in(left.args[1], node.depth)
        with emit.scope({row: f.constant(0)}):
            source = frame.pointer(left.detail).at(emit.index(as_one_axis(node.rows, row, [place])[0]))
        if isinstance(node, IntegerProduct):
            multiply = self._in_integers(node, source)
        else:
            multiply = self._in_floats(source, frame.size(stride))
        epilogue, sums = TileEpilogue(emit, node, row, self.width), frame.scratch(4 * self.streams * self.width)
        panels = (node.column.extent + self.width - 1) // self.width
        shares = minimum(THREADS * clamp(self.size // _TASK_BYTES // THREADS, 1, _MOST_TASKS_PER_THREAD), panels)
        with frame.tasks([shares]) as (share,):
            start, end = ((share + k) * frame.size(panels) // frame.size(shares) for k in (0, 1))
            length = (end - start + (self.streams - 1)) // self.streams
            with f.loop(start, start + length) as first:
                # A stream that has ended repeats the first, whose weights are at hand.
                multiply([f.select((p := first + length * k) < end, p, first) for k in range(self.streams)], sums)
                own = f.variable(sums)
                with f.loop(first, end, length) as panel:
                    epilogue.store(own.get(), f.constant(0), f.constant(1), panel * self.width)
                    own.set(own.get().at(self.width))
        flops = 2 * self.depth * node.column.extent
        return frame.finish("gemv", node, shares, self.size // WEIGHT_BYTES_PER_CYCLE, flops)

    def _in_floats(self, source: Register, stride: Register) -> _Multiply:
        frame, f, node, width = self.frame, self.f, self.node, self.width
        depth, piece = frame.size(self.depth), frame.size(even_part(self.depth, LONGEST_SUM))
        weights, kind = frame.pointer(node.panels), kind_of(node.panels.dtype)

        def multiply(panels: Sequence[Register], sums: Register) -> None:
            starts = [weights.at(panel * depth * width, kind) for panel in panels]
            with f.loop(0, depth, piece) as first:
                tiles = [Accumulators(f, 1, node.tile.vectors, self.lanes, dtype=node.panels.dtype) for _ in panels]
                with f.loop(first, f.minimum(first + piece, depth)) as k:
                    for tile, start in zip(tiles, starts, strict=True):
                        tile.add_product([source.at(k * stride)], start.at(k * width, kind))
                for n, tile in enumerate(tiles):
                    with f.when(first > 0):
                        tile.add(sums.at(n * width), width)
                    tile.store(sums.at(n * width), width)

        return multiply

    def _in_integers(self, node: IntegerProduct, source: Register) -> _Multiply:
        frame, f = self.frame, self.f
        tiles = IntegerTiles(frame, node.tile, node.weights, frame.pointer(node.overflow))
        padded = tiles.groups * tiles.size
        floats, packed = frame.scratch(4 * (padded + 2 * self.lanes)), frame.scratch(tiles.tile_bytes)
        copy_balanced(self.emit, node, source, floats)
        with f.loop(frame.size(self.depth), frame.size(padded), self.lanes) as k:
            f.store(f.constant(0.0, "float", self.lanes), floats.at(k))
        tiles.pack([floats], packed)

        def multiply(panels: Sequence[Register], sums: Register) -> None:
            first, *others = map(tiles.panel, panels)
            with f.loop(0, frame.size(tiles.groups)) as group:
                tiles.add_group(1, packed, first, group, sums, None, others)

        return multiply
