"""Expressions -> instructions, inside loops that a generator lays out.

One variable at a time may be spread over the lanes of a vector; whatever depends on it is a vector, and the rest
stays scalar. Terms must be flattened first (`Frame.flattened`).
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from samewise.codegen import instructions
from samewise.codegen.builder import BYTES, Operand, Register, Variable
from samewise.codegen.instructions import index_kind, kind_of, stored_kind
from samewise.codegen.kernel import Frame
from samewise.codegen.vectorising import LaneChooser, likely, window_of
from samewise.ir import sizes
from samewise.ir.dtypes import BOOL, FLOAT32, INDEX
from samewise.ir.elements import Tensor, identity, reduce_over
from samewise.ir.expr import Expr, Term, dtype_of, highest, lowest, variable, variables_of, varies
from samewise.ir.layout import linear_in, merge_axes
from samewise.ir.rewriting import substitute, walk
from samewise.ir.scalars import all_of, parts_of

# A float32 sum takes this many terms in each lane before it is added to the total, which bounds its error.
_SUM_BLOCK = 128
_MOST_UNROLLED = 4
# No span is this long.
_FAR = 1 << 30


@dataclass(frozen=True)
class Lanes:
    """`variable` is `first`, `first + 1` and so on, in the lanes that `active` leaves on.

    If it `is_aligned`, `first` is known to be a multiple of `count`. A `span` is the start and the end of a short
    range, which this and many other vectors lie in.
    """

    variable: Expr
    first: Register
    count: int
    active: Register | None = None
    is_aligned: bool = False
    span: tuple[Register, Register] | None = None


class Emitter:
    """`changing` is a tensor that the kernel both reads and writes, so that nothing read from it may be kept."""

    def __init__(self, frame: Frame, changing: Tensor | None = None) -> None:
        self.frame, self.f, self._changing = frame, frame.function, changing
        self.chooser = LaneChooser(frame.context.hint, frame.target.lanes)
        self.lanes: Lanes | None = None
        self._values: dict[Expr, Register] = {}
        self._depths: dict[Expr, int] = {}

    def __call__(self, term: Term) -> Register:
        if not isinstance(term, Expr):
            return instructions.constant(self.f, term, dtype_of(term))
        if term not in self._values:
            for node in walk([term], self._enter):
                operands = [self(arg) for arg in node.args]
                self._values[node] = instructions.operation(node, operands, self.frame.target.has_scalef)
        return self._values[term]

    @contextlib.contextmanager
    def scope(self, values: Mapping[Term, Register] | None = None, lanes: Lanes | None = None) -> Iterator[None]:
        """Gives variables their values. What is computed inside is forgotten at the end."""
        saved = self._values, self._depths, self.lanes
        bound = {key: value for key, value in (values or {}).items() if isinstance(key, Expr)}
        if lanes is not None:
            self.lanes = lanes
            kind = index_kind(lanes.variable + lanes.count)
            bound[lanes.variable] = lanes.first.resize(kind) + self.f.sequence(range(lanes.count), kind)
        stale = bound.keys() & self._depths.keys()
        kept = {k: v for k, v in self._values.items() if k.variables.isdisjoint(stale)} if stale else self._values
        self._values = {**kept, **bound}
        self._depths = {**self._depths, **{key: len(self._depths) + k for k, key in enumerate(bound)}}
        yield
        self._values, self._depths, self.lanes = saved

    def hoist(self, terms: Sequence[Term], loads: bool = True) -> None:
        """Computes every part of `terms` that the variables so far settle. Without `loads`, the loop that follows
        may be empty, and a load is left for it.
        """
        unsettled: set[Expr] = set()
        if self._changing is not None or not loads:
            for node in walk(terms, lambda node: node.reads and node not in self._values):
                changes = node.op == "load" and node.detail is self._changing
                held = not unsettled.isdisjoint(arg for arg in node.args if isinstance(arg, Expr))
                if changes or (node.op == "load" and not loads) or (held and (node.op != "reduce" or self._changing)):
                    unsettled.add(node)

        def enter(node: Expr) -> bool:
            if node in self._values or not varies(node):
                return False
            if node not in unsettled and node.variables <= self._depths.keys():
                self(node)
                return False
            if node.op == "reduce" and loads and any(lowest(each.extent) < 1 for each in node.detail[1]):
                self.hoist(node.args, loads=False)
                return False
            return True

        for _ in walk(terms, enter):
            pass

    def store(self, tensor: Tensor, address: Term, value: Register, condition: Term = True) -> None:
        f, lanes = self.f, self.lanes
        value = value.resize("i8", signed=False) if tensor.dtype is BOOL else value
        uniform, mask = self._masks(condition)
        pointer = self.pointer(tensor, address)
        with f.when(uniform) if uniform else contextlib.nullcontext():
            if lanes is None:
                f.store(value, pointer)
            else:
                f.store(f.like(value, value.kind, lanes.count), pointer, mask)

    def pointer(self, tensor: Tensor, address: Term) -> Register:
        """A scalar if the lanes' elements lie in a row, and otherwise one pointer for each lane."""
        kind, base, lanes = stored_kind(tensor.dtype), self.frame.pointer(tensor), self.lanes
        if lanes is None or lanes.variable not in variables_of(address):
            return base.at(self.index(address), kind)
        start, step, rest = linear_in(address, lanes.variable)
        if step == 1 and rest == 0:
            return base.at(self.index(start), kind).at(lanes.first, kind)
        if window_of(address, lanes.variable, lanes.count, lanes.is_aligned) == list(range(lanes.count)):
            return base.at(self._in_first_lane(address, lanes), kind)
        if rest == 0 and not varies(step):
            stride, fits = self.frame.size(step), index_kind(step * lanes.count)
            offsets = self.f.sequence(range(lanes.count), fits) * stride.resize(fits)
            return base.at(self.index(start) + lanes.first * stride, kind).at(offsets, kind)
        return base.at(self.index(start), kind).at(self(address - start), kind)

    def _in_first_lane(self, index: Term, lanes: Lanes) -> Register:
        first = variable(lanes.variable.extent)
        with self.scope({first: lanes.first}):
            return self.index(substitute(index, {lanes.variable: first}))

    def index(self, term: Term) -> Register:
        return self(term) if isinstance(term, Expr) else self.frame.size(term)

    def vector_at(self, along: Term, first: Register, extent: Term | None = None) -> Lanes:
        """One vector from `first`, a multiple of its lanes, masked at `extent`, which defaults to that of `along`."""
        count = self.frame.target.lanes
        if extent is None:
            extent = along.extent if isinstance(along, Expr) else 1
        active = None if extent % count == 0 else self.f.first_lanes(self.frame.size(extent) - first, count)
        # An axis of one element has no variable of its own.
        return Lanes(along if isinstance(along, Expr) else variable(2), first, count, active)

    def sweep(
        self,
        along: Expr,
        start: Operand,
        end: Operand,
        count: int,
        body: Callable[[], None],
        *,
        may_repeat: bool = False,
        is_short: bool = False,
    ) -> None:
        """Calls `body` in loops that cover a range with vectors: of `count` lanes while they fit, then masked.
        `start` is a multiple of `count`, and `end` is one too, or else the variable's extent.

        If `body` `may_repeat` an element, the last vector overlaps the one before it instead, since masks are slow on
        most processors. If the range `is_short`, as a task's is, 32 bits count through it.
        """
        f, narrow, is_whole = self.f, min(count, self.frame.target.lanes), along.extent % count == 0
        start, end = f.alike(start, end)
        span, overlaps = (start, end) if is_short else None, may_repeat and not is_whole
        if is_whole or (overlaps and lowest(along.extent) >= count):
            middle = end
        else:
            middle = f.select(end >= count, end, start) if overlaps else end - (end - start) % count
        if highest(along.extent) >= count:
            with f.hoisting(), f.loop(start, middle, count) as step:
                first = f.minimum(step, end - count) if overlaps else step
                with self.scope(lanes=Lanes(along, first, count, None, not overlaps, span)):
                    body()
        if middle is not end:
            with f.loop(middle, end, narrow) as first:
                active = None if along.extent % narrow == 0 else f.first_lanes(end - first, narrow)
                with self.scope(lanes=Lanes(along, first, narrow, active, is_aligned=True)):
                    body()

    def _enter(self, node: Expr) -> bool:
        """Emits what is no plain operation on its operands."""
        if node in self._values:
            return False
        if node.op == "constant":
            value = instructions.constant(self.f, node.detail, node.dtype)
        elif not varies(node) and (node.dtype in (INDEX, BOOL) or node.op == "symbol"):
            value = self.frame.size(node)
            value = value.convert("bitcast" if node.dtype.is_float else "trunc", kind_of(node.dtype))
        elif node.op in ("sum", "product"):
            value = self._polynomial(node)
        elif node.op == "load":
            value = self._load(node)
        elif node.op == "reduce":
            value = self._reduce(node)
        elif node.op == "nonnegative" and (edge := self._edge(node.args[0])) is not None:
            value = edge
        elif node.op == "zero" and (edge := self._edge(node.args[0])) and (other := self._edge(-node.args[0])):
            value = edge & other
        elif node.op == "variable":
            raise AssertionError(f"{node} has no value here")
        else:
            return True
        self._values[node] = value
        return False

    def _edge(self, index: Term) -> Register | None:
        """The lanes in which `index` is not negative, if it counts up or down along them. That needs no wide vector."""
        lanes = self.lanes
        if lanes is None or lanes.variable not in variables_of(index) or index_kind(index) != "i64":
            return None
        start, step, rest = linear_in(index, lanes.variable)
        if rest != 0 or step not in (1, -1) or (isinstance(start, Expr) and start.reads):
            return None
        return ~self._before(0 - self.index(start), lanes) if step == 1 else self._before(self.index(start) + 1, lanes)

    def _before(self, end: Register, lanes: Lanes) -> Register:
        f = self.f
        if lanes.span is None:
            return f.first_lanes(end - lanes.first, lanes.count)
        origin, _ = lanes.span
        bound = f.minimum(f.maximum(end - origin, -_FAR), _FAR).resize("i32")
        return f.sequence(range(lanes.count)) + (lanes.first - origin).resize("i32") < bound

    def _polynomial(self, node: Expr) -> Register:
        """The terms of outer loops come first, so that LLVM can hoist their sum."""
        parts, constant = sizes.terms(node)
        fixed = sizes.from_terms({term: c for term, c in parts.items() if not varies(term)}, constant)
        total = self.frame.size(fixed)
        moving = [term for term in parts if varies(term)]
        for term in sorted(moving, key=lambda term: max((self._depths[v] for v in term.variables), default=-1)):
            scale = sizes.product(tuple(each for each in sizes.factors(term) if not varies(each))) * parts[term]
            factors = [self(each) for each in sizes.factors(term) if varies(each)]
            is_vector = total.lanes > 1 or any(each.lanes > 1 for each in factors)
            kind = index_kind(node) if is_vector else "i64"
            scaled = functools.reduce(lambda a, b: a * b.resize(a.kind), factors, self.frame.size(scale).resize(kind))
            total = total.resize(kind) + scaled
        return total

    def _masks(self, condition: Term) -> tuple[Register | None, Register | None]:
        """The part of a condition that all lanes share, and the rest with the active lanes."""
        parts = parts_of("and", condition)
        lanes = self.lanes
        apart = [part for part in parts if lanes is not None and lanes.variable in variables_of(part)]
        shared = all_of(*(part for part in parts if part not in apart))
        mask = lanes.active if lanes is not None else None
        if apart:
            mask = self(all_of(*apart)) & mask if mask else self(all_of(*apart))
        return None if shared is True else self(shared), mask

    def _load(self, node: Expr) -> Register:
        f, (condition, address), kind = self.f, node.args, stored_kind(node.dtype)
        lanes = self.lanes if self.lanes is not None and self.lanes.variable in node.variables else None
        uniform, mask = self._masks(condition)
        if lanes and mask is None and (picked := self._picked(node, lanes, uniform)):
            return picked
        is_whole = mask is None and uniform is None and node.dtype is not BOOL
        if lanes and is_whole and self.chooser.is_mostly_in_a_row(address, lanes.variable):
            return self._load_mostly_in_a_row(node, lanes)
        pointer, count = self.pointer(node.detail, address), 1
        if lanes is None:
            mask = None
        elif lanes.variable in variables_of(address):
            count = lanes.count
        else:
            assert mask is not None
            anywhere = f.call(f"llvm.vector.reduce.or.{mask.mangled}", [mask], "i1")
            uniform, mask = anywhere & uniform if uniform else anywhere, None
        if uniform is not None and pointer.lanes > 1:
            mask = mask & uniform if mask else uniform
        elif uniform is not None:
            # Reading a harmless place costs less than a branch.
            pointer = f.select(uniform, pointer, f.zeros(count * BYTES[kind]))
        if lanes is not None and mask is not lanes.active and pointer.lanes == 1 and self._lacks_masks(kind):
            value = self._load_mostly_whole(pointer, kind, count, mask)
        else:
            value = f.load(pointer, kind, count, mask)
        value = f.like(value, kind, lanes.count) if lanes is not None else value
        return ~value.equals(0) if node.dtype is BOOL else value

    def _load_mostly_in_a_row(self, node: Expr, lanes: Lanes) -> Register:
        f, address, kind = self.f, node.args[1], stored_kind(node.dtype)
        value, is_loaded, end = f.variable(0, kind, lanes.count), f.label(), lanes.first + lanes.count

        def load_if_in_a_row(low: Register, high: Register) -> None:
            first, last = (self._in_first_lane(address, dataclasses.replace(lanes, first=at)) for at in (low, high - 1))
            with f.when((last - first).equals(high - 1 - low) & (lanes.first >= low) & (end <= high)):
                pointer = self.frame.pointer(node.detail).at(first - low, kind).at(lanes.first, kind)
                value.set(f.load(pointer, kind, lanes.count))
                f.jump(is_loaded)

        if lanes.span is not None:
            # One test, which is hoisted, mostly serves all but the vectors at the ends.
            load_if_in_a_row(lanes.span[0] + lanes.count, lanes.span[1] - lanes.count)
        with self.scope():
            load_if_in_a_row(lanes.first, end)
            value.set(f.load(self.pointer(node.detail, address), kind, lanes.count))
        f.place(is_loaded)
        return value.get()

    def _lacks_masks(self, kind: str) -> bool:
        """Whether LLVM makes a branch for each lane of a masked load."""
        return BYTES[kind] < 4 and "avx512bw" not in self.frame.target.needs

    def _load_mostly_whole(self, pointer: Register, kind: str, count: int, mask: Register | None) -> Register:
        f = self.f
        if mask is None:
            return f.load(pointer, kind, count)
        is_whole = f.call(f"llvm.vector.reduce.and.{mask.mangled}", [mask], "i1")
        value = f.variable(0, kind, count)
        for condition, own in ((is_whole, None), (~is_whole, mask)):
            with f.when(condition):
                value.set(f.load(pointer, kind, count, own))
        return value.get()

    def _picked(self, node: Expr, lanes: Lanes, uniform: Register | None) -> Register | None:
        """A load as a shuffle of two vectors, which overlap so as to read nothing beyond the elements at the ends."""
        f, address, kind = self.f, node.args[1], stored_kind(node.dtype)
        offsets = window_of(address, lanes.variable, lanes.count, lanes.is_aligned)
        if offsets is None or offsets == list(range(lanes.count)) or not any(offsets) or node.dtype is BOOL:
            return None
        least, span = min(offsets), max(offsets) - min(offsets) + 1
        width = min(1 << span.bit_length() - 1, lanes.count)
        pointer = self.frame.pointer(node.detail).at(self._in_first_lane(address, lanes) + least, kind)
        if uniform is not None:
            pointer = f.select(uniform, pointer, f.zeros(span * BYTES[kind]))
        low, high = (f.load(pointer.at(start, kind), kind, width) for start in (0, span - width))
        places = (offset - least for offset in offsets)
        return f.shuffle(low, high, [place if place < width else place + 2 * width - span for place in places])

    def _reduce(self, node: Expr) -> Register:
        kind, variables = node.detail
        variables, (body,) = merge_axes(variables, node.args)
        outer = self.lanes
        if outer is not None and outer.variable in node.variables:
            return self._accumulate(kind, variables, body, None, outer.count)
        merged = reduce_over(kind, tuple(variables), body)
        lane = self.chooser.of_reduction(merged)[1] if isinstance(merged, Expr) and merged.op == "reduce" else None
        self.lanes = None
        if lane is None:
            total = self._accumulate(kind, variables, body, None, 1)
        else:
            width = self.frame.target.lanes
            # Several vectors hide the latency of the chain of additions.
            long = likely(lane.extent, self.frame.context.hint) >= 8 * width
            count = width * (4 if long and node.dtype.bits <= 32 else 1)
            total = self._accumulate(kind, [*(v for v in variables if v is not lane), lane], body, lane, count)
            total = self._fold(kind, total, node)
        self.lanes = outer
        return total

    def _accumulate(self, kind: str, variables: Sequence[Expr], body: Term, lane: Expr | None, count: int) -> Register:
        """The reduction over `variables`, of which the last may be `lane`; the result has `count` lanes."""
        f, dtype = self.f, dtype_of(body)
        if not variables:
            value = self(body)
            return f.like(value.resize("i64") if dtype is INDEX else value, value.kind, count)
        along, inner = variables[0], variables[1:]
        self.hoist([body], loads=all(lowest(each.extent) > 0 for each in variables))
        if along is not lane and isinstance(along.extent, int) and along.extent <= _MOST_UNROLLED and len(inner) < 2:
            # A sum starts from +0, and so is never -0.
            parts = [self(identity(kind, dtype))] if kind == "sum" and dtype.is_float else []
            for step in range(along.extent):
                with self.scope({along: f.constant(step)}):
                    parts.append(self._accumulate(kind, inner, body, lane, count))
            return functools.reduce(lambda a, b: self._combine(kind, a, b, body), parts)

        empty = self(identity(kind, dtype))

        def add_range(total: Variable, start: Register, end: Register) -> None:
            def add_vector() -> None:
                assert self.lanes is not None
                value = self._accumulate(kind, (), body, None, self.lanes.count)
                value = f.select(self.lanes.active, value, empty) if self.lanes.active else value
                while value.lanes < count:
                    value = f.shuffle(value, f.like(empty, empty.kind, value.lanes), range(2 * value.lanes))
                total.set(self._combine(kind, total.get(), value, body))

            if along is lane:
                self.sweep(along, start, end, count, add_vector)
                return
            with f.loop(start, end) as index, self.scope({along: index}):
                total.set(self._combine(kind, total.get(), self._accumulate(kind, inner, body, lane, count), body))

        total, extent = f.variable(empty, lanes=count), self.frame.size(along.extent)
        block = _SUM_BLOCK * (count if along is lane else 1)
        if kind == "sum" and dtype is FLOAT32 and highest(along.extent) > block:
            wide = f.variable(0.0, "double", count)
            with f.loop(0, extent, block) as start:
                total.set(0.0)
                add_range(total, start, f.minimum(start + block, extent))
                wide.set(wide.get() + total.get().convert("fpext", "double"))
            return wide.get().convert("fptrunc", "float")
        add_range(total, f.constant(0), extent)
        return total.get()

    def _combine(self, kind: str, a: Register, b: Register, like: Term) -> Register:
        return instructions.combine(kind, a, b, dtype_of(like))

    def _fold(self, kind: str, vector: Register, like: Term) -> Register:
        while vector.lanes > 2:
            low, high = range(vector.lanes // 2), range(vector.lanes // 2, vector.lanes)
            vector = self._combine(
                kind, self.f.shuffle(vector, vector, low), self.f.shuffle(vector, vector, high), like
            )
        return self._combine(kind, self.f.lane(vector, 0), self.f.lane(vector, 1), like)
