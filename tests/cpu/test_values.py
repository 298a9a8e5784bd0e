"""Values on which a fast algorithm could part from the plain one."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samewise
from sameness import assert_same_as_eager, within_share_of_largest


def with_one(value, *shape):
    x = torch.randn(shape)
    x.view(-1)[x.numel() // 2 + 3] = value
    return (x,)


def test_transposed_convolution_does_not_spread_an_infinity_over_taps_that_it_lacks():
    conv = nn.ConvTranspose2d(4, 4, 3, stride=2)
    assert_same_as_eager(conv, (torch.randn(1, 4, 5, 5),), with_one(math.inf, 1, 4, 6, 5), variants=1)


def test_convolution_of_few_channels_whose_stride_is_longer_than_its_kernel():
    calls = [(torch.randn(1, 1, length),) for length in (2, 1, 11)]
    assert_same_as_eager(nn.Conv1d(1, 4, 2, stride=3, bias=False), *calls, variants=1)


def test_deep_product_is_summed_in_pieces():
    calls = [(torch.randn(rows, 5000),) for rows in (3, 70)]
    assert_same_as_eager(nn.Linear(5000, 70), *calls, mismatch=within_share_of_largest(1e-5))


def test_deep_product_of_one_sign_keeps_its_precision():
    layer, x = nn.Linear(40_000, 32, bias=False), torch.full((9, 40_000), 0.1)
    nn.init.constant_(layer.weight, 1.0)
    torch.testing.assert_close(samewise.compile(layer, (x,))(x), torch.full((9, 32), 4000.0), rtol=5e-6, atol=0)


def test_long_sum_keeps_its_precision():
    assert_same_as_eager(
        lambda x: (x.sum(), x.view(-1, 20).mean(0)), (torch.rand(40),), (torch.full((20_000_000,), 0.1),)
    )


def test_attention_survives_masked_blocks_and_large_scores():
    def call(length):
        keep = torch.ones(length, length, dtype=torch.bool).triu(length // 2)
        return (*(torch.randn(3, 1, 2, length, 8) * torch.tensor([9.0, 3.0, 1.0]).view(3, 1, 1, 1, 1)), keep)

    assert_same_as_eager(F.scaled_dot_product_attention, call(5), call(999), mismatch=within_share_of_largest(1e-4))


@pytest.mark.parametrize("depth", [64, 61])
def test_attention_over_more_keys_than_the_cache_holds(depth, monkeypatch):
    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")

    def call(queries, keys):
        return tuple(torch.randn(1, length, 3, depth).transpose(1, 2) for length in (queries, keys, keys))

    calls = call(5, 5), call(531, 1203), call(2, 1203)
    assert_same_as_eager(F.scaled_dot_product_attention, *calls, variants=1, threads=2)


def test_attention_passes_on_a_nan():
    query, key, value = torch.randn(3, 1, 1, 40, 8)
    query[0, 0, 7, 2] = math.nan
    assert_same_as_eager(F.scaled_dot_product_attention, (query.clone(), key.clone(), value.clone()))


def test_lanes_past_the_end_do_not_divide_by_zero():
    def model(a, b):
        positive = b.clamp(min=1)
        return a % positive, a.abs().clamp(min=0) // positive, positive

    assert_same_as_eager(model, *((torch.arange(n) - 2, torch.arange(n)) for n in (3, 21)))
