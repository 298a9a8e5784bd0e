"""Which words of memory change when a Python object or a tensor does.

Nothing is assumed of a release: each word is found, or confirmed, on objects that are made for the purpose. Where that
fails there are no rows, and the caller compares in Python.
"""

from __future__ import annotations

import functools
import sys
import sysconfig
from collections.abc import Callable
from types import CellType
from typing import NamedTuple, TypeAlias

import torch

from samewise.capture import private
from samewise.capture.holders import ABSENT, WHOLE, Cell, Class, Contents, Definition, Elements, Holder, Items, Members
from samewise.capture.torchscript.attributes import ScriptAttributes
from samewise.model.following.words import ALL_BITS, as_it_is, read

Row: TypeAlias = "tuple[int, int, int]"

_WORD = 8
_IS_CPYTHON = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
# Offsets in CPython's objects.
_CLASS, _CELL_CONTENTS, _LENGTH, _LIST_ITEMS, _DICT_VERSION = 8, 16, 16, 24, 24
# No `TensorImpl` is shorter.
_TENSOR_WORDS = 20
# The words of a script module in C++ at which its vector of attributes may start, and the bytes of one attribute.
_SCRIPT_WORDS, _SLOT = 12, 16


@functools.cache
def _knows_objects() -> bool:
    member = object()
    cell, items = CellType(member), [member] * 3
    return (
        _IS_CPYTHON
        and (read(id(cell) + _CLASS), read(id(cell) + _CELL_CONTENTS)) == (id(CellType), id(member))
        and read(id(items) + _LENGTH) == len(items)
        and read(read(id(items) + _LIST_ITEMS)) == id(member)
    )


@functools.cache
def _dicts_have_versions() -> bool:
    """From Python 3.13 on, setting an attribute can bypass the version of its dict."""
    if not _knows_objects() or sys.version_info >= (3, 13):
        return False
    probe = {0: 0}
    before = read(id(probe) + _DICT_VERSION)
    probe[0] = 1
    return read(id(probe) + _DICT_VERSION) > before


@functools.cache
def _function_layout() -> tuple[int, ...]:
    """The offsets of the code and of the defaults."""

    def probe(default: int = 0) -> None: ...

    words = [read(id(probe) + offset) for offset in range(0, type(probe).__basicsize__, _WORD)]
    parts = id(probe.__code__), id(probe.__defaults__)
    return tuple(words.index(part) * _WORD for part in parts) if all(part in words for part in parts) else ()


def version_word(holder: Holder) -> int | None:
    """The address of a word that gets a new value with each change to a dict."""
    if not _dicts_have_versions():
        return None
    if isinstance(holder, Members):
        return id(private.dict_of_class(holder.owner)) + _DICT_VERSION
    return id(holder.owner) + _DICT_VERSION if isinstance(holder, Items) else None


def rows_of(holder: Holder, contents: Contents) -> list[Row] | None:
    """Rows that hold while the holder has the very objects of `contents`."""
    address = id(holder.owner)
    if isinstance(holder, ScriptAttributes):
        return _rows_of_script(holder, contents)
    if not _knows_objects() or WHOLE not in contents:
        return None
    value = contents[WHOLE]
    if isinstance(holder, Class):
        return [(address + _CLASS, ALL_BITS, id(value))]
    if isinstance(holder, Definition) and (offsets := _function_layout()):
        return [
            (address + k, ALL_BITS, 0 if part is None else id(part)) for k, part in zip(offsets, value, strict=True)
        ]
    if isinstance(holder, Cell):
        return [(address + _CELL_CONTENTS, ALL_BITS, 0 if value is ABSENT else id(value))]
    if isinstance(holder, Elements) and issubclass(type(holder.owner), list):
        items = as_it_is(address + _LIST_ITEMS)
        members = [(items[2] + _WORD * k, ALL_BITS, id(member)) for k, member in enumerate(value)]
        return [(address + _LENGTH, ALL_BITS, len(value)), items, *members]
    return None


@functools.cache
def _script_layout() -> int | None:
    """The offset in a script module of the vector of its attributes: where they start, then where they end."""
    values = {"first": 0x5A3E, "second": 0x715E, "third": 0x0001}
    probe = private.script_with(values)
    address = private.address_of_script(probe)
    for offset in range(0, _SCRIPT_WORDS * _WORD, _WORD):
        start, end = read(address + offset), read(address + offset + _WORD)
        if end - start == len(values) * _SLOT and start % _WORD == 0 and start > 1 << 16:
            return offset if [read(slot) for slot in range(start, end, _SLOT)] == list(values.values()) else None
    return None


def _rows_of_script(holder: ScriptAttributes, contents: Contents) -> list[Row] | None:
    """An attribute is a number or a pointer, then a tag. What lies in a container is watched apart, if it is read."""
    if not isinstance(holder.owner, torch.ScriptModule):
        return []
    if holder.skipped or (offset := _script_layout()) is None:
        return None
    rows = [as_it_is(holder.address + offset), as_it_is(holder.address + offset + _WORD)]
    for slot in range(rows[0][2], rows[1][2], _SLOT):
        rows += [as_it_is(slot), (slot + _WORD, 0xFFFFFFFF, read(slot + _WORD) & 0xFFFFFFFF)]
    return None if holder.changes(contents, holder.read()) else rows


class _TensorLayout(NamedTuple):
    """Offsets in the Python object, in `TensorImpl`, in `StorageImpl` and in the counter of writes."""

    implementation: int
    storage: int
    geometry: tuple[int, ...]
    counter: int
    memory: int
    writes: int


@functools.cache
def _tensor_layout() -> _TensorLayout | None:
    def find(address: int, words: int, is_it: Callable[[int], bool]) -> int:
        return next(offset for offset in range(0, words * _WORD, _WORD) if is_it(address + offset))

    def find_value(address: int, words: int, value: int) -> int:
        return find(address, words, lambda place: read(place) == value)

    if not _IS_CPYTHON:
        return None
    with torch.inference_mode(False), private.unobserved():
        x = torch.empty(1000, device="cpu").as_strided((13, 5), (11, 2), 7)
        # `detach` shares the counter, and `.data` has its own.
        twin, stranger, storage = x.detach(), x.data, private.implementation_of(x.untyped_storage())
        start, twin_start, stranger_start = map(private.implementation_of, (x, twin, stranger))
        try:
            counter = find(
                start,
                _TENSOR_WORDS,
                lambda place: (
                    0 != read(place) == read(place - start + twin_start) != read(place - start + stranger_start)
                    and read(place) % _WORD == 0
                    and place - start > _WORD
                ),
            )
            private.set_write_count(x, 0x5A3E)
            return _TensorLayout(
                find_value(id(x), torch.Tensor.__basicsize__ // _WORD, start),
                find_value(start, _TENSOR_WORDS, storage),
                tuple(find_value(start, _TENSOR_WORDS, n) for n in (13, 11, 7, 65)),
                counter,
                find_value(storage, 6, x.untyped_storage().data_ptr()),
                find(read(start + counter), 3, lambda place: read(place) & 0xFFFFFFFF == 0x5A3E),
            )
        except StopIteration:
            return None


def rows_of_tensor(tensor: torch.Tensor, with_writes: bool) -> list[Row] | None:
    """Rows that hold until a tensor gets other memory or another shape, and `with_writes` until PyTorch counts one.

    The caller must keep the tensor alive, and its `detach()`.
    """
    if (layout := _tensor_layout()) is None:
        return None
    start = private.implementation_of(tensor)
    rows = [as_it_is(id(tensor) + layout.implementation), as_it_is(start + layout.storage)]
    rows += [as_it_is(start + offset) for offset in layout.geometry]
    if with_writes:
        rows.append(as_it_is(private.storage_of(tensor) + layout.memory))
        if counter := read(start + layout.counter):
            rows.append((counter + layout.writes, 0xFFFFFFFF, read(counter + layout.writes) & 0xFFFFFFFF))
    return rows
