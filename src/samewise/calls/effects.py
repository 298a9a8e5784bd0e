"""The result of a trace whose model also sets attributes or items."""

from __future__ import annotations

from typing import Any, NamedTuple

from samewise.calls.trees import Structure, leaf_names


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
