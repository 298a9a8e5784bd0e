"""The transformer layers of `torch.nn` give what their fast paths do."""

import math

import pytest
import torch
from torch import nn

from sameness import Call, assert_same_as_eager

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")


def padded(length, *kept):
    mask = torch.arange(length) >= torch.tensor(kept)[:, None]
    return torch.randn(len(kept), length, 16), mask


@pytest.mark.parametrize("norm", [None, nn.LayerNorm(16)])
def test_encoder_gives_what_its_fast_path_does_at_padded_positions(norm):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2, norm).eval()
    x, gap = padded(6, 6, 6)
    gap[1, 2] = True
    batches = padded(5, 5, 3), padded(9, 4, 2, 7), padded(1, 1), (x, gap)
    assert_same_as_eager(encoder, *(Call(x, src_key_padding_mask=mask) for x, mask in batches), variants=1)


def test_encoder_without_a_mask():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", norm_first=True)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval()
    assert_same_as_eager(encoder, *[(torch.randn(*size, 16),) for size in [(5, 2), (1, 1), (20, 3)]], variants=1)


class SelfAttention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x, mask):
        return self.attention(x, x, x, key_padding_mask=mask, **self.options)


def test_multihead_attention_returns_its_weights():
    assert_same_as_eager(SelfAttention().eval(), padded(5, 5, 3), padded(9, 4, 2, 7), padded(1, 1), variants=1)


@pytest.mark.parametrize("options", [{"need_weights": False}, {"average_attn_weights": False}, {"is_causal": True}])
def test_a_row_of_padding_alone_gives_nan(options):
    wrong_mask = torch.randn(2, 3, 16), torch.zeros(1, 3, dtype=torch.bool)
    assert_same_as_eager(SelfAttention(**options).eval(), padded(5, 5, 3), padded(4, 0, 2), wrong_mask, variants=1)


def test_an_empty_batch_has_no_weights():
    assert_same_as_eager(SelfAttention().eval(), *[(torch.randn(n, 3, 16), None) for n in (2, 0)])


def test_the_result_of_attention_can_be_viewed():
    attention = SelfAttention(need_weights=False).eval()
    assert_same_as_eager(lambda *args: attention(*args)[0].view(-1), padded(5, 5, 3), padded(2, 1, 2, 2), variants=1)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("activation", ["relu", nn.GELU("tanh")])
def test_a_layer_takes_any_value_in_a_mask_as_hidden(norm_first, activation):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.1, activation, batch_first=True, norm_first=norm_first).eval()
    masks = torch.zeros(3, 3), -torch.ones(5, 5).triu(1), torch.ones(4, 4).triu()
    assert_same_as_eager(layer, *[(torch.randn(2, len(mask), 16), mask) for mask in masks], variants=1)


def test_an_encoder_never_reads_its_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    x, mask = padded(6, 6, 3, 0)
    x[mask] = math.nan
    assert_same_as_eager(encoder, Call(x, src_key_padding_mask=mask))


def test_an_encoder_rejects_masks_that_broadcast_or_hide_everything():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    (pair, masks), (one, mask) = padded(4, 4, 2), padded(4, 3)
    calls = (pair, masks), (one, masks), (pair, mask), padded(3, 0, 0), padded(0, 0, 0), (one, mask)
    assert_same_as_eager(encoder, *[(x, None, padding) for x, padding in calls], variants=1)
