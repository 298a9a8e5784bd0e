"""Makes the writes of a call whose result is `Effects`, in the caller's containers and in the carried places."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from samewise.calls.effects import fields_of
from samewise.calls.trees import LEAF, Structure, slots_of, unflatten
from samewise.capture.carrying import holders_of
from samewise.capture.holders import ABSENT
from samewise.capture.references import Reference, resolved
from samewise.model.following.situations import Situation


class Applier:
    """For the `Effects` of one structure."""

    def __init__(self, structure: Structure) -> None:
        # Unless some container is new and shared, the references count as leaves, at these positions.
        self._references: list[tuple[int, Reference]] = []
        self._leaves = 0
        self._structure = structure if fields_of(structure).shared.children else self._without_references(structure)

    def apply(self, outputs: Sequence[Any], situation: Situation, containers: Sequence[Any]) -> Any:
        """Gives the result of the call."""
        known, carried, leaves = situation.survey, situation.carried, list(outputs)
        for position, reference in self._references:
            leaves.insert(position, reference.target(known, containers))
        result, stored, edits, shared = unflatten(self._structure, leaves)
        if shared:
            result, stored, edits = resolved((result, stored, edits), known, containers, shared)
        for (number, position, key), value in edits.items():
            cls: Any = type(container := containers[number])
            if cls.__new__ is object.__new__ and value is not ABSENT and not slots_of(cls):
                object.__getattribute__(container, "__dict__")[key] = value
            else:
                holders_of(container)[position].set(key, value)
        for (position, _), value in stored.items():
            carried[position].holder.set(carried[position].key, value)
        return result

    def _without_references(self, node: Structure) -> Structure:
        if node.cls is Reference:
            self._references.append((self._leaves, unflatten(node, ())))
        elif node.kind != "leaf":
            return node._replace(children=tuple(map(self._without_references, node.children)))
        self._leaves += 1
        return LEAF
