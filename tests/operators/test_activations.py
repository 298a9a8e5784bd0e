import math

import pytest
import torch
import torch.nn.functional as F

from sameness import assert_same_as_eager

EDGES = torch.tensor([0.0, -0.0, 0.3, -2.9, 3, -3, 6.5, 21, -100, 100, 1e30, -1e30, math.inf, -math.inf, math.nan])


@pytest.mark.parametrize(
    "activation",
    [F.relu, F.relu6, F.silu, F.sigmoid, F.hardsigmoid, F.hardswish, F.mish, F.elu, F.softplus, F.logsigmoid],
    ids=lambda function: function.__name__,
)
def test_activations_at_the_edges(activation):
    assert_same_as_eager(lambda x: activation(x), (EDGES,))


def test_gelu_by_tanh_at_the_edges():
    assert_same_as_eager(lambda x: F.gelu(x, approximate="tanh"), (EDGES,))


def test_prelu_needs_one_weight_or_one_for_each_channel():
    calls = [(torch.randn(2, channels, 3), torch.randn(count)) for channels, count in [(4, 4), (4, 1), (1, 4), (3, 2)]]
    assert_same_as_eager(lambda x, weight: F.prelu(x, weight), *calls, variants=1)


def test_glu_needs_an_even_size():
    assert_same_as_eager(lambda x: F.glu(x), *[(torch.randn(2, n),) for n in (4, 3, 0, 10)], variants=1)


def test_dropout_in_evaluation_returns_its_argument():
    assert_same_as_eager(torch.nn.Dropout().eval(), (torch.randn(3),), (torch.randn(5),), variants=1)


def test_the_dropout_mask_of_an_empty_tensor_has_its_type():
    assert_same_as_eager(lambda x: torch.native_dropout(x, 0.5, False), (torch.randn(3),), (torch.randn(0),))


@pytest.mark.parametrize("is_known", [False, True], ids=["given", "known_when_compiling"])
def test_a_zero_keeps_its_sign_at_a_bound_of_zero(is_known):
    def model(x, other):
        x = torch.zeros_like(x).neg() if is_known else x
        bound = other.shape[0] - 1
        fixed = x.relu(), x.clamp(0, 2), x.clamp(max=0), F.relu6(x), F.hardtanh(x, -1, 0)
        varying = x.clamp(min=bound), x.clamp(max=bound), F.hardtanh(x, bound, 9.0)
        return [1 / each for each in (*fixed, *varying)]

    zeros = torch.tensor([-0.0, 0.0]).repeat(19)
    assert_same_as_eager(model, (zeros, torch.ones(3)), (zeros, torch.ones(1)))
