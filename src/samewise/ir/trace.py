"""A trace: what one run of a model did, as plain data that needs no PyTorch.

Every tensor and every computed number has a slot, written once. An operator that works in place returns
its argument's slot again; the tensor in that slot has changed. Besides ATen operators (`aten.add.Tensor`,
`torchvision.nms.default`), a step is one of:

    size(tensor, axis), stride(tensor, axis), storage_offset(tensor)    -> int
    is_contiguous(tensor, memory_format)                                -> bool
    item(tensor)              the one element of a tensor               -> bool, int or float
    number.NAME(a[, b])       Python's arithmetic, see NUMBER_FUNCTIONS -> bool, int or float
    tensor(numbers, shape)    `torch.tensor` of a flat tuple of numbers, some of them slots
    guard(number, expected)   Python used this value, so the trace holds only while it is `expected`
    rounding(floored, rounded)  two shapes of a `samewise.interpolate`, which warns if they differ
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from samewise.errors import Origin
from samewise.ir.dtypes import DType

NUMBER_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "abs", "lshift", "rshift")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "log", "log2", "exp")},
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.not_,
    "max": max,
    "min": min,
    "float": float,
    "round": round,
    "select": lambda condition, chosen, otherwise: chosen if condition else otherwise,
}


@dataclass(frozen=True)
class Slot:
    """A reference to an input, a weight or the result of an earlier step."""

    number: int

    def __hash__(self) -> int:
        return self.number


@dataclass(frozen=True)
class Named:
    """A PyTorch object that has a name: `Named("memory_format", "channels_last")`, `Named("device", "cpu")`.

    A dtype that `DType` lacks is `Named("dtype", "complex64")`.
    """

    kind: str
    name: str


Argument: TypeAlias = "Slot | DType | Named | bool | int | float | complex | str | tuple[Argument, ...] | None"


@dataclass(frozen=True)
class TensorExample:
    """A tensor as it was in the traced run. `shares` is an argument of the step that lay in the same storage."""

    slot: Slot
    dtype: DType | Named
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    shares: Slot | None = None
    device: str = "cpu"


@dataclass(frozen=True)
class NumberExample:
    """A number as it was in the traced run."""

    slot: Slot
    value: bool | int | float


@dataclass(frozen=True)
class Step:
    """One operator. Defaults are filled in: `arguments` has every positional one, `keywords` every other.

    `results` is flat, with None where PyTorch returned no tensor. `writes` are the arguments that the operator
    changes. `raised` names the exception, if the operator raised one and the model caught it. A step
    `in_script` is part of TorchScript, which turns each error but a NotImplementedError into a RuntimeError.
    """

    operator: str
    arguments: tuple[Argument, ...]
    keywords: tuple[tuple[str, Argument], ...]
    results: tuple[TensorExample | NumberExample | None, ...]
    origin: Origin
    writes: tuple[Slot, ...] = ()
    raised: str | None = None
    in_script: bool = False

    @cached_property
    def reads(self) -> tuple[Slot, ...]:
        """The slots among its arguments and keywords, in order."""
        return tuple(_slots_in((*self.arguments, *(value for _, value in self.keywords))))


def _slots_in(arguments: tuple[Argument, ...]) -> Iterator[Slot]:
    for each in arguments:
        if isinstance(each, Slot):
            yield each
        elif isinstance(each, tuple):
            yield from _slots_in(each)


@dataclass(frozen=True)
class Input:
    """An argument of the call, named as the user would write it: `x`, `boxes[0]`."""

    name: str
    example: TensorExample | NumberExample


@dataclass(frozen=True)
class Weight:
    """A tensor that the model read and that is no input: a parameter, a buffer or a literal.

    A `literal` is made anew by each call (`torch.tensor([1, 2])`), so a write to it does not last.
    """

    name: str
    example: TensorExample
    literal: bool = False


@dataclass(frozen=True)
class Trace:
    """`outputs` are the tensors and computed numbers among the results, in the order of flattening."""

    inputs: tuple[Input, ...]
    weights: tuple[Weight, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Slot, ...]

    @property
    def examples(self) -> list[TensorExample]:
        """Of every tensor."""
        given = [each.example for each in self.inputs] + [each.example for each in self.weights]
        examples = (*given, *(result for step in self.steps for result in step.results))
        return [each for each in examples if isinstance(each, TensorExample)]

    @property
    def devices(self) -> dict[Slot, str]:
        """Where each tensor lay in the traced run."""
        return {each.slot: each.device for each in self.examples}

    @property
    def gpu(self) -> str | None:
        """The one GPU that the traced run used, such as "cuda:0"."""
        return next((device for device in self.devices.values() if device != "cpu"), None)
