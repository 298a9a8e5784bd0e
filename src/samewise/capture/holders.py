"""The mutable things of Python, each read and written as a dict, and the places in them."""

from __future__ import annotations

import array
import collections
import contextlib
import enum
import pickle
import random
import threading
from collections.abc import Callable, Collection, Container, Mapping
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from samewise.calls.trees import slots_of

Contents: TypeAlias = "dict[Any, Any]"


class Mark(enum.Enum):
    # The value of a key that is not there.
    ABSENT = enum.auto()
    # The key for all of a holder, and for the end of a list that is only appended to.
    WHOLE = enum.auto()
    END = enum.auto()


ABSENT, WHOLE, END = Mark.ABSENT, Mark.WHOLE, Mark.END
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# A larger container is data, such as a vocabulary.
MOST_MEMBERS = 4096

# How to get and to set the state of each kind of random generator.
_GENERATORS: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (lambda owner: owner.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.Generator: (
        lambda owner: owner.bit_generator.state,
        lambda owner, state: setattr(owner.bit_generator, "state", state),
    ),
}


def is_same(old: Any, new: Any) -> bool:
    """Whether no code could tell the two apart, except by `is`. As text, NaN equals itself and -0.0 is not 0.0."""
    if old is new:
        return True
    cls = type(old)
    if cls is not type(new):
        return False
    if cls is tuple:
        return len(old) == len(new) and all(map(is_same, old, new))
    return repr(old) == repr(new) if cls in (float, complex) else (cls in ATOMS or cls is frozenset) and old == new


class Holder:
    """Something mutable. `name` is the expression that reaches it, and `skipped` are keys that it does not read."""

    # Whether compiled code can stand in for a write to it.
    can_be_set = True

    def __init__(self, name: str, owner: Any) -> None:
        self.name, self.owner = name, owner
        self.skipped: Collection[Any] = ()

    @property
    def identity(self) -> tuple[int, type]:
        return id(self.owner), type(self)

    def get(self, key: Any) -> Any:
        raise NotImplementedError

    def set(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def name_of(self, key: Any) -> str:
        return self.name

    def read(self) -> Contents:
        contents = self._read()
        return {key: value for key, value in contents.items() if key not in self.skipped} if self.skipped else contents

    def _read(self) -> Contents:
        return {WHOLE: self.get(WHOLE)}

    def changes(self, before: Contents, after: Contents) -> Contents:
        """The new value of each key that has one, and ABSENT for each that is gone."""
        changes = {key: value for key, value in after.items() if not is_same(before.get(key, ABSENT), value)}
        return changes | {key: ABSENT for key in before if key not in after}

    def restore(self, contents: Contents) -> None:
        for key, value in self.changes(self.read(), contents).items():
            self.set(key, value)


class Items(Holder):
    """A dict. The methods of a subclass do not run. A change of order is a change to the whole."""

    def __init__(self, name: str, owner: Any) -> None:
        super().__init__(name, owner)
        self._base: Any = collections.OrderedDict if issubclass(type(owner), collections.OrderedDict) else dict

    def get(self, key: Any) -> Any:
        return dict.get(self.owner, key, ABSENT)

    def set(self, key: Any, value: Any) -> None:
        if key is WHOLE:
            for each in value:
                item = self.get(each)
                self._base.__delitem__(self.owner, each)
                self._base.__setitem__(self.owner, each, item)
        elif value is not ABSENT:
            self._base.__setitem__(self.owner, key, value)
        elif dict.__contains__(self.owner, key):
            self._base.__delitem__(self.owner, key)

    def name_of(self, key: Any) -> str:
        return self.name if key is WHOLE else f"{self.name}[{key!r}]"

    def _read(self) -> Contents:
        return self.owner.copy() if type(self.owner) is dict else dict(self._base.items(self.owner))

    def changes(self, before: Contents, after: Contents) -> Contents:
        changes = super().changes(before, after)
        order = list(after)
        is_in_order = order == ([key for key in {**before, **after} if key in after] if changes else list(before))
        return changes if is_in_order else changes | {WHOLE: tuple(order)}


class Attributes(Items):
    """The dict of an object's attributes, or of a module's parameters, buffers or children."""

    def name_of(self, key: Any) -> str:
        return self.name if key is WHOLE else f"{self.name}.{key}" if self.name else str(key)


class Globals(Attributes):
    """The `names` that a model's code mentions, among the globals of a file."""

    def __init__(self, name: str, owner: Any) -> None:
        super().__init__(name, owner)
        self.names: dict[str, None] = {}

    def _read(self) -> Contents:
        return {name: self.owner[name] for name in self.names if name in self.owner}

    changes = Holder.changes


class GlobalHooks(Items):
    """Hooks on every module, but for those by which PyTorch's own counters learn which layer is running."""

    def _read(self) -> Contents:
        hooks = super()._read().items()
        return {key: hook for key, hook in hooks if getattr(hook, "__module__", "") != "torch.utils.module_tracker"}


class _Named(Holder):
    def name_of(self, key: Any) -> str:
        return f"{self.name}.{key}" if self.name else str(key)

    def get(self, key: Any) -> Any:
        return self._read().get(key, ABSENT)


class Members(_Named):
    """The attributes of a class. Only those that are `mentioned` count as changed."""

    def __init__(self, name: str, owner: type, mentioned: Container[str]) -> None:
        super().__init__(name, owner)
        self._mentioned = mentioned

    def set(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            type.__setattr__(self.owner, key, value)
        elif key in vars(self.owner):
            type.__delattr__(self.owner, key)

    def _read(self) -> Contents:
        return dict(vars(self.owner))

    def changes(self, before: Contents, after: Contents) -> Contents:
        return {key: value for key, value in super().changes(before, after).items() if key in self._mentioned}


class Slots(_Named):
    def set(self, key: Any, value: Any) -> None:
        slot = slots_of(self.owner.__class__)[key]
        if value is not ABSENT:
            slot.__set__(self.owner, value)
        elif self.get(key) is not ABSENT:
            slot.__delete__(self.owner)

    def _read(self) -> Contents:
        contents = {}
        for name, slot in slots_of(self.owner.__class__).items():
            with contextlib.suppress(AttributeError):
                contents[name] = slot.__get__(self.owner)
        return contents


class ThreadLocal(_Named):
    def set(self, key: Any, value: Any) -> None:
        Items(self.name, vars(self.owner)).set(key, value)

    def _read(self) -> Contents:
        return dict(vars(self.owner))


class Class(Holder):
    """The class of an object, which a parametrization replaces."""

    can_be_set = False

    def get(self, key: Any) -> Any:
        return type(self.owner)

    def set(self, key: Any, value: Any) -> None:
        object.__setattr__(self.owner, "__class__", value)

    def name_of(self, key: Any) -> str:
        return f"the class of {self.name or 'the model'}"


class Cell(Holder):
    def get(self, key: Any) -> Any:
        try:
            return self.owner.cell_contents
        except ValueError:
            return ABSENT

    def set(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            self.owner.cell_contents = value
        elif self.get(key) is not ABSENT:
            del self.owner.cell_contents


class Variable(Holder):
    """A context variable. One that has been set cannot be made absent again."""

    can_be_set = False

    def get(self, key: Any) -> Any:
        try:
            return self.owner.get()
        except LookupError:
            return ABSENT

    def set(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            self.owner.set(value)


class Elements(Holder):
    """A list or a deque as a tuple, or a set as a frozen one."""

    def __init__(self, name: str, owner: Any) -> None:
        super().__init__(name, owner)
        self._base: Any = next(base for base in (list, collections.deque, set) if issubclass(type(owner), base))

    def get(self, key: Any) -> Any:
        return frozenset(self.owner) if self._base is set else tuple(self._base.__iter__(self.owner))

    def set(self, key: Any, value: Any) -> None:
        if key is not END:
            self._base.clear(self.owner)
        (set.update if self._base is set else self._base.extend)(self.owner, value)

    def _read(self) -> Contents:
        return {} if self.skipped else super()._read()


class ArrayBytes(Holder):
    """An array of NumPy's or Python's. Of one with over `most` bytes only a sample is read, and cannot be put back."""

    can_be_set = False

    def __init__(self, name: str, owner: Any, most: int = 1 << 24) -> None:
        super().__init__(name, owner)
        self._most = most

    def get(self, key: Any) -> Any:
        elements = self._elements()
        return (elements if elements.nbytes <= self._most else elements.flat[:: elements.size // 64 | 1]).tobytes()

    def set(self, key: Any, value: Any) -> None:
        elements = self._elements()
        if len(value) == elements.nbytes:
            elements[...] = np.frombuffer(value, elements.dtype).reshape(elements.shape)

    def _elements(self) -> np.ndarray[Any, Any]:
        return self.owner if type(self.owner) is np.ndarray else np.asarray(memoryview(self.owner))


class Definition(Holder):
    """The code and the defaults of a function, which a notebook replaces when it reloads a file."""

    can_be_set = False
    # The true code of each function that has been given other code for the length of a trace.
    set_aside: ClassVar[dict[FunctionType, CodeType]] = {}

    def get(self, key: Any) -> Any:
        return self.set_aside.get(self.owner, self.owner.__code__), self.owner.__defaults__

    def set(self, key: Any, value: Any) -> None:
        self.owner.__code__, self.owner.__defaults__ = value


class Answer(Holder):
    """What a function without arguments returns."""

    can_be_set = False

    def get(self, key: Any) -> Any:
        return self.owner()

    def set(self, key: Any, value: Any) -> None:
        """Nothing can put it back."""


class GeneratorState(Holder):
    can_be_set = False

    def get(self, key: Any) -> Any:
        return pickle.dumps(_GENERATORS[type(self.owner)][0](self.owner))

    def set(self, key: Any, value: Any) -> None:
        _GENERATORS[type(self.owner)][1](self.owner, pickle.loads(value))


_KINDS: Mapping[type, type[Holder]] = {
    dict: Items,
    **dict.fromkeys((list, collections.deque, set), Elements),
    **dict.fromkeys((bytearray, array.array), ArrayBytes),
    CellType: Cell,
    ContextVar: Variable,
    threading.local: ThreadLocal,
}


def container_of(value: Any, name: str) -> Holder | None:
    """The holder of what an object has besides its attributes."""
    # `isinstance` would ask for `__class__`, which wakes lazy proxies.
    cls = type(value)
    if cls in _GENERATORS:
        return GeneratorState(name, value)
    if cls is np.ndarray:
        return ArrayBytes(name, value) if value.dtype.kind in "biufc" else None
    return next((_KINDS[base](name, value) for base in cls.__mro__ if base in _KINDS), None)


def attributes_of(value: Any, name: str) -> list[Holder]:
    cls: Any = type(value)
    holders: list[Holder] = [Slots(name, value)] if slots_of(cls) else []
    with contextlib.suppress(AttributeError):
        if isinstance(attributes := object.__getattribute__(value, "__dict__"), dict):
            holders.append(Attributes(name, attributes))
    return holders


class Place(NamedTuple):
    """An attribute, an item, a variable, or all of a list. If it `is_guard`, carrying it makes no input of it."""

    holder: Holder
    key: Any
    is_guard: bool = False

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.holder.identity, self.key
