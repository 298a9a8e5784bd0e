"""Gives results of compiled code the gradients that eager's have. A backward pass runs the model again, in PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from samewise.capture import private
from samewise.runtime.first_call import difference_between

# From the leaves of a call to the leaves of its result, in PyTorch.
Eager = Callable[[Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class Rerun:
    """All that a backward pass needs besides tensors. `marked` are the positions of the results that have gradients.

    `numbers` are the call's leaves, with None for each tensor, and `modes` says which modules were training.
    """

    eager: Eager
    numbers: Sequence[Any]
    marked: Sequence[int]
    modes: Sequence[tuple[torch.nn.Module, bool]]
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
        with torch.enable_grad(), _in_modes(rerun.modes):
            results = rerun.eager([next(tensors) if number is None else number for number in rerun.numbers])
        used = {k: gradient for k, gradient in zip(context.expected, gradients, strict=True) if gradient is not None}
        if any(k >= len(results) or differs(context.expected[k], results[k], rerun.tolerance) for k in used):
            raise RuntimeError(
                "an accelerated model has changed since this result was computed, so its gradients cannot be had: "
                "call backward first, or undo the acceleration with model.forward.undo()"
            )
        used = {k: gradient for k, gradient in used.items() if results[k].requires_grad}
        wanted = {id(each): each for each in sources if each.requires_grad and used}
        found = (
            torch.autograd.grad(
                [results[k] for k in used], list(wanted.values()), list(used.values()), True, goes_on, allow_unused=True
            )
            if wanted
            else ()
        )
        by_source = dict(zip(wanted, found, strict=True))
        return None, None, *(by_source.pop(id(each), None) for each in sources)


@contextlib.contextmanager
def _in_modes(modes: Sequence[tuple[torch.nn.Module, bool]]) -> Iterator[None]:
    changed = [module for module, was_training in modes if module.training != was_training]
    for module in changed:
        module.training = not module.training
    try:
        yield
    finally:
        for module in changed:
            module.training = not module.training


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
    if any(map(private.has_gradient_hooks, weights)):
        return "one of its weights has a hook on its gradient"
    own, seen = set(map(id, weights)), set()
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(each).node for each in inputs] if weights else []
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            if id(getattr(node, "variable", None)) in own:
                return "an argument is computed from its own weights"
            nodes += (earlier for earlier, _ in node.next_functions)
    return None
