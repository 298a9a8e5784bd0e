"""What `save` says of a file is true, and a person can act on it."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import samewise


class Detector(nn.Module):
    """It joins upsampled maps, and builds its anchors again when the shape of a map is not the last one's."""

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 2, 3, 2, 1), nn.Conv2d(2, 2, 3, 2, 1)
        self.shape, self.anchors = (1, 4, 4, 4), torch.arange(16)

    def forward(self, x):
        fine = functional.max_pool2d(self.fine(x), 3, 8, 1)
        joined = torch.cat([fine, functional.interpolate(self.coarse(fine), scale_factor=2)], 1)
        anchors = self.anchors if joined.shape == self.shape else torch.arange(joined.shape[2] * joined.shape[3])
        return joined.flatten(2) + anchors


def saved(path, model, *example):
    return samewise.compile(model, example).save(path)


def test_a_detector_is_saved_for_all_the_sizes_that_it_takes(path):
    model = Detector()
    report = saved(path, model, torch.randn(1, 3, 64, 64))
    sides = "17 to 32 or 49 to 64 and so on"
    assert (report, str(report)) == (
        [],
        f"Safe to ship: the file takes every size that the model does: x of shape (any, 3, {sides}, {sides}).",
    )
    loaded = samewise.load(path)
    for shape in ((1, 3, 64, 96), (1, 3, 20, 64), (2, 3, 64, 64)):
        assert_close(loaded(x := torch.randn(shape)), model(x))
    assert report.variants == loaded.variants


def test_sizes_that_the_model_rejects_are_no_lack(path):
    def model(x):
        if x.shape[1] % 32 or x.shape[1] < 64:
            raise ValueError("pad it")
        return x + (1, 2, 3)[len(x)]

    report = saved(path, model, torch.ones(1, 96))
    assert str(report).endswith("that the model does: x of shape (0 to 2, multiples of 32 from 64).")
    with pytest.raises(IndexError):
        samewise.load(path)(torch.ones(40, 64))


def test_a_path_that_raises_only_at_most_sizes_is_saved(path):
    def model(x):
        return x if len(x) == 64 else x.view(-1, 32)

    assert saved(path, model, torch.ones(64)) == []
    assert samewise.load(path)(torch.ones(96)).shape == (3, 32)


def test_sizes_that_must_agree_are_named_together(path):
    table = nn.Embedding(512, 2)

    def model(ids, mask):
        causal = ids.shape[1] > 1 and mask.shape[1] == ids.shape[1]
        return (table(ids) + table.weight.narrow(0, 0, ids.shape[1])) * mask[..., None] * causal

    ids = torch.ones(2, 7, dtype=torch.int64)
    assert str(saved(path, model, ids, ids.clone())).endswith("does: ids and mask of shape (any, 0 to 512).")


def test_an_example_in_another_order_keeps_it_at_other_sizes(path):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    report = saved(path, lambda x: x.permute(0, 2, 3, 1).view(-1, 3) * 2, x)
    assert str(report).endswith("does: x of shape (any, multiples of 3, any, any).")


def test_a_lack_comes_with_a_call_that_the_model_takes_and_the_file_does_not(path):
    def model(x):
        return [row + 1 for row in x.view(-1, 4)]

    fast = samewise.compile(model, (torch.ones(12),))
    line = model.__code__.co_firstlineno + 1
    assert str(fast.save(path)) == (
        "Not safe to ship yet: the file takes x of shape (multiples of 4 up to 16), but lacks calls such as x of shape "
        f"(24,) (test_coverage.py:{line}). Make each such call that you need, then save again."
    )
    with pytest.raises(samewise.CompileError):
        samewise.load(path)(torch.ones(24))
    fast(torch.ones(24))
    assert "(24,)" not in str(fast.save(path))


def test_a_branch_on_data_is_a_lack_until_both_sides_are_called(path):
    fast = samewise.compile(lambda x: x if x.sum() > 0 else -x, (torch.ones(2),))
    assert "lacks calls whose data takes another path" in str(fast.save(path))
    fast(-torch.ones(1))
    assert fast.save(path) == []
