"""What the command line tells its user. The report goes to standard output, and all else to standard error."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from samewise.system.progress import CLEAR_LINE


@dataclass(frozen=True)
class Report:
    """`data` is printed in place of `text` with --json. `status` is the exit status."""

    text: str
    data: dict[str, Any]
    status: int = 0


class CommandError(Exception):
    """A request that cannot be met. Its message is all that the user needs."""


def describe_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, CommandError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def say(message: str) -> None:
    print(CLEAR_LINE * sys.stderr.isatty() + message, file=sys.stderr, flush=True)
