"""One trace of a model, and the programs that are made of it."""

from __future__ import annotations

import builtins
import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samewise.calls.arrays import NUMPY, Arrays, is_conjugate, torch_arrays
from samewise.calls.effects import Effects, replaced_leaves
from samewise.calls.rooms import Room
from samewise.calls.signatures import Signature, overlapping
from samewise.calls.trees import Structure
from samewise.errors import Unsupported, located
from samewise.ir.dtypes import DType
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Term
from samewise.ir.formats import PrecisionPlan
from samewise.ir.graph import Condition, DataCheck, Failure, Graph
from samewise.ir.printer import formula
from samewise.ir.rewriting import symbols
from samewise.ir.scalars import parts_of
from samewise.ir.trace import TensorExample, Trace
from samewise.operators.builder import Objection
from samewise.operators.lowering import lower
from samewise.passes.apply_plan import apply_plan
from samewise.runtime.device import Stopwatch
from samewise.runtime.engine import Engine
from samewise.runtime.placing import gpu_of
from samewise.runtime.prefix import SharedPrefix, prefix_names
from samewise.runtime.program import Miss, Program


@dataclass(frozen=True)
class Recording:
    """All that a variant is made from. `weights` are tensors or arrays, one for each of the trace's.

    `fixed` has the numbers among the call's leaves that the trace takes as constants, by position; the others are its
    inputs. `groups` are the inputs whose memory overlapped, which matters only if the trace writes. `state` are the
    indices of the weights that another path writes. One from a file may have a `plan` of precisions.
    """

    signature: Signature
    fixed: Mapping[int, int | float]
    groups: tuple[tuple[int, ...], ...]
    trace: Trace
    weights: Sequence[Any]
    result: Structure
    state: tuple[int, ...] = ()
    plan: PrecisionPlan | None = None


def lower_recording(
    recording: Recording,
    groups: Sequence[tuple[int, ...]] = (),
    general: bool = False,
    stop: int | None = None,
    objection_to: Objection = lambda _: None,
    may_recall: bool = False,
) -> Graph:
    trace = recording.trace
    for weight in trace.weights:
        if not isinstance(weight.example.dtype, DType):
            raise Unsupported(f"{weight.name} is of {weight.example.dtype.name}, which samewise does not support")
    pairs = zip(recording.weights, trace.weights, strict=True)
    arrays = [_as_constant(tensor, weight.example) for tensor, weight in pairs]
    graph = lower(
        trace,
        arrays,
        groups,
        state=recording.state,
        general=general,
        stop=stop,
        objection_to=objection_to,
        may_recall=may_recall,
    )
    return graph if recording.plan is None else apply_plan(graph, recording.plan)


def _as_constant(tensor: Any, example: TensorExample) -> Any:
    """Lowering reads integers and single numbers. Any other weight on a GPU can stay there."""
    assert isinstance(example.dtype, DType)
    stays = example.device != "cpu" and example.dtype.is_float and tensor.numel() > 1
    return tensor.detach() if stays else NUMPY.adopt(tensor, example.dtype)


class Variant:
    """Raises `Unsupported` if the trace cannot be lowered. The `plan` is by default the recording's or the engine's."""

    # Whether its graphs may be found in the cache by its trace.
    RECALLS = True

    def __init__(self, recording: Recording, engine: Engine, plan: PrecisionPlan | None = None) -> None:
        self.recording, self.engine, self.plan = recording, engine, plan or recording.plan or engine.plan
        self.gpu = recording.trace.gpu
        self.device = engine.device_for(self.gpu)
        self._awaits_verifying = self.device.is_gpu
        self._groups: tuple[tuple[int, ...], ...] = ()
        graph = self._lower()
        if graph.writes and recording.groups:
            self._groups = recording.groups
            graph = self._lower()
        prefixes = functools.partial(prefix_names, recording.trace, recording.weights, recording.fixed)
        self._replacements = {} if self.device.is_gpu else _replaced_inputs(recording)
        self.program = Program(graph, engine, self.device, functools.cache(prefixes), self._replacements)
        self._others: dict[int | None, Program] = {}
        inputs = len(recording.trace.inputs)
        self.state = [e.positions[0] for e in graph.externals if e.positions[0] >= inputs]
        self._fixed = [(position, repr(value)) for position, value in recording.fixed.items()]
        used_in_place = [recording.weights[position - inputs] for position in (*self.state, *_returned(graph, inputs))]
        self._weights = tuple(recording.weights) if used_in_place else ()
        if any(map(is_conjugate, used_in_place)):
            raise Unsupported("a weight that is a lazily conjugated view keeps changing, or is returned")
        if any(set(group) & {k - inputs for k in self.state} for group in overlapping(self._weights)):
            raise Unsupported("the model writes to a weight that shares its memory with another")
        self._is_plain = graph.is_one_segment and not (graph.roundings or recording.result.cls is Effects)
        self._takes_leaves = not (graph.writes or self._fixed or self._weights)

    def _lower(self, general: bool = False, stop: int | None = None) -> Graph:
        recording = dataclasses.replace(self.recording, plan=self.plan)
        # What a GPU objects to depends on PyTorch's settings.
        may_recall = self.RECALLS and not self.device.is_gpu
        return lower_recording(recording, self._groups, general, stop, self.device.objection_to, may_recall)

    @functools.cached_property
    def unlowered(self) -> Variant:
        """The same variant with no layer in a lower format."""
        twin = copy.copy(self)
        twin.program = self.general_program()
        return twin

    @functools.cached_property
    def may_draw(self) -> bool:
        """Only an operator in PyTorch can draw random numbers."""
        return bool(self.program.graph.fallbacks)

    def takes_as_fixed(self, tensor: Any) -> bool:
        positions = enumerate(self.recording.weights, len(self.recording.trace.inputs))
        return any(weight is tensor and position not in self.state for position, weight in positions)

    def inputs_of(self, leaves: Sequence[Any]) -> Sequence[Any] | None:
        """The trace's inputs in a call of the right signature, or None if the variant is not for this call."""
        if self._fixed:
            if any(repr(leaves[position]) != value for position, value in self._fixed):
                return None
            leaves = [leaf for position, leaf in enumerate(leaves) if position not in self.recording.fixed]
        if self.program.graph.writes:
            state = [self._weights[position - len(leaves)] for position in self.state]
            if overlapping([*leaves, *state]) != self._groups:
                return None
        return leaves

    def run(
        self,
        inputs: Sequence[Any],
        arrays: Arrays,
        stopwatch: Stopwatch | None = None,
        prefix: SharedPrefix | None = None,
        free: Mapping[int, Room] = {},
    ) -> list[Any]:
        arrays = self.arrays_for(arrays)
        if self._awaits_verifying:
            from samewise.runtime.first_call import verify

            with self.engine.state_lock:
                verify(self.recording, inputs, self.state, self.rehearse)
            self._awaits_verifying = False
        leaves = (*inputs, *self._weights) if self._weights else inputs
        if self.state:
            with self.engine.state_lock:
                # Another thread may have changed the state since an earlier variant read it.
                return self._run(leaves, arrays, stopwatch, None, free)
        return self._run(leaves, arrays, stopwatch, prefix, free)

    def try_plainly(self, leaves: Sequence[Any], arrays: Arrays) -> list[Any] | None:
        """The results of a call that needs nothing but one segment which has been built. Otherwise None.

        No leaf may be a copy of the caller's array.
        """
        if not self._is_plain or self._awaits_verifying or not self.program.segments:
            return None
        try:
            if self._takes_leaves:
                return self.program.run(leaves, arrays if self.gpu is None else self.arrays_for(arrays))
            return None if (inputs := self.inputs_of(leaves)) is None else self.run(inputs, arrays)
        except (Miss, Unsupported):
            return None

    def arrays_for(self, given: Arrays) -> Arrays:
        """The kind of the results of a call whose arguments are of the `given` kind."""
        return torch_arrays(self.gpu) if self.gpu and given is not NUMPY else given

    def rehearse(self, leaves: Sequence[Any]) -> list[Any]:
        """A run that is no call of the user's. `leaves` are the inputs, then any stand-ins for the weights."""
        arrays = torch_arrays(self.gpu or gpu_of(leaves) or "cpu")
        return self._run((*leaves, *self._weights)[: len(self.program.graph.dtypes)], arrays, None, None, {})

    def _run(
        self,
        leaves: Sequence[Any],
        arrays: Arrays,
        stopwatch: Stopwatch | None,
        prefix: SharedPrefix | None,
        free: Mapping[int, Room],
    ) -> list[Any]:
        try:
            return self.program.run(leaves, arrays, stopwatch, prefix, free)
        except Miss as miss:
            if miss.reason.failure is not Failure.ASSUMPTION:
                raise
        return self.general_program().run(leaves, arrays, stopwatch, None, free)

    def general_program(self, stop: int | None = None) -> Program:
        with self.engine.lock:
            program = self._others.get(stop)
            if program is None:
                graph, replacements = self._lower(general=True, stop=stop), self._replacements if stop is None else {}
                program = self._others[stop] = Program(graph, self.engine, self.device, replacements=replacements)
            return program

    def first_failure(self, miss: Miss, inputs: Sequence[Any], arrays: Arrays) -> Miss:
        """Conditions on sizes are tested ahead of time, so a check on data may have come before the one that failed."""
        checks = (node.reason for node in miss.graph.nodes if isinstance(node, DataCheck))
        earlier = [reason for reason in checks if reason.step < miss.reason.step and reason.failure is Failure.CHECK]
        same = miss.reason.failure is Failure.CHECK and all(reason.error == miss.reason.error for reason in earlier)
        if isinstance(miss.node, Condition) and earlier and not same:
            try:
                self.general_program(miss.reason.step).run((*inputs, *self._weights), arrays)
            except Miss as sooner:
                return sooner
        return miss


def _replaced_inputs(recording: Recording) -> dict[int, int]:
    if recording.result.cls is not Effects:
        return {}
    leaves = replaced_leaves(recording.signature[0], recording.result)
    return {
        output: leaf - sum(k < leaf for k in recording.fixed)
        for output, leaf in leaves.items()
        if leaf not in recording.fixed
    }


def _returned(graph: Graph, inputs: int) -> list[int]:
    """The positions of the weights that are results, or whose views are."""
    bases = (getattr(result, "base", getattr(result, "number", None)) for result in graph.results)
    return [base for base in bases if isinstance(base, int) and base >= inputs]


def error_for(miss: Miss, *details: str) -> Exception:
    """Eager's type of error for a failed check, with the user's line and what the sizes had to be."""
    reason, value = miss.reason, Evaluator(miss.values)
    shown = [value.shape(each) if isinstance(each, tuple) else value(each) for each in reason.values]
    kind: type[Exception] = getattr(builtins, reason.error)
    return kind(located(reason.message.format(*shown), reason.origin, needs(miss), *details))


def needs(miss: Miss) -> str:
    """As in "needs x.shape[2] >= 2, and x has shape (1, 1, 1)"."""
    if not isinstance(miss.node, Condition) or not isinstance(miss.node.shown, Expr):
        return ""
    value = Evaluator(miss.values)
    broken: Term = next(part for part in parts_of("and", miss.node.shown) if not value(part))
    involved = symbols(broken)
    facts = []
    for argument in miss.graph.arguments:
        if any(each in involved for each in (*argument.shape, *argument.strides)):
            strides = f" and strides {value.shape(argument.strides)}" if argument.strides else ""
            facts.append(f"{argument.name} has shape {value.shape(argument.shape)}{strides}")
            involved = [each for each in involved if each not in (*argument.shape, *argument.strides)]
    facts += [f"{formula(each)} is {value(each)}" for each in involved]
    return f"needs {formula(broken)}, and {', '.join(facts)}"
