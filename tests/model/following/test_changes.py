"""A call gives what the model would give now, whatever has been done to it since it was compiled."""

import argparse
import collections
import copy
import functools
import inspect
import os
import pickle
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import samewise
from sameness import Call, assert_same_as_eager
from samewise.codegen import llvm
from samewise.model.following import layouts
from samewise.model.following.weights import WeightWatch

X = (torch.linspace(-1, 2, 8).view(2, 4),)
GAIN = 1.0


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["words", "python"])
def either_way(request, monkeypatch):
    """With the layouts of this release, and as on one whose layouts are unknown."""
    if request.param == "python":
        for name in ("_knows_objects", "_dicts_have_versions", "_tensor_layout"):
            monkeypatch.setattr(layouts, name, lambda: None)


class Slotted:
    __slots__ = ("value",)


class Everything(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.pick = nn.Linear(4, 4), nn.BatchNorm1d(4), "relu"
        self.steps, self.table, self.flags = [1.0, 2.0], collections.OrderedDict(a=1.0, c=3.0), {"flip"}
        self.options, self.slotted = argparse.Namespace(scale=1.0), Slotted()
        self.array, self.shift, self.chain = np.ones(4, np.float32), torch.zeros(4), collections.UserDict(a=1.0)
        self.slotted.value, self.limit = 1.0, functools.partial(torch.clamp, max=9.0)
        self.eval()

    def forward(self, x):
        y = getattr(torch, self.pick)(self.norm(self.linear(x))) + self.offset + self.shift
        y = y * sum(self.steps) * sum(self.table.values()) * self.options.scale * self.slotted.value * self.chain["a"]
        y = self.limit(y) * next(iter(self.table.values())) * getattr(self.shift, "gain", 1)
        y = y + int(self.linear.weight.requires_grad)
        return (y.flip(0) if "flip" in self.flags else y) * torch.from_numpy(self.array)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def train_on_a_batch(model):
    model.train()(X[0] + 3)
    model.eval()


def step_a_fused_optimiser(model):
    model.linear.weight.grad = torch.ones(4, 4)
    torch.optim.SGD([model.linear.weight], lr=0.5, fused=True).step()


CHANGES = {
    "text": lambda model: setattr(model, "pick", "tanh"),
    "shadowed class attribute": lambda model: setattr(model, "offset", 2.0),
    "list item": lambda model: model.steps.__setitem__(1, 5.0),
    "list length": lambda model: model.steps.append(5.0),
    "dict item": lambda model: model.table.update(b=2.0),
    "order": lambda model: model.table.move_to_end("a"),
    "attribute of a tensor": lambda model: setattr(model.shift, "gain", 2.0),
    "frozen weight": lambda model: model.linear.requires_grad_(False),
    "keyword of a partial": lambda model: model.limit.keywords.update(max=0.1),
    "set": lambda model: model.flags.clear(),
    "namespace": lambda model: setattr(model.options, "scale", 3.0),
    "slot": lambda model: setattr(model.slotted, "value", 3.0),
    "user dict": lambda model: model.chain.update(a=3.0),
    "array": lambda model: model.array.fill(2),
    "plain tensor": lambda model: model.shift.add_(1),
    "setting of a layer": lambda model: setattr(model.norm, "eps", 1.0),
    "mode": lambda model: model.train(),
    "statistics": train_on_a_batch,
    "fused optimiser": step_a_fused_optimiser,
    "other memory": lambda model: setattr(model.linear.weight, "data", torch.eye(4)),
    "other view": lambda model: setattr(model.linear.weight, "data", model.linear.weight.data.t()),
    "through NumPy": lambda model: model.linear.weight.detach().numpy().fill(0.5),
    "other parameter": lambda model: setattr(model.linear, "bias", nn.Parameter(torch.ones(4))),
    "swapped": lambda model: torch.utils.swap_tensors(model.shift, torch.ones(4)),
    "pre-hook": lambda model: model.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "forward of a layer": lambda model: setattr(model.norm, "forward", torch.sin),
    "parametrization": lambda model: nn.utils.parametrize.register_parametrization(model.linear, "weight", Doubled()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_change_is_followed(change, either_way):
    assert_same_as_eager(Everything(), X, X, change, X, X, variants=1)


def test_dtype_of_the_weights_is_followed():
    assert_same_as_eager(nn.Linear(4, 2), X, lambda model: model.double(), X, (X[0].double(),))


def test_globals_classes_and_the_environment_are_followed(monkeypatch):
    model = Everything()

    def function(x):
        return model(x) * GAIN * float(os.environ.get("GAIN_OF_THIS_TEST", "1"))

    fast = samewise.compile(function, X, fallback=False)
    for change in (
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
        lambda: monkeypatch.setattr(Everything, "offset", 1.0),
        lambda: monkeypatch.setattr(nn.Linear, "forward", lambda _, x: x),
        lambda: monkeypatch.setenv("GAIN_OF_THIS_TEST", "3"),
    ):
        change()
        torch.testing.assert_close(fast(*X), function(*X))


def test_hook_of_all_modules_is_followed():
    model = nn.Linear(4, 2)
    fast = samewise.compile(model, X, fallback=False)
    with nn.modules.module.register_module_forward_hook(lambda _, __, result: result + 1):
        torch.testing.assert_close(fast(*X), model(*X))
    torch.testing.assert_close(fast(*X), model(*X))


def test_module_among_the_arguments_is_followed():
    layer = nn.LeakyReLU(0.5)
    fast = samewise.compile(lambda x, layer: layer(x), (*X, layer), fallback=False)
    layer.negative_slope = 2.0
    torch.testing.assert_close(fast(*X, layer), layer(*X))


def test_each_thread_has_its_own_local_setting():
    local, results = threading.local(), []
    fast = samewise.compile(lambda x: x * getattr(local, "scale", 1), (torch.ones(1),), fallback=False)
    local.scale = 2
    thread = threading.Thread(target=lambda: results.append(fast(torch.ones(1)).item()))
    results.append(fast(torch.ones(1)).item())
    thread.start()
    thread.join()
    assert results == [2, 1]


def test_settings_behind_a_cache_are_followed():
    settings = functools.cache(lambda: types.SimpleNamespace(scale=1.0))
    fast = samewise.compile(lambda x: x * settings().scale, (torch.ones(1),), fallback=False)
    settings().scale = 4.0
    assert fast(torch.ones(1)).item() == 4
    settings.cache_clear()
    assert fast(torch.ones(1)).item() == 1


def test_function_that_is_reloaded_is_followed():
    def scaled(x, scale=2.0):
        return x * scale

    fast = samewise.compile(scaled, (torch.ones(1),), fallback=False)
    scaled.__defaults__ = (3.0,)
    assert fast(torch.ones(1)).item() == 3
    scaled.__code__ = (lambda x, scale: x + scale).__code__
    assert fast(torch.ones(1)).item() == 4


def test_compiled_layer_is_traced_through():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    twin = copy.deepcopy(model)
    model[0].forward = samewise.compile(model[0], X)
    assert list(inspect.signature(model[0].forward).parameters) == ["input"]
    assert_same_as_eager(model, X, lambda each: each[0].bias.add_(1), X, reference=twin, variants=1)


class Counted(nn.Module):
    """It prints whenever its Python runs."""

    def __init__(self):
        super().__init__()
        self.linear, self.scale, self.mode = nn.Linear(4, 4), 1.0, "a"
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        print(end=".")
        return self.linear(x) * self.scale * len(self.mode) + self.shift


@pytest.mark.parametrize(
    "change",
    [
        lambda model, k: setattr(model, "scale", k / 3),
        lambda model, k: setattr(model, "shift", torch.full((4,), k / 3)),
        lambda model, k: setattr(model, "mode", "ab"[: 1 + k % 2]),
        lambda model, k: model.shift.add_(1),
        lambda model, k: model.linear.weight.data.add_(1),
    ],
    ids=["number", "tensor", "toggle", "buffer", "parameter"],
)
def test_what_keeps_changing_stops_costing_traces(change, capsys):
    model = Counted()
    fast = samewise.compile(model, X, fallback=False)
    for k in range(24):
        change(model, k)
        expected = model(*X)
        capsys.readouterr()
        torch.testing.assert_close(fast(*X), expected)
        assert k < 4 or not capsys.readouterr().out


def test_global_that_is_named_like_an_attribute_costs_no_trace(monkeypatch, capsys):
    fast = samewise.compile(Counted(), X, fallback=False)
    capsys.readouterr()
    monkeypatch.setitem(globals(), "scale", 3)
    fast(*X)
    assert not capsys.readouterr().out


def test_calls_go_on_while_another_thread_traces():
    is_tracing, may_end = threading.Semaphore(0), threading.Semaphore(0)

    def model(x):
        if x.dim() == 1 and torch.is_inference_mode_enabled():
            is_tracing.release()
            may_end.acquire()
        return x * len(x)

    fast = samewise.compile(model, X, fallback=False)
    thread = threading.Thread(target=fast, args=(torch.ones(3),))
    thread.start()
    is_tracing.acquire()
    result = fast(*X)
    may_end.release()
    thread.join()
    torch.testing.assert_close(result, model(*X))


def test_weight_whose_memory_is_taken_away_is_not_read():
    model = nn.Linear(4, 4)
    watch = WeightWatch()
    watch.add((), [model.weight])
    model.weight.untyped_storage().resize_(0)
    assert not watch.holds()
    assert list(map(id, watch.changes().reshaped)) == [id(model.weight)]
    assert watch.holds()


def test_guard_that_never_rests_falls_back():
    model = Counted()
    fast = samewise.compile(model, X)
    with pytest.warns(samewise.FallbackWarning, match="mode keeps changing"):
        for k in range(40):
            model.mode = str(k)
            torch.testing.assert_close(fast(*X), model(*X))


def test_new_weights_need_no_new_machine_code(monkeypatch):
    def build():
        return nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)).eval()

    model, x = build(), torch.randn(1, 16, 4, 4)
    fast = samewise.compile(model, (x,), fallback=False)
    monkeypatch.setattr(llvm, "Library", None)
    for _ in range(3):
        model.load_state_dict(build().state_dict())
        torch.testing.assert_close(fast(x), model(x))


def test_path_that_a_weight_chooses_is_traced_again():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gate", torch.tensor(1))
            self.register_buffer("kept", torch.tensor([True, False, True, False]))

        def forward(self, x):
            return (x if self.gate else -x)[:, self.kept]

    assert_same_as_eager(Gated(), X, lambda model: model.gate.zero_(), X, lambda model: model.kept.fill_(True), X)


def test_inference_tensors_are_followed():
    with torch.inference_mode():
        model = nn.Linear(4, 4)
        fast = samewise.compile(model, X, fallback=False)
        model.weight.neg_()
        torch.testing.assert_close(fast(*X), model(*X))


def test_fallback_ends_with_its_cause():
    model = Counted()
    hook = model.linear.register_forward_hook(lambda _, __, result: torch.from_numpy(result.numpy()))
    with pytest.warns(samewise.FallbackWarning):
        fast = samewise.compile(model, X)
    hook.remove()
    torch.testing.assert_close(fast(*X), model(*X))
    assert fast.variants == 1


def test_order_of_named_keywords_costs_no_variant():
    a, b = torch.ones(2), torch.zeros(2)
    assert_same_as_eager(lambda a, b: a - b, Call(b=b, a=a), Call(a=a, b=b), variants=1)


def test_model_is_saved_only_if_the_order_of_its_keywords_does_not_matter():
    features = {"user": torch.ones(1), "item": torch.zeros(1)}
    summed = samewise.compile(lambda **each: sum(each.values()), example_kwargs=features)
    assert pickle.loads(pickle.dumps(summed))(**features).item() == 1
    with pytest.raises(samewise.CompileError, match="order of its keywords"):
        pickle.dumps(samewise.compile(lambda **each: torch.cat([*each.values()]), example_kwargs=features))


@pytest.mark.parametrize("wrap", [lambda fast: fast, functools.partial], ids=["itself", "wrapped"])
def test_compiled_model_may_replace_the_forward(wrap):
    model = Counted()
    twin = copy.deepcopy(model)
    model.forward = wrap(samewise.compile(model, X, fallback=False))
    for x in (X[0], X[0][0], X[0][None]):
        torch.testing.assert_close(model(x), twin(x))


def test_hooks_run_once_around_a_replaced_forward():
    model = Counted()
    model.register_forward_hook(lambda _, __, result: result + 1)
    expected = model(*X)
    model.forward = samewise.compile(model, X, fallback=False)
    torch.testing.assert_close(model(*X), expected)
    twin = copy.deepcopy(model)
    model.scale = 5.0
    torch.testing.assert_close(twin(*X), expected)


def test_copies_stay_live():
    model = Counted()
    fast, before = samewise.compile(model, X, fallback=False, threads=1), model(X[0][0])
    shallow, deep = copy.copy(fast), copy.deepcopy(fast)
    model.scale = 2.0
    torch.testing.assert_close((shallow(X[0][0]), deep(X[0][0])), (model(X[0][0]), before))
    assert deep.threads == 1


def test_saved_model_is_a_snapshot_of_that_moment():
    model = Counted()
    fast = samewise.compile(model, X, fallback=False)
    for change in (lambda: model.linear.weight.neg_(), lambda: setattr(model, "scale", 2.0), lambda: None):
        change()
        loaded, expected = pickle.loads(pickle.dumps(copy.copy(fast) if model.scale > 2 else fast)), model(*X)
        model.scale += 1
        torch.testing.assert_close(loaded(*X), expected)
