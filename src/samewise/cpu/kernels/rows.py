"""The loop nest of an `Update` whose every step moves a row, as in `index_add` and in a bag of embeddings."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from samewise.codegen.builder import Register
from samewise.codegen.emitter import Emitter, Lanes
from samewise.codegen.instructions import stored_kind
from samewise.codegen.kernel import THREADS
from samewise.ir.dtypes import BOOL
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Term, variables_of
from samewise.ir.layout import linear_in, stride_along
from samewise.ir.rewriting import loads
from samewise.ir.scalars import clamp, maximum, minimum

# Threads that share a row take this many elements at a time, which is whole cache lines. A shorter row is unrolled.
_SHORTEST_PART = 128
# Steps that come back to a part of this length find it in the first-level cache.
_LONGEST_PART = 2048
# This many short rows cover the latency of memory. The processor itself fetches the rest of a long one.
_STEPS_AHEAD, _MOST_BYTES_AHEAD = 16, 2048


def steps_by_rows(
    emit: Emitter, output: Tensor, terms: Sequence[Term], outer: Sequence[Expr], steps: Sequence[Expr], lane: Expr
) -> Term:
    """Gives the number of tasks: each is all the `steps` for a part of the row along `lane`, and one of `outer`.

    `terms` are the address, the value and the condition of the store.
    """
    rows, frame, f = _Rows(emit, output, terms, steps, lane), emit.frame, emit.f
    parts = maximum(THREADS // maximum(math.prod(each.extent for each in outer), 1), 1)
    units = (lane.extent + parts * _SHORTEST_PART - 1) // (parts * _SHORTEST_PART)
    block = clamp(units, 1, _LONGEST_PART // _SHORTEST_PART) * _SHORTEST_PART
    counts = [*(each.extent for each in outer), 1 if rows.suits_registers else (lane.extent + block - 1) // block]
    with frame.tasks(counts) as (*place, part), emit.scope(dict(zip(outer, place, strict=True))):
        if rows.suits_registers:
            rows.in_registers()
        else:
            start = part * frame.size(block)
            rows.in_memory(start, f.minimum(frame.size(block), frame.size(lane.extent) - start))
    return math.prod(counts) * math.prod(minimum(each.extent, 1) for each in steps)


class _Rows:
    def __init__(self, emit: Emitter, output: Tensor, terms: Sequence[Term], steps: Sequence[Expr], lane: Expr) -> None:
        self.emit, self.frame, self.f = emit, emit.frame, emit.f
        self.output, self.terms, self.steps, self.lane = output, terms, steps, lane
        self.address, self.value, self.condition = terms
        self.own = [each for each in loads(*terms) if each.detail is self.frame.flat(output)]
        self.suits_registers = (
            lane.extent in range(_SHORTEST_PART + 1)
            and [each.args for each in self.own] == [(self.condition, self.address)]
            and lane not in variables_of(self.condition)
            and output.dtype is not BOOL
        )

    def in_memory(self, start: Register, length: Register) -> None:
        def store() -> None:
            self.emit.store(self.output, self.address, self.emit(self.value), self.condition)

        with self._each_step(start, length):
            self.emit.sweep(self.lane, start, start + length, self.frame.target.lanes, store)

    def in_registers(self) -> None:
        """Keeps a row until a step goes to another."""
        f, emit, kind, lanes = self.f, self.emit, stored_kind(self.output.dtype), self.frame.target.lanes
        length = self.lane.extent
        assert isinstance(length, int)
        vectors = {first: f.variable(0, kind, lanes) for first in range(0, length, lanes)}
        held = f.variable(f.stack(length * self.output.dtype.itemsize))
        masks = {
            first: None if first + lanes <= length else f.sequence(range(lanes)) < length - first for first in vectors
        }

        def put_back() -> None:
            for first, vector in vectors.items():
                f.store(vector.get(), held.get().at(first, kind), masks[first])

        with self._each_step(f.constant(0), length), f.when(emit(self.condition)):
            with emit.scope({self.lane: f.constant(0)}):
                row = emit.pointer(self.output, self.address)
            with f.when(~row.equals(held.get())):
                put_back()
                held.set(row)
                for first, vector in vectors.items():
                    vector.set(f.load(row.at(first, kind), kind, lanes, masks[first]))
            emit.hoist([linear_in(each.args[1], self.lane)[0] for each in loads(self.value)])
            for first, vector in vectors.items():
                with emit.scope({self.own[0]: vector.get()}, Lanes(self.lane, f.constant(first), lanes, masks[first])):
                    vector.set(emit(self.value))
        put_back()

    @contextlib.contextmanager
    def _each_step(self, start: Register, length: Register | int) -> Iterator[None]:
        frame, f, emit = self.frame, self.f, self.emit
        with contextlib.ExitStack() as loops:
            for step in self.steps:
                emit.hoist(self.terms)
                index = loops.enter_context(f.loop(0, frame.size(step.extent)))
                loops.enter_context(emit.scope({step: index}))
            with emit.scope({step: f.minimum(index + _STEPS_AHEAD, frame.size(step.extent - 1)), self.lane: start}):
                self._prefetch(length)
            emit.hoist(self.terms)
            yield

    def _prefetch(self, length: Register | int) -> None:
        """Asks for the start of each row whose place comes from data, which no processor can foresee."""
        f, hint = self.f, self.frame.context.hint
        for tensor, address in dict.fromkeys((each.detail, each.args[1]) for each in loads(*self.terms)):
            sources, size = loads(address), length * tensor.dtype.itemsize
            if not sources or stride_along(address, self.lane) != 1 or not set(sources).isdisjoint(self.own):
                continue
            if hint(tensor.size) * tensor.dtype.itemsize <= self.frame.target.cache:
                continue
            row = self.emit.pointer(tensor, address)
            if isinstance(size, Register):
                with f.loop(0, f.minimum(size, _MOST_BYTES_AHEAD), 64) as line:
                    f.prefetch(row.at(line, "i8"), 1)
            else:
                # A row that is not whole lines may start anywhere in one.
                for offset in (*range(0, size, 64), *([size - 1] if size % 64 else [])):
                    f.prefetch(row.at(offset, "i8"), 1)
