"""Generates the kernels of each form of node once, and hands them the arguments of every other node of that form."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from samewise.codegen.kernel import Context, Kernel
from samewise.ir.dtypes import FLOAT64, INDEX
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Term, dtype_of, symbol
from samewise.ir.forms import Form
from samewise.ir.graph import Node
from samewise.ir.rewriting import rebuild, symbols, transform
from samewise.ir.scalars import cast, constant_value

# After this many nodes of one form with other numbers, as the steps of a loop have, those numbers become arguments.
_MOST_SPECIAL = 16


@dataclass(frozen=True)
class _Template:
    """The kernels of one node, with `arguments` in place of the numbers at those positions."""

    kernels: Sequence[Kernel]
    tensors: Sequence[Tensor]
    arguments: Mapping[int, Expr]
    # The terms of the kernels that hold an argument.
    dependent: frozenset[Term]

    def kernels_of(self, node: Node, form: Form) -> list[Kernel]:
        tensors = dict(zip(self.tensors, form.tensors, strict=True))
        values = {each: cast(form.numbers[k], each.dtype) for k, each in self.arguments.items()}

        def own(term: Tensor | Term) -> Term:
            if isinstance(term, Tensor):
                return tensors[term]
            if term not in self.dependent:
                return term
            return transform(term, lambda _: True, lambda e, args: values[e] if e in values else rebuild(e, args))

        return [dataclasses.replace(k, parameters=tuple(map(own, k.parameters)), node=node) for k in self.kernels]


@dataclass
class _Family:
    """The nodes of one form so far. They all have the numbers of the `first`, but at the `varying` positions."""

    first: Sequence[Term]
    varying: set[int] = field(default_factory=set)
    templates: dict[tuple[Term, ...], _Template] = field(default_factory=dict)


def reusing(generate: Callable[[Node, Context], list[Kernel]], node: Node, context: Context) -> list[Kernel]:
    """Kernels that do what `generate(node, context)` would."""
    form = Form(node, context.orders)
    family: _Family = context.generated.setdefault(form.key, _Family(form.numbers))
    family.varying.update(k for k, number in enumerate(form.numbers) if number != family.first[k])
    key, arguments = tuple(form.numbers), {}
    if key not in family.templates and len(family.templates) >= _MOST_SPECIAL:
        arguments = {k: _argument(k, form.numbers[k]) for k in sorted(family.varying)}
        key = tuple(arguments.get(k, number) for k, number in enumerate(form.numbers))
    if key not in family.templates:
        context.hint.values.update({each: constant_value(form.numbers[k]) for k, each in arguments.items()})
        kernels = generate(form.with_symbols(arguments) if arguments else node, context)
        terms = (term for kernel in kernels for term in kernel.parameters if arguments and isinstance(term, Expr))
        dependent = frozenset(term for term in terms if not set(arguments.values()).isdisjoint(symbols(term)))
        family.templates[key] = _Template(kernels, list(form.tensors), arguments, dependent)
    return family.templates[key].kernels_of(node, form)


def _argument(position: int, number: Term) -> Expr:
    return symbol(f"#{position}", INDEX if dtype_of(number) is INDEX else FLOAT64, -(2**63), 2**63 - 1)
