"""The kernel of `Attention`, in one pass over the keys and with no matrix of scores in memory.

The lanes hold queries. So keys and values are broadcast, in any layout, and the softmax of a query never crosses lanes.
A task is a few tiles of queries, which take turns at each block of keys while that is in cache.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from samewise.codegen import maths
from samewise.codegen.builder import Register
from samewise.codegen.emitter import Emitter, Lanes
from samewise.codegen.kernel import THREADS, Context, Frame, Kernel
from samewise.cpu.kernels.tiles import Accumulators, even_part
from samewise.cpu.kernels.transposing import transpose_square
from samewise.ir.expr import Expr, Term, axes, variable
from samewise.ir.graph import Attention
from samewise.ir.layout import linear_in
from samewise.ir.rewriting import substitute
from samewise.ir.scalars import clamp, not_, select

# The keys whose scores are held at once, and the tiles that share them, are a multiple of these.
KEYS = 96
MOST_TILES, _TASKS_PER_THREAD = 8, 6
# The scores of a block stay in the first-level cache.
_MOST_SCORES = 6144


def attention_kernel(node: Attention, context: Context) -> Kernel:
    return AttentionGenerator(node, Frame(context)).kernel()


class AttentionGenerator:
    """A tile's state has a row of floats for each thing that it keeps. A subclass may ask for more at `own`."""

    KIND, OWN_ROWS, HAS_LONG_BLOCKS = "attention", 0, True

    def __init__(self, node: Attention, frame: Frame) -> None:
        self.node, self.frame, self.f, self.emit = node, frame, frame.function, Emitter(frame)
        *batch, row, self.channel = axes(node.output.shape)
        self.batch = [each for each in batch if isinstance(each, Expr)]
        self.row = row if isinstance(row, Expr) else variable(2)
        self.rows, self.channels = node.output.shape[-2:]
        self.lanes, self.vectors = frame.target.lanes, 2 if frame.target.lanes > 4 else 3
        self.height = 8 if frame.target.registers > 16 else 6
        self.width = self.lanes * self.vectors
        self.multiple = self._choose_multiple() if self.HAS_LONG_BLOCKS else 1
        self.key_count = KEYS * self.multiple
        self.scores = frame.scratch((self.key_count + self.height) * self.width * 4)
        self.batches, self.tiles = (
            math.prod(each.extent for each in self.batch),
            (self.rows + self.width - 1) // self.width,
        )
        self.block = self._choose_block()
        self.square = self.f.stack(4 * self.lanes * self.lanes)
        self.state_size = (
            3 + self.OWN_ROWS + node.depth.extent + self.channels + self.height + self.lanes
        ) * self.width
        self.states = frame.scratch(self.block * self.state_size * 4)

    def kernel(self) -> Kernel:
        frame, f, node = self.frame, self.f, self.node
        counts = [*(each.extent for each in self.batch), (self.tiles + self.block - 1) // self.block]
        length = frame.size(node.position.extent)
        hides = not_(substitute(node.visible, {self.row: 0, node.position: 1})) if node.is_causal else False

        def seen_before(row: Register) -> Register:
            """How many keys the rows before this one see."""
            return length if hides is False else f.select(self.emit(hides), f.minimum(row, length), length)

        with self._each_task(counts) as block:
            with self._each_tile(block):
                self._begin()
            with f.loop(0, seen_before((block + 1) * frame.size(self.block * self.width)), self.key_count) as start:
                keys = f.minimum(length - start, self.key_count)
                key = self._matrix(node.key, node.depth, start, keys)
                value = self._matrix(node.value, self.channel, start, keys)
                with self._each_tile(block):
                    seen = f.minimum(keys, seen_before(self.first + self.count) - start)
                    with f.when(seen > 0):
                        self._score(seen, *key)
                        self._weigh(start, seen)
                        self._add_values(seen, *value)
            with self._each_tile(block):
                self._finish()
        pairs = self.batches * self.rows * node.position.extent
        cycles = (
            self.batches
            * self.tiles
            * self.vectors
            * (node.position.extent + 16)
            * (node.depth.extent + self.channels + 20)
        )
        return frame.finish(self.KIND, node, math.prod(counts), cycles, 2 * pairs * (node.depth.extent + self.channels))

    def _choose_multiple(self) -> int:
        """Longer blocks mean longer loops and fewer copies. Keys, values and states must fit the core's cache."""
        row_bytes = 4 * max(self.frame.context.hint(self.node.depth.extent + self.channels), 1)
        fitting = self.frame.target.cache // (row_bytes * (KEYS + MOST_TILES * self.width))
        return max(min(int(fitting), _MOST_SCORES // (KEYS * self.width)), 1)

    def _choose_block(self) -> Term:
        """The tiles of a task."""
        node = self.node
        stays = 4 * node.position.extent * (node.depth.extent + self.channels) <= self.frame.target.cache // 2
        shared = self.tiles * self.batches // (THREADS * _TASKS_PER_THREAD)
        return even_part(self.tiles, clamp(shared, 1, select(stays, 1, MOST_TILES * self.multiple)))

    @contextlib.contextmanager
    def _each_task(self, counts: list[Term]) -> Iterator[Register]:
        with self.frame.tasks(counts) as (*batch, block), self.emit.scope(dict(zip(self.batch, batch, strict=True))):
            yield block

    @contextlib.contextmanager
    def _each_tile(self, block: Register) -> Iterator[None]:
        frame, f = self.frame, self.f
        first = block * frame.size(self.block)
        with f.loop(0, f.minimum(frame.size(self.block), frame.size(self.tiles) - first)) as tile:
            self.first = (first + tile) * self.width
            self.count = f.minimum(frame.size(self.rows) - self.first, self.width)
            state = self.states.at(tile * frame.size(self.state_size))
            # For each query: the largest score so far, the sum of its weights, and what the last block scaled both by.
            self.largest, self.weight, self.decay, self.own = (state.at(k * self.width) for k in range(4))
            self.queries = self.own.at(self.OWN_ROWS * self.width)
            self.totals = self.queries.at(frame.size(self.node.depth.extent * self.width))
            yield

    def _row_lanes(self, j: Register, count: int) -> Lanes:
        return Lanes(self.row, self.first + j, count, self.f.first_lanes(self.count - j, count))

    def _begin(self) -> None:
        frame, f, emit, node, lanes = self.frame, self.f, self.emit, self.node, self.lanes
        query, depth = frame.flattened(node.query), frame.size(node.depth.extent)
        with f.loop(0, self.width, lanes) as j:
            f.store(f.constant(-math.inf, "float", lanes), self.largest.at(j))
            f.store(f.constant(0.0, "float", lanes), self.weight.at(j))
            if emit.chooser.best([self.row, node.depth], [query], 0)[1] is node.depth:
                # The last square runs over into the totals, which are cleared below.
                with f.loop(0, depth, lanes) as d, emit.scope(lanes=emit.vector_at(node.depth, d)):
                    with f.loop(0, lanes) as i, emit.scope({self.row: self.first + f.minimum(j + i, self.count - 1)}):
                        f.store(f.like(emit(query), "float", lanes), self.square.at(i * lanes))
                    transpose_square(
                        self.square, lanes, self.queries.at(d * self.width + j), self.width, lanes, "float"
                    )
            else:
                with emit.scope(lanes=self._row_lanes(j, lanes)), f.loop(0, depth) as d, emit.scope({node.depth: d}):
                    f.store(f.like(emit(query), "float", lanes), self.queries.at(d * self.width + j))
        with f.loop(0, frame.size((self.channels + max(self.height, lanes)) * self.width), self.lanes) as k:
            f.store(f.constant(0.0, "float", self.lanes), self.totals.at(k))

    def _matrix(self, operand: Term, along: Term, start: Register, keys: Register) -> tuple[Register, ...]:
        """Where a block of keys or of values starts, and its strides from one position to the next and along it."""
        frame, f, load = self.frame, self.f, self.frame.flattened(operand)
        corner, inner, _ = linear_in(load.args[1], along)
        corner, outer, _ = linear_in(corner, self.node.position)
        matrix = self.emit.pointer(load.detail, corner).at(start * frame.size(outer))
        if inner != 1 or not isinstance(along, Expr):
            return matrix, frame.size(outer), frame.size(inner)
        # The rows of one head lie far apart, in few sets of the cache. A copy pays once it is read twice.
        copy, extent = frame.scratch((self.key_count * along.extent + self.lanes) * 4), frame.size(along.extent)
        is_copied = frame.size(self.block) > 1
        with f.when(is_copied), f.loop(0, keys) as k, f.loop(0, extent, self.lanes) as j:
            mask = self.emit.vector_at(along, j).active
            f.store(f.load(matrix.at(k * frame.size(outer) + j), lanes=self.lanes, mask=mask), copy.at(k * extent + j))
        return f.select(is_copied, copy, matrix), f.select(is_copied, extent, frame.size(outer)), f.constant(1)

    def _score(self, keys: Register, matrix: Register, outer: Register, inner: Register) -> None:
        f = self.f
        with f.loop(0, keys, self.height) as k:
            rows = [matrix.at(f.minimum(k + i, keys - 1) * outer) for i in range(self.height)]
            sums = Accumulators(f, self.height, self.vectors, self.lanes)
            with f.loop(0, self.frame.size(self.node.depth.extent)) as d:
                sums.add_product([row.at(d * inner) for row in rows], self.queries.at(d * self.width))
            sums.store(self.scores.at(k * self.width), self.width)

    def _weigh(self, start: Register, keys: Register) -> None:
        frame, f, emit, node = self.frame, self.f, self.emit, self.node
        (bias, visible), scalef = frame.flattened_all([node.bias, node.visible]), frame.target.has_scalef
        # The chain of an exponential is long, and two of them overlap.
        count = self.width if self.vectors == 2 else self.lanes
        with f.loop(0, self.width, count) as j, emit.scope(lanes=self._row_lanes(j, count)):
            emit.hoist([bias, visible])
            before, scale = f.load(self.largest.at(j), lanes=count), emit(node.scale)
            largest = f.variable(before)
            with f.loop(0, keys) as k, emit.scope({node.position: start + k}):
                place = self.scores.at(k * self.width + j)
                score = f.fma(f.load(place, lanes=count), scale, emit(bias))
                score = score if visible is True else f.select(emit(visible), score, -math.inf)
                f.store(score, place)
                # A NaN may be passed over here, since it reaches the sum of the weights.
                largest.set(maths.at_least(largest.get(), score))
            # While every key is masked, the weights must come out as 0 and not as exp(-inf + inf).
            shift = f.select(largest.get().equals(-math.inf), 0.0, largest.get())
            decay = maths.exp(before - shift, scalef)
            weight = f.variable(0.0, "float", count)
            with f.loop(0, keys) as k:
                place = self.scores.at(k * self.width + j)
                f.store(term := maths.softmax_weight(f.load(place, lanes=count) - shift), place)
                weight.set(weight.get() + term)
            total = f.fma(f.load(self.weight.at(j), lanes=count), decay, weight.get())
            for value, place in ((largest.get(), self.largest), (total, self.weight), (decay, self.decay)):
                f.store(value, place.at(j))

    def _add_values(self, keys: Register, matrix: Register, outer: Register, inner: Register) -> None:
        f, channels = self.f, self.frame.size(self.channels)
        with f.loop(0, channels, self.height) as c:
            columns = [matrix.at(f.minimum(c + i, channels - 1) * inner) for i in range(self.height)]
            sums = Accumulators(f, self.height, self.vectors, self.lanes)
            with f.loop(0, keys) as k:
                sums.add_product([column.at(k * outer) for column in columns], self.scores.at(k * self.width))
            decays = [f.load(self.decay.at(j * self.lanes), lanes=self.lanes) for j in range(self.vectors)]
            for number, (cell, place) in enumerate(sums.places(self.totals.at(c * self.width), self.width)):
                f.store(f.fma(f.load(place, lanes=self.lanes), decays[number % self.vectors], cell.get()), place)

    def _finish(self) -> None:
        frame, f, emit, output = self.frame, self.f, self.emit, self.node.output
        address = frame.address(output, axes(output.shape))
        lanes = self.lanes
        with f.loop(0, self.count, lanes) as j:
            weight = f.load(self.weight.at(j), lanes=lanes)
            f.store(f.select(weight.equals(0.0), 0.0, f.binary("fdiv", 1.0, weight)), inverses := self.weight.at(j))
            with f.loop(0, frame.size(self.channels), lanes) as c:
                transpose_square(self.totals.at(c * self.width + j), self.width, self.square, lanes, lanes, "float")
                with (
                    emit.scope(lanes=emit.vector_at(self.channel, c)),
                    f.loop(0, f.minimum(self.count - j, lanes)) as i,
                    emit.scope({self.row: self.first + j + i}),
                ):
                    emit.store(output, address, f.load(self.square.at(i * lanes), lanes=lanes) * f.load(inverses.at(i)))
