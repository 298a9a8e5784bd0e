import torch
from torch import nn

import samewise


def test_profile_names_the_layers_of_each_kernel_and_counts_their_work(capsys):
    model = nn.Sequential(nn.Linear(40, 24), nn.ReLU(), nn.Linear(24, 8))
    profile = samewise.compile(model, (torch.randn(2, 40),)).profile(torch.randn(10, 40))
    assert [(each.layers, each.shape, each.flops) for each in profile.kernels] == [
        (("0", "1"), (10, 24), 2 * 10 * 40 * 24),
        (("2",), (10, 8), 2 * 10 * 24 * 8),
    ]
    printed = capsys.readouterr().out
    assert "GFLOP/s" in printed and "0, 1" in printed and "FMA peak" in printed


def test_profile_makes_a_call_that_writes_only_once():
    x = torch.zeros(3)
    samewise.compile(lambda x: x.add_(1), (x,)).profile(x)
    assert x.tolist() == [1, 1, 1]
