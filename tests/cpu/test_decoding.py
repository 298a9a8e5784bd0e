"""Attention with few queries has a kernel of its own, and a causal one skips the keys that it hides."""

import pytest
import torch
import torch.nn.functional as F

from inspecting import kinds_of_kernels
from sameness import assert_same_as_eager


def attend(query, key, value, mask=None):
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


def call(rows, length, heads=(6, 2), width=24, dtype=torch.float32, batch=2):
    shapes = (heads[0], rows, width), (heads[1], length, width), (heads[1], length, width + 16)
    return tuple(torch.randn(batch, *shape).to(dtype) for shape in shapes)


def with_known_heads(heads, width, rows=None):
    """As in a model, whose weights settle these."""

    def model(query, key, value, mask=None):
        query = query.view(-1, heads[0], rows or query.shape[2], width)
        key, value = (x.view(len(query), heads[1], -1, n) for x, n in ((key, width), (value, width + 16)))
        return attend(query, key, value, mask)

    return model


@pytest.mark.parametrize(
    ("heads", "width", "dtype"),
    [
        ((6, 2), 48, torch.float32),
        ((8, 1), 5, torch.float32),
        ((3, 3), 272, torch.float32),
        ((4, 2), 16, torch.bfloat16),
    ],
)
def test_one_query_at_any_length(heads, width, dtype):
    model = with_known_heads(heads, width, rows=1)
    calls = [call(1, length, heads, width, dtype) for length in (9, 1, 256, 257, 700)]
    assert_same_as_eager(model, *calls)
    assert set(kinds_of_kernels(model, *calls[0])) - {"loops"} == {"decoding"}


def test_few_and_many_queries_share_a_variant():
    calls = [call(rows, length) for rows, length in [(2, 9), (1, 300), (4, 20), (5, 20), (40, 300), (3, 0)]]
    assert_same_as_eager(attend, *calls, variants=1)


def test_masks_and_numbers_that_are_not_finite():
    query, key, value = call(1, 600)
    mask = torch.rand(2, 6, 1, 600) > 0.5
    mask[0, 0], mask[0, 1, :, :512] = False, False
    broken = key.clone()
    broken[1, 0, 300, 3], broken[1, 1, 2, 0] = torch.nan, torch.inf
    assert_same_as_eager(with_known_heads((6, 2), 24, 1), (query, key, value, mask), (query, broken, value, mask))


def test_a_causal_mask_at_lengths_of_several_blocks():
    def model(query, key):
        return F.scaled_dot_product_attention(query, key, key, is_causal=True)

    shapes = [(20, 20), (230, 230), (97, 300), (300, 97)]
    assert_same_as_eager(model, *[(torch.randn(1, 2, rows, 16), torch.randn(1, 2, n, 16)) for rows, n in shapes])
