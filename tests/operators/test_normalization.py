"""Softmax, norm layers and norms of vectors."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sameness import assert_same_as_eager


def seeded(layer):
    with torch.no_grad():
        for tensor in layer.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 2)
    return layer


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_softmax_of_infinities_is_nan(function):
    special = torch.tensor([[-math.inf, -math.inf], [math.inf, 0], [-math.inf, 1e30]])
    calls = (torch.randn(3, 37),), (special,), (torch.randn(2, 0),)
    assert_same_as_eager(lambda x: (function(x, 1), function(x, 0)), *calls, variants=1)


@pytest.mark.parametrize(
    "layer",
    [nn.BatchNorm1d(6), nn.GroupNorm(2, 6), nn.InstanceNorm1d(6, affine=True)],
    ids=lambda layer: type(layer).__name__,
)
def test_channel_norms_check_their_channels(layer):
    calls = [(torch.randn(shape),) for shape in [(2, 6, 5), (1, 6, 33), (2, 4, 5), (0, 6, 3)]]
    assert_same_as_eager(seeded(layer).eval(), *calls, variants=1)


@pytest.mark.parametrize("layer", [nn.LayerNorm(20), nn.RMSNorm(20)], ids=lambda layer: type(layer).__name__)
def test_trailing_norms_check_their_width(layer):
    calls = [(torch.randn(shape) + 3,) for shape in [(3, 20), (1, 20), (0, 20), (3, 19)]]
    assert_same_as_eager(seeded(layer), *calls, variants=1)


def test_batch_norm_of_an_empty_input_ignores_its_channels():
    assert_same_as_eager(nn.BatchNorm1d(3).eval(), (torch.randn(2, 3),), (torch.randn(0, 500),), variants=1)


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_training_updates_running_statistics(kind):
    calls = [(torch.randn(shape),) for shape in [(2, 3, 5), (4, 3, 2)]]
    assert_same_as_eager(kind(3, track_running_stats=True).train(), *calls, variants=1)


def test_norm_of_one_element_does_not_overflow():
    calls = (torch.randn(2, 3),), (torch.full((2, 1), 1e30),)
    assert_same_as_eager(lambda x: torch.linalg.vector_norm(x, dim=1), *calls, variants=1)


def test_renorm_by_the_largest_needs_elements():
    assert_same_as_eager(lambda x: x.renorm(math.inf, 0, 0.5), (torch.randn(2, 3),), (torch.randn(2, 0),), variants=1)


def test_log_softmax_of_halves_rounds_its_sum():
    assert_same_as_eager(lambda x: x.log_softmax(1) == 0, (torch.tensor([[-8.0, 8, -1], [2, -3, 7]]).half(),))


@pytest.mark.parametrize("size", [1, 2, 5])
def test_local_response_norm_takes_empty_inputs_without_a_variant(size):
    shapes = [(2, 7, 4, 3), (1, 2, 9, 1), (0, 3, 2, 2), (2, 0, 2, 2), (2, 3, 0, 2)]
    model = torch.nn.LocalResponseNorm(size, alpha=0.5, k=2.0)
    assert_same_as_eager(model, *[(torch.randn(shape),) for shape in shapes], variants=1)
