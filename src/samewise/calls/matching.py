"""Takes apart a call whose structure is known, at a fraction of the cost of describing it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from samewise.calls.trees import Structure, slots_of, take_apart

# In place of a length, for a subclass of dict, which has both items and attributes.
_TAKEN_APART = -1


class Match(NamedTuple):
    """`containers` are the lists, dicts and objects among the arguments, in the order of flattening."""

    leaves: list[Any]
    containers: list[Any]


class _Branch(NamedTuple):
    """A node with children. Unless it is a sequence, `keys` are those of the dict or of the object's attributes."""

    position: int
    cls: Any
    length: int
    keys: tuple[Any, ...] | None


class Matcher:
    """For a structure of `(args, kwargs)` that it `can_match`. It lists a call's nodes, and then picks from them."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        nodes, children = [structure], []
        for node in nodes:
            children.append(range(len(nodes), len(nodes) + len(node.children)))
            nodes += node.children
        self._branches = [
            _Branch(k, node.cls, _TAKEN_APART if node.kind == "mapping" else len(node.children), node.detail)
            for k, node in enumerate(nodes)
            if node.kind not in ("leaf", "constant")
        ]
        depth_first, waiting = [], [0]
        while waiting:
            depth_first.append(position := waiting.pop())
            waiting += reversed(children[position])
        self._leaves = [k for k in depth_first if nodes[k].kind == "leaf"]
        # The first three nodes are the call's own.
        self._containers = [k for k in depth_first if k > 2 and nodes[k].kind in ("list", "dict", "mapping", "object")]
        self._constants = [k for k in depth_first if nodes[k].kind == "constant"]
        self._classes, self._values = ([nodes[k][field] for k in self._constants] for field in (1, 2))

    def match(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Match | None:
        """`kwargs` must be sorted. Whether the leaves are leaves is left to the caller."""
        nodes: list[Any] = [(args, kwargs)]
        for position, cls, length, keys in self._branches:
            node = nodes[position]
            if type(node) is not cls:
                return None
            if length == _TAKEN_APART:
                _, detail, children = take_apart(node, cls)
                if detail != keys:
                    return None
                nodes += children
            elif keys is None:
                if len(node) != length:
                    return None
                nodes += node
            else:
                members = node if cls is dict else node.__dict__
                if tuple(members) != keys:
                    return None
                nodes += members.values()
        at = nodes.__getitem__
        constants = list(map(at, self._constants))
        if not all(map(operator.is_, map(type, constants), self._classes)) or constants != self._values:
            return None
        return Match(list(map(at, self._leaves)), list(map(at, self._containers)))


def can_match(structure: Structure) -> bool:
    return _is_simple(structure) and all(map(can_match, structure.children))


def _is_simple(node: Structure) -> bool:
    if node.kind in ("tuple", "list"):
        return node.cls in (tuple, list)
    return node.kind in ("leaf", "constant", "dict", "mapping") or (node.kind == "object" and not slots_of(node.cls))
