"""The safetensors file around a model: its version, its checksum, and how it reaches the disk whole."""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import json
import math
import os
import re
import secrets
import stat
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from samewise.errors import LoadError
from samewise.saving import limits
from samewise.weights import mapping
from samewise.weights.sealed import in_memory, release_pages

Array: TypeAlias = "np.ndarray[Any, Any]"

VERSION = 2
# Format 2 adds the arrays whose names start so. A file that needs none is of format 1, which every release reads.
PRECISION = "samewise.precision"

_STAMP = re.compile(r"format ([0-9]{1,9}) sha256 ([0-9a-f]{64})")
_BLANK = "0" * 64
_DTYPES = {
    "BOOL": "?",
    **{f"U{bits}": f"<u{bits // 8}" for bits in (8, 16)},
    **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
}
_CODES = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}


def write_arrays(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """Writes contiguous arrays to a new file, a piece at a time. The library's writer would copy them all first."""
    # With the widest first, each is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    version = _version(arrays)
    ends = itertools.accumulate(arrays[name].nbytes for name in names)
    entries: dict[str, Any] = {"__metadata__": {"samewise": _stamp(version, _BLANK).decode()}}
    for name, end in zip(names, ends, strict=True):
        array = arrays[name]
        entries[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": (end - array.nbytes, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    checksum = hashlib.sha256(header)
    file.write(header)
    for name in names:
        contents = arrays[name].reshape(-1).view(np.uint8)
        for start in range(0, len(contents), mapping.PIECE_BYTES):
            # A copy, so that the checksum is of what is written even if another thread is changing the weight.
            checksum.update(piece := contents[start : start + mapping.PIECE_BYTES].tobytes())
            file.write(piece)
            release_pages([contents])
    file.seek(0)
    file.write(header.replace(_stamp(version, _BLANK), _stamp(version, checksum.hexdigest()), 1))


def pack(arrays: Mapping[str, Array]) -> bytes:
    write_arrays(file := io.BytesIO(), arrays)
    return file.getvalue()


def _version(names: Container[str]) -> int:
    return 2 if PRECISION in names else 1


def _stamp(version: int, digest: str) -> bytes:
    return f"format {version} sha256 {digest}".encode()


def unpack(file: BinaryIO, size: int) -> tuple[dict[str, Array], str]:
    """The arrays of a file of `size` bytes, read-only, and its checksum.

    They lie in a copy, so the file may change or go afterwards. The library's readers would map the file or copy each
    array, and it is the checksummed bytes that must be used.
    """
    start = file.read(8)
    length = int.from_bytes(start, "little")
    if len(start) < 8 or length > limits.HEADER_BYTES or (brace := file.read(1)) not in (b"{", b""):
        raise LoadError("it is not a samewise model")
    if 8 + length > size:
        raise LoadError(f"it is cut short: it has only {size} bytes")
    text = brace + file.read(max(length - 1, 0))
    entries, digest = _header(text)
    expected = 8 + length + _data_bytes(entries)
    if size != expected:
        raise LoadError(f"it is {'cut short' if size < expected else 'too long'}: it has {size} bytes of {expected}")
    data = _checked_copy(file, start + text, _version(entries), digest, size - 8 - length)
    arrays = {name: _array(name, entry, data) for name, entry in entries.items()}
    release_pages([data])
    return arrays, digest


def _checked_copy(file: BinaryIO, header: bytes, version: int, digest: str, size: int) -> Array:
    """The `size` bytes after the header: mapped from our copy in the cache, or else in memory."""

    def checked_pieces() -> Iterator[memoryview]:
        checksum, count = hashlib.sha256(header.replace(_stamp(version, digest), _stamp(version, _BLANK), 1)), 0
        file.seek(len(header))
        for piece in mapping.pieces_of(file, size):
            checksum.update(piece)
            count += len(piece)
            yield piece
        if count != size or checksum.hexdigest() != digest:
            raise LoadError("it has been damaged or altered: its checksum does not match")

    # A copy has passed the checksum, so a file with its header and its bytes has too, and comparing is quicker.
    name = hashlib.sha256(header).hexdigest()
    copy = mapping.find(name, size, mapping.pieces_of(file, size)) or mapping.publish(name, size, checked_pieces())
    return (copy or in_memory(name, size, checked_pieces())).array(size)


def _header(text: bytes) -> tuple[dict[str, Any], str]:
    try:
        entries = json.loads(text.decode())
    except (ValueError, RecursionError):
        raise LoadError("it is damaged, or not a samewise model: its header is not JSON") from None
    metadata = entries.pop("__metadata__", None)
    stamp = metadata.get("samewise") if isinstance(metadata, dict) else None
    if not isinstance(stamp, str):
        raise LoadError("it is a safetensors file, but not a samewise model")
    if (version := re.match(r"format ([0-9]{1,9})\b", stamp)) and int(version[1]) > VERSION:
        raise LoadError(f"it is of format {version[1]}, and this samewise reads up to {VERSION}: upgrade samewise")
    if not (match := _STAMP.fullmatch(stamp)) or match[1] != str(_version(entries)):
        raise LoadError("it has been damaged or altered: its version and checksum cannot be read")
    return entries, match[2]


def _data_bytes(entries: Mapping[str, Any]) -> int:
    """The arrays must follow one another without gaps, so that no two share memory."""
    spans = []
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]} if (
                dtype in _DTYPES
                and len(shape) <= limits.RANK
                and all(type(extent) is int and extent >= 0 for extent in shape)
                and math.prod(filter(None, shape)) <= limits.ELEMENTS
                and end - start == math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize
            ):
                spans.append((start, end))
            case _:
                raise LoadError(f"it has been damaged or altered: the entry {name[:80]!r} makes no sense")
    reached = 0
    for start, end in sorted(spans):
        if start != reached:
            raise LoadError("it has been damaged or altered: its arrays overlap or leave a gap")
        reached = end
    return reached


def _array(name: str, entry: Mapping[str, Any], data: Array) -> Array:
    raw = data[slice(*entry["data_offsets"])]
    array: Array = raw.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
    # Kernels take a bool to be 0 or 1, and may use it in an index.
    if not array.flags.aligned or (entry["dtype"] == "BOOL" and raw.max(initial=0) > 1):
        raise LoadError(f"the array {name[:80]!r} is misaligned, or holds a bool that is neither 0 nor 1")
    return array


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Whatever happens, `path` has its old contents or the new ones. A symbolic link is followed."""
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".{final.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        mode = final.stat().st_mode if final.exists() else None
        if mode is not None and not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            raise ValueError(f"cannot save to {path}: it is not a regular file")
        with partial.open("xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), stat.S_IMODE(mode))
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    # This makes the new name outlast a power cut. Some file systems cannot, and the old file is then still whole.
    with contextlib.suppress(OSError):
        folder = os.open(final.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
