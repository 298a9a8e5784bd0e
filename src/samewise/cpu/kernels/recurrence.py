"""The kernel of an `Update` whose every step multiplies rows of its state by one matrix, as a recurrent layer does.

A task is a few rows through all the steps. They share each load of the matrix, which is all that one row waits for.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from samewise.codegen.builder import Register
from samewise.codegen.emitter import Emitter
from samewise.codegen.kernel import THREADS, Context, Frame, Kernel
from samewise.cpu.kernels.tiles import Accumulators, by_height, even_part
from samewise.ir.dtypes import FLOAT32
from samewise.ir.expr import Expr, Term, axes, highest, variables_of
from samewise.ir.graph import Update
from samewise.ir.layout import linear_in, stride_along
from samewise.ir.rewriting import loads, rebuild, reductions, substitute, transform
from samewise.ir.scalars import clamp
from samewise.ir.tiled import SUM

# The tiles of one task, all but the first of which find their columns of the matrix in the core's own cache.
_MOST_TILES = 16
_MOST_PHASES = 5
_ROWS_AHEAD = 12


def recurrence_kernel(node: Update, apart: Sequence[Expr], context: Context) -> Kernel | None:
    """Steps that differ in one of `apart` touch different elements. None if the node has another form."""
    if node.independent != 1 or node.condition is not True or node.output.dtype is not FLOAT32:
        return None
    frame, column, lanes = Frame(context), axes(node.extents)[-1], context.target.lanes
    value = frame.flattened(node.value)
    totals = reductions(value)
    if len(totals) != 1 or not isinstance(column, Expr) or not isinstance(column.extent, int) or column in apart:
        return None
    (kind, depths), (body,) = totals[0].detail, totals[0].args
    if kind != "sum" or len(depths) != 1 or body.op != "multiply" or set(body.args) != set(loads(body)):
        return None
    left, right = sorted(body.args, key=lambda each: column in each.variables)
    rows = [each for each in apart if each in left.variables and each not in right.variables]
    if not rows or column in left.variables or stride_along(right.args[1], column) != 1:
        return None
    if any(each.args[0] is not True or stride_along(each.args[1], depths[0]) is None for each in (left, right)):
        return None
    # Whole vectors are read from the matrix, so its rows must be padded to them.
    matrix = next(each for each in node.loads if frame.flat(each.detail) is right.detail)
    padded = matrix.detail.shape[-1]
    if matrix.args[-1] is not column or not isinstance(padded, int) or padded < -(-column.extent // lanes) * lanes:
        return None
    epilogue = transform(value, lambda each: each.reads, lambda e, args: SUM if e is totals[0] else rebuild(e, args))
    return _Generator(node, frame, apart, rows[-1], column, depths[0], left, right, epilogue).kernel()


class _Generator:
    def __init__(
        self,
        node: Update,
        frame: Frame,
        apart: Sequence[Expr],
        row: Expr,
        column: Expr,
        depth: Expr,
        left: Expr,
        right: Expr,
        epilogue: Term,
    ) -> None:
        self.node, self.frame, self.f, self.emit = node, frame, frame.function, Emitter(frame, frame.flat(node.output))
        self.row, self.column, self.depth, self.left, self.right = row, column, depth, left, right
        self.epilogue, self.address = epilogue, frame.address(node.output, node.indices)
        self.outer = [each for each in apart if each is not row]
        self.ordered = [each for each in axes(node.extents)[:-1] if variables_of(each) and each not in apart]
        # Four vectors hide the latency of a single row. The sums, those and one broadcast must fit the registers, so
        # with few registers several rows do better with three.
        self.lanes, registers = frame.target.lanes, frame.target.registers
        self.has_many_rows = frame.context.hint(row.extent) > 2
        self.vectors = 3 if registers <= 16 and self.has_many_rows else 4
        self.height = min((registers - self.vectors - 1) // self.vectors, 6)
        self.width = self.lanes * self.vectors
        self.kept = self.f.stack(4 * self.height * self.width)

    def kernel(self) -> Kernel:
        frame, f, rows = self.frame, self.f, self.row.extent
        others = math.prod(each.extent for each in self.outer)
        block = even_part(rows, clamp(rows * others // THREADS, 1, _MOST_TILES * self.height))
        counts = [*(each.extent for each in self.outer), (rows + block - 1) // block]
        with frame.tasks(counts) as (*outer, number), self.emit.scope(dict(zip(self.outer, outer, strict=True))):
            first = number * frame.size(block)
            self._steps(self.ordered, first, f.minimum(frame.size(block), frame.size(rows) - first))
        products = math.prod(self.node.extents) * self.depth.extent
        return frame.finish("recurrence", self.node, math.prod(counts), products // self.lanes, 2 * products)

    def _steps(self, ordered: Sequence[Expr], top: Register, rows: Register) -> None:
        f, columns = self.f, self.column.extent
        assert isinstance(columns, int)
        if ordered:
            with f.loop(0, self.frame.size(ordered[0].extent)) as step, self.emit.scope({ordered[0]: step}):
                self._steps(ordered[1:], top, rows)
            return
        whole, heights = columns - columns % self.width, sorted({1, 2, (self.height + 2) // 2, self.height})
        with f.loop(0, self.frame.size(columns), self.width) as start, f.loop(0, rows, self.height) as offset:
            first, count = top + offset, f.minimum(rows - offset, self.height)
            self._prefetch(first, count, start)
            for is_last, width in ((False, self.width if whole else 0), (True, columns - whole)):
                if width:
                    with f.when(start >= whole if is_last else start < whole):
                        by_height(f, count, heights, functools.partial(self._tile, first, count, start, width))
            self._finish(first, count, start)

    def _prefetch(self, first: Register, count: Register, left: Register) -> None:
        """Asks for the inputs and the places of a tile's results, which then arrive while it multiplies."""
        f, emit, output = self.f, self.emit, self.frame.flat(self.node.output)
        given = [each for each in loads(self.epilogue) if each.detail is not output and self.row in each.variables]
        with f.loop(0, count) as i, emit.scope({self.row: first + i, self.column: left}):
            for tensor, address in ((output, self.address), *((each.detail, each.args[1]) for each in given)):
                start = emit.pointer(tensor, address)
                for offset in (*range(0, 4 * self.width, 64), 4 * self.width - 1):
                    f.prefetch(start.at(offset, "i8"), 1)

    def _tile(self, first: Register, count: Register, column: Register, width: int, height: int) -> None:
        def start_of(operand: Expr, row: Register) -> Register:
            with self.emit.scope({self.row: row, self.column: column}):
                return self.emit.pointer(operand.detail, linear_in(operand.args[1], self.depth)[0])

        rows = [start_of(self.left, first + self.f.minimum(count - 1, i)) for i in range(height)]
        strides = (self.frame.size(stride_along(each.args[1], self.depth)) for each in (self.left, self.right))
        arguments = [self.frame.size(self.depth.extent), *strides, start_of(self.right, first), self.kept, *rows]
        # In a function of its own, since LLVM would keep the gates' constants in registers and spill the sums.
        f = self.frame.call_helper(arguments)
        depth, along, down, matrix, kept, *rows = f.parameters
        sums = Accumulators(f, height, -(-width // self.lanes), self.lanes)
        with f.loop(0, depth) as k:
            sums.add_product([row.at(k * along) for row in rows], matrix.at(k * down))
            # The rows of the matrix are too far apart for the processor to expect them.
            for line in range(0, 4 * self.width if self.has_many_rows else 0, 64):
                f.prefetch(matrix.at((k + _ROWS_AHEAD) * down).at(line, "i8"), 1)
        sums.store(kept, self.width)

    def _finish(self, first: Register, count: Register, left: Register) -> None:
        """Each of a few phases, as the gates of a cell are, has code for its own part of the formula alone."""
        phase = self.ordered[-1] if self.ordered else None
        if phase is None or phase.extent not in range(_MOST_PHASES + 1):
            self._store(self.epilogue, first, count, left)
            return
        for number in range(highest(phase.extent)):
            with self.f.when(self.emit(phase).equals(number)):
                self._store(substitute(self.epilogue, {phase: number}), first, count, left)

    def _store(self, epilogue: Term, first: Register, count: Register, left: Register) -> None:
        f, emit, columns = self.f, self.emit, self.column.extent
        width = f.minimum(self.frame.size(columns) - left, self.width)
        with f.loop(0, count) as i, emit.scope({self.row: first + i}), f.hoisting(), f.loop(0, width, self.lanes) as j:
            total = f.load(self.kept.at(i * self.width + j), lanes=self.lanes)
            with emit.scope({SUM: total}, emit.vector_at(self.column, left + j)):
                emit.store(self.node.output, self.address, emit(epilogue))
