"""A forward that takes too many paths runs in PyTorch, with its layers compiled."""

import copy
import threading
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import samewise
from sameness import assert_same_as_eager

pytestmark = pytest.mark.filterwarnings("ignore::samewise.FallbackWarning")


@dataclass
class Batch:
    rows: torch.Tensor
    count: int


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), 1
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch):
        self.calls += 1
        return self.linear(batch.rows) * self.scale / batch.count


class Looping(nn.Module):
    """Python loops over the rows that pass a test. `padding` makes the trace long."""

    def __init__(self, padding=0):
        super().__init__()
        self.head, self.padding = Head(), padding

    def forward(self, x):
        for _ in range(self.padding):
            x = x[...]
        rows = self.head(Batch(x, len(x)))
        return torch.stack([row.sum() for row in rows[x[:, 0] > 0]])


def hits(*counts):
    return [(torch.cat([torch.rand(count, 4) + 0.1, -torch.rand(2, 4)]),) for count in counts]


def test_split_comes_with_the_ninth_path():
    assert not assert_same_as_eager(Looping(), *hits(*range(1, 9)), variants=8, fallback=True).fallbacks
    fast = assert_same_as_eager(Looping(), *hits(*range(1, 13)), variants=1, fallback=True)
    assert [each.reason for each in fast.fallbacks] == ["it takes more than 8 paths"]


def test_without_fallback_it_keeps_tracing():
    assert_same_as_eager(Looping(), *hits(*range(1, 11)), variants=10)


def test_long_trace_that_pins_a_count_is_split_by_compile():
    model = Looping(padding=400)
    fast = samewise.compile(model, hits(2)[0])
    assert (fast.variants, model.head.calls.item()) == (1, 0)
    assert "for row in rows" in fast.fallbacks[0].origin.source
    assert_same_as_eager(model, *hits(2, 5, 1), variants=1, fallback=True)
    assert nn.Module._compiled_call_impl is None


class Steering(Looping):
    def forward(self, x):
        self.head.scale = int((x > 0).sum())
        try:
            return super().forward(x)
        finally:
            self.head.scale = 1


def test_attribute_that_the_caller_sets_reaches_its_layer():
    fast = assert_same_as_eager(Steering(padding=400), *hits(2, 5, 3), fallback=True)
    assert len(fast.fallbacks) == 1


class Stashing(nn.Module):
    def forward(self, x):
        self.latest = x * 2
        return x


class Peeking(Looping):
    def __init__(self):
        super().__init__(padding=400)
        self.first = Stashing()

    def forward(self, x):
        self.first(x)
        return super().forward(self.first.latest)


def test_attribute_that_a_layer_sets_reaches_its_caller():
    fast = assert_same_as_eager(Peeking(), *hits(2, 5, 3), fallback=True)
    assert len(fast.fallbacks) == 1


def test_function_has_its_modules_compiled():
    model = Looping(padding=400)
    twin = copy.deepcopy(model)
    assert_same_as_eager(
        lambda x: model(x) + 1, *hits(2, 5), variants=1, fallback=True, reference=lambda x: twin(x) + 1
    )


def test_changed_parameters_reach_the_compiled_layers():
    calls = hits(2, 3, 2)
    changes = (lambda model: model.head.linear.bias.add_(1)), (lambda model: model.head.linear.weight.data.neg_())
    assert_same_as_eager(Looping(padding=400), calls[0], changes[0], calls[1], changes[1], calls[2], fallback=True)


def test_another_thread_calls_the_original_layers_meanwhile():
    layer, results = nn.Linear(2, 2), []

    def elsewhere():
        results.append(layer(torch.ones(2)))

    parts = samewise.compile(Looping(padding=400), hits(2)[0])._model._parts
    parts.survey.extend(layer, "layer")
    with parts.under(None, None):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        assert layer(torch.ones(2)).grad_fn is None
    assert results[0].grad_fn is not None
