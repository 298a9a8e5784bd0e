"""Makes a write to a small part of an argument or a buffer cost that part, and not two copies of the whole.

Needs a graph whose layouts are chosen and which is fused no further. An `Update` that starts from an external's
contents becomes an `Overwrite`. The old elements that anything still reads are copied first, and so are those that it
replaces, for a call that fails later.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

from samewise.ir.dtypes import INDEX, INT64
from samewise.ir.elements import Tensor, load, masked
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, axes
from samewise.ir.graph import Alias, Compute, Graph, Node, Overwrite, Read, TorchCall, Update
from samewise.ir.layout import address
from samewise.ir.rewriting import loads, replace_loads, substitute, symbols
from samewise.ir.scalars import all_of, cast, constant, inside, select

# So many elements are copied in no time, even if the example's tensor has fewer.
_FEW = 1024


def update_in_place(graph: Graph) -> Graph:
    if not graph.writes:
        return graph
    # For the present contents of each external that is written, that external.
    holders = {external.tensor: external for external, _ in graph.writes}
    returned = {each.base if isinstance(each, Alias) else each for each in graph.results}
    returned.update(new for _, new in graph.writes)
    hint, nodes, before = Evaluator(graph.example), list(graph.nodes), {}
    readers, cuts = defaultdict(list), [0]
    for position, node in enumerate(nodes):
        cuts.append(cuts[-1] + isinstance(node, Read | TorchCall))
        for tensor in node.inputs:
            readers[tensor].append(position)
    defined_at = {tensor: position for position, node in enumerate(nodes) for tensor in node.outputs}
    for position, node in enumerate(nodes):
        if type(node) is not Update or (old := _source_of(node)) not in holders or old in returned:
            continue
        later = [k for k in readers[old] if k > position]
        is_free = node.output not in graph.orders and _is_only_written(graph, node.output, holders[old].tensor)
        if (
            not is_free
            or not (holders[old].flat or _is_small(node, graph))
            or cuts[max([position, *later])] > cuts[position]
        ):
            continue
        copier = _Copier(old, node, {t for k in later for t in nodes[k].inputs if defined_at.get(t, -1) >= position})
        rewritten = [copier.without_old(nodes[k]) for k in later]
        overwrite = copier.overwrite(holders[old].tensor)
        if overwrite is not None and None not in rewritten and copier.copied(hint) <= max(hint(old.size), _FEW):
            before[position], holders[node.output] = copier.nodes, holders[old]
            for k, new in zip((position, *later), (overwrite, *rewritten), strict=True):
                nodes[k] = new or nodes[k]
    ordered = tuple(each for position, node in enumerate(nodes) for each in (*before.get(position, ()), node))
    # Another variant must not take these for the results of a step, since the writes are undone before it runs.
    meanings = {tensor: meaning for tensor, meaning in graph.meanings.items() if tensor not in holders}
    return dataclasses.replace(graph, nodes=ordered, meanings=meanings)


def _source_of(node: Update) -> Tensor | None:
    """The tensor that it starts as a plain copy of."""
    tensor = node.initial.detail if isinstance(node.initial, Expr) and node.initial.op == "load" else None
    is_copy = tensor is not None and tensor.shape == node.output.shape and node.initial is tensor[axes(tensor.shape)]
    return tensor if is_copy else None


def _is_only_written(graph: Graph, tensor: Tensor, target: Tensor) -> bool:
    """Whether the tensor needs no memory of its own."""
    results = (each.base if isinstance(each, Alias) else each for each in graph.results)
    return all(each is not tensor for each in results) and all(
        e.tensor is target for e, t in graph.writes if t is tensor
    )


def _is_small(node: Update, graph: Graph) -> bool:
    """Whether some call would write at most half of the tensor. Keeping a log costs more than a copy of it."""
    own, steps, size = symbols(*node.output.shape), math.prod(node.extents), node.output.size
    sizes = {each: n for each, n in graph.example.items() if each.dtype is INDEX and each.low >= 0}
    favourable = Evaluator({**graph.example, **{each: 64 * n + 64 if each in own else 1 for each, n in sizes.items()}})
    hint = Evaluator(graph.example)
    return any(2 * value(steps) <= value(size) for value in (hint, favourable)) and hint(steps) <= max(hint(size), _FEW)


class _Copier:
    """Gives `nodes` that read the `old` contents before an update. The `unknown` tensors come after that."""

    def __init__(self, old: Tensor, update: Update, unknown: set[Tensor]) -> None:
        self._old, self._update, self._unknown = old, update, {update.output, *unknown}
        self.nodes: list[Compute] = []
        self._copies: dict[Expr, Term] = {}
        self._has_failed = False

    def copied(self, hint: Evaluator) -> int:
        """The elements, not counting the log."""
        return sum(hint(node.output.size) for node in self.nodes[:-2])

    def without_old(self, node: Node) -> Node | None:
        if type(node) not in (Compute, Update):
            return None
        if isinstance(node, Update):
            node = dataclasses.replace(node, value=masked(node.value, node.condition))
        node = node.rewritten(self._from_copies)
        return None if self._has_failed else node

    def overwrite(self, target: Tensor) -> Overwrite | None:
        """Call it last. It adds the two nodes of the log."""
        node, old = self._update, self._old
        value = self._from_copies(masked(node.value, node.condition))
        condition, *indices = map(self._from_copies, (node.condition, *node.indices))
        if self._has_failed or any(each.detail is node.output for each in loads(condition, *indices)):
            return None
        previous = self._define("previous", node.extents, load(old, tuple(indices), condition))
        place = select(condition, cast(address(old, tuple(indices), {}), INT64), constant(-1, INT64))
        positions = self._define("positions", node.extents, place)
        parts = node.initial, node.extents, tuple(indices), value, condition, node.independent, node.is_scan
        return Overwrite(
            node.output, *parts, target=target, previous=previous, positions=positions, origins=node.origins
        )

    def _from_copies(self, formula: Term) -> Term:
        return replace_loads(formula, self._load)

    def _load(self, tensor: Tensor, indices: Shape, mask: Term) -> Term:
        element = load(tensor, indices, mask)
        if tensor is not self._old or not isinstance(element, Expr) or element.op != "load":
            return element
        if element not in self._copies:
            self._has_failed |= any(each.detail in self._unknown for each in loads(element))
            variables: Sequence[Expr] = sorted(element.variables, key=lambda each: _depth(each, indices))
            extents = tuple(each.extent for each in variables)
            # The copy is made even where the reader has no steps, and then an index need not be in bounds.
            safe = load(tensor, indices, all_of(mask, *map(inside, indices, tensor.shape)))
            body = substitute(safe, dict(zip(variables, axes(extents), strict=True)))
            self._copies[element] = self._define(f"old{len(self.nodes)}", extents, body)[tuple(variables)]
        return self._copies[element]

    def _define(self, role: str, shape: Shape, body: Term) -> Tensor:
        dtype = INT64 if role == "positions" else self._old.dtype
        tensor = Tensor(f"{self._update.output.name}.{role}", dtype, shape)
        self.nodes.append(Compute(tensor, body, origins=self._update.origins))
        return tensor


def _depth(variable: Expr, indices: Shape) -> tuple[int, int]:
    """Orders a copy's axes as those of the tensor lie."""
    used = (k for k, index in enumerate(indices) if isinstance(index, Expr) and variable in index.variables)
    return max(used, default=-1), variable.serial
