"""Makes `fork` wait for the locks that other threads hold, since a child has none of those threads to release them."""

from __future__ import annotations

import os
import threading
import time
import weakref
from typing import Any, TypeVar

Lock = TypeVar("Lock")

_PATIENCE_SECONDS = 0.05

_registry = threading.RLock()
_locks: list[weakref.ref[Any]] = []
_held: list[Any] = []


def awaited(lock: Lock) -> Lock:
    """Registers a reentrant lock, for as long as it lives. What it protects is whole in a child."""
    with _registry:
        if len(_locks) & (len(_locks) - 1) == 0:
            _locks[:] = [each for each in _locks if each() is not None]
        _locks.append(weakref.ref(lock))
    return lock


def _acquire_all() -> None:
    # Models call one another, so the locks have no order. Letting go of all lets a thread that needs two finish.
    while True:
        _registry.acquire()
        _held.append(_registry)
        for lock in filter(None, [each() for each in _locks]):
            if not lock.acquire(timeout=_PATIENCE_SECONDS):
                break
            _held.append(lock)
        else:
            return
        _release_all()
        time.sleep(_PATIENCE_SECONDS)


def _release_all() -> None:
    held, _held[:] = _held[:], []
    for lock in reversed(held):
        lock.release()


os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
