"""Runs a saved model's traces in PyTorch, which is all that it can fall back to when its GPU's code has failed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from samewise.calls.arrays import NUMPY
from samewise.calls.signatures import Invocation, as_tensors, copy_back, is_array
from samewise.calls.trees import unflatten
from samewise.capture import GuardFailed, replay
from samewise.capture.marks import copy_leaves
from samewise.errors import CompileError
from samewise.runtime.placing import placed_with
from samewise.runtime.variant import Recording


def run_recordings(recordings: Sequence[Recording], call: Invocation) -> Any:
    """The result of the first recording whose guards hold."""
    leaves = as_tensors(call.leaves)
    for recording in recordings:
        if recording.signature != call.signature or any(repr(leaves[k]) != repr(v) for k, v in recording.fixed.items()):
            continue
        inputs = [leaf for position, leaf in enumerate(leaves) if position not in recording.fixed]
        trace, weights = placed_with(recording, inputs)
        writes = any(step.writes for step in trace.steps)
        try:
            if writes:  # A guard that fails, or an error, must find nothing written.
                replay(trace, copy_leaves(weights), copy_leaves(inputs))
            results = replay(trace, weights, inputs)
        except GuardFailed:
            continue
        for array, tensor, weight in zip(recording.weights, weights, trace.weights, strict=True):
            if array.flags.writeable:
                array[...] = NUMPY.adopt(tensor, weight.example.dtype)  # type: ignore[arg-type]
        copy_back(call, inputs if writes else ())
        if call.arrays is NUMPY:
            dtypes = {each.slot: each.dtype for each in trace.examples}
            pairs = zip(results, trace.outputs, strict=True)
            results = [NUMPY.receive(x, dtypes[slot]) if is_array(x) else x for x, slot in pairs]  # type: ignore[arg-type]
        return unflatten(recording.result, results)
    raise CompileError("this call takes a path that was not saved")
