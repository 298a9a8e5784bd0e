"""What a program needs of the place where it runs. The CPU is one such device, and a GPU is the other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from samewise.calls.arrays import Arrays
from samewise.codegen.kernel import Kernel
from samewise.compiler.folding import Store
from samewise.compiler.segments import Segment
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import DataCheck, Definition, Graph, Node

# Told each kernel of a call, with the values of its sizes and the seconds that it took.
Stopwatch = Callable[[Kernel, Evaluator, float], None]


@dataclass(frozen=True)
class Executable:
    """An optimised graph on a device. `nodes` run in each call; the others have been folded into `constants`.

    `entries` has the entry point of each kernel by name, which is valid while `owner` lives.
    """

    graph: Graph
    nodes: Sequence[Node]
    kernels: Mapping[Definition, list[Kernel]]
    constants: Mapping[Tensor, Any]
    entries: Mapping[str, Any]
    owner: object = None


class CheckFailed(Exception):
    """The first check on data of a segment that does not hold."""

    def __init__(self, check: DataCheck) -> None:
        self.check = check


class Device(Protocol):
    """An array that a device takes or gives starts at the first element of its tensor, and may lie anywhere."""

    # If so, the arrays that it gives are its own, whatever kind is asked for, and a variant's first result is verified.
    is_gpu: bool
    store: Store

    def objection_to(self, node: Node) -> str | None:
        """Why the node's operator had better run in PyTorch, if there is a reason."""

    def build(self, graph: Graph, threads: int) -> Executable:
        """Optimises a lowered graph, generates and loads its kernels, and folds its constants."""

    def plan(self, executable: Executable, segment: Segment, value: Evaluator, threads: int) -> Any:
        """All that can be settled for one set of sizes, whose conditions hold. It keeps `value` under that name."""

    def run(
        self, segment: Segment, plan: Any, taken: Sequence[Any], arrays: Arrays, stopwatch: Stopwatch | None
    ) -> list[Any]:
        """An array for each tensor that the segment gives, from one for each that it takes. Raises `CheckFailed`."""

    def write(self, target: Any, source: Any) -> None:
        """Copies a contiguous array to the memory that starts at the first element of `target`."""


def failed_check(segment: Segment, flags: Sequence[int]) -> CheckFailed:
    return CheckFailed(next(check for check in segment.checks if flags[segment.flags[check.failed]]))
