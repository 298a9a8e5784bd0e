"""What PyTorch leaves open, and therefore cannot be compared element by element."""

from __future__ import annotations

from typing import Any

import torch

from conformance.calls import Call
from conformance.comparison import tensors_in

_UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}

# Each may return any one of several equal elements. The number is the position of the argument `dim`.
_TIED = {"sort": 1, "argsort": 1, "topk": 2, "kthvalue": 2, "median": 1, "nanmedian": 1, "mode": 1}

# The result is defined only for arguments that are sorted, or indices that are distinct, or memory around a view.
_DELICATE = (
    "searchsorted",
    "bucketize",
    "index_copy",
    "index_put",
    "_unsafe_masked_index",
    "put",
    "scatter",
    "as_strided",
    "_segment_reduce",
    "nn.functional.ctc_loss",
    "nn.functional.embedding_bag",
    "nn.functional.max_unpool",
    "max_pool2d_with_indices_backward",
    "linalg.ldl_solve",
    "linalg.lu_solve",
    "lu_solve",
    "lu_unpack",
)
_ROBUST = ("scatter_add", "scatter_reduce")

# Eager trusts the sizes of their arguments, and reads out of bounds where these do not fit.
_UNCHECKED = {
    "_native_batch_norm_legit",
    "native_batch_norm",
    "_batch_norm_with_update",
    "nn.functional.scaled_dot_product_attention",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
}

_CASTS_TO_INTEGER = {"byte", "char", "short", "int", "long", "to"}


def allows_derived_calls(entry: str) -> bool:
    return entry.startswith(_ROBUST) or not entry.startswith(_DELICATE)


def allows_doubling(entry: str) -> bool:
    """Doubling repeats indices. These write the same value twice then, or in an order that eager keeps on the CPU."""
    return allows_derived_calls(entry) or entry in ("index_copy", "index_put", "scatter")


def checks_sizes(entry: str) -> bool:
    return entry not in _UNCHECKED


def may_cast_to_integer(entry: str, call: Call) -> bool:
    """NaN and infinity have no integer value, so such a call must not be given them."""
    dtype = call.kwargs.get("dtype")
    return entry in _CASTS_TO_INTEGER or (isinstance(dtype, torch.dtype) and not dtype.is_floating_point)


def has_open_results(entry: str) -> bool:
    return entry in _UNINITIALISED or entry in _TIED or entry in ("resize_", "resize_as_")


def settled(entry: str, call: Call, result: Any) -> Any:
    """The part of a result that PyTorch does define."""
    tensors = tensors_in(result)
    outline = [str(type(result)), *((x.dtype, tuple(x.shape)) for x in tensors)]
    if entry in _UNINITIALISED:
        return outline
    source = call.args[0]
    if entry not in _TIED:
        return outline, result.flatten()[: source.numel()]
    has_indices = entry == "argsort" or len(tensors) == 2
    if call.kwargs.get("stable") or not has_indices or source.dim() == 0 or tensors[-1].numel() == 0:
        return result
    position = _TIED[entry]
    axis = call.args[position] if len(call.args) > position else call.kwargs.get("dim", -1)
    indices = tensors[-1] if tensors[-1].dim() == source.dim() else tensors[-1].unsqueeze(axis)
    if indices.min() < 0 or indices.max() >= source.shape[axis]:
        return "indices out of range"
    distinct = bool(indices.sort(axis).values.diff(dim=axis).all())
    values = [*tensors[:-1], source.gather(axis, indices)]
    if entry == "topk" and not (call.args[4] if len(call.args) > 4 else call.kwargs.get("sorted", True)):
        values = [x.sort(axis).values for x in values]
    return outline, distinct, values
