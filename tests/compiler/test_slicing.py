"""A batch that is taken in slices gives what it gives whole. The cache is made tiny, so that small tensors are cut."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inspecting import plan_of, program_of
from sameness import assert_same_as_eager, within_share_of_largest
from samewise.compiler.planner import slicing


@pytest.fixture(autouse=True)
def _tiny_cache(monkeypatch):
    monkeypatch.setattr(slicing, "slice_bytes", lambda cache: 100_000)


class Network(nn.Module):
    """`middle` stands between layers that can be sliced."""

    def __init__(self, middle):
        super().__init__()
        self.middle, self.first, self.last = middle, nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 1)
        self.depthwise, self.dense = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 16, 3, padding=1)

    def forward(self, x):
        skip = self.first(x).relu()
        inner = self.middle(self.depthwise(skip))
        return self.last(self.dense(inner).relu()) + skip, inner


MIDDLES = {
    "excite": lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "batched product": lambda x: x @ x.mT / 16,
    "mean of the batch": lambda x: x - x.mean(0),
    "size of the batch": lambda x: x * x.shape[0],
    "number in the batch": lambda x: x + torch.arange(x.shape[0])[:, None, None, None],
    "another member": lambda x: x + x.flip(0),
    "first member": lambda x: x + x[:1],
    "scan of the batch": lambda x: x.cumsum(0),
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_slices_give_eagers_result(middle):
    calls = [(torch.randn(count, 3, 16, 16),) for count in (2, 23, 1, 64)]
    assert_same_as_eager(Network(MIDDLES[middle]), *calls, threads=1, mismatch=within_share_of_largest(1e-4))


def test_only_a_batch_that_outgrows_the_cache_is_sliced():
    program = program_of(Network(MIDDLES["excite"]), torch.randn(2, 3, 16, 16))
    (_, small), (_, large) = (plan_of(program, torch.empty(count, 3, 16, 16)) for count in (2, 23))
    assert not small.slices
    assert min(large.slices) > 4


def test_a_nan_in_one_slice_stays_where_eager_has_it():
    x = torch.randn(23, 3, 16, 16)
    x[11, 0, 5, 5] = torch.nan
    calls = (torch.randn(2, 3, 16, 16),), (x,)
    assert_same_as_eager(Network(torch.relu), *calls, threads=1, mismatch=within_share_of_largest(1e-4))
