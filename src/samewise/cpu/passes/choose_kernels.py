"""Turns each matrix product and convolution into a tuned kernel, with its operands packed and its epilogue fused.

Needs layouts. Afterwards no `MatMul` or `Convolution` is left, and the keys and values of an `Attention` are plain
strided loads.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from samewise.codegen.targets import Target
from samewise.cpu.passes.tiling import Epilogue, Scheduler
from samewise.cpu.passes.tiling_attention import schedule_attention
from samewise.cpu.passes.tiling_convolutions import schedule_convolution
from samewise.cpu.passes.tiling_products import schedule_matmul
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, axes
from samewise.ir.graph import Attention, Compute, Convolution, Graph, MatMul, Node
from samewise.ir.rewriting import reductions


def choose_kernels(graph: Graph, target: Target) -> Graph:
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.inputs:
            readers[tensor].append(node)
    scheduler, escaping = Scheduler(graph, target), set(graph.escaping)
    # A kernel with an epilogue runs in the epilogue's place, where all that it adds is ready.
    waiting: dict[Node, MatMul | Convolution] = {}
    for node in graph.nodes:
        core = waiting.get(node, node)
        if isinstance(core, MatMul | Convolution):
            reader = next(iter(readers[core.output]), None)
            is_only_use = len(readers[core.output]) == 1 and core.output not in escaping and reader not in waiting
            if core is node and is_only_use and isinstance(reader, Compute) and _is_epilogue(reader, core.output):
                waiting[reader] = core
                continue
            epilogue = Epilogue(core, node if isinstance(node, Compute) else None)
            if isinstance(core, MatMul):
                schedule_matmul(scheduler, core, epilogue)
            else:
                schedule_convolution(scheduler, core, epilogue)
        elif isinstance(node, Attention):
            schedule_attention(scheduler, node)
        else:
            scheduler.nodes.append(node)
    return dataclasses.replace(graph, nodes=tuple(scheduler.nodes), orders=scheduler.orders, constants=scheduler.arrays)


def _is_epilogue(node: Compute, source: Tensor) -> bool:
    """Whether each element of `node` takes one element of `source`, and each of those is taken once."""
    uses = [each for each in node.loads if each.detail is source]
    if len(uses) != 1 or uses[0].args[0] is not True or reductions(node.body):
        return False
    moving = [(index, extent) for index, extent in zip(uses[0].args[1:], source.shape, strict=True) if extent != 1]
    own = [each for each in axes(node.output.shape) if isinstance(each, Expr)]
    return len(moving) == len(own) and set(moving) == {(each, each.extent) for each in own}
