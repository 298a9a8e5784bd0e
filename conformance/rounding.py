"""Tells rounding from a fault where two results are further apart than the tolerance.

Eager rounds too. So both are measured against eager in float64, and an element is excused only if ours is within the
tolerance of that, or about as near to it as eager's. NaN and infinity are never excused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from conformance.calls import Call
from conformance.comparison import TOLERANCE, Mismatch, beyond_rounding, duplicate, observe, unit_of

# Sums of products, whose terms may cancel. The error of any order of summation is proportional to the sum of the
# terms' magnitudes, which the operator itself gives when all its arguments are made positive.
_SUMS = {
    *("__rmatmul__", "addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "einsum", "inner", "matmul", "mm", "mv"),
    *("cumsum", "mean", "nanmean", "nansum", "sum", "sum_to_size", "tensordot", "trace", "vdot"),
    *("addmm.decomposed", "linalg.multi_dot", "linalg.vecdot", "masked.cumsum", "masked.sum"),
    *(f"nn.functional.{name}" for name in ("bilinear", "linear")),
    *(f"nn.functional.{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3)),
}
_ROUNDINGS_IN_A_SUM = 4


def beyond_eagers_rounding(entry: str, function: Callable[..., Any], call: Call) -> Mismatch:
    @functools.cache
    def precise(positive: bool) -> list[Any] | None:
        def widened(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and _is_inexact(leaf.dtype):
                return (leaf.abs() if positive else leaf).to(widened(leaf.dtype))
            if isinstance(leaf, torch.dtype) and _is_inexact(leaf):
                return torch.promote_types(leaf, torch.float64)
            return abs(leaf) if positive and isinstance(leaf, float) else leaf

        outcome = observe(function, *tree_map(widened, duplicate((call.args, call.kwargs))))
        return None if outcome.error else outcome.leaves

    def mismatch(position: int, ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
        differs = beyond_rounding(position, ours, theirs)
        if not _is_inexact(theirs.dtype) or not differs.any() or (leaves := precise(False)) is None:
            return differs
        exact = leaves[position]
        if exact.shape != theirs.shape:
            return differs
        exact = exact.to(torch.promote_types(exact.dtype, torch.float64))
        allowed = torch.maximum(
            TOLERANCE[theirs.dtype.to_real()] * (unit_of(theirs) + exact.abs()), 2 * (theirs.to(exact) - exact).abs()
        )
        roundings = _ROUNDINGS_IN_A_SUM * torch.finfo(torch.promote_types(theirs.dtype, torch.float32)).eps
        if entry in _SUMS and (magnitudes := precise(True)) is not None:
            allowed = torch.maximum(allowed, roundings * magnitudes[position].real)
        elif _is_transform(entry):
            # Each element is such a sum over a whole line, whose magnitudes add up to no less than the largest result.
            allowed = torch.maximum(allowed, roundings * exact.abs().max())
        finite = ours.isfinite() & theirs.isfinite() & allowed.isfinite()
        return differs & ~(finite & ((ours.to(exact) - exact).abs() <= allowed))

    return mismatch


def _is_transform(entry: str) -> bool:
    return entry in ("stft", "istft") or (entry.startswith("fft.") and not entry.endswith("shift"))


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
