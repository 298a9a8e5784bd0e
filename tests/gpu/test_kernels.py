"""Each parallel form, at sizes on both sides of a vector, a warp and a block."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gpu.benches import kinds_of_kernels
from samewise.gpu.passes import assume_small

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def floats(*shapes, dtype=torch.float32):
    return [(torch.randn(shape).to(dtype),) for shape in shapes]


def whole_numbers(*shapes, dtype=torch.int64):
    return [(torch.randint(-9, 10, shape).to(dtype),) for shape in shapes]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_elements_at_lengths_that_vectors_fit_and_do_not(gpu, dtype):
    gpu.assert_same(lambda x: F.silu(x) * x.sin() + 1, *floats((3, 8), (5, 7), (1, 1), (0, 4), (130, 64), dtype=dtype))


def test_input_that_is_not_aligned_or_not_dense(gpu):
    base = torch.randn(40, 33)
    gpu.assert_same(lambda x: x.relu() + 1, (base[:8],), (base[1:9],), (base[3:19, 1:],), (base.t(),))


def test_concatenation_of_channels_keeps_to_its_borders(gpu):
    def model(x):
        parts = [x.relu(), x[..., :4].neg(), x[..., 1:4], x.exp()]
        return torch.cat(parts, -1), torch.cat(parts[:2], -1) * nn.init.ones_(torch.empty(12, device=x.device))

    gpu.assert_same(model, *floats((3, 8), (70, 8)))


ROWS = [(3, 70), (1, 1), (5, 31), (2, 33), (130, 4), (2, 513), (1, 5000), (0, 3), (3, 0)]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.bool, torch.float64])
def test_reductions_along_each_axis(gpu, axis, dtype):
    calls = whole_numbers(*(shape[::-1] if axis == 0 else shape for shape in ROWS), dtype=dtype)
    gpu.assert_same(lambda x: (x.sum(axis), x.any(axis), x.amax(axis), x.long().argmin(axis)), *calls)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_along_each_axis(gpu, axis):
    calls = floats(*ROWS)
    calls[3][0][0, 5], calls[5][0][1] = math.nan, -math.inf
    compiled = gpu.assert_same(lambda x: x.softmax(axis), *calls, variants=1)
    assert kinds_of_kernels(compiled) == ["reduction"]


@pytest.mark.parametrize("width", [96, 100, 384, 770, 8192])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layer_norm_of_a_fixed_width_is_one_kernel(gpu, width, dtype):
    model = nn.Sequential(nn.Tanh(), nn.LayerNorm(width)).to(dtype)
    compiled = gpu.assert_same(model, *floats((3, width), (1, width), (9, width), dtype=dtype))
    assert kinds_of_kernels(compiled)[-1] == "reduction"


def test_reductions_along_different_axes_in_one_formula(gpu):
    gpu.assert_same(lambda x: x.softmax(0) + x.softmax(1) - x.mean(), *floats((70, 80), (3, 200), (129, 2)))


def test_a_long_total_is_made_in_two_stages(gpu):
    calls = whole_numbers((5, 3), (300, 301), (1, 8192), (1, 8193), (0, 2))
    gpu.assert_same(lambda x: (x.sum(), x.t().sum(), x.double().var()), *calls)
    assert kinds_of_kernels(gpu.compile(torch.sum, *gpu.put(calls[0]))) == ["reduction", "reduction"]


def test_few_long_rows_are_reduced_in_two_stages(gpu):
    gpu.assert_same(nn.GroupNorm(2, 4), *floats((1, 4, 200, 101), (3, 4, 5, 7)))


@pytest.mark.parametrize("axis", [0, 1])
def test_scans(gpu, axis):
    compiled = gpu.assert_same(lambda x: (x.cumsum(axis), x.cummax(axis).values), *whole_numbers(*ROWS, (20000, 1)))
    assert "scan" in kinds_of_kernels(compiled)


def test_sort_is_stable_at_every_length(gpu):
    calls = whole_numbers((2, 9), (1, 1), (3, 2), (2, 16), (2, 17), (1, 3000), (0, 4), (4, 0))
    gpu.assert_same(lambda x: x.sort(stable=True, descending=True), *calls)
    gpu.assert_same(lambda x: x.topk(3), *floats((2, 9), (1, 3), (2, 1000), (2, 2)))


def test_selection_by_a_mask(gpu):
    gpu.assert_same(lambda x: (x[x > 1], (x > 0).nonzero()), *floats((7, 9), (1, 1), (90, 101), (0, 3)))


def test_the_last_of_several_writes_to_a_place_wins(gpu):
    def model(x, index, source):
        return x.index_copy(0, index, source), x.scatter(0, index[:, None].expand_as(source), source)

    x, index, source = torch.randn(5, 3), torch.randint(5, (700,)), torch.randn(700, 3)
    expected = x.clone()
    for place, row in zip(index, source, strict=True):
        expected[place] = row
    inputs = gpu.put((x, index, source))
    compiled = gpu.compile(model, *inputs)
    # Eager on a GPU leaves the winner open, so the first call has none to choose.
    compiled(inputs[0], *gpu.put((torch.arange(5), source[:5])))
    assert [each.tolist() for each in compiled(*inputs)] == [expected.tolist()] * 2


@pytest.mark.parametrize("kind", ["sum", "amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.int8])
def test_scatters_combine_atomically(gpu, kind, dtype):
    calls = [
        (torch.ones(9, dtype=dtype), torch.randint(9, (n,)), torch.randint(-2, 3, (n,)).to(dtype)) for n in (5, 900)
    ]
    gpu.assert_same(lambda x, index, source: x.scatter_reduce(0, index, source, kind), *calls)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrence_waits_for_each_step(gpu, layer):
    gpu.assert_same(layer(5, 70, bidirectional=True), *floats((6, 2, 5), (1, 1, 5), (3, 9, 5)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("channels", "groups", "kernel", "stride"), [(16, 16, 3, 1), (6, 6, 5, 2), (8, 4, 7, 1)])
def test_small_groups_of_a_convolution_are_our_own_kernel(gpu, dtype, channels, groups, kernel, stride):
    layers = nn.Conv2d(3, channels, 1), nn.Conv2d(channels, channels, kernel, stride, kernel // 2, groups=groups)
    calls = floats((2, 3, 9, 8), (1, 3, 1, 1), (1, 3, 20, 33), dtype=dtype)
    compiled = gpu.assert_same(nn.Sequential(*layers, nn.Hardswish()).to(dtype), *calls)
    assert kinds_of_kernels(compiled).count("cudnn") == 1


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_with_uneven_padding_and_transposed_ones(gpu, rank):
    plain, transposed = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    model = nn.Sequential(plain(3, 8, 2, padding="same"), plain(8, 8, 3, 2, 1, groups=2), transposed(8, 2, 4, 2, 1))
    gpu.assert_same(model, *floats(*((n, 3, *(side,) * rank) for n, side in ((2, 6), (1, 1), (0, 3), (1, 9)))))


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_of_views_and_batches(gpu, dtype):
    def model(a, b):
        return a @ b, a[0] @ b, a @ b[0, 0], b.mT[..., ::2, :] @ a.mT, torch.baddbmm(b[0, :, :1], a[0], b[0], alpha=0.5)

    calls = [
        (torch.randn(n, 3, m, k), torch.randn(1, 3, k, 6)) for n, m, k in ((2, 5, 4), (1, 1, 1), (1, 9, 0), (3, 0, 2))
    ]
    gpu.assert_same(model, *[tuple(x.to(dtype) for x in call) for call in calls])


def test_a_sum_of_16_bit_products_is_scaled_before_it_is_rounded(gpu):
    a = torch.full((1, 2, 64), 200.0, dtype=torch.float16)
    result = gpu.assert_same(lambda a: torch.baddbmm(a[..., :1], a, a.mT, beta=0, alpha=2**-10), (a,))(gpu.put(a))
    assert result.tolist() == [[[2500, 2500], [2500, 2500]]]


class Attention(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.projections, self.is_causal = nn.ModuleList(nn.Linear(32, 32) for _ in range(4)), is_causal

    def forward(self, x, keep):
        q, k, v = (layer(x).unflatten(2, (2, 16)).transpose(1, 2) for layer in self.projections[:3])
        mixed = F.scaled_dot_product_attention(
            q, k, v, None if self.is_causal else keep[:, None, None], is_causal=self.is_causal
        )
        return self.projections[3](mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_reads_one_merged_product_in_place(gpu, dtype, is_causal):
    calls = [
        (torch.randn(n, m, 32).to(dtype), torch.arange(m).expand(n, m) % 3 != 1) for n, m in ((2, 7), (1, 1), (3, 40))
    ]
    compiled = gpu.assert_same(Attention(is_causal).to(dtype), *[(x, keep.clone()) for x, keep in calls], variants=1)
    assert [each for each in kinds_of_kernels(compiled) if each != "loops" or is_causal] == [
        "cublas",
        "attention",
        "cublas",
    ]


def test_large_tensors_take_the_program_with_wide_indices(gpu, monkeypatch):
    monkeypatch.setattr(assume_small, "LONGEST", 100)
    model = lambda x: (x.softmax(1).cumsum(0), x.sort().values, x.t() * 2)  # noqa: E731
    compiled = gpu.assert_same(model, *floats((4, 5), (33, 70), (2, 3)), variants=1)
    assert compiled._model.all_variants()[0].general_program().segments


def test_a_tensor_of_more_than_four_billion_elements(hardware):
    compiled = hardware.compile(lambda x: (x + 1).amax(1), torch.ones(2, 3, dtype=torch.uint8, device="cuda"))
    compiled(torch.ones(2, 3, dtype=torch.uint8, device="cuda"))
    x = torch.zeros(65, 1 << 26, dtype=torch.uint8, device="cuda")
    x[64, -1], x[33, 5] = 7, 3
    assert compiled(x).tolist() == [1] * 33 + [4] + [1] * 30 + [8]


def test_counting(gpu):
    gpu.assert_same(lambda x: x.abs().bincount(), *whole_numbers((5,), (3000,), (0,)))


def test_the_states_of_an_alignment_advance_together(gpu):
    def model(scores, targets, frames, labels):
        return torch.nn.functional.ctc_loss(scores.log_softmax(2), targets, frames, labels, reduction="none")

    gpu.assert_same(model, (torch.randn(9, 2, 5), torch.randint(1, 5, (2, 4)), *map(torch.tensor, ([9, 6], [4, 1]))))
