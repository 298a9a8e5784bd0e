"""The loop nests that serve formulas of particular shapes, at sizes on both sides of their vectors and tiles."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inspecting import kernels_of, kinds_of_kernels
from sameness import assert_same_as_eager, within


@pytest.fixture(autouse=True)
def _guarded(monkeypatch):
    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")


def pairs(*sizes, dtype=torch.float32):
    return [((torch.randn(m, k) * 3).to(dtype), (torch.randn(n, k) * 3).to(dtype)) for m, n, k in sizes]


SIZES = (9, 20, 7), (1, 1, 1), (6, 16, 300), (100, 3, 5), (0, 4, 4), (4, 0, 4), (3, 33, 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.int8])
def test_products_of_other_types_are_tiled(dtype):
    calls = pairs(*SIZES, dtype=dtype)
    assert "blocked" in kinds_of_kernels(lambda a, b: a @ b.T + 1, *calls[0])
    assert_same_as_eager(lambda a, b: a @ b.T + 1, *calls, variants=1)


@pytest.mark.parametrize("order", [1, 2, 3, float("inf")])
def test_distances_are_tiled(order):
    calls = pairs(*SIZES)
    assert "blocked" in kinds_of_kernels(lambda a, b: torch.cdist(a, b, order), *calls[0])
    assert_same_as_eager(lambda a, b: torch.cdist(a, b, order), *calls, variants=1)


def test_products_are_tiled_beside_and_within_other_reductions():
    def model(a, b):
        return a @ b.T + a.sin() @ b.T, (a[:, None] - b).square().sum(2).amin(1)

    calls = pairs((9, 20, 17), *SIZES, dtype=torch.float64)
    assert kinds_of_kernels(model, *calls[0]).count("blocked") == 3
    assert_same_as_eager(model, *calls, variants=1)


def test_float64_layers_are_tiled_whatever_the_batch_of_the_example():
    model = nn.Sequential(nn.Conv2d(3, 10, 3, padding=1), nn.ReLU(), nn.Linear(7, 5)).double()
    calls = [(torch.randn(n, 3, h, 7).double(),) for n, h in ((1, 2), (3, 9), (0, 4))]
    assert kinds_of_kernels(model, *calls[0]).count("blocked") == 2
    assert_same_as_eager(model, *calls, variants=1)


def test_few_rows_times_a_large_input_packs_the_rows():
    calls = pairs((5, 200, 40), (1, 70, 9), (30, 2, 3), (0, 9, 9))
    *packing, product = kernels_of(lambda a, b: a @ b.T, *calls[0], target="avx2")
    assert product.kind == "product"
    assert {tensor.name for kernel in packing for tensor in kernel.node.inputs} == {"a"}
    assert_same_as_eager(lambda a, b: ((a @ b.T).relu(), b @ a[0]), *calls, variants=1)


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_a_weight_that_is_an_input_gets_a_tuned_kernel_and_may_change_its_shape(convolve):
    calls = [(torch.randn(2, c, h, 9), torch.randn(c, c, k, k)) for c, h, k in ((8, 6, 3), (8, 11, 3), (5, 6, 2))]
    assert "product" in kinds_of_kernels(convolve, *calls[0])
    assert_same_as_eager(convolve, *calls, (calls[0][0], calls[2][1]), variants=1)


def test_threads_share_a_total():
    def model(x):
        return x.sum(), x.t().double().var(), (x * x[0]).mean(), x.argmax(), (x > 4).any(), x / x.abs().max()

    calls = [(torch.randn(shape),) for shape in ((130, 300), (2, 3), (1, 8192), (3, 8193))]
    assert kernels_of(torch.sum, torch.randn(5), target="avx2")[0].tasks != 1
    assert_same_as_eager(model, *calls, variants=1, threads=3, mismatch=within(1e-3))


@pytest.mark.parametrize("width", [16, 20, 300])
def test_rows_are_added_where_their_indices_say(width):
    table, start = torch.randn(9000, width), torch.randn(7, width)

    def model(ids, offsets):
        padded = F.embedding_bag(ids % 4, table, offsets, mode="mean", padding_idx=2)
        return F.embedding_bag(ids, table, offsets, mode="sum"), padded, start.index_add(0, ids % 7, table[ids])

    starts = [0, 3, 3, 40], [0], [0, 1], [0, 1]
    calls = [(torch.randint(9000, (n,)), torch.tensor(at)) for n, at in zip((50, 0, 2, 9), starts, strict=True)]
    calls[3][0][4] = -1
    assert_same_as_eager(model, *calls, variants=1, threads=2)


@pytest.mark.parametrize("example", [90, 600])
def test_edges_that_reflect_repeat_or_wrap(example):
    def model(x):
        return *(F.pad(x, (5, 19), mode) for mode in ("reflect", "replicate", "circular")), x.roll((1, -9), (1, 2))

    assert_same_as_eager(model, *((torch.randn(2, 3, width),) for width in (example, 20, 64, 257)), variants=1)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32])
def test_whole_squares_and_edges_are_transposed(dtype):
    def model(x):
        return x.mT.clone(memory_format=torch.contiguous_format)

    calls = [((torch.rand(shape) * 255).to(dtype),) for shape in ((2, 130, 150), (1, 16, 32), (3, 1, 5), (1, 0, 3))]
    assert kinds_of_kernels(model, *calls[0]) == ["transpose"]
    assert_same_as_eager(model, *calls, variants=1)


def test_an_image_is_transposed_to_be_filtered():
    def model(x):
        return F.interpolate(x, size=(9, 11), mode="bilinear", antialias=True)

    calls = [(torch.rand(1, 3, h, w),) for h, w in ((50, 70), (9, 11), (3, 200))]
    assert "transpose" in kinds_of_kernels(model, *calls[0])
    assert_same_as_eager(model, *calls, variants=1)


def test_a_few_rows_times_an_input_add_up_its_rows():
    calls = [(a, b.T.contiguous()) for a, b in pairs((2, 70, 300), (1, 9, 1), (3, 200, 513), (9, 20, 7), (1, 4, 0))]
    assert "update" in kinds_of_kernels(torch.matmul, *calls[0])
    assert_same_as_eager(lambda a, b: ((a @ b).relu(), a[0] @ b), *calls, variants=1, mismatch=within(1e-3))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_concatenation_is_cut_at_borders_that_vary(axis):
    def model(*parts):
        return torch.cat(parts, axis).relu()

    sizes = (200, 1, 100), (0, 5, 0), (1, 0, 9), (3, 3, 3), (0, 0, 0)
    calls = [[torch.randn(n, 120).movedim(0, axis).contiguous() for n in lengths] for lengths in sizes]
    assert kinds_of_kernels(model, *calls[0]) == ["loops"] * 3
    assert_same_as_eager(model, *calls, variants=1)


def test_short_rows_share_a_task_and_end_in_a_vector_that_overlaps():
    def model(x):
        return x[:, None] * x, F.pad(x, (2, 3, 1, 0), value=0.5), x.diag_embed(-1), x[:, 1:].softmax(1)

    calls = [(torch.randn(shape),) for shape in ((40, 21), (3, 7), (1, 8), (50, 17), (2, 2051), (0, 9), (4, 0))]
    weight = torch.randn(21)
    (kernel,) = kernels_of(lambda x: x[:, None] * weight, torch.randn(40), target="avx2")
    assert "masked" not in kernel.text
    assert_same_as_eager(model, *calls, variants=1, threads=3)


def test_narrow_results_fill_whole_registers():
    calls = [(torch.randn(n) * 9,) for n in (5000, 31, 33, 2048 + 7, 1)]
    assert_same_as_eager(lambda x: (x > 0, x.to(torch.int16)), *calls, variants=1, threads=3)


def test_an_axis_that_joins_two_is_walked_as_two():
    def model(x):
        return x.transpose(0, 1).flatten(1) + 1

    calls = [(torch.randn(shape),) for shape in ((3, 4, 21), (5, 2, 1), (1, 3, 9), (2, 2, 0), (0, 2, 3))]
    assert all("gather" not in kernel.text for kernel in kernels_of(model, *calls[0], target="avx2"))
    assert_same_as_eager(model, *calls, variants=1)
    assert_same_as_eager(lambda x: torch.kron(x[:, 0], x[:, 1]), *calls[:4], variants=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gathered_lines_are_interleaved(dtype):
    def model(x):
        return torch.view_as_real(torch.complex(x, x * 2).mT.contiguous())

    calls = [(torch.randn(shape, dtype=dtype),) for shape in ((2000, 9), (3, 2), (513, 1))]
    assert "transpose" in kinds_of_kernels(model, *calls[0])
    assert_same_as_eager(model, *calls, variants=1)


@pytest.mark.parametrize("channels", [3, 16])
def test_a_resize_computes_the_positions_of_a_row_once(channels):
    def model(x):
        return F.interpolate(x, scale_factor=2.5, mode="bilinear")

    calls = [(torch.randn(n, channels, h, w),) for n, h, w in ((1, 24, 20), (2, 1, 1), (1, 3, 13))]
    assert any(".table" in kernel.node.output.name for kernel in kernels_of(model, *calls[0], target="avx2"))
    assert_same_as_eager(model, *calls, variants=1)


def test_colours_share_the_places_that_they_are_sampled_at():
    def model(x, grid):
        return F.grid_sample(x, grid, align_corners=False)

    sizes = (3, 9, 20), (5, 1, 1), (1, 4, 9), (0, 3, 3)
    calls = [(torch.randn(2, c, h, w), torch.randn(2, w, h + 8, 2)) for c, h, w in sizes]
    assert_same_as_eager(model, *calls, variants=1)


@pytest.mark.parametrize(
    ("options", "dtype", "kind"),
    [
        ({"stride": 2, "padding": 1}, torch.float64, "blocked"),
        ({"dilation": 3, "padding": 2}, torch.float32, "product"),
    ],
)
def test_transposed_convolutions_of_other_kinds_are_tiled(options, dtype, kind):
    model = nn.ConvTranspose2d(8, 6, 3, **options).to(dtype)
    calls = [(torch.randn(n, 8, h, w, dtype=dtype),) for n, h, w in ((1, 5, 9), (2, 1, 1), (0, 2, 2), (1, 4, 4))]
    calls[-1][0][0, 0, 1, 1] = torch.inf
    assert kind in kinds_of_kernels(model, *calls[0])
    assert_same_as_eager(model, *calls, variants=1)


@pytest.mark.parametrize("kept", [3, 40])
def test_the_largest_few_are_found_wherever_they_lie_in_a_row(kept):
    rows = torch.stack([torch.arange(300.0), torch.arange(300.0).flip(0), torch.randperm(300).float()])
    assert_same_as_eager(lambda x: x.topk(kept), *((rows[:, :n].clone(),) for n in (300, 40, 56, 97)), variants=1)


def test_a_large_stack_along_the_last_axis_is_one_kernel():
    def model(a, b):
        return torch.stack([a, b + 1, a * b], -1)

    calls = [(torch.randn(shape), torch.randn(shape)) for shape in ((110, 101), (1, 3), (0, 2))]
    assert kinds_of_kernels(model, *calls[0]) == ["transpose"]
    assert_same_as_eager(model, *calls, variants=1)


def test_slices_of_several_axes_are_added_as_one_row():
    def model(x, ids, slices):
        return x.index_add(0, ids, slices)

    shapes = (3, 5, 7), (1, 1, 1), (9, 20, 25), (2, 0, 3)
    calls = [(torch.randn(4, *shape), torch.randint(4, (9,)), torch.randn(9, *shape)) for shape in shapes]
    assert_same_as_eager(model, *calls, variants=1, threads=2)
