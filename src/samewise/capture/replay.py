"""Runs a trace, or one step of it, in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from samewise.capture.asserts import raise_as_on_the_cpu
from samewise.capture.autocast import without_autocast
from samewise.capture.hazards import may_kill_eager
from samewise.capture.held import Held
from samewise.capture.schemas import flat, operator_named
from samewise.errors import located
from samewise.ir.dtypes import DType
from samewise.ir.trace import NUMBER_FUNCTIONS, Argument, Named, Slot, Step, TensorExample, Trace

QUERIES: Mapping[str, Callable[..., Any]] = {
    "size": torch.Tensor.size,
    "stride": torch.Tensor.stride,
    "storage_offset": torch.Tensor.storage_offset,
    "is_contiguous": lambda tensor, memory_format: tensor.is_contiguous(memory_format=memory_format),
    "item": torch.Tensor.item,
}


class GuardFailed(Exception):
    """The model's Python would not have gone on as it did in the trace."""

    def __init__(self, step: Step, found: str) -> None:
        super().__init__(located(f"the trace does not hold for this call: {found}", step.origin))
        self.step = step


def build_tensor(numbers: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(numbers, dtype=dtype, device="cpu").reshape(shape)


def run_step(step: Step, look_up: Callable[[Slot], Any]) -> list[Any]:
    """The results of one step, flat.

    Raises `GuardFailed` for a guard that does not hold, and for a step that does not raise as it did in the trace.
    """
    if step.raised is None:
        return _run(step, look_up)
    try:
        _run(step, look_up)
    except Exception as error:
        if type(error).__name__ == step.raised:
            return []
    raise GuardFailed(step, f"{step.operator} does not raise {step.raised}")


def _run(step: Step, look_up: Callable[[Slot], Any]) -> list[Any]:
    args = [_decode(argument, look_up) for argument in step.arguments]
    if step.operator == "guard":
        if repr(args[0]) != repr(args[1]):  # NaN equals itself here, and -0.0 is not 0.0.
            raise GuardFailed(step, f"{args[0]} where it had {args[1]}")
        return []
    if step.operator == "rounding":
        return []
    if step.operator in QUERIES:
        return [QUERIES[step.operator](*args)]
    if step.operator.startswith("number."):
        return [NUMBER_FUNCTIONS[step.operator.removeprefix("number.")](*args)]
    if step.operator == "tensor":
        example = step.results[0] if step.results else None
        dtype = _decode(example.dtype, look_up) if isinstance(example, TensorExample) else torch.int64
        return [build_tensor(args[0], args[1], dtype).to(getattr(example, "device", "cpu"))]
    kwargs = {name: _decode(argument, look_up) for name, argument in step.keywords}
    return flat(run_operator(operator_named(step.operator), args, kwargs))


def run_operator(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with without_autocast():
        raise_as_on_the_cpu(operator, args, kwargs)
        return operator(*args, **kwargs)


def _decode(argument: Argument, look_up: Callable[[Slot], Any]) -> Any:
    if isinstance(argument, Slot):
        return look_up(argument)
    if isinstance(argument, tuple):
        return [_decode(member, look_up) for member in argument]
    if isinstance(argument, DType):
        return getattr(torch, argument.value)
    if isinstance(argument, Held):
        return argument.value
    if isinstance(argument, Named):
        return torch.device(argument.name) if argument.kind == "device" else getattr(torch, argument.name)
    return argument


def replay(trace: Trace, weights: Sequence[torch.Tensor], leaves: Sequence[Any]) -> list[Any]:
    """The outputs of a trace for these inputs. Its writes reach `leaves` and `weights`, as eager's would.

    A result whose rank or count differs from the trace's raises `GuardFailed`, as a guard does. So does a step that
    could kill the process.
    """
    values = {each.example.slot: leaf for each, leaf in zip(trace.inputs, leaves, strict=True)}
    for weight, tensor in zip(trace.weights, weights, strict=True):
        values[weight.example.slot] = tensor.clone() if weight.literal else tensor
    last_uses = {slot: index for index, step in enumerate(trace.steps) for slot in step.reads}
    last_uses.update(dict.fromkeys(trace.outputs, len(trace.steps)))
    with torch.no_grad():
        for index, step in enumerate(trace.steps):
            if may_kill_eager(step.operator, _decode(step.arguments, values.__getitem__)):
                raise GuardFailed(step, f"{step.operator} is not safe on these operands")
            results = run_step(step, values.__getitem__)
            if len(results) != len(step.results):
                raise GuardFailed(step, f"{len(results)} results where it had {len(step.results)}")
            for example, result in zip(step.results, results, strict=True):
                if isinstance(example, TensorExample) and result.dim() != len(example.shape):
                    raise GuardFailed(step, f"a result of rank {result.dim()} where it had {len(example.shape)}")
                if example is not None:
                    values[example.slot] = result
            for slot in step.reads:
                if last_uses[slot] == index:
                    values.pop(slot, None)
    return [values[slot] for slot in trace.outputs]
