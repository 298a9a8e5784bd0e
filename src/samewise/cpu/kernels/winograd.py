"""The kernel of `Winograd`: a 3x3 convolution in a quarter of the multiplications, or 4/9 for squares of side 2.

A task is a block of squares times one panel of output channels. The block's inputs are transformed into scratch, each
point is one matrix product, and the sums are transformed back. Nothing in between leaves the second-level cache.

A square on which the method's rounding could show takes no row of those products, and is summed the plain way.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from samewise.codegen.builder import Register
from samewise.codegen.kernel import THREADS, Context, Frame, Kernel
from samewise.cpu.kernels.evenness import Evenness
from samewise.cpu.kernels.tiles import Accumulators, Prefetch, Steps, by_height, even_part, heights_up_to, unrolling
from samewise.cpu.kernels.windows import Ending, Pixels
from samewise.ir.scalars import clamp, maximum
from samewise.ir.tiled import Winograd
from samewise.ir.winograd import POINTS

Line = Sequence[Register]


def winograd_kernel(node: Winograd, context: Context) -> Kernel:
    return _Generator(node, Frame(context)).kernel()


class _Generator:
    def __init__(self, node: Winograd, frame: Frame) -> None:
        self.node, self.frame, self.f = node, frame, frame.function
        self.lanes, self.height, self.span = frame.target.lanes, node.tile.rows, node.side + 2
        self.panels, self.points, self.inputs, self.width = node.filters.fixed_shape
        images, self.outputs, rows, columns = node.extents
        self.grid = images, (rows + node.side - 1) // node.side, (columns + node.side - 1) // node.side
        self.squares = math.prod(self.grid)
        self.padded_inputs = -(-self.inputs // self.lanes) * self.lanes
        # Filters that stay in cache are run past a few squares. Others are read once for as many as the cache holds.
        cache, tiles = frame.target.cache, (self.squares + self.height - 1) // self.height
        fitting = cache * 5 // 8 // (4 * self.points * (self.padded_inputs + self.width) * self.height)
        stay = 4 * node.filters.size <= cache * 5 // 8
        shared = tiles * self.panels // (THREADS * (4 if stay else 1))
        whole_tiles = even_part(tiles, clamp(shared, 1, 2 if stay else max(fitting, 3))) * self.height
        # Where there are more threads than tiles, a part of a tile for each beats leaving some idle.
        self.block = clamp(self.squares * self.panels // THREADS, 1, whole_tiles)
        # A line more than is needed, or all points would fall into the same sets of the cache.
        strides = whole_tiles * self.padded_inputs + 16, whole_tiles * self.width + 16
        self.transformed, self.sums = (frame.scratch(4 * self.points * stride) for stride in strides)
        self.input_stride, self.sum_stride = map(frame.size, strides)
        # A byte for each square of the block.
        self.is_even = frame.scratch(whole_tiles)
        self.pixels, self.ending = Pixels(frame, node, self.span, self.span), Ending(frame, node)

    def kernel(self) -> Kernel:
        frame, f = self.frame, self.f
        counts = [(self.squares + self.block - 1) // self.block, self.panels]
        is_ready, even_squares = f.variable(0, "i1"), f.variable(0)
        with frame.tasks(counts) as (block, panel):
            first = block * frame.size(self.block)
            count = f.minimum(frame.size(self.block), frame.size(self.squares) - first)
            is_trained = ~f.load(frame.pointer(self.node.is_trained).at(panel, "i8"), "i8").equals(0)
            is_ready.set(is_ready.get() & ~panel.equals(0))
            with f.when(is_trained & ~is_ready.get()):
                even_squares.set(self._transform_inputs(first, count))
                is_ready.set(1)
            with f.when(is_trained & (even_squares.get() > 0)):
                self._multiply(even_squares.get(), panel)
            self._finish_squares(first, count, panel, is_trained)
        cycles = self.squares * self.points * (self.inputs + 16) * self.panels * self.node.tile.vectors
        return frame.finish(
            "winograd", self.node, math.prod(counts), cycles, 18 * math.prod(self.node.extents) * self.inputs
        )

    @contextlib.contextmanager
    def _each_square(self, first: Register, count: Register) -> Iterator[tuple[Register, Register, Register, Register]]:
        """Gives its number in the block, its image, and the row and column of its corner."""
        rows, columns = (self.frame.size(maximum(extent, 1)) for extent in self.grid[1:])
        with self.f.loop(0, count) as k:
            line = (first + k) // columns
            yield k, line // rows, line % rows * self.node.side, (first + k) % columns * self.node.side

    def _transform_inputs(self, first: Register, count: Register) -> Register:
        """Returns the number of even squares, which take the first rows. An uneven one's row is written over."""
        frame, f, span = self.frame, self.f, self.span
        rows = f.variable(0)
        with self._each_square(first, count) as (k, image, top, left):
            self.pixels.point_at(image, top, left)
            evenness = Evenness(self.pixels, self.ending, self.node)
            with f.loop(0, frame.size(self.inputs), self.lanes) as c:
                lanes = self.ending.lanes(self.inputs, c)
                place = self.transformed.at(rows.get() * frame.size(self.padded_inputs) + c)
                columns = []
                for j in range(span):
                    column = [self.pixels.load(i, j, lanes) for i in range(span)]
                    evenness.include(column)
                    columns.append(_to_points(column))
                for row in zip(*columns, strict=True):
                    for value in _to_points(row):
                        f.store(value, place)
                        place = place.at(self.input_stride)
            is_even = evenness.holds(top, left)
            f.store(is_even.resize("i8", signed=False), self.is_even.at(k, "i8"))
            rows.set(rows.get() + is_even.resize("i64", signed=False))
        return rows.get()

    def _multiply(self, count: Register, panel: Register) -> None:
        frame, f = self.frame, self.f
        inputs, size = frame.size(self.inputs), frame.size(self.inputs * self.width)
        tiles = (count + (self.height - 1)) // self.height
        unrolled = unrolling(self.node.tile, self.inputs)
        with f.loop(0, self.points) as point:
            filters = frame.pointer(self.node.filters).at((panel * self.points + point) * size)
            steps = Steps(0, inputs, unrolled, Prefetch(filters.at(size), tiles, 4 * self.width * unrolled))
            with f.loop(0, count, self.height) as row:

                def tile(height: int) -> None:
                    sums = Accumulators(f, height, self.node.tile.vectors, self.lanes)
                    rows = (f.minimum(row + i, count - 1) for i in range(height))
                    starts = [
                        self.transformed.at(point * self.input_stride + i * frame.size(self.padded_inputs))
                        for i in rows
                    ]
                    sums.add_products(starts, f.constant(1), filters, steps)
                    sums.store(self.sums.at(point * self.sum_stride + row * self.width), self.width)

                by_height(f, count - row, heights_up_to(self.height), tile)

    def _finish_squares(self, first: Register, count: Register, panel: Register, is_trained: Register) -> None:
        frame, f, side = self.frame, self.f, self.node.side
        totals, channel = f.stack(4 * side * side * self.width), panel * self.width
        width = f.minimum(frame.size(self.outputs) - channel, self.width)
        rows, columns = map(frame.size, self.node.extents[2:])
        sums = f.variable(self.sums)
        with self._each_square(first, count) as (k, image, top, left):
            has_sums = f.select(is_trained, ~f.load(self.is_even.at(k, "i8"), "i8").equals(0), 0)
            with f.when(~has_sums):
                self.pixels.point_at(image, top, left)
                self._sum_plainly(panel, totals)
            with f.loop(0, width, self.lanes) as j:
                with f.when(has_sums):
                    self._transform_sums(sums.get().at(j), totals.at(j))
                with (
                    self.ending.channels(image, self.ending.lanes(self.outputs, channel + j)),
                    f.loop(0, f.minimum(rows - top, side)) as y,
                    f.loop(0, f.minimum(columns - left, side)) as x,
                ):
                    total = f.load(totals.at((y * side + x) * self.width + j), lanes=self.lanes)
                    self.ending.store(top + y, left + x, total)
            sums.set(sums.get().at(f.select(has_sums, self.width, 0)))

    def _transform_sums(self, place: Register, totals: Register) -> None:
        f, halves = self.f, []
        for _ in range(self.span):
            line = []
            for _ in range(self.span):
                line.append(f.load(place, lanes=self.lanes))
                place = place.at(self.sum_stride)
            halves.append(_from_points(line))
        for x, column in enumerate(zip(*halves, strict=True)):
            for y, value in enumerate(_from_points(column)):
                f.store(value, totals.at((y * self.node.side + x) * self.width))

    def _sum_plainly(self, panel: Register, totals: Register) -> None:
        """Sums the square that `pixels` points at, one tap at a time. A tile is one or two of its rows."""
        frame, f, side = self.frame, self.f, self.node.side
        size, rows = frame.size(self.inputs * self.width), 2 if 2 * side <= self.height else 1
        with f.loop(0, side * side * self.width, self.lanes) as j:
            f.store(f.constant(0.0, "float", self.lanes), totals.at(j))
        with f.loop(0, 9) as tap:
            taps = frame.pointer(self.node.taps).at((panel * 9 + tap) * size)
            prefetch = Prefetch(taps.at(size), f.constant(side // rows), 4 * self.width)
            with f.loop(0, side, rows) as top:
                sums = Accumulators(f, rows * side, self.node.tile.vectors, self.lanes)
                places = itertools.product(range(rows), range(side))
                starts = [self.pixels.address(tap // 3 + top + y, tap % 3 + x) for y, x in places]
                sums.add_products(starts, f.constant(1), taps, Steps(0, frame.size(self.inputs), 1, prefetch))
                own = totals.at(top * (side * self.width))
                sums.add(own, self.width)
                sums.store(own, self.width)


def _to_points(d: Line) -> list[Register]:
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    fma: Callable[..., Register] = d[0].function.fma
    a, b = POINTS[4]
    first, last = (fma(d[k], (a * b) ** 2, fma(d[k + 2], -(a * a + b * b), d[k + 4])) for k in (0, 1))
    pairs: list[Register] = []
    for point, other in ((a, b), (b, a)):
        even, odd = fma(d[2], -other * other, d[4]), fma(d[1], -other * other, d[3])
        pairs += fma(odd, point, even), fma(odd, -point, even)
    return [first, *pairs, last]


def _from_points(m: Line) -> list[Register]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    fma: Callable[..., Register] = m[0].function.fma
    a, b = POINTS[4]
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        fma(odd_a, a, odd_b * b),
        fma(even_a, a**2, even_b * b**2),
        fma(odd_a, a**3, fma(odd_b, b**3, m[5])),
    ]
