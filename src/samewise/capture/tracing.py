"""`capture`: from a model and one call of it to a trace."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from samewise.calls.trees import Structure
from samewise.capture import private
from samewise.capture.carrying import Carrier, Uncarried, ask_to_carry
from samewise.capture.functions import COMPUTES_GRADIENTS
from samewise.capture.marks import copy_leaves
from samewise.capture.origins import origin_of
from samewise.capture.recorder import objection_to
from samewise.capture.runs import LOCK, Model, TracedRun, name_inputs, run_plain, run_traced, survey_of, tensors_kept
from samewise.capture.state import refuse_state
from samewise.capture.survey import Survey
from samewise.errors import Unsupported
from samewise.ir.trace import Trace


@dataclass(frozen=True)
class Capture:
    """A trace, and what ties it to the model.

    `weights` are the model's own tensors, one for each of `trace.weights`, and `written` are the indices of those whose
    memory the call changes. The leaves of `result` are `trace.outputs`. `changed` names the attributes that the
    call set and the trace does not. `draws` says that the call drew random numbers.
    """

    trace: Trace
    weights: tuple[torch.Tensor, ...]
    result: Structure
    written: tuple[int, ...] = ()
    changed: tuple[str, ...] = ()
    draws: bool = False


def capture(model: Model, structure: Structure, leaves: Sequence[Any], survey: Survey | None = None) -> Capture:
    """Traces `model(*args, **kwargs)`, where `leaves, structure = flatten((args, kwargs), ...)`.

    Leaves are tensors, and the ints and floats that are to be symbolic. Neither they nor the model change. An error of
    the model's own propagates; `Unsupported` says that no trace can hold this call. A `survey` must be fresh, and
    gains what the run comes across. For a `Carrier`, `Uncarried` gives the further places that it has to carry.
    """
    # A context variable that the model sets could not be unset again.
    return contextvars.copy_context().run(_capture, model, structure, leaves, survey)


def _capture(model: Model, structure: Structure, leaves: Sequence[Any], survey: Survey | None) -> Capture:
    private.require()
    _check_inputs(model, structure, leaves)
    with LOCK:
        survey = survey or survey_of(model, structure)
        _check_modules(survey)

        def run() -> TracedRun:
            return run_traced(model, structure, leaves, survey)

        try:
            traced = run()
            is_strict = isinstance(model, Carrier) and model.stores
            if is_strict:
                ask_to_carry(survey)
            changed = refuse_state(traced, survey, run, is_strict)
        except (Unsupported, Uncarried):
            raise
        except Exception as error:
            survey.restore()
            raise _blame(error, model, structure, leaves, survey) from error.__cause__
        finally:
            survey.restore()
    if len(gpus := set(traced.trace.devices.values()) - {"cpu"}) > 1:
        raise Unsupported(f"the model uses more than one GPU: {', '.join(sorted(gpus))}")
    recorder = traced.recorder
    written = tuple(sorted(recorder.written_weights))
    return Capture(
        traced.trace, tuple(recorder.weight_tensors), traced.result, written, tuple(changed), recorder.has_drawn
    )


def _check_inputs(model: Model, structure: Structure, leaves: Sequence[Any]) -> None:
    for name, leaf in zip(name_inputs(model, structure), leaves, strict=True):
        if isinstance(leaf, torch.Tensor):
            if objection := objection_to(leaf):
                raise Unsupported(f"input {name} is {objection}")
            if leaf.is_conj() or leaf.is_neg():
                raise Unsupported(f"input {name} is a lazily conjugated or negated view")


def _check_modules(survey: Survey) -> None:
    if survey.iterators and not survey.mentioned.isdisjoint(("next", "__next__", "send")):
        raise Unsupported(f"the model may advance the iterator {survey.iterators[0]}")
    for module in survey.modules:
        # Its first call would change its class and its parameters, which nothing can put back.
        if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
            raise Unsupported(f"{survey.name_of(module) or 'the model'} is a lazy module that has not yet been called")


def _blame(error: Exception, model: Model, structure: Structure, leaves: Sequence[Any], survey: Survey) -> Exception:
    """What to raise for an error in a traced run. A plain run tells whether it is the model's own."""
    try:
        with tensors_kept(survey, ()):
            run_plain(model, structure, copy_leaves(leaves))
    except Exception as own:
        survey.restore()
        if torch.is_grad_enabled() and _runs_with_gradients(model, structure, leaves, survey):
            return Unsupported(COMPUTES_GRADIENTS, origin_of(own))
        return error if type(own) is type(error) else own
    return Unsupported(f"the model raises {error!r} only while it is traced", origin_of(error))


def _runs_with_gradients(model: Model, structure: Structure, leaves: Sequence[Any], survey: Survey) -> bool:
    gradients = [(x, x.grad) for x in survey.tensors if x.requires_grad and x.is_leaf]
    try:
        for tensor, _ in gradients:
            tensor.grad = None
        with tensors_kept(survey, ()), torch.enable_grad():
            run_plain(model, structure, copy_leaves(leaves))
    except Exception:
        return False
    finally:
        for tensor, gradient in gradients:
            tensor.grad = gradient
    return True
