"""What it means for a call to be the same as eager's. The project's tests use this definition too."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from samewise.capture.asserts import without_device_asserts

# Relative, and absolute as a share of `unit_of` the tensor. Every other dtype is exact.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
PYTHON_FLOAT_TOLERANCE = 1e-6

# Given a position in `Outcome.leaves`, our tensor and eager's: a mask of the elements that disagree.
Mismatch = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Outcome:
    """All that a caller can see after a call."""

    result: Any
    error: Exception | None
    inputs: Any

    @property
    def leaves(self) -> list[Any]:
        """The results, then the inputs as the call left them."""
        return tree_leaves(self.result) + tree_leaves(self.inputs)


def observe(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Outcome:
    inputs = (args, kwargs) if kwargs else args
    try:
        with torch.no_grad():
            return Outcome(function(*args, **(kwargs or {})), None, inputs)
    except Exception as error:
        return Outcome(None, error, inputs)


def duplicate(inputs: Any) -> Any:
    """A copy with the same strides and the same overlaps between its tensors, which `clone` would lose."""
    # Compressed sparse tensors cannot be deep-copied.
    return copy.deepcopy(inputs, {id(x): x.clone() for x in tensors_in(inputs) if x.layout != torch.strided})


def on_gpu(tree: Any) -> Any:
    """The tensors on the GPU, with their strides and overlaps."""
    storages: dict[int, Any] = {}

    def moved(x: torch.Tensor) -> torch.Tensor:
        if x.layout != torch.strided or not x.is_cpu or x.is_conj() or x.is_neg():
            return x.cuda() if x.is_cpu else x
        storage = storages.setdefault(x.untyped_storage().data_ptr(), x.untyped_storage().cuda())
        return torch.empty(0, dtype=x.dtype, device="cuda").set_(storage, x.storage_offset(), x.shape, x.stride())

    return tree_map_only(torch.Tensor, moved, tree)


def unasserting(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, raising the CPU's error where a GPU would assert and end the context."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with without_device_asserts(function, tensors_in((args, kwargs))):
            return function(*args, **kwargs)

    return call


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def sharing(first: Any, second: Any) -> list[bool]:
    """For each pair of a tensor from either tree, whether they lie in one block of memory."""

    def blocks(tree: Any) -> list[int]:
        return [x.untyped_storage().data_ptr() for x in tensors_in(tree) if x.layout == torch.strided and x.numel()]

    others = blocks(second)
    return [block == other for block in blocks(first) for other in others]


def further_than(tolerance: float, ours: torch.Tensor, theirs: torch.Tensor, unit: float = 1.0) -> torch.Tensor:
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return ours != theirs
    # In a half type the difference itself would be rounded, or overflow.
    wide = torch.complex128 if theirs.is_complex() else torch.float64
    return ~torch.isclose(ours.to(wide), theirs.to(wide), rtol=tolerance, atol=tolerance * unit, equal_nan=True)


def beyond_rounding(_position: int, ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    return further_than(TOLERANCE.get(theirs.dtype.to_real(), 0), ours, theirs, unit_of(theirs))


def unit_of(expected: torch.Tensor) -> float:
    """1, or the largest finite element of a 16-bit tensor if that is less: else zeros would pass for small results."""
    if expected.dtype not in (torch.float16, torch.bfloat16) or not expected.numel():
        return 1.0
    return min(float(expected.nan_to_num(0, 0, 0).abs().max()), 1.0)


def unequal(_position: int, ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    return further_than(0, ours, theirs)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def tree_difference(
    got: Any, expected: Any, name: str, mismatch: Mismatch = beyond_rounding, first_position: int = 0
) -> str | None:
    """The first way in which two trees of tensors and Python values differ."""
    (ours, our_structure), (theirs, their_structure) = tree_flatten(got), tree_flatten(expected)
    if our_structure != their_structure:
        return " ".join(f"{name} has the structure {our_structure}, not {their_structure}".split())
    for number, (our_leaf, their_leaf) in enumerate(zip(ours, theirs, strict=True)):
        if isinstance(our_leaf, torch.Tensor) and isinstance(their_leaf, torch.Tensor):
            difference = _tensor_difference(our_leaf, their_leaf, mismatch, first_position + number)
        else:
            difference = _value_difference(our_leaf, their_leaf)
        if difference:
            return f"{name} {number} {difference}"
    return None


def first_difference(got: Outcome, expected: Outcome, before: Any, mismatch: Mismatch = beyond_rounding) -> str | None:
    """The first way in which our call differs from eager's. `before` is a copy of the inputs from before both."""
    if expected.error is not None:
        if got.error is None:
            return f"returns a value where eager raises {describe_error(expected.error)}"
        # NotImplementedError is a RuntimeError, so giving up would otherwise pass for most of eager's errors.
        gave_up = isinstance(got.error, NotImplementedError) and not isinstance(expected.error, NotImplementedError)
        if gave_up or not isinstance(got.error, type(expected.error)):
            return f"raises {describe_error(got.error)} where eager raises {describe_error(expected.error)}"
        return tree_difference(got.inputs, before, "after the error, input", unequal)
    if got.error is not None:
        return f"raises {describe_error(got.error)} where eager returns a value"
    difference = tree_difference(got.result, expected.result, "result", mismatch) or tree_difference(
        got.inputs, expected.inputs, "after the call, input", mismatch, len(tree_leaves(expected.result))
    )
    ours, theirs = sharing(got.result, got.inputs), sharing(expected.result, expected.inputs)
    if difference is None and ours != theirs:
        return f"results share memory with inputs as {ours}, not {theirs}"
    return difference


def _tensor_difference(ours: torch.Tensor, theirs: torch.Tensor, mismatch: Mismatch, position: int) -> str | None:
    for attribute in ("dtype", "shape", "layout", "device"):
        if getattr(ours, attribute) != getattr(theirs, attribute):
            return f"has {attribute} {getattr(ours, attribute)}, not {getattr(theirs, attribute)}"
    if theirs.is_meta:
        return None
    if theirs.dtype == torch.complex32:  # It has no kernel for comparing.
        ours, theirs = ours.cfloat(), theirs.cfloat()
    if theirs.layout != torch.strided:
        ours, theirs = ours.to_dense(), theirs.to_dense()
    if torch.equal(ours, theirs):
        return None
    places = mismatch(position, ours.detach(), theirs.detach()).nonzero()
    if not len(places):
        return None
    first = tuple(places[0].tolist())
    return (
        f"is {ours[first].item()!r} at {list(first)}, not {theirs[first].item()!r} "
        f"({len(places)} of {theirs.numel()} differ, {theirs.dtype} {list(theirs.shape)})"
    )


def _value_difference(ours: Any, theirs: Any) -> str | None:
    if type(ours) is not type(theirs):
        return f"is a {type(ours).__name__}, not a {type(theirs).__name__}"
    if isinstance(theirs, float):
        close = math.isclose(ours, theirs, rel_tol=PYTHON_FLOAT_TOLERANCE, abs_tol=PYTHON_FLOAT_TOLERANCE)
        same = close or (math.isnan(ours) and math.isnan(theirs))
    elif hasattr(theirs, "__array__"):
        return _tensor_difference(torch.tensor(ours), torch.tensor(theirs), beyond_rounding, 0)
    elif type(theirs).__eq__ is object.__eq__ and hasattr(theirs, "__dict__"):
        # A plain object, such as a cache of keys and values, equals only itself.
        return tree_difference(vars(ours), vars(theirs), "differs: its attribute")
    else:
        same = ours == theirs
    return None if same else f"is {ours!r}, not {theirs!r}"
