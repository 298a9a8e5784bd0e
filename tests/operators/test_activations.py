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
