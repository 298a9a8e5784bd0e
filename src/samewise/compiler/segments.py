"""Cuts an optimised graph into segments."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping, Sequence

from samewise.codegen.kernel import Kernel
from samewise.ir.elements import Tensor
from samewise.ir.graph import Condition, DataCheck, Definition, Graph, Node, Overwrite, Read, TorchCall
from samewise.ir.layout import Orders


class Segment:
    """A run of kernels with no return to Python between them. Its `cut`, if it has one, runs after them.

    It gets its `live_in` tensors from outside, and defines its `live_out` ones for later use. The `temporaries` are
    the others that it defines, and `lifetimes` has the first and the last kernel that uses each. A tensor among the
    `aliases` is the new contents of the external that it maps to. `dead` are those that no later segment reads.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        kernels: Sequence[Kernel],
        constants: Container[Tensor],
        outliving: Container[Tensor],
        orders: Orders,
        aliases: Mapping[Tensor, Tensor],
        dead: Sequence[Tensor] = (),
    ) -> None:
        self.nodes, self.kernels, self.orders, self.aliases, self.dead = nodes, kernels, orders, aliases, dead
        self.conditions = [node for node in nodes if isinstance(node, Condition)]
        self.overwrites = [node for node in nodes if isinstance(node, Overwrite)]
        self.cut = nodes[-1] if nodes and isinstance(nodes[-1], Read | TorchCall) else None
        self.checks = [node for node in nodes if isinstance(node, DataCheck)]
        self.flags = {tensor: k for k, tensor in enumerate(dict.fromkeys(check.failed for check in self.checks))}
        own = dict.fromkeys(t for n in nodes if isinstance(n, Definition) for t in n.outputs if t not in aliases)
        self.lifetimes: dict[Tensor, tuple[int, int]] = {}
        for k, kernel in enumerate(kernels):
            for tensor in (aliases.get(each, each) for each in kernel.parameters if isinstance(each, Tensor)):
                self.lifetimes[tensor] = self.lifetimes.get(tensor, (k,))[0], k
        self.live_out = [tensor for tensor in own if tensor in outliving and tensor not in self.flags]
        self.live_in = [tensor for tensor in self.lifetimes if tensor not in own and tensor not in constants]
        self.constants = [tensor for tensor in self.lifetimes if tensor not in own and tensor in constants]
        self.temporaries = [t for t in self.lifetimes if t in own and t not in outliving and t not in self.flags]

    def first_check(self, flag: int) -> DataCheck:
        return next(check for check in self.checks if self.flags[check.failed] == flag)


def segments_of(
    graph: Graph,
    nodes: Sequence[Node],
    kernels: Mapping[Definition, Sequence[Kernel]],
    constants: Container[Tensor],
    kept: Collection[Tensor] = (),
) -> list[Segment]:
    """`nodes` are those of the graph that must run. The tensors in `kept` get memory of their own."""
    stretches: list[list[Node]] = [[]]
    for node in nodes:
        stretches[-1].append(node)
        if isinstance(node, Read | TorchCall):
            stretches.append([])
    aliases, segments = graph.aliases, []
    later = {*graph.escaping, *kept, *(external.tensor for external in graph.externals)}
    for stretch in reversed(stretches):
        dead = list({tensor: None for node in stretch for tensor in node.inputs if tensor not in later})
        later.update(stretch[-1].inputs if stretch and isinstance(stretch[-1], Read | TorchCall) else ())
        own = [kernel for node in stretch if isinstance(node, Definition) for kernel in kernels[node]]
        segments.append(Segment(stretch, own, constants, later, graph.orders, aliases, dead))
        later.update(tensor for node in stretch for tensor in node.inputs)
    return segments[::-1]
