"""A segment as the tables that the planner reads."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from samewise.codegen.kernel import THREADS, Kernel
from samewise.compiler.planner import slicing
from samewise.compiler.planner.arithmetic import Assembler, Input
from samewise.compiler.planner.format import (
    BASES,
    HEAD_WORDS,
    NONE,
    Block,
    Chain,
    Head,
    LaunchRow,
    Run,
    StageRow,
    TensorRow,
    Window,
)
from samewise.compiler.planner.stages import Stage, stages_of
from samewise.compiler.segments import Segment
from samewise.cpu import pool
from samewise.ir.bands import Reach
from samewise.ir.batches import batch_of
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Term
from samewise.ir.graph import Node
from samewise.ir.rewriting import symbols


@dataclass(frozen=True)
class Blueprint:
    """The caller writes the values of `inputs` to the input area, and reads the shapes of the segment's `live_out`
    tensors from the extent area. The bases after the first three are its `live_in` tensors, then those.
    """

    words: tuple[int, ...]
    inputs: tuple[Input, ...]
    workspace_words: int


def blueprint_of(segment: Segment, constants: Mapping[Tensor, int], cache: int, takes_all: bool = False) -> Blueprint:
    """`constants` has the offset of each from the base `pool.WEIGHTS`, and `cache` is the bytes of a core's own.

    For `takes_all`, see `Assembler`.
    """
    return _Drafter(segment, constants, takes_all).blueprint(cache)


class _Drafter:
    def __init__(self, segment: Segment, constants: Mapping[Tensor, int], takes_all: bool) -> None:
        self._segment, self._takes_all = segment, takes_all
        self._code = code = Assembler(takes_all)
        # The conditions come first, since a later term may make no sense without them.
        for number, condition in enumerate(segment.conditions):
            code.require(condition.holds, number)
        self._sizes: dict[Tensor, int] = {}
        outside = [*segment.live_in, *segment.live_out]
        # The registers of each tensor's base and offset.
        places = {tensor: (code.constant(pool.ARENA), code.new()) for tensor in segment.temporaries}
        places |= {tensor: (code.constant(slot), code.new()) for slot, tensor in enumerate(outside, pool.FIRST_TENSOR)}
        self._tensors = list(places)
        places |= {tensor: (code.constant(pool.ARENA), code.constant(k)) for tensor, k in segment.flags.items()}
        places |= {each: (code.constant(pool.WEIGHTS), code.constant(constants[each])) for each in segment.constants}
        self._places = places | {alias: places[each] for alias, each in segment.aliases.items() if each in places}

    def blueprint(self, cache: int) -> Blueprint:
        segment, code = self._segment, self._code
        arguments = [self._arguments_of(kernel) for kernel in segment.kernels]
        amounts = [[code.amount(each) for each in (k.tasks, k.cycles, k.scratch)] for k in segment.kernels]
        sizes = [self._size(tensor) for tensor in self._tensors]
        extents = [code.amount(extent) for tensor in segment.live_out for extent in tensor.shape]
        batches, nodes = self._batches(), {node: k for k, node in enumerate(segment.nodes)}
        starts = itertools.accumulate(map(len, arguments), initial=HEAD_WORDS)
        launches = [
            LaunchRow._make((start, len(own), nodes[k.node], *counts, *self._traffic(k, batches[k.node])))
            for k, start, own, counts in zip(segment.kernels, starts, arguments, amounts, strict=False)
        ]
        sliced: dict[Term, int] = {batch: code.word(batch) for batch in batches.values() if batch is not None}
        tensors = [
            TensorRow(self._places[t][1], size, sliced.get(_first_extent(t), NONE), *segment.lifetimes.get(t, (0, 0)))
            for t, size in zip(self._tensors, sizes, strict=True)
        ]
        stages = self._stages()
        bounded = dict.fromkeys([*sizes, *(each for launch in launches for each in (launch.tasks, launch.scratch))])
        words = [*[0] * HEAD_WORDS, *itertools.chain.from_iterable(arguments)]
        words[Head.TEMPORARIES], words[Head.FLAGS] = len(segment.temporaries), len(segment.flags)
        words[Head.THREADS], words[Head.MOST_ARGUMENTS] = code.word(THREADS), max(map(len, arguments), default=0)
        words[Head.CACHE_BYTES], words[Head.SLICE_BYTES] = cache, slicing.slice_bytes(cache)
        tables: dict[Head, Sequence[Sequence[int]]] = {
            Head.REGISTERS: [(each,) for each in code.initial],
            Head.INPUTS: [(each,) for each in code.inputs.values()],
            Head.INSTRUCTIONS: code.instructions,
            Head.AMOUNTS: [(each,) for each in bounded],
            Head.EXTENTS: [(each,) for each in extents],
            Head.TENSORS: tensors,
            Head.LAUNCHES: launches,
            Head.STAGES: stages,
        }
        for which, rows in tables.items():
            words[which : which + 2] = len(words), len(rows)
            words += map(int, itertools.chain.from_iterable(rows))
        end = BASES + pool.FIRST_TENSOR + len(segment.live_in) + len(segment.live_out)
        for which, count in {
            Head.ARGUMENT_AREA: words[Head.MOST_ARGUMENTS],
            Head.INPUT_AREA: len(code.inputs),
            Head.EXTENT_AREA: len(extents),
            Head.VALUE_AREA: len(code.initial),
            Head.BLOCK_AREA: len(tensors) * len(Block._fields),
            Head.ORDER_AREA: len(segment.temporaries),
            Head.TOP_AREA: len(launches),
            Head.PLACED_AREA: 1 + len(segment.temporaries) * len(Block._fields),
            Head.RUN_AREA: (len(launches) // 2 + 1) * len(Run._fields),
            Head.CHAIN_AREA: len(launches) * len(Chain._fields),
            Head.WINDOW_AREA: len(launches) * len(Window._fields),
        }.items():
            words[which], end = end, end + count
        return Blueprint(tuple(words), tuple(code.inputs), end)

    def _arguments_of(self, kernel: Kernel) -> list[int]:
        registers: list[int] = []
        for each in kernel.parameters:
            registers += self._places[each] if isinstance(each, Tensor) else (self._code.word(each),)
        return registers

    def _size(self, tensor: Tensor) -> int:
        """The register of its bytes."""
        if tensor not in self._sizes:
            self._sizes[tensor] = self._code.amount(tensor.size * tensor.dtype.itemsize)
        return self._sizes[tensor]

    def _stages(self) -> list[StageRow]:
        """Only those that follow a stage or are followed by one are filled in."""
        rows, stages = [], [None, *stages_of(self._segment), None]
        numbers = {tensor: k for k, tensor in enumerate(self._tensors)}
        for kernel, before, stage, after in zip(self._segment.kernels, stages, stages[1:], stages[2:], strict=False):
            row = StageRow(units=self._code.constant(0))
            if stage and (stage.reach or (after and after.reach)):
                row = self._stage(kernel, stage)._replace(output=numbers[stage.output])
            if before and stage and (reach := stage.reach):
                row = row._replace(
                    offset=self._code.word(reach.offset),
                    stride=reach.stride,
                    span=reach.span,
                    is_pointwise=reach == Reach(1, 0, 1) and stage.height == before.height,
                    input_argument=_position_of(before.output, kernel),
                )
            rows.append(row)
        return rows

    def _stage(self, kernel: Kernel, stage: Stage) -> StageRow:
        code, region = self._code, kernel.region
        assert region is not None
        weights = [t for t in kernel.parameters if isinstance(t, Tensor) and _first_extent(t) != stage.images]
        return StageRow(
            code.amount(region.units),
            region.alignment,
            code.amount(stage.images),
            code.amount(stage.height),
            code.amount(sum(each.size * each.dtype.itemsize for each in weights)),
            output_argument=_position_of(stage.output, kernel),
            is_private=stage.is_private,
            earliest=stage.earliest,
        )

    def _batches(self) -> dict[Node, Expr | None]:
        """For each node, the batch that it can take in slices. The planner must be able to give that another size."""
        nodes = dict.fromkeys(kernel.node for kernel in self._segment.kernels)
        if self._takes_all or not self._segment.temporaries:
            return nodes
        fixed = set(symbols(*(each.term for each in self._code.inputs if each.term.op != "symbol")))
        return {node: None if (batch := batch_of(node, self._segment.orders)) in fixed else batch for node in nodes}

    def _traffic(self, kernel: Kernel, batch: Expr | None) -> tuple[int, int, int]:
        """The last three fields of a launch."""
        if batch is None:
            return NONE, NONE, NONE
        code = self._code
        totals = dict.fromkeys((True, False), code.constant(0))
        for tensor in (each for each in kernel.parameters if isinstance(each, Tensor)):
            is_own = _first_extent(tensor) is batch
            totals[is_own] = code.multiply_add(self._size(tensor), code.constant(1), totals[is_own])
        return code.word(batch), totals[True], totals[False]


def _position_of(tensor: Tensor, kernel: Kernel) -> int:
    """Among the words of the kernel's arguments."""
    earlier = itertools.takewhile(lambda each: each is not tensor, kernel.parameters)
    return sum(1 + isinstance(each, Tensor) for each in earlier)


def _first_extent(tensor: Tensor) -> Expr | None:
    return tensor.shape[0] if tensor.shape and isinstance(tensor.shape[0], Expr) else None
