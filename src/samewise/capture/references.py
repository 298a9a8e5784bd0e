"""Keeps the identity of mutable objects on their way through a trace, whose structures hold only values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from samewise.calls.effects import Effects, is_passenger
from samewise.calls.trees import flatten, is_mutable, slots_of, unflatten, walk
from samewise.capture.survey import Survey
from samewise.capture.symbols import is_symbolic, is_tensor_or_symbolic


class Reference(NamedTuple):
    """Stands for an object. The number is text, so that it is no leaf.

    By `kind` it is a position among the containers of the "arguments", one in `Effects.shared`, or the `id` of a
    part of the "model".
    """

    kind: str
    number: str

    def target(self, known: Survey, containers: Sequence[Any]) -> Any:
        """The object, unless it is a shared one."""
        return known.object_at(int(self.number)) if self.kind == "model" else containers[int(self.number)]


class Instance(NamedTuple):
    """A new object that can be called, which `flatten` would take for code."""

    cls: Any
    attributes: dict[str, Any]


def containers_in(values: Iterable[Any]) -> list[Any]:
    """Every list, dict and object, in the order of flattening. A trace may lack a passenger, so none is counted."""
    found = []

    def note(value: Any) -> bool:
        if _is_container(value) and not (type(value) is list and is_passenger(flatten(value, _is_data)[1])):
            found.append(value)
        return _is_data(value)

    flatten(tuple(values), note)
    return found


def is_callable_object(value: Any) -> bool:
    """Whether it is no module or function, and no more than its attributes."""
    cls: Any = type(value)
    is_plain = cls.__new__ is object.__new__ and cls.__dictoffset__ and not slots_of(cls)
    return bool(is_plain) and callable(value) and not isinstance(value, torch.nn.Module)


def can_be_rebuilt(value: Any, survey: Survey, may_be_callable: bool = True) -> bool:
    """Whether this value can be made of plain tensors, numbers and what the survey has found."""

    def is_part(part: Any) -> bool:
        is_instance = may_be_callable and is_callable_object(part)
        return is_tensor_or_symbolic(part) or survey.name_of(part) is not None or is_instance

    def is_at_hand(part: Any) -> bool:
        if type(part) is torch.Tensor or is_symbolic(part) or survey.name_of(part) is not None:
            return True
        return is_callable_object(part) and can_be_rebuilt(vars(part), survey, may_be_callable=False)

    parts, structure = flatten(value, is_part)
    opaque = (node.detail.value for _, node in walk(structure) if node.kind == "opaque")
    return all(map(is_at_hand, parts)) and all(isinstance(each, type) for each in opaque)


def with_references(value: Any, known: Survey) -> Any:
    """The value, with a reference in place of each tensor and container that the survey has found."""

    def is_known(part: Any) -> bool:
        return known.name_of(part) is not None and (isinstance(part, torch.Tensor) or _is_container(part))

    return _replaced(value, is_known, _of_the_model)


def encoded(effects: Effects, callables: Sequence[Any], containers: Sequence[Any], known: Survey) -> Effects:
    """The effects of a call, which had these `callables` and `containers` among its arguments, with references."""
    references = {id(each): Reference("arguments", str(k)) for k, each in enumerate(containers)}
    given, seen = set(map(id, callables)), set()
    shared: list[Any] = []

    def share(value: Any, form: Any) -> None:
        references[id(value)] = Reference("shared", str(len(shared)))
        shared.append(form)

    def is_referred_to(value: Any) -> bool:
        if id(value) in references or _is_data(value):
            return True
        if _is_container(value):
            if known.name_of(value) is not None:
                references[id(value)] = _of_the_model(value)
            elif id(value) in seen:
                share(value, value)
            seen.add(id(value))
        elif (
            id(value) not in given
            and known.name_of(value) is None
            and is_callable_object(value)
            and can_be_rebuilt(value, known)
        ):
            share(value, Instance(type(value), vars(value)))
            flatten(vars(value), is_referred_to)
        return id(value) in references

    def encode(tree: Any) -> Any:
        return _replaced(tree, lambda part: id(part) in references and part is not tree, lambda x: references[id(x)])

    flatten(effects, is_referred_to)
    result, stored, edits = encode(effects[:3])
    return Effects(result, stored, edits, tuple(map(encode, shared)))


def resolved(tree: Any, known: Survey, containers: Sequence[Any] = (), shared: Sequence[Any] = ()) -> Any:
    """The tree with the object in place of each reference."""
    made: dict[int, Any] = {}

    def look_up(reference: Reference) -> Any:
        if reference.kind != "shared":
            return reference.target(known, containers)
        if (number := int(reference.number)) not in made:
            made[number] = form = resolve(shared[number])
            if type(form) is Instance:
                made[number] = object.__new__(form.cls)
                vars(made[number]).update(form.attributes)
        return made[number]

    def resolve(part: Any) -> Any:
        return _replaced(part, lambda value: type(value) is Reference, look_up)

    return resolve(tree)


def _is_data(value: Any) -> bool:
    return is_tensor_or_symbolic(value) or type(value) is np.ndarray


def _is_container(value: Any) -> bool:
    return not _is_data(value) and is_mutable(value)


def _of_the_model(value: Any) -> Reference:
    return Reference("model", str(id(value)))


def _replaced(tree: Any, is_chosen: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    """A copy with the chosen parts replaced, or the tree itself if it has none."""
    leaves, structure = flatten(tree, lambda value: _is_data(value) or is_chosen(value))
    if not any(map(is_chosen, leaves)):
        return tree
    return unflatten(structure, [replace(leaf) if is_chosen(leaf) else leaf for leaf in leaves])
