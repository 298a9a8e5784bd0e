"""Says on stderr what a long calibration is doing."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

# A calibration that is over by then says nothing.
_SILENT_SECONDS = 2.0


class Progress:
    """A terminal gets one line that is rewritten, and a log gets a line for each stage."""

    def __init__(self, is_wanted: bool) -> None:
        self._start, self._is_wanted = time.monotonic(), is_wanted and sys.stderr is not None

    def over(self, items: Sequence[Item], title: str) -> Iterator[Item]:
        is_terminal, has_spoken = self._is_wanted and sys.stderr.isatty(), False
        try:
            for number, item in enumerate(items, 1):
                is_due = self._is_wanted and time.monotonic() - self._start > _SILENT_SECONDS
                if is_due and (is_terminal or not has_spoken):
                    count = f"sample {number} of {len(items)}" if is_terminal else f"{len(items)} samples"
                    line = f"samewise: calibrating: {title}, {count}"
                    print(f"\r\x1b[K{line}" if is_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
                    has_spoken = True
                yield item
        finally:
            if has_spoken and is_terminal:
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
