"""Weights as files in the cache, which processes map and so share. Nothing that goes wrong with them is an error.

Only our own copies are mapped: a user's file could be overwritten, which would change results, or cut short, which
would kill the process. A copy gets its name when it is whole, and is never written again. It ends with a checksum, and
whoever maps it holds a shared lock, since on a network's file system a deleted file is gone for its readers too.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from samewise.system import cache
from samewise.weights.sealed import Sealed

_SUFFIX = ".weights"
_DEFAULT_MEGABYTES = 16384
# Each mapping takes a file descriptor, and a smaller one saves nothing worth that.
LEAST_BYTES = 1 << 22
PIECE_BYTES = 1 << 20
_CHECKSUM_BYTES = 16


def find(name: str, size: int, expected: Iterable[bytes | memoryview] | None = None) -> Sealed | None:
    """The copy of that name, if it is undamaged. If the contents are `expected` to be these, that is the test."""
    with contextlib.suppress(OSError), _path(name).open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        # Another user who can write to the folder must not be able to plant weights.
        if size < LEAST_BYTES or status.st_uid not in (0, os.geteuid()) or status.st_size != size + _CHECKSUM_BYTES:
            return None
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        memory = _mapped(file, name)
        if _is_whole(memory, size) if expected is None else _holds(file, size, expected):
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
            return memory
    return None


def publish(name: str, size: int, pieces: Iterable[bytes | memoryview]) -> Sealed | None:
    """A new copy, or None if the cache cannot have it. If `pieces` raises, so does this, and there is no copy."""
    with contextlib.suppress(OSError):
        if size < LEAST_BYTES or not _make_room(name, size):
            return None
        with tempfile.NamedTemporaryFile("w+b", dir=cache.folder(), prefix="partial-", suffix=_SUFFIX) as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            checksum = xxhash.xxh3_128()
            for piece in pieces:
                file.write(piece)
                checksum.update(piece)
            file.write(checksum.digest())
            file.flush()
            os.fchmod(file.fileno(), 0o400)
            try:
                os.link(file.name, _path(name))
            except FileExistsError:  # Another process has been quicker.
                return find(name, size)
            return _mapped(file.file, name)  # type: ignore[arg-type]
    return None


def pieces_of(file: BinaryIO, size: int) -> Iterator[memoryview]:
    """The next `size` bytes of a file, or as many as it has. Each piece is valid until the next is asked for."""
    buffer = memoryview(bytearray(min(PIECE_BYTES, size)))
    while size and (count := file.readinto(buffer[:size])):  # type: ignore[attr-defined]
        size -= count
        yield buffer[:count]


def _path(name: str) -> Path:
    return cache.folder() / (name + _SUFFIX)


def _mapped(file: BinaryIO, name: str) -> Sealed:
    memory = Sealed(file.fileno(), 0, prot=mmap.PROT_READ)
    memory.name, memory.is_file = name, True
    return memory


def _is_whole(memory: Sealed, size: int) -> bool:
    return _checksum([memory.array(size).data]) == memory[size:]


def _holds(file: BinaryIO, size: int, expected: Iterable[bytes | memoryview]) -> bool:
    """It is read, and not looked at through the mapping, which would count as the process's memory."""
    return _checksum(expected) == _checksum(pieces_of(file, size)) == file.read()


def _checksum(pieces: Iterable[bytes | memoryview]) -> bytes:
    checksum = xxhash.xxh3_128()
    for piece in pieces:
        checksum.update(piece)
    return checksum.digest()


def _make_room(name: str, size: int) -> bool:
    """Removes any unused copy of that name, and then those used longest ago, until `size` more is within the limit."""
    limit = cache.limit_in_bytes("SAMEWISE_WEIGHTS_MEGABYTES", _DEFAULT_MEGABYTES)
    if size > limit or not cache.make_folder():
        return False
    _remove(_path(name))
    entries = cache.entries(_SUFFIX)
    # The disk is not ours alone: leave at least as much free as is taken.
    excess = max(sum(entries.values()) + size - limit, 2 * size - shutil.disk_usage(cache.folder()).free)
    for path, taken in entries.items():
        if excess > 0 and _remove(path):
            excess -= taken
    return excess <= 0


def _remove(path: Path) -> bool:
    """Unless some process is using it."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
        return True
    return False
