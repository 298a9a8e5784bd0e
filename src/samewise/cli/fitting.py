"""Arrays as people have them -> arrays of the dtypes and ranks that a model was saved for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from samewise.calls.arrays import numpy_dtype
from samewise.cli.calls import takers
from samewise.cli.files import Arrays
from samewise.cli.reporting import CommandError
from samewise.ir.dtypes import DType
from samewise.ir.trace import Input, TensorExample
from samewise.runtime.variant import Recording


def fitted(recordings: Sequence[Recording], arrays: Arrays, adds_batch_axis: bool) -> tuple[Arrays, list[str]]:
    """The arrays for the variant that needs the fewest changes, and a note of each change."""
    attempts: list[tuple[Arrays, list[str]]] = []
    refusals = []
    for recording, keys in takers(recordings, arrays):
        new = dict(arrays)
        notes: list[str] = []
        try:
            for key, given in zip(keys, recording.trace.inputs, strict=True):
                new[key] = _fit(arrays[key], given, adds_batch_axis, notes)
        except CommandError as refusal:
            refusals.append(refusal)
            continue
        if not notes:
            return new, notes
        attempts.append((new, notes))
    if not attempts:
        raise refusals[0]
    return min(attempts, key=lambda attempt: len(attempt[1]))


def _fit(array: Any, given: Input, adds_batch_axis: bool, notes: list[str]) -> Any:
    name, example = given.name, given.example
    if not isinstance(example, TensorExample):
        if array.size != 1:
            raise CommandError(f"{name} must be one number, and has shape {array.shape}")
        array, wanted = array.reshape(()), np.dtype(type(example.value))
        return array.astype(wanted) if array.dtype.kind == wanted.kind else _cast(array, wanted, name, notes)
    rank = len(example.shape)
    if array.ndim + 1 == rank and adds_batch_axis:
        array = array[None]
        notes.append(f"added a batch axis to {name}")
    if array.ndim != rank:
        cure = ": if the batch axis is missing, pass --add-batch-axis" * (array.ndim + 1 == rank)
        raise CommandError(f"{name} has shape {array.shape}, and the model takes one like {example.shape}{cure}")
    assert isinstance(example.dtype, DType)
    return _cast(array, numpy_dtype(example.dtype), name, notes)


def _cast(array: Any, wanted: np.dtype[Any], name: str, notes: list[str]) -> Any:
    """Fractions may be rounded to a narrower float. No whole number may change, and nothing may overflow."""
    have = array.dtype
    if have.name == wanted.name:
        return array
    refusal = f"{name} is {have.name}, and the model takes {wanted.name}"
    if not np.can_cast(have, np.complex128 if wanted.kind == "c" else np.float64):
        raise CommandError(refusal)
    if have.kind == "u" and have.itemsize <= 2 and not _is_whole(wanted):
        raise CommandError(f"{refusal}: if these are pixels, scale them as the model expects")
    with np.errstate(all="ignore"):
        cast = array.astype(wanted)
        # The way back shows what float64 cannot, and float64 shows a sign that has wrapped around.
        changed = (cast.astype(have) != array) | (cast.astype(np.complex128) != array.astype(np.complex128))
        if not _is_whole(have) and not _is_whole(wanted):
            is_finite = np.isfinite(array)
            is_counting = np.all(~is_finite | ((array == np.round(array)) & (abs(array) <= 2.0**53)))
            changed &= is_finite & (is_counting | ~np.isfinite(cast))
    if changed.any():
        first = tuple(np.argwhere(changed)[0].tolist())
        raise CommandError(f"{refusal}, in which its element {array[first]} at {list(first)} would be {cast[first]}")
    notes.append(f"cast {name} from {have.name} to {wanted.name}")
    return cast


def _is_whole(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"
