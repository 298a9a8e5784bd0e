"""The kernel of `MixedAttention`: that of `Attention`, with both products on AMX's tiles.

A tile of queries is as wide as a square of sums. Keys, and values transposed, are the left operands, and are converted
once for all the queries of a task. Queries and their weights are the right ones, with two rows joined in each word.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from samewise.codegen import amx
from samewise.codegen.builder import Operand, Register
from samewise.codegen.emitter import Lanes
from samewise.codegen.kernel import THREADS, Context, Frame, Kernel
from samewise.cpu.kernels.attention import KEYS, MOST_TILES, AttentionGenerator
from samewise.cpu.kernels.mixed_rows import to_bfloat16
from samewise.cpu.kernels.tiles import even_part
from samewise.cpu.kernels.transposing import transpose_square
from samewise.cpu.kernels.words import anywhere
from samewise.ir.expr import Expr, Term, variable
from samewise.ir.mixed import MixedAttention
from samewise.ir.scalars import clamp

# The elements of a tile's row.
_STEP = amx.ROW_BYTES // 2
# Each task converts the keys and values again.
_TASKS_PER_THREAD = 2


def mixed_attention_kernel(node: MixedAttention, context: Context) -> Kernel:
    return _Generator(node, Frame(context)).kernel()


class _Generator(AttentionGenerator):
    node: MixedAttention

    KIND, HAS_LONG_BLOCKS = "mixed_attention", False

    def __init__(self, node: MixedAttention, frame: Frame) -> None:
        super().__init__(node, frame)
        assert self.width == amx.SIDE and KEYS % amx.SIDE == 0
        self.unit = amx.tiles_for(self.f, frame.target.dot_for(node.format))
        self.depth = (node.depth.extent + _STEP - 1) // _STEP * _STEP
        self.query_words = frame.scratch(self.block * self.depth * self.width * 2)
        self.keys = frame.scratch(KEYS * self.depth * 2)
        self.values = frame.scratch((self.channels + amx.SIDE) * KEYS * 2)
        self.sums = self.f.stack(4 * amx.SIDE * self.width)

    def _choose_block(self) -> Term:
        return even_part(self.tiles, clamp(self.tiles * self.batches // (THREADS * _TASKS_PER_THREAD), 1, MOST_TILES))

    @contextlib.contextmanager
    def _each_task(self, counts: list[Term]) -> Iterator[Register]:
        with self.unit.configured(), super()._each_task(counts) as block:
            yield block

    def _begin(self) -> None:
        super()._begin()
        size = self.frame.size
        self._join_rows(self.queries, size(self.node.depth.extent), size(self.depth), self._own_query_words())

    def _own_query_words(self) -> Register:
        size = self.frame.size
        return self.query_words.at(self.first // self.width % size(self.block) * size(self.depth * self.width), "i16")

    def _matrix(self, operand: Term, along: Term, start: Register, keys: Register) -> tuple[Register, ...]:
        """Converts a block of keys or of values, and gives its place, the bytes between its rows, and its extent."""
        frame, f, emit, lanes, formula = self.frame, self.f, self.emit, self.lanes, self.frame.flattened(operand)
        is_key = along is self.node.depth
        extent = self.node.depth.extent if is_key else self.channels

        def vector(key: Register, first: Register) -> Register:
            active = None if extent % _STEP == 0 else f.first_lanes(frame.size(extent) - first, lanes)
            own = Lanes(along if isinstance(along, Expr) else variable(2), first, lanes, active)
            with emit.scope({self.node.position: start + key}), emit.scope(lanes=own):
                return f.like(emit(formula), "float", lanes)

        if not is_key:
            self._transpose_values(vector, keys)
            return self.values, f.constant(2 * KEYS), frame.size(extent)
        depth = frame.size(self.depth)
        with f.loop(0, keys) as k, f.loop(0, depth, lanes) as d:
            f.store(to_bfloat16(vector(k, d), frame.target), self.keys.at(k * depth + d, "i16"))
        return self.keys, depth * 2, depth

    def _transpose_values(self, vector: Callable[[Register, Register], Register], keys: Register) -> None:
        """A row for each channel, padded with zeros to whole steps."""
        f, lanes = self.f, self.lanes
        with f.loop(0, keys, _STEP) as first, f.loop(0, self.frame.size(self.channels), lanes) as c:
            with f.loop(0, _STEP, 2) as k:
                pair = (f.select((n := first + k + i) < keys, vector(f.minimum(n, keys - 1), c), 0.0) for i in (0, 1))
                f.store(self._words(*pair), self.square.at(k * lanes, "i16"))
            transpose_square(self.square, lanes, self.values.at(c * KEYS + first, "i16"), KEYS // 2, lanes, "float")

    def _score(self, keys: Register, matrix: Register, stride: Register, depth: Register) -> None:
        queries = self._own_query_words()
        with self.f.loop(0, keys, amx.SIDE) as k:
            self._multiply(matrix.at(k * stride, "i8"), stride, queries, depth, self.scores.at(k * self.width))

    def _add_values(self, keys: Register, matrix: Register, stride: Register, channels: Register) -> None:
        f, width = self.f, self.width
        padded, decay = (keys + (_STEP - 1)) & -_STEP, f.load(self.decay, lanes=width)
        self._join_rows(self.scores, keys, padded, self.scores)
        with f.loop(0, channels, amx.SIDE) as first:
            self._multiply(matrix.at(first * stride, "i8"), stride, self.scores, padded, self.sums)
            with f.loop(0, f.minimum(channels - first, amx.SIDE)) as c:
                place = self.totals.at((first + c) * width)
                f.store(f.fma(f.load(place, lanes=width), decay, f.load(self.sums.at(c * width), lanes=width)), place)

    def _finish(self) -> None:
        """Zero times a value that is not finite, or a value that rounds to infinity, may differ from eager."""
        f, zeros = self.f, self.f.variable(0.0, "float", self.width)
        with f.loop(0, self.frame.size(self.channels)) as c:
            zeros.set(f.fma(f.load(self.totals.at(c * self.width), lanes=self.width), 0.0, zeros.get()))
        with f.when(anywhere(f.compare("uno", zeros.get(), zeros.get()))):
            f.store(f.constant(1, "i8"), self.frame.pointer(self.node.overflow))
        super()._finish()

    def _multiply(self, left: Register, stride: Operand, words: Register, depth: Register, sums: Register) -> None:
        self.unit.clear_square()
        with self.f.loop(0, depth, _STEP) as k:
            self.unit.add_to_square(left.at(k, "i16"), stride, words.at(k * self.width, "i16"))
        self.unit.store_square(sums)

    def _join_rows(self, rows: Register, count: Register, padded: Register, words: Register) -> None:
        """That many rows of floats, and zeros after them, as a right operand. It may take their place."""
        f, width = self.f, self.width
        with f.loop(0, padded, 2) as k:
            places = (f.select(k + i < count, rows.at((k + i) * width), f.zeros(4 * width)) for i in (0, 1))
            f.store(self._words(*(f.load(place, lanes=width) for place in places)), words.at(k * width, "i16"))

    def _words(self, low: Register, high: Register) -> Register:
        low, high = (to_bfloat16(each, self.frame.target) for each in (low, high))
        return self.f.shuffle(low, high, [k // 2 + k % 2 * low.lanes for k in range(2 * low.lanes)])
