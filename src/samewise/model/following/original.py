"""What a live model calls, and how: the user may put the compiled model in the place of the `forward` that it runs."""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from samewise.calls.signatures import Invocation, Signature


class _Order(NamedTuple):
    """Marks a signature whose keywords come in another order than usual."""

    names: tuple[str, ...]


class Original:
    """The user's module or function. `forward` is what `model` had when it was compiled.

    `stand_in` gives the compiled model that the user holds. `running` are the threads that are now inside the model.
    `recording` are those that are making a variant of any model. A compiled model that they meet is traced through.
    """

    recording: ClassVar[list[int]] = []

    def __init__(self, model: Callable[..., Any], owner: object = None) -> None:
        named = getattr(model, "__self__", model) if owner is None else owner
        self.name = named.__name__ if inspect.isfunction(named) else type(named).__name__
        self.model, self.forward = model, model.forward if isinstance(model, torch.nn.Module) else model
        self.running: list[int] = []
        self.stand_in: Callable[[], object] = object
        try:
            parameters = list(inspect.signature(self.forward).parameters.values())
            self._named = {each.name for each in parameters if each.kind is not each.VAR_KEYWORD}
        except (TypeError, ValueError):
            self._named = set()
        # For each set of keywords the first order that came, which needs no mark in a signature.
        self._orders: dict[tuple[str, ...], tuple[str, ...]] = {}

    def twin(self) -> Original:
        twin = copy.copy(self)
        twin.running, twin._orders, twin.stand_in = [], dict(self._orders), object
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Original:
        """TorchScript cannot copy a function, which has no state, nor a method apart from its module."""
        forward, twin = self.forward, memo.setdefault(id(self), copy.copy(self))
        if isinstance(forward, torch.ScriptFunction):
            memo[id(forward)] = forward
        elif isinstance(forward, torch.ScriptMethod):
            owner = forward.owner if forward is self.model else self.model
            memo[id(forward)] = getattr(copy.deepcopy(owner, memo), forward.name)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin  # type: ignore[no-any-return]

    @property
    def module(self) -> torch.nn.Module | None:
        owner = getattr(self.model, "__self__", self.model)
        return owner if isinstance(owner, torch.nn.Module) else None

    @property
    def callable(self) -> Callable[..., Any]:
        """A module whose `forward` is the compiled model has run its hooks by the time that a call arrives."""
        is_replaced = (
            isinstance(self.model, torch.nn.Module) and vars(self.model).get("forward", self) is self.stand_in()
        )
        return self.forward if is_replaced else self.model

    @contextlib.contextmanager
    def entered(self, to_record: bool = False) -> Iterator[None]:
        lists = (self.running, self.recording) if to_record else (self.running,)
        for threads in lists:
            threads.append(threading.get_ident())
        try:
            yield
        finally:
            for threads in lists:
                threads.remove(threading.get_ident())

    def with_order(self, call: Invocation, kwargs: Mapping[str, Any]) -> Invocation:
        """`**kwargs` shows a model the order of those keywords that it has no parameter for."""
        order = tuple(kwargs)
        usual = self._orders.setdefault(call.signature[0].children[1].detail, order)
        if order == usual or self.loose(order) == self.loose(usual):
            return call
        return call.set_apart(_Order(order))

    def order_of(self, own: Signature) -> tuple[str, ...]:
        kinds: tuple[Any, ...] = own[1]
        marked = (kind.names for kind in kinds if isinstance(kind, _Order))
        names: tuple[str, ...] = own[0].children[1].detail
        return next(marked, self._orders.get(names, names))

    def loose(self, order: tuple[str, ...]) -> list[str]:
        """The keywords that go to `**kwargs`."""
        return [name for name in order if name not in self._named]
