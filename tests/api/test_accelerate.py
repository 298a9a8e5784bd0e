"""An accelerated module is still the user's module."""

import copy
import gc
import inspect
import io
import logging
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import samewise
from samewise.system import progress

pytestmark = pytest.mark.filterwarnings("error::samewise.FallbackWarning")


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, 64), nn.Dropout(), nn.Tanh())
        self.decoder, self.memory = nn.Linear(64, 32), nn.LSTM(2, 2)

    def forward(self, x, scale: float = 1.0):
        return self.decode(self.encoder(x)) * scale

    def decode(self, code):
        return self.decoder(code)


@pytest.fixture
def pair():
    """An accelerated model and its plain twin, without gradients."""
    model = Autoencoder().eval()
    with torch.no_grad():
        yield samewise.accelerate(copy.deepcopy(model), threads=1), model


X = torch.linspace(-1, 1, 96).view(3, 32)


def test_it_compiles_at_the_first_call_and_looks_as_it_did(pair):
    fast, plain = pair
    assert fast.forward.variants == 0
    for x in (X, X[:1], X.repeat(3, 1)):
        assert_close(fast(x), plain(x))
    assert (fast.forward.variants, fast.forward.fallbacks, fast.forward.threads) == (1, [], 1)
    assert type(fast) is Autoencoder and repr(fast) == repr(plain)
    assert inspect.signature(fast.forward) == inspect.signature(plain.forward)
    assert_close(fast.state_dict(), plain.state_dict())
    assert "encoder.0" in str(fast.forward.explain())
    assert fast.forward.profile(X).kernels
    assert_close(fast.double()(X.double()), plain.double()(X.double()))


def test_hooks_run_once_in_each_call(pair):
    seen = []
    for model in pair:
        model.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
        model.register_forward_hook(lambda _, args, result: seen.append("model") or result + 1)
        model.decoder.register_forward_hook(lambda *_: seen.append("layer"))
    for _ in range(2):
        assert_close(*(model(X) for model in pair))
        assert_close(*(model.decode(X.repeat(1, 2)) for model in pair))
    assert seen == ["layer", "model", "layer", "model", "layer", "layer"] * 2


def test_a_layer_called_from_outside_is_compiled_and_shares_its_packed_weights(pair):
    fast, plain = pair
    fast(X)
    assert_close(fast.decode(code := torch.randn(3, 64)), plain.decode(code))
    layer, whole = (variant.program.executable.constants for variant in fast.forward._all_variants())
    assert id(max(layer.values(), key=lambda array: array.size)) in map(id, whole.values())
    fast(X)
    assert fast.forward.variants == 2


def _through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), _through_torch_save])
def test_a_copy_comes_back_live_and_apart(pair, clone):
    fast, plain = pair
    fast(X)
    twin = clone(fast)
    twin.decoder.bias += 1
    assert_close(twin(X), plain(X) + 1)
    assert_close(twin.decode(torch.ones(1, 64)), plain.decode(torch.ones(1, 64)) + 1)
    assert_close(fast(X), plain(X))
    assert (twin.forward.variants, twin.forward.threads) == (2, 1)
    assert_close(clone(fast.memory)(torch.ones(1, 2)), plain.memory(torch.ones(1, 2)))


def test_it_saves_and_is_traced_through(pair, tmp_path):
    fast, plain = pair
    with pytest.raises(samewise.CompileError, match="no compiled code"):
        fast.forward.save(tmp_path / "m.samewise")
    fast(X)
    fast.forward.save(tmp_path / "m.samewise")
    assert_close(samewise.load(tmp_path / "m.samewise")(X[:2]), plain(X[:2]))
    assert_close(samewise.compile(lambda x: fast(x) + 1, (X,), fallback=False)(X), plain(X) + 1)
    assert_close(torch.export.export(fast, (X,)).module()(X * 2), plain(X * 2))
    with pytest.warns(samewise.FallbackWarning, match="torch.func"):
        assert_close(torch.vmap(fast)(X[None]), plain(X[None]))


def test_undo_leaves_no_trace(pair):
    fast, plain = pair
    forward = samewise.accelerate(fast).forward
    fast(X)
    assert forward.undo() is fast
    assert [set(vars(each)) for each in fast.modules()] == [set(vars(each)) for each in plain.modules()]
    with pytest.raises(RuntimeError, match="undone already"):
        forward.undo()


def test_a_new_class_brings_its_forward(pair):
    class Louder(Autoencoder):
        def forward(self, x):
            return super().forward(x) + 1

    for model in pair:
        model(X)
        model.__class__ = Louder
    assert_close(*(model(X) for model in pair))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_a_transformer_encoder_takes_its_fast_path():
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 16, batch_first=True), 1, nn.LayerNorm(32)).eval()
    fast, padding = samewise.accelerate(copy.deepcopy(plain)), torch.tensor([[False, False, True]])
    assert_close(*(model(X[None], src_key_padding_mask=padding) for model in (fast, plain)))


def test_a_dispatch_mode_sees_each_operator(pair):
    counts = []
    with pytest.warns(samewise.FallbackWarning, match="dispatch mode"):
        for model in pair:
            model(X)
            with FlopCounterMode(display=False) as counter:
                model(X)
            counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_layers_that_are_let_go_of_are_freed():
    fast = samewise.accelerate(Autoencoder().eval())
    replaced, dropped, kept = weakref.ref(fast.decoder), weakref.ref(fast.memory), fast.encoder
    fast.decoder = nn.Identity()
    gc.collect()
    assert replaced() is None
    del fast
    gc.collect()
    assert dropped() is None and kept(X).shape == (3, 64)


def test_bad_arguments_change_nothing():
    with pytest.raises(TypeError, match="Module, not function"):
        samewise.accelerate(lambda x: x)
    model = Autoencoder()
    with pytest.raises(TypeError, match="thread"):
        samewise.accelerate(model, thread=2)
    with pytest.raises(ValueError, match="no target"):
        samewise.accelerate(model, target="z80")
    assert "forward" not in vars(model)


def test_a_script_module_is_accelerated():
    model = Autoencoder().eval()
    fast = samewise.accelerate(torch.jit.trace(model.encoder, X))
    with torch.no_grad():
        assert_close(fast(X[:2]), model.encoder(X[:2]))
        assert fast.forward.variants == 1


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_slow_compilation_says_why(monkeypatch, caplog):
    class Branching(nn.Module):
        shift = 0

        def forward(self, x, mode="plain"):
            return x.exp() + self.shift if len(x) > 1 else x.sin()

    monkeypatch.setattr(progress, "_PATIENCE", 0)
    monkeypatch.setattr(progress, "_TERMINAL_INTERVAL", 0.001)
    monkeypatch.setattr(sys, "stderr", Terminal())
    fast = samewise.accelerate(Branching().eval())
    with caplog.at_level(logging.INFO, "samewise"):
        for call in [(X,), (X[:1],), (X.double(),), (X.double(), "other")]:
            fast(*call)
        fast.shift = 1
        fast(X)
    reasons = [record.getMessage().splitlines()[0] for record in caplog.records if record.name == "samewise"]
    assert [reason.removeprefix("compiling Branching ") for reason in reasons] == [
        "for its first call",
        "again: this call takes another path",
        "again: argument 0 is now float64 with 2 axes, and was float32 with 2 axes",
        "again: argument 1 is now 'other', and was left out",
        "again: shift has changed",
    ]
    assert "samewise: compiling Branching for its first call (0 s)" in sys.stderr.getvalue()


def test_a_shallow_copy_has_its_own_attributes():
    class Scaled(nn.Module):
        factor = 2

        def forward(self, x):
            return x * self.factor

        def predict(self, x):
            return self.forward(x)

    model = samewise.accelerate(Scaled().eval())
    twin = copy.copy(model)
    twin.factor = 3
    with pytest.warns(samewise.FallbackWarning, match="shallow copy"):
        assert_close([model(X), twin(X), twin.predict(X), model.predict(X)], [X * 2, X * 3, X * 3, X * 2])
    samewise.accelerate(twin)
    assert_close([model(X), twin(X), twin.forward(X)], [X * 2, X * 3, X * 3])
    assert model.forward.variants == twin.forward.variants == 1
