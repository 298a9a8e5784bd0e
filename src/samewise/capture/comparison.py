"""Whether two results of PyTorch are the same, up to the rounding of floats."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from samewise.calls.trees import Structure, flatten, leaf_names
from samewise.capture import private
from samewise.capture.symbols import example_of
from samewise.capture.torchscript.values import named_tuple

# Both sides run in PyTorch, but a library that knows that it is being compiled may choose another kernel.
_TOLERANCES = {torch.float64: 1e-7, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_DEFAULT_TOLERANCE = 1e-3


class Snapshot(NamedTuple):
    leaves: list[Any]
    structure: Structure


def snapshot(tree: Any) -> Snapshot:
    """The values in a tree as they are now, safe from later writes."""
    leaves, structure = flatten(tree, lambda value: isinstance(value, torch.Tensor | int | float))
    values = [x.detach().clone() if isinstance(x, torch.Tensor) else example_of(x) for x in leaves]
    return Snapshot(values, _with_lasting_classes(structure))


def _with_lasting_classes(structure: Structure) -> Structure:
    """TorchScript makes a new class for each named tuple that it returns."""
    cls = structure.cls
    if structure.kind == "tuple" and cls.__module__ == private.SCRIPT_TUPLES:
        cls = named_tuple(cls.__name__, cls._fields)
    return structure._replace(cls=cls, children=tuple(map(_with_lasting_classes, structure.children)))


def describe_difference(got: Snapshot, expected: Snapshot, name: str) -> str | None:
    if got.structure != expected.structure:
        return f"{name} has another structure"
    for path, ours, theirs in zip(leaf_names(expected.structure, name), got.leaves, expected.leaves, strict=True):
        if difference := _compare(ours, theirs):
            return f"{path} {difference}"
    return None


def without_undefined(expected: Snapshot, got: Snapshot, again: Snapshot) -> Snapshot:
    """`expected`, made to agree with `got` wherever `got` and `again` disagree with each other."""

    def merge(theirs: Any, ours: Any, other: Any) -> Any:
        kinds = {(x.shape, x.dtype) if isinstance(x, torch.Tensor) else None for x in (theirs, ours, other)}
        if len(kinds) > 1 or None in kinds:
            return theirs
        return torch.where((ours != other) & ~(ours.isnan() & other.isnan()), ours, theirs)

    if not expected.structure == got.structure == again.structure:
        return expected
    return Snapshot(list(map(merge, expected.leaves, got.leaves, again.leaves)), expected.structure)


def _compare(got: Any, expected: Any) -> str | None:
    if type(got) is not type(expected):
        return f"is a {type(got).__name__}, not a {type(expected).__name__}"
    if isinstance(expected, torch.Tensor):
        return _compare_tensors(got, expected)
    is_same = repr(got) == repr(expected) or (isinstance(got, float) and math.isclose(got, expected, rel_tol=1e-5))
    return None if is_same else f"is {got}, not {expected}"


def _compare_tensors(got: torch.Tensor, expected: torch.Tensor) -> str | None:
    if got.dtype != expected.dtype:
        return f"has dtype {got.dtype}, not {expected.dtype}"
    if got.device != expected.device:
        return f"is on {got.device}, not on {expected.device}"
    if got.shape != expected.shape:
        return f"has shape {tuple(got.shape)}, not {tuple(expected.shape)}"
    if expected.numel() == 0 or (not expected.is_complex() and torch.equal(got, expected)):
        return None
    if expected.is_floating_point() or expected.is_complex():
        tolerance = _TOLERANCES.get(expected.dtype, _DEFAULT_TOLERANCE)
        wide = torch.complex128 if expected.is_complex() else torch.float64
        got, expected = got.to(wide), expected.to(wide)
        scale = float(expected.abs().nan_to_num(0.0, 0.0).mean())
        wrong = ~torch.isclose(got, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    else:
        wrong = got != expected
    return f"differs in {int(wrong.sum())} of {wrong.numel()} elements" if wrong.any() else None
