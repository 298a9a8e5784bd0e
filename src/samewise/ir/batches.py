"""Finds the nodes that treat each member of a batch on its own, so that they can run on a part of it."""

from __future__ import annotations

from samewise.ir.elements import Tensor, load
from samewise.ir.expr import Expr, Shape, Term, lowest
from samewise.ir.graph import Definition, Node
from samewise.ir.layout import Orders, order_of
from samewise.ir.rewriting import replace_loads, symbols


def batch_of(node: Node, orders: Orders) -> Expr | None:
    """The size of the node's first axis, if that is a symbol and does nothing but count members.

    Each tensor then either has a block of memory for each member, or does not depend on that size. A member's block of
    the result depends on its own blocks alone, and neither on its number nor on how many members there are.
    """
    if not isinstance(node, Definition) or not node.output.shape or node.members is None:
        return None
    size = node.output.shape[0]
    if not isinstance(size, Expr) or size.op != "symbol" or lowest(size) > 1:
        return None
    batched = {tensor for tensor in (*node.inputs, *node.outputs) if size in symbols(*tensor.shape)}
    if any(t.shape[0] is not size or order_of(t, orders)[0] != 0 or size in symbols(*t.shape[1:]) for t in batched):
        return None
    member, others, whole = node.members
    if not isinstance(member, Expr) or member.op != "variable" or member.extent is not size:
        return None
    if batched.intersection(node.whole_inputs) != set(whole):
        return None
    if any(each.args[1] is not member for each in node.loads if each.detail in batched):
        return None

    def of_first_member(tensor: Tensor, indices: Shape, mask: Term) -> Term:
        return load(tensor, (0, *indices[1:]) if tensor in batched else indices, mask)

    # The member's number has the size as its extent, so any other use of it shows here too.
    formulas = [replace_loads(formula, of_first_member) for formula in node.formulas]
    return None if size in symbols(*formulas, *others) else size
