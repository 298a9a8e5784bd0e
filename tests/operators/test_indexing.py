import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

from sameness import assert_same_as_eager

NO_INDEX = torch.zeros(0, dtype=torch.int64)


def test_cat_follows_the_length_of_each_part():
    calls = [(randn(2, a), randn(n, b)) for a, n, b in [(3, 2, 4), (0, 2, 37), (19, 2, 0), (3, 1, 4)]]
    assert_same_as_eager(lambda x, y: torch.cat([x, y, x * 2], 1), *calls, variants=1)


def test_cat_skips_an_empty_vector_but_promotes_with_it():
    calls = [(randn(2, 3), randn(n).double()) for n in (0, 3)]
    assert_same_as_eager(lambda x, y: torch.cat([y, x], 1), *calls)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.index_select(1, i),
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.take(i),
        lambda x, i: x[:, i],
        lambda x, i: x.index_fill(0, i, 7),
        lambda x, i: x.index_add(0, i, x.new_ones(len(i), x.shape[1])),
        lambda x, i: x.index_put((i, i), tensor(1.0), accumulate=True),
    ],
)
def test_an_index_out_of_range_raises_as_in_eager(model):
    indices = [tensor([2, 0, 2]), tensor([-1]), tensor([2**40]), tensor([-(2**63)]), NO_INDEX]
    calls = [(randn(3, 4), i) for i in indices] + [(randn(shape), tensor([1])) for shape in [(0, 4), (3, 0), (1, 1)]]
    assert_same_as_eager(model, *calls, variants=1)


def test_a_failed_lookup_gives_the_next_one_a_safe_index():
    table, values = tensor([2, 0, 1]), randn(3)
    assert_same_as_eager(lambda i: values[table[i]], (tensor([1, 2]),), (tensor([2**50, 0]),))


def test_a_range_proved_for_the_example_is_checked_for_a_narrower_input():
    columns = tensor([[4, 0]])
    calls = [(randn(2, n),) for n in (5, 4, 0, 6)]
    assert_same_as_eager(lambda x: x.gather(1, columns.expand(len(x), -1)), *calls, variants=1)


def test_positions_beyond_a_table_raise():
    table = randn(6, 2)
    assert_same_as_eager(lambda x: F.embedding(torch.arange(len(x)) + 2, table), *[(randn(n),) for n in (4, 5, 0)])


def test_indices_that_are_not_neighbours_come_first():
    calls = [(randn(3, 4, 5, 2), tensor([[0], [-1]]), tensor([1, 0, 3][:n])) for n in (3, 1)]
    assert_same_as_eager(lambda x, i, j: (x[i, :, j], x[:, i, j]), *calls, variants=1)


def test_a_mask_selects_any_number_of_rows():
    calls = [(x,) for x in (randn(5, 3), -torch.ones(4, 3), torch.ones(2, 1))]
    assert_same_as_eager(lambda x: (x[x[:, 0] > 0], x[x > 0]), *calls, variants=1)


def test_assigning_through_a_mask_takes_one_value_or_one_for_each():
    def model(x, values):
        x[x > 0] = values
        return x

    calls = [(tensor([[1.0, -1.0], [2.0, 3.0]]), randn(n)) for n in (3, 1, 2, 0)]
    assert_same_as_eager(model, *calls, variants=1)


@pytest.mark.parametrize("how", ["sum", "prod", "mean", "amax"])
def test_scatter_reduce_leaves_untouched_elements_alone(how):
    call = (randn(4, 2), tensor([[0, 3], [0, 1], [2, 3]]), randn(3, 2))
    assert_same_as_eager(lambda x, i, y: x.scatter_reduce(0, i, y, how, include_self=False), call)


def test_masked_scatter_needs_enough_elements():
    assert_same_as_eager(
        lambda x, y: x.masked_scatter(x > 0, y), *[(tensor([1.0, -1, 2]), randn(n)) for n in (3, 1, 0)]
    )


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_gives_zeros_for_an_empty_bag(mode):
    calls = [(tensor([1, 2, 0, last]), randn(4, 3), tensor([0, 2, 2, 3])) for last in (3, 4)]
    assert_same_as_eager(lambda *arguments: F.embedding_bag(*arguments, mode=mode, padding_idx=0), *calls)


def test_an_empty_axis_may_be_tiled_a_negative_number_of_times():
    assert_same_as_eager(lambda x: x.tile(len(x) - 2), (randn(4, 2),), (randn(1, 0),), (randn(1, 2),))


def test_fill_diagonal_wraps_in_a_tall_matrix():
    assert_same_as_eager(lambda x: x.fill_diagonal_(3, wrap=True), (randn(8, 3),), (randn(2, 5),), variants=1)


def test_put_counts_through_all_axes():
    def model(x, index):
        return x.put(index, index.float(), accumulate=True), (x.mT + 1).put(index[:2], -index[:2].float())

    shapes = [(2, 3, 4), (3, 1, 9), (1, 2, 2), (2, 0, 3)]
    assert_same_as_eager(model, *[(torch.randn(shape), torch.tensor([7, -1, 7, 13])) for shape in shapes], variants=1)
