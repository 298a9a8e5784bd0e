"""The kernel of `Blocked`: a tile of running results in registers. A task is a block of rows with one panel."""

from __future__ import annotations

import contextlib
import math

from samewise.codegen import instructions
from samewise.codegen.builder import BYTES, Register, Variable
from samewise.codegen.emitter import Emitter, Lanes
from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.codegen.maths import POLYNOMIALS
from samewise.ir.blocked import Blocked
from samewise.ir.dtypes import FLOAT32
from samewise.ir.elements import identity
from samewise.ir.expr import Expr, axes, variable
from samewise.ir.layout import merge_axes
from samewise.ir.rewriting import reductions, substitute, walk
from samewise.ir.scalars import clamp, maximum

# A float32 sum is made in pieces of about this many terms, which bounds its rounding.
_LONGEST_SUM = 256
# A costlier term gains nothing from shared loads, and is repeated for each row of the tile.
_MOST_OPERATIONS = 8
_MOST_TILES = 16


def blocked_kernel(node: Blocked, context: Context) -> Kernel:
    return _Generator(node, Frame(context)).kernel()


class _Generator:
    def __init__(self, node: Blocked, frame: Frame) -> None:
        self.node, self.frame, self.f, self.emit = node, frame, frame.function, Emitter(frame)
        indices, width = axes(node.output.shape), node.width
        self.row, self.column = indices[node.row], indices[node.column]
        self.outer = [each for each in indices if isinstance(each, Expr) and each not in (self.row, self.column)]
        self.body, self.address = frame.flattened(node.body), frame.address(node.output, indices)
        (self.total,) = reductions(self.body)
        self.kind, depths = self.total.detail
        self.panel, self.lane = variable(maximum((self.column.extent + width - 1) // width, 2)), variable(width)
        term = substitute(self.total.args[0], {self.column: self.panel * width + self.lane})
        self.depths, (self.term,) = merge_axes(depths, [term])
        steps = [each for each in walk([self.term], lambda each: each.reads) if each.op != "load"]
        self.operations = sum(10 if each.op in POLYNOMIALS else 1 for each in steps)
        # Two vectors for each row, beside the panel's two, a broadcast and one to work in.
        self.height = min((frame.target.registers - 4) // 2, 8) if self.operations <= _MOST_OPERATIONS else 2
        self.empty = self.emit(identity(self.kind, self.total.dtype))
        self.kept = self.f.stack(BYTES[self.empty.kind] * self.height * width)

    def kernel(self) -> Kernel:
        frame, f, emit, width = self.frame, self.f, self.emit, self.node.width
        depth, rows = math.prod(each.extent for each in self.depths), self.row.extent
        # The rows of a block stay in the second-level cache while the panels go past.
        tile_bytes = maximum(depth, 1) * self.height * self.total.dtype.itemsize
        block = clamp(frame.target.cache // 2 // tile_bytes, 2, _MOST_TILES) * self.height
        counts = [
            *(v.extent for v in self.outer),
            (rows + block - 1) // block,
            (self.column.extent + width - 1) // width,
        ]
        with frame.tasks(counts) as (*place, number, panel):
            start = number * frame.size(block)
            end = f.minimum(start + frame.size(block), frame.size(rows))
            bound = {**dict(zip(self.outer, place, strict=True)), self.panel: panel}
            with emit.scope(bound), f.loop(start, end, self.height) as first:
                self._tile([f.minimum(first + i, end - 1) for i in range(self.height)])
                self._finish(first, f.minimum(end - first, self.height), panel * width)
        cycles = self.node.output.size * (depth * max(self.operations, 1) + 8) // width
        return frame.finish("blocked", self.node, math.prod(counts), cycles)

    def _tile(self, rows: list[Register]) -> None:
        frame, f, emit, width, (outermost, *inner) = self.frame, self.f, self.emit, self.node.width, self.depths
        places = [self.kept.at(i * width, self.empty.kind) for i in range(self.height)]
        for place in places:
            f.store(f.like(self.empty, self.empty.kind, width), place)
        extent = piece = outermost.extent
        if (self.kind, self.total.dtype) == ("sum", FLOAT32):
            piece = _LONGEST_SUM // maximum(math.prod(each.extent for each in inner), 1)
        step = frame.size(maximum(piece, 1))
        with f.loop(0, frame.size(extent), step) as start:
            totals = [f.variable(self.empty, lanes=width) for _ in rows]
            ranges = [(start, f.minimum(start + step, frame.size(extent)))]
            ranges += [(f.constant(0), frame.size(each.extent)) for each in inner]
            with contextlib.ExitStack() as loops:
                for depth, (first, end) in zip(self.depths, ranges, strict=True):
                    index = loops.enter_context(f.loop(first, end))
                    loops.enter_context(emit.scope({depth: index}))
                with emit.scope(lanes=Lanes(self.lane, f.constant(0), width)):
                    emit.hoist([self.term])
                    for total, row in zip(totals, rows, strict=True):
                        with emit.scope({self.row: row}):
                            self._add_term(total)
            for total, place in zip(totals, places, strict=True):
                f.store(self._combined(f.load(place, total.kind, width), total.get()), place)

    def _add_term(self, total: Variable) -> None:
        if self.kind == "sum" and self.term.op == "multiply" and self.term.dtype.is_float:
            total.set(self.f.fma(self.emit(self.term.args[0]), self.emit(self.term.args[1]), total.get()))
        else:
            total.set(self._combined(total.get(), self.emit(self.term)))

    def _combined(self, a: Register, b: Register) -> Register:
        return instructions.combine(self.kind, a, b, self.total.dtype)

    def _finish(self, first: Register, count: Register, left: Register) -> None:
        f, emit, width, kind = self.f, self.emit, self.node.width, self.empty.kind
        end = f.minimum(left + width, self.frame.size(self.column.extent))

        def store() -> None:
            assert emit.lanes is not None
            total = f.load(self.kept.at(i * width + emit.lanes.first - left, kind), kind, emit.lanes.count)
            with emit.scope({self.total: total}):
                emit.store(self.node.output, self.address, emit(self.body))

        with f.loop(0, count) as i, emit.scope({self.row: first + i}):
            emit.sweep(self.column, left, end, self.frame.target.lanes, store)
