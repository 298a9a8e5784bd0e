"""Graph -> graph, for any device. `cpu/passes/pipeline.py` and `gpu/passes/pipeline.py` list those that run."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from samewise.ir.graph import Graph


def run_passes(
    graph: Graph, passes: Mapping[str, Callable[[Graph], Graph]], inspect: Callable[[str, Graph], None]
) -> Graph:
    inspect("lower", graph)
    for name, run in passes.items():
        graph = run(graph)
        inspect(name, graph)
    return graph
