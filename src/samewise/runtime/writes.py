"""Writes to the caller's tensors and to the model's buffers. A call that fails leaves them as they were."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from samewise.calls.arrays import NUMPY, kind_of
from samewise.compiler.device import Backend
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Graph, Overwrite
from samewise.runtime.device import Places, Values


class Writes:
    """Those of an optimised graph. Most are copied in at the end; an `Overwrite` is made at once, and can be undone."""

    def __init__(self, graph: Graph, device: Backend) -> None:
        self._device, self._aliases = device, graph.aliases
        self._overwrites = [node for node in graph.nodes if isinstance(node, Overwrite)]
        self._targets = list(dict.fromkeys(self._aliases.values()))
        self._positions = [position for external, _ in graph.writes for position in external.positions]
        self._copies = [(external.tensor, new) for external, new in graph.writes if new not in self._aliases]

    def begin(self, values: Values, places: Places) -> None:
        """A read-only array is an error only if the call gets to its end, so until then a copy stands in for it."""
        for target in self._targets:
            if isinstance(places[target], np.ndarray) and not places[target].flags.writeable:
                places[target] = _memory_of(places[target], target, Evaluator(values)).copy()
        for alias, target in self._aliases.items():
            places[alias] = places[target]

    def undo(self, values: Values, places: Places) -> None:
        value = Evaluator(values)
        for node in reversed(self._overwrites):
            if node.positions in places and node.previous in places:
                positions, previous = (_memory_of(places[log], log, value) for log in (node.positions, node.previous))
                are_written = positions >= 0
                _memory_of(places[node.target], node.target, value)[positions[are_written]] = previous[are_written]

    def require_writable(self, leaves: Sequence[Any]) -> None:
        for position in self._positions:
            kind_of(leaves[position]).will_write(leaves[position])

    def commit(self, leaves: Sequence[Any], places: Places) -> None:
        for target, new in self._copies:
            self._device.write(places[target], places[new])
        for position in self._positions:
            kind_of(leaves[position]).has_written(leaves[position])


def _memory_of(array: Any, tensor: Tensor, value: Evaluator) -> np.ndarray[Any, Any]:
    """The elements of a tensor that starts where the array does, with one axis. It is valid while the array lives."""
    size, address = value(tensor.size) * tensor.dtype.itemsize, kind_of(array).address(array)
    if not size:
        return NUMPY.empty((0,), tensor.dtype)  # type: ignore[no-any-return]
    return np.frombuffer((ctypes.c_char * size).from_address(address), tensor.dtype.numpy)
