"""Takes a large batch through a run of kernels a slice at a time, so that what they pass on stays in cache."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samewise.codegen.kernel import Kernel
from samewise.ir.batches import batch_of
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr
from samewise.ir.layout import Orders

# A thread's own cache, and a modest share of the one that all have.
_BYTES_PER_THREAD = 2 << 20
# Each slice takes its own entries in the plan.
_MOST_SLICES = 256


class Run(NamedTuple):
    """The kernels from `first` to `last` take `members` of `batch` at a time."""

    first: int
    last: int
    batch: Expr
    members: int

    def holds(self, first: int, last: int) -> bool:
        return self.first <= first and last <= self.last


class Step(NamedTuple):
    """One kernel, on the members of `batch` from `start` on. `value` has their count as the size of the batch."""

    kernel: int
    value: Evaluator
    batch: Expr | None = None
    start: int = 0

    def bytes_before(self, tensor: Tensor) -> int:
        if not self.start or not _is_batched(tensor, self.batch):
            return 0
        return self.start * math.prod(self.value.shape(tensor.shape[1:])) * tensor.dtype.itemsize


def steps(kernels: int, runs: Sequence[Run], value: Evaluator) -> Iterator[Step]:
    done = 0
    for run in runs:
        yield from (Step(k, value) for k in range(done, run.first))
        count, done = value(run.batch), run.last + 1
        known = {term: number for term, number in value.values.items() if term.op == "symbol"}
        values = {members: Evaluator({**known, run.batch: members}) for members in (run.members, count % run.members)}
        for start in range(0, count, run.members):
            own = values[min(run.members, count - start)]
            yield from (Step(k, own, run.batch, start) for k in range(run.first, done))
    yield from (Step(k, value) for k in range(done, kernels))


class Slicer:
    def __init__(self, kernels: Sequence[Kernel], orders: Orders) -> None:
        self._kernels, self._orders = kernels, orders

    @functools.cached_property
    def _batches(self) -> list[Expr | None]:
        return [batch_of(kernel.node, self._orders) for kernel in self._kernels]

    def runs(self, value: Evaluator, threads: int, largest: int) -> Iterator[Run]:
        """`largest` is the most bytes that one kernel passes to another."""
        room = threads * _BYTES_PER_THREAD
        if largest <= room:
            return
        for batch, numbers in itertools.groupby(range(len(self._kernels)), lambda k: self._batches[k]):
            if batch is not None and value(batch) > 1:
                yield from self._runs_among(list(numbers), batch, value, room)

    def _runs_among(self, numbers: list[int], batch: Expr, value: Evaluator, room: int) -> Iterator[Run]:
        count = value(batch)
        moved, shared = dict.fromkeys(numbers, 0), dict.fromkeys(numbers, 0)
        for k in numbers:
            for tensor in (each for each in self._kernels[k].parameters if isinstance(each, Tensor)):
                (moved if _is_batched(tensor, batch) else shared)[k] += value(tensor.size) * tensor.dtype.itemsize
        # Each slice reads the weights again, which must cost less than sending its tensors through memory.
        for pays, group in itertools.groupby(numbers, lambda k: shared[k] <= max(moved[k] // count, room)):
            heavy = [k for k in group if moved[k] > 2 * room]
            if pays and heavy and self._kernels[heavy[0]].node is not self._kernels[heavy[-1]].node:
                members = max(room * count // max(moved[k] for k in heavy), -(-count // _MOST_SLICES))
                slices = -(-count // members)
                yield Run(heavy[0], heavy[-1], batch, -(-count // slices))


def _is_batched(tensor: Tensor, batch: Expr | None) -> bool:
    return bool(tensor.shape) and tensor.shape[0] is batch
