"""The settings of one compiled model, read from arguments and the environment once."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MOST_THREADS = 1024


@dataclass(frozen=True)
class Options:
    """What the user has asked for. `target` and `threads` are None for the best that the machine has.

    `dump` is a folder for the graph after each pass. If it `guards_pages`, every tensor ends at a page that cannot be
    read, so a kernel that strays is stopped. `calibration` is samples, or a number of first calls to take as such.
    """

    fallback: bool = True
    target: str | None = None
    threads: int | None = None
    dump: Path | None = None
    guards_pages: bool = False
    tolerance: float | None = None
    calibration: Iterable[Any] | int | None = field(default=None, compare=False, repr=False)


def read_options(
    *,
    fallback: bool = True,
    target: str | None = None,
    threads: int | None = None,
    tolerance: float | None = None,
    calibration: Iterable[Any] | int | None = None,
) -> Options:
    """The arguments of `samewise.compile`, with the environment's settings for those that are not given."""
    dump = os.environ.get("SAMEWISE_DUMP")
    return Options(
        fallback,
        target or os.environ.get("SAMEWISE_TARGET") or None,
        _thread_count(threads if threads is not None else os.environ.get("SAMEWISE_THREADS") or None),
        Path(dump) if dump else None,
        bool(os.environ.get("SAMEWISE_GUARD_PAGES")),
        _tolerance(tolerance),
        _calibration(calibration, tolerance),
    )


def _tolerance(given: float | None) -> float | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise TypeError(f"the tolerance must be a number, such as 0.01, not {type(given).__name__}")
    if not 0 < given < math.inf:
        raise ValueError(f"the tolerance must be a positive finite number, such as 0.01, not {given!r}")
    return float(given)


def _calibration(given: Iterable[Any] | int | None, tolerance: float | None) -> Iterable[Any] | int | None:
    if given is None:
        return None
    if tolerance is None:
        raise ValueError("calibration serves a tolerance, and none is given: pass one, as in tolerance=0.01")
    if type(given) is int:
        if given < 1:
            raise ValueError(f"the number of calls to calibrate on must be 1 or more, not {given}")
    # The rows of one tensor would each lack the axis of the batch.
    elif isinstance(given, str | bytes | Mapping) or hasattr(given, "shape") or not _is_iterable(given):
        raise TypeError(
            f"calibration must be an iterable of argument tuples or keyword dicts, not {type(given).__name__}"
        )
    return given


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _thread_count(given: int | str | None) -> int | None:
    if given is not None and not (str(given).isdecimal() and 1 <= int(given) <= MOST_THREADS):
        raise ValueError(f"the number of threads must be a whole number from 1 to {MOST_THREADS}, not {given!r}")
    return None if given is None else int(given)
