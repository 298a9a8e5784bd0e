"""A live model's graphs come from the cache when nothing that they depend on has changed, and only then."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

import samewise
from samewise.operators import lowering, recalling, registry
from samewise.runtime.cpu import Cpu
from samewise.system import memo
from tests.sameness import assert_same_as_eager

_WARM = """
import torch, samewise
from samewise.operators import recalling
from tests.operators.test_recalling import Stream
recalling.FEWEST_STEPS = 0
samewise.compile(Stream(), (torch.ones(2, 3, 4),))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, _graphs_are_made_anew):
    monkeypatch.setenv("SAMEWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(recalling, "FEWEST_STEPS", 0)
    return tmp_path / "cache"


@pytest.fixture
def work(monkeypatch):
    """A function that tells how many graphs have been lowered, and how many optimised, since it was last asked."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([name]) or original(*args))

    count(lowering, "_lower_until_settled")
    count(Cpu, "generate")
    return lambda: (counts.pop("_lower_until_settled", 0), counts.pop("generate", 0))


class Picker(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.divisor, self.activation = nn.Linear(4, 8), 0.0, torch.relu
        self.register_buffer("gain", torch.tensor(2.0))
        self.register_buffer("rows", torch.tensor([0, 1, 1]))

    def forward(self, x):
        y = self.activation(self.linear(x))[self.rows] * self.gain
        return y, (y + 1) / self.divisor


class Stream(nn.Module):
    """Its history grows in place."""

    def __init__(self):
        super().__init__()
        self.weight, self.history = nn.Parameter(torch.arange(16.0).view(4, 4).sin()), torch.zeros(2, 1, 4)

    def forward(self, x):
        self.history = torch.cat([self.history, x @ self.weight], 1)
        return (x @ self.history.mT).softmax(-1).flatten(1)


def _picks(model, rows=3):
    """It takes two programs: a second one finds which error eager raises first for a single row."""
    assert_same_as_eager(model, *[(torch.randn(shape),) for shape in ((rows, 4), (7, 4), (1, 4), (2, 5))])


def test_a_second_model_of_the_same_weights_is_neither_lowered_nor_optimised(work):
    model = Picker()
    _picks(model)
    assert work() == (2, 2)
    _picks(model)
    assert work() == (0, 0)


def test_another_process_leaves_graphs_that_serve_every_size(work):
    subprocess.run([sys.executable, "-c", _WARM], check=True, cwd=Path(__file__).parents[2])
    assert_same_as_eager(Stream(), *[(torch.randn(*sizes, 4),) for sizes in ((2, 3), (2, 1), (2, 40), (3, 2))])
    assert work() == (0, 0)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda model: model.linear.weight.data.mul_(-3), (0, 2)),
        (lambda model: model.rows.copy_(torch.tensor([1, 0, 0])), (0, 2)),
        (lambda model: model.rows.copy_(torch.tensor([2, 0, -3])), (2, 2)),
        (lambda model: model.gain.fill_(3), (2, 2)),
        (lambda model: setattr(model, "divisor", -0.0), (2, 2)),
        (lambda model: setattr(model, "activation", torch.sigmoid), (2, 2)),
    ],
    ids=["floats", "integers", "their range", "a single number", "the sign of a zero", "an operator"],
)
def test_a_change_to_the_model_is_followed(work, change, expected):
    _picks(model := Picker())
    work()
    change(model)
    _picks(model)
    assert work() == expected


def test_the_example_and_the_settings_are_part_of_the_key(work, monkeypatch):
    _picks(model := Picker())
    work()
    _picks(model, rows=4)
    assert work() == (2, 2)
    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "" if os.environ.get("SAMEWISE_GUARD_PAGES") else "1")
    _picks(model)
    assert work() == (0, 2)


def test_damaged_and_missing_entries_are_made_again(work, folder):
    _picks(model := Picker())
    for damage in (lambda contents: contents[:-9], lambda contents: contents.replace(b"linear", b"linaer")):
        work()
        for path in folder.iterdir():
            path.write_bytes(damage(path.read_bytes()))
        _picks(model)
        assert work() == (2, 2)
    for path in folder.iterdir():
        if b"Argument" in (contents := path.read_bytes()) and b"Kernel" not in contents:
            path.unlink()
    _picks(model)
    assert work() == (2, 2)


def test_no_weight_is_written_to_the_cache(folder):
    numbers = [torch.rand(64), torch.rand(64), torch.rand(64, dtype=torch.complex64), torch.randint(2**40, (64,))]
    first, second, phases, integers = numbers
    # The first two are packed into one table.
    assert_same_as_eager(lambda i: first[i] * second[i], (torch.arange(9),))
    assert_same_as_eager(lambda x: (x * first * phases, x + integers), (torch.rand(3, 64),))
    written = b"".join(path.read_bytes() for path in folder.iterdir())
    assert written.count(b"Graph") >= 3
    for each in numbers:
        assert not any(element.numpy().tobytes() in written for element in each[each.abs().argsort()[1:-1]])


def test_a_trace_that_holds_a_sparse_weight_is_not_kept(folder):
    matrix = torch.eye(4).to_sparse()
    assert_same_as_eager(lambda x: torch.sparse.mm(matrix, x) + 1, (torch.randn(4, 3),), fallback=True)
    assert not any(b"Graph" in path.read_bytes() for path in folder.iterdir())


def test_a_rule_that_failed_by_chance_is_tried_again(monkeypatch):
    def model(x):
        return x.flip(0) + 1

    def run_out_of_memory(*_):
        raise MemoryError

    registry.rule_for("aten.flip.default")
    with monkeypatch.context() as patch:
        patch.setitem(registry._rules, "aten.flip", run_out_of_memory)
        assert_same_as_eager(model, (torch.randn(3),), fallback=True)
    assert_same_as_eager(model, (torch.randn(3),))


def test_a_weight_that_is_written_while_the_passes_run_leaves_no_kernels(work, monkeypatch):
    model, x, generate = Picker(), torch.randn(3, 4), Cpu.generate
    with monkeypatch.context() as patch:
        patch.setattr(Cpu, "generate", lambda *args: (model.linear.bias.data.neg_(), generate(*args))[1])
        samewise.compile(model, (x,))
    work()
    model.linear.bias.data.neg_()
    assert_same_as_eager(model, (x,))
    assert work() == (0, 1)


def test_an_edit_to_samewise_changes_every_key(tmp_path, monkeypatch):
    source = tmp_path / "edited.py"
    monkeypatch.setattr(memo, "_sources", lambda: [Path(memo.__file__), source])
    monkeypatch.setattr(memo, "_compiler", memo._compiler.__wrapped__)

    def answer(text, fresh, is_after_import=False):
        source.write_text(text)
        monkeypatch.setattr(memo, "_IMPORTED", source.stat().st_ctime - is_after_import)
        return memo.remembered("name", (), lambda: fresh)

    assert [answer("old", 1), answer("old", 2), answer("new", 3)] == [1, 1, 3]
    # A file that is newer than the process says nothing of the code that runs.
    assert [answer("newer", fresh, is_after_import=fresh != 5) for fresh in (4, 5, 6)] == [4, 5, 6]


def test_the_limit_holds_for_graphs(folder, monkeypatch):
    monkeypatch.setenv("SAMEWISE_CACHE_MEGABYTES", "0.02")
    for rows in (3, 4, 5):
        _picks(Picker(), rows)
        assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 0.02 * 2**20
