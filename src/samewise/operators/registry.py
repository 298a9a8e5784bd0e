"""Finds the function that lowers an operator."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

Rule = Callable[..., Any]
AnyRule = TypeVar("AnyRule", bound=Rule)

_rules: dict[str, Rule] = {}
# For the steps in which a tensor, a number or a type is complex. None stands for the operator's ordinary rule.
_complex_rules: dict[str, Rule | None] = {}


def lowers(*names: str) -> Callable[[AnyRule], AnyRule]:
    """Registers a rule for "add" (every overload of `aten.add`), "sum.dim_IntList" or "torchvision::nms".

    A rule takes a `Call`, then the operator's arguments. It returns a `Value` or a number for each result.
    The forms `add_` and `add.out` are derived from it, unless they have rules of their own.
    """
    return functools.partial(_register, _rules, names)


def lowers_complex(*names: str) -> Callable[[AnyRule], AnyRule]:
    """Registers a rule for the steps in which something is complex."""
    return functools.partial(_register, _complex_rules, names)


def holds_for_complex(*names: str) -> None:
    """Says that the ordinary rules of these operators are right for complex numbers too."""
    _register(_complex_rules, names, None)


def _register(table: dict[str, Any], names: tuple[str, ...], rule: Any) -> Any:
    for name in names:
        key = name.replace("::", ".") if "::" in name else f"aten.{name}"
        if key in table:
            raise ValueError(f"{key} has two rules")
        table[key] = rule
    return rule


def rule_for(operator: str, is_complex: bool = False) -> Rule | None:
    """The rule that was registered for just this operator, such as "aten.add.Tensor"."""
    _import_families()
    table = _complex_rules if is_complex else _rules
    key = next((key for key in (operator, operator.rpartition(".")[0]) if key in table), None)
    return None if key is None else table[key] or rule_for(operator)


def pure_forms(operator: str) -> list[str]:
    """The names that an operator which writes may have in the form that returns a new tensor."""
    namespace, name, overload = operator.split(".")
    if name.startswith("__i") and name.endswith("__"):
        name = "__" + name[3:]
    elif not name.endswith("__"):
        name = name.removesuffix("_")
    plain = overload.removesuffix("out").removesuffix("_") or "default"
    return [f"{namespace}.{name}.{each}" for each in dict.fromkeys((overload, plain))]


@functools.cache
def _import_families() -> None:
    from samewise.operators import aten

    for module in pkgutil.iter_modules(aten.__path__):
        importlib.import_module(f"{aten.__name__}.{module.name}")
