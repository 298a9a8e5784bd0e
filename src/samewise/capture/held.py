"""Operands that only PyTorch can read: a model's sparse or quantized tensors, and quantized layers' packed weights.

The trace holds the object itself, so the operator that takes it runs in PyTorch, and the rest of the model need not.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from samewise.capture import private
from samewise.ir.trace import Named

# In place of `aten`, so that no rule for dense tensors takes the step for its own.
NOT_DENSE = "sparse_or_quantized"


@dataclass(frozen=True)
class Held(Named):
    value: Any = field(compare=False, repr=False)


def held(value: Any, operator: str, name: str | None) -> Held | None:
    """None for an operand of another kind. `name` is the one that the survey has for it."""
    if isinstance(value, torch.ScriptObject) and operator.startswith("quantized."):
        return Held("object", str(private.address_of_script(value)), value)
    if name is None or type(value) not in (torch.Tensor, torch.nn.Parameter) or not value.is_cpu:
        return None
    is_sparse = value.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
    return Held("object", str(id(value)), value) if is_sparse or value.is_quantized else None
