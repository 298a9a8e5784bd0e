import pytest
import torch

import samewise
from sameness import assert_same_as_eager


def matrices(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


def test_view_raises_only_where_strides_cannot_describe_it():
    assert_same_as_eager(lambda x: x.t().view(-1) + 1, *matrices((1, 4), (3, 4), (5, 1), (0, 3)), variants=1)


def test_write_through_reshape_reaches_the_input_only_where_it_is_a_view():
    assert_same_as_eager(lambda x: x.t().reshape(-1).mul_(2), *matrices((3, 4), (1, 4), (2, 2)), variants=2)


def test_view_or_copy_needs_no_guard_where_nothing_could_show_it():
    assert_same_as_eager(lambda x: (x + 1).t().reshape(-1).mul_(2), *matrices((3, 4), (1, 4), (2, 2)), variants=1)


def test_results_that_are_views_of_each_other_stay_so():
    def model(x):
        y = x.t() * 2
        return y, y[1]

    whole, row = assert_same_as_eager(model, *matrices((3, 4), (5, 2)))(torch.ones(3, 4))
    row.zero_()
    assert whole.sum(1).tolist() == [6, 0, 6, 6]


@pytest.mark.parametrize("write", [lambda x: x[1:].add_(x[:-1]), lambda x: x[:1].expand(x.shape[0]).add_(x)])
def test_overlapping_write_raises_as_in_eager(write):
    assert_same_as_eager(write, *matrices(1, 5, 2), variants=1)


def test_size_of_one_in_the_example_is_no_constant():
    calls = [(torch.randn(a), torch.randn(b)) for a, b in ((1, 1), (4, 4), (1, 3), (3, 1), (2, 3), (0, 1))]
    assert_same_as_eager(torch.add, *calls, variants=1)


def test_result_lies_like_a_reshape_that_is_a_view_only_at_some_sizes():
    def model(x):
        return x.reshape(x.shape[-1], -1).flip(-1).view(-1)

    assert_same_as_eager(model, *((torch.randn(shape).mT,) for shape in ((4, 3), (3, 3), (5, 2))))


def test_squeeze_needs_no_guard_where_the_result_is_only_reshaped():
    calls = matrices((6, 1, 3), (6, 1, 1), (6, 1, 4))
    assert_same_as_eager(lambda x: x.squeeze().t().view(-1, 2, 3).sum(2), *calls, variants=1)


@pytest.mark.parametrize("rank", [lambda y: y.dim(), lambda y: y.t().ndim, lambda y: len(y.shape)])
def test_squeeze_is_guarded_where_python_asks_for_the_rank(rank):
    def model(x):
        y = x.squeeze()
        return y.reshape(-1) * rank(y)

    assert_same_as_eager(model, *matrices((6, 3), (6, 1)), variants=2)


def test_integer_of_python_that_outgrows_64_bits_raises_as_in_eager():
    assert_same_as_eager(lambda x: torch.full((2,), len(x) * 2**61), *matrices(3, 2, 4), variants=1)


def test_endless_chain_of_views_falls_back():
    def model(x):
        for _ in range(1200):
            x = x.t()
        return x + 1

    with pytest.warns(samewise.FallbackWarning):
        assert_same_as_eager(model, *matrices((2, 3)), fallback=True)


def test_narrow_starts_where_a_tensor_says():
    calls = [(torch.randn(5), torch.tensor(start)) for start in (2, 0, -3, 4, 9)]
    assert_same_as_eager(lambda x, start: x.narrow(0, start, 2), *calls, variants=1)


def test_write_through_a_reshape_of_a_tensor_that_is_always_empty():
    def model(x):
        y = x.sum(-1, keepdim=True)[..., -1:-2][None] * 2
        y.view(-1)[::2] *= 2
        return y

    assert_same_as_eager(model, *matrices((1, 3), (4, 2)))


def test_split_at_positions_from_a_tensor():
    calls = [(torch.randn(n, 2), torch.tensor(cuts)) for n, cuts in [(6, [1, 4]), (9, [5, 2]), (3, [-1, 8])]]
    assert_same_as_eager(lambda x, cuts: [part + 1 for part in x.tensor_split(cuts)], *calls, variants=1)


@pytest.mark.parametrize("options", [{}, {"batch_first": True, "padding_value": -1.5, "padding_side": "left"}])
def test_sequences_are_padded_to_the_longest(options):
    shapes = [((3, 2), (5, 2)), ((4, 3), (1, 1)), ((0, 2), (0, 2)), ((2, 2), (2, 3))]
    calls = [(torch.randn(first), torch.randn(second).double()) for first, second in shapes]
    assert_same_as_eager(lambda *rows: torch.nn.utils.rnn.pad_sequence(rows, **options), *calls, variants=1)


@pytest.mark.parametrize("shift", [torch.fft.fftshift, torch.fft.ifftshift])
def test_spectrum_is_shifted_by_half_of_each_size(shift):
    calls = [(torch.randn(shape),) for shape in [(4, 5), (7, 2), (1, 0)]]
    assert_same_as_eager(lambda x: (shift(x), shift(x, -1)), *calls, variants=1)


NEW_TENSORS = {
    "nonzero": lambda x: (x > 0).nonzero(),
    "nonzero_and_more": lambda x: x.argwhere() + 1,
    "pointwise": lambda x: x.t() * x.t().exp(),
    "clone": lambda x: x.t().clone(),
    "contiguous_clone": lambda x: x.t().clone(memory_format=torch.contiguous_format),
    "cast": lambda x: x.t().double(),
    "flip": lambda x: x.t().flip(0),
    "sort": lambda x: x.t().sort(0).values,
    "rot90": lambda x: x.rot90(),
    "no_turn": lambda x: x.t().rot90(0),
    "quantile": lambda x: x.quantile(torch.tensor([0.1, 0.5]), 1),
    "unique": lambda x: x.unique(dim=1),
    "unique_consecutive": lambda x: x.unique_consecutive(dim=1),
    "masked_fill": lambda x: x.t().masked_fill(x.t() > 3, 0),
    "log_sigmoid": lambda x: torch.nn.functional.logsigmoid(x.t()),
}


@pytest.mark.parametrize("make", NEW_TENSORS.values(), ids=NEW_TENSORS)
def test_view_sees_an_order_that_axes_of_length_one_hid_in_the_example(make):
    calls = [(x,) for x in (torch.ones(1, 1), torch.arange(12.0).view(3, 4), torch.eye(3, 1), torch.zeros(1, 3))]
    assert_same_as_eager(lambda x: make(x).view(-1), *calls)
