"""The nesting of arguments and results as JSON, and back. A file names classes, but nothing is imported by its word."""

from __future__ import annotations

import collections
import enum
import math
import sys
import types
from typing import Any

import numpy as np

from samewise.calls.trees import LEAF, Structure, unflatten
from samewise.errors import Unsupported
from samewise.saving import limits
from samewise.saving.fields import deeper, extents, members, read_number, require, text, typed, write_number

_PLAIN = (tuple, list, dict, slice)
_ARRAY_DTYPES = {np.dtype(code).str for code in "?bBhHiIqQefdFD"}


def write_structure(structure: Structure) -> Any:
    """Raises `Unsupported` for an object that cannot be told from another once it has left this process."""
    kind, cls, detail, children = structure
    if kind == "leaf":
        return {"leaf": None}
    if kind in ("constant", "float", "complex", "set", "array", "opaque"):
        return _write_constant(unflatten(structure, ()))
    items = [write_structure(child) for child in children]
    name = None if cls in _PLAIN else _name_of(cls)
    if kind in ("tuple", "list", "slice"):
        return {kind: items, "class": name, "keys": list(_fields_of(cls))}
    keys = (*detail[0], *detail[1]) if kind == "mapping" else detail
    if len(set(keys)) < len(keys):
        raise Unsupported(f"a {cls.__name__} has an item and another attribute of one name")
    return {"dict": items, "class": name, "keys": [_write_constant(key) for key in keys]}


def _fields_of(cls: Any) -> tuple[str, ...]:
    return tuple(getattr(cls, "_fields", None) or getattr(cls, "__match_args__", ()) if issubclass(cls, tuple) else ())


def _name_of(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _write_constant(value: Any) -> Any:
    cls = type(value)
    if value is None or cls is str:
        return value
    if cls in (bool, int, float):
        return write_number(value)
    if cls is complex:
        return {"complex": [write_number(value.real), write_number(value.imag)]}
    if cls is bytes:
        return {"bytes": value.hex()}
    if cls is range:
        return {"range": [value.start, value.stop, value.step]}
    if value is Ellipsis:
        return {"ellipsis": None}
    if cls is tuple:
        return {"tuple": [_write_constant(each) for each in value], "class": None, "keys": []}
    if cls in (set, frozenset):
        return {cls.__name__: sorted(map(_write_constant, value), key=repr)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.str in _ARRAY_DTYPES:
        kind = "array" if cls is np.ndarray else "scalar"
        return {kind: value.tobytes().hex(), "dtype": value.dtype.str, "shape": list(value.shape)}
    if isinstance(value, enum.Enum):
        return f"{cls.__name__}.{value.name}"
    if cls.__module__ == "torch" and cls.__name__ in ("dtype", "device", "layout", "memory_format"):
        return str(value)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) and "<" not in value.__qualname__:
        return _name_of(value)
    raise Unsupported(f"a file cannot hold a {cls.__name__}")


def read_structure(value: Any, depth: int = 0) -> Structure:
    """Objects come back as dicts. The `cls` of a container is its name in the file, or None: see `with_classes`."""
    kind = next((kind for kind in ("tuple", "list", "slice", "dict") if type(value) is dict and kind in value), None)
    if kind is None:
        return LEAF if value == {"leaf": None} else _as_structure(_read_constant(value, depth))
    items, name, keys = members(value, f"a {kind}", kind, "class", "keys")
    children = tuple(read_structure(item, deeper(depth)) for item in typed(items, list, "items"))
    keys = tuple(_read_key(key, depth) for key in typed(keys, list, "keys"))
    require(len(set(keys)) == len(keys) == (len(children) if keys or kind == "dict" else 0), "keys and items differ")
    require(kind != "slice" or len(children) == 3, "a slice must have three items")
    return Structure(kind, None if name is None else text(name, "a class"), keys, children)


def _as_structure(value: Any) -> Structure:
    cls = type(value)
    if cls in (float, complex):
        return Structure(cls.__name__, cls, repr(value))
    if cls in (set, frozenset):
        return Structure("set", cls, frozenset(value))
    if isinstance(value, np.ndarray | np.generic):
        return Structure("array", cls, (value.dtype.str, value.shape, value.tobytes()))
    return Structure("constant", cls, value)


def _read_key(value: Any, depth: int) -> Any:
    key = _read_constant(value, deeper(depth))
    require(not isinstance(key, set | np.ndarray), "a key cannot be hashed")
    return key


def _read_constant(value: Any, depth: int) -> Any:
    match value:
        case None | str():
            return value
        case {"complex": [real, imaginary]}:
            return complex(read_number(real), read_number(imaginary))
        case {"bytes": digits}:
            return _from_hex(digits)
        case {"range": [int(start), int(stop), int(step)]} if step:
            return range(start, stop, step)
        case {"ellipsis": None}:
            return Ellipsis
        case {"tuple": list(items)}:
            return tuple(_read_key(item, depth) for item in items)
        case {"set": list(items)} | {"frozenset": list(items)}:
            return (set if "set" in value else frozenset)(_read_key(item, depth) for item in items)
        case {"array": digits, "dtype": str(dtype), "shape": shape} | {
            "scalar": digits,
            "dtype": str(dtype),
            "shape": [] as shape,
        } if dtype in _ARRAY_DTYPES:
            shape, content = extents(shape, "an extent"), _from_hex(digits)
            require(len(content) == math.prod(shape) * np.dtype(dtype).itemsize, "an array has the wrong length")
            array = np.frombuffer(content, dtype).reshape(shape)
            return array if "array" in value else array[()]
    return read_number(value)


def _from_hex(digits: Any) -> bytes:
    is_hex = len(typed(digits, str, "bytes")) % 2 == 0 and not digits.strip("0123456789abcdef")
    require(is_hex, "bytes must be pairs of hexadecimal digits")
    return bytes.fromhex(digits)


def with_classes(structure: Structure) -> Structure:
    """What `read_structure` gave, as a structure that `unflatten` can build."""
    kind, name, keys, children = structure
    if kind not in ("tuple", "list", "slice", "dict"):
        return structure
    cls = _tuple_class(name or "", keys) if kind == "tuple" else {"list": list, "slice": slice, "dict": dict}[kind]
    return Structure(kind, cls, keys if kind == "dict" else None, tuple(map(with_classes, children)))


def _tuple_class(name: str, fields: tuple[Any, ...]) -> type:
    module, _, short = name.rpartition(".")
    if not fields or len(fields) > limits.FIELDS:
        return tuple
    if module == "torch.return_types" and module in sys.modules:
        cls = vars(sys.modules[module]).get(short)
        if isinstance(cls, type) and _fields_of(cls) == fields:
            return cls
    try:
        return collections.namedtuple(short, fields, module=module)
    except ValueError:  # It takes nothing but identifiers.
        return tuple


def stands_for(given: Structure, saved: Structure) -> bool:
    """Whether a call has the structure of a saved one. A plain dict, tuple or list may stand for an object."""
    if not saved.children and saved.kind not in ("tuple", "list", "dict"):
        return given == saved
    return (
        given.kind == saved.kind
        and (given.cls is None or (given.cls, given.detail) == (saved.cls, saved.detail))
        and (saved.kind != "dict" or given.detail == saved.detail)
        and len(given.children) == len(saved.children)
        and all(map(stands_for, given.children, saved.children))
    )
