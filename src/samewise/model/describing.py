"""Gives each call of a live model its signature."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from samewise.calls.arrays import torch_arrays
from samewise.calls.autocast import autocast_in_force
from samewise.calls.matching import Matcher, can_match
from samewise.calls.rooms import Room, room_of
from samewise.calls.signatures import Invocation, Kind, describe, kind_of_leaf
from samewise.calls.trees import Hashed, Structure
from samewise.capture import is_autocast_on, private
from samewise.capture.passengers import without_passengers
from samewise.model.following.original import Original
from samewise.runtime.engine import Engine

# A call with fewer leaves than this is described as quickly as it is matched.
_MANY_LEAVES = 6
_MOST_MATCHERS, _MOST_STRUCTURES = 4, 32
_PLAIN_LEAVES = frozenset((torch.Tensor, torch.nn.Parameter, float))


class Describer:
    """Besides the arguments, a signature tells apart the settings of PyTorch that a trace depends on."""

    def __init__(self, original: Original, engine: Engine) -> None:
        self._original, self._engine = original, engine
        self._default_dtype = torch.get_default_dtype()
        self._is_deterministic = torch.are_deterministic_algorithms_enabled()
        # The structures of calls whose passengers the model needs.
        self._looked_at: set[Structure] = set()
        # Whether the model makes tensors that have room to grow.
        self.expects_rooms = False
        # Structures that have come before and could be matched, and matchers for the latest that have come again.
        self._simple: dict[Structure, Structure] = {}
        self._matchers: tuple[Matcher, ...] = ()

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        call = (self._matchers and self._matched(args, kwargs)) or self._described(args, kwargs)
        if len(kwargs) > 1:
            call = self._original.with_order(call, kwargs)
        if self._engine.has_gpus and torch.are_deterministic_algorithms_enabled() != self._is_deterministic:
            call = call.set_apart("the other setting of deterministic algorithms")
        if torch.get_default_dtype() is not self._default_dtype:
            call = call.set_apart(f"default {torch.get_default_dtype()}")
        return call.set_apart(autocast_in_force()) if is_autocast_on() else call

    def keep_passengers(self, own: Invocation) -> None:
        """From now on, calls like this one are described with theirs."""
        self._looked_at.add(own.signature[0])

    def _described(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        call = describe(args, kwargs)
        if call.given is None:
            return call
        structure = call.signature[0]
        if self.expects_rooms:
            kinds, free = self._kinds(call.leaves)
            call = call._replace(signature=(structure, kinds), free=free)
        if (first := self._simple.get(structure)) is not None:
            if len(call.leaves) >= _MANY_LEAVES:
                # The variants are listed under the first, and are found at once by one that has its very parts.
                self._matchers = (Matcher(Hashed(*first)), *self._matchers)[:_MOST_MATCHERS]
        elif can_match(structure):
            self._simple = {structure: structure, **(self._simple if len(self._simple) < _MOST_STRUCTURES else {})}
        elif (reduced := without_passengers(structure)) not in self._looked_at:
            return call._replace(signature=(reduced, call.signature[1]))
        return call

    def _matched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation | None:
        keywords = dict(sorted(kwargs.items()))
        for matcher in self._matchers:
            if (match := matcher.match(args, keywords)) is not None:
                leaves, containers = match
                others = [x for x in leaves if type(x) not in _PLAIN_LEAVES]
                if all(type(x) is int and -(2**63) <= x < 2**63 for x in others):
                    (kinds, free), given = self._kinds(leaves), (args, kwargs)
                    signature = matcher.structure, kinds
                    return Invocation(leaves, signature, torch_arrays(), given=given, containers=containers, free=free)
        return None

    def _kinds(self, leaves: Sequence[Any]) -> tuple[tuple[Kind, ...], dict[int, Room]]:
        """A tensor that has room to grow is contiguous in eager, and so for a trace. Also gives the free rooms."""
        if not self.expects_rooms or self._engine.has_gpus:
            return tuple(map(kind_of_leaf, leaves)), {}
        kinds: list[Kind] = []
        free, is_inference = {}, torch.is_inference_mode_enabled()
        for leaf, references in zip(leaves, list(map(sys.getrefcount, leaves)), strict=True):
            if (room := room_of(leaf)) is None:
                kinds.append(kind_of_leaf(leaf))
                continue
            kinds.append(room.layout.kind)
            if references <= _ALONE and room.layout.is_inference is is_inference and _is_as_new(leaf):
                free[id(leaf)] = room
        return tuple(kinds), free


def _is_as_new(tensor: torch.Tensor) -> bool:
    """Whether it can pass for the new tensor that eager would make. The one weak reference is its room's."""
    is_marked = tensor.requires_grad or tensor.grad is not None or vars(tensor) or type(tensor) is not torch.Tensor
    return not is_marked and weakref.getweakrefcount(tensor) == 1 and private.is_sole_owner(tensor)


def _references_of_one_alone() -> int:
    """To a leaf that only its container and the list of leaves have."""
    container = [object()]
    leaves = list(container)
    return next(map(sys.getrefcount, leaves))


_ALONE = _references_of_one_alone()
