"""Selects without sorting where only a few ranks of each row are read, and lets threads share the work on one row.

Needs a fused graph.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict

from samewise.ir.elements import Tensor, load
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, axes
from samewise.ir.graph import Compute, Graph, Node, Sort
from samewise.ir.layout import address
from samewise.ir.ranking import Ranked, SharedSort, Shortlist
from samewise.ir.rewriting import loads, replace_loads, substitute
from samewise.passes.constants import constant_tensors

# A sort costs about as much as this many selections. One that keeps only a few of a row is cheap already.
_MOST_RANKS, _FEWEST_KEPT = 4, 16


def choose_sorts(graph: Graph) -> Graph:
    uses: dict[Tensor, dict[Expr, None]] = defaultdict(dict)
    whole = set(graph.escaping)
    for node in graph.nodes:
        whole.update(node.whole_inputs if isinstance(node, Compute) else node.inputs)
        for each in node.loads:
            uses[each.detail][each] = None
    hint, constants = Evaluator(graph.example), constant_tensors(graph)
    selector = _Selector(hint)
    for node in graph.nodes:
        if not isinstance(node, Sort) or node.output in constants:
            selector.add(node)
        elif node.output not in whole and _suits_selection(node, list(uses[node.output]), hint):
            selector.sorts[node.output] = node
        elif node.output.shape == node.keys.shape and hint(math.prod(node.keys.shape[:-1])) == 1:
            spare = dataclasses.replace(node.output, name=f"{node.output.name}.spare")
            selector.add(SharedSort(node.output, node.keys, spare, origins=node.origins))
        else:
            selector.add(node)
    return dataclasses.replace(graph, nodes=tuple(selector.nodes))


def _suits_selection(node: Sort, uses: list[Expr], hint: Evaluator) -> bool:
    rows = node.output.shape[:-1]
    count: Term = 0
    for use in uses:
        _, *row, rank = use.args
        if any(n != 1 and not _spans(index, n) for index, n in zip(row, rows, strict=True)):
            return False
        if any(each.detail is node.output for each in loads(rank)):
            return False
        count += math.prod(each.extent for each in use.variables if each not in row)
    is_long = node.output.shape == node.keys.shape or hint(node.output.shape[-1]) >= _FEWEST_KEPT
    return is_long and isinstance(count, int) and count <= _MOST_RANKS


def _spans(index: Term, extent: Term) -> bool:
    return isinstance(index, Expr) and index.op == "variable" and index.extent == extent


class _Selector:
    """Puts a `Ranked` before the first node that loads each rank of one of the `sorts`."""

    def __init__(self, hint: Evaluator) -> None:
        self._hint = hint
        self.nodes: list[Node] = []
        self.sorts: dict[Tensor, Sort] = {}
        self._selected: dict[Shape, Tensor] = {}

    def add(self, node: Node) -> None:
        if not self.sorts.keys().isdisjoint(node.inputs):
            node = node.rewritten(lambda formula: replace_loads(formula, self._load))
        self.nodes.append(node)

    def _load(self, tensor: Tensor, indices: Shape, mask: Term) -> Term:
        use, sort = load(tensor, indices, mask), self.sorts.get(tensor)
        if sort is None or not isinstance(use, Expr):
            return use
        variables = tuple(sorted(use.variables, key=lambda each: each.detail))
        shape = tuple(each.extent for each in variables)
        row = address(dataclasses.replace(tensor, shape=tensor.shape[:-1]), indices[:-1], {})
        row, rank = (substitute(each, dict(zip(variables, axes(shape), strict=True))) for each in (row, indices[-1]))
        if (key := (tensor, shape, row, rank)) not in self._selected:
            self._selected[key] = dataclasses.replace(tensor, name=f"{tensor.name}.{len(self._selected)}", shape=shape)
            self._select(Ranked(self._selected[key], sort.keys, row, rank, origins=sort.origins))
        return load(self._selected[key], variables, mask)

    def _select(self, node: Ranked) -> None:
        output, (*rows, length) = node.output, node.keys.shape
        if self._hint(math.prod(rows)) == 1:
            lists = Tensor(f"{output.name}.lists", output.dtype, (*output.shape, 2, length))
            tallies = Tensor(f"{output.name}.tallies", output.dtype, (*output.shape, Shortlist.MOST_PARTS, 2))
            self.nodes.append(Shortlist(lists, node.keys, node.row, node.rank, tallies, origins=node.origins))
            node = dataclasses.replace(node, shortlist=(lists, tallies))
        self.nodes.append(node)
