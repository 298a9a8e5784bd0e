"""Operators that pick by a mask, and scans."""

import math

import pytest
import torch

from inspecting import kinds_of_kernels, program_of
from sameness import assert_same_as_eager
from samewise.codegen.targets import runnable_targets
from samewise.ir.evaluation import Evaluator


@pytest.mark.parametrize("target", [*runnable_targets(), "cuda-simulated"])
def test_hits_are_found_on_both_sides_of_a_word(target, monkeypatch):
    def model(x, mask):
        return x[mask], mask.t().nonzero(), x.masked_select(mask[:1]), torch.nonzero_static(mask, size=70)

    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")
    cases = [(5, 30, 0.5), (1, 63, 1), (2, 32, 1), (5, 13, 1), (3, 0, 1), (9, 100, 0), (1, 1, 1), (40, 900, 0.01)]
    calls = [(torch.randn(rows, columns), torch.rand(rows, columns) < share) for rows, columns, share in cases]
    assert_same_as_eager(model, *calls, variants=1, target=target)


def test_threads_share_out_the_hits():
    assert_same_as_eager(lambda x: x[x > 0], (torch.randn(50),), (torch.randn(200_001),), threads=3)


def test_no_tensor_has_an_element_for_each_of_the_mask():
    program = program_of(lambda x: x[(x.abs() > 4) & (x < 9)], torch.randn(64_000))
    graph = program.executable.graph
    size = Evaluator(graph.example)
    assert sum(size(t.size) * t.dtype.itemsize for node in graph.nodes for t in node.outputs) < 64_000 * 0.3


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("example", [(3, 5, 40), (20, 20, 2)])
def test_scans_along_and_across_rows(axis, example, monkeypatch):
    def model(x):
        return x.cumsum(axis), x.sigmoid().cumprod(axis).exp(), (x > 0).cumsum(axis) - 1, *(x > 1).cummax(axis)

    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")
    calls = [(torch.randn(shape),) for shape in (example, (1, 1, 1), (2, 3, 1100), (0, 3, 2), (17, 9, 1), (2, 2, 0))]
    calls[2][0][0, 1, 5], calls[2][0][1, 0, 9] = math.inf, math.nan
    assert_same_as_eager(model, *calls, variants=1)


def test_a_scan_is_one_kernel_with_what_comes_before_and_after():
    assert kinds_of_kernels(lambda x: (x * x).cumsum(1) / 3, torch.randn(4, 50)) == ["scan"]
    assert_same_as_eager(
        lambda x: (x.sum(2).cumsum(1), x[0, 0][(x[0, 0] > 1).cumsum(0) // 2]), (torch.randn(2, 9, 30),)
    )
