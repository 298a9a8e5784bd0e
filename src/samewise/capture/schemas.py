"""What capture needs to know about an operator, read once from its schema."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from samewise.capture import private
from samewise.capture.autocast import UnderAutocast
from samewise.capture.held import NOT_DENSE

# A schema gives the default of an enumeration as its number in C++.
_ENUMERATIONS: dict[str, dict[int, Any]] = {
    "ScalarType": {3: torch.int32, 4: torch.int64, 6: torch.float32},
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
    "Layout": {0: torch.strided},
}
# Integers that choose axes, or the number of results: a program is built around them.
_STRUCTURAL = frozenset(
    {"dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim", "dimension", "axis", "axis0", "axis1"}
    | {"dims_self", "dims_other", "source", "destination", "chunks", "sections", "groups", "num_groups", "num_layers"}
)
_SEQUENCES = (list, tuple)


@dataclass(frozen=True)
class Parameter:
    name: str
    default: Any
    is_keyword: bool
    is_written: bool
    is_structural: bool


@dataclass(frozen=True)
class Signature:
    """`name` is as a trace spells it, `aten.add.Tensor`; `family` is `add`."""

    name: str
    family: str
    parameters: tuple[Parameter, ...]
    changes_geometry: bool

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """One value for each parameter."""
        return [*args, *(kwargs.get(each.name, each.default) for each in self.parameters[len(args) :])]

    def written(self, values: list[Any]) -> list[torch.Tensor]:
        """The tensors that a call with these values changes."""
        named = {parameter.name: value for parameter, value in zip(self.parameters, values, strict=True)}
        names = [parameter.name for parameter in self.parameters if parameter.is_written]
        if named.get(private.UPDATES_STATISTICS.get(self.family, "")):
            names += ["running_mean", "running_var"]
        return [x for x in flat([named[name] for name in names]) if isinstance(x, torch.Tensor)]


@functools.cache
def signature_of(operator: Any) -> Signature:
    parameters = tuple(
        Parameter(
            argument.name,
            _default(argument),
            argument.kwarg_only,
            argument.alias_info is not None and argument.alias_info.is_write,
            argument.name in _STRUCTURAL and "Tensor" not in str(argument.type),
        )
        for argument in private.schema_of(operator).arguments
    )
    name = str(operator)
    return Signature(name, name.split(".")[1], parameters, torch.Tag.inplace_view in operator.tags)


def _default(argument: Any) -> Any:
    value = argument.default_value if argument.has_default_value() else None
    for enumeration, members in _ENUMERATIONS.items():
        if value is not None and enumeration in str(argument.real_type):
            return members[value]
    return value


@functools.cache
def operator_named(name: str) -> Any:
    parts = name.replace(f"{NOT_DENSE}.", "aten.").split(".")
    return UnderAutocast.named(name) or functools.reduce(getattr, parts, torch.ops)


def flat(value: Any) -> list[Any]:
    """The members of nested lists and tuples."""
    if not isinstance(value, _SEQUENCES):
        return [value]
    members: list[Any] = []
    for part in value:
        members += flat(part) if isinstance(part, _SEQUENCES) else (part,)
    return members
