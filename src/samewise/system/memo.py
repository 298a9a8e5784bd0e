"""Keeps the results of lowering and of code generation in the cache, so that a saved model loads quickly.

Entries are pickles. They come from this user's own cache, which holds machine code too, and never from a model's file.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from samewise.system import cache

Result = TypeVar("Result")


def remembered(name: str | None, shared: Sequence[object], compute: Callable[[], Result]) -> Result:
    """`compute()`, which `name` must settle. A recalled result refers to the very objects in `shared`."""
    if name is None:
        return compute()
    key = cache.key_of(f"{_compiler()} {name}")
    if (stored := cache.read(key)) is not None:
        with contextlib.suppress(Exception):  # Another release of Python or NumPy may have written it.
            return _Reader(stored, shared).load()  # type: ignore[no-any-return]
    result, file = compute(), io.BytesIO()
    with contextlib.suppress(RecursionError):
        _Writer(file, shared).dump(result)
        cache.write(key, file.getvalue())
    return result


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(file)
        self._positions = {id(each): position for position, each in enumerate(shared)}

    def persistent_id(self, item: Any) -> int | None:
        return self._positions.get(id(item))


class _Reader(pickle.Unpickler):
    def __init__(self, stored: bytes, shared: Sequence[object]) -> None:
        super().__init__(io.BytesIO(stored))
        self._shared = shared

    def persistent_load(self, position: int) -> object:
        return self._shared[position]


@functools.cache
def _compiler() -> str:
    """A digest of our own source: a version number would miss an edit."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
