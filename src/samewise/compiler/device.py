"""What the compiler needs of the place where a program will run. The CPU is one such device, and a GPU the other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from samewise.codegen.kernel import Kernel
from samewise.compiler.segments import Segment
from samewise.ir.elements import Tensor
from samewise.ir.graph import Definition, Graph, Node

Kernels: TypeAlias = Mapping[Definition, Sequence[Kernel]]
# Sees the graph after each pass, with the name of that.
Inspect: TypeAlias = Callable[[str, Graph], None]


@dataclass(frozen=True)
class Code:
    """Loaded kernels. `entries` has the entry point of each by name, which is valid while `owner` lives."""

    entries: Mapping[str, Any]
    owner: object = None


class Backend(Protocol):
    """An array of a device starts at the first element of its tensor.

    Two with one `name` generate the same code and can read each other's memory. Code is loaded only if it `runs_here`.
    """

    name: str
    runs_here: bool

    def name_for(self, graph: Graph) -> str:
        """The name, with whatever else settles this graph's code: the instructions that this process may use."""

    def objection_to(self, node: Node) -> str | None:
        """Why the node's operator had better run in PyTorch, if there is a reason."""

    def generate(self, graph: Graph, inspect: Inspect) -> tuple[Graph, Kernels]:
        """Optimises a lowered graph, and generates the kernels of its nodes."""

    def assembly(self, kernel: Kernel) -> str | None:
        """None for a call of a library."""

    def load(self, kernels: Sequence[Kernel], threads: int) -> Code: ...

    def hold(self, tensors: Sequence[Tensor], fill: Callable[[Sequence[Any]], None], name: str | None) -> list[Any]:
        """Lasting arrays, which `fill` computes. A `name` settles their contents, and may find them instead."""

    def bring(self, weight: Any, tensor: Tensor) -> Any:
        """A weight as a contiguous array of the device, which may be in the same memory."""

    def compute(self, segment: Segment, code: Code, inputs: Sequence[Any], output: Any, threads: int) -> Any:
        """Runs a segment of fixed sizes once, and gives its one result: in `output`, unless that is None."""

    def write(self, target: Any, source: Any) -> None:
        """Copies a contiguous array to the memory that starts at the first element of `target`."""
