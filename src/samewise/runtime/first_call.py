"""Holds a variant's first result on a GPU against PyTorch's, since a driver and libraries have a hand in it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from samewise.calls.signatures import as_tensors
from samewise.capture import GuardFailed, replay
from samewise.capture.difference import with_empty_filled
from samewise.capture.marks import copy_leaves, random_state_kept
from samewise.capture.state import is_random, slots_that_follow
from samewise.errors import DeviceFailure
from samewise.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from samewise.ir.trace import Slot, Trace
from samewise.runtime.placing import placed_with

if TYPE_CHECKING:
    from samewise.runtime.variant import Recording

# How far rounding may take a deep network whose coarsest type is this, as a share of the result's root mean square.
# By default PyTorch rounds float32 to ten bits in a convolution. A fault in code gives a difference near 1.
_TOLERANCES = {BFLOAT16: 0.3, FLOAT16: 0.05, FLOAT32: 0.05, FLOAT64: 1e-6}
# A smaller result than this may be nothing but what rounding has left of a cancellation.
_LEAST_SCALE = 0.01
# Of several equal elements, these may give the index of any.
_TIED = tuple(f"aten.{name}." for name in ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode"))


def verify(
    recording: Recording, inputs: Sequence[Any], state: Collection[int], run: Callable[[list[Any]], list[Any]]
) -> None:
    """Raises `DeviceFailure` on a difference, and changes nothing. `run` takes the inputs, then the weights, and may
    write to the former and to the weights at the positions in `state`.
    """
    tensors = as_tensors(inputs)
    trace, weights = placed_with(recording, tensors)
    leaves, changing = [*tensors, *weights], [*range(len(tensors)), *state]

    def observe(function: Callable[[list[Any]], list[Any]]) -> list[Any]:
        copies = dict(zip(changing, copy_leaves([leaves[k] for k in changing]), strict=True))
        with random_state_kept(lambda: any(map(is_random, trace.steps))), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The call itself will warn.
            return [*function([copies.get(k, leaf) for k, leaf in enumerate(leaves)]), *copies.values()]

    # Ours goes first: it raises for whatever is wrong with the call.
    ours = observe(run)
    try:
        theirs = observe(lambda each: replay(with_empty_filled(trace, 0), each[len(tensors) :], each[: len(tensors)]))
    except GuardFailed:
        return  # Rounding has tipped a comparison, so PyTorch has no result on this path.
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise DeviceFailure(f"on its first call on the GPU, PyTorch raises {error!r} and our code does not") from error
    names = [f"result {k}" for k in range(len(trace.outputs))] + [each.name for each in trace.inputs]
    written = [trace.weights[position - len(tensors)] for position in state]
    names += [each.name for each in written]
    slots = [*trace.outputs, *(each.example.slot for each in trace.inputs), *(each.example.slot for each in written)]
    tolerance, left_open = _tolerance(trace), slots_that_follow(trace, set(_open_choices(trace)))
    for name, slot, got, expected in zip(names, slots, ours, theirs, strict=True):
        if slot not in left_open and (
            difference := difference_between(torch.as_tensor(got), torch.as_tensor(expected), tolerance)
        ):
            raise DeviceFailure(f"on its first call on the GPU, {name} differs from PyTorch's: {difference}")


def _open_choices(trace: Trace) -> Iterator[Slot]:
    for step in trace.steps:
        if step.operator.startswith(_TIED) and not dict(step.keywords).get("stable"):
            is_unsorted = step.operator.startswith("aten.topk.") and step.arguments[-1] is not True
            has_indices = len(step.results) > 1 or "argsort" in step.operator
            yield from (each.slot for each in step.results[0 if is_unsorted else -1 :] if each and has_indices)


def _tolerance(trace: Trace) -> float:
    dtypes = {each.dtype.part for each in trace.examples if isinstance(each.dtype, DType)}
    return max((tolerance for dtype, tolerance in _TOLERANCES.items() if dtype in dtypes), default=0.0)


def difference_between(got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str | None:
    """Rounding can change a few indices or bools, and take a few floats over the edge of their range."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"it is {got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
    got = got.to(expected.device)
    if got.is_complex():
        got, expected = (torch.view_as_real(x.resolve_conj()) for x in (got, expected))
    if torch.equal(got, expected):
        return None
    are_floats = got.isfinite() & expected.isfinite() & got.is_floating_point()
    unequal = int((~are_floats & (got != expected) & ~(got.isnan() & expected.isnan())).sum())
    if unequal > tolerance * got.numel():
        return f"{unequal} of {got.numel()} elements are others"
    got, expected = (torch.where(are_floats, x, 0).double() for x in (got, expected))
    error, scale = (float(x.square().mean().sqrt()) for x in (got - expected, expected))
    return f"it is {error:.3g} off, on a scale of {scale:.3g}" if error > tolerance * max(scale, _LEAST_SCALE) else None
