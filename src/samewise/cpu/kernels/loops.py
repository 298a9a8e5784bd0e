"""The kernels of `Compute`, `Concatenation` and `Update`: a nest of loops around one store."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from samewise.codegen.builder import Register
from samewise.codegen.emitter import Emitter, Lanes
from samewise.codegen.kernel import Context, Frame, Kernel, Region
from samewise.codegen.maths import POLYNOMIALS
from samewise.codegen.vectorising import likely
from samewise.cpu.kernels.recurrence import recurrence_kernel
from samewise.cpu.kernels.rows import steps_by_rows
from samewise.cpu.kernels.transposing import strip_axis, transposing_kernel
from samewise.ir import sizes
from samewise.ir.bands import goes_by_rows
from samewise.ir.bounds import never_negative
from samewise.ir.dtypes import FLOAT64
from samewise.ir.elements import Tensor, masked
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, axes, variable, variables_of, varies
from samewise.ir.graph import Compute, Concatenation, InPlace, Node, Piece, Update
from samewise.ir.layout import linear_in, merge_axes, order_of, stride_along
from samewise.ir.rewriting import loads, reductions, substitute, walk
from samewise.ir.scalars import maximum

# The elements of one task, where the innermost axis is long and each is cheap: enough to hide its set-up.
_BLOCK = 2048
# A row of fewer cycles than this shares a task with the rows after it.
_TASK_CYCLES = 256
# The instructions for each vector of a formula that is about as cheap as its store.
_FEW_INSTRUCTIONS = 8
# Planes that share this many operations are stored side by side, if they are as few as an image's colours.
_FEWEST_SHARED, _MOST_COLOURS = 48, 4
_MOST_PIECES = 64
# From this many elements on, a kernel for each piece pays even where the borders differ from call to call.
_LARGE = 1 << 15


def compute_kernels(node: Compute, context: Context) -> list[Kernel]:
    return _fill(node, node.output, node.body, context)


def concatenation_kernels(node: Concatenation, context: Context) -> list[Kernel]:
    return _fill_pieces(node, node.output, node.pieces(), context)


def update_kernels(node: Update, context: Context) -> list[Kernel]:
    output = node.output
    places = [
        node.indices,
        *(each.args[1:] for each in loads(*node.indices, node.value, node.condition) if each.detail is output),
    ]
    variables = [each for each in axes(node.extents) if isinstance(each, Expr)]
    # Steps that differ in such an axis touch different elements, so their order is free.
    apart = [
        v
        for k in order_of(output, context.orders)
        if (v := node.indices[k]) in variables and all(p[k] is v for p in places)
    ]
    apart = list(dict.fromkeys(apart))
    filling = [] if isinstance(node, InPlace) else _fill(node, output, node.initial, context)
    if steps := recurrence_kernel(node, apart, context):
        return [*filling, steps]
    frame = Frame(context)
    terms = [
        frame.address(output, node.indices),
        *frame.flattened_all([masked(node.value, node.condition), node.condition]),
    ]
    inner = [each for each in variables if each not in apart]
    apart, terms = merge_axes(apart, terms)
    nest = _Nest(frame, output, terms, changing=frame.flat(output))
    free = axes(node.extents)[len(node.extents) - node.independent :]
    cycles = nest.emit(apart, inner, ordered=[each for each in inner if each not in free])
    return [*filling, frame.finish("update", node, nest.tasks, cycles)]


def _fill(node: Node, output: Tensor, body: Term, context: Context) -> list[Kernel]:
    return _fill_pieces(
        node, output, _pieces(axes(output.shape), body, context.hint, strip_axis(output, context)), context
    )


def _fill_pieces(node: Node, output: Tensor, pieces: Iterable[Piece], context: Context) -> list[Kernel]:
    kernels = []
    for indices, variables, piece in pieces:
        frame = Frame(context)
        ordered = [variables[k] for k in order_of(output, context.orders) if isinstance(variables[k], Expr)]
        merged, terms = merge_axes(ordered, [frame.address(output, indices), frame.flattened(piece)])
        merged, terms = _without_division(merged, terms, context)
        if transposed := transposing_kernel(frame, node, output, merged, terms[0], terms[1]):
            kernels.append(transposed)
            continue
        nest = _Nest(frame, output, [*terms, True])
        cycles = nest.emit(*_split_for_hoisting(merged, terms[1], context.hint))
        if goes_by_rows(ordered, output, indices, context.orders) and _keeps_rows(nest.outermost, merged, ordered):
            frame.region = Region(nest.tasks)
        kernels.append(frame.finish("loops", node, nest.tasks, cycles))
    return kernels


def _keeps_rows(outermost: Sequence[Expr], merged: Sequence[Expr], ordered: Sequence[Expr]) -> bool:
    """Whether some first loops of the tasks count through at least the first two of the `ordered` axes."""
    leading = [v for v, _ in itertools.takewhile(lambda pair: pair[0] is pair[1], zip(outermost, merged, strict=False))]
    counts = [math.prod(each.extent for each in ordered[:end]) for end in range(2, len(ordered) + 1)]
    return math.prod(each.extent for each in leading) in counts


def _pieces(variables: Shape, body: Term, hint: Evaluator, uncut: Term | None) -> Iterator[Piece]:
    """Cuts a concatenation where it changes from one source to the next, so that no piece needs a mask."""
    cuts: dict[Expr, set[Term]] = {}
    sources, size = loads(body), math.prod(hint(each.extent) for each in variables if isinstance(each, Expr))
    is_large_join = size >= _LARGE and len({each.args[0] for each in sources} - {True}) > 1
    for node in walk(each.args[0] for each in sources):
        if node.op == "nonnegative" and len(node.variables) == 1 and not node.reads:
            (axis,) = node.variables
            start, sign, rest = linear_in(node.args[0], axis)
            is_fixed = isinstance(start, int) and isinstance(axis.extent, int)
            if axis in variables and sign in (1, -1) and rest == 0 and (is_fixed or is_large_join):
                cuts.setdefault(axis, {0, axis.extent}).add(-start if sign > 0 else start + 1)
    borders = {
        axis: sorted(each, key=hint) for axis, each in cuts.items() if len(each) <= _MOST_PIECES and axis is not uncut
    }
    ordered = [axis for axis in borders if _spans(borders[axis], axis.extent)]
    along = max(ordered, key=lambda each: len(borders[each]), default=None)
    if along is None or reductions(body):
        yield Piece(variables, variables, body)
        return
    for start, end in itertools.pairwise(borders[along]):
        within = variable(end - start)
        indices = tuple(start + within if each is along else each for each in variables)
        yield Piece(
            indices,
            tuple(within if each is along else each for each in variables),
            substitute(body, {along: start + within}),
        )


def _spans(borders: Sequence[Term], extent: Term) -> bool:
    """Whether they rise from 0 to `extent` at every size."""
    rises = all(never_negative(later - earlier) for earlier, later in itertools.pairwise(borders))
    return rises and (borders[0], borders[-1]) == (0, extent)


def _without_division(variables: list[Expr], terms: list[Term], context: Context) -> tuple[list[Expr], list[Term]]:
    """Splits the innermost axis where it joins two of a source, as after a `reshape`. Then no vector is divided."""
    if not variables or reductions(*terms):
        return variables, terms
    *outer, joined = variables
    divisors = [
        node.args[1]
        for node in walk(terms, lambda node: joined in node.variables)
        if node.op in ("floordiv", "mod") and node.args[0] is joined and not varies(node.args[1])
    ]
    length, lanes = min(divisors, key=context.hint, default=1), context.target.lanes
    if context.hint(length) < lanes or joined.extent % length != 0 or length % lanes == 0:
        return variables, terms
    row, column = variable(joined.extent // length), variable(length)
    split = [each for each in (row, column) if isinstance(each, Expr)]
    return [*outer, *split], [substitute(term, {joined: row * length + column}) for term in terms]


def _split_for_hoisting(variables: list[Expr], body: Term, hint: Evaluator) -> tuple[list[Expr], list[Expr]]:
    """The axes to make tasks of, and those to loop over inside, which share a reduction or most of the work."""
    for colour in (each for each in variables[:-1] if 1 < hint(each.extent) <= _MOST_COLOURS and not reductions(body)):
        steps = list(walk([body], lambda each: variables[-1] in each.variables))
        if sum(colour not in each.variables for each in steps) >= max(len(steps) / 2, _FEWEST_SHARED):
            return [each for each in variables if each is not colour], [colour]
    needs = [shared for each in reductions(body) if (shared := each.variables.intersection(variables))]
    outer = [each for each in variables if all(each in need for need in needs)]
    inner = sorted((each for each in variables if each not in outer), key=lambda v: -sum(v in need for need in needs))
    return outer, inner


def _is_long_chain(step: Expr) -> bool:
    """Whether it is one of a series in float64, of which a processor cannot hold enough to overlap two."""
    return step.op in ("pow", "lgamma") or (step.op == "fma" and step.dtype is FLOAT64)


class _Nest:
    """`terms` are the address, the value and the condition of the store."""

    def __init__(self, frame: Frame, output: Tensor, terms: Sequence[Term], changing: Tensor | None = None) -> None:
        self.frame, self.output, self.terms = frame, output, terms
        self.emitter, self.is_update = Emitter(frame, changing), changing is not None
        self.tasks: Term = 1
        # The variables of which each task has one value.
        self.outermost: Sequence[Expr] = ()

    def emit(self, outer: list[Expr], inner: list[Expr], ordered: Sequence[Expr] = ()) -> Term:
        """Returns a guess of the cycles. The `ordered` ones of the `inner` loops must run one step at a time."""
        frame, f, emit = self.frame, self.frame.function, self.emitter
        candidates = [each for each in outer + inner if each not in ordered]
        cost, lane = emit.chooser.best(candidates, self.terms[1:], self.terms[0])
        heavy = [each for each in reductions(*self.terms) if lane is None or lane in each.variables]
        count = self._lane_count(lane, bool(heavy), cost)
        if ordered and lane in outer and not heavy and stride_along(self.terms[0], lane) == 1:
            self.tasks = steps_by_rows(emit, self.output, self.terms, [v for v in outer if v is not lane], inner, lane)
            return self._cycles(cost, [*outer, *inner])
        # The axis that is cut into blocks, to make more tasks of it.
        cut = lane if lane in outer else outer[-1] if outer and not inner and not heavy else None
        block = count if heavy or inner else _BLOCK
        outer = [each for each in outer if each is not cut]
        everything = [*outer, *inner, *([cut] if cut is not None else [])]
        rows = maximum(_TASK_CYCLES // maximum(self._cycles(cost, everything, outer), 1), 1) if outer else 1
        row = outer.pop() if frame.context.hint(rows) > 1 else None
        self.outermost, counts = outer, [each.extent for each in outer]
        counts += [(each.extent + n - 1) // n for each, n in ((row, rows), (cut, block)) if each is not None]
        may_repeat = lane is not None and not heavy and self._may_repeat(lane)
        self.tasks = math.prod(counts) * math.prod(sizes.extreme("minimum", each.extent, 1) for each in inner)

        def loops(remaining: Sequence[Expr]) -> None:
            if not remaining:
                self._store()
                return
            along, extent = remaining[0], frame.size(remaining[0].extent)
            emit.hoist(self.terms)
            if along is lane:
                emit.sweep(along, 0, extent, count, lambda: loops(remaining[1:]), may_repeat=may_repeat)
                return
            with f.hoisting(), f.loop(0, extent) as index, emit.scope({along: index}):
                loops(remaining[1:])

        emit.hoist(self.terms)
        with (
            frame.tasks(counts) as place,
            emit.scope(dict(zip(outer, place, strict=False))),
            contextlib.nullcontext() if row is None else self._each_row(row, rows, place[len(outer)]),
        ):
            if cut is None:
                loops(inner)
            else:
                emit.hoist(self.terms)
                start = place[-1] * block
                end = f.minimum(start + block, frame.size(cut.extent))
                if cut is not lane:
                    with f.loop(start, end) as index, emit.scope({cut: index}):
                        loops(inner)
                elif block == count and cut.extent % count != 0 and count == frame.target.lanes:
                    with emit.scope(lanes=Lanes(cut, start, count, f.first_lanes(end - start, count), is_aligned=True)):
                        loops(inner)
                else:
                    emit.sweep(cut, start, end, count, lambda: loops(inner), may_repeat=may_repeat, is_short=True)
        return self._cycles(cost, everything)

    @contextlib.contextmanager
    def _each_row(self, row: Expr, rows: Term, number: Register) -> Iterator[None]:
        """The `rows` of the task of that `number`."""
        size, f = self.frame.size, self.frame.function
        self.emitter.hoist(self.terms)
        first = number * size(rows)
        end = f.minimum(first + size(rows), size(row.extent))
        with f.hoisting(), f.loop(first, end) as index, self.emitter.scope({row: index}):
            yield

    def _may_repeat(self, lane: Expr) -> bool:
        """Whether a vector may store some elements for a second time, and costs the same wherever it starts."""
        places = [self.terms[0], *(each.args[1] for each in loads(*self.terms))]
        return not self.is_update and all(linear_in(each, lane)[2] == 0 for each in places)

    def _store(self) -> None:
        address, value, condition = self.terms
        emit = self.emitter
        if condition is not True and (emit.lanes is None or emit.lanes.variable not in variables_of(condition)):
            with emit.f.when(emit(condition)), emit.scope():
                emit.store(self.output, address, emit(value))
        elif condition is not True and any(each.op in POLYNOMIALS for each in walk([value], varies)):
            # A vector that stores nothing is not worth its functions.
            anywhere = emit.f.call(f"llvm.vector.reduce.or.{emit(condition).mangled}", [emit(condition)], "i1")
            with emit.f.when(anywhere), emit.scope():
                emit.store(self.output, address, emit(value), condition)
        else:
            emit.store(self.output, address, emit(value), condition)

    def _lane_count(self, lane: Expr | None, has_loop: bool, cost: float) -> int:
        """A loop in each lane is a chain of dependent steps, and several vectors of them overlap."""
        lanes = self.frame.target.lanes
        if lane is None:
            return 1
        extent = likely(lane.extent, self.frame.context.hint)
        is_cheap = cost * lanes <= _FEW_INSTRUCTIONS * self.emitter.chooser.count(self.terms[0])
        if not has_loop and is_cheap and self.output.dtype.itemsize < 4 and extent >= _BLOCK:
            # Narrow results fill a register only together.
            return lanes * 4 // self.output.dtype.itemsize
        if not has_loop and extent >= _BLOCK and any(map(_is_long_chain, walk(self.terms, varies))):
            return 2 * lanes
        return lanes * next((n for n in (4, 2) if has_loop and extent >= n * lanes), 1)

    def _cycles(self, likely_cost: float, variables: Sequence[Expr], fixed: Sequence[Expr] = ()) -> Term:
        """Scales the chooser's guess to the sizes of each call, for one value of the `fixed` variables."""
        longest = max(reductions(*self.terms), key=lambda each: self.emitter.chooser.count(each.args[0]), default=None)
        if longest is not None and longest.variables.issuperset(variables):
            variables = [*variables, *longest.detail[1]]
        likely_count = math.prod(likely(each.extent, self.frame.context.hint) for each in variables)
        count = math.prod(each.extent for each in variables if each not in fixed)
        return count * max(round(64 * likely_cost / max(likely_count, 1)), 12) // 64
