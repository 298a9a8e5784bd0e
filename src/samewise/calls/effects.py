"""The result of a trace whose model also sets attributes or items."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from samewise.calls.trees import LEAF, Structure, leaf_names


class Effects(NamedTuple):
    """`stored` has values by the position and the name of a carried place.

    `edits` has them by the position of a container among the arguments, that of one of its holders, and a key.
    `shared` are the new containers that occur more than once.
    """

    result: Any
    stored: dict[tuple[int, str], Any]
    edits: dict[tuple[int, int, Any], Any]
    shared: tuple[Any, ...]


class EffectsStructure(NamedTuple):
    result: Structure
    stored: Structure = Structure("dict", dict, ())
    edits: Structure = Structure("dict", dict, ())
    shared: Structure = Structure("tuple", tuple)


def fields_of(result: Structure) -> EffectsStructure:
    """Of a result that is `Effects`, or is not."""
    return EffectsStructure(*result.children) if result.cls is Effects else EffectsStructure(result)


def output_names(result: Structure) -> list[str]:
    """A name for each output of a trace."""
    parts = fields_of(result)
    named = [
        ("result", parts.result),
        *zip((name for _, name in parts.stored.detail), parts.stored.children, strict=True),
    ]
    keys = (key for _, _, key in parts.edits.detail)
    named += zip(
        (f"an argument's {key if isinstance(key, str) else 'item'}" for key in keys), parts.edits.children, strict=True
    )
    return [path for name, part in (*named, ("shared", parts.shared)) for path in leaf_names(part, name)]


def is_passenger(node: Structure) -> bool:
    """Whether it is a list of foreign objects, which does not count among the containers."""
    return node.cls in (list, tuple) and bool(node.children) and all(each.kind == "opaque" for each in node.children)


def replaced_leaves(arguments: Structure, result: Structure) -> dict[int, int]:
    """For each output that takes the very place of a leaf in one of the caller's containers, that leaf's position."""
    return {output: position for output, position, value in _replacements(arguments, result) if value.kind == "leaf"}


def overwritten_leaves(arguments: Structure, result: Structure) -> set[int]:
    """The positions of the leaves in the caller's containers that the model replaces, by anything."""
    return {position for _, position, _ in _replacements(arguments, result)}


def _replacements(arguments: Structure, result: Structure) -> list[tuple[int, int, Structure]]:
    """The first output of each new value, the position of the leaf whose place it takes, and its structure."""
    parts, (positional, keywords) = fields_of(result), arguments.children
    # The keywords of carried places come last, and are no parameter's.
    own = (each for name, each in zip(keywords.detail, keywords.children, strict=True) if not name.startswith("<"))
    containers: list[tuple[Structure, list[int | None]]] = []
    leaves = itertools.count()
    for argument in (*positional.children, *own) if parts.edits.children else ():
        _number(argument, leaves, containers)
    found, output = [], len(leaf_names(parts.result)) + len(leaf_names(parts.stored))
    for (number, _, key), value in zip(parts.edits.detail, parts.edits.children, strict=True):
        node, positions = containers[number] if number < len(containers) else (LEAF, [])
        if node.kind in ("dict", "object") and key in node.detail:
            found.append((output, positions[node.detail.index(key)], value))
        elif node.kind == "list" and value.children == node.children == (LEAF,) * len(positions):
            found += ((k, position, LEAF) for k, position in enumerate(positions, output))
        output += len(leaf_names(value))
    return [(output, position, value) for output, position, value in found if position is not None]


def _number(node: Structure, leaves: Iterator[int], containers: list[tuple[Structure, list[int | None]]]) -> int | None:
    """Gives a leaf's position. Each container is noted, with the positions of those of its children that are leaves."""
    positions: list[int | None] = []
    if node.kind in ("list", "dict", "mapping", "object") and not is_passenger(node):
        containers.append((node, positions))
    positions += (_number(child, leaves, containers) for child in node.children)
    return next(leaves) if node.kind == "leaf" else None
