"""Keeps the results of lowering and of code generation in the cache, so that a later process starts quickly.

Entries are pickles. They come from this user's own cache, which holds machine code too, and never from a model's file.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from samewise.system import cache

Result = TypeVar("Result")

_IMPORTED = time.time()


def remembered(
    name: str,
    shared: Sequence[object],
    compute: Callable[[], Result],
    is_kept: Callable[[Result], bool] = lambda _: True,
) -> Result:
    """`compute()`, which `name` must settle. A recalled result refers to the very objects in `shared`."""
    if (compiler := _compiler()) is None:
        return compute()
    key = cache.key_of(f"{compiler} {name}")
    if (stored := cache.read(key)) is not None:
        with contextlib.suppress(Exception):  # It may be too deep for what is left of the stack.
            return _Reader(stored, shared).load()  # type: ignore[no-any-return]
    result, file = compute(), io.BytesIO()
    # Computing may have imported more of our source.
    if is_kept(result) and _is_as_imported(_sources()):
        with contextlib.suppress(RecursionError):
            _Writer(file, shared).dump(result)
            cache.write(key, file.getvalue())
    return result


def _shared_object(position: int) -> object:
    """An entry calls this for each of the shared objects, and its reader answers."""
    raise NotImplementedError


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(file)
        self._positions = {id(each): position for position, each in enumerate(shared)}

    def reducer_override(self, item: Any) -> Any:
        """Unlike `persistent_id`, this is not asked about each number and each repeat."""
        position = self._positions.get(id(item))
        return NotImplemented if position is None else (_shared_object, (position,))


class _Reader(pickle.Unpickler):
    def __init__(self, stored: bytes, shared: Sequence[object]) -> None:
        super().__init__(io.BytesIO(stored))
        self._shared = shared

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._shared.__getitem__ if found is _shared_object else found


@functools.cache
def _compiler() -> str | None:
    """A digest of our own source, since a version number would miss an edit. None if that source is not at hand."""
    digest, paths = hashlib.sha256(f"{sys.version} {np.__version__}".encode()), _sources()
    try:
        for path in paths:
            digest.update(path.read_bytes())
    except OSError:
        return None
    return digest.hexdigest() if Path(__file__) in paths and _is_as_imported(paths) else None


def _sources() -> list[Path]:
    return sorted(Path(__file__).parents[1].rglob("*.py"))


def _is_as_imported(paths: Sequence[Path]) -> bool:
    """After an upgrade under a running process, the files no longer tell what code it runs."""
    try:
        return all(path.stat().st_ctime <= _IMPORTED for path in paths)
    except OSError:
        return False
