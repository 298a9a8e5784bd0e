"""Machine code and graphs on disk. Processes may share it, and nothing that goes wrong with it is an error."""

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
        if len(contents) > _limit() or not make_folder():
            return
        handle, name = tempfile.mkstemp(_SUFFIX, "partial-", folder())
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(key, contents) + contents)
            Path(name).replace(folder() / (key + _SUFFIX))
        finally:
            Path(name).unlink(missing_ok=True)
        if int(key[-4:], 16) % _WEIGH_EVERY == 0 or len(contents) * _WEIGH_EVERY * 8 > _limit():
            trim()


def make_folder() -> bool:
    """False if the user has no home. Raises `OSError`."""
    if folder().parts[:1] == ("~",):
        return False
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    return True


def entries(suffix: str) -> dict[Path, int]:
    """The size of each file with that suffix, from the one that was used longest ago."""
    found = []
    for path in folder().glob("*" + suffix):
        with contextlib.suppress(OSError):
            found.append(((status := path.stat()).st_mtime, path, status.st_size))
    return {path: size for _, path, size in sorted(found)}


def trim() -> None:
    """Removes the entries that were used longest ago, until the rest are within the limit."""
    sizes = entries(_SUFFIX)
    excess = sum(sizes.values()) - _limit()
    for path, size in sizes.items():
        if excess > 0:
            path.unlink(missing_ok=True)
            excess -= size


def limit_in_bytes(variable: str, default_megabytes: int) -> float:
    try:
        return float(os.environ.get(variable, default_megabytes)) * 2**20
    except ValueError:
        return default_megabytes * 2**20


def _limit() -> float:
    return limit_in_bytes("SAMEWISE_CACHE_MEGABYTES", _DEFAULT_MEGABYTES)


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()
