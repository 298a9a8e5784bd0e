"""The CPU as a device."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samewise.calls.arrays import NUMPY, kind_of
from samewise.codegen import code, llvm
from samewise.codegen.baseline import host_target
from samewise.codegen.extensions import with_checked_dots, with_extensions
from samewise.codegen.kernel import THREADS, Context, Kernel
from samewise.codegen.targets import Target, with_own_cache
from samewise.compiler.build import Executable
from samewise.compiler.device import Code, Inspect, Kernels
from samewise.compiler.segments import Segment
from samewise.cpu.kernels.generate import kernels_for
from samewise.cpu.passes.pipeline import optimise
from samewise.ir.dtypes import BFLOAT16
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Contraction, Definition, Graph, Node
from samewise.passes.constants import constant_tensors
from samewise.runtime.arenas import Arenas, GuardedArenas
from samewise.runtime.planning import PlannedSegment
from samewise.weights import blocks


class Cpu:
    """Holds the working memory of one model. Unless it `runs_here`, this machine need not have the target."""

    is_gpu = False

    def __init__(self, target: Target, guards_pages: bool = False, runs_here: bool = True) -> None:
        target = with_own_cache(with_extensions(target)) if runs_here else target
        self.target, self.runs_here, self._guards_pages = target, runs_here, guards_pages
        self.name = f"{target} {target.cache} {guards_pages} {runs_here}"
        self._arenas = GuardedArenas() if guards_pages else Arenas()
        # Weights are packed in this machine's instructions, to the widths of the target's tiles.
        widths = {name: getattr(target, name) for name in ("lanes", "registers", "cache")}
        self._host = target if runs_here else host_target()
        self._packer = dataclasses.replace(self._host, **widths)

    def objection_to(self, node: Node) -> str | None:
        return None

    def name_for(self, graph: Graph) -> str:
        return f"{self.name} {self._target_for(graph).dots}"

    def _target_for(self, graph: Graph) -> Target:
        """Dots are checked, and AMX is asked for, only when a graph might use them."""
        has_bfloat16 = any(dot.left is BFLOAT16 for dot in self.target.dots)
        products = (node for node in graph.nodes if isinstance(node, Contraction))
        needs_dots = any(node.rounding or (has_bfloat16 and node.precision is BFLOAT16) for node in products)
        return with_checked_dots(self.target) if needs_dots and self.runs_here else self.target

    def generate(self, graph: Graph, inspect: Inspect) -> tuple[Graph, Kernels]:
        target = self._target_for(graph)
        graph = optimise(graph, target, inspect)
        hint, constant = Evaluator(graph.example), constant_tensors(graph)
        packing, running = (Context(each, graph.orders, hint) for each in (self._packer, target))
        nodes = (node for node in graph.nodes if isinstance(node, Definition))
        return graph, {node: kernels_for(node, packing if node.output in constant else running) for node in nodes}

    def assembly(self, kernel: Kernel) -> str:
        return llvm.assembly(kernel.text, self.target)

    def load(self, kernels: Sequence[Kernel], threads: int) -> Code:
        libraries = code.link(kernels, self._host, threads)
        return Code({name: library.addresses[name] for name, library in libraries.items()}, libraries)

    def hold(self, tensors: Sequence[Tensor], fill: Callable[[Sequence[Any]], None], name: str | None) -> list[Any]:
        return blocks.hold_guarded(tensors, fill) if self._guards_pages else blocks.hold(tensors, fill, name)

    def bring(self, weight: Any, tensor: Tensor) -> Any:
        return np.require(weight, requirements=["C", "A"])

    def compute(self, segment: Segment, code: Code, inputs: Sequence[Any], output: Any, threads: int) -> Any:
        (tensor,), places = segment.live_out, dict(zip(segment.live_in, inputs, strict=True))
        arenas = GuardedArenas() if self._guards_pages else Arenas()
        planned = PlannedSegment(segment, code, {}, arenas, self.target.cache)
        planned.run({THREADS: threads}, places, NUMPY, None, outputs=None if output is None else [output])
        return places[tensor]

    def runner(self, segment: Segment, executable: Executable) -> PlannedSegment:
        return PlannedSegment(segment, executable.code, executable.constants, self._arenas, self.target.cache)

    def write(self, target: Any, source: Any) -> None:
        ctypes.memmove(kind_of(target).address(target), kind_of(source).address(source), source.nbytes)
