"""Expressions -> the instructions of one thread.

A thread may take several neighbouring elements, so as to move 16 bytes at a time. A lane variable counts them, and
whatever depends on it is a vector. Terms must be flattened first (`Frame.flattened`).
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from samewise.codegen import instructions, maths
from samewise.codegen.builder import BYTES, Register, type_name
from samewise.codegen.instructions import kind_of, stored_kind
from samewise.gpu.kernels.kernel import LIBDEVICE, QUICK_DIVISION, QUICK_EXP2, Frame
from samewise.ir import numbers, sizes
from samewise.ir.dtypes import BFLOAT16, BOOL, INDEX
from samewise.ir.elements import Tensor, identity
from samewise.ir.expr import Expr, Shape, Term, dtype_of, highest, variable, variables_of, varies
from samewise.ir.layout import linear_in
from samewise.ir.rewriting import rebuild, substitute, transform, walk
from samewise.ir.scalars import constant_value

WIDEST_ACCESS = 16
_GLOBAL = "ptr addrspace(1)"
# The taps of a window of 3 by 3, or a row of a larger one. With more, their addresses would fill the registers.
_MOST_UNROLLED = 9


class Emitter:
    """`changing` is a tensor that the kernel both reads and writes."""

    def __init__(self, frame: Frame, changing: Tensor | None = None) -> None:
        self.frame, self.f, self._changing = frame, frame.function, changing
        self._values: dict[Expr, Register] = {}
        self._lanes: dict[int, Expr] = {}
        # Extents that the kernel runs for only when they are multiples of the number of lanes.
        self._multiples: list[Term] = []

    def __call__(self, term: Term) -> Register:
        if not isinstance(term, Expr):
            return self.frame.size(term) if type(term) is int else instructions.constant(self.f, term, dtype_of(term))
        if term not in self._values:
            for node in walk([term], self._enter):
                self._values[node] = self._operation(node, [self(arg) for arg in node.args])
        return self._values[term]

    def bind(self, values: Mapping[Term, Register]) -> None:
        """Gives terms their values until the end of the scope."""
        for term, value in values.items():
            if isinstance(term, Expr):
                self._values[term] = value.resize("i64", signed=term.op != "variable") if term.dtype is INDEX else value

    @contextlib.contextmanager
    def scope(self, values: Mapping[Term, Register] | None = None) -> Iterator[None]:
        """What is computed inside is forgotten at the end. Its variables must have no values yet."""
        saved, self._values = self._values, dict(self._values)
        self.bind(values or {})
        yield
        self._values = saved

    def in_vectors(self, along: Expr, width: int, terms: Sequence[Term]) -> tuple[Term, list[Term]]:
        """A variable that counts vectors of `width` in place of `along`, whose extent that divides, and the terms."""
        lane, coarse = self._lanes.setdefault(width, variable(width)), variable(along.extent // width)
        self._multiples.append(along.extent)

        def same_in_all_lanes(node: Expr, operands: Shape) -> Term:
            """A border that falls between two vectors, as in a concatenation of channels."""
            if node.op == "nonnegative":
                start, step, rest = linear_in(operands[0], lane)
                if rest == 0 and step in (1, -1) and self._is_multiple(start + (step < 0), width):
                    return start >= 0
            return rebuild(node, operands)

        split = (substitute(term, {along: coarse * width + lane}) for term in terms)
        return coarse, [transform(term, lambda node: lane in node.variables, same_in_all_lanes) for term in split]

    def width_of(self, *terms: Term) -> int:
        variables = frozenset().union(*map(variables_of, terms))
        return next((width for width, lane in self._lanes.items() if lane in variables), 1)

    def element(self, tensor: Tensor, address: Term) -> Register:
        """The pointer to one element."""
        return self.frame.pointer(tensor).at(self._index(address, self.frame.index_kind), stored_kind(tensor.dtype))

    def store(self, tensor: Tensor, address: Term, value: Register) -> None:
        f, width = self.f, self.width_of(address)
        value = f.like(value.resize("i8", signed=False) if tensor.dtype is BOOL else value, value.kind, width)
        if (start := self._aligned_start(address, width)) is not None:
            f.do(f"store {value}, {self.element(tensor, start)}, align {alignment(value.kind, width)}")
            return
        pointers = self.element(tensor, address)
        for k in range(width):
            pointer = f.lane(pointers, k).convert("addrspacecast", _GLOBAL)
            f.do(f"store {f.lane(value, k)}, {pointer}, align {BYTES[value.kind]}")

    def accumulate(self, kind: str, total: Register, body: Term) -> Register:
        """One more term of a reduction."""
        if kind == "sum" and total.is_float and body.op == "multiply":
            return self.f.fma(self(body.args[0]), self(body.args[1]), total)
        return instructions.combine(kind, total, self.exact(body), dtype_of(body))

    def exact(self, term: Term) -> Register:
        """With the kind of its dtype, which a vector of small indices may not have."""
        return self(term).resize("i64") if dtype_of(term) is INDEX else self(term)

    def _enter(self, node: Expr) -> bool:
        """Emits what is no plain operation on its operands."""
        if node in self._values:
            return False
        if node.op == "constant":
            value = instructions.constant(self.f, node.detail, node.dtype)
        elif not varies(node) and (node.dtype in (INDEX, BOOL) or node.op == "symbol"):
            value = self.frame.size(node).convert("bitcast" if node.dtype.is_float else "trunc", kind_of(node.dtype))
        elif node.op in ("sum", "product"):
            value = self._polynomial(node, "i64")
        elif node.op == "load":
            value = self._load(node)
        elif node.op == "reduce":
            value = self._reduce(node)
        elif node.op == "select" and _is_zero_where_masked(node):
            value = self(node.args[1])
        elif node.op == "variable":
            assert node in self._lanes.values(), f"{node} has no value here"
            value = self.f.sequence(range(highest(node.extent)), "i64")
        else:
            return True
        self._values[node] = value
        return False

    def _operation(self, node: Expr, operands: list[Register]) -> Register:
        x = operands[0]
        if node.op == "cast" and node.dtype is BFLOAT16:
            return x.convert("fptrunc", "bfloat").convert("bitcast", "i16")
        # The logistic function follows most convolutions, and in its exact form takes longer than their memory does.
        if node.op == "one_plus_decay" and x.kind == "float":
            return self._for_each_lane(QUICK_EXP2, [x * -math.log2(math.e)]) + 1.0
        if node.op == "divide" and x.kind == "float" and node.args[1].op == "one_plus_decay":
            return self._for_each_lane(QUICK_DIVISION, operands)
        if node.op == "one_plus_decay":
            return self._for_each_lane(f"{LIBDEVICE}exp", [0.0 - x]) + 1.0
        if node.op in numbers.MATH and maths.is_in_libm(node.op, x.kind):
            return self._for_each_lane(LIBDEVICE + maths.name_in_c(node.op, x.kind), operands)
        return instructions.operation(node, operands)

    def _for_each_lane(self, function: str, operands: Sequence[Register]) -> Register:
        f, kind, lanes = self.f, operands[0].kind, max(each.lanes for each in operands)
        return f.vector([f.call(function, [f.lane(each, k) for each in operands], kind) for k in range(lanes)])

    def _index(self, term: Term, kind: str) -> Register:
        """Modulo the range of `kind`, which is exact for an address that is in bounds."""
        if isinstance(term, Expr) and term.op in ("sum", "product") and varies(term):
            return self._polynomial(term, kind)
        return self(term).resize(kind)

    def _polynomial(self, node: Expr, kind: str) -> Register:
        parts, constant = sizes.terms(node)
        fixed = sizes.from_terms({term: c for term, c in parts.items() if not varies(term)}, 0)
        total = self.frame.size(fixed).resize(kind)
        # The constant comes last, where it can be the offset of a load.
        for term in filter(varies, parts):
            scale = sizes.product(tuple(each for each in sizes.factors(term) if not varies(each))) * parts[term]
            factors = [self._index(each, kind) for each in sizes.factors(term) if varies(each)]
            total = total + functools.reduce(Register.__mul__, factors, self.frame.size(scale).resize(kind))
        return total + self.frame.size(constant).resize(kind)

    def _is_multiple(self, term: Term, width: int) -> bool:
        def holds(scale: Term) -> bool:
            return any(
                scale % each == 0 for each in (width, *self._multiples) if each is width or isinstance(each, Expr)
            )

        return all(
            holds(sizes.product(tuple(f for f in factors if not varies(f))) * c) for c, factors in sizes.monomials(term)
        )

    def _aligned_start(self, address: Term, width: int) -> Term | None:
        """The first lane's address, if the lanes lie in a row that one instruction can move."""
        if width == 1:
            return address
        start, step, rest = linear_in(address, self._lanes[width])
        return start if step == 1 and rest == 0 and self._is_multiple(start, width) else None

    def _load(self, node: Expr) -> Register:
        f, (condition, address), kind = self.f, node.args, stored_kind(node.dtype)
        # Nothing else writes to what a kernel only reads, so that may go through the cache for constants.
        suffix = "" if node.detail is self._changing else ", !invariant.load !{}"

        def read(pointer: Register, mask: Register | None, count: int) -> Register:
            pointer = pointer.convert("addrspacecast", _GLOBAL)
            if mask is not None:
                # Reading zeros costs less than a branch, and lets all loads start before the first has ended.
                f.declarations["@blank = internal addrspace(1) global [64 x i8] zeroinitializer, align 16"] = None
                pointer = f.select(mask, pointer, Register(f, "@blank", _GLOBAL))
            return f.emit(
                f"load {type_name(kind, count)}, {pointer}, align {alignment(kind, count)}{suffix}", kind, count
            )

        width, mask = self.width_of(node), None if condition is True else self(condition)
        if (mask is None or mask.lanes == 1) and (start := self._aligned_start(address, width)) is not None:
            value = read(self.element(node.detail, start), mask, width)
        else:
            pointers = self.element(node.detail, address)
            value = f.vector([read(f.lane(pointers, k), mask and f.lane(mask, k), 1) for k in range(width)])
        return ~value.equals(0) if node.dtype is BOOL else value

    def _reduce(self, node: Expr) -> Register:
        """By this thread alone."""
        f, (kind, variables), (body,) = self.f, node.detail, node.args
        total = f.variable(self(identity(kind, node.dtype)), lanes=self.width_of(node))

        def loops(remaining: Sequence[Expr], body: Term) -> None:
            if not remaining:
                total.set(self.accumulate(kind, total.get(), body))
            elif isinstance(count := math.prod(each.extent for each in remaining), int) and count <= _MOST_UNROLLED:
                for step in range(highest(remaining[0].extent)):
                    loops(remaining[1:], substitute(body, {remaining[0]: step}))
            else:
                own = variable(remaining[0].extent)
                with f.loop(self.frame.count(0), self.frame.count(own.extent)) as index, self.scope({own: index}):
                    loops(remaining[1:], substitute(body, {remaining[0]: own}))

        loops(variables, body)
        return total.get()


def alignment(kind: str, count: int) -> int:
    return min(BYTES[kind] * count, WIDEST_ACCESS)


def _is_zero_where_masked(select: Expr) -> bool:
    """Whether it chooses +0 just where a load gives that anyway."""
    condition, chosen, otherwise = select.args
    source = chosen.args[0] if isinstance(chosen, Expr) and chosen.op == "cast" else chosen
    is_load = isinstance(source, Expr) and source.op == "load" and source.args[0] is condition
    return is_load and repr(constant_value(otherwise)) in ("0", "0.0")
