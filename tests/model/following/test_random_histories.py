"""Random sequences of calls and changes, made to a compiled model and to its eager twin."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import samewise

WIDTH = 3


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.register_buffer("total", torch.zeros(WIDTH))
        self.hidden, self.calls, self.gain, self.options, self.log = None, 0, 1.0, {"flip": False}, []

    def forward(self, x, restart):
        y = self.body(x) * self.gain
        if not restart and self.hidden is not None:
            y = y + 0.5 * self.hidden
        self.hidden = y.mean(0)
        self.total += self.hidden
        self.calls += 1
        self.log.append(y.sum())
        return (y.flip(0) if self.options["flip"] else y) + self.total / self.calls - int(self.training)

    def state(self):
        return self.hidden, self.total, self.calls, self.log


def seeded(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


CHANGES = {
    "gain": lambda model, k: setattr(model, "gain", k / 4),
    "flip": lambda model, k: model.options.update(flip=k % 2 == 0),
    "mode": lambda model, k: model.train(k % 2 == 0),
    "forget": lambda model, k: setattr(model, "hidden", None),
    "remember": lambda model, k: setattr(model, "hidden", seeded(k, WIDTH)),
    "count": lambda model, k: setattr(model, "calls", k),
    "new total": lambda model, k: setattr(model, "total", seeded(k, WIDTH)),
    "zero total": lambda model, k: model.total.zero_(),
    "clear log": lambda model, k: model.log.clear(),
    "new log": lambda model, k: setattr(model, "log", []),
    "weight": lambda model, k: model.body[0].weight.copy_(seeded(k, WIDTH, WIDTH)),
    "data": lambda model, k: model.body[0].bias.data.copy_(seeded(k, WIDTH)),
    "parameter": lambda model, k: setattr(model.body[0], "bias", nn.Parameter(seeded(k, WIDTH))),
    "child": lambda model, k: model.body.__setitem__(1, (nn.Tanh, nn.Sigmoid)[k % 2]()),
    "hook": lambda model, k: model.body[1].register_forward_hook(lambda _, __, result: result * 0.5),
    "eager call": lambda model, k: model(seeded(k, 2, WIDTH), False),
}
_NUMBERS = st.integers(0, 7)
# A call of another width raises.
_CALLS = st.tuples(st.integers(1, 4), st.sampled_from([WIDTH] * 5 + [WIDTH + 1]), st.booleans(), _NUMBERS)
_ROUNDS = st.tuples(st.lists(st.tuples(st.sampled_from(list(CHANGES)), _NUMBERS), max_size=2), _CALLS)


def outcome(model, *args):
    try:
        return model(*args)
    except RuntimeError:
        return None


@settings(max_examples=settings.default.max_examples // 4)
@given(st.lists(_ROUNDS, min_size=8, max_size=14))
def test_compiled_model_stays_in_step_with_its_twin(rounds):
    torch.manual_seed(0)
    model = Streaming()
    twin = copy.deepcopy(model)
    with torch.no_grad():
        fast = samewise.compile(model, (seeded(0, 2, WIDTH), True), fallback=False)
        for changes, (rows, width, restart, seed) in rounds:
            for name, number in changes:
                CHANGES[name](model, number), CHANGES[name](twin, number)
            x = seeded(seed, rows, width)
            got, expected = outcome(fast, x, restart), outcome(twin, x, restart)
            torch.testing.assert_close((got, model.state()), (expected, twin.state()), rtol=2e-5, atol=2e-5)
