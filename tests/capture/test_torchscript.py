"""TorchScript compiles, and the script itself is the oracle: its values, and its types of errors."""

import copy
import enum
import io
import math
from typing import NamedTuple

import pytest
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

import samewise
from sameness import Call, assert_same_as_eager, within_share_of_largest

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    file.seek(0)
    return torch.jit.load(file)


FORMS = {
    "scripted": lambda model, _: torch.jit.script(model),
    "traced": lambda model, example: torch.jit.trace(model, example, check_trace=False),
    "frozen": lambda model, _: torch.jit.freeze(torch.jit.script(model)),
    "scripted file": lambda model, _: reloaded(torch.jit.script(model)),
    "traced file": lambda model, example: reloaded(torch.jit.trace(model, example)),
    "frozen traced file": lambda model, example: reloaded(torch.jit.freeze(torch.jit.trace(model, example))),
}


def same_as_script(script, *calls, **options):
    return assert_same_as_eager(script, *calls, reference=script, **options)


def images(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(inplace=True), nn.Dropout())
        self.head = nn.Linear(2, 3)

    def forward(self, x):
        y = self.stem(x)
        batch, channels, height, width = y.shape
        y = y.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, -1, height, width)
        y = functional.interpolate(y, size=(height * 2, width + 1), mode="bilinear")
        return self.head(y[:, :2, 1:].flatten(2).transpose(1, 2)) * 0.5 / width


@pytest.mark.parametrize("form", FORMS)
def test_every_form_has_one_variant_and_saves(form, tmp_path):
    calls = images((2, 3, 8, 9), (1, 3, 5, 12), (3, 3, 3, 3), (1, 3, 2, 5), (1, 4, 5, 5))
    script = FORMS[form](Pyramid().eval(), calls[0])
    fast = same_as_script(script, *calls, variants=1)
    assert fast.explain().variants[0].inputs[0].name == "x"
    assert fast.save(tmp_path / "m") == []
    torch.testing.assert_close(samewise.load(tmp_path / "m")(*calls[1]), script(*calls[1]).detach())


def test_a_scripted_efficientnet_has_one_variant():
    script = torch.jit.script(timm.create_model("tf_efficientnetv2_b0", depth_multiplier=0.3).eval())
    calls = images((1, 3, 33, 40), (2, 3, 16, 17), (1, 3, 1, 1))
    same_as_script(script, *calls, variants=1, mismatch=within_share_of_largest(1e-4))


def test_an_if_is_a_guard_and_errors_have_torchscripts_types(tmp_path):
    @torch.jit.script
    def function(x: Tensor, row: int = 2):
        torch._assert(x.size(1) < 9, f"{x.size(1)} columns are too many")
        unused = x[7]  # noqa: F841
        return x[row] * 2 if x.size(0) > 3 else x[row] - 1

    calls = images((4, 2), (5, 3), (3, 8), (2, 2), (2, 3), (4, 9))
    fast = same_as_script(function, *calls, Call(torch.ones(4, 2), row=9), (torch.ones(4, 2), "1"), (), variants=2)
    assert "x.size(0) > 3" in str(fast.explain())
    assert fast.save(tmp_path / "m") == []
    loaded = samewise.load(tmp_path / "m")
    with pytest.raises(RuntimeError, match=r"test_torchscript\.py"):
        loaded(torch.ones(2, 2))
    with pytest.raises(torch.jit.Error):
        loaded(torch.ones(4, 9))


def test_python_around_a_script_keeps_its_own_types_of_errors():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = torch.jit.script(nn.Sequential(nn.Linear(3, 2), nn.ReLU()))

        def forward(self, x):
            return third(self.child(x))[None] + x[3, :2]

    @torch.jit.script
    def third(x):
        return x[2]

    model = Parent()
    fast = assert_same_as_eager(model, *images((4, 3), (2, 3), (3, 3), (6, 3)), variants=1, reference=model)
    with pytest.raises(RuntimeError, match=r'layer "child\.0"'):
        fast(torch.ones(4, 4))


class Mode(enum.Enum):
    ADD = 1
    SCALE = 2


class Parts(NamedTuple):
    rows: list[Tensor]
    sizes: dict[str, tuple[int, float]]


@torch.jit.script
class Box:
    def __init__(self, x: Tensor):
        self.x = x

    def doubled(self):
        return self.x * 2


def arithmetic(x):
    n, m = x.shape
    whole = max(n, 3) - min([n, m, 4]) + (n - 7) // 2 + (-m) % 3 + int(n * 0.7) + abs(n - m) + math.ceil(m / 4)
    return x * whole + math.sqrt(n) + round(m / 2) + n**2 + max(n, 2.5), whole, n / 4


def containers(x, scale: float = 2, more: list[int] | None = None):
    rows = [x[0], x[-1]]
    for index, row in enumerate(rows[::-1]):
        rows.append(row * index * scale)
    sizes = {"x": (len(x), x.numel() / 2)}
    if more is not None:
        more.append(3)
        sizes["more"] = len(more), float(sum(more))
    return Parts(rows, sizes).rows, sizes


def indexing(x):
    y = x.clone()
    y[0] = 1.5
    y[:, 1:] += x[:, :-1]
    y[y < 0] = 0.0
    return (
        y[[0, -1]],
        y[..., None].to(torch.float64).to(x.dtype),
        torch.tensor([x.size(0), 2]),
        y.split([1, -1 + len(y)]),
    )


def objects(x, mode: Mode = Mode.SCALE):
    with torch.no_grad():
        future = torch.jit.fork(torch.tanh, x)
        y = Box(x).doubled() if mode == Mode.SCALE else x
    return y + torch.jit.wait(future) + mode.value, torch.zeros(x.shape[:1], dtype=x.dtype, device=x.device)


def data(x):
    total = x.abs().sum()
    while total > 1e6:
        total = total / 2
    return x / float(total), x[: int((x > 0).sum()) % 2]


@pytest.mark.parametrize("function", [arithmetic, containers, indexing, objects, data])
def test_the_language(function):
    same_as_script(torch.jit.script(function), *images((3, 4), (5, 9), (2, 2)), variants=1)


def test_arguments_are_converted_and_copied_as_torchscript_does():
    x = torch.randn(2, 3)
    same_as_script(torch.jit.script(containers), (x, 3, [1, 2]), (x, 4, [5, 6]), (x, 0.5, (1,)), Call(x, more=[]))


def test_a_named_tuple_keeps_its_fields():
    @torch.jit.script
    def function(x):
        return Parts([x + 1], {"x": (len(x), 0.5)})

    result = samewise.compile(function, (torch.ones(2),), fallback=False)(torch.ones(3))
    assert (type(result).__name__, result.rows[0].tolist(), result.sizes) == ("Parts", [2, 2, 2], {"x": (3, 0.5)})


def test_a_division_of_sizes_by_zero_is_infinite():
    @torch.jit.script
    def function(x):
        return x.size(0) / (x.size(1) - 1), x.size(0) // (x.size(1) - 2)

    same_as_script(function, *images((3, 4), (3, 1), (3, 2)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 4, 2)

    def forward(self, x):
        return self.lstm(x)


@pytest.mark.parametrize("form", ["scripted", "traced"])
@pytest.mark.parametrize("make", [Recurrent, lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)])
def test_layers_of_pytorch(form, make):
    calls = images((3, 2, 8), (5, 4, 8))
    same_as_script(FORMS[form](make().eval(), calls[0]), *calls, variants=1)


def test_autocast_around_a_script_and_inside_it():
    @torch.jit.script
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x.T, x.exp()

    same_as_script(function, *images((2, 3), (4, 5)), variants=1)
    with torch.autocast("cpu"):
        calls = images((2, 3, 8, 9), (1, 3, 5, 12))
        same_as_script(torch.jit.script(Pyramid().eval()), *calls, mismatch=within_share_of_largest(2e-2))


class Tuned(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain, self.name, self.offsets = nn.Linear(3, 3), 2.0, "relu", [1, 2]

    def forward(self, x):
        y = self.layer(x) * self.gain + self.offsets[-1] + self.outside(x)
        return (y.relu() if self.name == "relu" else y) + int(self.training)

    @torch.jit.export
    def grow(self):
        self.offsets.append(7)

    @torch.jit.ignore
    def outside(self, x: Tensor) -> Tensor:
        return x[:, :1] * len(x)


def test_changes_to_weights_and_attributes_are_followed():
    script, x = torch.jit.script(Tuned()), torch.randn(2, 3)
    fast = samewise.compile(script, (x,), fallback=False)
    changes = [
        lambda: script.layer.weight.mul_(2),
        lambda: setattr(script.layer, "bias", nn.Parameter(torch.randn(3))),
        *(lambda gain=gain: setattr(script, "gain", gain) for gain in (3.0, 4.0, 5.0)),
        lambda: [setattr(script, "name", name) for name in ("tanh", "none")],
        script.grow,
        script.eval,
        lambda: setattr(script, "layer", torch.jit.script(nn.Linear(3, 3))),
    ]
    with torch.no_grad():
        for change in changes:
            change()
            for y in (x, torch.randn(4, 3)):
                torch.testing.assert_close(fast(y), script(y))


@pytest.mark.parametrize("part", [lambda script: script, lambda script: script.forward])
def test_a_deep_copy_has_weights_of_its_own(part):
    script, x = torch.jit.script(nn.Linear(3, 2)), torch.randn(2, 3)
    twin, expected = copy.deepcopy(samewise.compile(part(script), (x,), fallback=False)), script(x).detach()
    with torch.no_grad():
        script.weight.zero_()
    torch.testing.assert_close(twin(x), expected)


def test_another_method_compiles():
    class Coder(nn.Linear):
        @torch.jit.export
        def decode(self, x):
            return x @ self.weight

    same_as_script(torch.jit.script(Coder(3, 2)).decode, *images((4, 2), (1, 2), (1, 3)), variants=1)


class Streaming(nn.Module):
    hidden: tuple[Tensor, Tensor] | None
    lengths: list[int]

    def __init__(self):
        super().__init__()
        self.cell, self.hidden, self.calls, self.lengths = nn.LSTMCell(3, 2), None, 0, [0]
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        hidden = self.cell(x, self.hidden)
        self.hidden = hidden
        self.calls += 1
        self.lengths[0] += x.size(0)
        self.total.add_(x.sum())
        return hidden[0] * self.calls + self.lengths[0]


def test_state_is_carried():
    model = Streaming()
    script, twin = (reloaded(torch.jit.script(model)) for _ in range(2))
    assert_same_as_eager(script, *images(*[(2, 3)] * 12), reference=twin, variants=2)
    assert (script.calls, script.lengths) == (12, [24])
    torch.testing.assert_close(script.hidden, twin.hidden)


def test_what_cannot_be_followed_falls_back():
    @torch.jit.script
    def function(x):
        return x * len(str(x))

    with pytest.warns(samewise.FallbackWarning, match="text of a tensor"):
        same_as_script(function, *images((2,), (3,)), fallback=True)
