"""Finds the saved signature that a call can be run by, or says why there is none."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from samewise.calls.arrays import NUMPY
from samewise.calls.autocast import NO_AUTOCAST, Autocast, autocast_in_force
from samewise.calls.signatures import Invocation, Kind, Signature
from samewise.calls.trees import Structure, leaf_names
from samewise.errors import CompileError, Unsupported
from samewise.runtime.placing import gpu_of
from samewise.runtime.variant import Recording
from samewise.saving.structures import read_structure, stands_for, write_structure


def saved_signature(given: Signature, saved: Iterable[Signature]) -> Signature | None:
    """Of those that differ at most in layouts, the one that needs the fewest copies."""
    try:
        structure = read_structure(write_structure(given[0]))
    except Unsupported:
        return None
    types = list(map(_type_of, given[1]))
    fitting = [each for each in saved if stands_for(structure, each[0]) and list(map(_type_of, each[1])) == types]
    return min(fitting, key=lambda each: (each[0] != structure, sum(map(operator.ne, each[1], given[1]))), default=None)


def require_autocast(saved: Autocast, call: Invocation) -> None:
    """A file has the casts that it was saved with, and cannot give those that a caller's own autocast asks for."""
    if call.arrays is not NUMPY and (now := autocast_in_force()) is not NO_AUTOCAST:
        wanted, held = (now.cuda, saved.cuda) if gpu_of(call.leaves) else (now.cpu, saved.cpu)
        if wanted not in (None, held):
            cure = "save it under the same autocast, or call it under torch.autocast(..., enabled=False)"
            raise CompileError(f"this model was saved under {saved}, and is called under {now}: {cure}")


def positional_names(recordings: Sequence[Recording]) -> list[str | None]:
    """The parameter at each position, where some trace has named an input after it."""
    names: dict[int, str] = {}
    for recording in recordings:
        positional, inputs = recording.signature[0].children[0], iter(recording.trace.inputs)
        leaves = itertools.count()
        for position, argument in enumerate(positional.children):
            for path in leaf_names(argument):
                if (
                    next(leaves) not in recording.fixed
                    and (name := next(inputs).name.removesuffix(path)).isidentifier()
                ):
                    names[position] = name
    return [names.get(position) for position in range(max(names, default=-1) + 1)]


def by_position(
    names: Sequence[str | None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call, with the keywords that name the next positions in their places."""
    moved = list(itertools.takewhile(kwargs.__contains__, names[len(args) :]))
    return (*args, *(kwargs[name] for name in moved if name)), {k: v for k, v in kwargs.items() if k not in moved}


def _type_of(kind: Kind) -> object:
    return kind if isinstance(kind, str) else (kind.dtype, kind.rank)


def in_saved_layouts(call: Invocation, kinds: Sequence[Kind]) -> Invocation:
    """The call, with a copy of each tensor whose order in memory is not the saved one."""
    leaves, copies = list(call.leaves), []
    for position, (given, saved) in enumerate(zip(call.signature[1], kinds, strict=True)):
        if not isinstance(saved, str) and given[:3] != saved[:3]:
            leaves[position] = call.arrays.reordered(leaves[position], saved.order or tuple(range(saved.rank)))
            copies.append((call.leaves[position], leaves[position]))
    # A write must reach the first copy before that is written back in its turn.
    return call._replace(leaves=leaves, copies=(*copies, *call.copies))


def refusal_of(given: Signature, recordings: Sequence[Recording]) -> str:
    saved = dict.fromkeys(_shown(recording.signature) for recording in recordings)
    try:
        shown = _shown((read_structure(write_structure(given[0])), given[1]))
    except Unsupported as refusal:
        shown = f"these arguments ({refusal.reason})"
    return f"this model was not saved for {shown}, but for {' and '.join(list(saved)[:4])}"


def _shown(signature: Signature) -> str:
    """As in `(float32[?, ?], mask=None)`."""
    kinds = iter(signature[1])

    def show(node: Structure) -> str:
        if node.kind == "leaf":
            kind = next(kinds)
            return kind if isinstance(kind, str) else f"{kind.dtype}[{', '.join('?' * kind.rank)}]"
        if node.kind not in ("tuple", "list", "slice", "dict"):
            return node.detail if node.kind in ("float", "complex") else repr(node.detail)[:60]
        items = list(map(show, node.children))
        if node.kind == "dict":
            items = [f"{key!r}: {item}" for key, item in zip(node.detail, items, strict=True)]
        opening, closing = {"list": ("[", "]"), "dict": ("{", "}")}.get(node.kind, ("(", ")"))
        return f"{(node.cls or '').rpartition('.')[2]}{opening}{', '.join(items)}{closing}"

    positional, keywords = signature[0].children
    items = list(map(show, positional.children))
    items += [f"{name}={show(child)}" for name, child in zip(keywords.detail, keywords.children, strict=True)]
    return f"({', '.join(items)})"
