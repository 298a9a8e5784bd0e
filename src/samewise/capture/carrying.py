"""Makes a pure function of a model that keeps state in Python, or that changes its arguments.

A carried place is one that the model writes, or that keeps changing. Its value comes in as one more keyword argument.
What the model stores there, and in the lists, dicts and objects among its arguments, goes out as `Effects`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from samewise.calls.effects import Effects
from samewise.calls.trees import flatten, unflatten
from samewise.capture.holders import END, WHOLE, Elements, Holder, Items, Place, attributes_of, container_of, is_same
from samewise.capture.logs import is_dict_of_logs, is_log
from samewise.capture.references import (
    can_be_rebuilt,
    containers_in,
    encoded,
    is_callable_object,
    resolved,
    with_references,
)
from samewise.capture.survey import Survey
from samewise.capture.symbols import example_of, is_symbolic, is_tensor_or_symbolic
from samewise.capture.whole_shapes import compared_whole, is_whole_shape, with_original_shapes
from samewise.errors import Unsupported


class Uncarried(Exception):
    """The model writes to these places, and must be traced again with them carried."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = places


def keywords_for(carried: Sequence[Place]) -> dict[str, int]:
    """The position of each place that is read, by a keyword that no parameter can have."""
    keywords: dict[str, int] = {}
    for position, place in enumerate(carried):
        if place.key is not END and not place.is_guard:
            name = f"<{place.name}>"
            keywords[name if name not in keywords else f"{name}{position}"] = position
    return keywords


def value_at(place: Place, known: Survey) -> Any:
    """What a call is given for a carried place. What the model can also reach otherwise stays that very object."""
    value = place.holder.get(place.key)
    is_simple = type(value) in (int, float) or (type(value) is torch.Tensor and known.name_of(value) is None)
    return value if is_simple or value is None else with_references(value, known)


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
        values = [*args, *kwargs.values()]
        containers, arguments = (
            containers_in(values),
            flatten(values, lambda x: is_tensor_or_symbolic(x) or is_callable_object(x))[0],
        )
        holders = {(k, j): each for k, value in enumerate(containers) for j, each in enumerate(holders_of(value))}
        contents = {path: holder.read() for path, holder in holders.items()}
        actual = [place.holder.get(place.key) for place in self.carried]
        given = {k: compared_whole(resolved(kwargs[name], self._known)) for name, k in self._keywords.items()}
        start = [given.get(k, actual[k] if place.is_guard else ()) for k, place in enumerate(self.carried)]
        try:
            self._put(start)
            result = self.model(*args, **own)
            now = [place.holder.get(place.key) for place in self.carried]
            self._stored.update((k, None) for k, value in enumerate(now) if not is_same(start[k], value))
            for path, holder in holders.items():
                for key in holder.changes(contents[path], holder.read()):
                    if not can_be_set(Place(holder, key)):
                        raise Unsupported("the model changes the order or the kind of keys of an argument")
                    self._edited[(*path, _plain(key))] = None
            plain = with_original_shapes if any(map(is_whole_shape, start)) else lambda tree: tree
            if not self._stored and not self._edited:
                return plain(result)
            edits = {(k, j, key): holders[k, j].get(key) for k, j, key in self._edited}
            stored = {(k, self.carried[k].name): now[k] for k in self._stored}
            return plain(encoded(Effects(result, stored, edits, ()), arguments, containers, self._known))
        finally:
            for path, holder in holders.items():
                holder.restore(contents[path])
            self._put(actual)

    def _put(self, values: Sequence[Any]) -> None:
        for place, value in zip(self.carried, values, strict=True):
            place.holder.set(WHOLE if place.key is END else place.key, value)


def ask_to_carry(survey: Survey) -> None:
    """Raises `Uncarried` if a run has changed the model, and compiled code could make all of those changes."""
    changes = list(survey.changes())
    if changes and all(can_be_set(place) and can_be_rebuilt(value, survey) for place, value in changes):
        raise Uncarried([_carried(place, value, survey) for place, value in changes])


def _carried(place: Place, value: Any, survey: Survey) -> Place:
    if is_log(place, survey):
        return Place(place.holder, END)
    # A log that a call starts must be found as such by the next one, where an input would grow without end.
    starts_log = type(value) is list and type(place.holder) is Items and is_dict_of_logs(place.holder, survey)
    return Place(place.holder, _plain(place.key), is_guard=starts_log)


def can_be_set(place: Place) -> bool:
    is_reordering = isinstance(place.holder, Items) and place.key is WHOLE
    return place.holder.can_be_set and not is_reordering and not flatten(place.key, torch.is_tensor)[0]


def _plain(key: Any) -> Any:
    """Hashing has pinned the sizes in a key."""
    leaves, structure = flatten(key, is_symbolic)
    return unflatten(structure, map(example_of, leaves)) if leaves else key


def holders_of(container: Any) -> list[Holder]:
    """Of one among the arguments, in the order that `Effects.edits` counts them."""
    items = container_of(container, "")
    return [*([items] if isinstance(items, Items | Elements) else []), *attributes_of(container, "")]
