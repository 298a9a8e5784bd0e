"""The attributes of a script module, which lie in C++, as a holder."""

from __future__ import annotations

import contextlib
from typing import Any, ClassVar

import torch

from samewise.calls.trees import flatten, is_mutable, leaf_names, unflatten
from samewise.capture import private
from samewise.capture.holders import ABSENT, ATOMS, Attributes, Contents, Holder, is_same
from samewise.capture.symbols import example_of, is_symbolic, is_tensor_or_symbolic
from samewise.capture.torchscript.values import copied


class ScriptAttributes(Holder):
    """Its owner is one of many Python objects for the same module. Each read of a list or a dict gives a new copy."""

    # C++ cannot hold a symbolic number. It has the example's while a trace has one here.
    _symbolic: ClassVar[dict[tuple[int, str], Any]] = {}

    def __init__(self, name: str, owner: Any) -> None:
        super().__init__(name, owner)
        self.address = private.address_of_script(owner)

    @property
    def identity(self) -> tuple[int, type]:
        return self.address, type(self)

    def get(self, key: Any) -> Any:
        """ABSENT for an object whose class Python does not have."""
        if (self.address, key) in self._symbolic:
            return copied(self._symbolic[self.address, key])
        with contextlib.suppress(RuntimeError):
            return self.owner.getattr(key)
        return ABSENT

    def set(self, key: Any, value: Any) -> None:
        leaves, structure = flatten(value, is_tensor_or_symbolic)
        self.owner.setattr(key, unflatten(structure, map(example_of, leaves)))
        self._symbolic.pop((self.address, key), None)
        if any(map(is_symbolic, leaves)):
            self._symbolic[self.address, key] = copied(value)

    def name_of(self, key: Any) -> str:
        return f"{self.name}.{key}" if self.name else str(key)

    def _read(self) -> Contents:
        return {key: self.get(key) for key in private.attributes_of_script(self.owner)}

    def changes(self, before: Contents, after: Contents) -> Contents:
        return {key: value for key, value in after.items() if not is_same(frozen(before[key]), frozen(value))}

    def members(self, contents: Contents) -> list[tuple[Any, str]]:
        """The tensors and the modules in it, with their names."""
        found: list[tuple[Any, str]] = []
        for key, value in contents.items():
            if type(value) not in ATOMS:
                leaves, structure = flatten(value, lambda each: isinstance(each, torch.Tensor | torch.ScriptObject))
                found += zip(leaves, leaf_names(structure, self.name_of(key)), strict=True)
        return found


class WrapperAttributes(Attributes):
    """Those of a script module's side in Python, which keeps each of its methods there on first use."""

    def _read(self) -> Contents:
        return {key: each for key, each in self.owner.items() if not _is_method(each, key)}

    changes = Holder.changes


def _is_method(value: Any, name: str) -> bool:
    return type(value) is torch.ScriptMethod and value.name == name


def frozen(value: Any) -> Any:
    """A form in which `is_same` holds for two copies of one attribute."""
    if type(value) in ATOMS or is_tensor_or_symbolic(value):
        return value
    if isinstance(value, torch.ScriptObject):
        return "module", private.address_of_script(value)
    if isinstance(value, torch.device):
        return "device", str(value)
    if isinstance(value, list | tuple | dict):
        return isinstance(value, tuple), *map(frozen, value.items() if isinstance(value, dict) else value)
    return frozen(vars(value)) if is_mutable(value) else value
