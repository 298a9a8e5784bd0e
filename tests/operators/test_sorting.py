"""Sorting, searching, and results whose size depends on the data."""

import math

import pytest
import torch
import torchvision

from inspecting import kinds_of_kernels
from sameness import assert_same_as_eager

SPECIAL = torch.tensor([0.0, math.nan, -0.0, -math.inf, 1, -math.nan, math.inf, 0.0, -1])


@pytest.mark.parametrize("descending", [False, True])
def test_stable_sort_ties_zeros_and_puts_nan_above_infinity(descending):
    calls = (torch.randn(40),), (SPECIAL,), (torch.randn(0),)
    assert_same_as_eager(lambda x: x.sort(stable=True, descending=descending), *calls, variants=1)


def test_topk_needs_enough_elements():
    assert_same_as_eager(lambda x: x.topk(3, 0), *[(torch.randn(n, 2),) for n in (9, 3, 2)], variants=1)


def test_median_is_the_first_nan():
    assert_same_as_eager(lambda x: (x.median(0), x.nanmedian()), (torch.randn(6),), (SPECIAL,), variants=1)


def test_bisection_follows_eager_through_nan():
    calls = (torch.randn(9).sort().values, torch.randn(4)), (SPECIAL, SPECIAL), (torch.randn(0), torch.randn(2))
    assert_same_as_eager(torch.searchsorted, *calls, variants=1)


def test_nonzero_finds_any_number_of_hits():
    calls = [(x,) for x in (torch.eye(3), torch.zeros(2, 5), torch.ones(4, 1), torch.ones(0, 2))]
    assert_same_as_eager(lambda x: (x.nonzero(), *torch.where(x > 0)), *calls, variants=1)


def test_unique_rows_of_any_width():
    calls = [(torch.randint(2, shape),) for shape in [(9, 2), (30, 2), (12, 3), (4, 0)]]
    assert_same_as_eager(lambda x: x.unique(dim=0, return_inverse=True, return_counts=True), *calls, variants=1)


def test_counts_and_repeats_cannot_be_negative():
    calls = [(torch.tensor(values),) for values in ([2, 0, 3], [0, 0], [1, -4, 2], [7])]
    assert_same_as_eager(lambda x: (x.bincount(), x.repeat_interleave(x)), *calls, variants=1)


def test_nms_keeps_torchvisions_boxes():
    def detections(count):
        corners = torch.randint(12, (count, 2)).float()
        return torch.cat([corners, corners + torch.randint(8, (count, 2))], 1), torch.randint(20, (count,)).float()

    calls = map(detections, (50, 300, 1, 0))
    assert_same_as_eager(lambda boxes, scores: torchvision.ops.nms(boxes, scores, 0.2), *calls, variants=1)


def test_mode_of_nans_is_left_to_pytorch():
    calls = (torch.tensor([2.0, 1, 2]),), (SPECIAL,)
    assert_same_as_eager(lambda x: x.mode().values, *calls, fallback=True)


def test_isin_matches_zeros_and_never_nan():
    calls = (torch.randint(9, (20,)).float(), torch.arange(5.0)), (SPECIAL, SPECIAL[1:5]), (SPECIAL, torch.randn(0))
    assert_same_as_eager(torch.isin, *calls, variants=1)


def long_rows(rows, length):
    spread = torch.randn(rows, length, dtype=torch.float64)
    spread[0, 3::50], spread[-1, 7] = float("nan"), -float("inf")
    return [spread, spread.round(), spread * 0, torch.arange(rows * length).reshape(rows, length).double().neg()]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int64])
def test_long_rows_are_sorted_by_their_digits(dtype, monkeypatch):
    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")
    rows = [x.to(dtype) for shape in ((3, 129), (2, 5003), (2, 128)) for x in long_rows(*shape)]
    rows += [] if dtype.is_floating_point else [torch.tensor([[-(2**63), 2**63 - 1, 0, -1] * 100] * 2)]
    assert_same_as_eager(lambda x: (*x.sort(stable=True), *x.sort(stable=True, descending=True)), *zip(rows))


def test_threads_share_the_sort_of_one_row():
    calls = [x for shape in ((1, 50_001), (1, 9), (2, 40_000), (5, 200)) for x in long_rows(*shape)]
    assert_same_as_eager(lambda x: x.sort(stable=True), *zip(calls), threads=5, variants=1)


def test_a_few_ranks_are_selected_without_a_sort():
    def model(x):
        return x.median(1).values, x.nanmedian(), x.kthvalue(20, 1).values, x.nanquantile(0.3, 1)

    calls = [x for shape in ((3, 40), (2, 3001), (1, 20), (2, 19)) for x in long_rows(*shape)]
    assert "sort" not in kinds_of_kernels(model, calls[0])
    assert_same_as_eager(model, *zip(calls), variants=1)
    distinct = torch.randperm(3000).reshape(3, 1000)
    assert_same_as_eager(lambda x: (*x.median(0), *x.kthvalue(700), x[:0].float().median()), (distinct,))


def test_threads_share_the_selection_in_one_row():
    def model(x, k):
        return x.median(), x.nanmedian(), x.kthvalue(k).values

    rows = [x[0] for length in (40, 70_001, 16_384) for x in long_rows(1, length)]
    # The sample sees only the large keys, so its range misses the median.
    misleading, k = torch.randn(20_000, dtype=torch.float64), torch.arange(256)
    misleading[k * 78 + k * k * 40_503 % 78] += 100
    calls = [(x, k) for x in (*rows, misleading) for k in (30, len(x) // 3, len(x))]
    assert "shortlist" in kinds_of_kernels(model, *calls[0])
    assert_same_as_eager(model, *calls, threads=3)


def test_nonzero_gives_each_axis_its_index():
    calls = [(torch.rand(shape) < 0.7,) for shape in [(3, 49, 7), (98, 1, 49), (2, 0, 3)]]
    assert_same_as_eager(lambda mask: (mask.nonzero(), mask.float().cumsum(1)[mask]), *calls, variants=1)


@pytest.mark.parametrize("count", [1, 16, 17])
def test_the_first_few_of_rows_in_any_order(count):
    rows = torch.stack([torch.randperm(300), torch.arange(300), -torch.arange(300)])
    assert_same_as_eager(lambda x: x.topk(count), (rows,), (rows[:, :17].clone(),), (rows[:, :40].clone(),))
