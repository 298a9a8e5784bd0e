"""A function of the object file, with what it needs beyond a kernel's: constant tables, and ways to fail."""

from __future__ import annotations

from collections.abc import Sequence

from samewise.codegen.builder import Function, Operand, Register
from samewise.export.interface import Status
from samewise.system.memory import LINE

# No machine has this many bytes, and sums of thousands of smaller blocks cannot overflow.
MOST_BYTES = 1 << 48


class Routine(Function):
    """Returns a `Status`. Its last parameter is where to put a message, and every way out passes `finish`."""

    def __init__(self, name: str, parameters: Sequence[str]) -> None:
        super().__init__(name, [*parameters, "ptr"], "i32")
        self.null = Register(self, "null", "ptr")
        self.status, self._end = self.variable(Status.OK, "i32"), self.label()
        self._failures: dict[tuple[Status, str], str] = {}

    def require(self, condition: Register, status: Status, message: str) -> None:
        if (status, message) not in self._failures:
            self._failures[status, message] = self.label()
        self.jump(self._failures[status, message], ~condition)

    def finish(self) -> None:
        """What is emitted after this runs on success and on failure."""
        self.jump(self._end)
        for (status, message), label in self._failures.items():
            self.place(label)
            self.status.set(status)
            with self.when(~self.parameters[-1].equals(self.null)):
                self.store(self.string(message), self.parameters[-1])
            self.jump(self._end)
        self.place(self._end)

    def word(self, pointer: Register, position: Operand, kind: str = "i64") -> Register:
        return self.load(pointer.at(position, "i64"), kind)

    def set_word(self, pointer: Register, position: Operand, value: Operand) -> None:
        self.store(self.like(value, "i64"), pointer.at(position, "i64"))

    def table(self, items: Sequence[int | str], kind: str = "i64") -> Register:
        return self._constant(f"[{len(items)} x {kind}] [{', '.join(f'{kind} {item}' for item in items)}]")

    def string(self, text: str) -> Register:
        content = text.replace("\0", " ").encode(errors="replace") + b"\0"
        escaped = "".join(f"\\{byte:02X}" for byte in content)
        return self._constant(f'[{len(content)} x i8] c"{escaped}"')

    def function_named(self, name: str, signature: str) -> str:
        """A function of another module, as a constant."""
        result, _, parameters = signature.partition(" ")
        self.declarations[f"declare {result} @{name}{parameters}"] = None
        return f"@{name}"

    def allocate(self, size: Operand) -> Register:
        """At least that many bytes, from the start of a cache line. `free` releases them."""
        rounded = (self.like(size, "i64") + LINE) & -LINE
        block = self.call("aligned_alloc", [self.constant(LINE), rounded], "ptr")
        self.require(~block.equals(self.null), Status.NO_MEMORY, "out of memory")
        return block

    def free(self, block: Register) -> None:
        self.call("free", [block])

    def copy(self, destination: Register, source: Register, size: Operand) -> None:
        self.call("llvm.memcpy.p0.p0.i64", [destination, source, self.like(size, "i64"), self.constant(0, "i1")])

    def clear(self, block: Register, size: Operand) -> None:
        self.call("llvm.memset.p0.i64", [block, self.constant(0, "i8"), self.like(size, "i64"), self.constant(0, "i1")])

    def exchange(self, place: Register, value: Register) -> Register:
        return self.emit(f"atomicrmw xchg {place}, {value} acq_rel", value.kind)

    def _constant(self, initialiser: str) -> Register:
        name = f"@{self.name}.{self.label()}"
        self.declarations[f"{name} = private constant {initialiser}, align 8"] = None
        return Register(self, name, "ptr")
