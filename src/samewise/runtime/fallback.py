"""Runs in PyTorch an operator that samewise has no code for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from samewise.calls.arrays import torch_arrays
from samewise.capture import run_step
from samewise.ir.dtypes import BOOL, INDEX
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Condition, Failure, Reason, TorchCall
from samewise.ir.trace import Slot
from samewise.runtime.device import Places, Values


class RaisedInPyTorch(Exception):
    """The operator's own error is its cause."""


def call_pytorch(
    node: TorchCall,
    inputs: Mapping[Tensor, Any],
    values: Values,
    places: Places,
    earlier: dict[bytes, list[Any]],
    name: bytes,
) -> Condition | None:
    """Gives the node's results their values and places, or else a guard that has failed.

    If another variant has made this call, its results are among the `earlier` ones, under that `name`.
    """
    value = Evaluator(values)
    arguments = {
        slot: torch_arrays(node.devices[slot]).receive(inputs[x], x.dtype) if isinstance(x, Tensor) else value(x)
        for slot, x in node.arguments.items()
    }
    if (results := earlier[name] if name in earlier else _run(node, arguments)) is None:
        message = f"{node.step.operator} gives other kinds of results"
        return Condition(False, Reason(Failure.GUARD, -1, node.step.origin, message=message), origins=node.origins)
    earlier[name] = results
    for declared, result in zip(node.results, results, strict=True):
        if isinstance(declared, Tensor):
            extents = zip(declared.shape, result.shape, strict=True)
            values.update((size, n) for size, n in extents if getattr(size, "op", "") == "symbol")
            places[declared] = result
        elif declared is not None:
            values[declared] = result
    return None


def _run(node: TorchCall, arguments: dict[Slot, Any]) -> list[Any] | None:
    """One value for each of `node.results`, each tensor contiguous and new; or None, if they are of other kinds."""
    step = node.step
    with torch.no_grad():
        arguments.update({slot: torch.view_as_complex(arguments[slot]) for slot in node.complex_slots})
        arguments.update({slot: arguments[slot].clone() for slot in step.writes})
        shapes = [arguments[slot].shape for slot in step.writes]
        try:
            results = run_step(step, arguments.__getitem__)
        except Exception as error:
            raise RaisedInPyTorch from error
        results += [arguments[slot] for slot in step.writes]
        if len(results) != len(node.results) or shapes != [arguments[slot].shape for slot in step.writes]:
            return None
        results = list(map(_as_floats, results))
        if not all(map(_fits, node.results, results)):
            return None
        given = {x.untyped_storage().data_ptr() for x in arguments.values() if isinstance(x, torch.Tensor)}
        return [_own(x, given) if isinstance(x, torch.Tensor) else x for x in results]


def _as_floats(result: Any) -> Any:
    is_complex = isinstance(result, torch.Tensor) and result.is_complex()
    return torch.view_as_real(result.resolve_conj()) if is_complex else result


def _fits(declared: Any, result: Any) -> bool:
    if isinstance(declared, Tensor):
        dtype = torch_arrays().dtypes[declared.dtype]
        return isinstance(result, torch.Tensor) and result.dtype is dtype and result.dim() == len(declared.shape)
    return declared is None or type(result) is {BOOL: bool, INDEX: int}.get(declared.dtype, float)


def _own(tensor: torch.Tensor, given: set[int]) -> torch.Tensor:
    is_shared = tensor.untyped_storage().data_ptr() in given
    return (tensor.clone() if is_shared else tensor).detach().resolve_neg().contiguous()
