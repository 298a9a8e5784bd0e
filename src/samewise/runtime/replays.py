"""What a simple program needs for a call at sizes that it has lately run at, so that little is left to Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from samewise.compiler.segments import Segment
from samewise.ir.elements import Tensor
from samewise.ir.graph import Graph

_CALLS_KEPT = 64


class Replays:
    """`taken` are the leaves that the segment takes. `returned` picks the results from what it gives, unless they
    are all of that, in order.
    """

    def __init__(self, graph: Graph, segment: Segment) -> None:
        self.segment = segment
        positions = {external.tensor: external.positions[0] for external in graph.externals}
        self.taken = [positions[each] for each in segment.taken]
        returned = [segment.given.index(result) for result in graph.results if isinstance(result, Tensor)]
        self.returned = None if returned == list(range(len(segment.given))) else returned
        self._recent: dict[tuple[Any, ...], Any] = {}

    def keep(self, threads: int, leaves: Sequence[Any], plan: Any) -> None:
        if len(self._recent) >= _CALLS_KEPT:
            self._recent.clear()
        self._recent[(threads, *[leaf.shape for leaf in leaves])] = plan

    def find(self, threads: int, leaves: Sequence[Any]) -> Any:
        """The plan for these sizes, or None."""
        return self._recent.get((threads, *[getattr(leaf, "shape", None) for leaf in leaves]))


def can_replay(graph: Graph) -> bool:
    """Whether it is one segment, from contiguous tensors to new ones, with no other effect."""
    return (
        all(argument.value is None and not argument.strides for argument in graph.arguments)
        and all(not each.flat and each.positions[0] < len(graph.arguments) for each in graph.externals)
        and all(isinstance(result, Tensor) for result in graph.results)
        and graph.is_one_segment
        and not (graph.writes or graph.roundings or graph.on_host)
    )
