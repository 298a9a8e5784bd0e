"""Squeeze-excite: the pool is made from partial sums, and the scale goes into the next product."""

import pytest
import torch
from torch import nn

from inspecting import kernels_of
from sameness import assert_same_as_eager, within_share_of_largest


class Excite(nn.Module):
    def __init__(self, channels, last, shows=False):
        super().__init__()
        self.first, self.gate = nn.Conv2d(8, channels, 1), nn.Conv2d(channels, channels, 1)
        self.last, self.after, self.shows = last, nn.Conv2d(last.out_channels, 4, 1), shows

    def forward(self, x):
        x = self.first(x).relu()
        scaled = x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()
        return self.after(self.last(scaled)), *([scaled] if self.shows else [])


def calls():
    with_nan = torch.randn(2, 8, 13, 40)
    with_nan[1, 0, 3, 3] = torch.nan
    return [(torch.randn(count, 8, *size),) for count, *size in [(2, 14, 14), (5, 1, 3), (1, 71, 9)]] + [(with_nan,)]


def is_scaled_in_a_product(model):
    kernels = kernels_of(model, *calls()[0], target="avx2", with_folded=False)
    return any(getattr(kernel.node, "scale", 1) != 1 for kernel in kernels)


@pytest.mark.parametrize("channels", [32, 421])
def test_a_product_scales_its_own_rows(channels):
    model = Excite(channels, nn.Conv2d(channels, 40, 1))
    assert_same_as_eager(model, *calls(), threads=3, mismatch=within_share_of_largest(1e-5))
    assert is_scaled_in_a_product(model)


@pytest.mark.parametrize(
    "model",
    [Excite(16, nn.Conv2d(16, 8, 1), shows=True), Excite(16, nn.Conv2d(16, 8, 1, padding=1))],
    ids=["read again", "padded"],
)
def test_a_scale_that_cannot_go_into_the_product_stays_apart(model):
    assert_same_as_eager(model, *calls(), mismatch=within_share_of_largest(1e-5))
    assert not is_scaled_in_a_product(model)


def test_the_pool_starts_with_a_sum_for_each_row():
    """The rows are wide, since a task would take several short ones, and could then be no stage."""
    kernels = kernels_of(Excite(256, nn.Conv2d(256, 8, 1)), *calls()[0], target="avx2", with_folded=False)
    assert any(kernel.region and kernel.node.output.shape[3:] == (1,) for kernel in kernels if kernel.kind == "loops")
