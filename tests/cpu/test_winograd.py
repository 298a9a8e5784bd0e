"""Winograd's method spreads rounding over a square of outputs, and must be used only where that cannot show."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samewise
from inspecting import kinds_of_kernels, program_of
from sameness import assert_same_as_eager, within
from samewise.codegen.targets import runnable_targets
from samewise.ir.graph import DataCheck
from samewise.ir.tiled import Winograd

# The channels fill no vector. The second pair's weights are so large that its squares have a side of 2.
CHANNELS = [(21, 70), (270, 275)]


def convolution(weight, padding=1):
    conv = nn.Conv2d(weight.shape[1], weight.shape[0], 3, padding=padding, bias=False)
    conv.weight.data = weight
    return conv


def trained(outputs=16, inputs=16):
    return torch.randn(outputs, inputs, 3, 3) / math.sqrt(9 * inputs)


def with_one_filter(taps):
    weight = trained()
    weight[5] = taps
    return weight


def beyond_own_window(conv, x):
    """A `mismatch` that bounds each output's error by the largest input in its own window, which may be 0."""
    largest = F.max_pool2d(F.pad(x.abs().amax(1, keepdim=True), conv.padding * 2), 3, stride=1)
    bound = 2e-6 * largest * conv.weight.detach().abs().sum((1, 2, 3)).view(-1, 1, 1)
    return lambda _, ours, theirs: ~((ours - theirs).abs() <= bound)


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize(("inputs", "outputs"), CHANNELS)
@pytest.mark.parametrize("padding", [0, 1, 3])
def test_large_or_nonzero_neighbour_does_not_show(inputs, outputs, padding, target, monkeypatch):
    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")
    conv, x = convolution(trained(outputs, inputs), padding), torch.randn(2, inputs, 19, 22)
    x[0, :, 2:5, 3:6] = x[0, :, 9:, 14:] = 0
    x[0, inputs - 1, 12, 4] = -1e9
    x[1, :, :7] *= 1e-4
    x[1, :, 16:, :3] *= 1e30
    example = torch.randn(1, inputs, 6, 6)
    assert "winograd" in kinds_of_kernels(conv, example)
    compiled = samewise.compile(conv, (example,), target=target, threads=2, fallback=False)
    assert not beyond_own_window(conv, x)(None, compiled(x), conv(x).detach()).any()


def test_window_of_zeros_at_each_place_in_a_square():
    conv, x = convolution(trained()), torch.randn(64, 16, 10, 10)
    for k, image in enumerate(x):
        image[:, k // 8 : k // 8 + 3, k % 8 : k % 8 + 3] = 0
    assert_same_as_eager(conv, (x,), mismatch=beyond_own_window(conv, x))


def test_inputs_near_overflow_stay_finite():
    conv, x = convolution(trained() / 100), (torch.rand(1, 16, 8, 8) * 2 - 1) * 3e38
    assert_same_as_eager(conv, (x,), mismatch=beyond_own_window(conv, x))


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_value_that_is_not_finite_spoils_only_the_outputs_that_see_it(value):
    conv, example, x = nn.Conv2d(16, 16, 3, padding=1), torch.randn(1, 16, 9, 9), torch.randn(1, 16, 11, 10)
    x[0, 8, 4, 3] = value
    assert not any(isinstance(node, DataCheck) for node in program_of(conv, example).executable.graph.nodes)
    assert_same_as_eager(conv, (example,), (x,), (example,), variants=1)


WRITTEN_DOWN = {
    "box": lambda: torch.full((16, 16, 3, 3), 1 / 9),
    "box of each channel": lambda: trained()[:, :, :1, :1].repeat(1, 1, 3, 3),
    "one stencil for all channels": lambda: trained()[:, :1].repeat(1, 16, 1, 1),
    "whole numbers": lambda: torch.randint(-1000, 1000, (16, 16, 3, 3)).float(),
    "blind to the middle": lambda: trained() * (torch.arange(9) != 4).view(3, 3),
    "pruned": lambda: trained() * (torch.rand(16, 16, 3, 3) < 0.5),
    "one filter of ones": lambda: with_one_filter(1.0),
    "infinite": lambda: with_one_filter(trained()[0].put(torch.tensor([7]), torch.tensor([math.inf]))),
}
TRAINED = {
    "normal": trained,
    "half": lambda: trained().half().float(),
    "bfloat16": lambda: trained(16, 64).bfloat16().float(),
    "one dead filter": lambda: with_one_filter(0.0),
}


@pytest.mark.parametrize("name", [*WRITTEN_DOWN, *TRAINED])
def test_only_filters_that_look_trained_are_transformed(name):
    weight = (WRITTEN_DOWN | TRAINED)[name]()
    program = program_of(convolution(weight), torch.randn(1, weight.shape[1], 8, 8))
    (node,) = (each for each in program.executable.graph.nodes if isinstance(each, Winograd))
    assert program.executable.constants[node.is_trained].all() == (name in TRAINED)


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("exact", [0, 100, 199])
def test_filter_of_whole_numbers_among_trained_ones_is_exact(exact, target):
    weight = trained(200, 16)
    weight[exact] = torch.randint(-3, 4, (16, 3, 3))
    conv, x = convolution(weight), torch.randint(1, 9, (2, 16, 13, 30)).float()
    compiled = assert_same_as_eager(conv, (x,), target=target, threads=2, mismatch=within(1e-4))
    assert torch.equal(compiled(x)[:, exact], conv(x)[:, exact])


def test_filters_that_the_model_computes_are_judged_too():
    def model(x):
        return F.conv2d(x, torch.ones(16, 16, 3, 3), padding=1)

    assert_same_as_eager(model, (torch.randint(1, 9, (1, 16, 9, 9)).float(),), mismatch=within(0))
