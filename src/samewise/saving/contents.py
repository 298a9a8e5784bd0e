"""The recordings of a model as the arrays of a file, and back."""

from __future__ import annotations

import builtins
import dataclasses
import json
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samewise.calls.arrays import NUMPY, is_conjugate, kind_of, span_of
from samewise.calls.autocast import Autocast, autocast_of
from samewise.calls.signatures import Kind, TensorKind
from samewise.calls.trees import Structure
from samewise.errors import CompileError, LoadError, Origin, Unsupported
from samewise.ir.dtypes import DType
from samewise.ir.trace import NumberExample, TensorExample, Trace
from samewise.operators.boundary import is_contiguous
from samewise.runtime.variant import Recording, Variant
from samewise.saving import limits
from samewise.saving.container import PRECISION, Array
from samewise.saving.fields import count, counts, members, read_number, require, text, typed, write_number
from samewise.saving.precisions import SavedPrecision, read_precision
from samewise.saving.structures import read_structure, with_classes, write_structure
from samewise.saving.traces import read_origin, read_trace, write_origin, write_trace

DESCRIPTION = "samewise.description"
SCRIPT_ERROR = "torch.jit.Error"
_BUILTIN = ("Assertion", "Attribute", "Index", "Key", "NotImplemented", "Runtime", "Type", "Value", "ZeroDivision")


def _script_error(message: str) -> Exception:
    """What a `raise` in TorchScript gives. Without PyTorch, nobody can ask for that class."""
    error: Exception = getattr(sys.modules.get("torch.jit"), "Error", RuntimeError)(message)
    return error


ERRORS: Mapping[str, Callable[[str], Exception]] = {
    **{f"{stem}Error": getattr(builtins, f"{stem}Error") for stem in _BUILTIN},
    SCRIPT_ERROR: _script_error,
}


@dataclass(frozen=True)
class Contents:
    """The signatures of `recordings` are as `read_structure` gives them, and the weights are arrays. Those that the
    model writes are writable, and `arrays` is the file with their present contents. `raises` has for each recording
    the error that the model raises where a guard fails, by the guard's step. All were traced under `autocast`.
    """

    recordings: tuple[Recording, ...]
    raises: tuple[dict[int, str], ...]
    arrays: dict[str, Array]
    autocast: Autocast
    checksum: str | None = None
    precision: SavedPrecision | None = None


def write_contents(variants: Sequence[Variant], raises: Mapping[tuple[Variant, int], str]) -> dict[str, Array]:
    """Raises `CompileError` for what a file cannot hold."""
    origins: dict[Origin, int] = {}
    weights = _Weights()
    try:
        written = [_write_variant(variant, weights, origins) for variant in variants]
    except Unsupported as refusal:
        raise CompileError(f"cannot save the arguments or results of this model: {refusal.reason}") from None
    for variant, fields in zip(variants, written, strict=True):
        fields["raises"] = [[step, error] for (owner, step), error in raises.items() if owner is variant]
    description: dict[str, Any] = {
        "origins": list(map(write_origin, origins)),
        "state": sorted(weights.state),
        "variants": written,
    }
    if any(autocast := autocast_of(variants[0].recording.signature)):
        description["autocast"] = list(autocast)
    encoded = json.dumps(description, separators=(",", ":"), allow_nan=False).encode()
    arrays = {**weights.arrays, DESCRIPTION: np.frombuffer(encoded, np.uint8)}
    try:
        read_contents(arrays)
    except LoadError as refusal:
        raise CompileError(f"cannot save this model, since the file would be refused: {refusal}") from None
    return arrays


class _Weights:
    """Stores a weight once, however many variants have it, under its own name if that is free."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.state: set[str] = set()
        self._names: dict[Hashable, str] = {}

    def add(self, name: str, tensor: Any, dtype: DType, is_literal: bool, is_state: bool) -> str:
        arrays = kind_of(tensor)
        contents = NUMPY.adopt(tensor, dtype).tobytes() if is_literal else arrays.address(tensor)
        key = contents, dtype, tuple(tensor.shape), arrays.strides(tensor), is_conjugate(tensor)
        if key not in self._names:
            name = name.encode(errors="replace").decode()
            name = f"#{name}" if name.startswith(PRECISION) else name
            while name in self.arrays or name in (DESCRIPTION, "__metadata__"):
                name += f"#{len(self.arrays)}"
            stored = _as_stored(NUMPY.adopt(tensor, dtype))
            self._names[key], self.arrays[name] = name, NUMPY.as_real(stored) if dtype.is_complex else stored
        if is_state and (name := self._names[key]) not in self.state:
            # Calls may go on while the file is written.
            self.arrays[name] = self.arrays[name].copy()
            self.state.add(name)
        return self._names[key]


def _as_stored(array: Array) -> Array:
    """A model can see the strides of its weights, so one that is not contiguous is stored as the memory it spans."""
    if array.flags.c_contiguous:
        return array
    if (permuted := array.transpose(np.argsort(array.strides)[::-1])).flags.c_contiguous:
        return permuted.reshape(-1)
    stored = np.zeros(span_of(array.shape, NUMPY.strides(array)), array.dtype)
    np.lib.stride_tricks.as_strided(stored, array.shape, array.strides)[...] = array
    return stored


def _write_variant(variant: Variant, weights: _Weights, origins: dict[Origin, int]) -> dict[str, Any]:
    recording, trace = variant.recording, variant.recording.trace
    names = []
    for position, (weight, tensor) in enumerate(zip(trace.weights, recording.weights, strict=True), len(trace.inputs)):
        assert isinstance(weight.example.dtype, DType)
        names.append(weights.add(weight.name, tensor, weight.example.dtype, weight.literal, position in variant.state))
    kinds = recording.signature[1][: len(trace.inputs) + len(recording.fixed)]
    return {
        "arguments": write_structure(recording.signature[0]),
        "leaves": [kind if isinstance(kind, str) else _write_kind(kind) for kind in kinds],
        "fixed": [[position, write_number(value)] for position, value in recording.fixed.items()],
        "groups": recording.groups,
        "trace": write_trace(trace, origins),
        "weights": names,
        "result": write_structure(recording.result),
    }


def _write_kind(kind: TensorKind) -> dict[str, Any]:
    return {"dtype": kind.dtype, "rank": kind.rank, "order": kind.order}


def read_contents(arrays: dict[str, Array]) -> Contents:
    require(DESCRIPTION in arrays, "there is none")
    require(arrays[DESCRIPTION].nbytes <= limits.DESCRIPTION_BYTES, f"it is over {limits.DESCRIPTION_BYTES} bytes")
    try:
        description = json.loads(arrays[DESCRIPTION].tobytes().decode())
    except (ValueError, RecursionError):
        raise LoadError("its description is not JSON, or is nested too deeply") from None
    autocast = _read_autocast(typed(description, dict, "the description").pop("autocast", [None, None]))
    origins, names, variants = members(description, "the description", "origins", "state", "variants")
    require(0 < len(typed(variants, list, "variants")) <= limits.VARIANTS, f"it needs 1 to {limits.VARIANTS} variants")
    origins = list(map(read_origin, typed(origins, list, "origins")))
    state = {name: _stored(arrays, name).copy() for name in dict.fromkeys(map(_name, typed(names, list, "state")))}
    arrays = {**arrays, **state}
    precision = read_precision(arrays)
    plan, weights = (precision.plan, {**arrays, **precision.weights}) if precision else (None, arrays)
    recordings = tuple(dataclasses.replace(_read_variant(each, origins, weights), plan=plan) for each in variants)
    raises = tuple(_read_raises(each["raises"]) for each in variants)
    return Contents(recordings, raises, arrays, autocast, precision=precision)


def _read_autocast(value: Any) -> Autocast:
    dtypes = typed(value, list, "autocast")
    require(len(dtypes) == 2 and all(x in (None, "bfloat16", "float16", "float32") for x in dtypes), "unknown autocast")
    return Autocast(*dtypes)


def _pairs(value: Any, what: str) -> list[Any]:
    require(all(type(pair) is list and len(pair) == 2 for pair in typed(value, list, what)), f"{what} needs pairs")
    return value  # type: ignore[no-any-return]


def _read_raises(value: Any) -> dict[int, str]:
    raises = {count(step, "a step"): text(error, "an error") for step, error in _pairs(value, "raises")}
    require(all(error in ERRORS for error in raises.values()), "it names an unknown error")
    return raises


def _name(value: Any) -> str:
    return text(value, "the name of a weight")


def _stored(arrays: dict[str, Array], name: str) -> Array:
    require(name in arrays and name != DESCRIPTION, f"there is no weight {name[:80]!r}")
    return arrays[name]


def _read_variant(value: Any, origins: list[Origin], arrays: dict[str, Array]) -> Recording:
    fields = "arguments", "leaves", "fixed", "groups", "trace", "weights", "result", "raises"
    arguments, leaves, fixed, groups, trace, names, result, _ = members(value, "a variant", *fields)
    arguments, result, trace = read_structure(arguments), read_structure(result), read_trace(trace, origins)
    kinds = tuple(map(_read_kind, typed(leaves, list, "leaves")))
    require([arguments.kind, *(each.kind for each in arguments.children)] == ["tuple", "tuple", "dict"], "no call")
    require(_count_leaves(arguments) == len(kinds), "the arguments and their leaves differ in number")
    require(_count_leaves(result) == len(trace.outputs), "the results and the trace's outputs differ in number")
    fixed = {count(k, "a fixed leaf", len(kinds)): read_number(number) for k, number in _pairs(fixed, "fixed")}
    require(all(kinds[k] == type(number).__name__ for k, number in fixed.items()), "a fixed leaf is of another type")
    _check_inputs(trace, [kind for position, kind in enumerate(kinds) if position not in fixed])
    groups = tuple(counts(group, "an input", len(trace.inputs)) for group in typed(groups, list, "groups"))
    grouped = [position for group in groups for position in group]
    is_tensor = [isinstance(trace.inputs[position].example, TensorExample) for position in set(grouped)]
    require(sum(is_tensor) == len(grouped), "groups must be of tensors, each in one of them")
    require(len(typed(names, list, "weights")) == len(trace.weights), "each weight needs one array")
    weights = [_weight(_stored(arrays, _name(n)), each.example) for n, each in zip(names, trace.weights, strict=True)]
    state = tuple(k for k, array in enumerate(weights) if array.flags.writeable)
    return Recording((arguments, kinds), fixed, groups, trace, weights, with_classes(result), state)


def _count_leaves(structure: Structure) -> int:
    return (structure.kind == "leaf") + sum(map(_count_leaves, structure.children))


def _read_kind(value: Any) -> Kind:
    if value in ("int", "float"):
        return str(value)
    dtype, rank, order = members(value, "a leaf", "dtype", "rank", "order")
    rank = count(rank, "a rank", limits.RANK + 1)
    order = None if order is None else counts(order, "an axis")
    require(order is None or sorted(order) == list(range(rank)), "an order must have each axis once")
    return TensorKind(text(dtype, "a dtype"), rank, order)


def _check_inputs(trace: Trace, kinds: list[Kind]) -> None:
    """A call is matched by its signature and read as the trace's examples say, so the two must agree."""
    require(len(kinds) == len(trace.inputs), "the leaves and the trace's inputs differ in number")
    for kind, each in zip(kinds, trace.inputs, strict=True):
        example = each.example
        if isinstance(example, NumberExample):
            require(kind == type(example.value).__name__, f"{each.name} is of two types")
        else:
            is_known = isinstance(example.dtype, DType)
            require(is_known and kind[:2] == (str(example.dtype), len(example.shape)), f"{each.name} is of two types")
            is_dense = is_contiguous(example.shape, example.strides)
            require(is_dense == (kind[2] is None), f"{each.name} has two layouts")


def _weight(stored: Array, example: TensorExample) -> Array:
    if isinstance(example.dtype, DType) and example.dtype.is_complex:
        require(stored.dtype == example.dtype.part.numpy and stored.shape[-1:] == (2,), "a weight is not of pairs")
        stored = NUMPY.as_complex(stored)
    require(isinstance(example.dtype, DType) and stored.dtype == example.dtype.numpy, "a weight is of two types")
    if is_contiguous(example.shape, example.strides):
        require(stored.shape == example.shape, "a weight has two shapes")
        return stored
    require(stored.shape == (span_of(example.shape, example.strides),), "a weight's strides do not fit its array")
    strides = [stride * stored.itemsize * (n > 1) for n, stride in zip(example.shape, example.strides, strict=True)]
    return np.lib.stride_tricks.as_strided(stored, example.shape, strides, writeable=False)
