"""Recurrent layers and PyTorch's own transformer layers, at any length with one variant."""

import pytest
import torch
from torch import nn

from sameness import assert_same_as_eager


def sequences(width, *sizes, dtype=torch.float32):
    return [(torch.randn(*size, width, dtype=dtype),) for size in sizes]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 5, "bias": False, "bidirectional": True}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}),
        (nn.RNN, {"nonlinearity": "relu"}),
        (nn.RNN, {"bias": False, "batch_first": True}),
    ],
)
def test_any_length_and_batch(kind, options):
    calls = sequences(6, (5, 2), (1, 1), (33, 19), (0, 2), (2, 0))
    assert_same_as_eager(kind(6, 37, **options).eval(), *calls, variants=1)


def test_one_unit_in_float64_without_a_batch():
    assert_same_as_eager(nn.GRU(3, 1).double(), *sequences(3, (4,), (9,), dtype=torch.float64), variants=1)


def test_initial_state_must_fit():
    def call(length, batch, state_batch, width=4):
        return torch.randn(length, batch, width), (torch.randn(2, state_batch, 8), torch.randn(2, state_batch, 8))

    calls = call(3, 2, 2), call(7, 1, 1), call(3, 2, 3), call(3, 2, 2, width=5)
    assert_same_as_eager(nn.LSTM(4, 8, num_layers=2), *calls, variants=1)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cell(kind):
    assert_same_as_eager(kind(6, 20), *sequences(6, (2,), (1,), (17,)), *sequences(5, (2,)), variants=1)


def test_many_rows_share_the_columns_of_the_matrix():
    calls = [(torch.randn(3, rows, 5),) for rows in (9, 1, 35, 4)]
    assert_same_as_eager(torch.nn.LSTM(5, 50, bidirectional=True), *calls, variants=1, threads=1)
