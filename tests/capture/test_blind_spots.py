"""Python that no hook of PyTorch sees."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import samewise
from sameness import assert_same_as_eager


@pytest.mark.parametrize("repeats_first", [False, True])
def test_a_model_that_notices_a_repeated_argument_runs_that_call_in_pytorch(repeats_first):
    same = torch.randn(3)
    calls = [(torch.randn(3), torch.randn(3)), (same, same)][:: -1 if repeats_first else 1]
    with pytest.warns(samewise.FallbackWarning, match="one object"):
        assert_same_as_eager(lambda a, b: a + 1 if a is b else a - b, *calls, *calls, fallback=True, variants=1)


def test_a_repeated_argument_that_goes_unnoticed_costs_no_variant():
    def model(a, b, m, n):
        return a.add_(m) * b * n

    same = torch.randn(3)
    assert_same_as_eager(model, (same, same, 2, 2), (same, same, 2, 2), variants=1)


def test_trying_a_repeated_argument_both_ways_leaves_no_mark():
    class Doubling(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(1), requires_grad=False)

        def forward(self, a, b):
            return a * b * self.gain.mul_(2)

    same = torch.randn(3)
    assert_same_as_eager(Doubling(), (same, same), (same, same), variants=1)


@pytest.mark.parametrize("model", [lambda x: x * x.scale, lambda x: x * getattr(x, "scale", 1)])
def test_a_model_that_reads_an_attribute_of_its_argument_runs_in_pytorch(model):
    calls = [(torch.randn(3),), (torch.randn(4),)]
    calls[0][0].scale, calls[1][0].scale = 2.0, 5.0
    assert_same_as_eager(torch.relu, *calls, variants=1)
    with pytest.warns(samewise.FallbackWarning):
        assert_same_as_eager(model, *calls, fallback=True)


class Noisy(nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def forward(self, x):
        return x + self.generator.random()


@pytest.mark.parametrize("kind", [random.Random, np.random.RandomState, np.random.default_rng])
def test_compiling_does_not_advance_a_generator_of_the_models_own(kind):
    with pytest.warns(samewise.FallbackWarning, match="generator carries over"):
        assert_same_as_eager(Noisy(kind(0)), *[(torch.ones(2),)] * 3, fallback=True)


class Ramp(nn.Module):
    """Its table only grows. `make` gives one of some length."""

    def __init__(self, make):
        super().__init__()
        self.make, self.table = make, None

    def forward(self, x):
        if self.table is None or len(self.table) < len(x):
            self.table = self.make(len(x))
        return x + self.table[: len(x)]


def test_a_growing_cache_is_carried_and_is_saved_only_if_its_start_stays(tmp_path):
    calls = [(torch.randn(n),) for n in (4, 9, 3, 4, 12, 5)]
    assert_same_as_eager(Ramp(torch.arange), *calls, variants=3).save(tmp_path / "ramp.samewise")
    loaded = samewise.load(tmp_path / "ramp.samewise")
    assert [loaded(torch.zeros(n)).tolist() for n in (2, 20)] == [[0, 1], list(range(20))]
    assert_same_as_eager(Ramp(lambda n: torch.linspace(0, 1, n)), *calls, variants=3)
    with pytest.raises(samewise.CompileError, match="cannot save"):
        samewise.compile(Ramp(lambda n: torch.linspace(0, 1, n)), calls[0]).save(tmp_path / "stretched.samewise")


def test_math_of_a_tensor_needs_no_guard():
    def model(x):
        return x * math.exp(x.mean()) + math.floor(x.max()) - math.ceil(x.min()) + math.sqrt(x.abs().sum())

    assert_same_as_eager(model, *[(torch.randn(n),) for n in (3, 8, 5)], variants=1)


def test_cond_is_a_branch():
    def model(x):
        return torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y * 2, (x,))

    assert_same_as_eager(model, (torch.ones(2),), (-torch.ones(3),), (torch.ones(4),), variants=2)
