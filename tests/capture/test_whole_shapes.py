"""A cache that is keyed by a whole shape has one path for a hit and one for a miss."""

import pytest
import torch
from torch import nn

from sameness import assert_same_as_eager


class Grid(nn.Module):
    def __init__(self, key):
        super().__init__()
        self.key, self.shape, self.grid = key, None, torch.zeros(1, 1)

    def forward(self, x):
        before = self.shape
        if self.shape != self.key(x.shape):
            self.shape = self.key(x.shape)
            self.grid = torch.arange(x.shape[1])[:, None] + torch.arange(x.shape[2]) / 2
        kinds = isinstance(before, torch.Size), type(before) is tuple
        return x + self.grid, before, kinds, before and (before[1:], before + (1,), x.new_zeros(before))  # noqa: RUF005


@pytest.mark.parametrize("key", [torch.Size, tuple])
def test_the_axis_that_differs_is_no_path(key):
    shapes = [(2, 3, 4), (2, 3, 4), (5, 3, 4), (5, 2, 4), (5, 2, 7), (5, 2, 7), (3, 3, 3)]
    assert_same_as_eager(Grid(key), *[(torch.randn(shape),) for shape in shapes], variants=3)
