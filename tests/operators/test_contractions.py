"""Products that are rearranged into a matrix product."""

import pytest
import torch

from inspecting import kinds_of_kernels
from sameness import assert_same_as_eager


@pytest.mark.parametrize("equation", ["bij,bjk->bik", "bij,bjk", "...ij,...jk->k...", "bij,cjk->cikb", "bii,bjk->ik"])
def test_einsum_broadcasts_and_checks_sizes(equation):
    shapes = [((2, 3, 3), (2, 3, 4)), ((1, 5, 5), (3, 5, 2)), ((2, 3, 3), (2, 1, 4)), ((2, 3, 4), (2, 5, 4))]
    calls = [(torch.randn(a), torch.randn(b)) for a, b in shapes]
    assert_same_as_eager(lambda a, b: torch.einsum(equation, a, b), *calls, variants=1)


def test_a_beta_of_zero_hides_nan():
    call = torch.full((2, 3, 5), torch.nan), torch.randn(2, 3, 4), torch.randn(2, 4, 5)
    assert_same_as_eager(lambda x, a, b: torch.baddbmm(x, a, b, beta=0, alpha=0.5), call)


def test_tensordot_over_several_axes():
    calls = [(torch.randn(n, 3, 4), torch.randn(4, 5, n)) for n in (2, 1, 0)]
    assert_same_as_eager(lambda a, b: torch.tensordot(a, b, ([2, 0], [0, 2])), *calls, variants=1)


def test_a_broadcast_factor_multiplies_the_sum():
    calls = (torch.randn(2), torch.randn(2)), (torch.tensor([torch.inf]), torch.tensor([3.0, -1]))
    assert_same_as_eager(lambda a, b: (torch.tensordot(a, b, 1), torch.einsum("i,i", a, b)), *calls, variants=1)


def test_multi_dot_meets_infinities_in_eagers_order():
    plain = torch.randn(3, 2), torch.randn(2, 4), torch.randn(4, 1)
    calls = plain, (torch.full((3, 2), torch.inf), torch.ones(2, 4), torch.tensor([[2.0], [-1], [1], [1]]))
    assert_same_as_eager(lambda *factors: torch.linalg.multi_dot(factors), *calls)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("batch", "width"), [((2, 2), 8), ((2, 2), 4), ((), 8)])
def test_a_nan_in_a_later_key_shows_where_it_does_in_eager(batch, width, dtype):
    def call(length, last):
        query, key, value = (torch.randn(*batch, length, n, dtype=dtype) for n in (8, 8, width))
        key[..., -1, 0] = last
        return query, key, value

    def model(*operands):
        return torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=True)[..., :-1, :]

    assert_same_as_eager(model, call(5, 0.0), call(20, torch.nan), variants=1)


def test_few_columns_and_many_share_one_variant():
    sizes = [(5, 40, 2), (3, 2, 1), (70, 3, 3), (70, 16, 3), (9, 7, 4), (20, 33, 70), (4, 0, 2), (4, 5, 0)]
    calls = [(torch.randn(2, rows, depth), torch.randn(2, depth, columns)) for rows, depth, columns in sizes]
    assert_same_as_eager(lambda a, b: ((a @ b).relu(), a @ b[0] + 1), *calls, variants=1)


def test_infinities_in_a_cube_of_a_matrix():
    x = torch.tensor([[1.0, -2.0], [torch.inf, 3.0]])
    assert_same_as_eager(lambda x: torch.linalg.matrix_power(x, 3), (torch.eye(2),), (x,), (x.flip(0),), (-x.t(),))


def test_the_largest_difference_of_points_passes_over_nan():
    a, b = torch.randn(3, 2), torch.randn(4, 2)
    holed = a.index_fill(1, torch.tensor(0), torch.nan)
    assert_same_as_eager(lambda a, b: torch.cdist(a, b, torch.inf), (a, b), (holed, b), variants=1)


@pytest.mark.parametrize(("batch", "rows", "depth"), [(200, 3, 3), (2, 130, 1)])
def test_shallow_products_take_no_tile_and_serve_other_sizes(batch, rows, depth):
    calls = [(torch.randn(n, m, k), torch.randn(n, k, m)) for n, m, k in [(batch, rows, depth), (3, 9, 20), (2, 4, 0)]]
    assert "product" not in kinds_of_kernels(torch.bmm, *calls[0])
    assert_same_as_eager(torch.bmm, *calls, variants=1)
