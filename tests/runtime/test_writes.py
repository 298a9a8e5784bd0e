"""A write to a part of an argument or a buffer is made in place, and a call that fails takes it back."""

import signal

import numpy as np
import pytest
import torch
from torch import nn

import samewise
from inspecting import plan_of, program_of, shaped
from sameness import assert_same_as_eager
from samewise.compiler.planner.format import Outcome
from samewise.runtime import planning


def assign(x, row):
    x[1] = row


def accumulate(x, row):
    x[1] += row
    x[:, 0] *= 2


def swap(x, row):
    old = x[0].clone()
    x[0] = x[1]
    x[1] = old
    return x[0] - old + row


def scatter(x, row):
    x.index_add_(0, torch.tensor([1, 0, 1]), row.expand(3, -1))
    x[row.argmax()[None] % 2] = 7.0
    return x[:2].sum(0)


WRITERS = [assign, accumulate, swap, scatter]


def snapshot_between(x, row):
    x[0] = row
    between = x.clone()
    x[1] = row
    return between


def product_with_the_old(x, row):
    old = x.clone()
    x[0] = row
    return old @ x.T


def count_between(x, row):
    old = x[0].clone()
    x[0] = row
    return old[: int((row > 0).sum())] + 1


@pytest.mark.parametrize("model", [*WRITERS, snapshot_between, product_with_the_old, count_between])
@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.T.contiguous().T], ids=["rows", "columns"])
def test_partial_writes_are_eagers(model, layout):
    assert_same_as_eager(model, *[(layout(torch.randn(n, 5)), torch.randn(5)) for n in (8, 2, 33, 1)])


@pytest.mark.parametrize("model", WRITERS)
def test_a_write_to_a_row_needs_memory_for_a_row(model):
    segment, plan = plan_of(program_of(model, torch.randn(3, 5), torch.randn(5)), shaped(10**4, 1000), shaped(1000))
    assert plan.arena + sum(plan.value(tensor.size) * 8 for tensor in segment.live_out) < 10**6


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(64, 4))

    def forward(self, row, position, wanted):
        self.rows.index_copy_(0, position, row)
        self.rows[-1] += 1
        found = self.rows[wanted]
        return found * 2 if found.sum() > 0 else found - 1


def test_a_failed_check_or_guard_takes_the_writes_back():
    model, twin = Cache(), Cache()
    fast = samewise.compile(model, (torch.ones(1, 4), torch.tensor([0]), torch.tensor([0])), fallback=False)
    for sign, position in [(1, 3), (-1, 4), (1, 63), (-1, 3)]:
        call = torch.full((1, 4), 2.0 * sign), torch.tensor([position]), torch.tensor([position])
        for _ in range(2):
            with pytest.raises(IndexError):
                fast(call[0] + 5, call[1], torch.tensor([64]))
            assert torch.equal(model.rows, twin.rows)
        assert torch.equal(fast(*call), twin(*call))
        assert torch.equal(model.rows, twin.rows)


def test_a_read_only_array_is_not_written():
    x = np.zeros((8, 5), np.float32)
    fast = samewise.compile(assign, (x, np.ones(5, np.float32)))
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fast(x, np.ones(5, np.float32))
    assert not x.any()


def test_an_interrupt_comes_between_kernels_with_nothing_written(monkeypatch):
    def model(x, y):
        x[0] = 1
        y += 1
        for _ in range(20):
            x = (x @ x).softmax(1)
        return x

    fast, x, y = samewise.compile(model, (torch.rand(4, 4), torch.zeros(1))), torch.zeros(8, 8), torch.zeros(1)
    native, outcomes = planning.planner().run, []

    def run_and_interrupt(workspace):
        outcomes.append(native(workspace))
        if len(outcomes) == 10:
            signal.raise_signal(signal.SIGINT)
        return outcomes[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(planning, "_PATIENCE_NANOSECONDS", 0)
        patch.setattr(planning.planner(), "run", run_and_interrupt)
        fast(x, y)
    assert outcomes == [Outcome.PAUSED] * 10
    assert not x.any() and not y.any()
    torch.testing.assert_close(fast(x.clone(), y.clone()), model(x, y))
