"""Finds the tensors that are the same in every call."""

from __future__ import annotations

from samewise.ir.elements import Tensor
from samewise.ir.expr import Term
from samewise.ir.graph import DataCheck, Definition, Graph, Node
from samewise.ir.rewriting import symbols


def constant_tensors(graph: Graph) -> set[Tensor]:
    """The weights, and what is computed from them alone. What the caller gets, and flags, are made by each call."""
    found = set(graph.constants)
    fresh = {*graph.escaping, *(node.failed for node in graph.nodes if isinstance(node, DataCheck))}
    for node in graph.nodes:
        if not isinstance(node, Definition) or not fresh.isdisjoint(node.outputs):
            continue
        if found.issuperset(node.inputs) and not symbols(*_sizes(node)):
            found.add(node.output)
    return found


def _sizes(node: Node) -> list[Term]:
    return [*node.formulas, *node.sizes, *(extent for output in node.outputs for extent in output.shape)]
