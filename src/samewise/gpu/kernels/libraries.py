"""The calls of cuBLAS, cuDNN and fused attention. They go through PyTorch, and so follow its settings for TF32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from samewise.codegen.kernel import Kernel
from samewise.gpu.nodes import Gemm
from samewise.gpu.views import View, attention_groups, gemm_groups, view_of, whole_view
from samewise.ir.expr import Term
from samewise.ir.graph import Attention, Convolution, Definition
from samewise.ir.layout import Orders
from samewise.ir.scalars import constant_value, minimum


@dataclass(frozen=True)
class LibraryCall(Kernel):
    """`function(operands, *settings)` gives the elements of `result`, in a new tensor of any strides."""

    function: Callable[..., torch.Tensor]
    operands: tuple[View, ...]
    settings: tuple[Term, ...]
    result: View


def gemm_call(node: Gemm, orders: Orders) -> LibraryCall:
    operands = [view_of(getattr(node, name), groups, orders) for name, groups in gemm_groups(node).items()]
    operands += [whole_view(node.bias, orders)] if node.bias else []
    return _call("cublas", node, orders, _gemm, operands, (node.output.dtype is not node.precision,), node.depth.extent)


def _gemm(operands: Sequence[torch.Tensor], widens: bool) -> torch.Tensor:
    left, right, *bias = operands
    if bias:
        return torch.addmm(bias[0], left, right)
    multiply = torch.bmm if left.dim() == 3 else torch.mm
    if not widens:
        return multiply(left, right)
    return multiply(left, right, torch.float32) if left.is_cuda else multiply(left.float(), right.float())


def convolution_call(node: Convolution, orders: Orders) -> LibraryCall:
    operands = [whole_view(each, orders) for each in (node.input, node.weight)]
    settings = (node.groups, *node.stride, *node.padding, *node.dilation)
    return _call("cudnn", node, orders, _convolve, operands, settings, math.prod(node.weight.shape[1:]))


def _convolve(operands: Sequence[torch.Tensor], groups: int, *geometry: int) -> torch.Tensor:
    (x, weight), rank = operands, len(geometry) // 3
    stride, padding, dilation = geometry[:rank], geometry[rank : 2 * rank], geometry[2 * rank :]
    if not x.numel():  # PyTorch refuses an input that is nothing but padding.
        x, padding = (
            x.new_zeros(*x.shape[:2], *(n + 2 * p for n, p in zip(x.shape[2:], padding, strict=True))),
            (0,) * rank,
        )
    if rank == 1:  # PyTorch keeps channels last only in two dimensions or more.
        return _convolve([x[:, :, None], weight[:, :, None]], groups, 1, *stride, 0, *padding, 1, *dilation)[:, :, 0]
    return torch.convolution(x, weight, None, stride, padding, dilation, False, (0,) * rank, groups)


def attention_call(node: Attention, orders: Orders) -> LibraryCall:
    named = [each for each in attention_groups(node).items() if each[0] != "bias" or constant_value(node.bias) != 0]
    operands = [view_of(getattr(node, name), groups, orders) for name, groups in named]
    return _call("attention", node, orders, _attend, operands, (node.scale, node.is_causal), 2 * node.position.extent)


def _attend(operands: Sequence[torch.Tensor], scale: float, is_causal: bool) -> torch.Tensor:
    query, key, value, *mask = operands
    if not key.numel():
        return query.new_zeros(*query.shape[:-1], value.shape[-1])
    return functional.scaled_dot_product_attention(
        query, key, value, mask[0] if mask else None, 0.0, is_causal, scale=scale
    )


def _call(
    kind: str,
    node: Definition,
    orders: Orders,
    function: Callable[..., torch.Tensor],
    operands: Sequence[Any],
    settings: tuple[Term, ...],
    depth: Term,
) -> LibraryCall:
    result, size = whole_view(node.output, orders), node.output.size
    views = [each for view in (*operands, result) for each in (view.tensor, *view.shape, *view.strides, view.offset)]
    common = kind, "", (*views, *settings), minimum(size, 1), 0, 0, 2 * size * depth, kind, node
    return LibraryCall(*common, function, tuple(operands), settings, result)
