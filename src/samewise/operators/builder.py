"""The graph under construction, and what is known at its end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from samewise.errors import Origin
from samewise.ir import sizes
from samewise.ir.dtypes import DType
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term
from samewise.ir.graph import Compute, Condition, Node
from samewise.ir.scalars import constant, parts_of
from samewise.operators.summaries import Summary
from samewise.operators.values import Contents, Storage, Value, of_tensor, whole

Objection = Callable[[Node], "str | None"]
# Where the elements of a constant are: in the trace's weight of that index, or in a rule's own table.
Source: TypeAlias = "int | np.ndarray[Any, Any]"

# From then on, an attempt goes to the end and learns all that it can: each of a thousand inputs may bring a fact.
_MOST_EARLY_RESTARTS = 12


class Restart(Exception):
    """Something was learnt that lowering should have known from the first step."""


@dataclass
class Knowledge:
    """What lasts from one attempt at lowering to the next.

    `facts` are the input sizes that `premises` pin to a number or to another size. `state` has the positions of
    the weights that the model writes.
    """

    facts: dict[Expr, Term] = field(default_factory=dict)
    premises: list[Condition] = field(default_factory=list)
    state: set[int] = field(default_factory=set)
    restarts: int = 0

    def resolve(self, term: Term) -> Term:
        while term in self.facts:
            term = self.facts[term]
        return term


class Builder:
    """A `general` program assumes nothing about the example, and takes no shortcut that a NaN could spoil.

    `objection_to` says why the device should not be given a node, if there is a reason.
    """

    def __init__(self, knowledge: Knowledge, general: bool, objection_to: Objection) -> None:
        self.knowledge, self.general, self.objection_to = knowledge, general, objection_to
        self.nodes: list[Node] = list(knowledge.premises)
        self.constants: dict[Tensor, Source] = {}
        self.example: dict[Expr, Any] = {}
        self.hint = Evaluator({})
        # In the order in which they became known.
        self.known: dict[Term, None] = dict.fromkeys([True, *(premise.holds for premise in knowledge.premises)])
        self.zero_padded: dict[Contents, tuple[Value, Shape, Shape]] = {}
        self.computed: dict[tuple[Shape, Term], Compute] = {}
        self.selections: dict[tuple[Shape, Term, int], Value] = {}
        self.roundings: list[tuple[Shape, Shape, Origin]] = []
        self.is_cut = False
        self.blind_squeezes: set[int] = set()
        self.is_outdated = False
        self._tensors = 0
        self._searched = len(self.nodes)

    def tensor(self, dtype: DType, shape: Shape, low: Any = None, high: Any = None) -> Tensor:
        assert not dtype.is_complex, "a graph holds the parts of complex numbers as floats"
        self._tensors += 1
        return Tensor(f"t{self._tensors}", dtype, shape, *(() if dtype.is_float else (low, high)))

    def constant(self, source: Source, summary: Summary, dtype: DType, name: str = "") -> Value:
        self._tensors += 1
        tensor = Tensor(name or f"t{self._tensors}", dtype, summary.shape, *summary.ends)
        self.constants[tensor] = source
        if summary.only is None:
            return of_tensor(tensor)
        only = constant(summary.only, dtype)
        return whole(Storage(dtype, summary.shape, Contents(lambda _: only, tensor)))

    def bind(self, symbols: Mapping[Expr, Any]) -> None:
        """Gives symbols the values that they had in the example."""
        self.example.update(symbols)
        self.hint.values.update(symbols)

    def establish(self, condition: Condition) -> None:
        """Adds a condition that holds in the example, and starts again if it pins an input's size."""
        if condition.holds in self.known:
            return
        self.nodes.append(condition)
        parts = parts_of("and", condition.holds)
        self.known.update(dict.fromkeys([condition.holds, *parts]))
        if self.is_cut:
            return
        facts = self.knowledge.facts
        count = len(facts)
        for pinned, value in filter(None, map(_pinned, parts)):
            if pinned not in facts and self.knowledge.resolve(value) is not pinned:
                facts[pinned] = value
        if len(facts) > count:
            self.knowledge.premises += [node for node in self.nodes[self._searched :] if isinstance(node, Condition)]
            self._searched = len(self.nodes)
            self.restart()

    def restart(self) -> None:
        """Has lowering start again with what is now known: at once, or when this attempt ends."""
        self.is_outdated = True
        if self.knowledge.restarts < _MOST_EARLY_RESTARTS:
            raise Restart

    def forget(self, nodes: int, known: int) -> None:
        """Goes back to when there were that many nodes and known conditions."""
        del self.nodes[nodes:]
        while len(self.known) > known:
            self.known.popitem()
        self.computed.clear()
        self.selections.clear()


def _pinned(condition: Expr) -> tuple[Expr, Term] | None:
    if condition.op != "zero":
        return None
    parts, constant = sizes.terms(condition.args[0])
    if any(term.op != "symbol" for term in parts):
        return None
    if list(parts.values()) == [1]:
        return next(iter(parts)), -constant
    if list(parts.values()) == [1, -1] and constant == 0:
        # The symbol that stays is the one with the narrower range: a size, sooner than a number.
        kept, replaced = sorted(parts, key=lambda each: each.high - each.low)
        return replaced, kept
    return None
