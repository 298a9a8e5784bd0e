"""Notices that weights have changed."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch

from samewise.capture import version_of

Stamps: TypeAlias = "list[tuple[Any, ...]]"

# Batch norm updates its statistics without counting a write, so a small buffer is known by its contents too.
_MOST_COMPARED_BYTES = 1 << 16


def stamps_of(weights: Iterable[torch.Tensor]) -> Stamps:
    weights = list(weights)
    small = [x for x in weights if _is_compared(x)]
    contents = {id(x): ctypes.string_at(x.data_ptr(), x.nbytes) for x in small if x.is_cpu}
    if on_gpu := [x for x in small if not x.is_cpu]:
        # One copy for all, since each waits for the GPU.
        joined = torch.cat([x.view(-1).view(torch.uint8) for x in on_gpu]).cpu().numpy().tobytes()
        ends = itertools.accumulate(x.nbytes for x in on_gpu)
        contents.update((id(x), joined[end - x.nbytes : end]) for x, end in zip(on_gpu, ends, strict=True))
    return [(*version_of(x), contents.get(id(x))) for x in weights]


def _is_compared(x: torch.Tensor) -> bool:
    return type(x) is not torch.nn.Parameter and 0 < x.nbytes <= _MOST_COMPARED_BYTES and x.is_contiguous()
