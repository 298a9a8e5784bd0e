"""Writes expressions and graphs as text, for errors, `explain` and dumps."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from samewise.ir import sizes
from samewise.ir.expr import Expr, Term
from samewise.ir.graph import Compute, Condition, Graph, Node, TorchCall

_INFIX = {
    "or": ("or", 1),
    "and": ("and", 2),
    "xor": ("^", 4),
    "less": ("<", 3),
    "at_most": ("<=", 3),
    "equal": ("==", 3),
    "add": ("+", 5),
    "subtract": ("-", 5),
    "multiply": ("*", 6),
    "divide": ("/", 6),
    "floordiv": ("//", 6),
    "mod": ("%", 6),
}
_ATOM = 9
_LONGEST = 400  # Shared operands are written out each time, so text can grow exponentially.


_UNSHOWN = ("origins", "output", "reason", "precision", "step", "rounding")


class Printer:
    """Numbers the variables of reductions in the order in which it meets them."""

    def __init__(self) -> None:
        self._written: dict[Expr, tuple[str, int]] = {}
        self._variables = 0

    def __call__(self, term: Any, context: int = 0) -> str:
        if isinstance(term, tuple):
            return "(" + ", ".join(map(self, term)) + ("," if len(term) == 1 else "") + ")"
        if not isinstance(term, Expr):
            return str(term)
        if term not in self._written:
            text, binding = self._write(term)
            self._written[term] = (text, binding) if len(text) <= _LONGEST else (f"({text[:_LONGEST]} ...)", _ATOM)
        text, binding = self._written[term]
        return f"({text})" if binding < context else text

    def _write(self, node: Expr) -> tuple[str, int]:
        op, args = node.op, node.args
        if op == "constant":
            return repr(node.detail), _ATOM
        if op == "symbol":
            return node.detail[0], _ATOM
        if op == "variable" and isinstance(node.detail, str):
            return node.detail, _ATOM
        if op == "variable":
            self._variables += node.detail < 0
            return (f"i{node.detail}" if node.detail >= 0 else f"r{self._variables - 1}"), _ATOM
        if op == "sum":
            return self._sum(*sizes.terms(node)), 5
        if op == "product":
            return " * ".join(sorted(self(arg, 7) for arg in args)), 6
        if op in ("nonnegative", "zero"):
            return self._comparison(args[0], ">=" if op == "nonnegative" else "=="), 3
        if op == "not":
            return (self._comparison(args[0].args[0], "!=") if args[0].op == "zero" else f"not {self(args[0], 4)}"), 3
        if op == "load":
            mask = "" if args[0] is True else f" if {self(args[0])}"
            return f"{node.detail.name}[{', '.join(map(self, args[1:]))}{mask}]", _ATOM
        if op == "reduce":
            ranges = ", ".join(f"{self(each)} < {self(each.extent)}" for each in node.detail[1])
            return f"{node.detail[0]}({self(args[0])} for {ranges})", _ATOM
        if op in _INFIX:
            sign, binding = _INFIX[op]
            return f"{self(args[0], binding)} {sign} {self(args[1], binding + 1)}", binding
        name = {"minimum": "min", "maximum": "max", "cast": "int" if node.dtype.value == "index" else node.dtype}
        return f"{name.get(op, op)}({', '.join(map(self, args))})", _ATOM

    def _sum(self, parts: dict[Expr, int], constant: int) -> str:
        pieces = sorted(
            (c < 0, self(term, 6) if abs(c) == 1 else f"{abs(c)} * {self(term, 6 if term.op == 'product' else 7)}")
            for term, c in parts.items()
        )
        if constant or not pieces:
            pieces.insert(
                0 if constant > 0 and pieces and pieces[0][0] else len(pieces), (constant < 0, str(abs(constant)))
            )
        text = " ".join(f"{'-' if negative else '+'} {piece}" for negative, piece in pieces)
        return (
            text[2:] if text[0] == "+" else f"-({text[2:]})" if len(pieces) == 1 and " " in text[2:] else "-" + text[2:]
        )

    def _comparison(self, difference: Term, sign: str) -> str:
        parts, constant = sizes.terms(difference)
        if max(parts.values()) < 0:
            parts, constant, sign = {t: -c for t, c in parts.items()}, -constant, sign.replace(">", "<")
        left, right = {t: c for t, c in parts.items() if c > 0}, {t: -c for t, c in parts.items() if c < 0}
        return f"{self._sum(left, 0)} {sign} {self._sum(right, -constant)}"


def formula(term: Any) -> str:
    return Printer()(term)


def listing(graph: Graph) -> str:
    lines = [f"external {_declare([external.tensor], graph)}" for external in graph.externals]
    lines += [f"constant {_declare([tensor], graph)}" for tensor in graph.constants]
    for node in graph.nodes:
        layers = ", ".join(dict.fromkeys(origin.layer for origin in node.origins if origin.layer))
        defined = f"{_declare(node.outputs, graph)} = " if node.outputs else ""
        lines.append(defined + _describe(node) + (f"  # {layers!r}" if layers else ""))
    lines += [f"write {external.tensor} = {tensor}" for external, tensor in graph.writes]
    return "\n".join([*lines, f"return {', '.join(map(formula, graph.results))}", ""])


def _declare(tensors: Iterable[Any], graph: Graph) -> str:
    return ", ".join(
        f"{t.name}: {t.dtype}{formula(t.shape)}" + (f" in order {graph.orders[t]}" if t in graph.orders else "")
        for t in tensors
    )


def _describe(node: Node) -> str:
    show = Printer()
    if isinstance(node, Compute):
        return show(node.body)
    if isinstance(node, Condition):
        return f"{node.reason.failure.name.lower()} {show(node.holds)}"
    if isinstance(node, TorchCall):
        return f"fallback {node.step.operator}{show(tuple(node.arguments.values()))}"
    names = [field.name for field in dataclasses.fields(node) if field.name not in _UNSHOWN]
    return f"{type(node).__name__}({', '.join(f'{name}={show(getattr(node, name))}' for name in names)})"
