"""Machine code on disk. Any number of processes may share it, and nothing that goes wrong with it is an error."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from samewise.system import host

_SUFFIX = ".entry"
_DEFAULT_MEGABYTES = 512
# One write in this many, chosen by its key, weighs the folder.
_WEIGH_EVERY = 32


def folder() -> Path:
    return Path(os.environ.get("SAMEWISE_CACHE_DIR") or host.cache_home() / "samewise")


def key_of(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()[:40]


def read(key: str) -> bytes | None:
    """An entry starts with a digest of its key and its contents, so a damaged or misplaced one is a miss."""
    try:
        path = folder() / (key + _SUFFIX)
        with path.open("rb") as file:
            # An entry is code, so another user who can write to the folder must not be able to plant one.
            stored = file.read() if os.fstat(file.fileno()).st_uid in (0, os.geteuid()) else b""
    except OSError:
        return None
    if stored[:32] != _digest(key, stored[32:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return stored[32:]


def write(key: str, contents: bytes) -> None:
    with contextlib.suppress(OSError):
        home = folder()
        if home.parts[:1] == ("~",):  # The user has no home.
            return
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, name = tempfile.mkstemp(_SUFFIX, "partial-", home)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(key, contents) + contents)
            Path(name).replace(home / (key + _SUFFIX))
        finally:
            Path(name).unlink(missing_ok=True)
        if int(key[-4:], 16) % _WEIGH_EVERY == 0 or len(contents) * _WEIGH_EVERY * 8 > _limit():
            trim()


def trim() -> None:
    """Removes the entries that were used longest ago, until the rest are within the limit."""
    entries = []
    for path in folder().glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):
            entries.append((path.stat().st_mtime, path.stat().st_size, path))
    excess = sum(size for _, size, _ in entries) - _limit()
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size


def _limit() -> float:
    try:
        return float(os.environ.get("SAMEWISE_CACHE_MEGABYTES", _DEFAULT_MEGABYTES)) * 2**20
    except ValueError:
        return _DEFAULT_MEGABYTES * 2**20


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()
