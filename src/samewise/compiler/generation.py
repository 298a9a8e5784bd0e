"""A lowered graph -> the optimised graph and the kernels of its nodes."""

from __future__ import annotations

import dataclasses
import sys
from typing import NamedTuple

from samewise.codegen.kernel import Context, Kernel
from samewise.codegen.targets import Target
from samewise.compiler.dumping import Dump
from samewise.cpu.kernels.generate import kernels_for
from samewise.cpu.passes.pipeline import optimise
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Definition, Graph
from samewise.passes.constants import constant_tensors
from samewise.system.memo import remembered


class Generated(NamedTuple):
    """`constant` are the tensors that are the same in every call."""

    graph: Graph
    kernels: dict[Definition, list[Kernel]]
    constant: set[Tensor]


def generate(lowered: Graph, target: Target, dump: Dump) -> Generated:
    def work() -> Generated:
        graph = optimise(lowered, target, dump.graph)
        context = Context(target, graph.orders, Evaluator(graph.example))
        kernels = {
            # Layers of one form have one text, which need not be held many times.
            node: [dataclasses.replace(each, text=sys.intern(each.text)) for each in kernels_for(node, context)]
            for node in graph.nodes
            if isinstance(node, Definition)
        }
        return Generated(graph, kernels, constant_tensors(graph))

    if lowered.name is None or dump.is_wanted:
        return work()
    tensors = [*(each.tensor for each in lowered.externals), *(t for node in lowered.nodes for t in node.outputs)]
    shared = [*tensors, *lowered.constants, *lowered.constants.values(), *lowered.externals]
    return remembered(f"{lowered.name} {target} {tensors}", shared, work)
