"""The generator of each kind of node."""

from __future__ import annotations

from samewise.codegen.kernel import Kernel
from samewise.gpu.kernels.kernel import Context
from samewise.gpu.kernels.libraries import attention_call, convolution_call, gemm_call
from samewise.gpu.kernels.loops import fill_kernels, piece_kernels
from samewise.gpu.kernels.sorting import sort_kernel
from samewise.gpu.kernels.updates import steps_kernel
from samewise.gpu.nodes import Gemm
from samewise.gpu.passes.assume_small import conditions_for_small
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Attention, Compute, Concatenation, Convolution, Definition, Graph, Sort, Update
from samewise.passes.constants import constant_tensors


def kernels_of(graph: Graph) -> dict[Definition, list[Kernel]]:
    """For each node of an optimised graph."""
    hint, constant, found = Evaluator(graph.example), constant_tensors(graph), {}
    for node in graph.nodes:
        if isinstance(node, Definition):
            is_small = not graph.general and False not in conditions_for_small(node)
            found[node] = _kernels_for(node, Context(graph.orders, hint, is_small, runs_once=node.output in constant))
    return found


def _kernels_for(node: Definition, context: Context) -> list[Kernel]:
    if 0 in node.output.shape:
        return []
    match node:
        case Compute():
            return [*fill_kernels(node, node.output, node.body, context)]
        case Concatenation():
            return [kernel for piece in node.pieces() for kernel in piece_kernels(node, node.output, piece, context)]
        case Update():
            steps = [] if 0 in node.extents else [steps_kernel(node, context)]
            return [*fill_kernels(node, node.output, node.initial, context), *steps]
        case Sort():
            return [sort_kernel(node, context)]
        case Gemm():
            return [gemm_call(node, context.orders)]
        case Convolution():
            return [convolution_call(node, context.orders)]
        case Attention():
            return [attention_call(node, context.orders)]
    raise AssertionError(f"no kernel for {type(node).__name__}")
