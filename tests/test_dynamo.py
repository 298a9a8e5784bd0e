"""`torch.compile(model, backend="samewise")`, found through the entry point."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import samewise
from samewise import dynamo
from samewise.runtime.program import Program


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def built(monkeypatch):
    """The programs that code has been generated for."""
    programs, build = [], Program.build

    def recording(program):
        if not program.segments:
            programs.append(program)
        build(program)

    monkeypatch.setattr(Program, "build", recording)
    return programs


def compiled(model, **settings):
    return torch.compile(model, backend="samewise", options={"fallback": False}, **settings)


def check(fast, model, *inputs):
    torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=1e-4, atol=1e-5)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(32, 32), nn.BatchNorm1d(32)

    def forward(self, x):
        return self.norm(self.linear(x)).view(x.shape[0] * 2, 16).relu()


def test_dynamic_shapes_need_one_program(built):
    model = Block().eval()
    fast = compiled(model, dynamic=True)
    for rows in (5, 9, 2, 40):
        check(fast, model, torch.randn(rows, 32))
    assert len(built) == 1
    assert len(built[0].graph.arguments) == len(built[0].segments) == 1


def test_graphs_of_one_model_share_its_packed_weights(built):
    model = Block().eval()
    fast = compiled(model)
    for rows in (5, 6, 7):
        check(fast, model, torch.randn(rows, 32))
    static, dynamic = ({a.ctypes.data for a in each.executable.constants.values() if a.size >= 1024} for each in built)
    assert static
    assert static == dynamic


def test_graph_breaks(built):
    def model(x):
        y = x.t() * 2
        torch._dynamo.graph_break()
        return y.t().view(-1) + 1 if y.sum() > 0 else y - 1

    fast = compiled(model)
    check(fast, model, torch.rand(3, 4))
    check(fast, model, -torch.rand(3, 4))
    assert len(built) == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.linear.weight.mul_(2),
        lambda model: model.load_state_dict(Block().state_dict()),
        lambda model: setattr(model.linear.weight, "data", torch.randn(32, 32)),
        lambda model: setattr(model.linear, "weight", nn.Parameter(torch.randn(32, 32))),
        lambda model: (model.train()(torch.randn(8, 32) + 3), model.eval()),
    ],
    ids=["in place", "loaded", "other memory", "other parameter", "statistics"],
)
def test_weights_changed_between_calls(change, built):
    model, x = Block().eval(), torch.randn(4, 32)
    fast = compiled(model)
    for _ in range(4):
        check(fast, model, x)
        change(model)
    before = len(built)
    for _ in range(2):
        check(fast, model, x)
        change(model)
    assert len(built) == before, "a weight that keeps changing must become an argument"


def test_write_through_data_reaches_every_graph():
    model = Block().eval()
    fast = compiled(model)
    for rows in (4, 4, 6, 4):
        check(fast, model, torch.randn(rows, 32))
        model.linear.weight.data.add_(torch.randn(32, 32))


def test_mode_is_accepted():
    model = Block().eval()
    check(torch.compile(model, backend="samewise", mode="reduce-overhead"), model, torch.randn(4, 32))


def test_block_without_autocast_is_compiled(built):
    def model(x):
        with torch.autocast("cpu", enabled=False):
            y = x @ x
        return y + 1

    check(compiled(model), model, torch.randn(4, 4))
    assert len(built) == 1


def test_modules_of_one_class_keep_their_own_weights(built):
    models, x = [Block().eval(), Block().eval()], torch.randn(4, 32)
    for model in models * 2:
        check(compiled(model), model, x)
    assert len(built) == 2


def test_writes_reach_buffers_and_arguments():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x.mul_(2)
            return self.total * 2

    model = Counter()
    twin, fast = copy.deepcopy(model), compiled(model)
    for _ in range(4):
        ours = torch.randn(3)
        theirs = ours.clone()
        torch.testing.assert_close((fast(ours), ours, model.total), (twin(theirs), theirs, twin.total))


def test_a_deleted_model_frees_its_packed_weights(built):
    model = Block().eval()
    compiled(model)(torch.randn(4, 32))
    packed = list(map(weakref.ref, built.pop().executable.constants.values()))
    del model
    gc.collect()
    gc.collect()
    assert packed
    assert all(each() is None for each in packed)


def test_gradients_run_in_pytorch_and_that_is_said_once(built):
    dynamo._say_that_gradients_run_in_pytorch.cache_clear()
    model = Block().eval()
    twin, fast = copy.deepcopy(model), torch.compile(model, backend="samewise")
    with torch.enable_grad(), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for x in (torch.randn(4, 32), torch.randn(6, 32)):
            fast(x).sum().backward()
            twin(x).sum().backward()
    torch.testing.assert_close(model.linear.weight.grad, twin.linear.weight.grad)
    assert ["gradients" in str(each.message) for each in said if each.category is samewise.FallbackWarning] == [True]
    assert not built


def test_no_grad_inside_the_function_is_enough(built):
    model = Block().eval()

    def predict(x):
        with torch.no_grad():
            return model(x)

    with torch.enable_grad():
        check(compiled(predict), predict, torch.randn(4, 32))
        assert torch.is_grad_enabled()
    assert len(built) == 1


def test_an_error_has_eagers_type_and_the_users_line():
    def model(table, rows):
        return table[rows] + 1

    fast, table = compiled(model), torch.randn(4, 3)
    check(fast, model, table, torch.tensor([0, 3]))
    with pytest.raises(IndexError, match=r"return table\[rows\] \+ 1"):
        fast(table, torch.tensor([0, 4]))


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="no option 'thread'"):
        torch.compile(lambda x: x + 1, backend="samewise", options={"thread": 1})(torch.ones(2))


def test_gpt2_generates_eagers_text_without_compiling_for_each_token(built):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=32, vocab_size=97, initializer_range=0.5, bos_token_id=0, eos_token_id=None
    )
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(97, (1, 5))

    def generate(tokens):
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, do_sample=False)

    expected = generate(30)
    assert len(expected.unique()) > 10
    model.forward = compiled(model.forward)
    generate(5)
    before = len(built)
    assert torch.equal(generate(30), expected)
    assert 0 < before == len(built) <= 4
