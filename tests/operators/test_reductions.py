"""Reductions, scans and differences."""

import math

import pytest
import torch

from conformance.comparison import unequal
from sameness import assert_same_as_eager

SHAPES = [(3, 5), (1, 1), (2, 67), (0, 4), (4, 0)]
SPECIAL = torch.tensor([[1.0, math.nan, 3, math.nan], [-math.inf] * 4, [2, math.inf, 2, math.inf], [5, 1, 5, 1]])


@pytest.mark.parametrize(
    "name",
    ["sum", "mean", "prod", "amax", "min", "argmax", "any", "nanmean", "logsumexp", "cumsum", "cummax", "logcumsumexp"],
)
def test_along_an_axis_of_any_length(name):
    calls = [(torch.randn(shape),) for shape in SHAPES]
    assert_same_as_eager(lambda x: getattr(torch, name)(x, 1), *calls, (SPECIAL,), variants=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_product_in_a_half_type_rounds_at_each_step(dtype):
    overflowing = torch.tensor([[300.0, 300.0, 0.001], [0.5, 3.0, 7.0]])
    calls = [(x.to(dtype),) for x in (torch.rand(3, 7) + 0.5, torch.rand(2, 9) + 0.5, overflowing, torch.ones(2, 0))]
    assert_same_as_eager(lambda x: (x.prod(0), x.prod(1, keepdim=True), x.prod()), *calls, variants=1, mismatch=unequal)


def test_maximum_of_nothing_raises():
    assert_same_as_eager(lambda x: x.max(), (torch.randn(3),), (torch.randn(0),), variants=1)


def test_variance_of_large_values_does_not_cancel():
    assert_same_as_eager(lambda x: torch.var_mean(x, 1), (torch.randn(3, 50) + 1e4,), (torch.randn(2, 1),), variants=1)


def test_sum_of_small_integers_does_not_wrap():
    assert_same_as_eager(lambda x: (x.sum(), x.cumsum(0)), (torch.full((300,), 255, dtype=torch.uint8),))


def test_differences_of_higher_order_than_the_length_are_empty():
    calls = [(torch.randn(2, n),) for n in (6, 3, 1, 0)]
    assert_same_as_eager(lambda x: (x.diff(3), torch.trapezoid(x)), *calls, variants=1)


def test_running_mean_is_nan_after_an_infinity():
    rows = torch.tensor([[1.0, math.inf, 2], [1, 2, math.inf]])
    assert_same_as_eager(lambda x: torch.var_mean(x, 1, correction=-1), (rows,), (torch.ones(2, 0),), variants=1)


def test_scans_in_place():
    assert_same_as_eager(lambda x: x.cumsum_(0).cumprod_(1), (torch.randn(3, 4),), (torch.randn(5, 2),), variants=1)


@pytest.mark.parametrize("width", [1, 3, 20])
def test_a_sum_of_negative_zeros_is_positive(width):
    def model(x):
        rows = x[:, None].expand(-1, width)
        return 1 / rows.sum(1), 1 / rows.mean(1), 1 / rows.cumsum(1)

    assert_same_as_eager(model, (torch.ones(2),), (torch.tensor([-0.0, 0.0, -0.0]),), variants=1)


def test_a_distribution_checks_its_arguments():
    def model(x, scale):
        return torch.distributions.Normal(x, scale).log_prob(x * 2)

    calls = [(torch.randn(n), torch.full((n,), scale)) for n, scale in [(3, 1.0), (4, -1.0), (5, 0.5)]]
    assert_same_as_eager(model, *calls, variants=1)


def test_an_assertion_on_data_is_a_check():
    def model(x):
        torch._assert_async(x > 0, "{x} must be positive")
        return x.log()

    calls = [(torch.tensor(values),) for values in ([2.0], [-1.0], [-3.0], [1.0, 2.0], [], [5.0])]
    assert_same_as_eager(model, *calls, variants=1)


def test_a_masked_reduction_takes_any_mask_that_broadcasts():
    calls = [(torch.randn(3, 4), torch.rand(shape) < 0.5) for shape in [(3, 4), (1, 4), (3, 1), (2, 4)]]
    assert_same_as_eager(lambda x, mask: torch.masked.sum(x, 1, mask=mask), *calls, variants=1)
