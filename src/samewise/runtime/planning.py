"""Runs a segment on the CPU: Python allocates its results, and the native planner does the rest."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from samewise.calls.arrays import NUMPY, Arrays, TorchArrays
from samewise.codegen import code
from samewise.codegen.baseline import baseline_of, host_target
from samewise.codegen.kernel import THREADS, Kernel, as_word
from samewise.compiler.device import Code
from samewise.compiler.planner import ENTRY_POINTS, planner_text
from samewise.compiler.planner.blueprint import Blueprint, blueprint_of
from samewise.compiler.planner.format import ARENA_BYTES, IS_SHARED, JOB, LATEST, NONE, PATIENCE, Chain, Head, Outcome
from samewise.compiler.planner.stages import as_one_kernel
from samewise.compiler.segments import Segment
from samewise.cpu import pool
from samewise.ir.dtypes import INDEX
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Condition, DataCheck
from samewise.ir.rewriting import symbols
from samewise.runtime import teams
from samewise.runtime.arenas import Arena, Arenas, guarded
from samewise.runtime.device import Places, Stopwatch, Values, sizes_key
from samewise.system import memory

# Python handles a signal only between native calls, and only on its main thread. Coming back can mean a wait of 5 ms
# for the interpreter's lock, so it is not done after every kernel.
_PATIENCE_NANOSECONDS = 30_000_000
_MOST_OWN_BYTES = 1 << 13
_DONE, _PAUSED = int(Outcome.DONE), int(Outcome.PAUSED)


class Planner:
    """The planner, linked into this process, and its pools of threads."""

    def __init__(self) -> None:
        target = baseline_of(host_target())
        names = *ENTRY_POINTS, *pool.ENTRY_POINTS, teams.ENTRY_POINT
        library = code.link_module(planner_text(target, *teams.team_functions(target)), names, target)
        self._run_in_team = library.addresses[teams.ENTRY_POINT]
        prepare, plan, run = (library.addresses[name] for name in ENTRY_POINTS)
        self.prepare = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(prepare)
        self.plan = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(plan)
        self.run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(run)
        self.pools = pool.Pools(library)

    def threaded(self, threads: int, arrays: Arrays) -> tuple[Callable[[Any], int], int]:
        """How to run a plan that shares its work, and the address of the pool for that."""
        # OpenMP would stop and start threads each time that the size of its team changed.
        is_pytorchs = isinstance(arrays, TorchArrays) and arrays.torch.get_num_threads() == threads
        if is_pytorchs and (run := teams.team_runner(self._run_in_team)) is not None:
            return run, self.pools.of(threads, for_guests=True)
        return self.run, self.pools.of(threads)


planner = functools.cache(Planner)


class Workspace:
    """The planner's memory for one call at a time. It keeps its latest plan, which is for the sizes in `key`."""

    def __init__(self, blueprint: Blueprint, tables: Any, kernels: Any) -> None:
        self.blueprint, self._held = blueprint, (tables, kernels)
        self.words = memory.allocate(8 * blueprint.workspace_words).data.cast("q")
        self.address = ctypes.c_void_p(NUMPY.address(self.words.obj))
        planner().prepare(self.address, tables.ctypes.data, kernels.ctypes.data)
        self.key: object = None
        self.failed: Condition | None = None
        self.shapes: Sequence[tuple[int, ...]] = ()
        # A small arena stays with its plan, since taking one costs more than a tiny model's kernels.
        self.own_arena: Arena | None = None
        self._inputs = struct.Struct(f"{len(blueprint.inputs)}q")

    def plan(self, inputs: Sequence[int]) -> int:
        """An `Outcome`, or the number of a condition."""
        try:
            self._inputs.pack_into(self.words, 8 * self.blueprint.words[Head.INPUT_AREA], *inputs)
        except struct.error:
            return Outcome.OVERFLOW
        return planner().plan(self.address)  # type: ignore[no-any-return]

    def chain_at(self, launch: int) -> Chain:
        start = self.blueprint.words[Head.CHAIN_AREA] + launch * len(Chain._fields)
        return Chain._make(self.words[start : start + len(Chain._fields)])


class PlannedSegment:
    """A `Runner`. Each call that is under way has a workspace and an arena of its own."""

    def __init__(
        self, segment: Segment, loaded: Code, constants: Mapping[Tensor, Any], arenas: Arenas, cache: int
    ) -> None:
        self._cache = cache
        self.segment, self._held, self._arenas, self._planner = segment, (loaded, constants), arenas, planner()
        self._offsets = {tensor: NUMPY.address(constants[tensor]) for tensor in segment.constants}
        self._kernels = np.array([loaded.entries[kernel.name] for kernel in segment.kernels], np.uint64)
        self._blueprint = blueprint_of(segment, self._offsets, cache)
        self._tables = np.array(self._blueprint.words, np.int64)
        terms = [each.term for each in self._blueprint.inputs]
        # Nearly always the inputs are the sizes themselves, and then they are their own key.
        self._takes_symbols = len(terms) > 1 and all(term.op == "symbol" and term.dtype is INDEX for term in terms)
        by_symbols = functools.partial(sizes_key, symbols=symbols(*terms))
        self._key = operator.itemgetter(*terms) if self._takes_symbols else by_symbols
        ends = list(itertools.accumulate((len(t.shape) for t in segment.live_out), initial=0))
        first = self._blueprint.words[Head.EXTENT_AREA]
        self._extents = [slice(first + start, first + end) for start, end in itertools.pairwise(ends)]
        # The patience is the word before the bases.
        self._set_bases = struct.Struct(f"{1 + pool.FIRST_TENSOR + len(segment.live_in) + len(segment.live_out)}q")
        self._positions = {each.positions for each in segment.overwrites}
        self._logs = {*self._positions, *(each.previous for each in segment.overwrites)}
        self._has_several = len(segment.kernels) > 1
        self._free: list[Workspace] = []

    def plan(self, values: Values) -> Workspace:
        """A workspace, which is the caller's, with the plan for these sizes or else the condition that they fail."""
        try:
            workspace = self._free.pop()
        except IndexError:
            workspace = Workspace(self._blueprint, self._tables, self._kernels)
        key = self._key(values)
        if key == workspace.key:
            return workspace
        outcome = workspace.plan(key if self._takes_symbols else _inputs(self._blueprint, values, is_exact=False))
        if outcome == Outcome.OVERFLOW:
            # Python's integers have no limit, so it can tell whether the call is really too large.
            blueprint, value = blueprint_of(self.segment, self._offsets, self._cache, takes_all=True), Evaluator(values)
            workspace = Workspace(blueprint, np.array(blueprint.words, np.int64), self._kernels)
            outcome = workspace.plan(_inputs(blueprint, values, is_exact=True))
            workspace.shapes = [value.shape(tensor.shape) for tensor in self.segment.live_out]
        else:
            workspace.key, workspace.shapes = key, [tuple(workspace.words[each]) for each in self._extents]
        if outcome == Outcome.TOO_LARGE:
            raise MemoryError("this input needs more memory than any machine has")
        size = workspace.words[ARENA_BYTES] if outcome == _DONE else 0
        if size > _MOST_OWN_BYTES or self._arenas.is_guarded:
            workspace.own_arena = None
        elif workspace.own_arena is None or len(workspace.own_arena[0]) < size:
            workspace.own_arena = (block := memory.allocate(size)), NUMPY.address(block)
        workspace.failed = None if outcome == _DONE else self.segment.conditions[outcome]
        return workspace

    def run(
        self,
        values: Values,
        places: Places,
        arrays: Arrays,
        stopwatch: Stopwatch | None,
        outputs: Sequence[Any] | None = None,
    ) -> Condition | DataCheck | None:
        """`outputs` are the arrays of the `live_out` tensors, if the caller has them already."""
        segment, workspace = self.segment, self.plan(values)
        failed: Condition | DataCheck | None = workspace.failed
        if failed is None:
            addresses, empty = [], functools.partial(guarded, arrays) if self._arenas.is_guarded else arrays.empty
            for tensor in segment.live_in:
                array = places[tensor]
                addresses.append(NUMPY.address(array) if isinstance(array, np.ndarray) else array.data_ptr())
            for k, tensor in enumerate(segment.live_out):
                if self._logs and tensor in self._logs:
                    places[tensor] = array = self._new_log(tensor, workspace.shapes[k])
                    addresses.append(NUMPY.address(array))
                else:
                    places[tensor] = array = outputs[k] if outputs else empty(workspace.shapes[k], tensor.dtype)
                    addresses.append(arrays.address(array))
            if segment.kernels and (flag := self._execute(workspace, addresses, values, arrays, stopwatch)) != _DONE:
                failed = segment.first_check(flag)
        # After an exception it may be in the middle of a call, and is dropped.
        if workspace.key is not None:
            self._free.append(workspace)
        return failed

    def _new_log(self, tensor: Tensor, shape: tuple[int, ...]) -> Any:
        """The caller never sees one, and NumPy makes an array in a fifth of PyTorch's time."""
        is_guarded = self._arenas.is_guarded
        log = guarded(NUMPY, shape, tensor.dtype) if is_guarded else np.empty(shape, tensor.dtype.numpy)
        if tensor in self._positions:
            log.fill(NONE)  # Until its kernel has run, there is nothing to undo.
        return log

    def _execute(
        self, workspace: Workspace, addresses: list[int], values: Values, arrays: Arrays, stopwatch: Stopwatch | None
    ) -> int:
        words, planner = workspace.words, self._planner
        run, helpers = planner.threaded(values[THREADS], arrays) if words[IS_SHARED] else (planner.run, 0)
        may_pause = self._has_several and threading.get_ident() == threading.main_thread().ident
        patience = _PATIENCE_NANOSECONDS if may_pause else NONE
        arena = workspace.own_arena or self._arenas.take(words[ARENA_BYTES])
        try:
            self._set_bases.pack_into(words, 8 * PATIENCE, patience, 0, arena[1], helpers, *addresses)
            if stopwatch is not None:
                return self._execute_timed(run, workspace, Evaluator(values), stopwatch)
            while (outcome := run(workspace.address)) == _PAUSED:
                pass
            return outcome
        finally:
            if arena is not workspace.own_arena:
                self._arenas.give_back(arena)

    def _execute_timed(
        self, run: Callable[[Any], int], workspace: Workspace, value: Evaluator, stopwatch: Stopwatch
    ) -> int:
        """The slices of a batch count as one run of a kernel, and so does a chain."""
        timed: dict[int, tuple[Kernel, float]] = {}
        workspace.words[PATIENCE], outcome = 0, _PAUSED
        while outcome == _PAUSED:
            start = time.perf_counter()
            outcome = run(workspace.address)
            elapsed = time.perf_counter() - start
            if (launch := workspace.words[LATEST]) != NONE:
                kernel, earlier = timed.get(launch) or (self._launched(workspace, launch), 0.0)
                timed[launch] = kernel, earlier + elapsed
        for kernel, total in timed.values():
            stopwatch(kernel, value, total)
        return outcome

    def _launched(self, workspace: Workspace, first: int) -> Kernel:
        stages = self.segment.kernels[first : max(workspace.chain_at(first).last, first) + 1]
        return stages[0] if len(stages) == 1 else as_one_kernel(stages, workspace.words[JOB + pool.TASKS])


def _inputs(blueprint: Blueprint, values: Values, is_exact: bool) -> list[int]:
    """Unless it `is_exact`, a whole number that does not fit in a word is left as it is."""
    value, words = Evaluator(values), []
    for term, saturates in blueprint.inputs:
        number = max(-(2**62), min(value(term), 2**62)) if saturates else value(term)
        words.append(number if term.dtype is INDEX and not is_exact else as_word(number, term))
    return words
