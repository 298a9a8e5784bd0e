"""The segments of a program, and their plans for the sizes seen lately."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from samewise.codegen.kernel import Kernel
from samewise.compiler.segments import Segment
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Term
from samewise.ir.graph import Alias, Graph, Node, Read, TorchCall
from samewise.ir.layout import Orders
from samewise.system import memory

_PLANS_KEPT = 64


class Schedule:
    """The tensors in `kept` get memory of their own. `dead` has, for each segment, those that no later one reads."""

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        kernels: Mapping[Any, list[Kernel]],
        constants: Mapping[Tensor, Any],
        kept: Collection[Tensor] = (),
        orders: Orders | None = None,
    ) -> None:
        stretches: list[list[Node]] = [[]]
        for node in nodes:
            stretches[-1].append(node)
            if isinstance(node, Read | TorchCall):
                stretches.append([])
        later = {*graph.escaping, *kept, *(external.tensor for external in graph.externals)}
        self.segments: list[Segment] = []
        self.dead: list[list[Tensor]] = []
        for stretch in reversed(stretches):
            cut = stretch[-1] if stretch and isinstance(stretch[-1], Read | TorchCall) else None
            further = [term for result in graph.results for term in _terms(result)] if not self.segments else []
            if isinstance(cut, TorchCall):
                further += [term for each in cut.arguments.values() for term in _terms(each)]
            self.dead.insert(0, list({t for node in stretch for t in node.inputs if t not in later}))
            later.update(cut.inputs if cut else ())
            outliving = {t for node in stretch for t in node.outputs} if memory.guards_pages() else later
            own = [kernel for node in stretch for kernel in kernels.get(node, ())]
            self.segments.insert(0, Segment(stretch, own, constants, outliving, further, orders))
            later.update(tensor for node in stretch for tensor in node.inputs)
        self._plans: list[dict[Any, Any]] = [{} for _ in stretches]

    def plan(
        self, number: int, values: dict[Expr, Any], threads: int, planner: Callable[[Segment, Evaluator, int], Any]
    ) -> Any:
        """A segment's plan, which `planner` makes if it is not at hand, or the first of its conditions that fails."""
        segment, plans = self.segments[number], self._plans[number]
        # -0.0 and 0.0 are one key as floats, and NaN is never found again.
        key = (threads, *[v.hex() if type(v := values[each]) is float else v for each in segment.symbols])
        plan = plans.pop(key, None)
        if plan is None:
            value = Evaluator(values)
            failed = next((condition for condition in segment.conditions if not value(condition.holds)), None)
            plan = failed or planner(segment, value, threads)
            for oldest in list(plans)[: max(len(plans) + 1 - _PLANS_KEPT, 0)]:
                plans.pop(oldest, None)
        plans[key] = plan
        return plan


def _terms(item: Any) -> list[Term]:
    if isinstance(item, Alias):
        return [*item.shape, *item.strides, item.offset]
    return [item] if isinstance(item, Expr) else []
