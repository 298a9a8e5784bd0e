"""Autocast's casts are part of a trace."""

import pytest
import torch
from torch import nn

import samewise
from sameness import assert_same_as_eager


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        with torch.autocast("cpu"):
            low = self.low(x)
            with torch.autocast("cpu", enabled=False):
                return low, self.high(x)


def test_blocks_inside_a_model_give_eagers_dtypes():
    assert_same_as_eager(Mixed(), (torch.randn(2, 4),), (torch.randn(5, 4),), variants=1)


def test_each_state_of_autocast_around_a_call_has_its_variant():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    fast = samewise.compile(model, (x,), fallback=False)
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        with torch.autocast("cpu", dtype), torch.no_grad():
            expected = model(x)  # It leaves the cast weights in autocast's cache.
            torch.testing.assert_close(fast(x), expected)
    assert fast.variants == 3


def test_casts_inside_an_operator_fall_back():
    with torch.autocast("cpu"), pytest.warns(samewise.FallbackWarning, match="dtype"):
        assert_same_as_eager(lambda x: torch.linalg.matrix_power(x, 3), (torch.randn(2, 2),), fallback=True)
