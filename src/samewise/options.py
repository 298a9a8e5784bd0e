"""The settings of one compiled model, read from arguments and the environment once."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

MOST_THREADS = 1024


@dataclass(frozen=True)
class Options:
    """What the user has asked for. `target` and `threads` are None for the best that the machine has.

    `dump` is a folder for the graph after each pass. If it `guards_pages`, every tensor ends at a page that cannot be
    read, so a kernel that strays is stopped.
    """

    fallback: bool = True
    target: str | None = None
    threads: int | None = None
    dump: Path | None = None
    guards_pages: bool = False


def read_options(*, fallback: bool = True, target: str | None = None, threads: int | None = None) -> Options:
    """The arguments of `samewise.compile`, with the environment's settings for those that are not given."""
    dump = os.environ.get("SAMEWISE_DUMP")
    return Options(
        fallback,
        target or os.environ.get("SAMEWISE_TARGET") or None,
        _thread_count(threads if threads is not None else os.environ.get("SAMEWISE_THREADS") or None),
        Path(dump) if dump else None,
        bool(os.environ.get("SAMEWISE_GUARD_PAGES")),
    )


def _thread_count(given: int | str | None) -> int | None:
    if given is not None and not (str(given).isdecimal() and 1 <= int(given) <= MOST_THREADS):
        raise ValueError(f"the number of threads must be a whole number from 1 to {MOST_THREADS}, not {given!r}")
    return None if given is None else int(given)
