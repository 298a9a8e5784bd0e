"""Lets variants share their prefix: after a failed guard on data, the next one goes on from what is already computed.

Variants are optimised apart, so they are matched by meaning. Two tensors are equal in one call if each is the same
result of the same steps. Whatever one variant has fused away, the other computes again from the nearest such tensors.
"""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from samewise.calls.arrays import NUMPY, kind_of
from samewise.compiler.build import Executable
from samewise.compiler.segments import Segment
from samewise.ir.elements import Tensor
from samewise.ir.graph import DataCheck, Definition, Failure, Node
from samewise.ir.trace import Trace
from samewise.runtime.device import Device, Places, Runner

Schedule: TypeAlias = list[tuple[Segment, Runner]]


@dataclass
class SharedPrefix:
    """What one call has done so far. `runs` has each program that was tried, and how many of its segments ran."""

    runs: dict[Schedules, int] = field(default_factory=dict)
    tensors: dict[Hashable, Any] = field(default_factory=dict)
    checks: set[Hashable] = field(default_factory=set)
    fallbacks: dict[bytes, list[Any]] = field(default_factory=dict)


class Schedules:
    """The segments of one program, with their runners: for a `whole` call, and for one that others have begun."""

    def __init__(
        self, executable: Executable, device: Device, prefixes: Callable[[], Sequence[bytes]], lock: threading.RLock
    ) -> None:
        self._executable, self._device, self._prefixes, self._lock = executable, device, prefixes, lock
        # The tensors that other programs want of this one, and those programs that this one has asked.
        self._kept: set[Tensor] = set()
        self._asked: weakref.WeakKeyDictionary[Schedules, set[int]] = weakref.WeakKeyDictionary()
        self.whole = self._schedule(executable.nodes)
        # By the tensors and checks that a call has from other programs.
        self._resumed: dict[frozenset[Any], Schedule] = {}

    def resume(self, prefix: SharedPrefix, places: Places) -> Schedule:
        """What is left to run. The tensors that the call has already are added to `places`."""
        if not prefix.runs:
            return self.whole
        for other, count in prefix.runs.items():
            if count not in self._asked.get(other, ()):
                self._ask_to_keep(other, count)
        found = {each: prefix.tensors[name] for each, name in self._names.items() if name in prefix.tensors}
        places.update(found)
        known = frozenset([*found, *(check for check, name in self._names.items() if name in prefix.checks)])
        if (schedule := self._resumed.get(known)) is None:
            with self._lock:
                schedule = self._resumed[known] = self._schedule(self._remaining(known)) if known else self.whole
        return schedule

    def note(self, prefix: SharedPrefix, segment: Segment, places: Places) -> None:
        """Tells the programs that may follow that one more segment has run."""
        names = self._names
        prefix.runs[self] = prefix.runs.get(self, 0) + 1
        prefix.tensors.update({names[tensor]: places[tensor] for tensor in segment.live_out if tensor in names})
        prefix.checks.update(names[check] for check in segment.checks if check in names)

    @cached_property
    def _names(self) -> dict[Any, Hashable]:
        graph = self._executable.graph
        return _names_of(self._executable.nodes, graph.meanings, graph.orders, self._prefixes())

    def _schedule(self, nodes: Sequence[Node]) -> Schedule:
        segments = self._executable.segments(nodes, self._kept)
        return [(segment, self._device.runner(segment, self._executable)) for segment in segments]

    def _remaining(self, known: frozenset[Any]) -> list[Node]:
        passed = {each for each in known if isinstance(each, DataCheck)}
        return _remaining(self._executable.nodes, self._executable.graph.escaping, known, passed)

    def _ask_to_keep(self, other: Schedules, count: int) -> None:
        """From the next call on, what the first `count` segments of `other` compute for us outlives them."""
        with self._lock:
            done = [each for segment, _ in other.whole[:count] for n in segment.nodes for each in (n, *n.outputs)]
            theirs = {other._names[each]: each for each in done if each in other._names}
            common = frozenset(each for each, name in self._names.items() if name in theirs)
            used = {*self._executable.graph.escaping, *(t for node in self._remaining(common) for t in node.inputs)}
            wanted = {each for tensor in used & common if isinstance(each := theirs[self._names[tensor]], Tensor)}
            if not wanted <= other._kept:
                other._kept |= wanted
                other.whole, other._resumed = other._schedule(other._executable.nodes), {}
            self._asked.setdefault(other, set()).add(count)


def prefix_names(trace: Trace, weights: Sequence[Any], fixed: Collection[int]) -> list[bytes]:
    """For each step, a name for the trace up to there. `fixed` are the call's leaves that are not among its inputs."""
    identities = {}
    for weight, tensor in zip(trace.weights, weights, strict=True):
        arrays, dtype = kind_of(tensor), weight.example.dtype
        place = arrays.address(tensor), arrays.strides(tensor)
        contents = NUMPY.adopt(tensor, dtype).tobytes() if weight.literal else place  # type: ignore[arg-type]
        identities[weight.example.slot] = dtype, tuple(tensor.shape), contents
    names, state = [], hashlib.blake2b(repr(sorted(fixed)).encode(), digest_size=16)
    for step in trace.steps:
        used = [identities.get(slot) for slot in step.reads]
        dtypes = [getattr(result, "dtype", None) for result in step.results]
        state.update(repr((step.operator, step.arguments, step.keywords, step.raised, used, dtypes)).encode())
        names.append(state.digest())
    return names


def _remaining(
    nodes: Sequence[Node], escaping: Collection[Tensor], known: Collection[Tensor], passed: Collection[DataCheck]
) -> list[Node]:
    """The nodes that must still run, given the tensors that are `known` and the checks that have `passed`."""

    def needed_without(skipped: Collection[Node]) -> list[Node]:
        needed, kept = set(escaping), []
        for node in reversed(nodes):
            if isinstance(node, Definition):
                is_needed = any(tensor in needed and tensor not in known for tensor in node.outputs)
            else:
                is_needed = node not in skipped
            if is_needed:
                needed.update(node.inputs)
                kept.append(node)
        return kept[::-1]

    # An assumption vouches for one way of computing, so it is made again wherever the work is.
    redone = {origin for node in needed_without(passed) if isinstance(node, Definition) for origin in node.origins}
    return needed_without({c for c in passed if c.reason.failure is Failure.CHECK or c.reason.origin not in redone})


def _names_of(
    nodes: Sequence[Node],
    meanings: Mapping[Tensor, tuple[int, int]],
    orders: Mapping[Tensor, tuple[int, ...]],
    prefixes: Sequence[bytes],
) -> dict[Any, Hashable]:
    """Names, which hold across variants, for the tensors that the nodes define and for their checks on data."""
    names: dict[Any, Hashable] = {}
    for node in nodes:
        if isinstance(node, DataCheck) and node.reason.step < len(prefixes):
            names[node] = prefixes[node.reason.step], node.reason.failure, node.reason.message
        for tensor in node.outputs if isinstance(node, Definition) else ():
            if tensor in meanings:
                step, slot = meanings[tensor]
                names[tensor] = prefixes[step], slot, tensor.dtype, orders.get(tensor)
    return names
