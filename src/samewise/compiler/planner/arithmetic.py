"""Size expressions as instructions on registers of 64 bits, and the native function that carries them out."""

from __future__ import annotations

import enum
from typing import NamedTuple

from samewise.codegen.builder import Function, Register
from samewise.codegen.kernel import as_word
from samewise.compiler.planner.format import Head, Outcome, Planning
from samewise.ir.dtypes import BOOL, INDEX
from samewise.ir.expr import Expr, Term, dtype_of
from samewise.ir.rewriting import walk


class Operation(enum.IntEnum):
    MULTIPLY_ADD, FLOORDIV, MOD, MINIMUM, MAXIMUM, NONNEGATIVE, ZERO, SELECT, REQUIRE = range(9)


class Instruction(NamedTuple):
    """All but the operation are registers. For `REQUIRE`, `result` is the number of the condition."""

    operation: Operation
    result: int
    a: int
    b: int
    c: int


class Input(NamedTuple):
    """A term whose value the caller gives. If that does not fit in a word, it `saturates` or else wraps."""

    term: Term
    saturates: bool


# A bool is 0 or 1.
_OPERATIONS = {
    **{name: Operation[name.upper()] for name in ("floordiv", "mod", "minimum", "maximum", "nonnegative", "zero")},
    "select": Operation.SELECT,
    "and": Operation.MINIMUM,
    "or": Operation.MAXIMUM,
    "not": Operation.ZERO,
}
_LARGEST_CONSTANT = 2**62


class Assembler:
    """Gives a register for each term. `initial` has what each register holds before the instructions run.

    The symbols are inputs, and so is whatever is not arithmetic on whole numbers, such as a size times a float scale.
    If it `takes_all`, so is every term that is asked for: that is for a call whose sizes overflow on the way.
    """

    def __init__(self, takes_all: bool) -> None:
        self.initial: list[int] = []
        self.inputs: dict[Input, int] = {}
        self.instructions: list[Instruction] = []
        self._takes_all = takes_all
        self._terms: dict[Expr, int] = {}
        self._constants: dict[int, int] = {}
        self._emitted: dict[tuple[int, ...], int] = {}

    def new(self, initial: int = 0) -> int:
        self.initial.append(initial)
        return len(self.initial) - 1

    def constant(self, word: int) -> int:
        if word not in self._constants:
            self._constants[word] = self.new(word)
        return self._constants[word]

    def word(self, term: Term) -> int:
        """The register with the bits of a term, as a kernel takes them."""
        if type(term) is not Expr:
            return self.constant(as_word(term, term))
        if self._takes_all:
            return self._input(Input(term, saturates=False))
        if term not in self._terms:
            for node in walk([term], self._enter):
                self._terms[node] = self._compute(node, list(map(self.word, node.args)))
        return self._terms[term]

    def amount(self, term: Term) -> int:
        """The register of a count, which stays large if it does not fit."""
        if type(term) is not Expr:
            return self.constant(min(term, _LARGEST_CONSTANT))
        return self._input(Input(term, saturates=True)) if self._takes_all else self.word(term)

    def multiply_add(self, a: int, b: int, c: int) -> int:
        return self._emit(Operation.MULTIPLY_ADD, a, b, c)

    def require(self, holds: Term, number: int) -> None:
        register = self.word(holds)
        self.instructions.append(Instruction(Operation.REQUIRE, number, register, register, register))

    def _enter(self, node: Expr) -> bool:
        if node not in self._terms and not _is_native(node):
            self._terms[node] = self._input(Input(node, saturates=False))
        return node not in self._terms

    def _input(self, given: Input) -> int:
        if given not in self.inputs:
            self.inputs[given] = self.new()
        return self.inputs[given]

    def _compute(self, node: Expr, operands: list[int]) -> int:
        if node.op == "sum":
            total = self.constant(node.detail[0])
            for operand, scale in zip(operands, node.detail[1], strict=True):
                total = self.multiply_add(operand, self.constant(scale), total)
            return total
        if node.op == "select":
            return self._emit(Operation.SELECT, *operands)
        total, *others = operands
        for operand in others or [total]:
            total = self._emit(_OPERATIONS.get(node.op, Operation.MULTIPLY_ADD), total, operand, self.constant(0))
        return total

    def _emit(self, operation: Operation, a: int, b: int, c: int) -> int:
        key = operation, a, b, c
        if key not in self._emitted:
            self._emitted[key] = self.new()
            self.instructions.append(Instruction(operation, self._emitted[key], a, b, c))
        return self._emitted[key]


def _is_native(node: Expr) -> bool:
    if node.op in ("and", "or") and node.dtype is not BOOL:
        return False
    if node.op not in (*_OPERATIONS, "sum", "product") or any(dtype_of(x) not in (INDEX, BOOL) for x in node.args):
        return False
    # A condition with a huge constant asks whether a number fits its type, and must not itself overflow.
    sums = [each for each in (node, *node.args) if type(each) is Expr and each.op == "sum"]
    numbers = [*(x for x in node.args if type(x) is int), *(n for x in sums for n in (x.detail[0], *x.detail[1]))]
    return all(abs(number) < _LARGEST_CONSTANT for number in numbers)


def evaluate_function() -> Function:
    """Gives an `Outcome` or, if its word is 1, the number of the first condition that does not hold."""
    p = Planning("evaluate", words=1)
    f, values, tests = p.function, p.values, p.function.parameters[1].equals(1)
    for _, (operation, result, *registers) in p.rows(Head.INSTRUCTIONS, len(Instruction._fields)):
        (a, b, c), done = (values[each] for each in registers), f.label()
        with f.when(operation.equals(Operation.MULTIPLY_ADD)):
            values[result] = _exact("add", _exact("mul", a, b), c)
            f.jump(done)
        with f.when(operation.equals(Operation.REQUIRE)):
            with f.when(tests & a.equals(0)):
                f.leave(result)
            f.jump(done)
        with f.when(operation <= Operation.MOD):
            values[result] = f.select(operation.equals(Operation.MOD), *_remainder_and_quotient(a, b))
            f.jump(done)
        value = f.select(a.equals(0), c, b)
        for which, other in {
            Operation.MINIMUM: f.minimum(a, b),
            Operation.MAXIMUM: f.maximum(a, b),
            Operation.NONNEGATIVE: (a >= 0).resize("i64", signed=False),
            Operation.ZERO: a.equals(0).resize("i64", signed=False),
        }.items():
            value = f.select(operation.equals(which), other, value)
        values[result] = value
        f.place(done)
    f.leave(f.constant(Outcome.DONE))
    return f


def _exact(operation: str, a: Register, b: Register) -> Register:
    f = a.function
    pair = f.call(f"llvm.s{operation}.with.overflow.i64", [a, b], "{i64, i1}")
    with f.when(f.emit(f"extractvalue {pair}, 1", "i1")):
        f.leave(f.constant(Outcome.OVERFLOW))
    return f.emit(f"extractvalue {pair}, 0", "i64")


def _remainder_and_quotient(a: Register, b: Register) -> tuple[Register, Register]:
    """As Python's, and 0 for a divisor of 0."""
    f = a.function
    with f.when(a.equals(-(2**63)) & b.equals(-1)):
        f.leave(f.constant(Outcome.OVERFLOW))
    a, b = f.select(b.equals(0), 0, a), f.select(b.equals(0), 1, b)
    quotient, rest = f.binary("sdiv", a, b), f.binary("srem", a, b)
    is_rounded_up = ~rest.equals(0) & ((rest ^ b) < 0)
    return f.select(is_rounded_up, rest + b, rest), f.select(is_rounded_up, quotient - 1, quotient)
