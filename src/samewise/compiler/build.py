"""The driver: live calls, loaded files and the export to C all go through `build`."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samewise.compiler.device import Backend, Code, Kernels
from samewise.compiler.dumping import Dump
from samewise.compiler.folding import Contents, contents_of, fold
from samewise.compiler.segments import Segment, segments_of
from samewise.ir.elements import Tensor
from samewise.ir.graph import Definition, Graph, Node
from samewise.ir.memoising import answers_forgotten
from samewise.options import Options
from samewise.passes.constants import constant_tensors
from samewise.system.collector import seldom_collected
from samewise.system.host import available_cores
from samewise.system.memo import remembered


@dataclass(frozen=True)
class Executable:
    """An optimised graph on a device. `nodes` run in each call; the others have been folded into `constants`."""

    graph: Graph
    nodes: Sequence[Node]
    kernels: Kernels
    constants: Mapping[Tensor, Any]
    code: Code
    folding_code: Sequence[Code]
    # The tensors that get memory of their own, although the graph does not ask for that.
    kept: Collection[Tensor] = ()

    def segments(self, nodes: Sequence[Node] | None = None, kept: Collection[Tensor] = ()) -> list[Segment]:
        """Those of a whole call, or of one that needs only these nodes and more tensors `kept`."""
        nodes = self.nodes if nodes is None else nodes
        return segments_of(self.graph, nodes, self.kernels, self.constants, {*self.kept, *kept})


@seldom_collected()
@answers_forgotten()
def build(lowered: Graph, device: Backend, options: Options) -> Executable:
    """Optimises a graph, generates its kernels, folds its constants and loads its code."""
    threads, dump = options.threads or available_cores(), Dump(options.dump)
    contents = contents_of(lowered.constants)
    graph, kernels, constant = _generated(lowered, contents, device, dump)
    dump.kernels((kernel for own in kernels.values() for kernel in own), device.assembly)
    folded = {node: kernels[node] for node in kernels if node.output in constant}
    nodes = [node for node in graph.nodes if node not in folded]
    wanted = {tensor for node in nodes for tensor in node.inputs if tensor in constant}
    constants, folding_code = fold(graph.constants, contents, folded, wanted, device, threads, lowered.is_from_file)
    running = [kernel for node in nodes if isinstance(node, Definition) for kernel in kernels[node]]
    code = device.load(running, threads) if device.runs_here else Code({})
    kept = [tensor for node in nodes for tensor in node.outputs] if options.guards_pages else ()
    return Executable(graph, nodes, kernels, constants, code, folding_code, kept)


def _generated(lowered: Graph, contents: Contents, device: Backend, dump: Dump) -> tuple[Graph, Kernels, set[Tensor]]:
    """The optimised graph, its kernels, and the tensors that are the same in every call.

    A pass may read any constant, so they are cached under the `contents` of all.
    """

    def generate() -> tuple[Graph, Kernels, set[Tensor]]:
        graph, kernels = device.generate(lowered, dump.graph)
        # Layers of one form have one text, which need not be held many times.
        kernels = {
            node: [dataclasses.replace(k, text=sys.intern(k.text)) for k in own] for node, own in kernels.items()
        }
        return graph, kernels, constant_tensors(graph)

    def is_kept(generated: tuple[Graph, Kernels, set[Tensor]]) -> bool:
        # Another thread may have written to a weight while the passes read it.
        return lowered.is_from_file or (
            not generated[0].has_copied_weights and contents_of(lowered.constants) == contents
        )

    if lowered.name is None or dump.is_wanted:
        return generate()
    tensors = [*(each.tensor for each in lowered.externals), *(t for node in lowered.nodes for t in node.outputs)]
    shared = [*tensors, *lowered.constants, *lowered.constants.values(), *lowered.externals, *lowered.nodes]
    return remembered(f"{lowered.name} {device.name_for(lowered)} {[*contents.values()]}", shared, generate, is_kept)
