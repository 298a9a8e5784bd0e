"""Lets variants share their prefix: after a failed guard on data, the next one goes on from what is already computed.

Variants are optimised apart, so they are matched by meaning. Two tensors are equal in one call if each is the same
result of the same steps. Whatever one variant has fused away, the other computes again from the nearest such tensors.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from samewise.calls.arrays import NUMPY, kind_of
from samewise.ir.elements import Tensor
from samewise.ir.graph import DataCheck, Definition, Failure, Node
from samewise.ir.trace import Trace
from samewise.operators.lowering import slots_in


@dataclass
class SharedPrefix:
    """What one call has done so far. `runs` has each program that was tried, and how many of its segments ran."""

    runs: dict[Any, int] = field(default_factory=dict)
    tensors: dict[Hashable, Any] = field(default_factory=dict)
    checks: set[Hashable] = field(default_factory=set)
    # An operator in PyTorch may be random, and must not draw again until some variant likes the result.
    fallbacks: dict[Hashable, list[Any]] = field(default_factory=dict)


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
        used = [identities.get(slot) for slot in slots_in((step.arguments, step.keywords))]
        dtypes = [getattr(result, "dtype", None) for result in step.results]
        state.update(repr((step.operator, step.arguments, step.keywords, step.raised, used, dtypes)).encode())
        names.append(state.digest())
    return names


def remaining(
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


def names_of(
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
