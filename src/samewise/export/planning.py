"""`Segment.plan` as native code: for the sizes of a call, it lays out the arena, fills the driver's table and runs it.

Each size is computed once, into `values`. All the rest is loops over constant tables, which LLVM compiles in no time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from samewise.codegen.builder import Register, Variable
from samewise.codegen.kernel import THREADS
from samewise.compiler import segments
from samewise.compiler.segments import Segment
from samewise.cpu import pool
from samewise.export.interface import Status
from samewise.export.sizes import Sizes
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Term
from samewise.system import memory


class Planner:
    """`constants` are offsets in the file of weights. The caller frees `workspace`, and keeps or frees `arena`."""

    def __init__(self, sizes: Sizes, segment: Segment, constants: Mapping[Tensor, int], example: Evaluator) -> None:
        self.f, self._sizes, self._segment = sizes.f, sizes, segment
        self._weights_slot = pool.FIRST_TENSOR + len(segment.outside)
        self._blocks, self._below = _stacking(segment, example)
        # The first values are the offsets of the blocks, then their ends.
        self._terms: dict[Expr, int] = {}
        self._words: list[int] = []
        self._patches: list[int] = []
        places = {tensor: (slot, 0) for slot, tensor in enumerate(segment.outside, pool.FIRST_TENSOR)}
        places.update({tensor: (pool.ARENA, k) for tensor, k in segment.flags.items()})
        blocks = {tensor: k for k, tensor in enumerate(self._blocks)}
        # For each kernel: its tasks, cycles and scratch, and then its arguments.
        self._starts = []
        for kernel in segment.kernels:
            self._starts.append(len(self._words))
            for each in (kernel.tasks, kernel.cycles, kernel.scratch, *kernel.parameters):
                if not isinstance(each, Tensor):
                    self._add(each)
                elif each in blocks:
                    self._patches += len(self._words) + 1, blocks[each]
                    self._words += pool.ARENA, 0
                else:
                    self._words += places.get(each) or (self._weights_slot, constants[each])

    def _add(self, term: Term) -> None:
        if isinstance(term, Expr):
            self._patches += len(self._words), self._terms.setdefault(term, 2 * len(self._blocks) + len(self._terms))
        self._words.append(0 if isinstance(term, Expr) else segments.as_word(term, term))

    def run(
        self,
        outside: Sequence[Register],
        weights: Register,
        helpers: Register,
        workspace: Variable,
        reserve: Callable[[Register], Register],
    ) -> Register:
        """Returns the arena, which starts with the flags. `reserve` gives an arena of a size."""
        f, segment = self.f, self._segment
        counts = [2 * len(self._blocks) + len(self._terms), len(self._words), pool.ENTRY * len(segment.kernels)]
        block = f.allocate(8 * (sum(counts) + self._weights_slot + 1))
        f.free(workspace.get())
        workspace.set(block)
        values, words, table, bases = (block.at(sum(counts[:k]), "i64") for k in range(4))
        for term, position in self._terms.items():
            f.set_word(values, position, self._sizes.word(term))
        tensors = self._place(values)
        f.copy(words, f.table(self._words), 8 * len(self._words))
        patches = f.table(self._patches)
        with f.loop(0, len(self._patches), 2) as k:
            f.set_word(words, f.word(patches, k), f.word(values, f.word(patches, k + 1)))
        count, stride = self._fill(table, words, tensors)
        self._sizes.require_room(stride)
        arena = reserve(tensors + stride * self._sizes(THREADS))
        f.clear(arena, len(segment.flags))
        for slot, value in {
            pool.ARENA: arena,
            pool.POOL: helpers,
            **dict(enumerate([*outside, weights], pool.FIRST_TENSOR)),
        }.items():
            f.set_word(bases, slot, value)
        f.call("samewise_run", [table, count, bases])
        return arena

    def _place(self, values: Register) -> Register:
        """Puts each block just above all that it must not meet, and returns where the highest ends."""
        f, count = self.f, len(self._blocks)
        for position, tensor in enumerate(self._blocks, count):
            f.set_word(values, position, self._sizes.bytes(tensor.shape, tensor.dtype))
        head = -(-len(self._segment.flags) // memory.LINE) * memory.LINE
        lists = f.table([item for below in self._below for item in (len(below), *below)])
        cursor, total = f.variable(0), f.variable(head)
        with f.loop(0, count) as k:
            start, first = f.variable(head), cursor.get() + 1
            cursor.set(first + f.word(lists, first - 1))
            with f.loop(first, cursor.get()) as other:
                start.set(f.maximum(start.get(), f.word(values, f.word(lists, other) + count)))
            end = (start.get() + f.word(values, k + count) + (memory.LINE - 1)) & -memory.LINE
            f.set_word(values, k, start.get())
            f.set_word(values, k + count, end)
            total.set(f.maximum(total.get(), end))
            f.require(end < 2**60, Status.NO_MEMORY, "out of memory")
        return total.get()

    def _fill(self, table: Register, words: Register, scratch_at: Register) -> tuple[Register, Register]:
        """Enters the kernels that have tasks. Returns their number, and the most scratch that one needs."""
        f, kernels = self.f, self._segment.kernels
        names = [f.function_named(kernel.name, "void (ptr, ptr, i64, i64, ptr)") for kernel in kernels]
        functions, starts = f.table(names, "ptr"), f.table(self._starts)
        count, stride, threads = f.variable(0), f.variable(0), self._sizes(THREADS)
        with f.loop(0, len(kernels)) as k:
            own = words.at(f.word(starts, k), "i64")
            tasks, cycles, scratch = (f.word(own, position) for position in range(3))
            with f.when(tasks > 0):
                entry = table.at(count.get() * pool.ENTRY, "i64")
                f.set_word(entry, pool.FUNCTION, f.word(functions, k, "ptr"))
                f.set_word(entry, pool.ARGUMENTS, own.at(3, "i64"))
                f.set_word(entry, pool.TASKS, tasks)
                f.set_word(entry, pool.CHUNK, _chunk_size(tasks, cycles, threads))
                f.set_word(entry, pool.SCRATCH, scratch_at)
                f.set_word(entry, pool.SCRATCH_STRIDE, scratch)
                count.set(count.get() + 1)
                stride.set(f.maximum(stride.get(), scratch))
        return count.get(), stride.get()


def _chunk_size(tasks: Register, cycles: Register, threads: Register) -> Register:
    """As `segments.chunk_size`."""
    f = tasks.function
    chunks = f.maximum(f.minimum(threads * segments._CHUNKS_PER_THREAD, cycles // segments._LEAST_CHUNK_CYCLES), 1)
    chunks = f.select(chunks < threads, chunks, chunks // threads * threads)
    is_shared = (threads > 1) & (cycles >= segments._LEAST_SHARED_CYCLES)
    return f.select(is_shared, (tasks + chunks - 1) // chunks, tasks)


def _stacking(segment: Segment, example: Evaluator) -> tuple[list[Tensor], list[list[int]]]:
    """The temporaries from the lowest in the example's arena, and for each those below it that are alive with it.

    Kept in this order, they are apart at every size, and as tight as the runtime's at the example's.
    """
    sizes = [math.prod(example.shape(tensor.shape)) * tensor.dtype.itemsize for tensor in segment.temporaries]
    order = sorted(range(len(sizes)), key=memory.place(sizes, segment.conflicts)[0].__getitem__)
    rank = {block: k for k, block in enumerate(order)}
    below = [[rank[other] for other in segment.conflicts[block] if rank[other] < rank[block]] for block in order]
    return [segment.temporaries[block] for block in order], below
