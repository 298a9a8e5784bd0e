"""One run of a model, watched or plain. Neither leaves a mark on tensors or generators."""

from __future__ import annotations

import contextlib
import functools
import inspect
import keyword
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from samewise.calls.trees import Structure, flatten, leaf_names, unflatten, walk
from samewise.capture.asserts import without_device_asserts
from samewise.capture.autocast import without_cached_casts
from samewise.capture.carrying import Carrier
from samewise.capture.dispatch import OperatorMode
from samewise.capture.functions import FunctionMode
from samewise.capture.marks import Backup, copy_leaves, foreign_random_state, random_state_kept
from samewise.capture.operands import note_operands
from samewise.capture.origins import call_model
from samewise.capture.patches import FOREIGN_DRAW, patched
from samewise.capture.recorder import Recorder, objection_to
from samewise.capture.survey import Survey
from samewise.capture.symbols import example_of, is_tensor_or_symbolic
from samewise.errors import Unsupported
from samewise.ir.trace import Slot, Trace
from samewise.system import forking

Model = Callable[..., Any]

# Runs swap functions in PyTorch, and put back the state of a model that another thread may be tracing too.
LOCK = forking.awaited(threading.RLock())


@dataclass(frozen=True)
class TracedRun:
    """`outputs` are the real values in the slots of `trace.outputs`."""

    recorder: Recorder
    trace: Trace
    result: Structure
    outputs: list[Any]


def survey_of(model: Model, structure: Structure) -> Survey:
    """Of the model, and of the arguments that are known by their identity alone, such as functions and modules."""
    survey = Survey(model.model, model.carried) if isinstance(model, Carrier) else Survey(model)
    for name, argument in name_arguments(model, structure):
        for path, node in walk(argument, name):
            if node.kind == "opaque":
                survey.extend(node.detail.value, path)
    return survey


def name_arguments(model: Model, structure: Structure) -> list[tuple[str, Structure]]:
    """Each argument of a call, with the name that the signature gives it."""
    positional, keywords = structure.children
    parameters = _parameters_of(getattr(model, "forward", model))
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")
    names += [f"{rest}[{index}]" for index in range(len(positional.children))]
    return [*zip(names, positional.children, strict=False), *zip(keywords.detail, keywords.children, strict=True)]


def _parameters_of(function: Model) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        script = getattr(function, "__wrapped__", function)
    if not isinstance(script, torch.ScriptMethod | torch.ScriptFunction):
        return []
    schema: Any = script.schema
    # The tracer makes up names such as `input.1`.
    names = [each.name.partition(".")[0] for each in schema.arguments[isinstance(script, torch.ScriptMethod) :]]
    is_usable = len(set(names)) == len(names) and all(x.isidentifier() and not keyword.iskeyword(x) for x in names)
    return [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names if is_usable]


def name_inputs(model: Model, structure: Structure) -> list[str]:
    return [path for name, argument in name_arguments(model, structure) for path in leaf_names(argument, name)]


def run_traced(model: Model, structure: Structure, leaves: Sequence[Any], survey: Survey) -> TracedRun:
    """Leaves the model's Python state as the run made it: `survey` can tell what changed, and restore it."""
    recorder = Recorder(survey.name_of, survey.tensors)
    operators = OperatorMode(recorder)
    draws_undone = random_state_kept(lambda: recorder.has_drawn)
    with draws_undone, torch.inference_mode(), without_cached_casts(), contextlib.closing(recorder):
        # A trace would freeze an attribute of a tensor. Without it, the run differs from a plain one, which has it.
        copies = copy_leaves(leaves, with_attributes=False)
        inputs = list(map(recorder.add_input, name_inputs(model, structure), copies))
        args, kwargs = unflatten(structure, inputs)
        arguments_before = flatten((args, kwargs), is_tensor_or_symbolic)
        random_state = foreign_random_state()
        try:
            with patched(survey, recorder), FunctionMode(recorder, operators), operators:
                result = call_model(model, args, kwargs)
        except Exception as error:
            note_operands(error, recorder)
            raise
        finally:
            if recorder.refusal is not None:
                raise recorder.refusal
        if random_state is not None and foreign_random_state() not in (random_state, None):
            raise Unsupported(FOREIGN_DRAW)
        _refuse_changed_arguments(model, arguments_before, flatten((args, kwargs), is_tensor_or_symbolic))
        outputs, result_structure = flatten(result, is_tensor_or_symbolic)
        _refuse_opaque_results(result_structure, structure, survey)
        _refuse_added_attributes(recorder, [*inputs, *outputs])
        for tensor in recorder.asked_for_gradients.values():
            survey.watch_answer(
                f"{survey.name_of(tensor)}.requires_grad", functools.partial(getattr, tensor, "requires_grad")
            )
        slots = tuple(_output_slot(recorder, output) for output in outputs)
        trace = Trace(tuple(recorder.inputs), tuple(recorder.weights), tuple(recorder.steps), slots)
        return TracedRun(recorder, trace, result_structure, list(map(example_of, outputs)))


def _output_slot(recorder: Recorder, output: Any) -> Slot:
    slot = recorder.refer(output)
    if not isinstance(slot, Slot):
        slot = recorder.compute("mul", slot, 1).slot  # A size that the model kept from an earlier trace.
    assert slot is not None
    return slot


def _refuse_changed_arguments(
    model: Model, before: tuple[list[Any], Structure], after: tuple[list[Any], Structure]
) -> None:
    old, new = iter(before[0]), iter(after[0])
    for (name, was), (_, now) in zip(name_arguments(model, before[1]), name_arguments(model, after[1]), strict=True):
        if was != now or any(next(old) is not next(new) for _ in leaf_names(was)):
            raise Unsupported(f"the model changes its argument {name}")


def _refuse_added_attributes(recorder: Recorder, leaves: Sequence[Any]) -> None:
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor) and vars(leaf) and not recorder.is_constant_shape(leaf):
            raise Unsupported(f"the model gives a tensor the attribute {next(iter(vars(leaf)))}")


def _refuse_opaque_results(result: Structure, arguments: Structure, survey: Survey) -> None:
    """An object that was there before the call is a constant. A new one may hide tensors, as a generator does."""
    given = {node for _, node in walk(arguments) if node.kind == "opaque"}
    for name, node in walk(result, "result"):
        is_new = node.kind == "opaque" and node not in given and survey.name_of(node.detail.value) is None
        if is_new and not isinstance(node.detail.value, type):
            raise Unsupported(f"{name} is a {node.cls.__name__}, which cannot be taken apart")


@contextlib.contextmanager
def tensors_kept(survey: Survey, written: Iterable[torch.Tensor], draws: bool = False) -> Iterator[None]:
    """For a run that no mode watches. It may write to any buffer, and to the tensors that its trace wrote."""
    buffers = [buffer for module in survey.modules for buffer in module.buffers(recurse=False)]
    backup = Backup(tensor for tensor in (*buffers, *written) if objection_to(tensor) is None)
    try:
        with random_state_kept(lambda: draws), torch.no_grad():
            yield
    finally:
        backup.restore()


def rehearse(model: Model, structure: Structure, leaves: Sequence[Any], written: Iterable[torch.Tensor]) -> None:
    """A plain run that leaves no mark on the model or the arguments."""
    with LOCK:
        survey = survey_of(model, structure)
        try:
            with tensors_kept(survey, written):
                copies = dict(zip(map(id, leaves), copy_leaves(leaves), strict=True))
                run_plain(model, structure, [copies[id(leaf)] for leaf in leaves])
        finally:
            survey.restore()


def run_plain(model: Model, structure: Structure, leaves: Sequence[Any]) -> Any:
    args, kwargs = unflatten(structure, leaves)
    with without_device_asserts(model, leaves):
        return call_model(model, args, kwargs)
