"""The model is changed between calls. A function among the calls is such a change."""

import contextvars
import types

import torch
from torch import nn


def _set(name, value):
    return lambda model: setattr(model, name, value)


def number_attribute_is_changed():
    class Tempered(nn.Module):
        temperature = 1.0

        def forward(self, x):
            return x / self.temperature

    call = (torch.ones(2),)
    return Tempered().eval(), [
        call,
        _set("temperature", 2.0),
        call,
        (torch.ones(1, 2),),
        _set("temperature", 1.0),
        call,
    ]


def setting_in_a_closure_is_changed():
    settings = types.SimpleNamespace(threshold=0.5)
    call = (torch.tensor([0.3, 0.7]),)
    return lambda x: x[x > settings.threshold], [call, lambda _: setattr(settings, "threshold", 0.1), call]


def context_variable_is_set():
    scale = contextvars.ContextVar("scale", default=1.0)
    return lambda x: x * scale.get(), [(torch.ones(2),), lambda _: scale.set(3.0), (torch.ones(2),)]


def hook_is_added():
    def add(model):
        model[0].register_forward_hook(lambda _, __, result: result + 1)

    return nn.Sequential(nn.Linear(2, 2), nn.Tanh()).eval(), [(torch.ones(1, 2),), add, (torch.ones(1, 2),)]


def head_is_replaced():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)).eval()
    return model, [(torch.ones(1, 2),), _set("1", nn.Identity()), (torch.ones(1, 2),)]


def checkpoint_is_loaded():
    def build():
        return nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2)).eval()

    state, call = build().state_dict(), (torch.tensor([1, 2]),)
    return build(), [call, lambda model: model.load_state_dict(state), call]


def adapter_is_merged_through_data():
    """A write through `.data` leaves the version of the weight as it was."""
    update = torch.randn(32, 2) @ torch.randn(2, 32)
    call = (torch.randn(3, 32),)
    return nn.Linear(32, 32).eval(), [call, lambda model: model.weight.data.add_(update), call]


def state_is_reset_by_assignment():
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            return self.total.add_(x) * 1

    call = (torch.ones(2),)
    return Accumulator().eval(), [call, _set("total", torch.zeros(2)), call, call]


def keywords_keep_their_order():
    user, item = torch.tensor([1.0]), torch.tensor([2.0])
    return lambda **features: torch.cat(list(features.values())), [
        dict(user=user, item=item),
        dict(item=item, user=user),
    ]


def variable_named_like_a_message():
    table = {"2": 1.0, "3": 1.0, "4": 1.0, "9": 5.0}

    def model(x):
        err = table.get(str(x.shape[0]), 1.0)
        return x * err

    return model, [(torch.ones(3),), (torch.ones(9),)]
