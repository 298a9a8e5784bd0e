"""Sizes at which a guard may fail, and the first condition that given sizes do fail. No tensor is made."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from samewise.ir import sizes
from samewise.ir.agreement import following
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Term
from samewise.ir.graph import Condition, Failure, Graph
from samewise.ir.rewriting import symbols, walk
from samewise.runtime.variant import Variant

Values: TypeAlias = "dict[Expr, Any]"

SMALL = (*range(1, 17), 0)
# Enough for a few periods of a network that halves its maps five times.
DENSE = range(131)
_COMBINATIONS = 200
# The most elements of a made-up input, and of a tensor that is made of it, unless the example has a quarter of them.
_MOST_GIVEN, _MOST_MADE = 1 << 24, 1 << 26


class Obstacles:
    """Finds the first check or guard of a variant that a call's sizes fail."""

    def __init__(self) -> None:
        self._conditions: dict[tuple[Variant, bool], list[tuple[Condition, list[Expr]]]] = {}

    def __call__(self, variant: Variant, values: Values) -> Condition | None:
        """Sizes that are not among `values` are as in the variant's example."""
        example = variant.program.graph.example
        changed = {size for size, value in values.items() if example.get(size) != value}
        value = Evaluator({**example, **values})
        for is_general in (False, True):
            conditions = (each for each, on in self._of(variant, is_general) if not changed.isdisjoint(on))
            failed = next((each for each in conditions if not value(each.holds)), None)
            if failed is None or failed.reason.failure is not Failure.ASSUMPTION:
                break
        return failed

    def _of(self, variant: Variant, is_general: bool) -> list[tuple[Condition, list[Expr]]]:
        if (variant, is_general) not in self._conditions:
            graph = variant._lower(general=True) if is_general else variant.program.graph
            self._conditions[variant, is_general] = [(each, symbols(each.holds)) for each in graph.head_conditions]
        return self._conditions[variant, is_general]


def resized(graph: Graph, changes: Values) -> Values:
    """The example with these changes. An argument whose shape changes keeps its order of axes, and has no gaps."""
    values = {**graph.example, **changes}
    for each in (x for x in graph.arguments if x.strides and not changes.keys().isdisjoint(x.shape)):
        stride = 1
        for symbol, size in sorted(zip(each.strides, each.shape, strict=True), key=lambda x: graph.example[x[0]]):
            values[symbol], stride = stride, stride * max(values[size], 1)
    return values


def moving_with(graph: Graph, size: Expr) -> list[Expr]:
    """A size, and those that must equal it."""
    other = 2 * max(graph.example[size], 1)
    return [size, *(each for each, value in following(graph, {size: other}).items() if value == other)]


def candidates(graph: Graph, guard: Condition, only_small: bool = False) -> Iterator[Values]:
    """The example with some of the guard's sizes changed. Those that a model is likeliest to accept come first."""
    example = dict(graph.example)
    extents = [size for argument in graph.arguments for size in argument.shape]
    numbers = [argument.value for argument in graph.arguments if argument.value is not None]
    free = [x for x in symbols(guard.holds) if x in extents or (x in numbers and not (only_small and x.dtype.is_float))]
    own = {size: moving_with(graph, size) if size in extents else [size] for size in free}
    tried: dict[Expr, list[Any]] = {}
    for size in free:
        now = example[size]
        nearby = (now // 2 or 1, 2 * now, now - 1 or 1, now + 1, now + 32, 3 * now, *thresholds([guard.holds]))
        others = (*(example[each] for each in extents), *DENSE[1:], *far_from(now))
        values = (*(SMALL if only_small else (*nearby, *others, 0)), *(-1,) * (size in numbers))
        tried[size] = [x for x in dict.fromkeys(map(type(now), values)) if x != now and (x >= 0 or size in numbers)]
    for size in free:
        equals = [each for each in extents if example[each] == example[size]] if size in extents else [size]
        together = [each for other in free for each in own[other] if other in extents] if size in extents else [size]
        groups = dict.fromkeys(map(frozenset, (own[size], equals, [size], *[together] * (not only_small))))
        yield from (resized(graph, dict.fromkeys(group, value)) for value in tried[size] for group in groups)
    chance = random.Random(0)
    for _ in range(_COMBINATIONS if len(free) > 1 and not only_small else 0):
        chosen = {size: chance.choice(tried[size][: chance.choice((8, 30, 200))]) for size in free}
        yield resized(graph, {each: value for size, value in chosen.items() for each in own[size]})


def far_from(now: Any) -> list[Any]:
    """Sizes with the example's factors, and a prime."""
    return [*(max(now, 1) * 4**power for power in range(1, 7)), 100_003]


class Budget:
    """Tells whether the model of a graph can be run at given sizes, without taking all of the machine's memory."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._groups = {size: moving_with(graph, size) for each in graph.arguments for size in each.shape}
        self._made = {tensor.size for node in graph.nodes for tensor in node.outputs}
        self._most_given = max(_MOST_GIVEN, 4 * self._largest_given(graph.example))
        self._most_made = max(_MOST_MADE, 4 * self._largest_made(graph.example))

    def allows(self, values: Values) -> bool:
        return self._largest_given(values) <= self._most_given and self._largest_made(values) <= self._most_made

    def _largest_given(self, values: Mapping[Expr, Any]) -> float:
        counts = (
            math.prod(values[n] for n in each.shape) if each.value is None else abs(values[each.value])
            for each in self._graph.arguments
        )
        return max(counts, default=0)

    def _largest_made(self, values: Mapping[Expr, Any]) -> int:
        """Where sizes must agree the graph names just one, but on another path the model may use the larger."""
        value = Evaluator({**values, **{size: max(values[x] for x in group) for size, group in self._groups.items()}})
        return max(map(value, self._made), default=0)


def thresholds(conditions: Iterable[Term]) -> Iterator[int]:
    """The constants that a size is compared with, and their neighbours."""
    for each in walk(list(conditions)):
        if each.op == "sum":
            parts, constant = sizes.terms(each)
            for coefficient in parts.values():
                yield from (abs(constant // coefficient) + step for step in (-1, 0, 1))
