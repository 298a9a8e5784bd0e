"""What one call did, on either side."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from samewise.calls.trees import flatten, leaf_names
from samewise.errors import Origin

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_LONGEST_MESSAGE = 300
# Colours, addresses and temporary folders, which would make two runs' reports differ.
_NOISE = re.compile(r"\x1b\[[0-9;]*m|0x[0-9a-f]{6,}|/tmp\w{8}\b")


@dataclass(frozen=True)
class Returned:
    """`inputs` and `buffers` are as the call left them. `numbers` names the results that were no tensors."""

    results: dict[str, torch.Tensor]
    inputs: list[torch.Tensor]
    buffers: dict[str, torch.Tensor]
    numbers: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Raised:
    """`types` has the error's class and then its bases."""

    types: tuple[str, ...]
    message: str
    origin: Origin | None = field(default=None)

    def __str__(self) -> str:
        return f"{self.types[0]}: {self.message}"


@dataclass(frozen=True)
class Died:
    """`how` is as in "was killed by SIGFPE"."""

    how: str


Outcome = Returned | Raised | Died


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def buffers_of(model: object) -> dict[str, torch.Tensor]:
    """The buffers that are saved with the model. The others are caches, which an engine need not refresh."""
    module = getattr(model, "__self__", model)
    if not isinstance(module, torch.nn.Module):
        return {}
    saved = module.state_dict()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved}


def observe(function: Callable[..., Any], arguments: Arguments, buffers: dict[str, torch.Tensor]) -> Returned:
    """Makes the call, which may write to `arguments`, and raises what it raises."""
    inputs = flatten(arguments, is_tensor)[0]
    result = function(*arguments[0], **arguments[1])
    kinds = torch.Tensor | np.ndarray | np.generic | int | float
    leaves, structure = flatten(result, lambda value: isinstance(value, kinds))
    named = dict(zip(leaf_names(structure, "result"), leaves, strict=True))
    results = {name: x.detach().clone() if is_tensor(x) else _as_tensor(np.array(x)) for name, x in named.items()}
    numbers = frozenset(name for name, x in named.items() if isinstance(x, int | float))
    return Returned(results, inputs, {name: x.clone() for name, x in buffers.items()}, numbers)


def _as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """PyTorch does not know the bfloat16 that ml_dtypes adds to NumPy."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def raised(error: BaseException, origin: Origin | None = None) -> Raised:
    """Converters wrap the error that matters in pages of advice, so the message is that of the deepest cause."""
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    lines = [line.strip() for line in _NOISE.sub("", str(cause)).splitlines() if line.strip()]
    if any(line.startswith("Traceback") for line in lines):
        lines = lines[-1:]
    message = " ".join(lines)
    message = message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]} ..."
    return Raised(tuple(cls.__name__ for cls in type(error).__mro__), message, origin)
