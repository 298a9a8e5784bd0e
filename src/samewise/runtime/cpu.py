"""The CPU as a device: a segment is one native call on an arena, shared among a pool of threads."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from samewise.calls.arrays import NUMPY, Arrays, kind_of
from samewise.codegen import code, llvm
from samewise.codegen.targets import Target
from samewise.compiler.dumping import Dump
from samewise.compiler.folding import Store, fold, split_constants
from samewise.compiler.generation import generate
from samewise.compiler.segments import Plan, Segment
from samewise.cpu import pool
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Graph, Node
from samewise.runtime.arenas import Arenas
from samewise.runtime.device import Executable, Stopwatch, failed_check
from samewise.system import memory


class Cpu:
    """Holds the folded weights and the working memory of one model."""

    is_gpu = False

    def __init__(self, target: Target) -> None:
        self.target, self.store, self._arenas = target, Store(), Arenas()
        self._is_guarded = memory.guards_pages()

    def objection_to(self, node: Node) -> str | None:
        return None

    def build(self, graph: Graph, threads: int) -> Executable:
        dump = Dump()
        optimised, kernels, constant = generate(graph, self.target, dump)
        every = [kernel for each in kernels.values() for kernel in each]
        dump.kernels(every, lambda text: llvm.assembly(text, self.target))
        libraries = code.link(every, self.target, threads)
        addresses = {name: library.addresses[name] for name, library in libraries.items()}
        folded, nodes, wanted = split_constants(optimised, constant)
        steps = [(node, kernels[node]) for node in folded]
        constants = fold(optimised.constants, steps, wanted, addresses, self.store, threads)
        self._driver = pool.driver()
        return Executable(optimised, nodes, kernels, constants, addresses, libraries)

    def plan(self, executable: Executable, segment: Segment, value: Evaluator, threads: int) -> Plan:
        return segment.plan(value, threads, executable.entries)

    def run(
        self, segment: Segment, plan: Plan, taken: Sequence[Any], arrays: Arrays, stopwatch: Stopwatch | None
    ) -> list[Any]:
        outside, given = [], []
        for array in taken:
            outside.append(NUMPY.address(array) if isinstance(array, np.ndarray) else array.data_ptr())
        for tensor, shape in zip(segment.given, plan.shapes, strict=True):
            given.append(
                array := _guarded(tensor, shape, arrays) if self._is_guarded else arrays.empty(shape, tensor.dtype)
            )
            outside.append(arrays.address(array))
        if not plan.kernels:
            return given
        if self._is_guarded:
            arena = memory.allocate_guarded(plan.arena)
            start = arena.ctypes.data
        else:
            arena, start = self._arenas.take(plan.arena)
        try:
            bases = segment.bases(0, start, self._driver.pool(plan.threads) if plan.is_shared else 0, *outside)
            if segment.flags:
                ctypes.memset(start, 0, len(segment.flags))
            if stopwatch is None:
                self._driver.run(plan.table, len(plan.kernels), bases)
            else:
                self._run_timed(plan, bases, stopwatch)
            if segment.flags and any(flags := ctypes.string_at(start, len(segment.flags))):
                raise failed_check(segment, flags)
        finally:
            if not self._is_guarded:
                self._arenas.give_back((arena, start))
        return given

    def _run_timed(self, plan: Plan, bases: Any, stopwatch: Stopwatch) -> None:
        # The slices of a batch count as one run of a kernel.
        seconds = dict.fromkeys(map(id, plan.kernels), 0.0)
        for k, kernel in enumerate(plan.kernels):
            start = time.perf_counter()
            self._driver.run(plan.table + 8 * pool.ENTRY * k, 1, bases)
            seconds[id(kernel)] += time.perf_counter() - start
        for key, kernel in {id(each): each for each in plan.kernels}.items():
            stopwatch(kernel, plan.value, seconds[key])

    def write(self, target: Any, source: Any) -> None:
        ctypes.memmove(kind_of(target).address(target), kind_of(source).address(source), source.nbytes)


def _guarded(tensor: Tensor, shape: tuple[int, ...], arrays: Arrays) -> Any:
    if 0 in shape:
        return arrays.empty(shape, tensor.dtype)
    block = memory.allocate_guarded(math.prod(shape) * tensor.dtype.itemsize)
    return arrays.adopt(block.view(tensor.dtype.numpy).reshape(shape), tensor.dtype)
