"""Makes each operand of a library call a view that the library can take as it is, by a copy where it must.

Needs layouts. Afterwards `views.view_of` succeeds on every operand, and convolutions are channels-last throughout.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from samewise.gpu.nodes import Gemm
from samewise.gpu.views import Groups, View, attention_groups, gemm_groups, view_of
from samewise.ir.dtypes import DType
from samewise.ir.elements import Tensor, when
from samewise.ir.expr import Shape, Term, axes, variables_of
from samewise.ir.graph import Attention, Compute, Convolution, Graph, Node
from samewise.ir.layout import channels_last, lies_in
from samewise.ir.rewriting import substitute
from samewise.ir.scalars import cast, constant_value

# PyTorch copies a mask in each call of attention, unless its rows start on multiples of this many elements.
_MASK_ALIGNMENT = 16


def stride_operands(graph: Graph) -> Graph:
    copier = _Copier(graph)
    for node in graph.nodes:
        if isinstance(node, Gemm):
            node = copier.gemm(node)
        elif isinstance(node, Convolution):
            node = copier.convolution(node)
        elif isinstance(node, Attention):
            node = copier.attention(node)
        copier.nodes.append(node)
    return dataclasses.replace(graph, nodes=tuple(copier.nodes), orders=copier.orders)


class _Copier:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self.orders = dict(graph.orders)
        self._copies: dict[tuple[Shape, Term, tuple[int, ...] | None], Tensor] = {}

    def gemm(self, node: Gemm) -> Gemm:
        operands: dict[str, Any] = {}
        for name, groups in gemm_groups(node).items():
            view = view_of(operand := getattr(node, name), groups, self.orders)
            is_fit = view is not None and 1 in view.strides[-2:] and 0 not in view.strides[-2:]
            operands[name] = operand if is_fit else self._stored(node, operand, groups)
        return dataclasses.replace(node, **operands)

    def convolution(self, node: Convolution) -> Convolution:
        order = self.orders[node.output] = channels_last(len(node.output.shape))
        source, filters = (
            x if lies_in(x, order, self.orders) else self._copy(node, x.shape, x[axes(x.shape)], x.dtype, order)
            for x in (node.input, node.weight)
        )
        return dataclasses.replace(node, input=source, weight=filters)

    def attention(self, node: Attention) -> Attention:
        operands: dict[str, Any] = {}
        every = attention_groups(node)
        for name in ("query", "key", "value"):
            view = view_of(operand := getattr(node, name), every[name], self.orders)
            operands[name] = operand if _is_aligned(view) else self._stored(node, operand, every[name])
        if constant_value(node.bias) != 0:
            bias, (*outer, _) = cast(node.bias, node.precision), every["bias"]
            used = [group if variables_of(bias).intersection(group) else [] for group in outer]
            operands["bias"] = self._stored(node, bias, [*used, [node.position]], _MASK_ALIGNMENT)
        if len(node.output.shape) == 4:
            self.orders[node.output] = (0, 2, 1, 3)  # As the fused kernels give it: each row's heads lie together.
        else:
            self.orders.pop(node.output, None)
        return dataclasses.replace(node, **operands)

    def _stored(self, source: Gemm | Attention, operand: Term, groups: Groups, alignment: int = 1) -> Term:
        """A load of a dense copy, whose rows are padded to a multiple of `alignment`."""
        variables = tuple(each for group in groups for each in group)
        *outer, length = (each.extent for each in variables)
        shape = (*outer, (length + alignment - 1) // alignment * alignment)
        body = substitute(operand, dict(zip(variables, axes(shape), strict=True)))
        body = when(axes(shape)[-1] < length, body, cast(0, source.precision))
        return self._copy(source, shape, body, source.precision)[variables]

    def _copy(
        self, source: Node, shape: Shape, body: Term, dtype: DType, order: tuple[int, ...] | None = None
    ) -> Tensor:
        if (key := (shape, body, order)) not in self._copies:
            self._copies[key] = Tensor(f"{source.outputs[0].name}.operand{len(self._copies)}", dtype, shape)
            self.nodes.append(Compute(self._copies[key], body, origins=source.origins))
            if order is not None:
                self.orders[self._copies[key]] = order
        return self._copies[key]


def _is_aligned(view: View | None) -> bool:
    """The fused kernels of attention load 16 bytes at a time, and check only a row's length for that."""
    if view is None or view.strides[-1] != 1 or 0 in view.strides:
        return False
    count, length = 16 // view.tensor.dtype.itemsize, view.shape[-1]
    return all(each % count == 0 or each % length == 0 for each in (*view.strides[:-1], view.offset))
