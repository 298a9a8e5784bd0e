"""Finds where a trace turns floats that a lowered layer has touched into a choice: an index, a mask, a whole number."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from samewise.capture.state import slots_that_follow
from samewise.ir.dtypes import BOOL, DType
from samewise.ir.trace import Slot, Step, TensorExample, Trace

# These give floats, but in steps.
_STEPPED = frozenset(
    {"ceil", "floor", "floor_divide", "heaviside", "histc", "round", "sgn", "sign", "trunc", "unique", "_unique2"}
)
# These give the same whatever the rounding.
_BLIND = frozenset({"isfinite", "isinf", "isnan", "isneginf", "isposinf"})


class Choice(NamedTuple):
    """The trace's step of that `number`, with the floats that it reads and the tensors that it makes of them."""

    number: int
    floats: tuple[Slot, ...]
    outcomes: tuple[Slot, ...]


def choices_in(trace: Trace, products: Container[int]) -> list[Choice]:
    """`products` are the numbers of the steps that may be lowered."""
    sources = {id(step) for number, step in enumerate(trace.steps) if number in products}
    touched = slots_that_follow(trace, set(), lambda step: id(step) in sources)
    floats = {each.slot for each in trace.examples if not _is_whole(each)}
    used = {*trace.outputs, *(slot for step in trace.steps for slot in step.reads)}
    found = []
    for number, step in enumerate(trace.steps):
        read = tuple(dict.fromkeys(slot for slot in step.reads if slot in touched and slot in floats))
        results = [each for each in step.results if each is not None and each.slot in used and each.slot in touched]
        made = [each for each in results if name_of(step) in _STEPPED or _is_whole(each) or step.operator == "item"]
        if read and made and name_of(step) not in _BLIND:
            found.append(Choice(number, read, tuple(each.slot for each in made if isinstance(each, TensorExample))))
    return found


def name_of(step: Step) -> str:
    """As in "argmax"."""
    return step.operator.split(".")[1].rstrip("_") if "." in step.operator else step.operator


def _is_whole(result: object) -> bool:
    dtype = getattr(result, "dtype", None)
    return isinstance(dtype, DType) and (dtype.is_integer or dtype is BOOL)
