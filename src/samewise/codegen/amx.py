"""AMX's eight tile registers, and their emulation in memory.

Every tile has one shape, the largest: 16 rows of 64 bytes. A row of the left operand has 64 bytes of a row's depth. A
row of the right one has four bytes of depth for each of 16 columns.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from samewise.codegen.builder import Function, Operand, Register
from samewise.codegen.dots import Dot
from samewise.codegen.instructions import kind_of

ROWS, ROW_BYTES = 16, 64
TILE_BYTES, _TILES = ROWS * ROW_BYTES, 8
# A square of sums is two tiles by two, so that each operand that is loaded serves two products.
SIDE = 2 * ROWS
# The first tile of each operand. The four before them hold the square.
_LEFT, _RIGHT = 4, 6
# The palette, then the bytes of a row for each of 16 tiles, then their rows. What is unused must be zero.
_CONFIGURATION = bytes([1]).ljust(16, b"\0") + bytes([ROW_BYTES, 0] * _TILES).ljust(32, b"\0")
_CONFIGURATION += bytes([ROWS] * _TILES).ljust(16, b"\0")


class Tiles:
    """Emits the instructions, on tiles that are named by number. Strides are in bytes."""

    def __init__(self, f: Function, dot: Dot) -> None:
        self.f, self.dot = f, dot

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        """Leaves the thread with the shapes that it had. PyTorch remembers which it has set on each thread, and an
        instruction faults without them. Tiles that are not released make each switch of threads slow.
        """
        f, escaped = self.f, "".join(f"\\{byte:02X}" for byte in _CONFIGURATION)
        f.declarations[f'@shapes = private constant [64 x i8] c"{escaped}", align 64'] = None
        f.call("llvm.x86.sttilecfg", [earlier := f.stack(len(_CONFIGURATION))])
        f.call("llvm.x86.ldtilecfg", [Register(f, "@shapes", "ptr")])
        yield
        f.call("llvm.x86.tilerelease", [])
        with f.when(f.load(earlier, "i8") > 0):
            f.call("llvm.x86.ldtilecfg", [earlier])

    def clear_square(self) -> None:
        for tile in range(_LEFT):
            self.zero(tile)

    def add_to_square(
        self, left: Register | None, stride: Operand, right: Register | None, is_tall: Register | None = None
    ) -> None:
        """One step of the depth. `right` has rows of `SIDE` words, and an operand that is None is the last step's.

        Tiles are not renamed, so each is loaded as late as can be: when the products that read it have started.
        """
        for i in self._halves(is_tall):
            if left is not None:
                self.load(_LEFT + i, left.at(stride * (i * ROWS), "i8"), stride)
            for j in range(2):
                if right is not None and i == 0:
                    self.load(_RIGHT + j, right.at(j * ROWS), 4 * SIDE)
                self.add_product(2 * i + j, _LEFT + i, _RIGHT + j)

    def store_square(self, sums: Register, is_tall: Register | None = None) -> None:
        for i in self._halves(is_tall):
            for j in range(2):
                self.store(2 * i + j, sums.at((i * SIDE + j) * ROWS), 4 * SIDE)

    def _halves(self, is_tall: Register | None) -> Iterator[int]:
        """The lower half of a square is left out unless it `is_tall`."""
        yield 0
        with contextlib.nullcontext() if is_tall is None else self.f.when(is_tall):
            yield 1

    def zero(self, tile: int) -> None:
        self.f.call("llvm.x86.tilezero", self._named(tile))

    def load(self, tile: int, place: Register, stride: Operand) -> None:
        self.f.call("llvm.x86.tileloadd64", [*self._named(tile), place, self.f.like(stride, "i64")])

    def store(self, tile: int, place: Register, stride: Operand) -> None:
        self.f.call("llvm.x86.tilestored64", [*self._named(tile), place, self.f.like(stride, "i64")])

    def add_product(self, sums: int, left: int, right: int) -> None:
        assert self.dot.intrinsic is not None
        self.f.call(self.dot.intrinsic, self._named(sums, left, right))

    def _named(self, *tiles: int) -> list[Register]:
        return [self.f.constant(tile, "i8") for tile in tiles]


class _EmulatedTiles(Tiles):
    def __init__(self, f: Function, dot: Dot) -> None:
        super().__init__(f, dot)
        self._memory = f.stack(_TILES * TILE_BYTES)

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        yield

    def zero(self, tile: int) -> None:
        self.load(tile, self.f.zeros(ROW_BYTES), 0)

    def load(self, tile: int, place: Register, stride: Operand) -> None:
        with self.f.loop(0, ROWS) as i:
            self.f.store(self.f.load(place.at(i * stride, "i8"), "i8", ROW_BYTES), self._row(tile, i))

    def store(self, tile: int, place: Register, stride: Operand) -> None:
        with self.f.loop(0, ROWS) as i:
            self.f.store(self.f.load(self._row(tile, i), "i8", ROW_BYTES), place.at(i * stride, "i8"))

    def add_product(self, sums: int, left: int, right: int) -> None:
        f, dot, words = self.f, self.dot, ROW_BYTES // 4
        with f.loop(0, ROWS) as i:
            total = f.variable(f.load(self._row(sums, i), kind_of(dot.sum), words))
            with f.loop(0, words) as k:
                a = f.like(f.load(self._row(left, i).at(k), "i32"), "i32", words).reinterpret(kind_of(dot.left))
                total.set(dot.add(total.get(), a, f.load(self._row(right, k), kind_of(dot.right), a.lanes)))
            f.store(total.get(), self._row(sums, i))

    def _row(self, tile: int, row: Register) -> Register:
        return self._memory.at(row * ROW_BYTES + tile * TILE_BYTES, "i8")


def tiles_for(f: Function, dot: Dot) -> Tiles:
    return _EmulatedTiles(f, dot) if dot.intrinsic is None else Tiles(f, dot)
