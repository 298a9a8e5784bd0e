"""Makes `self.shape != x.shape` one question, where the model keeps a shape to tell whether its cache is stale.

Python compares tuples member by member, so a trace would know which axis differed, and each axis would be a path.
"""

from __future__ import annotations

from typing import Any

import torch

from samewise.calls.trees import flatten, unflatten
from samewise.capture.symbols import Integer, is_symbolic


def _delegated(name: str) -> Any:
    return lambda self, *args: getattr(self.original, name)(*args)


class _Shape(tuple[Any, ...]):
    original: tuple[Any, ...]

    def __eq__(self, other: Any) -> bool:
        if not (isinstance(other, tuple) and len(other) == len(self) and all(map(_is_whole_number, other))):
            return bool(self.original == other)
        return bool(sum(abs(a - b) for a, b in zip(self, other, strict=True)) == 0)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)

    __hash__, __repr__, __getitem__, __add__, __mul__, __reduce_ex__, __getattr__ = map(
        _delegated, ("__hash__", "__repr__", "__getitem__", "__add__", "__mul__", "__reduce_ex__", "__getattribute__")
    )

    def __radd__(self, other: Any) -> Any:
        return other + self.original


def compared_whole(value: Any) -> Any:
    """A stand-in for a tuple of symbolic sizes, or else the value itself."""
    if type(value) not in (tuple, torch.Size) or len(value) < 2 or not all(type(n) is Integer for n in value):
        return value
    shape = _Shape(value)
    shape.original = value
    return shape


def with_original_shapes(tree: Any) -> Any:
    leaves, structure = flatten(tree, lambda part: is_whole_shape(part) or is_symbolic(part) or torch.is_tensor(part))
    if not any(map(is_whole_shape, leaves)):
        return tree
    return unflatten(structure, [leaf.original if is_whole_shape(leaf) else leaf for leaf in leaves])


def is_whole_shape(value: Any) -> bool:
    return type(value) is _Shape


def _is_whole_number(value: Any) -> bool:
    return type(value) in (int, Integer)
