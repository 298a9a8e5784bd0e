"""The kernels of `ByteFilter`, in which a dot of 16 bits adds up pairs of taps.

Bytes move only within each 128 bits of a vector, where every target shuffles them freely. Along a row, those bits hold
the window of one output, which colours that lie side by side share. Down the columns, they hold neighbouring outputs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from samewise.codegen.builder import BYTES, Register
from samewise.codegen.dots import PMADDWD
from samewise.codegen.emitter import Emitter
from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.ir.byte_filters import ByteFilter
from samewise.ir.dtypes import INT16, INT64
from samewise.ir.expr import Expr, Term, axes, variable
from samewise.ir.layout import stride_along
from samewise.ir.rewriting import loads, substitute
from samewise.ir.scalars import cast, clamp

# The bytes and the sums in 128 bits.
_WINDOW, _SUMS = 16, 4


def byte_filter_kernel(node: ByteFilter, context: Context) -> Kernel:
    return (_AlongRows if node.axis == 3 else _DownColumns)(node, Frame(context)).kernel()


class _Generator:
    def __init__(self, node: ByteFilter, frame: Frame) -> None:
        self.node, self.frame, self.f, self.emit = node, frame, frame.function, Emitter(frame)
        self.lanes, self.most_taps = frame.target.lanes, node.weights.shape[0] * node.BLOCK
        self.dot = next((dot for dot in frame.target.dots if dot.left is INT16), PMADDWD.emulated)
        self.start = clamp(frame.flattened(node.start), 0, cast(node.length, INT64))
        self.taps = self.f.minimum(self.emit(frame.flattened(node.taps)), frame.size(self.most_taps))
        self.bits = self.emit(frame.flattened(node.bits))
        self.half = self.f.binary("lshr", self.f.binary("shl", 1, self.bits), 1)

    def weights_at(self, output: Register, tap: Register) -> Register:
        node = self.node
        block = tap // node.BLOCK * self.frame.size(node.weights.shape[1]) + output
        return self.frame.pointer(node.weights).at(block * node.BLOCK + tap % node.BLOCK, "i16")

    def widened(self, vector: Register, picks: Sequence[int]) -> Register:
        """Those bytes, each with a zero above it."""
        zeros = self.f.constant(0, "i8", vector.lanes)
        return self.f.shuffle(vector, zeros, [each for k in picks for each in (k, vector.lanes)]).reinterpret("i16")

    def narrowed(self, sums: Sequence[Register]) -> Register:
        """Their bytes. Each 128 bits come from those same bits of four of `sums`, which are repeated if fewer."""
        f = self.f
        vectors = [f.binary("ashr", each + self.half, self.bits) for each in sums] * max(4 // len(sums), 1)
        for kind, low, high in (("i16", INT16.lowest, INT16.highest), ("i8", 0, 255)):
            lanes, run = vectors[0].lanes, _WINDOW // BYTES[vectors[0].kind]
            picks = [start + side + k for start in range(0, lanes, run) for side in (0, lanes) for k in range(run)]
            pairs = (f.shuffle(a, b, picks) for a, b in zip(vectors[::2], vectors[1::2], strict=True))
            vectors = [f.minimum(f.maximum(pair, low), high).resize(kind) for pair in pairs]
        return _joined(vectors)


class _DownColumns(_Generator):
    def kernel(self) -> Kernel:
        node, frame, f, emit = self.node, self.frame, self.f, self.emit
        (*outer, column), counts = axes(node.output.shape), node.output.shape[:-1]
        along = column if isinstance(column, Expr) else variable(2)
        with frame.tasks(counts) as place, emit.scope(dict(zip(outer, place, strict=True))):
            start = emit(self.start)

            def store() -> None:
                emit.store(node.output, frame.address(node.output, (*outer, column)), self._results(place[-1], start))

            if column is along:
                emit.sweep(along, 0, frame.size(along.extent), _SUMS * self.lanes, store, may_repeat=True)
            else:
                with emit.scope(lanes=emit.vector_at(along, f.constant(0), 1)):
                    store()
        return frame.finish("filter", node, math.prod(counts), node.output.size * (4 + self.most_taps) // 32)

    def _results(self, output: Register, start: Register) -> Register:
        """For four vectors of sums, or at a short row for one."""
        f, emit, lanes = self.f, self.emit, self.lanes
        assert emit.lanes is not None
        count, source = emit.lanes.count, self.frame.flattened(self.node.source)
        sums = [f.variable(0, "i32", lanes) for _ in range(count // lanes)]
        columns = [
            [(lane // _SUMS * len(sums) + j) * _SUMS + lane % _SUMS for lane in range(lanes)] for j in range(len(sums))
        ]
        with f.loop(0, self.taps, 2) as tap:
            rows = []
            for k in range(2):
                row = f.minimum(start + tap + k, self.frame.size(self.node.length - 1))
                with emit.scope({self.node.source_axes[2]: row}):
                    rows.append(f.like(emit(source), "i8", count))
            weights = f.like(f.load(self.weights_at(output, tap), "i32"), "i32", lanes).reinterpret("i16")
            for total, own in zip(sums, columns, strict=True):
                pairs = self.widened(_joined(rows), [each + side for each in own for side in (0, count)])
                total.set(self.dot.add(total.get(), pairs, weights))
        results = self.narrowed([total.get() for total in sums])
        run = _SUMS * len(sums)
        return f.shuffle(results, results, [k // run * _WINDOW + k % run for k in range(count)])


class _AlongRows(_Generator):
    """A task has a row for each 128 bits. It first copies them, so that a window may run past their end."""

    def __init__(self, node: ByteFilter, frame: Frame) -> None:
        super().__init__(node, frame)
        channels, self.rows = node.output.shape[1], self.lanes // _SUMS
        self.colours = next((n for n in range(2, _SUMS + 1) if n == channels and self._lie_together(n)), 1)
        # The pairs of taps of each colour that one dot takes.
        self.pairs = _SUMS // self.colours

    def _line(self, colours: int) -> tuple[Term, Term]:
        """A variable that counts through a row of so many colours, and the byte there."""
        _, channel, _, column = self.node.source_axes
        along = variable(self.node.length * colours)
        values = {column: along // colours, **({channel: along % colours} if colours > 1 else {})}
        return along, self.frame.flattened(substitute(self.node.source, values))

    def _lie_together(self, colours: int) -> bool:
        along, byte = self._line(colours)
        return all(stride_along(each.args[1], along) in (0, 1) for each in loads(byte))

    def kernel(self) -> Kernel:
        node, frame, f, emit, colours = self.node, self.frame, self.f, self.emit, self.colours
        images, channels, height, outputs = node.output.shape
        image, channel, row, column = axes(node.output.shape)
        pitch = ((node.length + self.most_taps) * colours + _WINDOW + 63) // 64 * 64
        lines = [frame.scratch(pitch) for _ in range(self.rows)]
        offsets = frame.scratch(8 * (outputs + max(self.lanes, node.GROUP)))
        self._fill(offsets, column, self.start * colours, self.lanes)
        f.store(f.constant(0, "i64", node.GROUP), offsets.at(frame.size(outputs), "i64"))
        counts = [images, channels // colours, (height + self.rows - 1) // self.rows]
        with frame.tasks(counts) as (member, plane, band), emit.scope({image: member, channel: plane}):
            targets = []
            for k, line in enumerate(lines):
                # The last band repeats the last row.
                with emit.scope({row: f.minimum(band * self.rows + k, frame.size(height - 1))}):
                    self._fill(line, *self._line(colours), _SUMS * self.lanes)
                    place = emit.pointer(node.output, frame.address(node.output, (image, channel, row, 0)))
                    targets += [place.at(c * frame.size(height * outputs), "i8") for c in range(colours)]
            with f.loop(0, frame.size(outputs), node.GROUP) as first:
                self._store(self._results(self._sums(lines, offsets, first)), targets, first)
        cycles = images * channels * height * (node.length // 16 + outputs * (1 + self.most_taps // 16))
        return frame.finish("filter", node, math.prod(counts), cycles)

    def _fill(self, scratch: Register, along: Term, value: Term, count: int) -> None:
        """A last vector of the target's lanes may be stored whole."""
        f, emit = self.f, self.emit

        def store() -> None:
            vector, lanes = emit(value), emit.lanes
            place = scratch.at(lanes.first if lanes else 0, vector.kind)
            f.store(f.like(vector, vector.kind, lanes.count if lanes else 1), place)

        if isinstance(along, Expr):
            emit.sweep(along, 0, self.frame.size(along.extent), count, store, may_repeat=True)
        else:
            store()

    def _sums(self, lines: Sequence[Register], offsets: Register, first: Register) -> list[Register]:
        """A vector for each output of a group. Its lanes are by row, then by colour, then by pair of taps."""
        node, f, lanes, pairs = self.node, self.f, self.lanes, self.pairs
        sums = [f.variable(0, "i32", lanes) for _ in range(node.GROUP)]
        starts = [f.load(offsets.at(first + j, "i64"), "i64") for j in range(node.GROUP)]
        # A window holds four taps of four colours.
        step = max(2 * pairs, _WINDOW // _SUMS)
        with f.loop(0, self.taps, step) as tap:
            weights = self.weights_at(first, tap)
            # LLVM would keep a pointer for each row and output, and run out of registers. It cannot see through this.
            moved = [f.invoke('asm "", "=r,0"', [line.at(tap * self.colours, "i8")], "ptr") for line in lines]
            for j, (total, start) in enumerate(zip(sums, starts, strict=True)):
                windows = _joined([f.load(line.at(start, "i8"), "i8", _WINDOW) for line in moved])
                for k in range(0, step, 2 * pairs):
                    own = f.load(weights.at(j * node.BLOCK + k, "i16"), "i32", pairs)
                    own = f.like(own, "i32", lanes) if pairs == 1 else _joined([own] * (lanes // pairs))
                    total.set(self.dot.add(total.get(), self.widened(windows, self._picks(k)), own.reinterpret("i16")))
        return [total.get() for total in sums]

    def _picks(self, tap: int) -> list[int]:
        """The bytes of the windows that the dot from that tap on takes."""
        places = ((row, *divmod(lane, self.pairs)) for row in range(self.rows) for lane in range(_SUMS))
        return [
            row * _WINDOW + (tap + 2 * pair + k) * self.colours + colour for row, colour, pair in places for k in (0, 1)
        ]

    def _results(self, sums: list[Register]) -> list[Register]:
        """The bytes of a group, for each row and colour."""
        f, lanes = self.f, self.lanes
        evens = [lane // _SUMS * _SUMS + lane % 2 * 2 + lane // 2 % 2 * lanes for lane in range(lanes)]
        for _ in range(self.pairs.bit_length() - 1):
            # Neighbours are added up, and each row's 128 bits then serve twice the outputs.
            halves = zip(sums[::2], sums[1::2], strict=True)
            sums = [f.shuffle(a, b, evens) + f.shuffle(a, b, [pick + 1 for pick in evens]) for a, b in halves]
        narrow = self.narrowed(sums)
        places = (divmod(j * _SUMS // self.pairs, _WINDOW) for j in range(self.node.GROUP))
        firsts = [vector * self.rows * _WINDOW + byte for vector, byte in places]
        within = (row * _WINDOW + colour for row in range(self.rows) for colour in range(self.colours))
        return [f.shuffle(narrow, narrow, [first + each for first in firsts]) for each in within]

    def _store(self, results: Sequence[Register], targets: Sequence[Register], first: Register) -> None:
        f, group = self.f, self.node.GROUP
        left = self.frame.size(self.node.output.shape[-1]) - first
        for is_whole in (True, False):
            with f.when(left >= group if is_whole else left < group):
                mask = None if is_whole else f.first_lanes(left, group)
                for result, target in zip(results, targets, strict=True):
                    f.store(result, target.at(first, "i8"), mask)


def _joined(vectors: Sequence[Register]) -> Register:
    if len(vectors) == 1:
        return vectors[0]
    low, high = _joined(vectors[: len(vectors) // 2]), _joined(vectors[len(vectors) // 2 :])
    return low.function.shuffle(low, high, range(2 * low.lanes))
