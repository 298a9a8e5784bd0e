"""Holds a trace against eager by replaying it in PyTorch."""

import copy

import torch

from samewise.calls.trees import flatten, unflatten
from samewise.capture import capture, replay


def flatten_call(*args, **kwargs):
    return flatten((args, kwargs), torch.is_tensor)


def captured(model, *args, **kwargs):
    leaves, structure = flatten_call(*args, **kwargs)
    return capture(model, structure, leaves)


def replayed(result, *args, **kwargs):
    return unflatten(result.result, replay(result.trace, result.weights, flatten_call(*args, **kwargs)[0]))


def operators(result):
    return [step.operator for step in result.trace.steps]


def assert_same(got, expected):
    (got, got_structure), (expected, expected_structure) = (flatten(x, torch.is_tensor) for x in (got, expected))
    assert got_structure == expected_structure
    torch.testing.assert_close(got, expected, equal_nan=True)


def assert_replays(model, *calls):
    """Traces the first call and replays them all. A call is a tuple of arguments, or the shape of its one tensor."""
    calls = [(torch.randn(call),) if all(type(size) is int for size in call) else call for call in calls]
    result = captured(model, *calls[0])
    for call in calls:
        ours, theirs = copy.deepcopy(call), copy.deepcopy(call)
        with torch.no_grad():
            assert_same((replayed(result, *ours), ours), (model(*theirs), theirs))
    return result


def assert_needs_no_guard(model, *calls):
    result = assert_replays(model, *calls)
    assert "guard" not in operators(result)
    return result
