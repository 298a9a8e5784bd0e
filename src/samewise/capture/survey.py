"""Finds what a model can reach before it runs: the names of its tensors, its functions, and its Python state."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from samewise.capture import private
from samewise.capture.bytecode import names_in
from samewise.capture.origins import is_installed, is_machinery

ABSENT = object()

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# A larger container is data, such as a vocabulary. It is watched, but its members are not visited.
_MOST_MEMBERS = 4096
# Python calls these without naming them.
_IMPLICIT_METHODS = ("forward", "__call__", "__init__", "__post_init__", "__getitem__", "__iter__", "__len__")
# How to get and to set the state of each kind of random generator.
_GENERATORS: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (lambda owner: owner.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.Generator: (
        lambda owner: owner.bit_generator.state,
        lambda owner, state: setattr(owner.bit_generator, "state", state),
    ),
}


@dataclass(frozen=True)
class Place:
    """Something mutable, and what it held. `keys` limits a namespace to the names that the model's code mentions."""

    name: str
    owner: Any
    is_namespace: bool = False
    keys: tuple[str, ...] | None = None

    def read(self) -> dict[Any, Any]:
        owner = self.owner
        if self.keys is not None:
            scope = vars(owner) if isinstance(owner, type) else owner
            return {key: scope[key] for key in self.keys if key in scope}
        if isinstance(owner, dict):
            return dict(dict.items(owner)) if type(owner) is dict else dict(owner.items())
        if isinstance(owner, CellType):
            with contextlib.suppress(ValueError):
                return {None: owner.cell_contents}
            return {}
        if isinstance(owner, np.ndarray):
            return {None: owner.tobytes()}
        if type(owner) in _GENERATORS:
            return {None: pickle.dumps(_GENERATORS[type(owner)][0](owner))}
        return {member: member for member in owner} if isinstance(owner, set) else dict(enumerate(owner))

    def write(self, contents: dict[Any, Any]) -> None:
        owner = self.owner
        if isinstance(owner, CellType):
            if contents:
                owner.cell_contents = contents[None]
            else:
                del owner.cell_contents
        elif isinstance(owner, np.ndarray):
            owner[...] = np.frombuffer(contents[None], owner.dtype).reshape(owner.shape)
        elif type(owner) in _GENERATORS:
            _GENERATORS[type(owner)][1](owner, pickle.loads(contents[None]))
        elif isinstance(owner, dict | type):
            remove, put = (delattr, setattr) if isinstance(owner, type) else (operator.delitem, operator.setitem)
            for key, value in changes_between(self.read(), contents).items():
                if value is ABSENT:
                    remove(self.owner, key)
                else:
                    put(self.owner, key, value)
        else:
            owner.clear()
            (owner.update if isinstance(owner, set) else owner.extend)(contents.values())

    def name_of(self, key: Any) -> str:
        if self.is_namespace:
            return f"{self.name}.{key}" if self.name else str(key)
        is_whole = isinstance(self.owner, (CellType, set, np.ndarray, *_GENERATORS))
        return self.name if is_whole else f"{self.name}[{key!r}]"


def changes_between(before: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, Any]:
    """The new value of each key that has one, and ABSENT for each that is gone."""
    changes = {key: value for key, value in after.items() if not _is_unchanged(before.get(key, ABSENT), value)}
    return changes | {key: ABSENT for key in before if key not in after}


def _is_unchanged(old: Any, new: Any) -> bool:
    return old is new or (type(old) is bytes and type(new) is bytes and old == new)


class Survey:
    """A walk from the model through attributes, containers, closures and the names in its code.

    What is reached through the globals of an installed library is that library's own business, such as a registry that
    it fills on first use. Its functions are noted there, but its state is not watched.
    """

    def __init__(self, model: object) -> None:
        self.functions: list[FunctionType] = []
        self.modules: list[torch.nn.Module] = []
        self._places: list[tuple[Place, dict[Any, Any]]] = []
        self._seen: dict[int, tuple[object, str]] = {}
        self._watched: collections.deque[tuple[Any, str]] = collections.deque()
        self._unwatched: collections.deque[tuple[Any, str]] = collections.deque()
        self._mentioned: set[str] = set(_IMPLICIT_METHODS)
        self._unvisited_members: list[tuple[type, set[str]]] = []
        self.extend(model, "")

    def name_of(self, value: object) -> str | None:
        entry = self._seen.get(id(value))
        return entry and entry[1]

    def extend(self, root: object, name: str) -> None:
        """Walks breadth first, so that everything gets its shortest name."""
        self._watched.append((root, name))
        while self._watched or self._unwatched:
            is_watched = bool(self._watched)
            value, name = (self._watched or self._unwatched).popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value, name
                self._visit(value, name, is_watched)
            if not self._watched and not self._unwatched:
                self._visit_mentioned_members()

    def changes(self) -> Iterator[tuple[str, Any]]:
        """The name and the present value of everything that has changed since it was surveyed."""
        for place, contents in self._places:
            if contents or place.keys is not None or not isinstance(place.owner, dict) or place.owner:
                for key, value in changes_between(contents, place.read()).items():
                    yield place.name_of(key), value

    def restore(self) -> None:
        for place, contents in self._places:
            is_still_empty = not contents and isinstance(place.owner, dict) and not place.owner
            if not is_still_empty and changes_between(contents, place.read()):
                place.write(contents)

    def _follow(self, value: Any, name: str, is_watched: bool) -> None:
        if type(value) not in _ATOMS and id(value) not in self._seen:
            (self._watched if is_watched else self._unwatched).append((value, name))

    def _enter(self, place: Place, is_watched: bool) -> None:
        contents = place.read()
        if is_watched:
            self._places.append((place, contents))
        if len(contents) <= _MOST_MEMBERS:
            for key, member in contents.items():
                if type(member) not in _ATOMS:
                    self._follow(member, place.name_of(key), is_watched)

    def _visit(self, value: Any, name: str, is_watched: bool) -> None:
        # `isinstance` would ask for `__class__`, which wakes lazy proxies.
        cls = type(value)
        if cls in (dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque, *_GENERATORS):
            self._enter(Place(name, value), is_watched)
        elif issubclass(cls, torch.Tensor):
            return
        elif issubclass(cls, tuple):
            self._enter_tuple(value, name, is_watched)
        elif cls is np.ndarray:
            if is_watched and value.size <= _MOST_MEMBERS and value.dtype.kind in "biufc":
                self._enter(Place(name, value), is_watched)
        elif cls is FunctionType:
            self._visit_function(value, is_watched)
        elif cls is MethodType:
            self._follow(value.__self__, name, is_watched)
            self._follow(value.__func__, name, is_watched)
        elif cls is functools.partial:
            self._enter_tuple((value.func, *value.args, *value.keywords.values()), name, is_watched)
        elif cls in (staticmethod, classmethod, property):
            self._follow(value.fget if cls is property else value.__func__, name, is_watched)
        elif issubclass(cls, type):
            self._visit_class(value)
        elif cls is torch.ScriptFunction:
            self._follow(private.python_behind(value), name, is_watched)
        elif issubclass(cls, torch.nn.Module | SimpleNamespace) or _is_models(cls):
            self._visit_instance(value, name, is_watched)

    def _enter_tuple(self, members: tuple[Any, ...], name: str, is_watched: bool) -> None:
        for index, member in enumerate(members[:_MOST_MEMBERS]):
            self._follow(member, f"{name}[{index}]", is_watched)

    def _visit_instance(self, value: Any, name: str, is_watched: bool) -> None:
        if isinstance(value, ModuleType) or not hasattr(value, "__dict__"):
            return
        if isinstance(value, torch.nn.Module):
            self.modules.append(value)
            is_watched = True
            for members in private.own_tensors_and_children(value):
                if isinstance(members, dict):
                    self._seen[id(members)] = members, name
                    self._enter(Place(name, members, is_namespace=True), is_watched)
        self._enter(Place(name, vars(value), is_namespace=True), is_watched)
        self._follow(type(value), name, False)

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__[1:]:
            self._follow(base, base.__name__, False)
        if _is_models(cls):
            self._unvisited_members.append((cls, set(vars(cls))))

    def _visit_mentioned_members(self) -> None:
        """A class has many methods that inference never calls. Those that some code names are the ones to visit."""
        for cls, unvisited in self._unvisited_members:
            if mentioned := unvisited & self._mentioned:
                unvisited -= mentioned
                keys = tuple(sorted(key for key in mentioned if key != "__init__" or not _is_module(cls)))
                self._enter(Place(cls.__name__, cls, True, keys), not is_installed(_file_of(cls.__module__)))

    def _visit_function(self, function: FunctionType, is_watched: bool) -> None:
        code = function.__code__
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell, variable
                self._enter(Place(variable, cell), is_watched)
        if is_machinery(code.co_filename):
            return
        self.functions.append(function)
        names = tuple(sorted(names_in(code)))
        self._mentioned.update(names)
        is_users = not is_installed(code.co_filename)
        self._enter_tuple(function.__defaults__ or (), function.__name__, is_users)
        self._enter(Place("", function.__globals__, True, names), is_users)
        for name in names:
            module = function.__globals__.get(name)
            if type(module) is ModuleType and not is_machinery(file := _file_of(module.__name__)):
                self._enter(Place(name, vars(module), True, names), not is_installed(file))


def _is_module(cls: type) -> bool:
    return issubclass(cls, torch.nn.Module)


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or (
        "<frozen >" if module.partition(".")[0] in sys.stdlib_module_names else ""
    )


def _is_models(cls: type) -> bool:
    """Whether a class may be part of a model, rather than of PyTorch, NumPy or Python."""
    module = cls.__module__
    return isinstance(module, str) and not module.startswith("numpy") and not is_machinery(_file_of(module))
