"""Gives results of compiled code the gradients that eager's have. A backward pass runs the model again, in PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from samewise.calls.signatures import overlapping
from samewise.capture import private
from samewise.model.following.python import PythonWatch
from samewise.runtime.first_call import difference_between

# From the leaves of a call to the leaves of its result, in PyTorch.
Eager = Callable[[Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class Rerun:
    """All that a backward pass needs besides tensors. `marked` are the positions of the results that have gradients.

    `numbers` are the call's leaves, with None for each tensor. `watch` has the model's Python state at the call.
    """

    eager: Eager
    numbers: Sequence[Any]
    marked: Sequence[int]
    watch: PythonWatch
    tolerance: float


def with_gradients(
    rerun: Rerun, leaves: Sequence[Any], weights: Sequence[torch.Tensor], results: list[Any]
) -> list[Any]:
    """`weights` are those that require gradients."""
    # The caller may write to an argument before the backward pass.
    copies = {id(leaf): leaf.clone() for leaf in leaves if isinstance(leaf, torch.Tensor)}
    tensors = [copies[id(leaf)] for leaf in leaves if isinstance(leaf, torch.Tensor)]
    distinct = {id(results[k]): k for k in rerun.marked}
    made = {k: results[k] for k in distinct.values()}
    attached = dict(zip(distinct, _Recomputed.apply(rerun, made, *tensors, *weights), strict=True))
    return [attached.get(id(result), result) for result in results]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rerun: Rerun, results: dict[int, torch.Tensor], *sources: torch.Tensor) -> Any:
        context.rerun, context.expected = rerun, {k: result.clone() for k, result in results.items()}
        context.save_for_backward(*sources)
        context.set_materialize_grads(False)
        return tuple(result.detach() for result in results.values())

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        rerun, sources, goes_on = context.rerun, context.saved_tensors, torch.is_grad_enabled()
        tensors = iter(sources)
        with torch.enable_grad(), _without_autocast(sources), rerun.watch.rewound():
            results = rerun.eager([next(tensors) if number is None else number for number in rerun.numbers])
        used = {k: gradient for k, gradient in zip(context.expected, gradients, strict=True) if gradient is not None}
        if any(k >= len(results) or differs(context.expected[k], results[k], rerun.tolerance) for k in used):
            raise RuntimeError(
                "an accelerated model has changed since this result was computed, so its gradients cannot be had: "
                "call backward first, or undo the acceleration with model.forward.undo()"
            )
        used = {k: gradient for k, gradient in used.items() if results[k].requires_grad}
        wanted = {id(each): each for each in sources if each.requires_grad and used}
        ends, starts = [results[k] for k in used], list(wanted.values())
        with _without_hooks(starts):
            found = (
                torch.autograd.grad(ends, starts, [*used.values()], True, goes_on, allow_unused=True) if used else ()
            )
        by_source = dict(zip(wanted, found, strict=True))
        return None, None, *(by_source.pop(id(each), None) for each in sources)


@contextlib.contextmanager
def _without_autocast(sources: Sequence[torch.Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in {each.device.type for each in sources}:
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextlib.contextmanager
def _without_hooks(sources: Sequence[torch.Tensor]) -> Iterator[None]:
    """A hook that was added since the call will see its gradient when that leaves us, and must not see it twice."""
    with contextlib.ExitStack() as stack:
        for hooks in filter(None, map(private.gradient_hooks_of, sources)):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def differs(ours: Any, eagers: Any, tolerance: float) -> bool:
    """Whether two results are further apart than rounding and the user's `tolerance` can take them."""
    if not (isinstance(ours, torch.Tensor) and isinstance(eagers, torch.Tensor)):
        return type(ours) is not type(eagers)
    rounding = 0.1 if ours.dtype.itemsize < 4 else 0.01
    return difference_between(ours.detach(), eagers.detach(), rounding + 3 * tolerance) is not None


def obstacle_to_rerunning(inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> str | None:
    """Given those that require gradients, why a second run could not tell them, if there is a reason."""
    if not all(weight.is_leaf for weight in weights):
        return "one of its weights is itself computed from others"
    if any(map(private.gradient_hooks_of, weights)):
        return "one of its weights has a hook on its gradient"
    own = set(map(id, weights))
    if own and any(id(getattr(node, "variable", None)) in own for node in _nodes_behind(inputs)):
        return "an argument is computed from its own weights"
    return None


def obstacle_in_history(results: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> str | None:
    """The same, given eager's results that require gradients, and those of the trace's tensors that do."""
    for node in _nodes_behind(results, sources):
        if node.name() == "torch::autograd::AccumulateGrad":
            return "the model then uses a tensor that it otherwise does not"
        if "Checkpoint" in node.name():
            return "the model has a reentrant checkpoint"
    distinct = list({id(each): each for each in results}.values())
    # A write to the whole would change the gradient of the part.
    if any(distinct[k].is_contiguous() for group in overlapping(distinct) for k in group):
        return "one result is a view of another"
    return None


def _nodes_behind(ends: Sequence[torch.Tensor], starts: Sequence[torch.Tensor] = ()) -> Iterator[Any]:
    """Those of autograd's graph that lead to the `ends`, and come after the `starts`."""
    seen = {torch.autograd.graph.get_gradient_edge(each).node for each in starts}
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(each).node for each in ends]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            nodes += (earlier for earlier, _ in node.next_functions)
