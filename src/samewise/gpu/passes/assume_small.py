"""Assumes that no tensor and no loop is too long for indices of 32 bits, which a GPU computes several times faster.

Leaves the general program alone, whose kernels index with 64 bits.
"""

from __future__ import annotations

import dataclasses
import math

from samewise.ir.expr import Term
from samewise.ir.graph import Compute, Concatenation, Condition, Failure, Graph, Node, Reason, Sort, Update
from samewise.ir.rewriting import reductions

# This leaves room for a thread to count some way past the end.
LONGEST = 1 << 30


def conditions_for_small(node: Node) -> list[Term]:
    counts = [tensor.size for tensor in (*node.inputs, *node.outputs)]
    counts += [math.prod(each.extent for each in loop.detail[1]) for loop in reductions(*node.formulas)]
    counts += [math.prod(node.extents)] if isinstance(node, Update) else []
    return [count <= LONGEST for count in dict.fromkeys(counts)]


def assume_small(graph: Graph) -> Graph:
    if graph.general:
        return graph
    nodes: list[Node] = []
    known: set[Term] = {True}
    for node in graph.nodes:
        conditions = conditions_for_small(node) if isinstance(node, Compute | Concatenation | Update | Sort) else []
        # A node that is never small gets wide indices in any program.
        for condition in () if False in conditions else conditions:
            if condition not in known:
                known.add(condition)
                nodes.append(
                    Condition(condition, Reason(Failure.ASSUMPTION, -1, node.origins[0]), origins=node.origins)
                )
        nodes.append(node)
    return dataclasses.replace(graph, nodes=tuple(nodes))
