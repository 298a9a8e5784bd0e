"""Functions of PyTorch whose own Python would cost a guard, written so that they need none."""

from __future__ import annotations

from types import CodeType
from typing import Any

import torch
from torch.nn import functional


def has_substitute(caller: CodeType, operands: tuple[Any, ...]) -> bool:
    """Whether the function that asks about overrides for `operands` should hand itself to the function mode."""
    if caller is not functional.local_response_norm.__code__ or not isinstance(x := operands[0], torch.Tensor):
        return False
    # With more axes, the original may fail to view its input.
    return x.dtype in (torch.float32, torch.float64) and x.dim() >= 3 and (x.dim() <= 4 or x.is_contiguous())


def local_response_norm(x: torch.Tensor, size: Any, alpha: float, beta: float, k: float) -> torch.Tensor:
    """The original returns early for an empty input, which its pooling would refuse."""
    if size < 1 and x.numel():
        raise RuntimeError(f"local_response_norm needs a size of at least 1, not {size}")
    size, channels = torch.sym_max(size, 1), x.shape[1]
    # One more channel leaves room for a window even if there is none.
    squares = functional.pad(x * x, (0, 0) * (x.dim() - 2) + (size // 2, (size + 1) // 2))
    return x / (squares.unfold(1, size, 1).narrow(1, 0, channels).mean(-1) * alpha + k) ** beta


def input_mask(original: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """For `torch.masked`. The original broadcasts a mask only after it has found that the shapes differ."""
    mask = kwargs.get("mask")
    if type(mask) is not torch.Tensor or mask.dim() > x.dim() or not mask.layout == x.layout == torch.strided:
        return original(x, *args, **kwargs)
    return mask.broadcast_to(x.shape).to(torch.bool)
