"""Nested arguments and results, split into their leaves and a hashable description of all the rest."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np


class Structure(NamedTuple):
    """One node of a tree. It is a tuple, so that hashing and comparing run in C. By `kind`, `detail` is:

    leaf                 None
    constant             the value; `cls` keeps 1 and True apart
    float, complex       its `repr`, in which NaN equals NaN and -0.0 is not 0.0
    array                a NumPy array or scalar, as (dtype, shape, bytes)
    opaque               an `Opaque`
    tuple, list, slice   None; `cls` may be a named tuple, `torch.Size` or one of `torch.return_types`
    set                  a frozenset of the members
    dict                 the keys of the children
    object               the attribute names of the children
    mapping              for a subclass of dict: (keys, attribute names, keys that are attributes too); the children
                         are the items, then the attributes
    """

    kind: str
    cls: Any = None
    detail: Any = None
    children: tuple[Structure, ...] = ()


class Hashed(Structure):
    """A large structure that is looked up in each call. A tuple works out its hash each time."""

    @functools.cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Strings hash differently in another process."""
        return Structure, tuple(self)


class Opaque:
    """An object that cannot be taken apart, and so equals only itself."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return f"Opaque({self.value!r})"


LEAF = Structure("leaf")

_VALUE_TYPES = frozenset(
    {type(None), bool, int, str, bytes, range, type(Ellipsis), type(NotImplemented), types.MethodType}
)
_TORCH_VALUE_TYPES = ("dtype", "device", "layout", "memory_format")


def flatten(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, depth first, and the structure from which `unflatten` builds it again."""
    leaves: list[Any] = []
    return leaves, _describe(tree, is_leaf, leaves, ())


def _describe(value: Any, is_leaf: Callable[[Any], bool], leaves: list[Any], enclosing: tuple[int, ...]) -> Structure:
    if is_leaf(value):
        leaves.append(value)
        return LEAF
    cls = type(value)
    if cls in _VALUE_TYPES:
        return Structure("constant", cls, value)
    if id(value) in enclosing:
        return Structure("opaque", cls, Opaque(value))
    kind, detail, children = take_apart(value, cls)
    enclosing += (id(value),)
    return Structure(kind, cls, detail, tuple([_describe(child, is_leaf, leaves, enclosing) for child in children]))


def take_apart(value: Any, cls: Any) -> tuple[str, Any, Iterable[Any]]:
    if cls is dict:
        return "dict", tuple(value), value.values()
    if cls is tuple or cls is list:
        return cls.__name__, None, value
    if cls is float or cls is complex:
        return cls.__name__, repr(value), ()
    if isinstance(value, enum.Enum) or (cls.__module__ == "torch" and cls.__name__ in _TORCH_VALUE_TYPES):
        return "constant", value, ()
    if isinstance(value, tuple | list) and not _attributes(value):
        return "tuple" if isinstance(value, tuple) else "list", None, value
    if isinstance(value, dict):
        attributes = _attributes(value)
        if isinstance(value, collections.defaultdict):
            attributes["default_factory"] = value.default_factory
        mirrored = tuple(key for key, item in value.items() if key in attributes and attributes[key] is item)
        others = {name: attribute for name, attribute in attributes.items() if name not in mirrored}
        return "mapping", (tuple(value), tuple(others), mirrored), [*value.values(), *others.values()]
    if cls is slice:
        return "slice", None, (value.start, value.stop, value.step)
    if cls in (set, frozenset) and all(type(member) in _VALUE_TYPES for member in value):
        return "set", frozenset(value), ()
    if (cls is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        return "array", (value.dtype.str, value.shape, value.tobytes()), ()
    if _is_plain(cls) and ((attributes := _attributes(value)) or cls is types.SimpleNamespace):
        return "object", tuple(attributes), attributes.values()
    return "opaque", Opaque(value), ()


def is_mutable(value: Any) -> bool:
    """Whether this is a list, a dict or an object that `flatten` takes apart, and `unflatten` makes anew."""
    cls = type(value)
    return cls not in _VALUE_TYPES and take_apart(value, cls)[0] in ("list", "dict", "mapping", "object")


def _is_plain(cls: Any) -> bool:
    """Whether an instance is no more than its attributes. Modules and functions are code, not data."""
    if cls is types.SimpleNamespace:
        return True
    if cls.__new__ is not object.__new__:
        return False
    if dataclasses.is_dataclass(cls) or issubclass(cls, collections.UserDict | collections.UserList):
        return True
    is_code = any("__call__" in vars(base) for base in cls.__mro__)
    return not is_code and cls.__module__.partition(".")[0] not in sys.stdlib_module_names


def _attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name) for name in slots_of(value.__class__) if hasattr(value, name)}
    return {**(vars(value) if type(value).__dictoffset__ else {}), **slots}


@functools.lru_cache(maxsize=256)
def slots_of(cls: Any) -> Mapping[str, Any]:
    """The descriptor of each slot that a class declares or inherits."""
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """A new tree of this structure. No `__init__` runs: objects get back exactly the attributes that they had."""
    return next(iter(leaves)) if structure is LEAF else _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    kind, cls, detail, children = structure
    if kind == "leaf":
        return next(leaves)
    if kind == "constant":
        return detail
    values = [next(leaves) if child is LEAF else _build(child, leaves) for child in children]
    return _BUILDERS[kind](cls, detail, values)


def _build_tuple(cls: Any, _: None, values: list[Any]) -> Any:
    # The constructor of a tuple written in Python takes whatever its author chose; those written in C take a sequence.
    return tuple.__new__(cls, values) if isinstance(cls.__new__, types.FunctionType) else cls.__new__(cls, values)


def _build_list(cls: Any, _: None, values: list[Any]) -> Any:
    if cls is list:
        return values
    built = list.__new__(cls)
    list.extend(built, values)
    return built


def _build_object(cls: Any, names: tuple[str, ...], values: list[Any]) -> Any:
    return _with_attributes(cls.__new__(cls), zip(names, values, strict=True))


def _build_mapping(cls: Any, detail: tuple[tuple[Any, ...], ...], values: list[Any]) -> Any:
    keys, names, mirrored = detail
    base: Any = collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict
    built, items = base.__new__(cls), dict(zip(keys, values, strict=False))
    for key, item in items.items():
        base.__setitem__(built, key, item)
    attributes = [*zip(names, values[len(keys) :], strict=True), *((key, items[key]) for key in mirrored)]
    return _with_attributes(built, attributes)


def _with_attributes(built: Any, attributes: Iterable[tuple[str, Any]]) -> Any:
    for name, value in attributes:
        if isinstance(getattr(type(built), name, None), types.MemberDescriptorType):
            object.__setattr__(built, name, value)
        else:
            vars(built)[name] = value
    return built


def _build_array(cls: Any, detail: tuple[str, tuple[int, ...], bytes], _: list[Any]) -> Any:
    dtype, shape, content = detail
    array = np.frombuffer(content, dtype).reshape(shape).copy()
    return array if cls is np.ndarray else array[()]


_BUILDERS: dict[str, Callable[[Any, Any, list[Any]], Any]] = {
    "tuple": _build_tuple,
    "list": _build_list,
    "dict": lambda _, keys, values: dict(zip(keys, values, strict=True)),
    "mapping": _build_mapping,
    "object": _build_object,
    "array": _build_array,
    "slice": lambda _, __, values: slice(*values),
    "set": lambda cls, members, _: cls(members),
    "float": lambda _, text, __: float(text),
    "complex": lambda _, text, __: complex(text),
    "opaque": lambda _, opaque, __: opaque.value,
}


def walk(structure: Structure, name: str = "") -> Iterator[tuple[str, Structure]]:
    """Every node, parents first, with the expression that reaches it from `name`: `cache.layers[1].keys`."""
    yield name, structure
    kind, cls, detail, children = structure
    if kind == "dict":
        suffixes = [f"[{key!r}]" for key in detail]
    elif kind == "mapping":
        keys, names, mirrored = detail
        suffixes = [f".{key}" if key in mirrored else f"[{key!r}]" for key in keys] + [f".{key}" for key in names]
    elif kind == "object" or (kind == "tuple" and hasattr(cls, "_fields")):
        suffixes = [f".{attribute}" for attribute in detail or cls._fields]
    else:
        suffixes = [f"[{index}]" for index in range(len(children))]
    for suffix, child in zip(suffixes, children, strict=True):
        yield from walk(child, name + suffix)


def leaf_names(structure: Structure, name: str = "") -> list[str]:
    """The expression that reaches each leaf from `name`, in the order of flattening."""
    return [path for path, node in walk(structure, name) if node.kind == "leaf"]
