"""Gives each call of a live model its signature."""

from __future__ import annotations

from typing import Any

import torch

from samewise.calls.arrays import torch_arrays
from samewise.calls.autocast import autocast_in_force
from samewise.calls.matching import Matcher, can_match
from samewise.calls.rooms import is_alone, room_of
from samewise.calls.signatures import Invocation, Kind, describe, kind_of_leaf
from samewise.calls.trees import Structure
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
        self._simple: set[Structure] = set()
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
            call = call._replace(signature=(structure, self._kinds(call.leaves)))
        if structure in self._simple:
            if len(call.leaves) >= _MANY_LEAVES:
                self._matchers = (Matcher(structure), *self._matchers)[:_MOST_MATCHERS]
        elif can_match(structure):
            self._simple = {structure, *(self._simple if len(self._simple) < _MOST_STRUCTURES else ())}
        elif (reduced := without_passengers(structure)) not in self._looked_at:
            return call._replace(signature=(reduced, call.signature[1]))
        return call

    def _matched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation | None:
        keywords = dict(sorted(kwargs.items()))
        for matcher in self._matchers:
            if (match := matcher.match(args, keywords)) is not None:
                leaves, containers = match
                if all(type(x) in _PLAIN_LEAVES or (type(x) is int and -(2**63) <= x < 2**63) for x in leaves):
                    signature = matcher.structure, self._kinds(leaves)
                    return Invocation(leaves, signature, torch_arrays(), given=(args, kwargs), containers=containers)
        return None

    def _kinds(self, leaves: Any) -> tuple[Kind, ...]:
        """A tensor that has room to grow is contiguous in eager, and so for a trace. Each is told if it is free."""
        kinds: list[Kind] = []
        may_grow = self.expects_rooms and not self._engine.has_gpus
        for position in range(len(leaves)):
            if may_grow and (room := room_of(leaves[position])) is not None:
                room.is_free = is_alone(leaves, position) and private.is_sole_owner(leaves[position])
                kinds.append(room.kind)
            else:
                kinds.append(kind_of_leaf(leaves[position]))
        return tuple(kinds)
