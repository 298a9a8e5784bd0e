"""Lays a kernel's items out on the grid, with a group of threads for each, and lets a group work together."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from samewise.codegen.builder import BYTES, Register, type_name
from samewise.codegen.instructions import combine
from samewise.gpu.kernels.emitter import WIDEST_ACCESS, Emitter, alignment
from samewise.gpu.kernels.kernel import WARP
from samewise.ir.dtypes import DType
from samewise.ir.elements import identity
from samewise.ir.expr import Expr, Term, variable
from samewise.ir.layout import as_one_axis, merge_axes, outermost_first, stride_along
from samewise.ir.rewriting import loads, substitute
from samewise.ir.scalars import minimum, select

# Small blocks spread a small tensor over more multiprocessors. In the largest, each thread may have 128 registers.
THREADS, MOST_THREADS = 128, 512
# The threads that it takes to keep the largest GPUs busy.
ENOUGH_THREADS = 1 << 17
# The shares of one thread that are in flight at once.
_OVERLAPPED = 4
_MOST_LANES = 8


def power_of_two(least: Term, most: int) -> Term:
    """The first that reaches `least`, or else `most`."""
    result: Term = 1
    for exponent in range(most.bit_length() - 1):
        result = select(least > 1 << exponent, 2 << exponent, result)
    return result


def group_of(least: Term) -> tuple[Term, int]:
    """The threads of a group that should have that many, and those of its block."""
    members = power_of_two(least, MOST_THREADS)
    return members, max(members, THREADS) if isinstance(members, int) else MOST_THREADS


def best_width(along: Expr, terms: Sequence[Term], *itemsizes: int) -> int:
    """How many elements a thread should take at once, if that divides the extent. `itemsizes` are of its stores."""
    rows = [each.dtype.itemsize for each in loads(*terms) if stride_along(each.args[1], along) == 1]
    return min(WIDEST_ACCESS // min([*rows, *itemsizes], default=WIDEST_ACCESS), _MOST_LANES)


def fitting_width(along: Expr, terms: Sequence[Term], *itemsizes: int) -> int:
    """`best_width`, or as much of it as divides the extent at every size."""
    width = best_width(along, terms, *itemsizes)
    while along.extent % width != 0:
        width //= 2
    return width


class Groups:
    """Each item, a value of `variables`, has `members` threads: a power of two, which may depend on sizes.

    Neighbouring threads are members of one group, or if `is_interleaved`, of neighbouring groups. Threads past the
    last item repeat its work, so as to meet the others at barriers, and are not `live`.
    """

    def __init__(
        self, emitter: Emitter, variables: Sequence[Expr], members: Term, threads: int, is_interleaved: bool = False
    ) -> None:
        frame, f = emitter.frame, emitter.f
        self._emit, self.members, self.threads, self._is_interleaved = emitter, members, threads, is_interleaved
        items, groups = math.prod(each.extent for each in variables), threads // members
        self.blocks = (items + groups - 1) // groups
        self.thread = frame.thread()
        low = self._small(groups if is_interleaved else members)
        inner, outer = (
            self.thread & low - 1,
            f.binary("lshr", self.thread, f.call("llvm.cttz.i32", [low, f.constant(1, "i1")], "i32")),
        )
        own, member = (inner, outer) if is_interleaved else (outer, inner)
        self.member = member.resize(frame.index_kind, signed=False)
        # The bits of a thread's index in which the members of its group differ.
        self._member_bits = (members - 1) * (groups if is_interleaved else 1)
        self._member = variable(members)
        emitter.bind({self._member: self.member})
        item = frame.block() * self._small(groups).resize(frame.index_kind) + own.resize(frame.index_kind, signed=False)
        self.live: Register | None = item < frame.count(items)
        if members == 1:
            with f.when(~self.live):
                f.leave()
            self.live = None
        else:
            item = f.minimum(item, frame.count(items) - 1)
        for each in reversed(variables[1:]):
            quotient = item // (extent := frame.count(each.extent))
            emitter.bind({each: item - quotient * extent})
            item = quotient
        emitter.bind({variables[0]: item} if variables else {})

    def shares(
        self, variables: Sequence[Expr], terms: Sequence[Term], *itemsizes: int, in_vectors: bool = True
    ) -> Iterator[tuple[list[Term], Register | None]]:
        """The terms at each value of `variables` that falls to this member, and whether that is one of its own.

        Past the end, the last value is repeated. The caller's code is placed inside the loop, if there is one.
        """
        emit, f, frame = self._emit, self._emit.f, self._emit.frame
        variables, terms = merge_axes(variables, terms)
        in_vectors = in_vectors and bool(variables) and not self._is_interleaved
        if in_vectors and (width := fitting_width(variables[-1], terms, *itemsizes)) > 1:
            variables[-1], terms = emit.in_vectors(variables[-1], width, terms)
            variables = [each for each in variables if isinstance(each, Expr)]
        count = math.prod(each.extent for each in variables)
        flat = variable(count)
        terms = as_one_axis(variables, flat, terms)
        if isinstance(self.members, int) and isinstance(count, int) and count <= _OVERLAPPED * self.members:
            # With no loop, a value that several passes over a row need stays in its register.
            for start in range(0, count, self.members):
                index = self._member + start
                own = [substitute(term, {flat: minimum(index, count - 1)}) for term in terms]
                yield own, None if (index < count) is True else emit(index < count)
            return
        end, step = frame.count(count), self._small(self.members).resize(frame.index_kind)
        with f.loop(self.member, end, step * _OVERLAPPED) as first:
            for k in range(_OVERLAPPED):
                index = first + step * k
                with emit.scope({flat: f.minimum(index, end - 1)}):
                    yield list(terms), index < end if k else None

    def reduce(self, node: Expr) -> Register:
        """Every member gets the result."""
        emit, f, (kind, variables) = self._emit, self._emit.f, node.detail
        source = max(loads(node), key=lambda each: len(each.variables.intersection(variables)), default=None)
        place, hint = 0 if source is None else source.args[1], emit.frame.context.hint
        ordered = outermost_first(variables, place, hint)
        empty, outer_width = emit(identity(kind, node.dtype)), emit.width_of(node)
        total = f.variable(empty, lanes=outer_width)
        for (body,), is_own in self.shares(ordered, node.args):
            if outer_width == 1 and (width := emit.width_of(body)) > 1:
                parts = [f.lane(emit.exact(body), k) for k in range(width)]
                value = functools.reduce(lambda a, b: combine(kind, a, b, node.dtype), parts)
                following = combine(kind, total.get(), value, node.dtype)
            else:
                following = emit.accumulate(kind, total.get(), body)
            total.set(following if is_own is None else f.select(is_own, following, total.get()))
        return self._across_members(kind, total.get(), node.dtype)

    @contextlib.contextmanager
    def only_if(self, *conditions: Register | None) -> Iterator[None]:
        """For a store: the thread is live, and the conditions hold."""
        given = [each for each in (self.live, *conditions) if each is not None]
        branch = self._emit.f.when(functools.reduce(Register.__and__, given)) if given else contextlib.nullcontext()
        with branch, self._emit.scope():
            yield

    def publish(self, value: Register) -> Register:
        """Puts each thread's value in shared memory, where `published` finds it. A barrier must follow the reads."""
        f, frame = self._emit.f, self._emit.frame
        value = value.resize("i8", signed=False) if value.kind == "i1" else value
        memory = frame.shared(self.threads * value.lanes * BYTES[value.kind])
        f.do(f"store {value}, {memory.at(self.thread, value.type)}, align {alignment(value.kind, value.lanes)}")
        frame.barrier()
        return memory

    def published(self, memory: Register, thread: Register, like: Register) -> Register:
        kind = "i8" if like.kind == "i1" else like.kind
        stored, aligned = type_name(kind, like.lanes), alignment(kind, like.lanes)
        value = self._emit.f.emit(f"load {stored}, {memory.at(thread, stored)}, align {aligned}", kind, like.lanes)
        return value.convert("trunc", like.kind)

    def _across_members(self, kind: str, value: Register, dtype: DType) -> Register:
        f, total = self._emit.f, self._emit.f.variable(value)
        for bit in (16, 8, 4, 2, 1):
            for _ in self._if_members_differ_in(bit):
                total.set(combine(kind, total.get(), self._shuffled(total.get(), bit), dtype))
        for bits in self._if_members_differ_in(-WARP):
            memory, first, step = self.publish(total.get()), self.thread & ~bits, bits & 0 - bits
            total.set(self.published(memory, first, value))
            with f.loop(first + step, first + bits + 1, step) as thread:
                total.set(combine(kind, total.get(), self.published(memory, thread, value), dtype))
            self._emit.frame.barrier()
        return total.get()

    def _if_members_differ_in(self, mask: int) -> Iterator[Register]:
        """Yields those bits once, under a branch that the whole block takes alike, or never if there can be none."""
        bits = self._small(self._member_bits) & mask
        if not isinstance(self._member_bits, int):
            with self._emit.f.when(~bits.equals(0)):
                yield bits
        elif self._member_bits & mask:
            yield bits

    def _shuffled(self, value: Register, bit: int) -> Register:
        f, frame = self._emit.f, self._emit.frame

        def scalar(x: Register) -> Register:
            if BYTES[x.kind] < 4:
                return frame.shuffle(x.resize("i32", signed=False), bit).resize(x.kind)
            if BYTES[x.kind] == 4:
                return frame.shuffle(x.convert("bitcast", "i32"), bit).convert("bitcast", x.kind)
            halves = f.emit(f"bitcast {x} to <2 x i32>", "i32", 2)
            return f.emit(
                f"bitcast {f.vector([frame.shuffle(f.lane(halves, k), bit) for k in (0, 1)])} to {x.kind}", x.kind
            )

        return f.vector([scalar(f.lane(value, k)) for k in range(value.lanes)])

    def _small(self, term: Term) -> Register:
        """A count of threads."""
        return (
            self._emit.frame.size(term).resize("i32") if isinstance(term, Expr) else self._emit.f.constant(term, "i32")
        )
