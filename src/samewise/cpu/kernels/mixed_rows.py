"""The activations of a mixed product, converted into scratch, where the rows of a tile lie at one stride.

A *slot* holds the parts of what is converted at once: a row with all its taps, or one pixel of a band. Slots that pad a
tile hold anything, and their sums are not looked at.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from samewise.codegen.builder import Register
from samewise.codegen.emitter import Emitter
from samewise.codegen.instructions import cast, kind_of
from samewise.codegen.targets import Target
from samewise.cpu.kernels.words import ROUNDER, larger, magnitude
from samewise.ir.dtypes import BFLOAT16, FLOAT32
from samewise.ir.expr import Expr, Term, fixed_extent
from samewise.ir.formats import TINY
from samewise.ir.layout import as_one_axis, linear_in
from samewise.ir.mixed import Band, MixedProduct
from samewise.ir.scalars import maximum
from samewise.system.memory import LINE


class Slots:
    """One slot for each row of a block. `row` counts through all the node's rows."""

    def __init__(self, emit: Emitter, node: MixedProduct, row: Expr) -> None:
        self.emit, self.frame, self.f, self.node, self.row = emit, emit.frame, emit.f, node, row
        self.format, self.dot = node.weights.format, emit.frame.target.dot_for(node.weights.format)
        self.taps, lanes = math.prod(map(fixed_extent, node.taps)), emit.frame.target.lanes
        self.lanes = 2 * lanes if node.depth.extent % (2 * lanes) == 0 else lanes
        self.depth = node.weights.groups * node.weights.group_size // (self.taps if node.band else 1)
        # The last vector of a part may run over. With an odd number of lines, a tile's rows share no set of the cache.
        self._part_bytes = -(-(self.depth + lanes) * self.dot.left.itemsize // LINE) * LINE
        self.slot_bytes = (self.format.parts * self._part_bytes // LINE | 1) * LINE
        self.stride, self.part_stride = self.frame.size(self.slot_bytes), self.frame.size(self._part_bytes)
        left = self.frame.flattened(node.left)
        self._source, self._place = left.detail, [linear_in(left.args[1], node.depth)[0], left.args[0]]

    def allocate(self, rows: Term) -> None:
        """For blocks of at most that many rows."""
        frame, weights = self.frame, self.node.weights
        self._slots = frame.scratch((self._count(rows) + self.node.tile.rows) * self.slot_bytes)
        if self._place[1] is not True:
            self._zeros = frame.scratch(4 * (self.node.depth.extent + self.lanes))
            self._clear(self._zeros, frame.size(self.node.depth.extent), "i32")
        if not self.format.is_float:
            self._floats = frame.scratch(4 * (self.depth + self.lanes))
            self._scales = frame.scratch(4 * rows * weights.groups)

    def convert(self, first: Register, count: Register) -> None:
        f, emit, node = self.f, self.emit, self.node
        place, depth = as_one_axis(node.rows, self.row, self._place), self.frame.size(node.depth.extent)
        with self._watching(), f.loop(0, count) as i, emit.scope({self.row: first + i}), self._slot(i) as start:
            offset = f.variable(0)
            with contextlib.ExitStack() as loops:
                for tap in node.taps:
                    emit.hoist(place)
                    loops.enter_context(emit.scope({tap: loops.enter_context(f.loop(0, self.frame.size(tap.extent)))}))
                self._convert_tap(place, start, offset.get())
                offset.set(offset.get() + depth)

    def number(self, row: Register) -> Register:
        """Of the slot of a row of the block."""
        return row

    def tile_end(self, row: Register, count: Register) -> Register:
        """The row after the last of the tile that starts at this one."""
        return self.f.minimum(row + self.node.tile.rows, count)

    def start(self, row: Register) -> Register:
        return self._slots.at(self.number(row) * self.stride, "i8")

    def offset(self, step: Register) -> Register:
        """The bytes from the start of a row to a step of its depth."""
        return step * (self.dot.step * self.dot.left.itemsize)

    def scales(self, row: Register) -> Register:
        """What a unit stands for, in each group of a row of integers."""
        return self._scales.at(row * self.frame.size(self.node.weights.groups))

    def _count(self, rows: Term) -> Term:
        return rows

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Sets the node's flag if a square is infinite. A NaN only makes NaN of all that its slot is a part of."""
        f = self.f
        self._largest = f.variable(0.0, "float", self.lanes if self.format.is_float else 1)
        yield
        if self.node.overflow is not None:
            with f.when(_largest_lane(self._largest.get()).equals(math.inf)):
                f.store(f.constant(1, "i8"), self.frame.pointer(self.node.overflow))

    def _watch(self, squares: Register) -> None:
        self._largest.set(self.f.select(squares > self._largest.get(), squares, self._largest.get()))

    @contextlib.contextmanager
    def _slot(self, number: Register) -> Iterator[Register]:
        """Gives the place to convert the slot's taps to, and then completes it."""
        f, slot = self.f, self._slots.at(number * self.stride, "i8")
        filled = self.node.depth.extent * (1 if self.node.band else self.taps)
        used, padding = self.frame.size(filled), self.frame.size(self.depth - filled)
        if not self.format.is_float:
            yield self._floats
            self._clear(self._floats.at(used), padding, "i32")
            self._round(number, slot)
            return
        self._squares = f.variable(0.0, "float", self.lanes)
        yield slot
        self._watch(self._squares.get())
        for part in range(self.format.parts):
            self._clear(slot.at(self.part_stride * part, "i8").at(used, "i16"), padding, "i16")

    def _clear(self, place: Register, count: Register, kind: str) -> None:
        with self.f.loop(0, count, self.frame.target.lanes) as k:
            self.f.store(self.f.constant(0, kind, self.frame.target.lanes), place.at(k, kind))

    def _convert_tap(self, place: list[Term], start: Register, offset: Register) -> None:
        """A last vector runs over into what is written next."""
        frame, f, emit, dtype = self.frame, self.f, self.emit, self._source.dtype
        source = frame.pointer(self._source).at(emit.index(place[0]), kind_of(dtype))
        source = source if place[1] is True else f.select(emit(place[1]), source, self._zeros)

        def convert_vector() -> None:
            assert emit.lanes is not None
            k, count, mask = emit.lanes.first, emit.lanes.count, emit.lanes.active
            x = f.load(source.at(k, kind_of(dtype)), kind_of(dtype), count, mask)
            wide = x if dtype is FLOAT32 else cast(x, dtype, FLOAT32)
            if not self.format.is_float:
                tables = [f.load(frame.pointer(each).at(k), lanes=count, mask=mask) for each in self.node.balance]
                f.store(f.fma(wide, *tables) if tables else wide, start.at(offset + k))
                return
            self._squares.set(f.fma(wide, wide, self._squares.get()))
            parts = [x if dtype is BFLOAT16 else to_bfloat16(x, frame.target)]
            if self.format.parts > 1:
                parts.append(to_bfloat16(wide - cast(parts[0], BFLOAT16, FLOAT32), frame.target))
            for part, vector in enumerate(parts):
                f.store(vector, start.at(self.part_stride * part, "i8").at(offset + k, "i16"))

        emit.sweep(self.node.depth, 0, frame.size(self.node.depth.extent), self.lanes, convert_vector)

    def _round(self, row: Register, slot: Register) -> None:
        """Each group's largest magnitude becomes the format's peak."""
        f, weights, lanes = self.f, self.node.weights, max(self.frame.target.lanes, 16)
        size, rounder = self.frame.size(weights.group_size), ROUNDER + (0 if self.dot.left.is_signed else 128)
        with f.loop(0, self.frame.size(weights.groups)) as group:
            start, peaks = group * size, f.variable(TINY, "float", lanes)
            with f.loop(start, start + size, lanes) as k:
                peaks.set(larger(peaks.get(), magnitude(f.load(self._floats.at(k), lanes=lanes))))
            peak = _largest_lane(peaks.get())
            # This is infinite where the square would be, and never underflows, which is slow.
            self._watch(peak * 2.0**64)
            f.store(peak * (1 / self.format.activations.peak), self.scales(row).at(group))
            factor = f.binary("fdiv", self.format.activations.peak, peak)
            with f.loop(start, start + size, lanes) as k:
                rounded = f.fma(f.load(self._floats.at(k), lanes=lanes), factor, rounder)
                f.store(rounded.reinterpret("i32").resize("i8"), slot.at(k, "i8"))


class BandSlots(Slots):
    """One slot for each pixel of the padded images, from the first that a block reads. A tap is then a fixed number of
    slots from its row, and a tile's rows are the slots of neighbouring pixels, with a gap at the end of each line.
    """

    def __init__(self, emit: Emitter, node: MixedProduct, row: Expr, band: Band) -> None:
        super().__init__(emit, node, row)
        self._band = band
        _, self._height, self._width, *window = (each.extent if isinstance(each, Expr) else 1 for each in band)
        self._below, self._beside = window[0] - 1, window[1] - 1
        self._line = self._width + self._beside

    def allocate(self, rows: Term) -> None:
        super().allocate(rows)
        frame, f, steps = self.frame, self.f, self.depth // self.dot.step
        self._numbers, self._ends = frame.scratch(8 * rows), frame.scratch(8 * rows)
        self._offsets, entry = frame.scratch(8 * self.taps * steps), f.variable(0)
        with f.loop(0, frame.size(self._below + 1)) as i, f.loop(0, frame.size(self._beside + 1)) as j:
            tap = (i * frame.size(self._line) + j) * self.stride
            with f.loop(0, frame.size(steps)) as step:
                f.store(tap + super().offset(step), self._offsets.at(entry.get(), "i64"))
                entry.set(entry.get() + 1)

    def convert(self, first: Register, count: Register) -> None:
        f, line, below = self.f, self.frame.size(self._line), self.frame.size(self._below)
        origin = self._number_rows(first, count)
        span = self.number(count - 1) + self.frame.size(self._beside + 1)
        with self._watching(), f.loop(0, below + 1) as tap:
            # The pixels of each line of taps are those of the next too, unless the block is shorter than a line.
            start = origin + tap * line
            self._convert_pixels(origin, start, start + f.select(tap < below, f.minimum(span, line), span))

    def number(self, row: Register) -> Register:
        return self.f.load(self._numbers.at(row, "i64"), "i64")

    def tile_end(self, row: Register, count: Register) -> Register:
        return self.f.load(self._ends.at(row, "i64"), "i64")

    def offset(self, step: Register) -> Register:
        return self.f.load(self._offsets.at(step, "i64"), "i64")

    def _count(self, rows: Term) -> Term:
        lines, images = (rows // maximum(n, 1) + 2 for n in (self._width, self._width * self._height))
        return rows + lines * self._beside + images * self._below * self._line

    def _number_rows(self, first: Register, count: Register) -> Register:
        """Fills in each row's slot and each tile's end. Gives the pixel of slot 0, among all of the padded images."""
        f, size = self.f, self.frame.size
        height, width, beside, gap = map(size, (self._height, self._width, self._beside, self._below * self._line))
        lines = first // width
        x, y, slot = f.variable(first % width), f.variable(lines % height), f.variable(0)
        tile, limit = f.variable(0), f.variable(self.node.tile.rows)
        with f.loop(0, count) as row:
            is_new = slot.get() >= limit.get()
            tile.set(f.select(is_new, row, tile.get()))
            limit.set(f.select(is_new, slot.get() + self.node.tile.rows, limit.get()))
            f.store(slot.get(), self._numbers.at(row, "i64"))
            f.store(row + 1, self._ends.at(tile.get(), "i64"))
            for counter in (slot, x):
                counter.set(counter.get() + 1)
            with f.when(x.get().equals(width)):
                is_last = (y.get() + 1).equals(height)
                slot.set(slot.get() + beside + f.select(is_last, gap, 0))
                x.set(0)
                y.set(f.select(is_last, 0, y.get() + 1))
        return first + lines * beside + lines // height * gap

    def _convert_pixels(self, origin: Register, start: Register, end: Register) -> None:
        f, emit, size, band = self.f, self.emit, self.frame.size, self._band
        line, lines = size(self._line), size(self._height + self._below)

        def reaching(position: Register, own: Term, tap: Term, extent: Term) -> dict[Term, Register]:
            """A place in the output, and a tap of it that reads this position of the padded input."""
            place = f.minimum(position, size(extent - 1))
            return {own: place, tap: position - place}

        with f.loop(start // line, (end + line - 1) // line) as number:
            left, above = number * line, reaching(number % lines, band.y, band.tap_y, self._height)
            with emit.scope({band.image: number // lines, **above}):
                emit.hoist(self._place)
                with (
                    f.loop(f.maximum(start - left, 0), f.minimum(end - left, line)) as x,
                    emit.scope(reaching(x, band.x, band.tap_x, self._width)),
                    self._slot(left + x - origin) as slot,
                ):
                    self._convert_tap(self._place, slot, f.constant(0))


def to_bfloat16(x: Register, target: Target) -> Register:
    """The bits of the nearest. LLVM would call a library for each lane, where the CPU has no instruction for that."""
    if {"avx512bf16", "bf16"}.isdisjoint(target.needs):
        return cast(x, FLOAT32, BFLOAT16)
    return x.convert("fptrunc", "bfloat").convert("bitcast", "i16")


def _largest_lane(x: Register) -> Register:
    """Of floats that are not negative. Their bits have the same order, with NaN above all."""
    bits = x.reinterpret("i32")
    bits = x.function.call(f"llvm.vector.reduce.umax.{bits.mangled}", [bits], "i32") if x.lanes > 1 else bits
    return bits.reinterpret("float")
