"""The kernel of `AttentionPieces`. The lanes lie along the depth and then the channels, so one query fills them.

A task is one piece of the keys for one group, whose members share each load of a key or a value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

from samewise.codegen import maths
from samewise.codegen.builder import Register, Variable
from samewise.codegen.emitter import Emitter, Lanes
from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.ir.decoding import AttentionPieces
from samewise.ir.expr import Expr, Term, axes
from samewise.ir.rewriting import loads

_MOST_UNROLLED = 16


def pieces_kernel(node: AttentionPieces, context: Context) -> Kernel:
    return _Generator(node, Frame(context)).kernel()


class _Generator:
    def __init__(self, node: AttentionPieces, frame: Frame) -> None:
        self.node, self.frame, self.f, self.emit = node, frame, frame.function, Emitter(frame)
        *batch, self.member, self.piece, _ = axes(node.output.shape)
        self.batch = [each for each in batch if isinstance(each, Expr)]
        self.members, self.lanes = cast("int", node.output.shape[-3]), frame.target.lanes
        self.query_length = (node.depth.extent + self.lanes - 1) // self.lanes * self.lanes
        self.queries = frame.scratch(self.members * self.query_length * 4)
        self.scores = frame.scratch(self.members * node.piece_length * 4)
        self.squares = self.f.stack(4 * self.members * self.lanes * self.lanes)

    def kernel(self) -> Kernel:
        frame, f, node = self.frame, self.f, self.node
        counts = [*(each.extent for each in self.batch), node.output.shape[-2]]
        with frame.tasks(counts) as place, self.emit.scope(dict(zip((*self.batch, self.piece), place, strict=True))):
            start = place[-1] * node.piece_length
            count = f.minimum(frame.size(node.position.extent) - start, node.piece_length)
            self._load_queries()
            with f.loop(0, count, self.lanes) as k:
                self._multiply_keys(start + k, k, f.minimum(count - k, self.lanes))
            with f.loop(0, self.members) as member, self.emit.scope({self.member: member}):
                self._weigh(self.scores.at(member * node.piece_length), start, count)
            self._add_values(start, count)
        pairs, width = math.prod(counts[:-1]) * node.position.extent, node.depth.extent + node.channel.extent
        cycles = pairs * (width * (self.members + 4) // self.lanes + 4 * self.members)
        return frame.finish("decoding", node, math.prod(counts), cycles, 2 * pairs * self.members * width)

    def _vector(self, formula: Term) -> Register:
        """With zeros in the lanes that are off."""
        lanes, value = self.emit.lanes, self.f.like(self.emit(self.frame.flattened(formula)), "float", self.lanes)
        return value if lanes is None or lanes.active is None else self.f.select(lanes.active, value, 0.0)

    def _along_depth(self, body: Callable[[], None]) -> None:
        emit, depth = self.emit, self.node.depth
        if not isinstance(depth.extent, int) or depth.extent > _MOST_UNROLLED * self.lanes:
            emit.sweep(depth, 0, self.frame.size(depth.extent), self.lanes, body)
            return
        for first in range(0, depth.extent, self.lanes):
            with emit.scope(lanes=emit.vector_at(depth, self.f.constant(first))):
                body()

    def _load_queries(self) -> None:
        f, emit, depth = self.f, self.emit, self.node.depth
        with (
            f.loop(0, self.members) as member,
            emit.scope({self.member: member}),
            f.loop(0, self.frame.size(depth.extent), self.lanes) as d,
            emit.scope(lanes=emit.vector_at(depth, d)),
        ):
            f.store(self._vector(self.node.query), self._query(member).at(d))

    def _query(self, member: Register | int) -> Register:
        length = self.query_length
        return self.queries.at(member * (length if isinstance(length, int) else self.frame.size(length)))

    def _multiply_keys(self, first: Register, offset: Register, count: Register) -> None:
        """Stores a vector of scores for each member. Those past the `count` are arbitrary."""
        f, emit, node, lanes = self.f, self.emit, self.node, self.lanes
        with f.loop(0, lanes) as k, emit.scope({node.position: first + f.minimum(k, count - 1)}):
            sums = [f.variable(0.0, "float", lanes) for _ in range(self.members)]
            self._along_depth(functools.partial(self._add_products, sums))
            for member, total in enumerate(sums):
                f.store(total.get(), self.squares.at((k + member * lanes) * lanes))
        with f.loop(0, self.members) as number:
            rows = [f.load(self.squares.at((number * lanes + k) * lanes), lanes=lanes) for k in range(lanes)]
            f.store(_sums_of(rows), self.scores.at(number * node.piece_length + offset))

    def _add_products(self, sums: Sequence[Variable]) -> None:
        assert self.emit.lanes is not None
        key = self._vector(self.node.key)
        # Two streams get more from memory than one, and the values of a piece fit the cache.
        with self.emit.scope({self.node.channel: self.emit.lanes.first}):
            for each in loads(self.frame.flattened(self.node.value)):
                if not loads(each.args[1]):
                    self.f.prefetch(self.emit.pointer(each.detail, each.args[1]))
        for member, total in enumerate(sums):
            query = self.f.load(self._query(member).at(self.emit.lanes.first), lanes=self.lanes)
            total.set(self.f.fma(query, key, total.get()))

    def _weigh(self, scores: Register, start: Register, count: Register) -> None:
        """Turns one member's products into weights, and stores its last two slots."""
        f, emit, node, lanes = self.f, self.emit, self.node, self.lanes
        bias, visible = self.frame.flattened_all([node.bias, node.visible])
        largest, weight = f.variable(-math.inf, "float", lanes), f.variable(0.0, "float", lanes)
        with f.loop(0, count, lanes) as k:
            active = f.first_lanes(count - k, lanes)
            with emit.scope(lanes=Lanes(node.position, start + k, lanes, active)):
                score = f.fma(f.load(scores.at(k), lanes=lanes), emit(node.scale), emit(bias))
                score = f.select(active if visible is True else active & emit(visible), score, -math.inf)
            f.store(score, scores.at(k))
            # A NaN may be passed over here, since it reaches the sum of the weights.
            largest.set(maths.at_least(largest.get(), score))
        top = _folded(largest.get(), maths.at_least)
        shift = f.select(top.equals(-math.inf), 0.0, top)
        with f.loop(0, count, lanes) as k:
            f.store(term := maths.softmax_weight(f.load(scores.at(k), lanes=lanes) - shift), scores.at(k))
            weight.set(weight.get() + term)
        for slot, value in enumerate((top, _folded(weight.get(), Register.__add__))):
            emit.store(node.output, self._address(node.channel.extent + slot), value)

    def _add_values(self, start: Register, count: Register) -> None:
        f, emit, node, lanes = self.f, self.emit, self.node, self.lanes
        channels, most = node.channel.extent, (self.frame.target.registers - 3) // (self.members + 1)
        if not isinstance(channels, int):
            # Each vector needs a register for its mask.
            most = min(most, self.frame.target.registers // 4)
        usual = self.frame.context.hint(channels)
        vectors = next(n for n in (8, 4, 2, 1) if n == 1 or (n <= most + 1 and usual % (n * lanes) == 0))
        with f.loop(0, self.frame.size(channels), vectors * lanes) as first:
            columns = [emit.vector_at(node.channel, first + j * lanes) for j in range(vectors)]
            sums = [[f.variable(0.0, "float", lanes) for _ in columns] for _ in range(self.members)]
            with f.hoisting(), f.loop(0, count) as k, emit.scope({node.position: start + k}):
                weights = [f.load(self.scores.at(k + member * node.piece_length)) for member in range(self.members)]
                for j, column in enumerate(columns):
                    with emit.scope(lanes=column):
                        value = self._vector(node.value)
                    for row, weight in zip(sums, weights, strict=True):
                        row[j].set(f.fma(value, weight, row[j].get()))
            for member, row in enumerate(sums):
                for column, total in zip(columns, row, strict=True):
                    with emit.scope({self.member: f.constant(member)}, lanes=column):
                        emit.store(node.output, self._address(node.channel), total.get())

    def _address(self, slot: Term) -> Term:
        return self.frame.address(self.node.output, (*axes(self.node.output.shape)[:-1], slot))


def _sums_of(vectors: Sequence[Register]) -> Register:
    """A vector with the sum of each of as many vectors as it has lanes."""
    f, lanes = vectors[0].function, vectors[0].lanes
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [f.shuffle(a, b, range(0, 2 * lanes, 2)) + f.shuffle(a, b, range(1, 2 * lanes, 2)) for a, b in pairs]
    return vectors[0]


def _folded(vector: Register, combine: Callable[[Register, Register], Register]) -> Register:
    return functools.reduce(combine, (vector.function.lane(vector, k) for k in range(vector.lanes)))
