"""A live model that never loses a gradient."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from samewise.calls.effects import Effects
from samewise.calls.signatures import Invocation, describe
from samewise.calls.trees import Structure, flatten, unflatten
from samewise.capture import is_autocast_on, private
from samewise.ir.elements import Tensor
from samewise.ir.graph import Alias
from samewise.ir.trace import Slot
from samewise.model.fallbacks import Fallback, Fallbacks
from samewise.model.following.original import Original
from samewise.model.gradients import Rerun, differs, obstacle_in_history, obstacle_to_rerunning, with_gradients
from samewise.model.live import LiveModel
from samewise.runtime.device import Stopwatch
from samewise.runtime.engine import Engine
from samewise.runtime.prefix import SharedPrefix
from samewise.runtime.variant import Variant


class _NeedsPyTorch(Exception):
    """Only PyTorch can give this call its gradients, for the reason in the message."""


class DifferentiableModel(LiveModel):
    """With gradients on, compiled code runs only if the call can be made again later to the same effect.

    Within `plainly()`, the original and all its layers run in PyTorch. Such calls are reported to `exceptions`.
    """

    def __init__(
        self,
        original: Original,
        engine: Engine,
        fallbacks: Fallbacks,
        exceptions: Fallbacks,
        plainly: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        super().__init__(original, engine, fallbacks)
        self._exceptions, self._plainly = exceptions, plainly
        # For a variant and its tensors that require gradients, the results that then do. Or why they are not ours.
        self._marked: weakref.WeakKeyDictionary[Variant, dict[tuple[bool, ...], list[int] | str]]
        self._marked = weakref.WeakKeyDictionary()

    def invoke(self, call: Invocation, stopwatch: Stopwatch | None = None) -> Any:
        if not torch.is_grad_enabled() or call.given is None:
            return super().invoke(call, stopwatch)
        try:
            if private.are_saved_tensors_hooked():
                raise _NeedsPyTorch("it is inside a checkpoint, or something else that handles saved tensors")
            return self._dispatch(call, stopwatch, may_cut_short=False)
        except _NeedsPyTorch as reason:
            self._exceptions.report([Fallback("a call with gradients on", str(reason))])
        with self._plainly():
            return self._run_eagerly(call, stopwatch)

    def _run_eagerly(self, own: Invocation, stopwatch: Stopwatch | None = None, with_gradients: bool = False) -> Any:
        return super()._run_eagerly(own, stopwatch, torch.is_grad_enabled() and own.given is not None)

    def _run(
        self,
        variant: Variant,
        inputs: Sequence[Any],
        call: Invocation,
        stopwatch: Stopwatch | None,
        prefix: SharedPrefix | None = None,
    ) -> Any:
        if not torch.is_grad_enabled() or call.given is None:
            return super()._run(variant, inputs, call, stopwatch, prefix)
        sources = [*call.leaves, *variant.recording.weights]
        pattern = tuple([getattr(each, "requires_grad", False) for each in sources])
        count, known = len(call.leaves), self._marked.setdefault(variant, {})
        if isinstance(marked := known.get(pattern), str):
            raise _NeedsPyTorch(marked)
        if not any(pattern) and (marked is not None or _obstacle_in(variant, call)):
            known[pattern] = []
            return super()._run(variant, inputs, call, stopwatch, prefix)
        arguments = [each for each, requires in zip(call.leaves, pattern, strict=False) if requires]
        weights = [each for each, requires in zip(sources[count:], pattern[count:], strict=True) if requires]
        if reason := _obstacle_in(variant, call) or obstacle_to_rerunning(arguments, weights):
            raise _NeedsPyTorch(reason)
        results, structure = flatten(super()._run(variant, inputs, call, stopwatch, prefix), torch.is_tensor)
        run = self._eager_for(describe(*call.arguments).signature[0], tuple(call.arguments[1]))
        tolerance = self.engine.options.tolerance or 0.0
        if marked is None:
            # A trace is made without gradients, so the first such call learns from PyTorch which results have them.
            theirs, _ = flatten(result := run(call.leaves), torch.is_tensor)
            marked = [k for k, each in enumerate(theirs) if each.requires_grad]
            if marked or any(pattern):
                same = len(theirs) == len(results) and not any(map(differs, results, theirs, [tolerance] * len(theirs)))
                reason = obstacle_in_history([theirs[k] for k in marked], [*arguments, *weights])
                known[pattern] = (reason or marked) if same else "the model computes something else then"
                return result
            known[pattern] = marked
        if not marked:
            return unflatten(structure, results)
        numbers = [None if torch.is_tensor(leaf) else leaf for leaf in call.leaves]
        watch = call.binding.situation.watch
        rerun = Rerun(lambda leaves: flatten(run(leaves), torch.is_tensor)[0], numbers, marked, watch, tolerance)
        return unflatten(structure, with_gradients(rerun, call.leaves, weights, results))

    def _eager_for(self, structure: Structure, order: tuple[str, ...]) -> Callable[[Sequence[Any]], Any]:
        """From the leaves of a call, with its keywords in this order, to its result in PyTorch."""
        plainly, model = self._plainly, self.original.callable

        def run(leaves: Sequence[Any]) -> Any:
            args, kwargs = unflatten(structure, leaves)
            with plainly():
                return model(*args, **{name: kwargs[name] for name in order})

        return run


def _obstacle_in(variant: Variant, call: Invocation) -> str | None:
    graph = variant.program.graph
    if graph.writes or variant.recording.result.cls is Effects or call.binding.values:
        return "the model writes to its arguments or keeps state, so it cannot be run again for the backward pass"
    if graph.fallbacks or is_autocast_on():
        return "it uses autocast, or an operator that may be random, so it cannot be run again for the backward pass"
    if any(isinstance(x, Slot) or (isinstance(x, Alias) and not isinstance(x.base, Tensor)) for x in graph.results):
        return "a result shares its memory with an argument or a weight"
    if any(vars(module).get("use_nested_tensor") for module in call.binding.situation.survey.modules):
        return "nn.TransformerEncoder then gives other values where there is padding"
    return None
