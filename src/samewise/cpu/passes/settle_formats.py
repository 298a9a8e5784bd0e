"""Gives each product the format that it runs in on this target.

Afterwards the target has a dot for every `rounding`. One that it lacks has become a finer one, or none. A product whose
operands are bfloat16 already has that format where it pays, which rounds nothing.
"""

from __future__ import annotations

import dataclasses

from samewise.codegen.targets import Target
from samewise.cpu.passes.costs import exact_rounding
from samewise.ir.evaluation import Evaluator
from samewise.ir.formats import FORMATS, Rounding
from samewise.ir.graph import Convolution, Graph, MatMul, Node
from samewise.passes.apply_plan import layers_of


def settle_formats(graph: Graph, target: Target) -> Graph:
    hint = Evaluator(graph.example)
    layers = layers_of(graph) if target.runs(FORMATS["bfloat16"]) else {}

    def settled(node: Node) -> Node:
        if not isinstance(node, MatMul | Convolution):
            return node
        rounding = _runnable(node.rounding, target)
        if rounding is None and node in layers and getattr(node, "groups", 1) == 1:
            rounding = exact_rounding(target, hint, node)
        return node if rounding is node.rounding else dataclasses.replace(node, rounding=rounding)

    return dataclasses.replace(graph, nodes=tuple(map(settled, graph.nodes)))


def _runnable(rounding: Rounding | None, target: Target) -> Rounding | None:
    if rounding is None or rounding.format.operands is None:
        return rounding
    name = rounding.format.name if target.runs(rounding.format) else rounding.format.substitute
    if name is None:
        return None
    form = FORMATS[name]
    return Rounding(form) if form.parts > 1 else Rounding(form, None, rounding.centres, rounding.gains)
