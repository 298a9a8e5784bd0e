"""Every target gets code, and those that this machine can run give eager's results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samewise
from inspecting import kernels_of
from sameness import assert_same_as_eager, within_share_of_largest
from samewise.codegen import llvm
from samewise.codegen.targets import TARGETS, runnable_targets
from samewise.compiler.planner import planner_text


class EveryKernel(nn.Module):
    def __init__(self):
        super().__init__()
        convolutions = nn.Conv2d(3, 20, 3), nn.Conv2d(20, 20, 3, padding=1), nn.Conv2d(20, 20, 5, 2, 2, groups=20)
        self.convolutions = nn.Sequential(*convolutions, nn.GELU(), nn.Conv2d(20, 20, 3, padding=1, groups=5))
        self.recurrent = nn.GRU(20, 20, batch_first=True)

    def forward(self, x):
        tokens = self.convolutions(x).flatten(2).transpose(1, 2)
        mixed = self.recurrent(F.scaled_dot_product_attention(tokens, tokens, tokens))[0]
        return F.layer_norm(mixed, (20,)).sort().values.cumsum(1) + x.half().bfloat16().max()


@pytest.mark.parametrize(("name", "multiply_add"), [("avx512", "%zmm"), ("avx2", "%ymm"), ("neon", "fmla")])
def test_code_is_generated_for_each_target(name, multiply_add):
    target, kernels = TARGETS[name], kernels_of(EveryKernel(), torch.randn(1, 3, 9, 19), target=name)
    assert {each.kind for each in kernels} == {
        "loops",
        "scan",
        "sort",
        "product",
        "depthwise",
        "winograd",
        "attention",
        "recurrence",
        "transpose",
    }
    for kind, text in {(each.kind, each.text) for each in kernels}:
        assembly = llvm.assembly(text, target)
        assert kind in ("loops", "scan", "sort", "transpose") or multiply_add in assembly
        assert name == "avx512" or "%zmm" not in assembly
    assert llvm.object_code(planner_text(target), target)


@pytest.mark.parametrize("target", runnable_targets())
def test_each_runnable_target_is_the_same_as_eager(target):
    calls = [(torch.randn(1, 3, 9, 9),), (torch.randn(2, 3, 31, 24),)]
    assert_same_as_eager(EveryKernel(), *calls, target=target, variants=1, mismatch=within_share_of_largest(1e-4))


def test_target_that_cannot_run_is_refused():
    foreign = next(name for name in TARGETS if name not in runnable_targets())
    with pytest.raises(ValueError, match=f"cannot run code for {foreign}"):
        samewise.compile(torch.relu, (torch.ones(1),), target=foreign)
    with pytest.raises(ValueError, match="choose from avx512, avx2, neon"):
        samewise.compile(torch.relu, (torch.ones(1),), target="gpu")
