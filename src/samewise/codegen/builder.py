"""Writes LLVM IR as text: `with` blocks for loops and branches, and operators on scalars and vectors."""

from __future__ import annotations

import contextlib
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

BYTES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "half": 2, "float": 4, "double": 8, "ptr": 8}
_MANGLED = {"float": "f32", "double": "f64", "half": "f16", "ptr": "p0"}
# Without the width, LLVM splits 512-bit vectors in two.
_WHOLE_VECTORS = '"min-legal-vector-width"="512"'
_REGISTER = re.compile(r"%r\d+")
# The instructions on indices, masks and divisors, which cannot trap and do not touch memory.
_PURE = re.compile(
    r"(add|sub|mul|and|or|xor|icmp|select|trunc|sext|zext|getelementptr|insertelement|shufflevector"
    r"|uitofp|fdiv) "
    r"|call i64 @llvm\.sm(in|ax)\."
)

Operand: TypeAlias = "Register | int | float"


def type_name(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


@dataclass(frozen=True, eq=False, slots=True)
class Register:
    """A scalar, or a vector of `lanes`. Integers compare as signed, and divide as unsigned."""

    function: Function
    text: str
    kind: str
    lanes: int = 1

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def type(self) -> str:
        return type_name(self.kind, self.lanes)

    @property
    def mangled(self) -> str:
        return (f"v{self.lanes}" if self.lanes > 1 else "") + _MANGLED.get(self.kind, self.kind)

    @property
    def is_float(self) -> bool:
        return self.kind in ("float", "double")

    def __add__(self, other: Operand) -> Register:
        return self.function.binary("fadd" if self.is_float else "add", self, other)

    def __sub__(self, other: Operand) -> Register:
        return self.function.binary("fsub" if self.is_float else "sub", self, other)

    def __rsub__(self, other: Operand) -> Register:
        return self.function.binary("fsub" if self.is_float else "sub", other, self)

    def __mul__(self, other: Operand) -> Register:
        return self.function.binary("fmul" if self.is_float else "mul", self, other)

    def __truediv__(self, other: Operand) -> Register:
        return self.function.binary("fdiv", self, other)

    def __floordiv__(self, other: Operand) -> Register:
        return self.function.binary("udiv", self, other)

    def __mod__(self, other: Operand) -> Register:
        return self.function.binary("urem", self, other)

    def __and__(self, other: Operand) -> Register:
        return self.function.binary("and", self, other)

    def __or__(self, other: Operand) -> Register:
        return self.function.binary("or", self, other)

    def __xor__(self, other: Operand) -> Register:
        return self.function.binary("xor", self, other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __lt__(self, other: Operand) -> Register:
        return self.function.compare("olt" if self.is_float else "slt", self, other)

    def __le__(self, other: Operand) -> Register:
        return self.function.compare("ole" if self.is_float else "sle", self, other)

    def __gt__(self, other: Operand) -> Register:
        return self.function.compare("ogt" if self.is_float else "sgt", self, other)

    def __ge__(self, other: Operand) -> Register:
        return self.function.compare("oge" if self.is_float else "sge", self, other)

    def equals(self, other: Operand) -> Register:
        return self.function.compare("oeq" if self.is_float else "eq", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def convert(self, instruction: str, kind: str) -> Register:
        if kind == self.kind:
            return self
        return self.function.emit(f"{instruction} {self} to {type_name(kind, self.lanes)}", kind, self.lanes)

    def reinterpret(self, kind: str) -> Register:
        """The same bits, as lanes of another type."""
        lanes = self.lanes * BYTES[self.kind] // BYTES[kind]
        if kind == self.kind:
            return self
        return self.function.emit(f"bitcast {self} to {type_name(kind, lanes)}", kind, lanes)

    def resize(self, kind: str, signed: bool = True) -> Register:
        """An integer at another width."""
        wider = int(kind[1:]) > int(self.kind[1:])
        return self.convert("trunc" if not wider else "sext" if signed else "zext", kind)

    def at(self, offset: Operand, kind: str = "float") -> Register:
        """A pointer, moved by `offset` elements of `kind`."""
        if offset == 0:
            return self
        offset = offset if isinstance(offset, Register) else self.function.constant(offset)
        return self.function.emit(f"getelementptr {kind}, {self}, {offset}", "ptr", max(self.lanes, offset.lanes))


@dataclass(frozen=True)
class Variable:
    """A register that can be set again. LLVM turns these into SSA form."""

    slot: Register
    kind: str
    lanes: int

    def get(self) -> Register:
        return self.slot.function.load(self.slot, self.kind, self.lanes)

    def set(self, value: Operand) -> None:
        function = self.slot.function
        function.store(function.like(value, self.kind, self.lanes), self.slot)


class Function:
    def __init__(self, name: str, parameters: Sequence[str], result: str = "void", linkage: str = "") -> None:
        self.name, self._result, self._linkage = name, result, linkage
        self.parameters = [Register(self, f"%p{k}", kind) for k, kind in enumerate(parameters)]
        self.declarations: dict[str, None] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def definition(self) -> str:
        head = f"define {self._linkage} {self._result} @{self.name}({', '.join(map(str, self.parameters))}) #0 {{"
        ending = "ret void" if self._result == "void" else "unreachable"
        return "\n".join([head, *self._entry, *self._lines, ending, "}"])

    def emit(self, instruction: str, kind: str, lanes: int = 1) -> Register:
        self._count += 1
        self._lines.append(f"%r{self._count} = {instruction}")
        return Register(self, f"%r{self._count}", kind, lanes)

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    @contextlib.contextmanager
    def hoisting(self) -> Iterator[None]:
        """Moves to the start of the block what needs none of its values. LLVM's back end does so for few loops."""
        start = len(self._lines)
        yield
        moved, kept, own = [], [], set[str]()
        for line in self._lines[start:]:
            name, _, instruction = line.partition(" = ")
            if _PURE.match(instruction) and own.isdisjoint(_REGISTER.findall(instruction)):
                moved.append(line)
            else:
                kept.append(line)
                own.add(name)
        self._lines[start:] = moved + kept

    def constant(self, value: float, kind: str = "i64", lanes: int = 1) -> Register:
        if kind in ("float", "double"):
            rounded = struct.unpack("f", struct.pack("f", value))[0] if kind == "float" else value
            text = "0x" + struct.pack(">d", rounded).hex()
        elif kind == "i1":
            text = "true" if value else "false"
        else:
            half = 1 << int(kind[1:]) - 1
            text = str((int(value) + half) % (2 * half) - half)
        return Register(self, text if lanes == 1 else f"splat ({kind} {text})", kind, lanes)

    def sequence(self, values: Sequence[int], kind: str = "i32") -> Register:
        return Register(self, "<" + ", ".join(f"{kind} {value}" for value in values) + ">", kind, len(values))

    def like(self, value: Operand, kind: str, lanes: int = 1) -> Register:
        """A number as a constant of `kind`; a scalar in every lane."""
        if not isinstance(value, Register):
            return self.constant(value, kind, lanes)
        if value.lanes == lanes:
            return value
        vector = type_name(value.kind, lanes)
        first = self.emit(f"insertelement {vector} poison, {value}, i32 0", value.kind, lanes)
        return self.emit(f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer", value.kind, lanes)

    def alike(self, *values: Operand, lanes: int = 1) -> list[Register]:
        registers = [value for value in values if isinstance(value, Register)]
        lanes = max([lanes, *(register.lanes for register in registers)])
        return [self.like(value, registers[0].kind if registers else "i64", lanes) for value in values]

    def binary(self, instruction: str, a: Operand, b: Operand) -> Register:
        a, b = self.alike(a, b)
        return self.emit(f"{instruction} {a}, {b.text}", a.kind, a.lanes)

    def compare(self, predicate: str, a: Operand, b: Operand) -> Register:
        a, b = self.alike(a, b)
        return self.emit(f"{'fcmp' if a.is_float else 'icmp'} {predicate} {a}, {b.text}", "i1", a.lanes)

    def select(self, condition: Register, chosen: Operand, otherwise: Operand) -> Register:
        a, b = self.alike(chosen, otherwise, lanes=condition.lanes)
        return self.emit(f"select {condition}, {a}, {b}", a.kind, a.lanes)

    def shuffle(self, a: Register, b: Register, picks: Sequence[int]) -> Register:
        return self.emit(f"shufflevector {a}, {b}, {self.sequence(picks)}", a.kind, len(picks))

    def lane(self, vector: Register, position: int) -> Register:
        """One lane of a vector. A scalar is the same in all."""
        return vector if vector.lanes == 1 else self.emit(f"extractelement {vector}, i32 {position}", vector.kind)

    def vector(self, scalars: Sequence[Register]) -> Register:
        result = Register(self, "poison", scalars[0].kind, len(scalars))
        for position, scalar in enumerate(scalars if len(scalars) > 1 else ()):
            result = self.emit(f"insertelement {result}, {scalar}, i32 {position}", result.kind, result.lanes)
        return result if len(scalars) > 1 else scalars[0]

    def permute(self, x: Register, picks: Register) -> Register:
        """Like `shuffle`, for one whole register of float32 on x86, with picks that are known only at run time."""
        name = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}[x.lanes]
        return self.call(name, [x, picks], x.kind, x.lanes)

    def call(self, name: str, arguments: Sequence[Register], kind: str = "void", lanes: int = 1) -> Register:
        """Calls a function that is defined elsewhere."""
        result = type_name(kind, lanes)
        self.declarations[f"declare {result} @{name}({', '.join(each.type for each in arguments)})"] = None
        return self.invoke(f"@{name}", arguments, kind, lanes)

    def invoke(self, callee: str, arguments: Sequence[Register], kind: str = "void", lanes: int = 1) -> Register:
        instruction = f"call {type_name(kind, lanes)} {callee}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.emit(instruction, kind, lanes)
        self.do(instruction)
        return Register(self, "", kind)

    def intrinsic(self, name: str, *values: Operand) -> Register:
        """One whose operands and result have one type, such as "fma" or "smin"."""
        operands = self.alike(*values)
        return self.call(f"llvm.{name}.{operands[0].mangled}", operands, operands[0].kind, operands[0].lanes)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Register:
        return self.intrinsic("fma", a, b, c)

    def minimum(self, a: Operand, b: Operand) -> Register:
        return self.intrinsic("smin", a, b)

    def maximum(self, a: Operand, b: Operand) -> Register:
        return self.intrinsic("smax", a, b)

    def load(self, pointer: Register, kind: str = "float", lanes: int = 1, mask: Register | None = None) -> Register:
        """`lanes` elements in a row, or one from each of a vector of pointers. Lanes that are masked off give 0."""
        lanes = max(lanes, pointer.lanes)
        if mask is None and pointer.lanes == 1:
            return self.emit(f"load {type_name(kind, lanes)}, {pointer}, align 1", kind, lanes)
        blank = Register(self, "zeroinitializer", kind, lanes)
        name = f"llvm.masked.{'load' if pointer.lanes == 1 else 'gather'}.{blank.mangled}.{pointer.mangled}"
        alignment = self.constant(BYTES[kind], "i32")
        return self.call(name, [pointer, alignment, self.like(mask or 1, "i1", lanes), blank], kind, lanes)

    def store(self, value: Register, pointer: Register, mask: Register | None = None) -> None:
        if mask is None and pointer.lanes == 1:
            self.do(f"store {value}, {pointer}, align 1")
            return
        name = f"llvm.masked.{'store' if pointer.lanes == 1 else 'scatter'}.{value.mangled}.{pointer.mangled}"
        alignment = self.constant(BYTES[value.kind], "i32")
        self.call(name, [value, pointer, alignment, self.like(mask or 1, "i1", value.lanes)])

    def prefetch(self, pointer: Register, level: int = 2) -> None:
        """Asks for a line to be brought into the cache of that level. Any address will do."""
        self.call("llvm.prefetch.p0", [pointer, *(self.constant(flag, "i32") for flag in (0, 4 - level, 1))])

    def first_lanes(self, count: Register, lanes: int) -> Register:
        """A mask of the lanes before `count`."""
        return self.sequence(range(lanes)) < self.minimum(self.maximum(count, 0), lanes).resize("i32")

    def stack(self, size: int) -> Register:
        with self.at_entry():
            return self.emit(f"alloca [{size} x i8], align 64", "ptr")

    def zeros(self, size: int) -> Register:
        """That many bytes to read."""
        self.declarations[f"@blank{size} = private constant [{size} x i8] zeroinitializer, align 64"] = None
        return Register(self, f"@blank{size}", "ptr")

    def variable(self, initial: Operand, kind: str = "i64", lanes: int = 1) -> Variable:
        if isinstance(initial, Register):
            kind, lanes = initial.kind, max(initial.lanes, lanes)
        with self.at_entry():
            variable = Variable(self.emit(f"alloca {type_name(kind, lanes)}", "ptr"), kind, lanes)
        variable.set(initial)
        return variable

    def label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def place(self, label: str) -> None:
        self.do(f"br label %{label}\n{label}:")

    def jump(self, label: str, condition: Register | None = None) -> None:
        after = self.label()
        self.do(f"br {condition}, label %{label}, label %{after}" if condition else f"br label %{label}")
        self.do(f"{after}:")

    def leave(self, value: Register | None = None) -> None:
        self.do(f"ret {value or 'void'}\n{self.label()}:")

    @contextlib.contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        after = self.label()
        self.jump(after, ~condition)
        yield
        self.place(after)

    @contextlib.contextmanager
    def forever(self) -> Iterator[str]:
        """Gives the label to `jump` to, to get out."""
        top, after = self.label(), self.label()
        self.place(top)
        yield after
        self.do(f"br label %{top}\n{after}:")

    @contextlib.contextmanager
    def loop(self, start: Operand, end: Operand, step: Operand = 1) -> Iterator[Register]:
        counter, top = self.variable(start), self.label()
        with self.when(counter.get() < end):
            self.place(top)
            index = counter.get()
            yield index
            counter.set(following := index + step)
            self.jump(top, following < end)


def module(*functions: Function, attributes: str = _WHOLE_VECTORS) -> str:
    declarations = dict.fromkeys(line for function in functions for line in function.declarations)
    attributes = f'attributes #0 = {{ nounwind {attributes} "no-builtins" }}'
    return "\n".join([*(function.definition() for function in functions), *declarations, attributes, ""])
