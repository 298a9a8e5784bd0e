"""Has Python's collector of cycles run seldom while a model is compiled."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

# Python's own threshold is 700 or 2,000 new objects, and it walks the whole heap after about a hundred such rounds.
# With PyTorch imported that takes a third of a second, and compiling makes several hundred thousand objects that last.
_NEW_OBJECTS = 50_000


@contextlib.contextmanager
def seldom_collected() -> Iterator[None]:
    """The threshold is put back, unless someone has set another meanwhile."""
    before = gc.get_threshold()
    if not 0 < before[0] < _NEW_OBJECTS:
        yield
        return
    gc.set_threshold(*(ours := (_NEW_OBJECTS, *before[1:])))
    try:
        yield
    finally:
        if gc.get_threshold() == ours:
            gc.set_threshold(*before)
