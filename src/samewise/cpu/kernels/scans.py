"""The kernel of `Scan`: one pass, with vectors across rows that lie side by side, or else along each row."""

from __future__ import annotations

import math

from samewise.codegen.builder import BYTES, Register, Variable
from samewise.codegen.emitter import Emitter
from samewise.codegen.instructions import kind_of
from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.codegen.maths import POLYNOMIALS
from samewise.codegen.vectorising import likely
from samewise.ir.expr import Expr, Term, axes
from samewise.ir.layout import merge_axes, order_of
from samewise.ir.rewriting import walk
from samewise.ir.scalars import minimum
from samewise.ir.scans import Scan

# The rows of one task, whose running values stay in the first-level cache. Fewer than the least waste the lanes.
_MOST_ROWS, _FEWEST_ROWS = 1024, 4
# The operations on each element that hide behind a chain of additions.
_MOST_SCALAR_WORK = 9


def scan_kernel(node: Scan, context: Context) -> Kernel:
    return _Generator(node, Frame(context)).kernel()


class _Generator:
    def __init__(self, node: Scan, frame: Frame) -> None:
        self.node, self.frame, self.f, self.emit = node, frame, frame.function, Emitter(frame)
        self.kind, self.lanes = kind_of(node.running.dtype), frame.target.lanes
        indices = axes(node.output.shape)
        ordered = [indices[k] for k in order_of(node.output, frame.context.orders) if isinstance(indices[k], Expr)]
        self.step: Expr = indices[node.axis]
        terms = [frame.address(node.output, indices), *frame.flattened_all([node.element, node.result])]
        outer, terms = merge_axes(ordered[: ordered.index(self.step)], terms)
        self.inner, self.terms = merge_axes(ordered[ordered.index(self.step) + 1 :], terms)
        self.rows = [*outer, *self.inner]

    def kernel(self) -> Kernel:
        is_across = bool(self.inner) and self.frame.context.hint(self.inner[-1].extent) >= _FEWEST_ROWS
        counts = self._across() if is_across else self._along()
        tasks = math.prod(counts) * minimum(self.step.extent, 1)
        return self.frame.finish("scan", self.node, tasks, self.node.output.size * (1 if is_across else 3))

    def _across(self) -> list[Term]:
        frame, f, emit, (*outer, row) = self.frame, self.f, self.emit, self.rows
        counts = [*(each.extent for each in outer), (row.extent + _MOST_ROWS - 1) // _MOST_ROWS]
        kept = f.stack(BYTES[self.kind] * _MOST_ROWS)
        with frame.tasks(counts) as (*place, block), emit.scope(dict(zip(outer, place, strict=True))):
            start = block * _MOST_ROWS
            end = f.minimum(start + _MOST_ROWS, frame.size(row.extent))

            def advance(is_first: bool) -> None:
                assert emit.lanes is not None
                slot, running = kept.at(emit.lanes.first - start, self.kind), self._elements()
                running = running if is_first else self._combined(f.load(slot, self.kind, self.lanes), running)
                f.store(running, slot)
                self._store(running)

            with emit.scope({self.step: f.constant(0)}):
                emit.sweep(row, start, end, self.lanes, lambda: advance(True))
            with f.loop(1, frame.size(self.step.extent)) as step, emit.scope({self.step: step}):
                emit.hoist(self.terms)
                emit.sweep(row, start, end, self.lanes, lambda: advance(False))
        return counts

    def _along(self) -> list[Term]:
        frame, f, emit = self.frame, self.f, self.emit
        counts, length = [each.extent for each in self.rows], frame.size(self.step.extent)
        # A vector saves nothing on the chain itself, and has to be taken apart for it.
        operations = walk(self.terms[1:], lambda each: each.reads or self.node.running in each.variables)
        work = sum(10 if each.op in POLYNOMIALS else 1 for each in operations)
        is_wide = work > _MOST_SCALAR_WORK and likely(self.step.extent, frame.context.hint) >= 2 * self.lanes
        with frame.tasks(counts) as place, emit.scope(dict(zip(self.rows, place, strict=True))):
            emit.hoist(self.terms)
            last = f.variable(f.constant(0, self.kind))
            if is_wide:
                emit.sweep(self.step, 0, length, self.lanes, lambda: self._advance_by_vector(last))
                return counts
            with emit.scope({self.step: f.constant(0)}):
                last.set(self._elements())
                self._store(last.get())
            with f.loop(1, length) as step, emit.scope({self.step: step}):
                last.set(self._combined(last.get(), self._elements()))
                self._store(last.get())
        return counts

    def _advance_by_vector(self, last: Variable) -> None:
        """Combines in eager's order, since another could overflow or cancel elsewhere."""
        f, elements = self.f, self._elements()
        assert self.emit.lanes is not None
        first = f.lane(elements, 0)
        values = [f.select(self.emit.lanes.first.equals(0), first, self._combined(last.get(), first))]
        for lane in range(1, self.lanes):
            values.append(self._combined(values[-1], f.lane(elements, lane)))
        last.set(values[-1])
        self._store(f.vector(values))

    def _elements(self) -> Register:
        return self.f.like(self.emit(self.terms[1]), self.kind, self.lanes if self.emit.lanes else 1)

    def _combined(self, running: Register, following: Register) -> Register:
        with self.emit.scope({self.node.running: running, self.node.following: following}):
            return self.emit(self.node.combined)

    def _store(self, running: Register) -> None:
        with self.emit.scope({self.node.running: running}):
            self.emit.store(self.node.output, self.terms[0], self.emit(self.terms[2]))
