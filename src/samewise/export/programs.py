"""The programs of a saved model, generated for a target that this machine need not be able to run."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from samewise.calls.trees import leaf_names
from samewise.codegen.targets import Target
from samewise.compiler.build import Executable, build
from samewise.errors import CompileError, Unsupported, located
from samewise.export.interface import MAX_RANK
from samewise.ir.dtypes import FLOAT64, INDEX, INT64, DType
from samewise.ir.elements import Tensor
from samewise.ir.expr import Shape, dtype_of
from samewise.ir.graph import Alias, Condition, DataCheck, Failure, Graph, TorchCall
from samewise.ir.trace import Slot
from samewise.options import Options
from samewise.runtime.cpu import Cpu
from samewise.runtime.variant import Recording, lower_recording
from samewise.saving.confining import confine


@dataclass(frozen=True)
class Port:
    """An input or an output, as C sees it. A number is a tensor without axes."""

    name: str
    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class CodePath:
    """A variant. Its first program is the fast one; the second, if any, is for calls where an assumption fails."""

    recording: Recording
    programs: tuple[Executable, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @property
    def has_state(self) -> bool:
        graph = self.programs[0].graph
        return any(external.positions[0] >= len(graph.arguments) for external, _ in graph.writes)


def paths_of(recordings: Sequence[Recording], target: Target) -> list[CodePath]:
    """A C function has one form of arguments and results: that of the example. Variants of another are left out."""
    alike = [each for each in recordings if _form_of(each) == _form_of(recordings[0])]
    if len(alike) < len(recordings):
        left_out = f"{len(recordings) - len(alike)} of {len(recordings)} variants are left out"
        warnings.warn(f"{left_out}: they take or return other values than the example does", stacklevel=2)
    device = Cpu(target, runs_here=False)
    try:
        # C passes contiguous tensors, so the variants that were traced on such come first.
        return [_path_of(each, device) for each in sorted(alike, key=_has_strides)]
    except Unsupported as refusal:
        raise CompileError(located(refusal.reason, refusal.origin)) from None


def _form_of(recording: Recording) -> tuple[object, ...]:
    return recording.signature[0], leaf_names(recording.result)


def _has_strides(recording: Recording) -> bool:
    return any(not isinstance(kind, str) and kind[2] is not None for kind in recording.signature[1])


def _path_of(recording: Recording, device: Cpu) -> CodePath:
    graph = _lowered(recording)
    inputs = [
        Port(each.name, dtype if each.value is None else _number_type(each.value), each.shape)
        for each, dtype in zip(graph.arguments, graph.dtypes, strict=False)
    ]
    for position, number in sorted(recording.fixed.items()):
        inputs.insert(position, Port(f"the number {number!r}", INT64 if isinstance(number, int) else FLOAT64, ()))
    names = leaf_names(recording.result, "result")
    outputs = [
        Port(name, *type_of(result, graph, recording)) for name, result in zip(names, graph.results, strict=True)
    ]
    for port in (*inputs, *outputs):
        if len(port.shape) > MAX_RANK:
            raise CompileError(f"{port.name} has {len(port.shape)} axes, and a tensor in C has at most {MAX_RANK}")
    graphs = [graph]
    if any(isinstance(n, Condition | DataCheck) and n.reason.failure is Failure.ASSUMPTION for n in graph.nodes):
        graphs.append(_lowered(recording, general=True))
    return CodePath(recording, tuple(build(each, device, Options()) for each in graphs), tuple(inputs), tuple(outputs))


def type_of(result: Any, graph: Graph, recording: Recording) -> tuple[DType, Shape]:
    if isinstance(result, Tensor | Alias):
        return result.dtype, result.shape
    if isinstance(result, Slot):
        shapes = [*(each.shape for each in graph.arguments), *(each.shape for each in recording.weights)]
        return graph.dtypes[result.number], tuple(shapes[result.number])
    return _number_type(result), ()


def _number_type(number: Any) -> DType:
    return INT64 if dtype_of(number) is INDEX else dtype_of(number)


def _lowered(recording: Recording, general: bool = False) -> Graph:
    """As a loaded model does it: whatever the file says, the program stays inside its tensors."""
    graph = lower_recording(recording, general=general)
    for node in graph.nodes:
        if isinstance(node, TorchCall):
            raise CompileError(located(f"{node.step.operator} needs PyTorch: {node.why}", node.step.origin))
    return confine(graph)
