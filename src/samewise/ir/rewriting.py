"""Walks expressions and rebuilds them. Rebuilding simplifies again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

from samewise.ir import elements, numbers, pairs, scalars, sizes
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Shape, Term, variable, variables_of

_BUILDERS: Mapping[str, Callable[..., Term]] = {
    **{name: functools.partial(scalars.call, name) for name in numbers.MATH},
    **{name: functools.partial(scalars.bitwise, name) for name in ("and", "or", "xor", "shift_left", "shift_right")},
    **{name: getattr(scalars, name) for name in ("add", "subtract", "multiply", "divide", "fma", "negate", "absolute")},
    **{name: getattr(scalars, name) for name in ("floordiv", "mod", "truncdiv", "minimum", "maximum", "select")},
    **{name: getattr(scalars, name) for name in ("less", "at_most", "equal")},
    "not": scalars.not_,
    "pair": pairs.pair,
    "nonnegative": sizes.nonnegative,
    "zero": sizes.zero,
    "product": lambda *factors: functools.reduce(sizes.multiply, factors),
}
# On the stack of a walk, it lies over an expression whose operands have been seen.
_FINISHED = object()


def walk(roots: Iterable[Term], enter: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """Each expression that `enter` accepts, once, after its operands. What it rejects is not looked into."""
    seen: set[Expr] = set()
    stack: list[Term] = [*roots][::-1]
    while stack:
        node = stack.pop()
        if node is _FINISHED:
            yield stack.pop()
        elif type(node) is Expr and node not in seen:
            seen.add(node)
            if enter(node):
                stack += (node, _FINISHED, *node.args[::-1])


def loads(*roots: Term) -> list[Expr]:
    return [node for node in walk(roots, _reads) if node.op == "load"]


def reductions(*roots: Term) -> list[Expr]:
    return [node for node in walk(roots, _reads) if node.op == "reduce"]


def symbols(*roots: Term) -> list[Expr]:
    found: dict[Expr, None] = {}
    for node in walk(roots):
        if node.op == "symbol":
            found[node] = None
        elif node.op == "reduce":
            found.update(dict.fromkeys(symbols(*node.detail[1])))
    return list(found)


def rebuild(node: Expr, args: Shape) -> Term:
    if args == node.args:
        return node
    if node.op == "sum":
        return sizes.combine(zip(node.detail[1], args, strict=True), node.detail[0])
    if node.op == "load":
        return elements.load(node.detail, args[1:], args[0])
    if node.op == "reduce":
        return elements.reduce_over(node.detail[0], node.detail[1], args[0])
    if node.op in ("cast", "bitcast"):
        return getattr(scalars, node.op)(args[0], node.dtype)
    return _BUILDERS[node.op](*args)


def transform(root: Term, enter: Callable[[Expr], bool], change: Callable[[Expr, Shape], Term] = rebuild) -> Term:
    """Calls `change(node, new operands)` from the leaves up, on each node that `enter` accepts."""
    done: dict[Expr, Term] = {}
    for node in walk([root], enter):
        done[node] = change(node, tuple(done.get(arg, arg) if type(arg) is Expr else arg for arg in node.args))
    return done.get(root, root) if type(root) is Expr else root


def substitute(root: Term, values: Mapping[Expr, Term]) -> Term:
    """Replaces variables, all at once."""
    values = {key: value for key, value in values.items() if type(key) is Expr and key is not value}
    if variables_of(root).isdisjoint(values):
        return root
    incoming = frozenset().union(*map(variables_of, values.values()))
    done: dict[Expr, Term] = dict(values)

    def enter(node: Expr) -> bool:
        if node in done or node.variables.isdisjoint(values):
            return False
        if node.op == "reduce" and any(own in incoming or own in values for own in node.detail[1]):
            # Its own variables would be confused with ours.
            renamed = {own: variable(own.extent) for own in node.detail[1]}
            body = substitute(node.args[0], {**values, **renamed})
            done[node] = elements.reduce_over(node.detail[0], tuple(renamed.values()), body)
            return False
        return True

    for node in walk([root], enter):
        done[node] = rebuild(node, tuple(done.get(arg, arg) if type(arg) is Expr else arg for arg in node.args))
    return done[root]


def replace_loads(root: Term, replacement: Callable[[Tensor, Shape, Term], Term]) -> Term:
    """Puts `replacement(tensor, indices, mask)` in the place of each load."""

    def change(node: Expr, args: Shape) -> Term:
        return replacement(node.detail, args[1:], args[0]) if node.op == "load" else rebuild(node, args)

    return transform(root, _reads, change)


def _reads(node: Expr) -> bool:
    return node.reads
