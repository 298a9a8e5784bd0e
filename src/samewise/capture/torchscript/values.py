"""Values on their way into TorchScript and out of it: containers are copied, and numbers get their declared types."""

from __future__ import annotations

import collections
import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from samewise.calls.trees import flatten, is_mutable, unflatten
from samewise.capture import private
from samewise.capture.symbols import example_of, is_tensor_or_symbolic, pinned

_CLASSES: dict[str, Any] = {
    "TensorType": torch.Tensor,
    "BoolType": bool,
    "FloatType": float,
    "NumberType": int | float | complex,
    "ComplexType": complex,
    "StringType": str,
    "DeviceObjType": torch.device,
    "NoneType": type(None),
    "AnyType": object,
    "AnyListType": list,
    "AnyTupleType": tuple,
}


class Text:
    """A string that is made of sizes. Most are messages, so it pins them only when something else reads it."""

    def __init__(self, make: Callable[..., str], parts: Sequence[Any]) -> None:
        self._make, self._parts = make, copied(list(parts))

    def spelt(self, plain: Callable[[Any], Any]) -> str:
        """`plain` is given each tensor and each symbolic number."""
        parts = [each.spelt(plain) if isinstance(each, Text) else mapped(plain, each) for each in self._parts]
        with private.unobserved():
            return self._make(*parts)


def for_people(value: Any) -> Any:
    return value.spelt(example_of) if isinstance(value, Text) else mapped(example_of, value)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy with the function applied to its tensors and symbolic numbers."""
    leaves, structure = flatten(tree, is_tensor_or_symbolic)
    return unflatten(structure, map(function, leaves))


def copied(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return {key: copied(each) for key, each in value.items()} if type(value) is dict else value


def bound(schema: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """One value for each parameter. Raises TorchScript's own error for arguments that it does not take."""
    args = [private.script_object_of(each) if isinstance(each, torch.jit.ScriptModule) else each for each in args]
    with private.unobserved():
        private.match_schema(schema, *mapped(example_of, args), **mapped(example_of, kwargs))
    rest = (kwargs.get(each.name, each.default_value) for each in schema.arguments[len(args) :])
    return [admitted(value, each.type) for value, each in zip((*args, *rest), schema.arguments, strict=True)]


def admitted(value: Any, declared: Any) -> Any:
    """A value of Python's, as TorchScript holds it where it has declared this type."""
    kind = declared.kind()
    if value is None:
        return False if kind == "BoolType" else None
    if kind in ("IntType", "FloatType", "BoolType", "NumberType") and isinstance(value, torch.Tensor):
        value = value.item()
    match kind:
        case "OptionalType":
            return admitted(value, declared.getElementType())
        case "FloatType":
            return torch.sym_float(value)
        case "IntType" if isinstance(value, torch.dtype):
            with private.unobserved():
                return torch.ops.prim.dtype(torch.empty(0, dtype=value))
        case "IntType":
            return math.trunc(value)
        case "BoolType":
            return bool(value)
        case "DeviceObjType":
            return torch.device(value)
        case "ListType":
            return [admitted(each, declared.getElementType()) for each in value]
        case "TupleType":
            return tuple_of(declared, list(map(admitted, value, declared.elements())))
        case "DictType":
            return {pinned(key): admitted(each, declared.getValueType()) for key, each in value.items()}
        case "ClassType" if is_mutable(value):
            twin = copy.copy(value)
            vars(twin).update(copied(vars(value)))
            return twin
    return copied(value)


def conforms(value: Any, declared: Any) -> bool | None:
    """`isinstance`, or None where the value does not show its type."""
    kind = declared.kind()
    if kind in _CLASSES:
        return isinstance(value, _CLASSES[kind])
    if kind == "IntType":
        return isinstance(value, int) and not isinstance(value, bool)
    if kind in ("OptionalType", "UnionType"):
        members = declared.containedTypes()
        return (value is None and kind == "OptionalType") or _some([conforms(value, each) for each in members], True)
    if kind == "TupleType":
        is_alike = isinstance(value, tuple) and len(value) == len(declared.elements())
        return is_alike and _some(list(map(conforms, value, declared.elements())), False)
    if kind in ("ListType", "DictType"):
        if not isinstance(value, list if kind == "ListType" else dict):
            return False
        first = value[:1] if isinstance(value, list) else next(iter(value.items()), ())
        return _some(list(map(conforms, first, declared.containedTypes())), False) if first else None
    return None


def _some(answers: list[bool | None], decisive: bool) -> bool | None:
    return decisive if decisive in answers else None if None in answers else not decisive


def tuple_of(declared: Any, members: Sequence[Any]) -> tuple[Any, ...]:
    """A named one if the type has a name. Only its text tells the fields: `NamedTuple(a : Tensor, b : int)`."""
    name = declared.annotation_str
    if name.startswith("Tuple["):
        return tuple(members)
    fields, rest = [], declared.str().removeprefix("NamedTuple(")
    for element in declared.elements():
        field, _, rest = rest.partition(" : ")
        fields.append(field)
        rest = rest.removeprefix(element.str()).removeprefix(", ")
    named: tuple[Any, ...] = named_tuple(name.rpartition(".")[2], tuple(fields))(*members)
    return named


@functools.cache
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """One class in place of the new one that TorchScript makes for each result."""
    return collections.namedtuple(name, fields, module=private.SCRIPT_TUPLES)
