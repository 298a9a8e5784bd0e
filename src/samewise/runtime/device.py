"""What a program needs of the place where it runs, beyond what the compiler does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from samewise.calls.arrays import Arrays
from samewise.codegen.kernel import Kernel
from samewise.compiler.build import Executable
from samewise.compiler.device import Backend
from samewise.compiler.segments import Segment
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr
from samewise.ir.graph import Condition, DataCheck

# Told each kernel of a call, with the values of its sizes and the seconds that it took.
Stopwatch: TypeAlias = Callable[[Kernel, Evaluator, float], None]
# Of one call: the value of each symbol, and the array of each tensor that lies outside the segments.
Values: TypeAlias = dict[Expr, Any]
Places: TypeAlias = dict[Tensor, Any]


class Runner(Protocol):
    """Runs one segment, for any number of threads at once."""

    def run(
        self, values: Values, places: Places, arrays: Arrays, stopwatch: Stopwatch | None
    ) -> Condition | DataCheck | None:
        """Adds its `live_out` tensors to `places`. Gives the first of its conditions that fails, if any."""


class Device(Backend, Protocol):
    # If so, the arrays that it gives are its own, whatever kind is asked for, and a variant's first result is verified.
    is_gpu: bool

    def runner(self, segment: Segment, executable: Executable) -> Runner: ...


def sizes_key(values: Values, symbols: list[Expr]) -> tuple[Any, ...]:
    """Tells two calls apart by these symbols. As floats, -0.0 and 0.0 would be equal, and NaN never."""
    return tuple([value.hex() if type(value := values[each]) is float else value for each in symbols])
