"""Programs that are long or wide give eager's results, and cost the compiler no more than their length."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import samewise
from inspecting import kernels_of
from sameness import assert_same_as_eager
from samewise.cpu.kernels import generate
from samewise.operators import lowering

DEVICES = [None, "cuda-simulated"]


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (calls.append(args), original(*args))[1])
    return calls


def ragged(count, longest, *rest):
    return [torch.randn(int(length), *rest) for length in torch.randint(longest + 1, (count,))]


@pytest.mark.parametrize("target", DEVICES)
def test_many_parts_of_any_lengths_are_joined(target):
    calls = [ragged(21, 4, 3), ragged(21, 40, 9), ragged(21, 0, 2), [*ragged(20, 4, 3), torch.randn(2, 4)]]
    calls[0] = [torch.randn(2 + k % 3, 3) for k in range(21)]
    assert_same_as_eager(lambda *xs: torch.cat(xs)[1:] * 2, *calls, variants=1, target=target)


def test_many_parts_may_be_views_constants_empty_or_of_other_types():
    weight = torch.randn(3, 2)

    def model(x, n):
        parts = [(x[:, k % 3 :].flip(0), weight, n[:, None], x[:, :0], x.exp())[k % 5] for k in range(90)]
        return torch.cat(parts, 1), torch.stack([n * k for k in range(70)], -1)

    assert_same_as_eager(model, *((torch.randn(3, width), torch.randint(9, (3,))) for width in (5, 2, 19)))


def test_many_sequences_are_padded_and_many_blocks_put_on_a_diagonal():
    calls = [[torch.randn(2 + k % 3, 3) for k in range(11)], ragged(11, 9, 2)]
    assert_same_as_eager(lambda *xs: (pad_sequence(xs), torch.block_diag(*xs)), *calls, variants=1)


def test_many_parts_and_a_selection_are_saved_and_loaded(tmp_path):
    def model(*xs):
        return (joined := torch.cat(xs))[joined > 0]

    samewise.compile(model, tuple(torch.randn(2 + k) for k in range(12))).save(tmp_path / "model.samewise")
    parts = ragged(12, 50)
    assert torch.equal(samewise.load(tmp_path / "model.samewise")(*parts), model(*parts))


def test_lowering_does_not_start_again_for_each_input(monkeypatch):
    attempts = counted(monkeypatch, lowering._Lowering, "run")
    weight = torch.randn(4, 4)
    calls = [[torch.randn(rows, 4) for _ in range(60)] for rows in (2, 3)]
    wrong = [*calls[0][:-1], torch.randn(2, 5)]
    assert_same_as_eager(lambda *xs: torch.stack([x @ weight for x in xs]), *calls, wrong, variants=1)
    assert len(attempts) < 40


def test_each_of_many_buffers_is_written():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x) * 0.5

    assert_same_as_eager(nn.Sequential(*(Counting() for _ in range(20))), (torch.randn(3),), (torch.randn(3),))


def test_layers_of_one_form_are_generated_once(monkeypatch):
    def generated(layers):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(layers)))
        nodes.clear()
        assert_same_as_eager(model, (torch.randn(3, 8),), (torch.randn(9, 8),))
        return len(nodes)

    nodes = counted(monkeypatch, generate, "_anew")
    assert generated(30) == generated(3)


def test_steps_that_differ_in_their_numbers_share_a_kernel():
    weight = torch.randn(4, 4) / 3

    def model(x):
        state = x[:, 0]
        for k in range(60):
            state = (state @ weight + x[:, k] - x[:, -1 - k] * (k / 7 - 3)).clamp(min=-k / 50).tanh()
        return state

    assert_same_as_eager(model, *((torch.randn(n, steps, 4),) for n, steps in ((2, 60), (9, 71), (2, 59))), variants=1)
    assert len({kernel.name for kernel in kernels_of(model, torch.randn(2, 60, 4), target="avx2")}) < 25


def test_a_long_chain_is_fused_around_its_reductions_and_gathers():
    def model(x, index):
        for k in range(120):
            x = x * 0.9 + k / 100 if k % 50 else x[:, index] - x.mean(1, keepdim=True)
        return x

    assert_same_as_eager(model, (torch.randn(3, 9), torch.randint(9, (9,))), (torch.randn(2, 20), torch.randperm(20)))
    assert len(kernels_of(model, torch.randn(3, 9), torch.randint(9, (9,)), target="avx2")) < 10
