"""Keeps a bad index away from the GPU, where PyTorch's answer to it is an assert that ends the context."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samewise.capture import private
from samewise.capture.schemas import flat, signature_of

# These assert on the values of floats or bools. Any other operator that asserts takes indices.
_ASSERT_ON_VALUES = (
    "_assert_async",
    "binary_cross_entropy",
    "multinomial",
    "bernoulli",
    "poisson",
    "normal",
    "masked_scatter",
)
# These only move or make integers.
_TAKE_NO_INDICES = ("to", "_to_copy", "copy", "clone", "cat", "stack", "where", "sum", "cumsum", "item")


def raise_as_on_the_cpu(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """If the operator could assert on the GPU, tries it on copies on the CPU, and lets their error propagate."""
    tensors = [x for x in flat([args, list(kwargs.values())]) if isinstance(x, torch.Tensor)]
    if not any(x.is_cuda for x in tensors) or not _may_assert(operator, tensors):
        return
    with torch.random.fork_rng(devices=()), contextlib.suppress(NotImplementedError):
        operator(*_on_the_cpu(args), **{name: _on_the_cpu(value) for name, value in kwargs.items()})


def _may_assert(operator: Any, tensors: Sequence[torch.Tensor]) -> bool:
    family = signature_of(operator).family.removesuffix("_")
    if family in _ASSERT_ON_VALUES:
        return True
    if family in _TAKE_NO_INDICES or operator.is_view or torch.Tag.pointwise in operator.tags:
        return False
    return any(x.dtype in (torch.int32, torch.int64) for x in tensors)


def _on_the_cpu(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_the_cpu(member) for member in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


class _Checked(private.DispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise_as_on_the_cpu(operator, args, kwargs or {})
        return operator(*args, **kwargs or {})


def without_device_asserts(model: object, leaves: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """For a plain run of a model."""
    owner = getattr(model, "__self__", model)
    tensors = itertools.chain(leaves, owner.parameters() if isinstance(owner, torch.nn.Module) else ())
    return _Checked() if any(isinstance(x, torch.Tensor) and x.is_cuda for x in tensors) else contextlib.nullcontext()
