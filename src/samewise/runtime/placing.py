"""A saved model belongs to no device. To run in PyTorch, it is put where the tensors of a call are."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from samewise.calls.arrays import torch_arrays
from samewise.ir.trace import Argument, Named, Step, TensorExample, Trace

if TYPE_CHECKING:
    from samewise.runtime.variant import Recording


def gpu_of(leaves: Sequence[Any]) -> str | None:
    return next((str(leaf.device) for leaf in leaves if getattr(leaf, "is_cuda", False)), None)


def placed_with(recording: Recording, leaves: Sequence[Any]) -> tuple[Trace, list[Any]]:
    """The trace, and its weights as tensors. Those of a trace that has used a GPU stay as they are."""
    trace, gpu = recording.trace, gpu_of(leaves)
    pairs = zip(recording.weights, trace.weights, strict=True)
    weights = [torch_arrays(gpu or "cpu").adopt(x, weight.example.dtype) for x, weight in pairs]  # type: ignore[arg-type]
    if gpu is None or trace.gpu is not None:
        return trace, weights
    return dataclasses.replace(trace, steps=tuple(_placed(step, gpu) for step in trace.steps)), weights


def _placed(step: Step, gpu: str) -> Step:
    there = Named("device", gpu)

    def moved(argument: Argument) -> Argument:
        return there if argument == Named("device", "cpu") else argument

    return dataclasses.replace(
        step,
        arguments=tuple(map(moved, step.arguments)),
        keywords=tuple((name, there if name == "device" else each) for name, each in step.keywords),
        results=tuple(dataclasses.replace(x, device=gpu) if isinstance(x, TensorExample) else x for x in step.results),
    )
