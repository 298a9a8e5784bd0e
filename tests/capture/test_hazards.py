"""Sizes on which eager can kill the process."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import samewise
from samewise.capture.hazards import may_kill_eager


@pytest.mark.filterwarnings("ignore:Using padding=.same.")
def test_a_convolution_is_safe_exactly_if_a_window_reads_its_input(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    for width, taps, stride, dilation, padding in itertools.product(*[(1, 2, 3)] * 4, ([0, 1], [0, 3], "same")):
        args = torch.ones(1, 1, 1, width), torch.ones(1, 1, 1, taps), None, [stride], padding, [dilation]
        try:
            reads = functional.conv2d(*args).any().item()
        except RuntimeError:
            continue
        assert may_kill_eager("aten.conv2d.default", args) is not reads


@pytest.mark.parametrize("rank", [2, 3])
def test_a_convolution_that_sees_only_padding_at_a_smaller_size_compiles_and_gives_its_bias(rank):
    layer = getattr(nn, f"Conv{rank}d")(65, 96, 1, stride=2, padding=3, dilation=3)
    layer.to(memory_format=torch.channels_last if rank == 2 else torch.channels_last_3d)
    compiled = samewise.compile(layer, (torch.randn(8, 65, *[24] * (rank - 1), 5),), fallback=False)
    result = compiled(torch.randn(2, 65, *[6] * (rank - 1), 1))
    assert torch.equal(result.movedim(1, -1), layer.bias.expand(2, *[6] * (rank - 1), 4, 96))
