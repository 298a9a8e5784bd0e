"""Tells the user of work that takes long."""

from __future__ import annotations

import contextlib
import logging
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

CLEAR_LINE = "\r\x1b[K"
# Seconds between updates: of the one line on a terminal, and of a log, which keeps every line.
_TERMINAL_INTERVAL, _LOG_INTERVAL = 0.5, 10.0
# The library says nothing of work that is over sooner.
_PATIENCE = 2.0

_logger = logging.getLogger("samewise")


class _Showing(threading.local):
    """Work that is a part of other work leaves the terminal to that."""

    is_on = False


_showing = _Showing()


@dataclass
class Activity:
    doing: str


@contextlib.contextmanager
def progress(doing: str, is_command: bool = True) -> Iterator[Activity]:
    """Shows on standard error what is being done, and for how long, once it is slow. `doing` can be set again.

    Unless it `is_command`, that is only on a terminal, and the `samewise` logger is told too.
    """
    activity, start, finished, stream = Activity(doing), time.monotonic(), threading.Event(), sys.stderr
    is_terminal, was_on = stream is not None and not stream.closed and stream.isatty(), _showing.is_on

    def show() -> None:
        if not is_command:
            if finished.wait(_PATIENCE):
                return
            _logger.info("%s", activity.doing)
        if was_on or not (is_command or is_terminal):
            return
        while not finished.wait(_TERMINAL_INTERVAL if is_terminal else _LOG_INTERVAL):
            # A line that wraps could not be cleared.
            line = f"{activity.doing if is_command else _shortened(activity.doing)} ({time.monotonic() - start:.0f} s)"
            print(CLEAR_LINE + line if is_terminal else line + "\n", end="", file=stream, flush=True)
        print(CLEAR_LINE * is_terminal, end="", file=stream, flush=True)

    thread = threading.Thread(target=show, name="samewise-progress", daemon=True)
    with contextlib.suppress(RuntimeError):  # The work matters more than a thread that cannot be had.
        thread.start()
    _showing.is_on = True
    try:
        yield activity
    finally:
        _showing.is_on = was_on
        finished.set()
        if thread.is_alive():
            thread.join()


def _shortened(text: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in text.partition("\n")[0])
    return f"samewise: {printable}"[: max(shutil.get_terminal_size().columns - 12, 20)]
