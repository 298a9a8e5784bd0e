import collections
import copy
import dataclasses
import enum
import inspect
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import samewise
from conformance.comparison import beyond_rounding, duplicate, first_difference, observe
from samewise.codegen.targets import runnable_targets


def _cases(*names):
    for name in names:
        for title, case in runpy.run_path(
            str(Path(__file__).parents[1] / "cases" / f"{name}.py"), run_name=name
        ).items():
            if inspect.isfunction(case) and case.__module__ == name and not title.startswith("_"):
                yield pytest.param(case, id=f"{name}.{title}")


def _assert_saved_is_eager(case, path, is_rehearsed):
    with torch.no_grad():
        model, calls = case()
        compiled = samewise.compile(model, duplicate(calls[0]), fallback=False)
        for call in calls if is_rehearsed else ():
            observe(compiled, duplicate(call), {})
        compiled.save(path)
        loaded = samewise.load(path)
        for call in calls:
            before, expected = duplicate(call), observe(model, duplicate(call), {})
            assert not first_difference(observe(loaded, call, {}), expected, before, beyond_rounding)


@pytest.mark.parametrize("case", list(_cases("founding", "sizes", "dtypes", "values", "errors", "rewrites")))
def test_a_model_saved_with_one_example_is_eager_in_every_call(case, path):
    _assert_saved_is_eager(case, path, is_rehearsed=False)


@pytest.mark.parametrize("case", list(_cases("data_dependent")))
def test_paths_that_depend_on_data_are_saved_once_they_have_been_taken(case, path):
    _assert_saved_is_eager(case, path, is_rehearsed=True)


def _network():
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 3, 1, 1), nn.Linear(5, 20)
    return nn.Sequential(*layers).eval().requires_grad_(False)


@pytest.mark.parametrize("target", runnable_targets())
def test_a_file_saved_on_one_target_runs_on_another(target, path):
    model, x = _network(), torch.randn(2, 3, 13, 9)
    samewise.compile(model, (torch.randn(1, 3, 8, 10),), target=runnable_targets()[-1]).save(path)
    assert_close(samewise.load(path, target=target)(x), model(x))


@pytest.mark.parametrize(
    "model",
    [
        _network(),
        nn.Sequential(nn.ReflectionPad2d(1), nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.MaxPool2d(3, 2, 1)),
        lambda x: x.gather(1, x.long()).cumsum(2).topk(2),
    ],
    ids=["convolutions", "resizing", "gathers"],
)
def test_a_loaded_model_has_the_kernels_that_it_had_live(model, path):
    def kernels(model):
        return [
            kernel.name for segment in model._model.all_variants()[0].program.segments for kernel in segment.kernels
        ]

    compiled = samewise.compile(model, (torch.rand(1, 3, 8, 10),))
    compiled.save(path)
    assert kernels(samewise.load(path)) == kernels(compiled)


def test_a_pickle_is_the_saved_file(path):
    model, x = nn.Linear(3, 2).requires_grad_(False), torch.randn(4, 3)
    compiled = samewise.compile(model, (x,))
    compiled.save(path)
    assert path.read_bytes() in pickle.dumps(compiled)
    assert pickle.dumps(samewise.load(path)) == pickle.dumps(compiled)
    assert_close(pickle.loads(pickle.dumps(compiled))(x), model(x))


def test_a_path_that_was_not_saved_names_the_guard_the_line_and_the_cure(path):
    def model(x):
        return x.log() if x.min() > 0 else -x

    compiled = samewise.compile(model, (torch.ones(3),))
    (lacking,) = compiled.save(path)
    assert "x.min() > 0" in lacking
    with pytest.raises(
        samewise.CompileError, match=r"(?s)test_model.py:\d+.*x.min\(\) > 0.*needs .*once before saving"
    ):
        samewise.load(path)(-torch.ones(3))
    compiled(-torch.ones(3))
    assert compiled.save(path) == []
    assert_close(samewise.load(path)(-torch.ones(2)), torch.ones(2))


def test_other_types_and_ranks_are_told_what_was_saved(reloaded):
    loaded = reloaded(lambda x, mask=None: x + 1, torch.ones(2, 3), mask=None)
    with pytest.raises(samewise.CompileError, match=r"for \(float64\[\?\]\), but for \(float32\[\?, \?\], mask=None\)"):
        loaded(np.ones(3))


@pytest.mark.filterwarnings("ignore::samewise.FallbackWarning")
def test_a_model_with_a_fallback_cannot_be_saved(path):
    compiled = samewise.compile(lambda x: torch.from_numpy(x.numpy() + 1), (torch.ones(2),))
    with pytest.raises(samewise.CompileError, match=r"(?s)must run without PyTorch.*NumPy.*test_model.py"):
        compiled.save(path)
    assert not path.exists()


def test_changed_weights_are_saved_as_they_are_now(path):
    model = nn.Linear(3, 2).requires_grad_(False)
    compiled = samewise.compile(model, (torch.ones(1, 3),))
    model.weight.zero_()
    compiled.save(path)
    assert torch.equal(samewise.load(path)(torch.ones(1, 3))[0], model.bias)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.sum() if len(x) > 1 else 100
        return self.total * 1


def test_buffers_go_on_from_where_they_were_saved_and_all_variants_share_them(path):
    compiled = samewise.compile(Counter(), (torch.ones(2),))
    compiled(torch.ones(2))
    compiled.save(path)
    loaded = samewise.load(path)
    assert [loaded(np.ones(n, np.float32)) for n in (3, 1, 2)] == [5, 105, 107]
    assert copy.deepcopy(loaded)(torch.ones(2)) == 109 == loaded(torch.ones(2))
    assert samewise.load(path)(torch.ones(2)) == 4


def test_weights_keep_their_strides_and_their_dtypes(reloaded):
    wide, half = torch.randn(6, 8)[::2, 1:5].t(), torch.randn(3).bfloat16()
    results = reloaded(lambda x: (x @ wide + half, wide[1:]), torch.ones(2, 4))(torch.ones(5, 4))
    assert_close(results, (torch.ones(5, 4) @ wide + half, wide[1:]))


@dataclasses.dataclass
class Memory:
    seen: torch.Tensor
    dtype: torch.dtype


class Other(Memory):
    pass


Mode = enum.Enum("Mode", "FAST SLOW")
Pair = collections.namedtuple("Pair", "low high")


def test_objects_come_back_as_dicts_and_may_go_in_as_dicts(reloaded):
    def model(memory, mode):
        return Memory(memory.seen + 1, memory.dtype), Pair(*memory.seen.aminmax()), {1: float("nan"), "s": slice(2)}

    loaded = reloaded(model, Memory(torch.zeros(2), torch.int8), Mode.FAST)
    memory, *_ = loaded(Memory(torch.zeros(3), torch.int8), Mode.FAST)
    memory, pair, constants = loaded(memory, Mode.FAST)
    assert (memory["seen"].tolist(), memory["dtype"], pair.high) == ([2, 2, 2], "torch.int8", 1)
    assert repr(constants) == "{1: nan, 's': slice(None, 2, None)}"
    for arguments in ((Other(torch.zeros(3), torch.int8), Mode.FAST), (memory, Mode.SLOW)):
        with pytest.raises(samewise.CompileError, match="was not saved for"):
            loaded(*arguments)


def test_an_argument_that_is_known_only_by_identity_cannot_be_saved(reloaded):
    with pytest.raises(samewise.CompileError, match="cannot hold a function"):
        reloaded(lambda x, change: change(x), torch.ones(2), lambda x: x + 1)


_LAYOUTS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, 1:],
    "reversed": lambda x: x[::-1],
    "swapped": lambda x: x.astype(">f4"),
    "unaligned": lambda x: np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape),
}


@pytest.mark.parametrize("layout", _LAYOUTS.values(), ids=_LAYOUTS)
@pytest.mark.parametrize("example", [torch.ones(3, 4), torch.ones(4, 3).t()], ids=["contiguous", "transposed"])
def test_arrays_of_any_layout_are_read_and_written(layout, example, reloaded):
    loaded = reloaded(lambda x, y: x.add_(y).sum(0), example.clone(), example.clone())
    x, y = (layout(np.random.rand(6, 5).astype(np.float32)) for _ in range(2))
    y.flags.writeable = False
    expected = x + y
    np.testing.assert_allclose(loaded(x, y), expected.sum(0), rtol=1e-5)
    np.testing.assert_array_equal(x, expected)
    with pytest.raises(ValueError, match="read-only"):
        loaded(y, x)


def test_a_tensor_of_another_layout_is_written(reloaded):
    x = torch.ones(3, 2).t()
    reloaded(lambda x, y: x.add_(y), torch.ones(2, 2), torch.ones(2, 2))(x, torch.ones(1).expand(2, 3))
    assert_close(x, torch.full((2, 3), 2.0))


def test_a_write_is_never_hidden_by_a_copy(reloaded):
    loaded, x = reloaded(lambda x, y: x.add_(1) + y, torch.ones(2), torch.ones(2)), np.ones(4, np.float32)
    with pytest.raises(ValueError, match="shares memory"):
        loaded(x, x[::-1])
    assert x.tolist() == [1, 1, 1, 1]


def test_an_array_of_the_saved_layout_is_not_copied(reloaded):
    x = np.ones((4, 3), np.float32)
    x.flags.writeable = False
    view = reloaded(lambda x: x[1:].t(), torch.ones(2, 2))(x)
    assert np.shares_memory(view, x)
    assert not view.flags.writeable


def test_an_arena_that_cannot_be_had_is_a_memory_error(reloaded):
    loaded = reloaded(lambda x: (x[:, None] * x).sort().values.sum(), torch.ones(3))
    with pytest.raises(MemoryError):
        loaded(np.ones(2**22, np.float32))
    assert loaded(np.ones(5, np.float32)) == 25


def test_a_view_too_large_to_index_is_a_memory_error(reloaded):
    loaded = reloaded(lambda x: x.expand(len(x), len(x), -1).flatten()[:: len(x) ** 2 + 1] + 1, torch.ones(4))
    with pytest.raises(MemoryError):
        loaded(np.ones(2**22, np.float32))
