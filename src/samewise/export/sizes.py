"""Size expressions -> instructions. Sizes never wrap, so a call whose sizes do not fit in 64 bits fails."""

from __future__ import annotations

import functools
import math

from samewise.codegen import instructions
from samewise.codegen.builder import Register
from samewise.errors import CompileError
from samewise.export.interface import Status
from samewise.export.native import MOST_BYTES, Routine
from samewise.ir import sizes
from samewise.ir.dtypes import INDEX, DType
from samewise.ir.expr import Expr, Shape, Term, dtype_of, highest, lowest
from samewise.ir.rewriting import walk

TOO_LARGE = "this input needs more memory than any machine has"


class Sizes:
    """Remembers what it has emitted, so it may be called only where all later code is sure to have passed."""

    def __init__(self, f: Routine) -> None:
        self.f = f
        self.values: dict[Expr, Register] = {}

    def __call__(self, term: Term) -> Register:
        if not isinstance(term, Expr):
            if dtype_of(term) is INDEX and not _fits(term):
                raise CompileError(f"the model computes with {term}, which does not fit in 64 bits")
            return instructions.constant(self.f, term, dtype_of(term))
        for node in walk([term], self._enter):
            self.values[node] = self._operation(node, [self(arg) for arg in node.args])
        return self.values[term]

    def word(self, term: Term) -> Register:
        """Its bits, as a kernel takes them."""
        value, dtype = self(term), dtype_of(term)
        return (
            value.convert("bitcast", f"i{dtype.bits}").resize("i64", False)
            if dtype.is_float
            else (value.resize("i64", dtype.is_signed))
        )

    def bytes(self, shape: Shape, dtype: DType) -> Register:
        size = self(math.prod(shape, start=dtype.itemsize))
        self.require_room(size)
        return size

    def require_room(self, size: Register) -> None:
        self.f.require(self.f.compare("ult", size, MOST_BYTES), Status.NO_MEMORY, TOO_LARGE)

    def _enter(self, node: Expr) -> bool:
        if node in self.values:
            return False
        if node.op == "constant":
            self.values[node] = instructions.constant(self.f, node.detail, node.dtype)
        elif node.op in ("nonnegative", "zero") and _has_large_constant(node.args[0]):
            # Such a condition asks whether a number fits its type, and must not itself overflow.
            parts, constant = sizes.terms(node.args[0])
            total = sum((self(term).resize("i128") * c for term, c in parts.items()), self.f.constant(constant, "i128"))
            self.values[node] = total >= 0 if node.op == "nonnegative" else total.equals(0)
        return node not in self.values

    def _operation(self, node: Expr, operands: list[Register]) -> Register:
        if node.op == "symbol":
            raise AssertionError(f"{node} has no value here")
        if node.op == "product":
            return functools.reduce(lambda a, b: self._exact("mul", a, b, node), operands)
        if node.op == "sum":
            total = self(node.detail[0])
            for operand, scale in zip(operands, node.detail[1], strict=True):
                scaled = operand if scale == 1 else self._exact("mul", operand, self(scale), node)
                total = self._exact("add", total, scaled, node)
            return total
        if node.op == "cast" and node.dtype is INDEX and operands[0].is_float:
            self.f.require(self.f.intrinsic("fabs", operands[0]) < 2.0**63, Status.NO_MEMORY, TOO_LARGE)
        return instructions.operation(node, operands)

    def _exact(self, operation: str, a: Register, b: Register, whole: Expr) -> Register:
        f = self.f
        if _fits(whole):
            return f.binary(operation, a, b)
        pair = f.call(f"llvm.s{operation}.with.overflow.i64", [a, b], "{i64, i1}")
        f.require(~f.emit(f"extractvalue {pair}, 1", "i1"), Status.NO_MEMORY, TOO_LARGE)
        return f.emit(f"extractvalue {pair}, 0", "i64")


def _fits(term: Term) -> bool:
    return bool(lowest(term) >= -(2**63) and highest(term) < 2**63)


def _has_large_constant(term: Term) -> bool:
    return abs(sizes.terms(term)[1]) >= 2**62
