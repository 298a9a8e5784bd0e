"""What compiling and calling leave behind. Each case is given `compile(model, *example)`, and checks itself."""

import functools
import random
import threading

import torch
from torch import nn
from torch.testing import assert_close


def einops_compiles_once_and_is_unharmed(compile):
    from einops import rearrange

    def model(x):
        return rearrange(x, "b h w -> b (h w)") * 2

    fast = compile(model, torch.ones(2, 3, 7))
    for x in (torch.randn(2, 3, side) for side in range(1, 14)):
        assert_close(fast(x), model(x))
    assert getattr(fast, "variants", 1) == 1


def model_with_memoised_window_still_trains(compile):
    window = functools.cache(lambda: torch.hann_window(5))

    def model(x):
        return x * window()

    compile(model, torch.ones(5))
    with torch.enable_grad():
        model(torch.ones(5, requires_grad=True)).sum().backward()


def hook_collects_features_on_each_call(compile):
    model, features = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1)).eval(), {}
    model[1].register_forward_hook(lambda _, __, result: features.update(hidden=result))
    fast = compile(model, torch.randn(2, 3))
    for x in (torch.randn(2, 3), torch.randn(5, 3)):
        fast(x)
        assert_close(features.get("hidden"), model[0](x).relu())


def call_that_needs_gradients_gets_them(compile):
    """A model of forces differentiates its own energy. It may run in PyTorch."""

    def model(positions):
        positions = positions.detach().requires_grad_()
        return -torch.autograd.grad(positions.square().sum(), positions)[0]

    with torch.enable_grad():
        assert_close(compile(model, torch.ones(2), fallback=True)(torch.ones(2)), model(torch.ones(2)))


def other_thread_keeps_its_random_numbers(compile):
    """Another thread draws while the model is traced. Its draws are not undone, nor taken for the model's."""
    drawn, is_tracing, has_drawn = [], threading.Event(), threading.Event()

    def draw():
        is_tracing.wait(60)
        drawn.append(random.random())
        has_drawn.set()

    def model(x):
        is_tracing.set()
        has_drawn.wait(60)
        return x + 1

    threading.Thread(target=draw).start()
    compile(model, torch.ones(2), fallback=True)
    assert random.random() not in drawn, "the same number was drawn twice"


def dynamic_rotary_scaling_in_a_llama(compile):
    import copy

    import transformers

    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4, vocab_size=50)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    config = transformers.LlamaConfig(
        use_cache=False, initializer_range=0.5, max_position_embeddings=16, rope_parameters=rope, **sizes
    )
    model = transformers.LlamaModel(config).eval()
    twin = copy.deepcopy(model)
    fast = compile(model, torch.randint(50, (1, 8)), fallback=True)
    for length in (8, 60, 20, 16, 8, 20):
        ids = torch.randint(50, (1, length))
        assert_close(fast(ids)[0], twin(ids)[0], atol=1e-3, rtol=0)
