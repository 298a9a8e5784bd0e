"""A stretch of a program that runs in one native call, and its plan for one set of sizes."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samewise.codegen.kernel import THREADS, Kernel
from samewise.compiler import slicing
from samewise.compiler.slicing import Run
from samewise.cpu import pool
from samewise.ir import numbers
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Term, dtype_of
from samewise.ir.graph import Condition, DataCheck, Definition, Node, Read, TorchCall
from samewise.ir.layout import Orders
from samewise.ir.rewriting import symbols
from samewise.system import memory

# Waking the threads and waiting for them costs about this many cycles, and so does a chunk's set-up ten times over.
_LEAST_SHARED_CYCLES = 12_000
_LEAST_CHUNK_CYCLES = 4_000
_CHUNKS_PER_THREAD = 16


@dataclass(frozen=True)
class Plan:
    """The arena holds a byte for each data check, then the tensors.

    Each kernel's scratch is at its end, where a large one lies over tensors that are dead by then. A kernel is in
    `kernels` once for each slice of the batch that it runs on.
    """

    words: np.ndarray[Any, Any]
    table: int
    kernels: tuple[Kernel, ...]
    arena: int
    shapes: tuple[tuple[int, ...], ...]
    threads: int
    is_shared: bool
    value: Evaluator


class Segment:
    """`taken` are the tensors that it gets from outside. `given` are those that it defines and that outlive it.

    Given the `orders` of its tensors' axes, it may take a large batch in slices.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        kernels: Sequence[Kernel],
        constants: Mapping[Tensor, Any],
        outliving: set[Tensor],
        further_sizes: Sequence[Term] = (),
        orders: Orders | None = None,
    ) -> None:
        self.nodes, self.kernels = nodes, kernels
        self.conditions = [node for node in nodes if isinstance(node, Condition)]
        self.checks = [node for node in nodes if isinstance(node, DataCheck)]
        self.cut = nodes[-1] if nodes and isinstance(nodes[-1], Read | TorchCall) else None
        self.flags = {tensor: k for k, tensor in enumerate(dict.fromkeys(check.failed for check in self.checks))}
        defined = [tensor for node in nodes if isinstance(node, Definition) for tensor in node.outputs]
        self.given = [tensor for tensor in defined if tensor in outliving and tensor not in self.flags]
        used = dict.fromkeys(each for kernel in kernels for each in kernel.parameters if isinstance(each, Tensor))
        own = set(defined)
        self.taken = [tensor for tensor in used if tensor not in own and tensor not in constants]
        self.outside = [*self.taken, *self.given]
        self._slots = {tensor: k for k, tensor in enumerate(self.outside, pool.FIRST_TENSOR)}
        self.bases = ctypes.c_int64 * (pool.FIRST_TENSOR + len(self._slots))
        self._constants = {tensor: constants[tensor] for tensor in used if tensor in constants}
        self.temporaries = [t for t in used if t in own and t not in self._slots and t not in self.flags]
        self.lifetimes = self._lifetimes()
        self.conflicts = _conflicts(self.lifetimes)
        self._slicer = None if orders is None else slicing.Slicer(kernels, orders)
        # A number that changes with each call needs a new plan, but most often no new places.
        self._place = functools.lru_cache(16)(self._place_anew)
        terms = [
            term for k in kernels for term in (*k.parameters, k.tasks, k.cycles, k.scratch) if isinstance(term, Expr)
        ]
        terms += [extent for tensor in (*defined, *self.taken) for extent in tensor.shape]
        terms += [condition.holds for condition in self.conditions]
        self.symbols = [each for each in symbols(*terms, *further_sizes) if each is not THREADS]

    def _lifetimes(self) -> list[tuple[int, int]]:
        found: dict[Tensor, tuple[int, int]] = {}
        for k, kernel in enumerate(self.kernels):
            for tensor in kernel.parameters:
                if isinstance(tensor, Tensor):
                    found[tensor] = found.get(tensor, (k,))[0], k
        return [found[tensor] for tensor in self.temporaries]

    def _place_anew(self, sizes: tuple[int, ...], runs: tuple[Run, ...]) -> tuple[list[int], list[int], int]:
        """The offset of each temporary, the end of those that are alive during each kernel, and the end of all."""
        lifetimes = self.lifetimes
        for run in runs:
            # What enters or leaves a run is there for all its slices.
            lifetimes = [
                (min(first, run.first), max(last, run.last))
                if first <= run.last and run.first <= last and not run.holds(first, last)
                else (first, last)
                for first, last in lifetimes
            ]
        offsets, total = memory.place(sizes, _conflicts(lifetimes) if runs else self.conflicts)
        tops = [0] * len(self.kernels)
        for offset, size, (first, last) in zip(offsets, sizes, lifetimes, strict=True):
            tops[first : last + 1] = [max(top, offset + size) for top in tops[first : last + 1]]
        return offsets, tops, total

    def plan(self, value: Evaluator, threads: int, addresses: Mapping[str, int]) -> Plan:
        """The conditions must hold."""
        value.values[THREADS] = threads
        sizes = [math.prod(value.shape(tensor.shape)) * tensor.dtype.itemsize for tensor in self.temporaries]
        runs = tuple(self._slicer.runs(value, threads, max(sizes, default=0))) if self._slicer else ()
        one_slice: set[Tensor] = set()
        for run, (k, tensor) in itertools.product(runs, enumerate(self.temporaries)):
            if run.holds(*self.lifetimes[k]):
                sizes[k] = sizes[k] // value(run.batch) * run.members
                one_slice.add(tensor)
        offsets, tops, total = self._place(tuple(sizes), runs)
        head = -(-len(self.flags) // memory.LINE) * memory.LINE
        places = {tensor: (pool.ARENA, head + offset) for tensor, offset in zip(self.temporaries, offsets, strict=True)}
        places.update({tensor: (pool.ARENA, k) for tensor, k in self.flags.items()})
        places.update({tensor: (slot, 0) for tensor, slot in self._slots.items()})
        places.update({tensor: (pool.ABSOLUTE, array.ctypes.data) for tensor, array in self._constants.items()})
        steps = [s for s in slicing.steps(len(self.kernels), runs, value) if s.value(self.kernels[s.kernel].tasks) > 0]
        table: list[int] = []
        arguments: list[int] = []
        for step in steps:
            kernel, own = self.kernels[step.kernel], step.value
            tasks, stride = own(kernel.tasks), own(kernel.scratch)
            start, chunk = (
                8 * (len(steps) * pool.ENTRY + len(arguments)),
                chunk_size(tasks, own(kernel.cycles), threads),
            )
            scratch = stride * (threads if chunk < tasks else 1)
            total = max(total, -(-tops[step.kernel] // memory.LINE) * memory.LINE + scratch)
            table += addresses[kernel.name], start, tasks, chunk, -scratch, stride
            for each in kernel.parameters:
                if isinstance(each, Tensor):
                    base, offset = places[each]
                    arguments += base, offset if each in one_slice else offset + step.bytes_before(each)
                else:
                    arguments.append(as_word(own(each), each))
        is_shared = any(map(int.__lt__, table[pool.CHUNK :: pool.ENTRY], table[pool.TASKS :: pool.ENTRY]))
        arena = head + total
        if arena >= 2**62 or any(abs(word) >= 2**63 for word in table):
            raise MemoryError("this input needs more memory than any machine has")
        words = np.array(table + arguments, np.int64)
        words[pool.ARGUMENTS : len(table) : pool.ENTRY] += words.ctypes.data
        words[pool.SCRATCH : len(table) : pool.ENTRY] += arena
        shapes = tuple(value.shape(tensor.shape) for tensor in self.given)
        kernels = tuple(self.kernels[step.kernel] for step in steps)
        return Plan(words, words.ctypes.data, kernels, arena, shapes, threads, is_shared, value)


def _conflicts(lifetimes: Sequence[tuple[int, int]]) -> list[list[int]]:
    return [
        [k for k, (start, end) in enumerate(lifetimes) if start <= last and first <= end] for first, last in lifetimes
    ]


def chunk_size(tasks: int, cycles: int, threads: int) -> int:
    """How many tasks a thread takes at a time: all, if they are not worth sharing."""
    if threads == 1 or cycles < _LEAST_SHARED_CYCLES:
        return tasks
    chunks = min(threads * _CHUNKS_PER_THREAD, cycles // _LEAST_CHUNK_CYCLES)
    return -(-tasks // (chunks // threads * threads or chunks))


def as_word(value: Any, term: Term) -> int:
    bits = numbers.to_bits(value, dtype_of(term)) if isinstance(value, float) else int(value)
    return (bits + 2**63) % 2**64 - 2**63
