"""Remembers the answers of the algebra while a graph is made, since each layer asks what the one before it did."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_ANSWERS = 4096
_tables: list[Any] = []


def memoised(function: Function) -> Function:
    """For a pure function of terms."""
    _tables.append(table := functools.lru_cache(_MOST_ANSWERS, typed=True)(function))
    return table  # type: ignore[return-value]


@contextlib.contextmanager
def answers_forgotten() -> Iterator[None]:
    """Normal forms are ordered by age, so an expression that outlived its graph would change the code of the next."""
    try:
        yield
    finally:
        for table in _tables:
            table.cache_clear()
