"""Sizes stay symbolic through Python and through PyTorch's bindings, or are guarded."""

import math
import numbers
import operator
import sys
from math import sqrt

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from capture.replaying import assert_needs_no_guard, assert_replays, captured, flatten_call, operators, replayed
from samewise.calls.trees import flatten
from samewise.capture import GuardFailed, capture, replay
from samewise.ir.trace import NumberExample


def pair(size):
    return (size, size) if type(size) is int else size


FREE = {
    "arithmetic": lambda x: x * ((x.shape[0] * 3 - 1) // 2 % 5 + 7 / x.shape[1] - abs(-x.size(-1))),
    "floor division of floats": lambda x: (x.shape[0] // 0.1, x.shape[1] % -0.7, divmod(x.shape[0], 2)),
    "bits": lambda x: (x.shape[0] << 2, x.shape[0] & 1, 6 ^ x.shape[1], ~x.shape[0]),
    "rounding": lambda x: [f(x.shape[0] * 2.3) for f in (math.floor, math.ceil, math.trunc, round)],
    "int and float": lambda x: x.new_ones(int(x.shape[0] * 1.7)) / float(x.shape[1]),
    "in a comprehension": lambda x: torch.zeros([int(size * 0.6) for size in x.shape]),
    "math": lambda x: x / math.sqrt(x.shape[1]) + sqrt(x.shape[0]) + math.log(x.shape[0], 3),
    "max and min": lambda x: (max(x.shape), min(x.shape[0], 4, x.shape[1]), max(size - 4 for size in x.shape)),
    "len and numel": lambda x: (len(x), x.numel(), torch.numel(x), x.shape.numel(), x.shape[1:].numel(), x.nbytes),
    "isinstance": lambda x: [isinstance(x.shape[0], kind) for kind in (int, float, numbers.Integral, torch.Tensor)],
    "type": lambda x: (torch.ones(pair(x.shape[0]), dtype=int), type(x.dim()) is int, isinstance(3, int)),
    "shape as a result": lambda x: x.shape[::-1] + x.shape[:1],
    "strides": lambda x: (x.t().stride(), x[1:].storage_offset()),
    "pool kernel": lambda x: F.avg_pool2d(x[None], x.shape) + F.max_pool2d(x[None], kernel_size=x.size()),
    "topk": lambda x: x.topk(x.shape[1] // 2).values,
    "roll": lambda x: x.roll((x.shape[0] // 2, 1), (0, 1)),
    "layer norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "linspace": lambda x: torch.linspace(0, x.shape[0], x.shape[1]),
    "float parameter": lambda x: F.scaled_dot_product_attention(x, x, x, scale=1 / x.shape[1]),
    "int for a float": lambda x: F.layer_norm(x, x.shape[1:], eps=x.shape[0]),
    "scale factor": lambda x: F.interpolate(x[None], scale_factor=x.shape[0] / 2),
    "output size": lambda x: F.interpolate(x[None], size=x.shape[0] + 1, mode="linear"),
    "split": lambda x: x.split([1, x.shape[0] - 1]),
    "unflatten": lambda x: x.flatten().unflatten(0, x.shape[::-1]),
    "tensor of sizes": lambda x: (torch.tensor(x.shape), torch.as_tensor([[x.shape[0] / 2, 1]]), x.new_tensor(len(x))),
    "tensor of elements": lambda x: torch.tensor([x.max(), x[0, 0], 2]),
    "new": lambda x: (x.new(x.shape).zero_(), x.new(x.shape[1], 2).zero_(), x.new([x.shape[0]])),
    "item": lambda x: torch.arange((x > 0).sum().item()) * x.max().item() + int(x.min()) + float(x.sum()),
    "tensor as a size": lambda x: torch.zeros((x > 0).sum(), 2) + torch.arange((x > 0).sum())[:, None],
    "tensor as a scalar": lambda x: torch.full((2,), x.max()),
    "size of a selection": lambda x: x.new_ones(x[x > 0].shape[0]),
}


# Before Python 3.11 the bytecode does not tell a call of `int`, `float` or `type` from another use.
CALL_A_TYPE = ("int and float", "in a comprehension", "type", "item")


@pytest.mark.parametrize("name", FREE)
def test_needs_no_guard(name):
    if name in CALL_A_TYPE and sys.version_info < (3, 11):
        pytest.skip("needs Python 3.11")
    assert_needs_no_guard(FREE[name], (3, 4), (7, 2), (5, 5))


PINNING = {
    "range": lambda x: sum(x[row] for row in range(x.shape[0])),
    "hash": lambda x: x * {3: 2}.get(x.shape[0], 5),
    "index": lambda x: x * operator.index(x.shape[0]),
    "repeated list": lambda x: torch.cat([x] * x.shape[0]),
    "numpy": lambda x: x * np.sqrt(x.shape[0]) * np.prod(x.shape[:1]),
    "tolist": lambda x: sum(x[:, 0].tolist()),
    "legacy constructor": lambda x: torch.Tensor([x.shape[0]]),
    "axis": lambda x: x.sum(x.shape[0] - 3),
    "method of int": lambda x: x * x.shape[0].bit_length(),
    "power with a modulus": lambda x: x * pow(x.shape[0], 2, 5),
    "Size of a tensor": lambda x: x.new_ones(1).expand(torch.Size([(x[:, 0] < 99).sum()])),
    "iteration": lambda x: [row * 2 for row in x],
    "rank": lambda x: x[2:].squeeze(0),
}


@pytest.mark.parametrize("model", PINNING.values(), ids=PINNING)
def test_a_size_that_python_needs_is_guarded(model):
    result = assert_replays(model, (3, 4), (3, 2))
    with pytest.raises(GuardFailed):
        replayed(result, torch.randn(4, 4))


def test_a_branch_guards_its_condition_and_not_the_size():
    result = assert_replays(lambda x: x + 1 if (x.shape[0] > 2) is True else x, (3,), (9,))
    with pytest.raises(GuardFailed):
        replayed(result, torch.randn(2))


def test_a_power_guards_the_sign_that_decides_its_type():
    assert_replays(lambda x: (x.shape[0] ** -0.5, x.shape[0] ** 2, 2 ** x.shape[0], x.shape[0] ** -1), (3,), (9,))


def test_equal_steps_share_a_slot():
    result = captured(lambda x: (x.shape[0] + 1, x.size(0) + 1, x.size(-1) + 1.0), torch.randn(3))
    assert operators(result) == ["size", "number.add", "number.add"]


def test_an_element_is_read_again_after_a_write():
    assert_needs_no_guard(lambda x: (x.item(), x.add_(1).item()), (1,), (1,))


def test_numbers_can_be_inputs():
    leaves, structure = flatten(((torch.ones(4), 2, 0.5), {}), lambda x: isinstance(x, torch.Tensor | int | float))
    result = capture(lambda x, count, scale: x[:count] * scale, structure, leaves)
    assert [type(each.example) for each in result.trace.inputs[1:]] == [NumberExample, NumberExample]
    assert replay(result.trace, result.weights, [torch.ones(4), 3, 2.0])[0].tolist() == [2.0, 2.0, 2.0]


def test_a_caught_error_must_happen_again():
    def model(x):
        try:
            return x.view(2, -1)
        except RuntimeError:
            return x / 2

    result = assert_replays(model, (3,), (5,))
    assert result.trace.steps[0].raised == "RuntimeError"
    with pytest.raises(GuardFailed):
        replayed(result, torch.randn(4))


def test_torch_check_is_a_guard():
    leaves, structure = flatten_call(torch.ones(3))
    result = capture(lambda x: torch._check(x.shape[0] > 2), structure, leaves)
    assert operators(result) == ["size", "number.gt", "guard"]
