"""The kernel of `Winograd`: a 3x3 convolution in a quarter of the multiplications, or 4/9 for squares of side 2.

A task is a block of squares times some panels of output channels. The block's inputs are transformed into scratch, each
point is one matrix product, and the sums are transformed back. Nothing in between leaves the second-level cache.

A square on which the method's rounding could show takes no row of those products, and is summed the plain way.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from samewise.codegen.builder import Register
from samewise.codegen.kernel import Context, Frame, Kernel, Region
from samewise.cpu.kernels.evenness import Evenness
from samewise.cpu.kernels.grid import Grid
from samewise.cpu.kernels.integer_tiles import IntegerTiles
from samewise.cpu.kernels.tiles import Accumulators, Prefetch, Steps, by_height, heights_up_to, unrolling
from samewise.cpu.kernels.windows import Ending, Pixels
from samewise.ir.expr import Term
from samewise.ir.scalars import maximum
from samewise.ir.tiled import IntegerWinograd, Winograd
from samewise.ir.winograd import POINTS

Line = Sequence[Register]


def winograd_kernel(node: Winograd, context: Context) -> Kernel:
    return (_IntegerGenerator if isinstance(node, IntegerWinograd) else _Generator)(node, Frame(context)).kernel()


class _Generator:
    def __init__(self, node: Winograd, frame: Frame) -> None:
        self.node, self.frame, self.f = node, frame, frame.function
        self.lanes, self.height, self.span = frame.target.lanes, node.tile.rows, node.side + 2
        (self.panels, _, self.inputs, self.width), self.points = node.taps.fixed_shape, self.span**2
        images, self.outputs, rows, columns = node.extents
        self.grid = images, (rows + node.side - 1) // node.side, (columns + node.side - 1) // node.side
        self.squares = math.prod(self.grid)
        self.padded_inputs = -(-self.inputs // self.lanes) * self.lanes
        # Filters that stay in cache are run past a few squares. Others are read once for as many as the cache holds.
        cache, itemsize = frame.target.cache, node.filters.dtype.itemsize
        fitting = cache * 5 // 8 // (self.points * (itemsize * self.padded_inputs + 4 * self.width) * self.height)
        stay = itemsize * node.filters.size <= cache * 5 // 8
        self.tasks = Grid(frame, self.squares, self.height, self.panels, *((1, 2) if stay else (3, max(fitting, 3))))
        self.whole_tiles = whole_tiles = self.tasks.block_tiles * self.height
        # A line more than is needed, or all points would fall into the same sets of the cache.
        strides = self._transformed_rows() * self.padded_inputs + 16, whole_tiles * self.width + 16
        self.transformed, self.sums = (frame.scratch(4 * self.points * stride) for stride in strides)
        self.input_stride, self.sum_stride = map(frame.size, strides)
        # A byte for each square of the block.
        self.is_even = frame.scratch(whole_tiles)
        self.pixels, self.ending = Pixels(frame, node, self.span, self.span), Ending(frame, node)
        self.ending.offer(Region(self.squares, node.side))

    def _transformed_rows(self) -> Term:
        return self.whole_tiles

    def _row_of(self, square: Register) -> Register:
        """Where the transformed inputs of the block's even square of that number go."""
        return square

    def _after_square(self, squares: Register, is_new: Register, is_last: Register) -> None:
        """Called with the number of even squares so far, the latest of which `is_new`."""

    def kernel(self) -> Kernel:
        frame, f = self.frame, self.f
        with self.tasks.each_task() as (first, count, start, end):
            is_ready, even_squares = f.variable(0, "i1"), f.variable(0)
            with f.loop(start, end) as panel:
                is_trained = ~f.load(frame.pointer(self.node.is_trained).at(panel, "i8"), "i8").equals(0)
                with f.when(is_trained & ~is_ready.get()):
                    even_squares.set(self._transform_inputs(first, count))
                    is_ready.set(1)
                with f.when(is_trained & (even_squares.get() > 0)):
                    self._multiply(even_squares.get(), panel)
                self._finish_squares(first, count, panel, is_trained)
        cycles = self.squares * self.points * (self.inputs + 16) * self.panels * self.node.tile.vectors
        return frame.finish(
            "winograd", self.node, self.tasks.count, cycles, 18 * math.prod(self.node.extents) * self.inputs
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
                place = self.transformed.at(self._row_of(rows.get()) * frame.size(self.padded_inputs) + c)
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
            self._after_square(rows.get(), is_even, (k + 1).equals(count))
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


class _IntegerGenerator(_Generator):
    """Holds one tile of transformed inputs as floats, and rounds it as soon as it is full."""

    def __init__(self, node: Winograd, frame: Frame) -> None:
        assert isinstance(node, IntegerWinograd)
        super().__init__(node, frame)
        self.tiles = IntegerTiles(frame, node.tile, node.weights, frame.pointer(node.overflow))
        point_bytes = self.whole_tiles // self.height * self.tiles.tile_bytes
        self.packed, self.point_bytes = frame.scratch(self.points * point_bytes), frame.size(point_bytes)

    def _transformed_rows(self) -> Term:
        return self.height

    def _row_of(self, square: Register) -> Register:
        return square % self.height

    def _after_square(self, squares: Register, is_new: Register, is_last: Register) -> None:
        f, is_whole = self.f, self._row_of(squares).equals(0)
        with f.when(f.select(is_whole, is_new, is_last)), f.loop(0, self.points) as point:
            first, stride = self.transformed.at(point * self.input_stride), self.frame.size(self.padded_inputs)
            rows = [first.at(f.minimum(self._row_of(squares - 1), i) * stride) for i in range(self.height)]
            self.tiles.pack(rows, self._packed_at(point, squares - 1))

    def _packed_at(self, point: Register, square: Register) -> Register:
        tile = square // self.height * self.frame.size(self.tiles.tile_bytes)
        return self.packed.at(point * self.point_bytes + tile, "i8")

    def _multiply(self, count: Register, panel: Register) -> None:
        f, tiles, groups = self.f, self.tiles, self.frame.size(self.tiles.groups)
        with f.loop(0, self.points) as point:
            filters = tiles.panel(panel * self.points + point)
            following = tiles.moved(filters, groups).integers
            prefetch = Prefetch(following, (count + (self.height - 1)) // self.height, tiles.round_bytes)
            with f.loop(0, count, self.height) as row:
                sums, packed = self.sums.at(point * self.sum_stride + row * self.width), self._packed_at(point, row)

                def tile(height: int) -> None:
                    with f.loop(0, groups) as group:
                        tiles.add_group(height, packed, filters, group, sums, prefetch)

                by_height(f, count - row, heights_up_to(self.height), tile)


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
