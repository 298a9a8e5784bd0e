"""The second load of a file takes its programs from the cache, and they behave as the first load's did."""

import pytest
import torch
from torch import nn

import samewise
from samewise.runtime import cpu, variant


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(9, 16), nn.Conv2d(16, 16, 3)

    def forward(self, ids, scale):
        y = self.conv(self.table(ids).permute(0, 3, 1, 2)).softmax(1) * scale
        return y[y > 0.07], y.flatten(2).cumsum(2)


def test_warm_load_neither_lowers_nor_optimises(tmp_path, monkeypatch):
    model, path = Model(), tmp_path / "m.samewise"
    samewise.compile(model, (torch.zeros(1, 4, 4, dtype=torch.long), torch.ones(2))).save(path)
    calls = [(torch.randint(0, 9, (2, 7, 6)), torch.rand(n) + 1) for n in (4, 1)]
    cold = [samewise.load(path)(*call) for call in calls]

    monkeypatch.setattr(variant, "lower", None)
    monkeypatch.setattr(cpu, "optimise", None)
    warm = samewise.load(path)
    torch.testing.assert_close([warm(*call) for call in calls], cold, rtol=0, atol=0)
    torch.testing.assert_close(cold, [model(*call) for call in calls])
    monkeypatch.undo()
    with pytest.raises(IndexError):
        warm(calls[0][0] + 9, calls[0][1])
    with pytest.raises(RuntimeError, match=r"needs ids.shape\[1\] >= 3"):
        warm(calls[0][0][:, :2], calls[0][1])
