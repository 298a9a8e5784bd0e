"""The transformer layers of `torch.nn`, as eager runs them in inference.

Eager then takes fast paths, whose results are not those of the documented ones. The layers' own Python chooses the
path, and the C++ at its end is spelled out here in operators that a trace can hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samewise.capture import private

# PyTorch's codes for `mask_type`. Any other mask has the shape of the scores.
_OF_PAIRS, _OF_PADDING = 0, 1


def encode(
    forward: Callable[..., Any],
    encoder: torch.nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """Given a padding mask, eager drops the padded positions, and puts zeros in their place at the end."""
    may_drop = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    if src_key_padding_mask is None or mask is not None or not may_drop or src.dim() != 3 or encoder.layers[0].training:
        return forward(encoder, src, mask, src_key_padding_mask, is_causal)
    layers_alone = private.without_child(encoder, "norm")
    vars(layers_alone)["use_nested_tensor"] = False
    dropped = src_key_padding_mask != 0
    if getattr(encoder, "mask_check", True):
        # Eager keeps every position unless all the padding is at the ends of the rows.
        dropped = dropped & (dropped[:, 1:] >= dropped[:, :-1]).all()
        dropped.select(1, -1)  # Eager's test of that raises for a length of 0.
    private.assert_true(~dropped.all(), "nn.TransformerEncoder needs a position that is not padding")
    dropped = dropped[..., None].expand(*src.shape[:2], 1)
    output = forward(layers_alone, src.masked_fill(dropped, 0.0), None, src_key_padding_mask, is_causal)
    output = output.masked_fill(dropped, 0.0)
    return output if encoder.norm is None else encoder.norm(output)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Any value in the mask but 0 hides a key, and a query that sees no key gives NaN."""
    if query.dim() != 3 or not query.shape == key.shape == value.shape:
        raise RuntimeError("expected a query, a key and a value of one shape, with three axes")
    depth = width // heads
    sources = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (torch.unflatten(functional.linear(*each), 2, (heads, depth)).transpose(1, 2) for each in sources)
    if need_weights and query.numel() == 0:
        return torch.empty_like(query), None
    hidden = None if mask is None else _hidden(mask, mask_type, q)
    if need_weights:
        scores = (q / math.sqrt(depth)) @ k.transpose(2, 3)
        weights = (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(3)
        mixed, weights = weights @ v, weights.mean(1) if average_weights else weights
    else:
        mixed, weights = functional.scaled_dot_product_attention(q, k, v, None if hidden is None else ~hidden), None
        mixed = mixed if hidden is None else mixed.masked_fill(hidden.all(3, keepdim=True), math.nan)
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _hidden(mask: Tensor, mask_type: int | None, query: Tensor) -> Tensor:
    """The mask as bools, with the axes of the scores. Eager broadcasts no size of it."""
    batch, heads, length, _ = query.shape
    shape: tuple[int, ...] = (batch, heads, length, length)
    if mask_type in (_OF_PAIRS, _OF_PADDING):
        shape = (length if mask_type == _OF_PAIRS else batch, length)
    if mask.shape != shape:
        raise RuntimeError(f"expected an attention mask of shape {shape}, and got {tuple(mask.shape)}")
    if mask_type == _OF_PAIRS:
        return mask.bool()[None, None]
    return mask.bool()[:, None, None] if mask_type == _OF_PADDING else mask.bool()


def encode_layer(
    source: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    is_gelu: bool,
    is_norm_first: bool,
    eps: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """Its GELU is the exact one, whichever the layer was given."""

    def attention(x: Tensor) -> Tensor:
        return attend(x, x, x, width, heads, in_weight, in_bias, out_weight, out_bias, mask, False, True, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        inner = functional.linear(x, up_weight, up_bias)
        return functional.linear(functional.gelu(inner) if is_gelu else inner.relu(), down_weight, down_bias)

    x = source
    for block, gain, shift in ((attention, first_gain, first_shift), (feed_forward, second_gain, second_shift)):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, (width,), gain, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), gain, shift, eps)
    return x
