"""Computes what depends on weights alone, by running its kernels once. Packed weights come about this way."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from samewise.compiler.device import Backend, Code, Kernels
from samewise.compiler.segments import Segment
from samewise.ir.elements import Tensor
from samewise.weights import store
from samewise.weights.sealed import release_pages

# What settles the elements of each weight.
Contents: TypeAlias = Mapping[Tensor, Hashable]


def contents_of(weights: Mapping[Tensor, Any]) -> Contents:
    return {tensor: store.name_of(array, tensor.dtype) for tensor, array in weights.items()}


def fold(
    weights: Mapping[Tensor, Any],
    hashed: Contents,
    steps: Kernels,
    wanted: set[Tensor],
    device: Backend,
    threads: int,
    is_lasting: bool,
) -> tuple[dict[Tensor, Any], list[Code]]:
    """The `wanted` tensors, in memory of our own: a later change to the model does not reach them. Then the code that
    made them, which new weights will need again. Some weights have been `hashed` already.

    What some model has already is shared with it. If it `is_lasting`, as a file is, other processes may want the same.
    """
    contents = {**contents_of({t: array for t, array in weights.items() if t not in hashed}), **hashed}
    keys = _keys({tensor: contents[tensor] for tensor in weights}, steps, device.name)
    held = {key: array for key in keys.values() if (array := store.find(key)) is not None}
    # In the order of use, so that a kernel which prefetches past the end of its weights fetches the next kernel's.
    missing = {keys[tensor]: tensor for tensor in keys if tensor in wanted and keys[tensor] not in held}
    used: list[Code] = []

    def fill(homes: Sequence[Any]) -> None:
        known = {tensor: held[key] for tensor, key in keys.items() if key in held}
        used.append(_compute(dict(zip(missing.values(), homes, strict=True)), known, weights, steps, device, threads))

    name = hashlib.sha256(b"".join(missing)).hexdigest() if is_lasting else None
    held.update(zip(missing, device.hold(list(missing.values()), fill, name) if missing else (), strict=True))
    # Another thread may have been writing to a weight, and then a key does not tell what has been made.
    if missing and contents_of(weights).items() <= contents.items():
        store.add({key: held[key] for key in missing})
    release_pages(weights.values())
    return {tensor: held[keys[tensor]] for tensor in wanted}, used


def _keys(contents: Contents, steps: Kernels, device: str) -> dict[Tensor, bytes]:
    """For each weight and each tensor that the steps make, a digest of the contents and the recipe that it is from."""
    keys = {tensor: _digest(device, name) for tensor, name in contents.items()}
    for node, kernels in steps.items():
        recipe = [(k.name, *(keys.get(x) if isinstance(x, Tensor) else x for x in k.parameters)) for k in kernels]
        keys[node.output] = _digest(device, node.output.dtype, node.output.shape, recipe)
    return keys


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _compute(
    homes: Mapping[Tensor, Any],
    arrays: dict[Tensor, Any],
    weights: Mapping[Tensor, Any],
    steps: Kernels,
    device: Backend,
    threads: int,
) -> Code:
    """Fills the `homes`, given some `arrays`. What is made on the way is freed after its last use."""
    needed, last_use = [], {}
    for node in reversed(list(steps)):
        if node.output not in arrays and (node.output in homes or node.output in last_use):
            needed.append(node)
            last_use.update({tensor: node for tensor in node.inputs if tensor not in last_use})
    code = device.load([kernel for node in needed for kernel in steps[node]], threads)
    for tensor in (tensor for tensor in homes if tensor in weights):
        device.write(homes[tensor], device.bring(weights[tensor], tensor))
        arrays[tensor] = homes[tensor]
        release_pages([weights[tensor]])
    for node in reversed(needed):
        segment = Segment([node], steps[node], (), {node.output}, {}, {})
        arrays.update({each: device.bring(weights[each], each) for each in node.inputs if each not in arrays})
        inputs = [arrays[tensor] for tensor in segment.live_in]
        arrays[node.output] = device.compute(segment, code, inputs, homes.get(node.output), threads)
        release_pages([arrays.pop(tensor) for tensor in node.inputs if last_use[tensor] is node])
    return code
