"""Makes a pure function of a model that keeps state in Python, or that changes its arguments.

A carried place is one that the model writes, or that keeps changing. Its value comes in as one more keyword argument.
What the model stores there, and in the lists, dicts and objects among its arguments, goes out as `Effects`.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from samewise.capture.bytecode import only_appends_to
from samewise.capture.holders import END, WHOLE, Elements, Holder, Items, Place, attributes_of, container_of, is_same
from samewise.capture.survey import Survey
from samewise.capture.symbols import example_of, is_symbolic, is_tensor_or_symbolic
from samewise.errors import Unsupported
from samewise.runtime.effects import Effects
from samewise.runtime.trees import flatten, is_mutable, unflatten, walk


class Uncarried(Exception):
    """The model writes to these places, and must be traced again with them carried."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = places


class Reference(NamedTuple):
    """Stands for a mutable object whose identity matters. The number is text, so that it is no leaf.

    By `kind` it is a position among the containers of the "arguments", one in `Effects.shared`, or the `id` of a
    part of the "model".
    """

    kind: str
    number: str


def keywords_for(carried: Sequence[Place]) -> dict[str, int]:
    """The position of each place that is read, by a keyword that no parameter can have."""
    keywords: dict[str, int] = {}
    for position, place in enumerate(carried):
        if place.key is not END:
            name = f"<{place.name}>"
            keywords[name if name not in keywords else f"{name}{position}"] = position
    return keywords


def value_at(place: Place, known: Survey) -> Any:
    """What a call is given for a carried place."""
    value = place.holder.get(place.key)
    if value is None or type(value) in (int, float, torch.Tensor):
        return value
    return _replaced(value, lambda each: _is_container(each) and known.name_of(each) is not None, _of_the_model)


def containers_in(values: Iterable[Any]) -> list[Any]:
    """Every list, dict and object, in the order of flattening."""
    found = []

    def note(value: Any) -> bool:
        if _is_container(value):
            found.append(value)
        return _is_data(value)

    flatten(tuple(values), note)
    return found


class Carrier:
    """One trace's view of `model`. `known` has the model's own objects, and `order` that of the call's keywords.

    Unless it `stores`, it only puts the keywords in order.
    """

    def __init__(
        self, model: Callable[..., Any], carried: Sequence[Place], known: Survey, order: Sequence[str], stores: bool
    ) -> None:
        self.model, self.carried, self.stores, self._known, self._order = model, carried, stores, known, order
        # Where `inspect.signature` and the search for a module's weights look.
        self.__wrapped__, self.__self__ = getattr(model, "forward", model), getattr(model, "__self__", model)
        self._keywords = keywords_for(carried)
        # A write may leave its place as it was. Once a run has shown it, every run reports it, so that they compare.
        self._stored: dict[int, None] = {}
        self._edited: dict[tuple[int, int, Any], None] = {}

    def carrying(self, carried: Sequence[Place]) -> Carrier:
        return Carrier(self.model, carried, self._known, self._order, self.stores)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        own = {name: kwargs[name] for name in self._order}
        if not self.stores:
            return self.model(*args, **own)
        containers = containers_in([*args, *kwargs.values()])
        holders = {(k, j): each for k, value in enumerate(containers) for j, each in enumerate(_holders_of(value))}
        contents = {path: holder.read() for path, holder in holders.items()}
        actual = [holder.get(key) for holder, key in self.carried]
        given = {position: _resolved(kwargs[name], self._known) for name, position in self._keywords.items()}
        try:
            for position, (holder, key) in enumerate(self.carried):
                holder.set(WHOLE if key is END else key, given.get(position, ()))
            result = self.model(*args, **own)
            now = [holder.get(key) for holder, key in self.carried]
            self._stored.update((k, None) for k, value in enumerate(now) if not is_same(given.get(k, ()), value))
            for path, holder in holders.items():
                for key in holder.changes(contents[path], holder.read()):
                    if not can_be_set(Place(holder, key)):
                        raise Unsupported("the model changes the order or the kind of keys of an argument")
                    self._edited[(*path, _plain(key))] = None
            if not self._stored and not self._edited:
                return result
            edits = {(k, j, key): holders[k, j].get(key) for k, j, key in self._edited}
            stored = {(k, self.carried[k].name): now[k] for k in self._stored}
            return self._encoded(Effects(result, stored, edits, ()), containers)
        finally:
            for path, holder in holders.items():
                holder.restore(contents[path])
            for (holder, key), value in zip(self.carried, actual, strict=True):
                holder.set(WHOLE if key is END else key, value)

    def _encoded(self, effects: Effects, containers: Sequence[Any]) -> Effects:
        references = {id(each): Reference("arguments", str(k)) for k, each in enumerate(containers)}
        seen: set[int] = set()
        shared: list[Any] = []

        def is_referred_to(value: Any) -> bool:
            if id(value) not in references and _is_container(value):
                if self._known.name_of(value) is not None:
                    references[id(value)] = _of_the_model(value)
                elif id(value) in seen:
                    references[id(value)] = Reference("shared", str(len(shared)))
                    shared.append(value)
                seen.add(id(value))
            return id(value) in references

        def encode(tree: Any) -> Any:
            return _replaced(
                tree, lambda each: id(each) in references and each is not tree, lambda x: references[id(x)]
            )

        flatten(effects, lambda value: is_tensor_or_symbolic(value) or is_referred_to(value))
        return encode(effects)._replace(shared=tuple(map(encode, shared)))  # type: ignore[no-any-return]


def apply_effects(effects: Effects, carried: Sequence[Place], containers: Sequence[Any], known: Survey) -> Any:
    """Makes the writes, and returns the result of the call."""
    result, stored, edits = _resolved(effects[:3], known, containers, effects.shared)
    for (number, position, key), value in edits.items():
        _holders_of(containers[number])[position].set(key, value)
    for (position, _), value in stored.items():
        carried[position].holder.set(carried[position].key, value)
    return result


def ask_to_carry(survey: Survey) -> None:
    """Raises `Uncarried` if a run has changed the model, and compiled code could make all of those changes."""
    changes = list(survey.changes())
    if changes and all(can_be_set(place) and can_be_rebuilt(value, survey) for place, value in changes):
        raise Uncarried(
            [Place(place.holder, END if is_log(place, survey) else _plain(place.key)) for place, _ in changes]
        )


def can_be_rebuilt(value: Any, survey: Survey) -> bool:
    """Whether `unflatten` could make this value of plain tensors, numbers and what the survey has found."""
    leaves, structure = flatten(value, lambda each: is_tensor_or_symbolic(each) or survey.name_of(each) is not None)
    is_plain = all(type(x) is torch.Tensor or is_symbolic(x) or survey.name_of(x) is not None for x in leaves)
    return is_plain and all(node.kind != "opaque" or isinstance(node.detail.value, type) for _, node in walk(structure))


def is_log(place: Place, survey: Survey) -> bool:
    """Whether the model only appends to a list, so that no call depends on what it holds."""
    holder, name = place.holder, place.holder.name.rpartition(".")[2]
    if type(holder.owner) not in (list, collections.deque) or not survey.has_one_way_to(holder.owner):
        return False
    codes = [function.__code__ for function in survey.functions]
    is_named = name in survey.mentioned or any(name in code.co_freevars for code in codes)
    return name.isidentifier() and is_named and all(only_appends_to(code, name) for code in codes)


def can_be_set(place: Place) -> bool:
    is_reordering = isinstance(place.holder, Items) and place.key is WHOLE
    return place.holder.can_be_set and not is_reordering and not flatten(place.key, torch.is_tensor)[0]


def _plain(key: Any) -> Any:
    """Hashing has pinned the sizes in a key."""
    leaves, structure = flatten(key, is_symbolic)
    return unflatten(structure, map(example_of, leaves)) if leaves else key


def _is_data(value: Any) -> bool:
    return is_tensor_or_symbolic(value) or type(value) is np.ndarray


def _is_container(value: Any) -> bool:
    return not _is_data(value) and is_mutable(value)


def _holders_of(container: Any) -> list[Holder]:
    items = container_of(container, "")
    return [*([items] if isinstance(items, Items | Elements) else []), *attributes_of(container, "")]


def _of_the_model(value: Any) -> Reference:
    return Reference("model", str(id(value)))


def _replaced(tree: Any, is_chosen: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    """A copy with the chosen parts replaced, or the tree itself if it has none."""
    leaves, structure = flatten(tree, lambda value: _is_data(value) or is_chosen(value))
    if all(map(_is_data, leaves)):
        return tree
    return unflatten(structure, [leaf if _is_data(leaf) else replace(leaf) for leaf in leaves])


def _resolved(tree: Any, known: Survey, containers: Sequence[Any] = (), shared: Sequence[Any] = ()) -> Any:
    """The tree with the object in place of each reference."""
    made: dict[int, Any] = {}

    def look_up(reference: Reference) -> Any:
        number = int(reference.number)
        if reference.kind != "shared":
            return known.object_at(number) if reference.kind == "model" else containers[number]
        if number not in made:
            made[number] = resolve(shared[number])
        return made[number]

    def resolve(part: Any) -> Any:
        return _replaced(part, lambda value: type(value) is Reference, look_up)

    return resolve(tree)
