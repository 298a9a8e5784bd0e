"""An accelerated module never loses a gradient."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import samewise

pytestmark = pytest.mark.filterwarnings("ignore::samewise.FallbackWarning")


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.norm, self.last = nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4), nn.Linear(4, 4)

    def forward(self, x, power=2):
        hidden = self.norm(self.drop(self.first(x)))
        return {"out": self.last(hidden).tanh() ** power, "frozen": hidden.detach() + 1, "best": hidden.argmax(1)}


def plain_use(model, x):
    model(x)["out"].sum().backward()


def without_the_first_layer(model, x):
    model.first.requires_grad_(False)
    model(x.detach(), power=3)["out"].sum().backward()


def training_in_between(model, x):
    out = model(x)["out"]
    model.train()
    out.sum().backward()
    model.eval()


def written_in_between(model, x):
    out = model(x * 1)["out"]
    out += 1
    (out * out).sum().backward()


def fed_back(model, x):
    model(model(x)["out"])["out"].sum().backward()


def second_order(model, x):
    (slope,) = torch.autograd.grad(model(x)["out"].sum(), x, create_graph=True)
    slope.square().sum().backward()


def with_a_hook(model, x):
    handle = model.last.weight.register_hook(lambda gradient: gradient * 2)
    plain_use(model, x)
    handle.remove()


def through_a_layer(model, x):
    model.last(model.first(x)).square().sum().backward()


def in_training(model, x):
    torch.manual_seed(1)
    plain_use(model.train(), x)


def with_other_weights(model, x):
    others = vars(model).setdefault("others", {"last.weight": (model.last.weight.detach() * 1.001).requires_grad_()})
    for _ in range(2):
        torch.func.functional_call(model, others, (x,))["out"].sum().backward()
    x.grad += others["last.weight"].grad.sum()


def changed_in_between(model, x):
    out = model(x)["out"]
    model.norm.eps += 1e-3
    out.sum().backward()
    model.norm.eps = 1e-5


def hooked_in_between(model, x):
    out = model(x)["out"]
    handle = model.last.weight.register_hook(lambda gradient: gradient * 2)
    out.sum().backward()
    handle.remove()


def in_a_checkpoint(model, x):
    checkpoint(model, x, use_reentrant=False)["out"].sum().backward()


COMPILED = [plain_use, without_the_first_layer, training_in_between, written_in_between, second_order, through_a_layer]
COMPILED += [with_other_weights, changed_in_between, hooked_in_between]


@pytest.mark.parametrize("use", [*COMPILED, fed_back, with_a_hook, in_training, in_a_checkpoint])
def test_gradients_are_eagers(use):
    plain = Backbone().eval()
    fast = samewise.accelerate(copy.deepcopy(plain), fallback=False)
    for count in (3, 5, 2):
        x = torch.randn(count, 4)
        found = []
        for model in (fast, plain):
            use(model, leaf := x.clone().requires_grad_())
            found.append([leaf.grad, *(each.grad for each in model.parameters()), *model.buffers()])
        assert_close(*found)
    assert (not fast.forward.fallbacks) == (use in COMPILED)


def test_results_require_gradients_where_eagers_do_and_come_from_compiled_code():
    plain, x = Backbone().eval(), torch.randn(3, 4)
    fast = samewise.accelerate(copy.deepcopy(plain))
    for is_trained in (True, False, True):
        for _ in range(2):
            ours, theirs = (model.requires_grad_(is_trained)(x) for model in (fast, plain))
            assert_close(ours, theirs)
            assert [each.requires_grad for each in ours.values()] == [is_trained, False, False]
    assert "Recomputed" in ours["out"].grad_fn.name()
    assert fast.forward.variants == 1


def test_a_write_to_a_buffer_before_the_backward_pass_is_an_error():
    fast, x = samewise.accelerate(Backbone().eval()), torch.randn(3, 4)
    fast(x)
    out = fast(x)["out"]
    fast.norm.running_var += 9
    with pytest.raises(RuntimeError, match="has changed since this result was computed"):
        out.sum().backward()


class Stateful(nn.Linear):
    def forward(self, x):
        self.latest = super().forward(x)
        return self.latest * 2


class Moody(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (3 if torch.is_grad_enabled() else 1)


class ThroughNumPy(nn.Linear):
    def forward(self, x):
        return super().forward(x) * float(x.detach().numpy().max())


class Detached(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.fixed = self.weight.detach()

    def forward(self, x):
        return x @ (self.weight if torch.is_grad_enabled() else self.fixed)


class Reentrant(nn.Linear):
    def forward(self, x):
        return checkpoint(torch.mm, x, self.weight, use_reentrant=True)


@pytest.mark.parametrize("kind", [Stateful, Moody, ThroughNumPy, Detached, Reentrant])
def test_what_cannot_be_run_again_gets_its_gradients_from_pytorch(kind):
    plain = kind(4, 4).eval()
    fast = samewise.accelerate(copy.deepcopy(plain))
    for _ in range(3):
        x = torch.randn(2, 4)
        for model in (fast, plain):
            (model(x).sum() + getattr(model, "latest", x).sum()).backward()
        assert_close(fast.weight.grad, plain.weight.grad)
    assert fast.forward.fallbacks


def test_a_write_to_a_result_reaches_the_gradient_of_its_view():
    class Pooled(nn.Linear):
        def forward(self, x):
            return (whole := super().forward(x)), whole[:, 0]

    plain = Pooled(4, 4).eval()
    fast = samewise.accelerate(copy.deepcopy(plain))
    for x in torch.randn(2, 3, 4):
        for whole, part in (fast(x), plain(x)):
            whole *= 2
            part.sum().backward()
        assert_close(fast.weight.grad, plain.weight.grad)


def test_a_backward_pass_under_autocast_runs_the_model_without_it():
    fast, x = samewise.accelerate(Backbone().eval()), torch.randn(3, 4, requires_grad=True)
    first, second = fast(x)["out"], fast(x)["out"]
    with torch.autocast("cpu"):
        assert_close(torch.autograd.grad(second.sum(), x), torch.autograd.grad(first.sum(), x))


def test_training_is_reported_as_a_fallback():
    fast = samewise.accelerate(Backbone())
    with pytest.warns(samewise.FallbackWarning, match="training mode"):
        fast(torch.randn(3, 4))
    assert fast.forward.variants == 0
