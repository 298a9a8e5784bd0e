"""A call as a trace sees it: the caller's arguments, then the values of the carried places."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from samewise.calls.arrays import NUMPY, torch_arrays
from samewise.calls.effects import fields_of
from samewise.calls.signatures import Invocation, as_tensors, is_leaf, kind_of_leaf
from samewise.calls.trees import Structure, flatten, unflatten
from samewise.capture import private
from samewise.capture.carrying import value_at
from samewise.capture.references import containers_in
from samewise.errors import Unsupported
from samewise.ir.trace import TensorExample
from samewise.model.following.effects import Applier
from samewise.model.following.situations import Situation
from samewise.runtime.variant import Variant

_uses: weakref.WeakKeyDictionary[Variant, tuple[set[int], set[int]]] = weakref.WeakKeyDictionary()
_appliers: weakref.WeakKeyDictionary[Variant, Applier] = weakref.WeakKeyDictionary()


class Binding(NamedTuple):
    """What ties a call to the model. `own` is the caller's call, and `values` are those of the carried places."""

    situation: Situation
    own: Invocation
    values: tuple[Any, ...]


def bound(own: Invocation, situation: Situation) -> Invocation:
    if not situation.carried:
        return own._replace(binding=Binding(situation, own, ()))
    values = tuple([value_at(situation.carried[k], situation.survey) for k in situation.keywords.values()])
    leaves, carried = flatten(values, _is_carried_leaf)
    positional, keywords = own.signature[0].children
    keywords = Structure("dict", dict, (*keywords.detail, *situation.keywords), keywords.children + carried.children)
    kinds, count = own.signature[1], len(own.leaves)
    kinds = (*kinds[:count], *map(kind_of_leaf, leaves), *kinds[count:])
    return own._replace(
        leaves=[*(as_tensors(own.leaves) if own.arrays is NUMPY else own.leaves), *leaves],
        signature=(Structure("tuple", tuple, None, (positional, keywords)), kinds),
        arrays=torch_arrays(),
        binding=Binding(situation, own, values),
    )


def _is_carried_leaf(value: Any) -> bool:
    """The model's own arrays must stay arrays."""
    return is_leaf(value) and not isinstance(value, np.ndarray)


def edited_containers(binding: Binding, result: Structure) -> list[Any]:
    """The containers that the `Effects` of a variant may refer to. Raises `Unsupported` if its trace cannot hold."""
    args, kwargs = binding.own.arguments
    given = binding.own.containers or containers_in([*args, *(kwargs[name] for name in sorted(kwargs))])
    containers = given + containers_in(binding.values) if binding.values else given
    # A trace has a copy of its own for each way to a container.
    if fields_of(result).edits.children and (
        len(set(map(id, containers))) < len(containers)
        or any(binding.situation.survey.name_of(each) is not None for each in containers)
    ):
        raise Unsupported("the model changes an argument that it can also reach in another way")
    return containers


def require_apart(variant: Variant, inputs: Sequence[Any], carried: int) -> None:
    """For a variant that writes, whose last inputs are `carried`. Its trace has had copies of those."""
    storages, used = _weights_and_used_inputs(variant)
    for position in range(len(inputs) - carried, len(inputs)):
        if position in used and private.storage_of(inputs[position]) in storages:
            raise Unsupported("the model writes, and keeps a view of one of its weights in an attribute that it sets")


def _weights_and_used_inputs(variant: Variant) -> tuple[set[int], set[int]]:
    if variant not in _uses:
        trace = variant.recording.trace
        slots = {slot for step in trace.steps for slot in step.reads}
        tensors = ((k, each.example) for k, each in enumerate(trace.inputs) if isinstance(each.example, TensorExample))
        used = {k for k, example in tensors if example.slot in slots}
        _uses[variant] = set(map(private.storage_of, variant.recording.weights)), used
    return _uses[variant]


def finished(call: Invocation, variant: Variant, outputs: list[Any], containers: list[Any] | None) -> Any:
    """Makes the writes of a call that has succeeded, and gives what the caller gets."""
    situation, own, _ = call.binding
    if containers is None:
        result = unflatten(variant.recording.result, outputs)
    else:
        if (applier := _appliers.get(variant)) is None:
            applier = _appliers[variant] = Applier(variant.recording.result)
        result = applier.apply(outputs, situation, containers)
    return result if call.arrays is own.arrays else _as_arrays(result)


def run_in_eager(model: Callable[..., Any], own: Invocation) -> Any:
    """Makes the caller's call in PyTorch, where arrays are tensors."""
    if own.given is not None:
        return model(*own.given[0], **own.given[1])
    args, kwargs = unflatten(own.signature[0], as_tensors(own.leaves))
    result = model(*args, **{name: kwargs[name] for name in own.arguments[1]})
    if own.arrays is not NUMPY:
        return result
    for original, copy in own.copies:
        if copy.flags.writeable:
            original[...] = copy
    return _as_arrays(result)


def _as_arrays(result: Any) -> Any:
    leaves, structure = flatten(result, lambda value: isinstance(value, torch.Tensor))
    return unflatten(structure, [np.asarray(leaf.detach().cpu()) for leaf in leaves])
