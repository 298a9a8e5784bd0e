"""The form of a node: all that is left of it without the names of its tensors and the numbers of its formulas.

The layers of a deep model have a few forms between them, and so have the steps of an unrolled loop.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from samewise.ir import sizes
from samewise.ir.dtypes import FLOAT32, FLOAT64
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Shape, Term, varies
from samewise.ir.graph import Contraction, Node
from samewise.ir.layout import Orders
from samewise.ir.rewriting import rebuild, transform, walk
from samewise.ir.scalars import cast


class Form:
    """Two nodes with one `key` differ only in their `tensors` and their `numbers`, which correspond by position.

    The numbers are the float constants of the formulas, and the constant offset of each index of each load.
    """

    def __init__(self, node: Node, orders: Orders) -> None:
        self._node, self._orders = node, orders
        self.tensors: dict[Tensor, int] = {}
        self.numbers: list[Term] = []
        self._first_number: dict[Expr, int] = {}
        self._positions: dict[Term, tuple[int, int]] = {}
        self._parts: list[Hashable] = []
        sources = ("origins", "step") if isinstance(node, Contraction) else ("origins",)
        names = [field.name for field in dataclasses.fields(node) if field.name not in sources]
        fixed = [self._encoded(getattr(node, name), False) for name in names if name not in node.FORMULAS]
        formulas = [self._encoded(getattr(node, name), True) for name in node.FORMULAS]
        self.key: tuple[Any, ...] = (type(node), *fixed, *formulas, *self._parts)

    def with_symbols(self, symbols: Mapping[int, Expr]) -> Node:
        """The node, with a symbol in place of each of the numbers at those positions."""

        def change(part: Expr, operands: Shape) -> Term:
            first = self._first_number.get(part)
            if first is None:
                return rebuild(part, operands)
            if part.op == "constant":
                return cast(symbols[first], part.dtype) if first in symbols else part
            mask, *indices = operands
            moved = (i + symbols[k] - self.numbers[k] if k in symbols else i for k, i in enumerate(indices, first))
            return rebuild(part, (mask, *moved))

        return self._node.rewritten(lambda formula: transform(formula, _is_encoded, change))

    def _encoded(self, value: Any, has_numbers: bool) -> Any:
        if isinstance(value, Tensor):
            if value not in self.tensors:
                self.tensors[value] = len(self.tensors)
                self._parts.append((value.dtype, value.shape, value.low, value.high, self._orders.get(value)))
            return "tensor", self.tensors[value]
        if isinstance(value, Expr):
            for part in walk([value], lambda each: each not in self._positions and _is_encoded(each)):
                self._parts.append(self._operation(part, has_numbers))
                self._positions[part] = len(self._parts), part.detail[0] if part.op == "sum" else 0
            return self._positions.get(value, value)
        if isinstance(value, tuple):
            return ("tuple", *(self._encoded(each, has_numbers) for each in value))
        if dataclasses.is_dataclass(value):
            return (type(value), *(self._encoded(getattr(value, f.name), False) for f in dataclasses.fields(value)))
        return value

    def _operation(self, part: Expr, has_numbers: bool) -> Hashable:
        known = self._positions
        operands, detail = [known.get(arg, arg) for arg in part.args], part.detail
        if part.op == "constant":
            detail = None if has_numbers else part
            if has_numbers:
                self._first_number[part] = len(self.numbers)
                self.numbers.append(part)
        elif part.op == "variable" and isinstance(detail, int) and detail < 0:
            detail = None
        elif part.op == "reduce":
            detail = self._encoded(detail, False)
        elif part.op == "sum":
            # Its constant is encoded by whatever uses it, since for a load that is a number.
            return "sum", tuple(operands), detail[1]
        elif part.op == "load":
            detail = self._encoded(detail, False)
            if has_numbers:
                self._first_number[part] = len(self.numbers)
                indices = [sizes.terms(index) for index in part.args[1:]]
                self.numbers += [offset for _, offset in indices]
                moving = [tuple((known.get(term, term), scale) for term, scale in each.items()) for each, _ in indices]
                return "load", detail, operands[0], *moving
        return part.op, part.dtype, detail, *operands


def _is_encoded(part: Expr) -> bool:
    """Any other expression is the very same in all nodes of a form."""
    return varies(part) or (part.op == "constant" and part.dtype in (FLOAT32, FLOAT64))
