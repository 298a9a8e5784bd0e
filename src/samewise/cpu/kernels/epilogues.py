"""The epilogue of a product, on the sums of one tile."""

from __future__ import annotations

import math

from samewise.codegen.builder import Register
from samewise.codegen.emitter import Emitter, Lanes
from samewise.codegen.kernel import Region
from samewise.cpu.kernels.tiles import Accumulators
from samewise.ir.bands import goes_by_rows
from samewise.ir.dtypes import FLOAT32
from samewise.ir.expr import Expr, Term, variables_of
from samewise.ir.layout import as_one_axis, linear_in, stride_along
from samewise.ir.rewriting import loads, walk
from samewise.ir.tiled import SUM, Product

_CHEAP, _MOST_OPERATIONS = ("add", "subtract", "multiply", "fma", "minimum", "maximum"), 6


def _is_light(formula: Term, address: Term, lane: Term) -> bool:
    """Whether an epilogue is so few instructions that it pays to write it out for each register of sums."""
    parts = [
        each for each in walk([formula], lambda each: each.op != "load") if each.op not in ("constant", "variable")
    ]
    reads = loads(formula)
    in_rows = all(stride_along(place, lane) == 1 for place in (address, *(each.args[1] for each in reads)))
    is_plain = all(each.dtype is FLOAT32 and each.op in _CHEAP for each in parts)
    return in_rows and is_plain and len(parts) <= _MOST_OPERATIONS and all(each.args[0] is True for each in reads)


class TileEpilogue:
    """`row` counts through all the node's rows. A tile has `width` columns from `left`, and rows from `first`."""

    def __init__(self, emit: Emitter, node: Product, row: Expr, width: int) -> None:
        self.emit, self.node, self.row, self.width = emit, node, row, width
        terms = [emit.frame.flattened(node.epilogue), emit.frame.address(node.output, node.place)]
        self.formula, self.address = as_one_axis(node.rows, row, terms)
        self.is_light = _is_light(self.formula, self.address, node.column)

    def offer_rows(self) -> None:
        """Makes the kernel a possible stage, with its rows as units, if those are in the order of its output."""
        node, frame = self.node, self.emit.frame
        if goes_by_rows(node.rows, node.output, node.place, frame.context.orders):
            frame.region = Region(math.prod(each.extent for each in node.rows))

    def prefetch(self, first: Register, left: Register) -> None:
        """Asks for the lines that it will read and write, which arrive while the tile multiplies."""
        f, emit, column = self.emit.f, self.emit, self.node.column
        places = [(self.node.output, self.address), *((each.detail, each.args[1]) for each in loads(self.formula))]
        for tensor, address in places:
            if self.row in variables_of(address) and not loads(address) and stride_along(address, column) == 1:
                with f.loop(0, self.node.tile.rows) as i, emit.scope({self.row: first + i, column: left}):
                    pointer = emit.pointer(tensor, address)
                    for line in range(0, self.width * tensor.dtype.itemsize, 64):
                        f.prefetch(pointer.at(line, "i8"))

    def store_registers(self, sums: Accumulators, first: Register, left: Register) -> None:
        """For a tile that is all inside the output."""
        emit, column = self.emit, self.node.column
        starts = [linear_in(each, column)[0] for each in (self.address, *(x.args[1] for x in loads(self.formula)))]
        for i, cells in enumerate(sums.cells):
            with emit.scope({self.row: first + i}):
                for start in starts:
                    emit.index(start)
                for j, cell in enumerate(cells):
                    with emit.scope({SUM: cell.get()}, Lanes(column, left + j * sums.lanes, cell.lanes)):
                        emit.store(self.node.output, self.address, emit(self.formula))

    def store(self, sums: Register, first: Register, count: Register, left: Register) -> None:
        f, emit, column, lanes = self.emit.f, self.emit, self.node.column, self.emit.frame.target.lanes
        width = f.minimum(emit.frame.size(column.extent) - left, self.width)
        with f.loop(0, width, lanes) as j, emit.scope(lanes=emit.vector_at(column, left + j)):
            emit.hoist([self.formula])
            with f.loop(0, count) as i:
                total = f.load(sums.at(i * self.width + j), lanes=lanes)
                with emit.scope({self.row: first + i, SUM: total}):
                    emit.store(self.node.output, self.address, emit(self.formula))
