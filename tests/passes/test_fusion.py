"""What ends up in one kernel, and what does not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inspecting import kinds_of_kernels, program_of
from sameness import assert_same_as_eager
from samewise.codegen.targets import runnable_targets
from samewise.ir.printer import listing


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.conv, self.norm = nn.Conv2d(8, 16, 1), nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16)

    def forward(self, x):
        x = self.first(x)
        return F.silu(self.norm(self.conv(x)) + x)


class Walk(nn.Module):
    def __init__(self, nodes=300):
        super().__init__()
        for name in ("left", "right"):
            self.register_buffer(name, (torch.arange(nodes) + torch.randint(0, 9, (nodes,))).clamp(max=nodes - 1))
        self.register_buffer("feature", torch.randint(0, 5, (nodes,)))
        self.register_buffer("cut", torch.randn(nodes))
        self.register_buffer("bonus", torch.randint(-(2**29), 2**29, (nodes,)))

    def forward(self, x):
        at = torch.arange(0, 280, 7).expand(x.shape[0], -1)
        for _ in range(4):
            at = torch.where(x.gather(1, self.feature[at]) <= self.cut[at], self.left[at], self.right[at])
        return (self.bonus[at] * self.feature[at] + self.left[at]).sum(1)


def test_norm_residual_and_activation_join_their_convolution():
    assert kinds_of_kernels(Residual().eval(), torch.randn(1, 8, 5, 5)) == ["loops", "product", "product"]


def test_zero_padding_is_never_stored():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 8, 3, stride=2))
    assert kinds_of_kernels(model, torch.randn(1, 8, 6, 6)) == ["loops", "product", "product"]


def test_elementwise_chain_and_its_reduction_are_one_kernel():
    assert kinds_of_kernels(lambda x: ((x * 2).t().exp() + 1).sum(0), torch.randn(4, 5)) == ["loops"]


def test_costly_value_is_not_recomputed_for_each_element_that_it_is_broadcast_to():
    assert kinds_of_kernels(lambda x, gate: x * gate.sigmoid(), torch.randn(1, 5), torch.randn(5)) == ["loops"] * 2


def test_unused_result_keeps_its_check_and_nothing_else():
    def model(x, index):
        x[index].exp()
        return x

    assert kinds_of_kernels(model, torch.randn(3), torch.tensor([1])) == ["loops"]
    assert_same_as_eager(model, (torch.randn(3), torch.tensor([1])), (torch.randn(3), torch.tensor([3])))


def test_walk_through_tables_is_one_kernel_over_packed_tables():
    model = Walk()
    program = program_of(model, torch.randn(20, 5))
    assert [kernel.kind for kernel in program.segments[0].kernels] == ["loops"]
    assert "cut+feature+left+right" in {tensor.name for tensor in program.executable.constants}
    assert_same_as_eager(
        model, *((torch.randn(rows, columns),) for rows, columns in ((20, 5), (131, 6), (1, 5), (3, 2)))
    )


def test_printed_graph_shows_the_check_and_the_fused_formula():
    program = program_of(lambda x: (x[:, 1] * 2).relu(), torch.randn(3, 4))
    assert listing(program.executable.graph).splitlines() == [
        "external x: float32(x.shape[0], x.shape[1])",
        "check x.shape[1] >= 2",
        "t2: float32(x.shape[0],) = max(0.0, x[i0, 1] * 2.0)",
        "return t2",
    ]


def test_dump_has_each_pass_and_each_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEWISE_DUMP", str(tmp_path))
    program_of(nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU()), torch.randn(1, 16, 5, 5))
    files = sorted(path.name for path in (tmp_path / "program0").iterdir())
    assert files[:2] == ["00_lower.txt", "01_prune.txt"]
    assert any(name.endswith("_fuse.txt") for name in files)
    assert {name.rpartition(".")[2] for name in files if name.startswith("winograd")} == {"ll", "s"}


def test_a_tensor_that_is_sampled_often_is_first_turned_to_have_its_channels_in_a_row():
    def model(x, grid):
        return F.grid_sample(x, grid, align_corners=False)

    calls = [
        (torch.randn(2, c, n, 20), torch.rand(2, 24, n + 3, 2) * 2.4 - 1.2) for c, n in ((32, 17), (5, 1), (19, 30))
    ]
    assert kinds_of_kernels(model, *calls[0])[-2:] == ["transpose", "transpose"]
    assert_same_as_eager(model, *calls, variants=1)


@pytest.mark.parametrize("colours", [2, 3, 4])
@pytest.mark.parametrize("target", runnable_targets())
def test_the_colours_of_an_image_are_interleaved_in_registers(colours, target, monkeypatch):
    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")
    model = nn.Conv2d(colours, 8, 3, 2, 1)
    calls = [(torch.randn(n, colours, h, w),) for n, h, w in ((2, 9, 37), (1, 1, 1), (0, 4, 4), (1, 3, 1100))]
    assert kinds_of_kernels(model, *calls[0]) == ["transpose", "product"]
    assert_same_as_eager(model, *calls, variants=1, target=target)


def test_a_recurrence_gathers_no_weights():
    (segment,) = program_of(nn.LSTM(8, 32), torch.randn(5, 2, 8)).segments
    (steps,) = (kernel for kernel in segment.kernels if kernel.kind == "recurrence")
    assert "gather" not in steps.text


def test_an_inferred_size_that_never_changes_becomes_a_number():
    def windows(x):
        return x.reshape(-1, x.shape[0] // 8) + 1

    assert program_of(windows, torch.randn(32)).graph.results[0].shape[0] == 8
    assert_same_as_eager(windows, *((torch.randn(n),) for n in (32, 80, 18, 19, 9, 4, 0)), variants=1)
