"""The start of a call: gives the program's symbols and externals what the leaves say."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from samewise.calls.arrays import kind_of, span_of
from samewise.ir.graph import External, Graph
from samewise.runtime.device import Places, Values


def bind(graph: Graph, leaves: Sequence[Any]) -> tuple[Values, Places]:
    """For a graph that is bound just once."""
    return Arguments(graph).bind(leaves)


class Arguments:
    """Those of one graph, in flat lists: after large kernels, each object that a call reads is a cache miss."""

    def __init__(self, graph: Graph) -> None:
        self._graph, numbered = graph, list(enumerate(graph.arguments))
        self._tensors = [k for k, argument in numbered if argument.value is None]
        self._sizes = [size for _, argument in numbered for size in argument.shape]
        self._numbers = [(argument.value, k) for k, argument in numbered if argument.value is not None]
        self._plain = [(each.tensor, each.positions[0]) for each in graph.externals if not each.flat]
        self._flat = [each for each in graph.externals if each.flat]
        self._complex = [each.tensor for each in graph.externals if graph.dtypes[each.positions[0]].is_complex]

    def bind(self, leaves: Sequence[Any]) -> tuple[Values, Places]:
        """`leaves` are the call's, then the trace's weights."""
        extents: list[int] = []
        for position in self._tensors:
            extents += leaves[position].shape
        values: Values = dict(zip(self._sizes, extents))  # noqa: B905 (a keyword would double its time)
        for number, position in self._numbers:
            values[number] = leaves[position]
        places: Places = {}
        for tensor, position in self._plain:
            places[tensor] = leaves[position]
        for external in self._flat:
            places[external.tensor] = _bind_flat(self._graph, external, leaves, values)
        for tensor in self._complex:
            places[tensor] = kind_of(places[tensor]).as_real(places[tensor])
        return values, places


def _bind_flat(graph: Graph, external: External, leaves: Sequence[Any], values: Values) -> Any:
    """Gives values to the strides and offsets of the leaves in one memory, and returns the leaf at its start."""
    members = [leaves[position] for position in external.positions]
    size, arrays = members[0].itemsize, kind_of(members[0])
    first = min((leaf for leaf in members if 0 not in leaf.shape), key=arrays.address, default=members[0])
    start, span = arrays.address(first), 0
    for position, leaf in zip(external.positions, members, strict=True):
        argument, strides = graph.arguments[position], arrays.strides(leaf)
        values.update(zip(argument.strides, strides, strict=True))
        offset = values[argument.offset] = 0 if 0 in leaf.shape else (arrays.address(leaf) - start) // size
        span = max(span, offset + span_of(leaf.shape, strides))
    values[external.tensor.shape[0]] = span
    return first
