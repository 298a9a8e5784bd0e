"""The start of a call: gives the program's symbols and externals what the leaves say."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from samewise.calls.arrays import kind_of, span_of
from samewise.ir.graph import External, Graph
from samewise.runtime.device import Places, Values


def bind(graph: Graph, leaves: Sequence[Any]) -> tuple[Values, Places]:
    """`leaves` are the call's, then the trace's weights."""
    values: Values = {}
    places: Places = {}
    # Plain loops, since `zip` and `update` cost more than all the rest for the few sizes of a call.
    for position, argument in enumerate(graph.arguments):
        if argument.value is None:
            shape = leaves[position].shape
            for axis, size in enumerate(argument.shape):
                values[size] = shape[axis]
        else:
            values[argument.value] = leaves[position]
    for external in graph.externals:
        position = external.positions[0]
        leaf = _bind_flat(graph, external, leaves, values) if external.flat else leaves[position]
        places[external.tensor] = kind_of(leaf).as_real(leaf) if graph.dtypes[position].is_complex else leaf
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
