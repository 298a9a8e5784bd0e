"""The kernel of `IntegerAttention`: that of `Attention`, with both products in integers.

The keys and values come rounded. A query is rounded once, and its weights for each block of keys, after each has been
multiplied by its value's peak. The lanes hold queries, so no scale has to be found across them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from samewise.codegen.builder import Register, Variable
from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.cpu.kernels.attention import KEYS, AttentionGenerator
from samewise.cpu.kernels.words import Words, anywhere, larger, magnitude
from samewise.ir.dtypes import FLOAT32
from samewise.ir.expr import Expr, Term
from samewise.ir.formats import TINY
from samewise.ir.integer_layers import IntegerAttention, before_rounding
from samewise.ir.scalars import cast, sqrt


def integer_attention_kernel(node: IntegerAttention, context: Context) -> Kernel:
    return _Generator(node, Frame(context)).kernel()


class _Generator(AttentionGenerator):
    node: IntegerAttention

    # Each query also has its unit, and the sums that its scores start from.
    KIND, OWN_ROWS, HAS_LONG_BLOCKS = "integer_attention", 2, False

    def __init__(self, node: IntegerAttention, frame: Frame) -> None:
        super().__init__(node, frame)
        self.words, self.format = Words(frame, node.format), node.format
        self.units = self.f.stack(4 * self.width)
        self.columns = range(0, self.width, self.lanes)

    def _begin(self) -> None:
        super()._begin()
        f, words, (_, peak, norm), extent = self.f, self.words, self.format.weights, self.node.depth.extent
        depth = self.frame.size(extent)
        # The last word runs over into the totals, which are zero.
        with f.loop(0, self.width, self.lanes) as j:
            queries = self.queries.at(j)
            squares, pairs = self._measure(depth, lambda d: self._row(queries, d), lambda x: x * x, magnitude)
            limit = self.emit(before_rounding(norm, sqrt(cast(extent, FLOAT32)) / 2))
            unit = larger(f.intrinsic("sqrt", squares + TINY) / limit, pairs * (1 / peak))
            f.store(f.select(unit < math.inf, unit, math.nan), self.own.at(j))
            self._round(queries, depth, unit)
            start = f.variable(words.zeros())
            with f.loop(0, (depth + (words.length - 1)) // words.length) as k:
                start.set(words.without_offset(start.get(), self._row(queries, k)))
            f.store(start.get(), self.own.at(j + self.width))

    def _matrix(self, operand: Term, along: Term, start: Register, keys: Register) -> tuple[Register, ...]:
        """Where the block starts, the bytes of each of its rows, and its first position."""
        load, tensor = self.frame.flattened(operand), operand.detail
        with self.emit.scope({self.node.position: start}):
            matrix = self.emit.pointer(load.detail, load.args[1])
        return matrix, self.frame.size(tensor.shape[-1] * tensor.dtype.itemsize), start

    def _score(self, keys: Register, matrix: Register, stride: Register, start: Register) -> None:
        f, words, zeros = self.f, self.words, self.words.zeros()
        with f.loop(0, keys, self.height) as k:
            numbers = [f.minimum(k + i, keys - 1) for i in range(self.height)]
            rows = [matrix.at(number * stride, "i8") for number in numbers]
            starts = [f.load(self.own.at(self.width + j), zeros.kind, zeros.lanes) for j in self.columns]
            sums = [[f.variable(each) for each in starts] for _ in rows]
            with f.loop(0, stride // 4) as d:
                self._add_products(sums, [row.at(d) for row in rows], self.queries.at(d * self.width), words.add)
            for i, (number, row) in enumerate(zip(numbers, sums, strict=True)):
                step = self._at(self.node.key_step, start + number)
                for j, cell in zip(self.columns, row, strict=True):
                    score = words.as_floats(cell.get()) * f.load(self.own.at(j), lanes=self.lanes) * step
                    f.store(score, self.scores.at((k + i) * self.width + j))

    def _add_values(self, keys: Register, matrix: Register, stride: Register, start: Register) -> None:
        f, words, channels = self.f, self.words, self.frame.size(self.channels)
        self._round_weights(keys, start)
        with f.loop(0, channels, self.height) as c:
            columns = [matrix.at(f.minimum(c + i, channels - 1)) for i in range(self.height)]
            sums = [[f.variable(words.zeros()) for _ in self.columns] for _ in columns]
            with f.loop(0, (keys + (words.length - 1)) // words.length) as k:
                places, weights = [each.at(k * stride, "i8") for each in columns], self.scores.at(k * self.width)
                self._add_products(sums, places, weights, lambda total, value, w: words.add(total, w, value))
            for i, row in enumerate(sums):
                for j, cell in zip(self.columns, row, strict=True):
                    place = self.totals.at((c + i) * self.width + j)
                    earlier, decay, unit = (
                        f.load(each, lanes=self.lanes) for each in (place, self.decay.at(j), self.units.at(j))
                    )
                    f.store(f.fma(words.as_floats(cell.get()), unit, earlier * decay), place)

    def _round_weights(self, keys: Register, start: Register) -> None:
        """They need no offset, since none is negative. A sum is at most that of the weights times the values' range."""
        f, form, values = self.f, self.format, self.node.value_range
        limit = form.activations.norm * form.weights.norm / values - KEYS / form.strands / 2
        for i in range(self.words.length - 1):
            f.store(f.constant(0.0, "float", self.width), self.scores.at((keys + i) * self.width))
        with f.loop(0, self.width, self.lanes) as j:
            weights = self.scores.at(j)

            def scaled(k: Register) -> Register:
                weight = self._row(weights, k) * self._at(self.node.value_peak, start + k)
                f.store(weight, weights.at(k * self.width))
                return weight

            total, largest = self._measure(keys, scaled, lambda x: x)
            unit = larger(total * (1 / limit), largest * (1 / form.activations.peak)) + TINY
            f.store(unit * (1 / values), self.units.at(j))
            self._round(weights, keys, unit)

    def _finish(self) -> None:
        f = self.f
        totals = f.load(self.totals, lanes=self.width)
        with f.when(anywhere(f.compare("uno", totals, totals))):
            f.store(f.constant(1, "i8"), self.frame.pointer(self.node.overflow))
        super()._finish()

    def _row(self, rows: Register, number: Register) -> Register:
        return self.f.load(rows.at(number * self.width), lanes=self.lanes)

    def _at(self, formula: Expr, position: Register) -> Register:
        with self.emit.scope({self.node.position: position}):
            return self.emit(self.frame.flattened(formula))

    def _measure(
        self,
        count: Register,
        row: Callable[[Register], Register],
        term: Callable[[Register], Register],
        of_pair: Callable[[Register], Register] | None = None,
    ) -> tuple[Register, Register]:
        """The larger strand's sum of each row's `term`. Then the largest row, or sum `of_pair` over two neighbours."""
        f, length = self.f, self.words.length
        largest, *sums = (f.variable(0.0, "float", self.lanes) for _ in range(1 + self.format.strands))
        with f.loop(0, count, length) as k:
            pairs = [(row(k + i), row(k + (i + 1))) for i in range(0, length, 2)]
            for total, (a, b) in zip(sums, pairs, strict=True):
                total.set(total.get() + (term(a) + term(b)))
                largest.set(larger(largest.get(), of_pair(a) + of_pair(b) if of_pair else larger(a, b)))
        return functools.reduce(larger, (total.get() for total in sums)), largest.get()

    def _round(self, rows: Register, count: Register, unit: Register) -> None:
        """The words take the place of the first rows."""
        f, words = self.f, self.words
        factor = f.binary("fdiv", 1.0, unit)
        with f.loop(0, count, words.length) as k:
            word = words.joined([words.rounded(self._row(rows, k + i), factor) for i in range(words.length)])
            f.store(word, rows.at(k * (self.width // words.length)))

    def _add_products(
        self, sums: list[list[Variable]], places: Sequence[Register], vectors: Register, add: Callable[..., Register]
    ) -> None:
        loaded = [self.f.load(vectors.at(j), lanes=self.lanes) for j in self.columns]
        for row, place in zip(sums, places, strict=True):
            word = self.words.broadcast(place)
            for cell, vector in zip(row, loaded, strict=True):
                cell.set(add(cell.get(), word, vector))
