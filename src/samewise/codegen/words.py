"""Arrays of 64-bit words in generated code, for the functions that are not kernels."""

from __future__ import annotations

from dataclasses import dataclass

from samewise.codegen.builder import Operand, Register


@dataclass(frozen=True)
class Words:
    """Indexing emits a load, and assigning to an index a store."""

    start: Register

    def __getitem__(self, position: Operand) -> Register:
        return self.start.function.load(self.start.at(position, "i64"), "i64")

    def __setitem__(self, position: Operand, value: Operand) -> None:
        f = self.start.function
        f.store(f.like(value, "i64"), self.start.at(position, "i64"))

    def pointer(self, position: Operand) -> Register:
        """The word there, as an address."""
        return self.start.function.load(self.start.at(position, "i64"), "ptr")

    def after(self, count: Operand) -> Words:
        return Words(self.start.at(count, "i64"))
