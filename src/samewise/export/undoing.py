"""Takes back the writes that a call has made in place, if it fails later."""

from __future__ import annotations

from collections.abc import Mapping

from samewise.codegen.builder import Register, Variable
from samewise.codegen.instructions import stored_kind
from samewise.codegen.words import Words
from samewise.compiler.planner.format import NONE
from samewise.export.native import Routine
from samewise.ir.elements import Tensor
from samewise.ir.graph import Graph, Overwrite


class UndoLog:
    """A failure can come from anywhere in the function, so all that undoing needs is in variables."""

    def __init__(self, f: Routine, graph: Graph) -> None:
        self._f, self._nodes = f, [node for node in graph.nodes if isinstance(node, Overwrite)]
        self._targets = {node.target: f.variable(f.null) for node in self._nodes}
        self._counts = {node.positions: f.variable(0) for node in self._nodes}

    def bind(self, places: dict[Tensor, Register]) -> None:
        """Given the places of the externals, adds those of their new contents."""
        for node in self._nodes:
            places[node.output] = places[node.target]
            self._targets[node.target].set(places[node.target])

    def start(self, positions: Tensor, memory: Register, size: Register) -> None:
        """Until its kernel has run, a log has nothing to undo."""
        self._counts[positions].set(size // 8)
        with self._f.loop(0, size // 8) as k:
            Words(memory)[k] = NONE

    def emit(self, logs: Mapping[Tensor, Variable]) -> None:
        f = self._f
        for node in reversed(self._nodes):
            kind = stored_kind(node.target.dtype)
            with f.loop(0, self._counts[node.positions].get()) as k:
                position = Words(logs[node.positions].get())[k]
                with f.when(position >= 0):
                    previous = f.load(logs[node.previous].get().at(k, kind), kind)
                    f.store(previous, self._targets[node.target].get().at(position, kind))
