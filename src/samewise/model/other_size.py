"""Makes a second call from the example, so that a trace is checked at a size and on values that it has not seen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from samewise.errors import Unsupported
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr
from samewise.ir.graph import DataCheck, Failure, Graph, TorchCall
from samewise.ir.rewriting import symbols
from samewise.runtime.program import Miss
from samewise.runtime.variant import Variant

# Smaller sizes come first, since they are quicker to run.
_SHRINKING: tuple[Callable[[int], int], ...] = (lambda n: n // 4, lambda n: n // 2, lambda n: n - 1)
_GROWING: tuple[Callable[[int], int], ...] = (lambda n: n + 1, lambda n: 2 * n)


def at_another_size(graph: Graph, leaves: Sequence[Any], larger: bool = False) -> list[Any] | None:
    """Leaves that pass the conditions at the head of the graph, made of the example's own elements."""
    if any(argument.strides for argument in graph.arguments):
        return None
    conditions = {node.holds: set(symbols(node.holds)) for node in graph.head_conditions}
    values = dict(graph.example)
    by_value: dict[int, list[Expr]] = {}
    for argument in graph.arguments:
        for size in argument.shape:
            by_value.setdefault(values[size], []).append(size)

    def change(sizes: list[Expr]) -> bool:
        affected = [holds for holds, involved in conditions.items() if not involved.isdisjoint(sizes)]
        for resize in _GROWING if larger else _SHRINKING + _GROWING:
            if values[sizes[0]] > 0 and (new := resize(values[sizes[0]])) > 0:
                value = Evaluator(trial := {**values, **dict.fromkeys(sizes, new)})
                if all(map(value, affected)):
                    values.update(trial)
                    return True
        return False

    # Sizes that are equal in the example often must be, so they move together if they can.
    for sizes in by_value.values():
        if not change(sizes) and len(sizes) > 1:
            for size in sizes:
                change([size])
    if values == graph.example:
        return None
    return [
        _resized(leaf, [values[size] for size in argument.shape]) if argument.value is None else leaf
        for argument, leaf in zip(graph.arguments, leaves, strict=True)
    ]


def with_other_values(leaves: Sequence[Any]) -> list[Any]:
    """Floats keep their signs, their zeros and their order, and stay between 0 and 1 if they were."""
    return [
        x.detach() * 0.75 if isinstance(x, torch.Tensor) and x.dtype.to_real().is_floating_point else x for x in leaves
    ]


def has_valid_data(variant: Variant, leaves: Sequence[Any]) -> bool:
    """Made-up indices may not fit the new sizes, and some of eager's kernels then crash, so our checks go first."""
    nodes = variant.program.graph.nodes
    if not any(isinstance(node, DataCheck) and node.reason.failure is Failure.CHECK for node in nodes):
        return True
    if variant.program.graph.writes or any(isinstance(node, TorchCall) for node in nodes):
        return False
    try:
        variant.rehearse(leaves)
    except (Miss, Unsupported):
        return False
    return True


def _resized(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    tensor = tensor.detach()
    for axis, extent in enumerate(shape):
        if extent != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(extent, device=tensor.device) % tensor.shape[axis])
    return tensor
