"""Losses and distances."""

import math

import pytest
import torch
import torch.nn.functional as F

from sameness import assert_same_as_eager


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_checks_its_labels(smoothing):
    labels = [0, 3, 1], [-100, 2, 2], [-100] * 3, [0, 4, 1], [0, -1, 1], [1, 1]
    calls = [(torch.randn(3, 4), torch.tensor(each), torch.rand(4)) for each in labels]
    assert_same_as_eager(lambda x, y, w: F.cross_entropy(x, y, w, label_smoothing=smoothing), *calls, variants=1)


def test_binary_cross_entropy_needs_probabilities():
    calls = [(torch.tensor(x), torch.rand(3)) for x in ([0.0, 0.5, 1], [0.2, 1.5, 0.3], [0.2, math.nan, 0.3])]
    assert_same_as_eager(F.binary_cross_entropy, *calls, variants=1)


def test_pdist_lists_pairs_row_by_row():
    assert_same_as_eager(torch.pdist, *[(torch.randn(n, 3),) for n in (5, 40, 2, 1, 0)], variants=1)


def test_cdist_of_many_points_has_the_nans_of_a_matrix_product():
    far = torch.randn(30, 2)
    far[3, 0] = math.inf
    calls = [(points, torch.randn(4, 2)) for points in (torch.randn(5, 2), far[:5], far)]
    assert_same_as_eager(torch.cdist, *calls, variants=1)


def test_ctc_loss_of_joined_targets_of_any_length():
    def call(frames, labels):
        targets = torch.randint(1, 4, (max(sum(labels), 1),))
        return torch.randn(6, len(frames), 4).log_softmax(2), targets, torch.tensor(frames), torch.tensor(labels)

    calls = call([6, 4], [3, 1]), call([2, 0, 5], [4, 0, 0]), call([7], [1]), call([3], [0])
    assert_same_as_eager(lambda *given: F.ctc_loss(*given, reduction="none"), *calls, variants=1)


def test_no_classes_over_a_sequence_is_eagers_error():
    calls = [(torch.randn(2, classes, 3), torch.zeros(2, 3, dtype=torch.int64)) for classes in (4, 1, 0)]
    outside = torch.randn(2, 4, 3), torch.full((2, 3), 9)
    assert_same_as_eager(lambda x, y: torch.nn.functional.cross_entropy(x, y), calls[0], outside, *calls, variants=1)
