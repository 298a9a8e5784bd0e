"""`Program.run` as native code: `i32 (model, inputs, outputs, message)`."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from samewise.codegen import instructions
from samewise.codegen.builder import Register, Variable
from samewise.codegen.instructions import stored_kind
from samewise.codegen.kernel import THREADS
from samewise.codegen.targets import Target
from samewise.codegen.words import Words
from samewise.compiler.build import Executable
from samewise.compiler.planner.blueprint import blueprint_of
from samewise.compiler.planner.format import ARENA_BYTES, BASES, NONE, PATIENCE, Head, Outcome
from samewise.compiler.segments import Segment
from samewise.errors import CompileError, located
from samewise.export import handle
from samewise.export.interface import DATA, DTYPE, DTYPE_CODES, RANK, SHAPE, TENSOR_WORDS, Status
from samewise.export.native import Routine
from samewise.export.programs import CodePath, type_of
from samewise.export.sizes import TOO_LARGE, Sizes
from samewise.export.threads import pool_for
from samewise.export.undoing import UndoLog
from samewise.export.weights import Weights
from samewise.ir.dtypes import BOOL, DType
from samewise.ir.elements import Tensor
from samewise.ir.expr import LARGEST_SIZE, Shape, dtype_of
from samewise.ir.graph import Alias, Condition, DataCheck, Failure, Read
from samewise.ir.printer import formula
from samewise.ir.scalars import all_of, any_of, equal, maximum, minimum
from samewise.ir.trace import Slot
from samewise.system.memory import LINE

_STATUSES = {Failure.CHECK: Status.BAD_INPUT, Failure.GUARD: Status.NOT_SAVED, Failure.ASSUMPTION: Status.NEEDS_GENERAL}


class ProgramWriter:
    """A function that fails leaves in `outputs` what it has allocated, for its caller to free."""

    def __init__(self, name: str, path: CodePath, program: Executable, weights: Weights, target: Target) -> None:
        self.f = f = Routine(name, ["ptr", "ptr", "ptr"])
        self._path, self._program, self._graph, self._weights = path, program, program.graph, weights
        self._model, self._inputs, self._outputs, _ = f.parameters
        self._sizes, self._cache = Sizes(f), target.cache
        self._sizes.values[THREADS] = f.word(self._model, handle.THREADS)
        self._constants = f.word(self._model, handle.WEIGHTS, "ptr")
        self._leaves: list[Register] = []
        self._places: dict[Tensor, Register] = {}
        self._segments = program.segments()
        self._owned = {tensor: f.variable(f.null) for segment in self._segments for tensor in segment.live_out}
        self._undo = UndoLog(f, self._graph)
        self._workspace, self._arena = f.variable(f.null), f.variable(f.null)

    def write(self) -> Routine:
        f = self.f
        self._bind()
        self._undo.bind(self._places)
        for segment in self._segments:
            self._run(segment)
            for tensor in (tensor for tensor in self._owned if tensor in segment.dead):
                f.free(self._owned[tensor].get())
                self._owned[tensor].set(f.null)
        given: set[Tensor] = set()
        outputs = [(result, self._outputs.at(k * TENSOR_WORDS, "i64")) for k, result in enumerate(self._graph.results)]
        unfilled = [(result, output) for result, output in outputs if not self._give(result, output, given)]
        written = [(e.tensor, new, self._bytes(new)) for e, new in self._graph.writes if new not in self._graph.aliases]
        # Nothing can fail from here on, so these copies need no undoing.
        for destination, source, size in written:
            f.copy(self._places[destination], self._places[source], size)
        for result, output in unfilled:
            self._fill(result, f.word(output, DATA, "ptr"))
        f.finish()
        with f.when(~f.status.get().equals(Status.OK)):
            self._undo.emit(self._owned)
        for block in (self._workspace, *self._owned.values()):
            f.free(block.get())
        with f.when(~self._arena.get().equals(f.null)):
            f.free(f.exchange(self._model.at(handle.ARENA, "i64"), self._arena.get()))
        f.leave(f.status.get())
        return f

    def _bind(self) -> None:
        f, fixed = self.f, self._path.recording.fixed
        tensors = [self._inputs.at(k * TENSOR_WORDS, "i64") for k in range(len(self._path.inputs))]
        for k, (port, tensor) in enumerate(zip(self._path.inputs, tensors, strict=True)):
            fits = f.word(tensor, DTYPE).equals(DTYPE_CODES[port.dtype]) & f.word(tensor, RANK).equals(len(port.shape))
            f.require(
                fits, Status.OTHER_SIGNATURE, f"input {k} ({port.name}) must be {port.dtype}, of rank {len(port.shape)}"
            )
            is_empty = f.constant(False, "i1")
            for extent in (f.word(tensor, SHAPE + axis) for axis in range(len(port.shape))):
                f.require(f.compare("ule", extent, LARGEST_SIZE), Status.BAD_INPUT, f"input {k} has an impossible size")
                is_empty |= extent.equals(0)
            data = f.word(tensor, DATA)
            f.require(is_empty | ~data.equals(0), Status.BAD_INPUT, f"the data of input {k} is NULL")
            is_aligned = (data % port.dtype.part.itemsize).equals(0)
            f.require(is_aligned, Status.BAD_INPUT, f"the data of input {k} is misaligned")
            if k in fixed:
                bits = fixed[k] if isinstance(fixed[k], int) else struct.unpack("q", struct.pack("d", fixed[k]))[0]
                same = f.load(f.word(tensor, DATA, "ptr"), "i64").equals(bits)
                f.require(same, Status.NOT_SAVED, f"the model was not saved for this value of input {k}")
        free = [tensor for k, tensor in enumerate(tensors) if k not in fixed]
        for argument, tensor in zip(self._graph.arguments, free, strict=True):
            self._leaves.append(f.word(tensor, DATA, "ptr"))
            if argument.value is not None:
                self._sizes.values[argument.value] = f.load(self._leaves[-1], stored_kind(dtype_of(argument.value)))
            self._sizes.values.update({size: f.word(tensor, SHAPE + axis) for axis, size in enumerate(argument.shape)})
        self._bind_externals()

    def _bind_externals(self) -> None:
        f, spans = self.f, {}
        for external in self._graph.externals:
            start = self._places[external.tensor] = self._pointer(external.positions[0])
            if external.positions[0] >= len(self._leaves):
                self._require_plain(external.positions[0], "writes to")
                continue
            argument, dtype = self._graph.arguments[external.positions[0]], self._graph.dtypes[external.positions[0]]
            size = self._sizes.bytes(argument.shape, dtype)
            spans[external] = start, start.at(size, "i8")
            if external.flat:
                strides = map(self._sizes, _contiguous_strides(argument.shape))
                self._sizes.values.update(zip(argument.strides, strides, strict=True))
                self._sizes.values[argument.offset] = f.constant(0)
                self._sizes.values[external.tensor.shape[0]] = size // dtype.itemsize
        written = [external for external, _ in self._graph.writes]
        for (one, (start, end)), (other, (first, last)) in itertools.combinations(spans.items(), 2):
            if one in written or other in written:
                apart = f.compare("ule", end, first) | f.compare("ule", last, start)
                apart |= start.equals(end) | first.equals(last)
                f.require(apart, Status.NOT_SAVED, "an input that the model writes to overlaps another")

    def _bytes(self, tensor: Tensor) -> Register:
        return self._sizes.bytes(tensor.shape, tensor.dtype)

    def _run(self, segment: Segment) -> None:
        f = self.f
        for condition in segment.conditions:
            self._require(self._sizes(condition.holds), condition)
        logs = [node.positions for node in segment.overwrites]
        for tensor in segment.live_out:
            self._places[tensor] = f.allocate(size := self._bytes(tensor))
            self._owned[tensor].set(self._places[tensor])
            if tensor in logs:
                self._undo.start(tensor, self._places[tensor], size)
        if segment.kernels:
            flag = self._run_kernels(segment)
            for number in segment.flags.values():
                self._require(~flag.equals(number), segment.first_check(number))
        if isinstance(cut := segment.cut, Read):
            dtype = cut.source.dtype
            value = f.load(self._pointer(cut.source), stored_kind(dtype))
            value = ~value.equals(0) if dtype is BOOL else value
            if dtype.is_half:
                value, dtype = instructions.cast(value, dtype, dtype.computed_as), dtype.computed_as
            self._sizes.values[cut.symbol] = (
                value if dtype is cut.symbol.dtype else instructions.cast(value, dtype, cut.symbol.dtype)
            )

    def _run_kernels(self, segment: Segment) -> Register:
        """Gives the planner's outcome."""
        f, constants = self.f, self._program.constants
        offsets = {each: self._weights.offset_of(constants[each]) for each in segment.constants}
        blueprint = blueprint_of(segment, offsets, self._cache)
        workspace = Words(f.allocate(8 * blueprint.workspace_words))
        f.free(self._workspace.get())
        self._workspace.set(workspace.start)
        kernels = [f.function_named(kernel.name, "void (ptr, ptr, i64, i64, ptr)") for kernel in segment.kernels]
        f.call("samewise_prepare", [workspace.start, f.table(blueprint.words), f.table(kernels, "ptr")])
        for position, each in enumerate(blueprint.inputs, blueprint.words[Head.INPUT_AREA]):
            workspace[position] = self._sizes.word(each.term)
        f.require(f.call("samewise_plan", [workspace.start], "i64").equals(Outcome.DONE), Status.NO_MEMORY, TOO_LARGE)
        arena, helpers = self._reserve(workspace[ARENA_BYTES]), pool_for(f, self._sizes(THREADS))
        outside = map(self._pointer, (*segment.live_in, *segment.live_out))
        for position, base in enumerate([self._constants, arena, helpers, *outside], BASES):
            workspace[position] = base
        workspace[PATIENCE] = NONE
        return f.call("samewise_run", [workspace.start], "i64")

    def _require(self, holds: Register, node: Condition | DataCheck) -> None:
        reason = node.reason
        needs = f"needs {formula(node.shown)}" if isinstance(node, Condition) else ""
        if reason.failure is Failure.CHECK:
            shown = [f"({', '.join(map(formula, v))})" if isinstance(v, tuple) else formula(v) for v in reason.values]
            message = located(f"{reason.error}: {reason.message.format(*shown)}", reason.origin, needs)
        else:
            message = located("this path of the model was not saved", reason.origin, needs)
        self.f.require(holds, Status.NO_MEMORY if reason.error == "MemoryError" else _STATUSES[reason.failure], message)

    def _reserve(self, size: Register) -> Register:
        """The model keeps one arena between calls. Its first line holds its size."""
        f, arena = self.f, self._arena
        with f.when(arena.get().equals(f.null)):
            arena.set(f.exchange(self._model.at(handle.ARENA, "i64"), f.null))
        room = f.load(f.select(arena.get().equals(f.null), f.table([-1]), arena.get()), "i64")
        with f.when(room < size):
            f.free(arena.get())
            arena.set(f.null)
            arena.set(f.allocate(size + LINE))
            f.store(size, arena.get())
        return arena.get().at(LINE, "i8")

    def _pointer(self, base: Tensor | int) -> Register:
        if isinstance(base, Tensor):
            return self._places[base] if base in self._places else self._stored(self._program.constants[base])
        if base < len(self._leaves):
            return self._leaves[base]
        return self._stored(self._path.recording.weights[base - len(self._leaves)])

    def _stored(self, array: np.ndarray[Any, Any]) -> Register:
        return self._constants.at(self._weights.offset_of(array), "i8")

    def _give(self, result: Any, output: Register, given: set[Tensor]) -> bool:
        """Gives an output its shape and its memory. Returns whether that memory holds the result already."""
        f, (dtype, shape) = self.f, type_of(result, self._graph, self._path.recording)
        for position, value in enumerate([DTYPE_CODES[dtype], len(shape), *shape], DTYPE):
            f.set_word(output, position, self._sizes(value))
        if isinstance(result, Tensor) and result in self._owned and result not in given:
            given.add(result)
            self._owned[result].set(f.null)
            f.set_word(output, DATA, self._places[result])
            return True
        f.set_word(output, DATA, data := f.allocate(self._sizes.bytes(shape, dtype)))
        if isinstance(result, Alias):
            if result.is_conjugate:
                raise CompileError(
                    "the model returns a lazily conjugated view, which C cannot: call resolve_conj() on it"
                )
            self._require_plain(result.base, "returns a view of")
            self._require_inside(result)
            for term in (result.offset, *result.strides):
                self._sizes(term)
        elif not isinstance(result, Tensor | Slot):
            number = self._sizes(result)
            f.store(number.resize("i8", signed=False) if dtype is BOOL else number, data)
            return True
        return False

    def _fill(self, result: Any, data: Register) -> None:
        f, (dtype, shape) = self.f, type_of(result, self._graph, self._path.recording)
        size = self._sizes(math.prod(shape, start=dtype.itemsize))
        if isinstance(result, Alias):
            start = self._pointer(result.base).at(self._sizes(result.offset), stored_kind(dtype))
            extents, strides = (list(map(self._sizes, each)) for each in (shape, result.strides))
            with f.when(size > 0):
                self._gather(f.variable(data), start, extents, strides, dtype)
        else:
            f.copy(data, self._pointer(result.number if isinstance(result, Slot) else result), size)

    def _require_inside(self, view: Alias) -> None:
        base = view.base if isinstance(view.base, Tensor) else Slot(view.base)
        dtype, shape = type_of(base, self._graph, self._path.recording)
        reach = [(extent - 1) * stride for extent, stride in zip(view.shape, view.strides, strict=True)]
        first, last = (view.offset + sum(end(each, 0) for each in reach) for end in (minimum, maximum))
        fits = all_of(first >= 0, (last + 1) * view.dtype.itemsize <= math.prod(shape, start=dtype.itemsize))
        holds = any_of(fits, *(equal(extent, 0) for extent in view.shape))
        self.f.require(self._sizes(holds), Status.BAD_INPUT, "RuntimeError: a result reaches outside its array")

    def _require_plain(self, base: Tensor | int, use: str) -> None:
        if isinstance(base, int) and (index := base - len(self._leaves)) >= 0:
            weight = self._path.recording.trace.weights[index]
            if weight.example.strides != _contiguous_strides(weight.example.shape):
                raise CompileError(f"the model {use} {weight.name}, which is not contiguous")

    def _gather(
        self, cursor: Variable, source: Register, extents: Sequence[Register], strides: Sequence[Register], dtype: DType
    ) -> None:
        f, kind = self.f, stored_kind(dtype)
        if not extents:
            f.store(f.load(source, kind), cursor.get())
            cursor.set(cursor.get().at(1, kind))
            return
        with f.loop(0, extents[0]) as index:
            self._gather(cursor, source.at(index * strides[0], kind), extents[1:], strides[1:], dtype)


def _contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
