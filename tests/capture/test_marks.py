"""Tracing changes nothing, and state that a trace cannot hold is refused."""

import math
import random
import threading

import pytest
import torch
from torch import nn

from capture.replaying import assert_replays, captured, flatten_call, replayed
from samewise.capture import find_difference, version_of
from samewise.errors import Unsupported


class Holder(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        self.register_buffer("total", torch.zeros(1))
        vars(self).update(attributes)

    def forward(self, x):
        return self.step(self, x)


@pytest.mark.parametrize("fails", [False, True])
def test_tensors_attributes_and_the_generator_are_as_before(fails):
    def step(self, x):
        self.total[0].add_(1)
        self.grid = torch.arange(x.shape[0])
        x.mul_(torch.rand(()))
        return x.view(7 if fails else -1)

    model, x = Holder(step), torch.ones(3)
    before = version_of(model.total), version_of(x), torch.get_rng_state().tolist()
    if fails:
        with pytest.raises(RuntimeError, match="invalid for input of size"):
            captured(model, x)
    else:
        assert captured(model, x).written == (0,)
    assert (version_of(model.total), version_of(x), torch.get_rng_state().tolist()) == before
    assert (model.total.item(), x.tolist(), hasattr(model, "grid")) == (0, [1, 1, 1], False)


def test_a_batch_norm_in_training_writes_its_statistics():
    norm = nn.BatchNorm1d(2)
    leaves, structure = flatten_call(torch.randn(4, 2))
    result = captured(norm, *leaves)
    assert find_difference(norm, structure, leaves, result, [torch.randn(3, 2)]) is None
    written = {result.trace.weights[index].name for index in result.written}
    assert written == {"running_mean", "running_var", "num_batches_tracked"}
    assert (norm.running_mean.tolist(), norm.num_batches_tracked.item()) == ([0, 0], 0)


def test_code_and_pytorch_are_as_before():
    def model(x):
        return int(x.shape[0] / 2)

    def watched():
        return id(model.__code__), nn.Module.__call__, torch.Size.numel, torch.compiler.is_compiling

    before = watched()
    captured(model, torch.ones(2))
    assert watched() == before


def test_other_threads_keep_the_usual_python():
    def model(x):
        answers = [torch.compiler.is_compiling()]
        thread = threading.Thread(target=lambda: answers.append((0 <= random.random() < 1, max(2, int(3.5)))))
        thread.start()
        thread.join()
        return answers

    is_over = threading.Event()
    threading.Thread(target=is_over.wait).start()
    try:
        assert replayed(captured(model, torch.ones(1)), torch.ones(1)) == [False, (True, 3)]
    finally:
        is_over.set()


def test_a_cache_that_follows_sizes_is_traced_from_its_initial_state():
    def step(self, x):
        if self.length != x.shape[0]:
            self.length, self.grid = x.shape[0], torch.arange(x.shape[0]).type_as(x) + x.new_ones(1)
        self.last = x
        return x + self.grid

    assert_replays(Holder(step, length=None), (3,), (5,))


def counts(self, x):
    self.kept = (self.kept or 0) + 1
    return x


def appends(self, x):
    self.history.append(x)
    return x


def rebinds_a_buffer(self, x):
    self.total = self.total + 1
    return x


def keeps_the_first_input(self, x):
    self.kept = x.clone() if self.kept is None else self.kept
    return x - self.kept


def keeps_a_running_maximum(self, x):
    self.total = torch.maximum(self.total, x.max())
    return x / self.total


def differs_the_first_time(self, x):
    y = x * 2 if self.kept else x
    self.kept = True
    return y


def makes_a_counter(self, x):
    self.kept = torch.zeros(1) if self.kept is None else self.kept
    self.kept += 1e-9
    return x + self.kept


STATEFUL = [
    counts,
    appends,
    rebinds_a_buffer,
    keeps_the_first_input,
    keeps_a_running_maximum,
    differs_the_first_time,
    makes_a_counter,
]


@pytest.mark.parametrize("step", STATEFUL)
def test_state_is_refused_and_not_advanced(step):
    model = Holder(step, kept=None, history=[])
    with pytest.raises(Unsupported, match=r"keeps state in Python: (kept|history|total)"):
        captured(model, torch.ones(2))
    assert (model.kept, model.history, model.total.item()) == (None, [], 0)


def test_state_in_a_closure_is_refused():
    calls = 0

    def model(x):
        nonlocal calls
        calls += 1
        return x * math.sqrt(calls)

    with pytest.raises(Unsupported, match="calls"):
        captured(model, torch.ones(2))
    assert calls == 0
