"""Finds what a model can reach before it runs: its tensors, its functions, and its Python state."""

from __future__ import annotations

import collections
import functools
import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch

from samewise.calls.trees import flatten
from samewise.capture import private
from samewise.capture.bytecode import globals_in, names_in, texts_in
from samewise.capture.holders import (
    ATOMS,
    MOST_MEMBERS,
    WHOLE,
    Answer,
    Attributes,
    Class,
    Contents,
    Definition,
    Elements,
    GlobalHooks,
    Globals,
    Holder,
    Items,
    Members,
    Place,
    ThreadLocal,
    Variable,
    attributes_of,
    container_of,
)
from samewise.capture.memoised import MEMOISED
from samewise.capture.origins import is_installed, is_machinery
from samewise.capture.symbols import is_symbolic
from samewise.capture.torchscript.attributes import ScriptAttributes, WrapperAttributes
from samewise.system.collector import seldom_collected

# Python calls these without naming them.
_IMPLICIT_METHODS = (
    *("forward", "__call__", "__init__", "__post_init__", "__getitem__", "__setitem__", "__iter__", "__len__"),
    *("__getattr__", "__setattr__", "__enter__", "__exit__", "__contains__", "__missing__"),
)
# The parts of Python and PyTorch whose objects hold a user's settings or tensors.
_HOLDING_PACKAGES = ("argparse", "collections", "functools", "types", "torch.nn.", "torch.distributions.")
# Each of these is no more than the objects that it refers to.
_WRAPPERS: tuple[type, ...] = (
    staticmethod,
    classmethod,
    property,
    MappingProxyType,
    type({}.values()),
    type({}.items()),
    slice,
)


class Proxy:
    """Something that calls one of its originals whenever it is traced."""

    def _originals(self) -> tuple[object, ...]:
        raise NotImplementedError


class Survey:
    """A walk from the model through attributes, containers, closures and the names in its code.

    What is reached through the globals of an installed library is that library's own business, such as a registry that
    it fills on first use. Its functions and tensors are noted there, but its state is not among `holders`. The walk
    does not enter the `carried` places, whose values come with each call.
    """

    @seldom_collected()
    def __init__(self, model: object, carried: Iterable[Place] = ()) -> None:
        self.functions: list[FunctionType] = []
        self.modules: list[torch.nn.Module] = []
        self.tensors: list[torch.Tensor] = []
        # The names of the iterators that it can reach, whose state can be neither read nor put back.
        self.iterators: list[str] = []
        self.mentioned: set[str] = set(_IMPLICIT_METHODS)
        # Each with what it held, by its identity.
        self.holders: dict[tuple[int, type], tuple[Holder, Contents]] = {}
        self._foreign: dict[tuple[int, type], tuple[Holder, Contents]] = {}
        self._carried: dict[tuple[int, type], set[Any]] = {}
        for place in (each for each in carried if not each.is_guard):
            self._carried.setdefault(place.holder.identity, set()).add(place.key)
        self._seen: dict[int, tuple[object, str]] = {}
        self._shared: set[int] = set()
        self._watched: collections.deque[tuple[Any, str]] = collections.deque()
        self._unwatched: collections.deque[tuple[Any, str]] = collections.deque()
        self._unvisited_members: list[tuple[type, set[str]]] = []
        self._follow(model, "", True)
        for hooks in private.global_hooks():
            self._enter(GlobalHooks("the hooks of all modules", hooks), True)
        self._walk()

    def name_of(self, value: object) -> str | None:
        entry = self._seen.get(id(value))
        return entry and entry[1]

    def object_at(self, address: int) -> Any:
        """What it has reached with this `id`."""
        return self._seen[address][0]

    def has_one_way_to(self, value: object) -> bool:
        return id(value) not in self._shared

    def extend(self, root: object, name: str, is_watched: bool = True) -> None:
        self._follow(root, name, is_watched)
        self._walk()

    def _walk(self) -> None:
        """Breadth first, so that everything gets its shortest name."""
        while self._watched or self._unwatched:
            is_watched = bool(self._watched)
            value, name = (self._watched or self._unwatched).popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value, name
                self._visit(value, name, is_watched)
            else:
                self._shared.add(id(value))
            if not self._watched and not self._unwatched:
                self._visit_mentioned_members()

    def watch_answer(self, name: str, question: Callable[[], Any]) -> None:
        """For something that a run has asked, and that no walk could find."""
        self._note(Answer(name, question), True)

    def changes(self) -> Iterator[tuple[Place, Any]]:
        """The present value of everything that has changed since it was surveyed."""
        for holder, contents in self.holders.values():
            if contents or type(holder) not in (Items, Attributes) or holder.owner:
                for key, value in holder.changes(contents, holder.read()).items():
                    yield Place(holder, key), value

    def restore(self) -> None:
        for holder, contents in self.holders.values():
            if contents or type(holder) not in (Items, Attributes) or holder.owner:
                holder.restore(contents)

    def recall_escapes(self) -> None:
        """Takes the sizes and tensors of a traced run out of the libraries that have kept them."""
        for holder, contents in self._foreign.values():
            changes = holder.changes(contents, holder.read())
            if changes and flatten([*changes, *changes.values()], _is_of_a_trace)[0]:
                holder.restore(contents)

    def _follow(self, value: Any, name: str, is_watched: bool) -> None:
        if id(value) in self._seen:
            self._shared.add(id(value))
        elif type(value) not in ATOMS:
            (self._watched if is_watched else self._unwatched).append((value, name))

    def _note(self, holder: Holder, is_watched: bool) -> Contents:
        holder.skipped = self._carried.get(holder.identity, ())
        contents = holder.read()
        (self.holders if is_watched else self._foreign)[holder.identity] = holder, contents
        return contents

    def _enter(self, holder: Holder, is_watched: bool) -> None:
        contents = self._note(holder, is_watched)
        if type(holder) is Elements:
            self._enter_members(contents.get(WHOLE, ()), holder.name, is_watched)
        elif len(contents) <= MOST_MEMBERS:
            for key, member in contents.items():
                if type(member) not in ATOMS:
                    self._follow(member, holder.name_of(key), is_watched)

    def _enter_members(self, members: Any, name: str, is_watched: bool) -> None:
        for index, member in enumerate(members if len(members) <= MOST_MEMBERS else ()):
            if type(member) not in ATOMS:
                self._follow(member, f"{name}[{index}]", is_watched)

    def _visit(self, value: Any, name: str, is_watched: bool) -> None:
        # `isinstance` would ask for `__class__`, which wakes lazy proxies.
        cls = type(value)
        if cls in (dict, collections.OrderedDict):
            self._enter(Items(name, value), is_watched)
        elif issubclass(cls, torch.Tensor):
            self.tensors.append(value)
            self._enter(Attributes(name, vars(value)), is_watched)
        elif cls is FunctionType:
            self._visit_function(value, is_watched)
        elif cls is MethodType:
            self._follow(value.__self__, name, is_watched)
            self._follow(value.__func__, name, is_watched)
        elif cls is BuiltinMethodType:
            self._follow(value.__self__, name, is_watched)
        elif cls is functools.partial:
            self._enter_members((value.func, *value.args, value.keywords), name, is_watched)
        elif issubclass(cls, Proxy):
            for original in value._originals():
                self._follow(original, name, is_watched)
        elif cls is MEMOISED:
            self._follow(value.__wrapped__, name, is_watched)
        elif cls is weakref.ref:
            self._follow(value(), name, is_watched)
        elif cls in _WRAPPERS:
            self._enter_members(gc.get_referents(value), name, is_watched)
        elif issubclass(cls, type):
            self._visit_class(value)
        elif cls is torch.ScriptMethod:
            self._follow(value.owner, name.rpartition(".")[0], is_watched)
        elif issubclass(cls, torch.ScriptObject):
            self._visit_script(ScriptAttributes(name, value))
        elif not issubclass(cls, ModuleType):
            self._visit_object(value, name, is_watched)

    def _visit_object(self, value: Any, name: str, is_watched: bool) -> None:
        cls = type(value)
        if issubclass(cls, tuple | frozenset):
            self._enter_members(value, name, is_watched)
        elif (container := container_of(value, name)) is not None:
            self._enter(container, is_watched or type(container) is Variable)
            if type(container) is ThreadLocal:
                return
        if issubclass(cls, torch.nn.Module):
            self._visit_module(value, name)
            is_watched = True
        elif not _is_models(cls) and not str(cls.__module__).startswith(_HOLDING_PACKAGES):
            if is_watched and hasattr(cls, "__next__") and not hasattr(cls, "fileno"):
                self.iterators.append(name)
            return
        is_script = issubclass(cls, torch.jit.ScriptModule)
        for holder in [WrapperAttributes(name, vars(value))] if is_script else attributes_of(value, name):
            if holder.identity not in self.holders:
                self._enter(holder, is_watched)
        self._note(Class(name, value), is_watched)
        self._follow(cls, name, False)

    def _visit_module(self, module: torch.nn.Module, name: str) -> None:
        self.modules.append(module)
        for unused in private.hooks_outside_forward(module):
            self._seen[id(unused)] = unused, name
        for members in private.own_tensors_and_children(module):
            if isinstance(members, dict):
                self._seen[id(members)] = members, name
                self._enter(Attributes(name, members), True)
        if isinstance(module, torch.jit.ScriptModule):
            self._follow(private.script_object_of(module), name, True)
            for key, child in module.named_children():
                self._follow(child, f"{name}.{key}".lstrip("."), True)

    def _visit_script(self, holder: ScriptAttributes) -> None:
        if holder.identity not in self.holders:
            for member, name in holder.members(self._note(holder, True)):
                self._follow(member, name, True)

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__[1:]:
            self._follow(base, base.__name__, False)
        if _is_models(cls):
            self._unvisited_members.append((cls, set(vars(cls))))
        if _is_models(cls) or (issubclass(cls, torch.nn.Module) and cls is not torch.nn.Module):
            self._note(Members(cls.__name__, cls, self.mentioned), True)

    def _visit_mentioned_members(self) -> None:
        """A class has many methods that inference never calls. Those that some code names are the ones to visit."""
        for cls, unvisited in self._unvisited_members:
            if mentioned := unvisited & self.mentioned:
                unvisited -= mentioned
                members, is_users = self.holders[id(cls), Members][1], not is_installed(_file_of(cls.__module__))
                for key in sorted(mentioned & members.keys()):
                    if key != "__init__" or not issubclass(cls, torch.nn.Module):
                        self._follow(members[key], f"{cls.__name__}.{key}", is_users)

    def _visit_function(self, function: FunctionType, is_watched: bool) -> None:
        code = function.__code__
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(cell, variable, is_watched)
        if is_machinery(code.co_filename):
            return
        self.functions.append(function)
        names, is_users = sorted(names_in(code)), not is_installed(code.co_filename)
        self.mentioned.update(names)
        if is_users:
            self.mentioned.update(texts_in(code))  # For `getattr`.
            self._enter(Attributes(function.__name__, vars(function)), True)
            self._note(Definition(function.__name__, function), True)
            if "environ" in names or "getenv" in names:
                self._follow(vars(os.environ).get("_data"), "os.environ", True)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._enter_members(defaults, function.__name__, is_users)
        # A script's variable `size` is nothing to a model that calls `x.size()`.
        self._enter_globals(function.__globals__, "", sorted(globals_in(code)) if is_users else names, is_users)
        self._enter_modules(function, names)

    def _enter_modules(self, function: FunctionType, names: list[str]) -> None:
        """The modules of Python that a function names, imports or closes over, and those that it names in them."""
        cells = (container_of(cell, "") for cell in function.__closure__ or ())
        found = [cell.get(WHOLE) for cell in cells if cell is not None]
        found += [function.__globals__.get(name, sys.modules.get(name)) for name in names]
        entered = set()
        for module in found:
            if type(module) is ModuleType and module not in entered:
                entered.add(module)
                if not is_machinery(file := _file_of(module.__name__)) and not module.__name__.startswith("numpy"):
                    self._enter_globals(vars(module), module.__name__, names, not is_installed(file))
                    found += [vars(module).get(name) for name in names]

    def _enter_globals(self, scope: dict[str, Any], name: str, names: list[str], is_watched: bool) -> None:
        table = self.holders if is_watched else self._foreign
        holder, contents = table.setdefault((id(scope), Globals), (Globals(name, scope), {}))
        assert isinstance(holder, Globals)
        holder.skipped = self._carried.get(holder.identity, ())
        for key in names:
            if key not in holder.names and key not in holder.skipped:
                holder.names[key] = None
                if key in scope:
                    contents[key] = scope[key]
                    self._follow(scope[key], holder.name_of(key), is_watched)


def _is_of_a_trace(value: object) -> bool:
    return is_symbolic(value) or (issubclass(type(value), torch.Tensor) and torch.is_inference(value))  # type: ignore[arg-type]


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or (
        "<frozen >" if module.partition(".")[0] in sys.stdlib_module_names else ""
    )


def _is_models(cls: type) -> bool:
    """Whether a class may be part of a model, rather than of PyTorch, NumPy or Python."""
    module = cls.__module__
    return isinstance(module, str) and not module.startswith("numpy") and not is_machinery(_file_of(module))
