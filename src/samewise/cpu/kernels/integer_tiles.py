"""The inner loops of a product in a lower format: rounding a tile's rows, and multiplying them a group at a time.

A packed tile is its groups in turn. Each has a scale for each row, and then its chunks, each with all the rows. A
chunk is vectors of 32 bytes, whose first halves have four elements of as many rows as fit, and second halves the rest.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from samewise.codegen.builder import Register, Variable
from samewise.codegen.instructions import kind_of
from samewise.codegen.kernel import Frame
from samewise.cpu.kernels.tiles import Prefetch, prefetch_near
from samewise.cpu.kernels.words import ROUNDER, Words, anywhere, larger
from samewise.ir.formats import CHUNK, TINY, Format
from samewise.ir.tiled import IntegerWeights, Tile

VECTOR_BYTES = 4 * CHUNK

Combine = Callable[[Register, Register], Register]


class Panel(NamedTuple):
    """Pointers into `IntegerWeights`."""

    integers: Register
    scales: Register
    starts: Register | None


class IntegerTiles:
    """Emits the work on tiles of one shape and format. `overflow` is a flag, set where a row's norm is infinite."""

    def __init__(self, frame: Frame, tile: Tile, weights: IntegerWeights, overflow: Register) -> None:
        self.frame, self.f, self.tile, self.weights, self._overflow = frame, frame.function, tile, weights, overflow
        self.format: Format = weights.format
        self.dot, self.lanes = frame.target.dot_for(self.format), frame.target.lanes
        self.width, self.groups, self.size = tile.vectors * self.lanes, weights.groups, weights.group_size
        self._words, self._rows_per_vector = Words(frame, self.format), 4 // self.dot.left.itemsize
        self.steps_per_chunk = CHUNK // self.dot.products_per_word
        self._chunk_bytes = -(-tile.rows // self._rows_per_vector) * VECTOR_BYTES
        self._group_bytes = VECTOR_BYTES + self.size // CHUNK * self._chunk_bytes
        self.tile_bytes = self.groups * self._group_bytes
        self.round_bytes = CHUNK * self.width * self.format.weights.bits // 8
        self.weight_group_bytes = self.size // CHUNK * self.round_bytes

    def pack(self, rows: Sequence[Register], packed: Register) -> None:
        """Rounds rows of floats, which are padded with zeros to whole groups."""
        frame, f, size = self.frame, self.f, self.frame.size(self.size)
        with f.loop(0, frame.size(self.groups)) as group:
            sources, place = [row.at(group * size) for row in rows], self._group_at(packed, group)
            steps = self._steps(sources, size)
            f.store(steps, place)
            inverses = f.binary("fdiv", 1.0, steps)
            factors = [f.like(f.lane(inverses, i), "float", CHUNK) for i in range(len(rows))]
            with f.loop(0, size, CHUNK) as k:
                chunk = place.at(k * (self._chunk_bytes // CHUNK) + VECTOR_BYTES, "i8")
                values = [f.load(source.at(k), lanes=CHUNK) for source in sources]
                for i, vector in enumerate(self._rounded(values, factors)):
                    f.store(vector, chunk.at(i * VECTOR_BYTES, "i8"))

    def panel(self, number: Register) -> Panel:
        """The first group of that panel."""
        pointer, weights = self.frame.pointer, self.weights
        starts = None if weights.starts is None else pointer(weights.starts)
        start = Panel(pointer(weights.integers), pointer(weights.scales), starts)
        return self.moved(start, number * self.frame.size(self.groups))

    def moved(self, panel: Panel, groups: Register) -> Panel:
        integers = panel.integers.at(groups * self.frame.size(self.weight_group_bytes), "i8")
        starts = None if panel.starts is None else panel.starts.at(groups * self.width)
        return Panel(integers, panel.scales.at(groups * self.width), starts)

    def add_group(
        self,
        height: int,
        packed: Register,
        panel: Panel,
        group: Register,
        sums: Register,
        prefetch: Prefetch | None,
        beside: Sequence[Panel] = (),
    ) -> None:
        """Adds one group's products to the floats at `sums`. The first group starts them from zero.

        Only a single row may have more panels `beside` the first. Their sums follow one another.
        """
        f, panels = self.f, (panel, *beside)
        rows, owns = self._group_at(packed, group), [self.moved(each, group) for each in panels]
        tiles = [self._accumulators(height, rows, own) for own in owns]
        with f.loop(0, self.frame.size(self.size // CHUNK)) as k:
            integers = [own.integers.at(k * self.round_bytes, "i8") for own in owns]
            if prefetch is not None:
                prefetch.fetch()
                prefetch_near(integers[0], self.round_bytes, height)
            self._add_chunk(self._chunk_at(rows, k), list(zip(integers, tiles, strict=True)))
        earlier = f.select(group.equals(0), self._zeros(), sums)
        for n, i in itertools.product(range(len(panels)), range(height)):
            scale = f.load(rows.at(i))
            for j, cell in enumerate(tiles[n][i]):
                total = self._words.as_floats(cell.get()) * f.load(owns[n].scales.at(j * self.lanes), lanes=self.lanes)
                offset = (n + i) * self.width + j * self.lanes
                f.store(f.fma(total, scale, f.load(earlier.at(offset), lanes=self.lanes)), sums.at(offset))

    def _add_chunk(self, chunk: Register, tiles: Sequence[tuple[Register, list[list[Variable]]]]) -> None:
        """`tiles` has the chunk's weights and the sums, for each panel."""
        for step, (integers, cells) in itertools.product(range(self.steps_per_chunk), tiles):
            right = self.load_weights(integers, step)
            for i, row in enumerate(cells):
                left = self._broadcast(chunk, i, step)
                for cell, vector in zip(row, right, strict=True):
                    cell.set(self.dot.add(cell.get(), left, vector))

    def _group_at(self, packed: Register, group: Register) -> Register:
        return packed.at(group * self.frame.size(self._group_bytes), "i8")

    def _chunk_at(self, head: Register, number: Register) -> Register:
        return head.at(number * self._chunk_bytes + VECTOR_BYTES, "i8")

    def _zeros(self) -> Register:
        return self.f.zeros(4 * self.tile.rows * self.width)

    def _steps(self, rows: Sequence[Register], size: Register) -> Register:
        """What a unit stands for in a group, with a lane for each row. It is NaN if the row has one."""
        f, (_, peak, norm) = self.f, self.format.activations
        cells = [f.variable(0.0, "float", CHUNK) for _ in rows]
        with f.loop(0, size, CHUNK) as k:
            for cell, row in zip(cells, rows, strict=True):
                x = f.load(row.at(k), lanes=CHUNK)
                cell.set(f.fma(x, x, cell.get()))
        squares, add = [cell.get() for cell in cells], Register.__add__
        total = _across_lanes(squares, add, add if self.format.strands == 1 else larger)
        is_infinite = total.equals(math.inf)
        with f.when(anywhere(is_infinite)):
            f.store(f.constant(1, "i8"), self._overflow)
        bound = total * norm**-2
        if peak < norm:
            # A lane's sum is at least its largest square.
            bound = larger(bound, _across_lanes(squares, larger, larger) * peak**-2)
        return f.intrinsic("sqrt", bound + TINY)

    def _rounded(self, rows: list[Register], factors: Sequence[Register]) -> list[Register]:
        """The vectors of a chunk."""
        f, left = self.f, self.dot.left
        rounder = ROUNDER + self._words.offset
        pairs = zip(rows, factors, strict=True)
        vectors = [f.fma(x, factor, rounder) for x, factor in pairs]
        if left.is_float:
            return [each - rounder for each in vectors]
        vectors = [each.reinterpret("i32") for each in vectors]
        while vectors[0].kind != kind_of(left):
            vectors = [_narrowed(vectors[i], vectors[min(i + 1, len(vectors) - 1)]) for i in range(0, len(vectors), 2)]
        return vectors

    def _broadcast(self, chunk: Register, row: int, step: int) -> Register:
        """A word of that row, in every lane."""
        (vector, member), (half, rest) = divmod(row, self._rows_per_vector), divmod(step * self._words.length, 4)
        offset = vector * VECTOR_BYTES + half * VECTOR_BYTES // 2 + (4 * member + rest) * self.dot.left.itemsize
        return self._words.broadcast(chunk.at(offset, "i8")).reinterpret(kind_of(self.dot.left))

    def _accumulators(self, height: int, head: Register, panel: Panel) -> list[list[Variable]]:
        f, kind, lanes = self.f, kind_of(self.dot.sum), self.lanes * 32 // self.dot.sum.bits
        starts = [
            f.constant(0, kind, lanes) if panel.starts is None else f.load(panel.starts.at(j), kind, lanes)
            for j in range(0, self.width, self.lanes)
        ]
        return [[f.variable(start) for start in starts] for _ in range(height)]

    def load_weights(self, chunk: Register, step: int) -> list[Register]:
        """The vectors of one step, widened to what the dot takes."""
        place = chunk.at(step * self.round_bytes // self.steps_per_chunk, "i8")
        f, right, bits = self.f, self.dot.right, self.format.weights.bits
        count, stored = self.lanes * self.dot.products_per_word, f"i{max(bits, 8)}"
        starts = range(0, count * self.tile.vectors // (2 if bits == 4 else 1), count)
        vectors = [f.load(place.at(start, stored), stored, count).resize(f"i{right.bits}") for start in starts]
        if bits == 4:
            low = [f.binary("ashr", f.binary("shl", each, right.bits - 4), right.bits - 4) for each in vectors]
            vectors = [*low, *(f.binary("ashr", each, 4) for each in vectors)]
        return [each.convert("sitofp", "float") if right.is_float else each for each in vectors]


def _narrowed(a: Register, b: Register) -> Register:
    """Two vectors as one of narrower lanes, in the order in which x86 packs them: a half of each in turn."""
    kind, n = f"i{int(a.kind[1:]) // 2}", a.lanes
    picks = [first + k for first in (0, 2 * n, n, 3 * n) for k in range(0, n, 2)]
    return a.function.shuffle(a.reinterpret(kind), b.reinterpret(kind), picks)


def _across_lanes(vectors: Sequence[Register], within: Combine, between: Combine) -> Register:
    """Reduces each of up to eight vectors of eight to a lane: first `within` each strand, then `between` the two."""
    f = vectors[0].function

    def merge(combine: Combine, a: Register, b: Register, picks: Sequence[int], distance: int) -> Register:
        return combine(f.shuffle(a, b, picks), f.shuffle(a, b, [pick + distance for pick in picks]))

    rows = [*vectors, *[vectors[-1]] * (CHUNK - len(vectors))]
    # These are the shuffles that x86 does in one instruction.
    halves, neighbours = (0, 1, 2, 3, 8, 9, 10, 11), (0, 2, 8, 10, 4, 6, 12, 14)
    fours = [merge(within, rows[i], rows[i + 4], halves, 4) for i in range(4)]
    twos = [merge(within, fours[i], fours[i + 1], neighbours, 1) for i in (0, 2)]
    return merge(between, twos[0], twos[1], neighbours, 1)
