"""Operands on which eager can kill the process. A size that samewise made up must not lead there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_CONVOLUTIONS = ("aten.conv2d.", "aten.conv3d.")
_GENERAL_CONVOLUTIONS = ("aten.convolution.", "aten._convolution.")


def may_kill_eager(operator: str, args: Sequence[Any]) -> bool:
    """On AVX-512, oneDNN can crash in a convolution whose windows hold only padding along the last axis."""
    if operator.startswith(_CONVOLUTIONS) or (operator.startswith(_GENERAL_CONVOLUTIONS) and not args[6]):
        x, weight, _, stride, padding, dilation = args[:6]
        return _windows_miss(x.shape[-1], weight.shape[-1], stride[-1], padding, dilation[-1])
    return False


def _windows_miss(width: int, taps: int, stride: int, padding: Sequence[int] | str, dilation: int) -> bool:
    span = dilation * (taps - 1)
    total = (span if padding == "same" else 0) if isinstance(padding, str) else 2 * padding[-1]
    starts = range(-(total // 2), width + total - total // 2 - span, stride)
    return not any(0 <= start + tap * dilation < width for start in starts for tap in range(taps))
