"""Puts products, convolutions and attention in the form that a library takes, at eager's own precision.

Needs a pruned graph that is not yet fused. Afterwards each `MatMul` is a `Gemm`, each `Convolution` is padded alike
on both sides, and one with small groups is a formula. What was defined before is still defined, perhaps by a copy.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from samewise.gpu.nodes import Gemm
from samewise.ir.dtypes import FLOAT32, DType
from samewise.ir.elements import Tensor, load, reduce, when
from samewise.ir.expr import Expr, Shape, Term, axes, lowest, variables_of
from samewise.ir.graph import Attention, Compute, Contraction, Convolution, Graph, MatMul, Node
from samewise.ir.rewriting import replace_loads, substitute
from samewise.ir.scalars import all_of, cast, inside, maximum, select

# Tensor cores have nothing to gain on groups of this many input channels, or fewer.
_SMALL_GROUP = 2
# cuDNN's fast kernels read this many bytes of a pixel at a time.
_PIXEL_BYTES = 16


def choose_libraries(graph: Graph) -> Graph:
    chooser = _Chooser(graph)
    for node in graph.nodes:
        if isinstance(node, MatMul):
            chooser.product(node)
        elif isinstance(node, Convolution):
            chooser.convolution(node)
        elif isinstance(node, Attention):
            chooser.attention(node)
        elif node not in chooser.absorbed:
            chooser.keep(node)
    return dataclasses.replace(graph, nodes=tuple(chooser.nodes), orders=chooser.orders)


class _Chooser:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self.orders = dict(graph.orders)
        self.absorbed: set[Node] = set()
        self._narrow: dict[Tensor, Tensor] = {}
        self._escaping = set(graph.escaping)
        self._makers = {node.output: node for node in graph.nodes if isinstance(node, Compute)}
        self._positions = {tensor: k for k, node in enumerate(graph.nodes) for tensor in node.outputs}
        self._readers: dict[Tensor, list[Node]] = defaultdict(list)
        self._computed: dict[tuple[Shape, Term], Tensor] = {}
        for node in graph.nodes:
            for tensor in node.inputs:
                self._readers[tensor].append(node)

    def keep(self, node: Node) -> None:
        """What rounds a library's result to 16 bits becomes a plain copy here, which fusing removes."""

        def element(tensor: Tensor, indices: Shape, mask: Term) -> Term:
            return cast(load(self._narrow.get(tensor, tensor), indices, mask), tensor.dtype)

        is_reader = isinstance(node, Compute) and not self._narrow.keys().isdisjoint(node.inputs)
        self.nodes.append(node.rewritten(lambda body: replace_loads(body, element)) if is_reader else node)

    def product(self, node: MatMul) -> None:
        """cuBLAS adds a bias and rounds. Whatever else follows a product of 16-bit floats gets the sum in float32."""
        factors = node.depth, cast(node.left, node.precision), cast(node.right, node.precision)
        readers = self._readers[node.output]
        reader = next(iter(readers), None)
        is_only_use = len(readers) == 1 and node.output not in self._escaping
        bias = self._bias_in(reader, node) if isinstance(reader, Compute) and is_only_use else None
        if not isinstance(reader, Compute) or bias is None:
            self.nodes.append(Gemm(node.output, *factors, precision=node.precision, origins=node.origins))
            return
        column = axes(node.output.shape)[-1]
        vector = None
        if bias is not False:
            vector = self._compute(
                node, node.output.shape[-1:], lambda k: substitute(bias, {column: k}), node.precision
            )
        self.nodes.append(Gemm(reader.output, *factors, vector, precision=node.precision, origins=node.origins))
        self.absorbed.add(reader)

    def _bias_in(self, reader: Compute, node: MatMul) -> Term | None:
        """What `reader` adds to each column before it rounds: False if nothing, and None if it does something else."""
        variables, body = axes(node.output.shape), reader.body
        if reader.output.shape != node.output.shape or reader.output.dtype is not node.precision:
            return None
        total = node.output[variables]
        if body is cast(total, node.precision):
            return False
        added = body.args[0] if body.op == "cast" else body
        if added.op != "add" or added.args[0] is not total or variables_of(added.args[1]) != {variables[-1]}:
            return None
        bias = added.args[1]
        is_ready = all(
            self._positions.get(each, -1) < self._positions[node.output]
            for each in reader.inputs
            if each is not node.output
        )
        is_exact = (
            bias.op == "load"
            if node.precision is FLOAT32
            else bias.op == "cast" and bias.args[0].dtype is node.precision
        )
        return bias if is_ready and is_exact and variables_of(node.right) <= {node.depth, variables[-1]} else None

    def convolution(self, node: Convolution) -> None:
        if node.groups > 1 and node.weight.shape[1] <= _SMALL_GROUP:
            self._by_formula(node)
            return
        dtype, (outputs, inputs, *kernel) = node.precision, node.weight.shape
        pixel, weight = self._element_of(node.input, dtype), self._element_of(node.weight, dtype)
        spans = [d * (k - 1) + 1 for d, k in zip(node.dilation, kernel, strict=True)]
        geometry = zip(node.input.shape[2:], node.padding, spans, node.stride, node.output.shape[2:], strict=True)
        is_symmetric = all(lowest(p) >= 0 and _extent(n + 2 * p, span, s) == out for n, p, span, s, out in geometry)
        channels = max(inputs, _PIXEL_BYTES // dtype.itemsize) if node.groups == 1 else inputs
        shifts: Shape
        if is_symmetric:
            extents, shifts, padding = node.input.shape[2:], (0,) * len(kernel), node.padding
        else:
            reach = zip(node.output.shape[2:], node.stride, spans, strict=True)
            extents, shifts, padding = (
                tuple(abs(n - 1) * s + span for n, s, span in reach),
                node.padding,
                (0,) * len(kernel),
            )

        def padded(element: Callable[[Shape], Term], shape: Shape, *at: Term) -> Term:
            return when(all_of(*map(inside, at[1:], shape[1:])), element(at), cast(0, dtype))

        def padded_pixel(n: Term, c: Term, *place: Term) -> Term:
            return padded(pixel, node.input.shape, n, c, *(k - p for k, p in zip(place, shifts, strict=True)))

        source = self._compute(node, (node.input.shape[0], channels * node.groups, *extents), padded_pixel, dtype)
        filters = self._compute(
            node, (outputs, channels, *kernel), lambda *at: padded(weight, node.weight.shape, *at), dtype
        )
        self._define(dataclasses.replace(node, input=source, weight=filters, padding=padding))

    def _by_formula(self, node: Convolution) -> None:
        outputs, inputs, *kernel = node.weight.shape
        pixel, weight = self._element_of(node.input, node.precision), self._element_of(node.weight, node.precision)
        # With the channel innermost, the weights of neighbouring threads lie side by side.
        filters = self._compute(
            node, (*kernel, inputs, outputs), lambda *i: weight((i[-1], i[-2], *i[:-2])), node.precision
        )
        self.orders.setdefault(filters, tuple(range(len(filters.shape))))
        image, channel, *place = axes(node.output.shape)

        def term(*taps: Term) -> Term:
            reach = zip(place, node.stride, node.padding, taps, node.dilation, strict=False)
            at = [o * s - p + t * d for o, s, p, t, d in reach]
            value = pixel((image, channel // (outputs // node.groups) * inputs + taps[-1], *at))
            held = when(all_of(*map(inside, at, node.input.shape[2:])), value, cast(0, node.precision))
            return cast(held, FLOAT32) * cast(filters[(*taps, channel)], FLOAT32)

        self.nodes.append(Compute(node.output, reduce("sum", (*kernel, inputs), term), origins=node.origins))

    def attention(self, node: Attention) -> None:
        narrow: dict[str, Any] = {name: cast(getattr(node, name), node.precision) for name in ("query", "key", "value")}
        bias = cast(0, FLOAT32) if node.is_causal else select(node.visible, node.bias, -float("inf"))
        self._define(dataclasses.replace(node, **narrow, bias=bias, visible=True))

    def _define(self, node: Contraction) -> None:
        """The library gets an output of its own, so that it may lay that out as it likes."""
        own = self._narrow[node.output] = Tensor(f"{node.output.name}.library", node.precision, node.output.shape)
        self.nodes.append(dataclasses.replace(node, output=own))
        self.nodes.append(Compute(node.output, cast(own[axes(own.shape)], FLOAT32), origins=node.origins))

    def _element_of(self, widened: Tensor, dtype: DType) -> Callable[[Shape], Term]:
        """Lowering has given an operand of 16 bits a copy in float32, which need not be made."""
        if dtype is FLOAT32 or widened not in self._makers:
            return lambda at: cast(widened[at], dtype)
        return lambda at: cast(self._makers[widened].at(at), dtype)

    def _compute(self, source: Node, shape: Shape, element: Callable[..., Term], dtype: DType) -> Tensor:
        body = cast(element(*axes(shape)), dtype)
        if (
            isinstance(body, Expr)
            and body.op == "load"
            and body.detail.shape == shape
            and body is body.detail[axes(shape)]
        ):
            return body.detail  # type: ignore[no-any-return]
        if (shape, body) not in self._computed:
            tensor = self._computed[shape, body] = Tensor(
                f"{source.outputs[0].name}.{len(self._computed)}", dtype, shape
            )
            self.nodes.append(Compute(tensor, body, origins=source.origins))
        return self._computed[shape, body]


def _extent(padded: Term, span: Term, stride: int) -> Term:
    return maximum((padded - span) // stride + 1, 0)
