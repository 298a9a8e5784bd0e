"""Where an element lies in memory, and how that place moves with a variable."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from samewise.ir import sizes
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, variable, variables_of, varies
from samewise.ir.rewriting import substitute

Orders: TypeAlias = Mapping[Tensor, tuple[int, ...]]


def order_of(tensor: Tensor, orders: Orders) -> tuple[int, ...]:
    return orders.get(tensor) or tuple(range(len(tensor.shape)))


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def with_innermost(operand: Term, along: Term) -> dict[Tensor, tuple[int, ...]]:
    """The order in which `operand`, if it is a load, moves least along a variable."""
    if not isinstance(operand, Expr) or operand.op != "load":
        return {}
    indices = operand.args[1:]
    return {operand.detail: tuple(sorted(range(len(indices)), key=lambda k: along in variables_of(indices[k])))}


def lies_in(tensor: Tensor, order: Sequence[int], orders: Orders) -> bool:
    return [k for k in order if tensor.shape[k] != 1] == [k for k in order_of(tensor, orders) if tensor.shape[k] != 1]


def address(tensor: Tensor, indices: Shape, orders: Orders) -> Term:
    """In elements."""
    scaled = []
    stride: Term = 1
    for axis in reversed(order_of(tensor, orders)):
        scaled.append((1, indices[axis] * stride))
        stride = stride * tensor.shape[axis]
    return sizes.recombine(sizes.combine(scaled))


def linear_in(index: Term, along: Term) -> tuple[Term, Term, Term]:
    """`(start, step, rest)`, with `index == start + step * along + rest`. Only `rest` depends on `along`."""
    start, step, rest = [], [], []
    parts, constant = sizes.terms(index)
    for term, coefficient in parts.items():
        others = tuple(factor for factor in sizes.factors(term) if factor is not along)
        if along not in term.variables:
            start.append((coefficient, term))
        elif len(others) == len(sizes.factors(term)) - 1 and not any(along in each.variables for each in others):
            step.append((coefficient, sizes.product(others)))
        else:
            rest.append((coefficient, term))
    return sizes.combine(start, constant), sizes.combine(step), sizes.combine(rest)


def stride_along(index: Term, along: Term) -> Term | None:
    """How far `index` moves for each step of a variable, if the sizes settle that."""
    _, step, rest = linear_in(index, along)
    return step if rest == 0 and not varies(step) else None


def outermost_first(variables: Sequence[Expr], place: Term, hint: Evaluator) -> list[Expr]:
    """The variables by how far each moves `place` at the sizes of `hint`."""
    strides = {each: stride_along(place, each) for each in variables}
    return sorted(variables, key=lambda each: 0 if strides[each] is None else -hint(strides[each]))


def merge_axes(variables: Sequence[Expr], terms: Sequence[Term]) -> tuple[list[Expr], list[Term]]:
    """Makes one variable of neighbours that `terms` use only as `outer * extent + inner`."""
    merged, terms = list(variables[:1]), list(terms)
    for inner in variables[1:]:
        outer = merged[-1]
        both = variable(outer.extent * inner.extent)
        joined = []
        for term in terms:
            if (outer in variables_of(term)) != (inner in variables_of(term)):
                break
            joined.append(substitute(term, {outer: 0, inner: both}))
            if substitute(joined[-1], {both: outer * inner.extent + inner}) != term:
                break
        else:
            merged[-1], terms = both, joined
            continue
        merged.append(inner)
    return merged, terms


def as_one_axis(variables: Sequence[Expr], flat: Term, terms: Sequence[Term]) -> list[Term]:
    """`terms` over one variable that counts through `variables`. It divides only where a term needs that."""
    results = []
    for term in terms:
        merged, (term,) = merge_axes(variables, [term])
        strides = [math.prod(each.extent for each in merged[k + 1 :]) for k in range(len(merged))]
        parts = {
            v: flat // s % v.extent if k else flat // s for k, (v, s) in enumerate(zip(merged, strides, strict=True))
        }
        results.append(substitute(term, parts))
    return results
