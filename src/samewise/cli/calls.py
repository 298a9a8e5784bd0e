"""Named arrays -> a call of a saved model, and its result -> named arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samewise.api.compiled import CompiledModel
from samewise.calls.trees import flatten, leaf_names, unflatten
from samewise.cli.reporting import CommandError
from samewise.ir.trace import NumberExample
from samewise.runtime.variant import Recording
from samewise.saving.structures import with_classes


def recordings_of(model: CompiledModel) -> list[Recording]:
    return [variant.recording for variant in model._model.all_variants()]


def takers(recordings: Sequence[Recording], arrays: Mapping[str, Any]) -> list[tuple[Recording, list[str]]]:
    """The recordings that have an input for each array, with the key of each input. Raises if there is none.

    Arrays go by the names that `explain` shows, or by position as `arr_0`, `arr_1`. A lone one needs no name.
    """
    found, wanted = [], {}
    for recording in recordings:
        names = [each.name for each in recording.trace.inputs]
        wanted[", ".join(names) or "no arrays"] = True
        keys = list(arrays) if len(arrays) == 1 else names
        keys = keys if set(keys) == set(arrays) else [f"arr_{position}" for position in range(len(names))]
        if set(keys) == set(arrays) and len(keys) == len(names):
            found.append((recording, keys))
    if not found:
        given = "one array" if len(arrays) == 1 else ", ".join(arrays) or "no arrays"
        raise CommandError(f"the model takes {'; or '.join(wanted)}, and this has {given}")
    return found


def call_with(model: CompiledModel, arrays: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    recording, keys = takers(recordings_of(model), arrays)[0]
    leaves = [
        arrays[key].item() if isinstance(each.example, NumberExample) else arrays[key]
        for key, each in zip(keys, recording.trace.inputs, strict=True)
    ]
    for position, number in sorted(recording.fixed.items()):
        leaves.insert(position, number)
    structure = recording.signature[0]
    # A file has only the names of classes.
    args, kwargs = unflatten(structure if structure.cls is tuple else with_classes(structure), leaves)
    return args, kwargs


def named_results(result: Any) -> dict[str, np.ndarray[Any, Any]]:
    """`result`, `result[0]`, or for a dict its keys."""
    leaves, structure = flatten(result, lambda value: isinstance(value, np.ndarray | np.generic | int | float))
    if isinstance(result, dict):
        names = [
            path for key, child in zip(result, structure.children, strict=True) for path in leaf_names(child, str(key))
        ]
    else:
        names = leaf_names(structure, "result")
    return {name: np.asarray(leaf, order="C") for name, leaf in zip(names, leaves, strict=True)}
