"""Checks that a graph is well formed. Tests run it after every pass, and so does SAMEWISE_DUMP."""

from __future__ import annotations

from samewise.ir.dtypes import BOOL, INDEX
from samewise.ir.expr import Expr, dtype_of, lowest, variables_of, varies
from samewise.ir.graph import Condition, DataCheck, Graph, Node, Read, TorchCall, Update
from samewise.ir.rewriting import symbols


class MalformedGraph(AssertionError):
    pass


def check(graph: Graph) -> None:
    tensors = {*graph.constants, *(external.tensor for external in graph.externals)}
    given = [(*each.shape, *each.strides, each.offset, each.value) for each in graph.arguments]
    known = set(symbols(*(term for terms in given for term in terms), *(n for t in tensors for n in t.shape)))
    for node in graph.nodes:
        _expect(bool(node.origins), node, "has no origin")
        _expect(tensors.issuperset(node.inputs), node, "reads a tensor that is not yet defined")
        _expect(tensors.isdisjoint(node.outputs), node, "defines a tensor again")
        extents = [extent for output in node.outputs for extent in output.shape]
        if isinstance(node, Read):
            known.add(node.symbol)
        elif isinstance(node, TorchCall):
            known.update(symbols(*extents, *(each for each in node.results if isinstance(each, Expr))))
        sizes = [*extents, node.holds] if isinstance(node, Condition) else extents
        _expect(not any(map(varies, sizes)), node, "has a size that differs from element to element")
        _expect(all(dtype_of(n) is INDEX and lowest(n) >= 0 for n in extents), node, "has an extent that is no size")
        _expect(known.issuperset(symbols(*sizes, *node.formulas)), node, "uses a symbol that has no value yet")
        bound = set(node.loop_variables)
        _expect(all(variables_of(formula) <= bound for formula in node.formulas), node, "uses a variable of no loop")
        _check_types(node)
        tensors.update(node.outputs)
    if missing := [tensor for tensor in graph.escaping if tensor not in tensors]:
        raise MalformedGraph(f"{missing[0]} is returned but never defined")
    for tensor, order in graph.orders.items():
        if sorted(order) != list(range(len(tensor.shape))) or tensor in graph.escaping:
            raise MalformedGraph(f"{tensor} cannot lie in the order {order}")


def _check_types(node: Node) -> None:
    if isinstance(node, Update):
        _expect(
            dtype_of(node.condition) is BOOL and len(node.indices) == len(node.output.shape), node, "stores wrongly"
        )
    elif isinstance(node, DataCheck):
        _expect(node.failed.dtype is BOOL and not node.failed.shape, node, "needs one bool")
    _expect(
        all(dtype_of(value) is node.outputs[0].dtype for value in node.stored), node, "stores a value of another type"
    )


def _expect(holds: bool, node: Node, fault: str) -> None:
    if not holds:
        raise MalformedGraph(f"{type(node).__name__} {', '.join(map(str, node.outputs))} {fault}")
