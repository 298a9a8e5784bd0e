"""What a compiled model does with calls that it has no code for, and with calls that are wrong."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import samewise
from sameness import assert_same_as_eager
from samewise.ir.graph import Compute


def double(x):
    return x * 2


@torch.library.custom_op("samewise_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


@pytest.mark.parametrize(
    ("example", "objection"), [(torch.empty(2, device="meta"), "not on the CPU"), (torch.eye(2).to_sparse(), "sparse")]
)
def test_input_that_is_not_dense_on_the_cpu_is_named(example, objection):
    with pytest.raises(samewise.CompileError, match=f"input x is .*{objection}"):
        samewise.compile(double, (example,), fallback=False)
    fast = samewise.compile(double, (torch.ones(2),), fallback=False)
    with pytest.raises(samewise.CompileError, match=f"input x is .*{objection}"):
        fast(example)
    assert fast(torch.ones(3)).tolist() == [2, 2, 2]


def test_example_that_eager_rejects_gives_its_error_and_the_line():
    def model(x):
        return x.view(5)

    with pytest.raises(
        RuntimeError, match=r"invalid for input of size 3\n  at .*test_live.py:\d+ in model\n +return x.v"
    ):
        samewise.compile(model, (torch.ones(3),))


class Upsampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Conv1d(1, 1, 3)

    def forward(self, x):
        return self.up(x)


def test_error_has_the_line_the_layer_and_the_need_and_the_model_still_works():
    model = Upsampler()
    fast = samewise.compile(model, (torch.ones(1, 1, 5),))
    for _ in range(2):
        with pytest.raises(RuntimeError) as raised:
            fast(torch.ones(1, 1, 1))
        _, place, source, need, *_ = str(raised.value).splitlines()
        assert re.fullmatch(r'  at .*test_live.py:\d+ in (Upsampler.)?forward \(layer "up"\)', place)
        assert source == "    return self.up(x)"
        assert need == "  needs x.shape[2] >= 3, and x has shape (1, 1, 1)"
        torch.testing.assert_close(fast(torch.ones(2, 1, 7)), model(torch.ones(2, 1, 7)))
    assert fast.variants == 1


class Tree(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.nodes_offset = nn.Parameter(torch.zeros(1, 2, dtype=dtype), requires_grad=False)

    def forward(self, x, shift):
        return x.index_select(1, (self.nodes_offset.expand(3, 2) + shift).reshape(-1))


def test_wrong_dtype_names_the_users_tensor():
    x, shift = torch.ones(2, 4), torch.tensor([1])
    with pytest.raises(RuntimeError, match="made from nodes_offset is float32"):
        samewise.compile(Tree(torch.float32), (x, shift))
    fast = samewise.compile(Tree(torch.int64), (x, shift))
    with pytest.raises(RuntimeError, match="made from shift is float64"):
        fast(x, shift.double())
    assert fast(x, shift).shape == (2, 6)


def test_only_the_missing_operator_falls_back_with_one_warning():
    def model(x):
        return halve(halve(x + 1).sin()) * 3

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calls = (torch.randn(3),), (torch.randn(9),), (torch.randn(2, 2),)
        fast = assert_same_as_eager(model, *calls, variants=2, fallback=True)
    assert [(each.category, Path(each.filename).name) for each in caught] == [(samewise.FallbackWarning, "sameness.py")]
    (fallback,) = fast.fallbacks
    assert (fallback.what, fallback.origin.function) == ("samewise_tests.halve.default", "model")
    with pytest.raises(samewise.CompileError, match=r"cannot compile samewise_tests\.halve"):
        samewise.compile(model, calls[0], fallback=False)


@pytest.mark.filterwarnings("ignore::samewise.FallbackWarning")
@pytest.mark.parametrize("model", [double, lambda x: halve(x) * 4, lambda x: torch.from_numpy(x.numpy() * 2)])
def test_numpy_in_numpy_out(model):
    result = samewise.compile(model, (np.ones(2, np.float32),))(np.arange(3, dtype=np.float32))
    assert (type(result), result.dtype, result.tolist()) == (np.ndarray, np.float32, [0, 2, 4])


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.neck, self.left, self.right = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(4))

    def forward(self, x, choice):
        early = self.stem(x).relu()
        late = self.neck(early).relu()
        if late.mean() * choice > 0:
            return self.left(late)
        if choice < -1:
            return late.amax(1)
        return self.right(early) + late


def test_failed_guard_on_data_does_not_run_the_prefix_again():
    calls = [(torch.randn(1, 8, side, 9), torch.tensor(choice)) for side in (5, 12, 7) for choice in (1.0, -1.0, -2.0)]
    fast = assert_same_as_eager(Branching(), *calls, variants=3)
    for call in calls[:3]:
        kernels = []
        fast._model.invoke(fast._model.describe(call, {}), lambda kernel, *_, kernels=kernels: kernels.append(kernel))
        for layer in ("stem", "neck"):
            convolutions = {kernel.node for kernel in kernels if not isinstance(kernel.node, Compute)}
            assert sum(layer in {origin.layer for origin in node.origins} for node in convolutions) == 1


@pytest.mark.filterwarnings("ignore::samewise.FallbackWarning")
def test_random_branch_draws_once_whichever_variant_holds():
    def model(x):
        return x + 1 if torch.rand(()) > 0.5 else x - 1

    fast, x = samewise.compile(model, (torch.ones(1),)), torch.ones(1)
    results = []
    for each in (model, fast):
        torch.manual_seed(1)
        results.append([each(x).item() for _ in range(20)])
    assert results[0] == results[1]
    assert fast.variants == 2


def test_path_that_only_reads_a_buffer_sees_what_another_path_wrote(tmp_path):
    class Tally(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))

        def forward(self, x):
            if len(x) > 2:
                self.total += x.sum()
            return x + self.total

    fast = assert_same_as_eager(Tally(), *((torch.ones(n),) for n in (1, 3, 1, 4, 2)))
    fast.save(tmp_path / "tally.samewise")
    loaded = samewise.load(tmp_path / "tally.samewise")
    assert [loaded(torch.ones(n))[0].item() for n in (1, 3, 1)] == [8, 11, 11]


def test_repeated_sizes_still_check_their_data_and_give_new_tensors():
    calls = [(torch.arange(4.0), torch.tensor(index)) for index in ([0, 1], [3, 2], [4, 0], [1, 1])]
    fast = assert_same_as_eager(lambda x, index: x[index] * 2, *calls, variants=1)
    first, second = fast(*calls[0]), fast(*calls[1])
    assert (first.tolist(), second.tolist()) == ([0, 2], [6, 4])


@pytest.mark.parametrize(("flag", "variants"), [(False, 1), (True, 2)])
def test_guard_that_changes_nothing_costs_no_variant(flag, variants):
    calls = [(torch.ones(n),) for n in (3, 1, 4, 0)]
    assert_same_as_eager(lambda x: x * (len(x) > 1 and flag), *calls, variants=variants)


def test_two_guards_that_cancel_in_both_traces_are_kept():
    calls = [(torch.ones(shape),) for shape in ((3, 3), (1, 1), (3, 1))]
    assert_same_as_eager(lambda x: x * ((x.shape[0] > 1) == (x.shape[1] > 1)), *calls, variants=3)


def test_eager_is_not_run_on_made_up_offsets_that_do_not_fit():
    def model(table, ids, offsets):
        return torch.nn.functional.embedding_bag(ids, table, offsets, mode="max", include_last_offset=True)

    example = torch.randn(5, 5).double(), torch.tensor([0, 1, 1, 0, 1, 4]), torch.tensor([0, 3, 6])
    assert_same_as_eager(model, example, variants=1)
