"""What the kernels that slide a window over a channels-last image share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from samewise.codegen.builder import Operand, Register
from samewise.codegen.emitter import Emitter, Lanes
from samewise.codegen.kernel import Frame, Region
from samewise.ir.bands import goes_by_rows
from samewise.ir.expr import Term
from samewise.ir.tiled import SUM, Window

_POINTERS = 8
# The outputs that are summed at once. Eight hide the latency of additions; widths are mostly multiples of 7 or of 8.
RUNS = (7, 8)


class Pixels:
    """A table with the address of each pixel of a patch, or of a run of zeros where the patch is outside the image."""

    def __init__(self, frame: Frame, node: Window, rows: int, columns: int) -> None:
        self.frame, self.node, self.rows = frame, node, rows
        self.stride = -(-columns // _POINTERS) * _POINTERS
        f, lanes, channels = frame.function, frame.target.lanes, node.input.shape[1]
        self.table = f.stack(8 * rows * self.stride)
        self.zeros = frame.scratch(4 * (channels + lanes))
        with f.loop(0, frame.size(channels), lanes) as c:
            f.store(f.constant(0.0, "float", lanes), self.zeros.at(c))

    def point_at(self, image: Register, top: Register, left: Register, row_step: int = 1) -> None:
        """`top` and `left` count from the corner of the padding."""
        frame, f = self.frame, self.frame.function
        channels, height, width = map(frame.size, self.node.input.shape[1:])
        top, left = top - frame.size(self.node.padding[0]), left - frame.size(self.node.padding[1])
        for j in range(0, self.stride, _POINTERS):
            steps = f.sequence(range(j, j + _POINTERS), "i64")
            is_inside, offsets = f.compare("ult", steps + left, width), steps * channels
            with f.loop(0, self.rows) as i:
                y = top + i * row_step
                start = frame.pointer(self.node.input).at(((image * height + y) * width + left) * channels)
                pointers = f.select(is_inside & f.compare("ult", y, height), start.at(offsets), self.zeros)
                f.store(pointers, self.table.at(i * self.stride + j, "ptr"))

    def address(self, row: Operand, column: Operand) -> Register:
        return self.frame.function.load(self.table.at(row * self.stride + column, "ptr"), "ptr")

    def load(self, row: Operand, column: Operand, lanes: Lanes) -> Register:
        return self.frame.function.load(self.address(row, column).at(lanes.first), lanes=lanes.count, mask=lanes.active)


class Ending:
    """The epilogue, with a vector of channels at a time."""

    def __init__(self, frame: Frame, node: Window) -> None:
        self.frame, self.node, self.emit = frame, node, Emitter(frame)
        self.formula, self.address = frame.flattened(node.epilogue), frame.address(node.output, node.place)

    def offer(self, region: Region) -> None:
        """Makes the kernel a possible stage, if its rows are those of its output."""
        node, (image, _, row, _) = self.node, self.node.variables
        if goes_by_rows((image, row), node.output, node.place, self.frame.context.orders):
            self.frame.region = region

    def lanes(self, channels: Term, first: Register) -> Lanes:
        return self.emit.vector_at(self.node.variables[1], first, channels)

    @contextlib.contextmanager
    def channels(self, image: Register, lanes: Lanes) -> Iterator[None]:
        with self.emit.scope({self.node.variables[0]: image}), self.emit.scope(lanes=lanes):
            self.emit.hoist([self.formula])
            yield

    def store(self, row: Register, column: Register, total: Register) -> None:
        with self.emit.scope({self.node.variables[2]: row, self.node.variables[3]: column, SUM: total}):
            self.emit.store(self.node.output, self.address, self.emit(self.formula))
