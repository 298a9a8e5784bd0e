"""The table of where each row of a product starts for each tap, which stands in for im2col and for padding."""

from __future__ import annotations

import contextlib
import math

from samewise.codegen.builder import Register
from samewise.codegen.emitter import Emitter, Lanes
from samewise.ir.expr import Expr, Term, variable, variables_of
from samewise.ir.layout import as_one_axis, linear_in, merge_axes, stride_along
from samewise.ir.rewriting import loads, substitute
from samewise.ir.tiled import Product

# The pointers that are written at once.
_LANES = 8


class RowTable:
    """For a block of at most `block` rows. A tap that is outside the image points at a run of zeros.

    The groups of a convolution read the same pixels, so they share a table: each is `group_stride` further along the
    depth. For any other batch that is None, and the batch's variables must have their values when the table is filled.
    """

    def __init__(self, emit: Emitter, node: Product, row: Expr) -> None:
        self._emit, self._frame, self._f, self._node, self._row = emit, emit.frame, emit.f, node, row
        left = emit.frame.flattened(node.left)
        self._source, self._inside = left.detail, left.args[0]
        self._start, self.stride, _ = linear_in(left.args[1], node.depth)
        self._depth = node.depth.extent if isinstance(node.depth, Expr) else 1
        self.group_stride: Term | None = None
        if len(node.batch) == 1 and node.batch[0] not in variables_of(self._inside):
            (group,) = node.batch
            if self.stride == 1 and stride_along(self._start, group) == self._depth:
                self.group_stride, self._start = self._depth, substitute(self._start, {group: 0})

    def allocate(self, block: Term) -> None:
        frame, f, lanes = self._frame, self._f, self._frame.target.lanes
        self._taps = math.prod(each.extent for each in self._node.taps)
        self._length = frame.size(block + _LANES)
        self._entries = frame.scratch((block + _LANES) * self._taps * 8)
        if self._inside is not True:
            length = self._depth * (1 if self.group_stride is None else self._node.batch[0].extent)
            self._zeros = frame.scratch((length + lanes) * 4)
            with f.loop(0, frame.size(length), lanes) as k:
                f.store(f.constant(0.0, "float", lanes), self._zeros.at(k))
        if self._node.scale != 1:
            self._scaled = frame.scratch(block * (self._depth + lanes) * 4)

    def starts(self, tap: Register, row: Register, count: int) -> list[Register]:
        """Of so many rows, from that row of the block."""
        entries = self._entries.at(tap * self._length + row, "ptr")
        return [self._f.load(entries.at(i, "ptr"), "ptr") for i in range(count)]

    def fill(self, first: Register, count: Register) -> None:
        """It goes a line of the image at a time, since a vector of rows would need a division for each."""
        frame, f = self._frame, self._f
        merged, terms = merge_axes(self._node.rows, [self._start, self._inside])
        if len(merged) < 2:
            self._fill_line(self._row, as_one_axis(merged, self._row, terms), first, count, self._entries)
        else:
            *outer, inner = merged
            line, width = variable(math.prod(each.extent for each in outer)), frame.size(inner.extent)
            with f.loop(first // width, (first + count + width - 1) // width) as number:
                start, end = f.maximum(number * width, first), f.minimum((number + 1) * width, first + count)
                with self._emit.scope({line: number}):
                    entries = self._entries.at(start - first, "ptr")
                    self._fill_line(
                        inner, as_one_axis(outer, line, terms), start - number * width, end - start, entries
                    )
        if self._node.scale != 1:
            self._scale_rows(first, count)
        # The rows that fill up the last tile repeat the last real one.
        with f.loop(0, frame.size(self._taps)) as tap:
            end = self._entries.at(tap * self._length + count, "ptr")
            f.store(f.like(f.load(end.at(-1, "ptr"), "ptr"), "ptr", _LANES), end)

    def _fill_line(self, along: Expr, terms: list[Term], first: Register, count: Register, entries: Register) -> None:
        """A last vector runs over into what is written next."""
        frame, f, emit, (start, inside) = self._frame, self._f, self._emit, terms
        with emit.scope(), contextlib.ExitStack() as loops:
            emit.hoist(terms, loads=False)
            k = loops.enter_context(f.loop(0, count, _LANES))
            active = f.first_lanes(count - k, _LANES) if loads(*terms) else None
            loops.enter_context(emit.scope(lanes=Lanes(along, first + k, _LANES, active)))
            place = f.variable(entries.at(k, "ptr"))
            for tap in self._node.taps:
                emit.hoist(terms, loads=False)
                loops.enter_context(emit.scope({tap: loops.enter_context(f.loop(0, frame.size(tap.extent)))}))
            pointers = emit.pointer(self._source, start)
            if pointers.lanes == 1:
                pointers = pointers.at(
                    f.sequence(range(_LANES) if along in variables_of(start) else [0] * _LANES, "i64")
                )
            f.store(pointers if inside is True else f.select(emit(inside), pointers, self._zeros), place.get())
            place.set(place.get().at(self._length, "ptr"))

    def _scale_rows(self, first: Register, count: Register) -> None:
        """Points the table at scaled copies."""
        frame, f, emit, node, lanes = self._frame, self._f, self._emit, self._node, self._frame.target.lanes
        scale = frame.flattened(node.scale)
        (start,) = as_one_axis(node.rows, self._row, [linear_in(scale.args[1], node.depth)[0]])
        with f.loop(0, count) as i, emit.scope({self._row: first + i}):
            entry, copy = self._entries.at(i, "ptr"), self._scaled.at(i * frame.size(self._depth + lanes))
            factors = f.load(entry, "ptr"), emit.pointer(scale.detail, start)
            with f.loop(0, frame.size(self._depth), lanes) as k:
                mask = emit.vector_at(node.depth, k).active
                x, by = (f.load(each.at(k), lanes=lanes, mask=mask) for each in factors)
                f.store(x * by, copy.at(k))
            f.store(copy, entry)
