"""The tuned kernels at random geometry, on each target, with guard pages against every buffer.

A stray access kills the process. `--hypothesis-verbosity=verbose -s` then shows the geometry that did it.
"""

import functools
import math

import pytest
import torch
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from conformance.comparison import observe
from guard_pages import against_guard_page
from sameness import assert_same_as_eager, within_share_of_largest
from samewise.codegen.targets import runnable_targets

pytestmark = [pytest.mark.fuzz, pytest.mark.parametrize("target", runnable_targets())]

# Every example compiles new kernels, on every target.
fewer_examples = settings(max_examples=settings().max_examples // 4)

# On and around the multiples of each target's vector, where tiles have remainders.
WIDTHS = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 130])
LENGTHS = st.integers(1, 70)
BATCHES = st.integers(1, 3)
RANKS = st.sampled_from([2, 2, 2, 1, 3])
EXTENTS = {1: st.integers(1, 80), 2: st.integers(1, 30), 3: st.integers(1, 9)}


@pytest.fixture(autouse=True)
def _guard_the_runtimes_buffers(monkeypatch):
    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")


def check(data, target, model, draw_inputs):
    """Compiles at one drawn size, and calls at that and two more, which eager may reject."""
    torch.manual_seed(0)
    calls = [draw_inputs() for _ in range(3)]
    note(f"{model} on {[[(list(x.shape), x.stride()) for x in call] for call in calls]}")
    assume(observe(model, calls[0]).error is None)
    guarded = [[against_guard_page(x, at_end=at_end) for x in call] for call in calls for at_end in (True, False)]
    threads = data.draw(st.integers(1, 3), label="threads")
    assert_same_as_eager(model, *guarded, target=target, threads=threads, mismatch=within_share_of_largest(1e-4))


def per_axis(data, rank, values):
    """Often equal on all axes, as in real networks, because those have kernels of their own."""
    return data.draw(values.map(lambda value: (value,) * rank) | st.tuples(*[values] * rank))


def images(data, channels, rank):
    channels_last, has_nan = data.draw(st.booleans()), data.draw(st.sampled_from([False, False, False, True]))

    def draw():
        x = torch.randn(data.draw(BATCHES), channels, *(data.draw(EXTENTS[rank]) for _ in range(rank)))
        if has_nan:
            x.view(-1)[torch.randint(x.numel(), ())] = math.nan
        return (x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x,)

    return draw


def channels_and_groups(data):
    dense = st.tuples(WIDTHS, WIDTHS, st.just(1))
    depthwise = st.builds(lambda groups, times: (groups, groups * times, groups), WIDTHS, st.integers(1, 2))
    few = st.sampled_from([1, 2, 3, 4, 8, 17])
    grouped = st.builds(lambda ins, outs, groups: (ins * groups, outs * groups, groups), few, few, st.integers(2, 5))
    return data.draw(dense | depthwise | grouped)


def seeded(layer, *args, **kwargs):
    torch.manual_seed(0)
    return layer(*args, **kwargs)


@fewer_examples
@given(data=st.data())
def test_convolution(target, data):
    rank = data.draw(RANKS)
    inputs, outputs, groups = channels_and_groups(data)
    layer = seeded(
        getattr(nn, f"Conv{rank}d"),
        inputs,
        outputs,
        kernel_size=per_axis(data, rank, st.sampled_from([3, 1, 2] if rank == 3 else [3, 1, 2, 4, 5, 7])),
        stride=per_axis(data, rank, st.sampled_from([1, 1, 2, 3])),
        padding=per_axis(data, rank, st.integers(0, 3)),
        dilation=per_axis(data, rank, st.sampled_from([1, 1, 1, 2, 3])),
        groups=groups,
        bias=data.draw(st.booleans()),
    )
    # oneDNN can crash where the windows hold only padding, which takes gaps between them. Eager's own kernels do not.
    has_gaps = layer.padding[-1] and (layer.dilation[-1] > 1 or layer.stride[-1] > layer.kernel_size[-1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "enabled", not has_gaps)
        check(data, target, layer, images(data, inputs, rank))


@fewer_examples
@given(data=st.data())
def test_chain_of_convolutions(target, data):
    outer, inner = data.draw(WIDTHS), data.draw(WIDTHS)
    kernel, stride = data.draw(st.sampled_from([3, 5])), data.draw(st.integers(1, 2))
    groups = data.draw(st.sampled_from([1, inner]))
    chain = nn.Sequential(
        seeded(nn.Conv2d, outer, inner, 1),
        nn.SiLU(),
        nn.Conv2d(inner, inner, kernel, stride, padding=kernel // 2, groups=groups),
        nn.ReLU(),
        nn.Conv2d(inner, outer, 1),
    )
    check(data, target, chain, images(data, outer, 2))


@fewer_examples
@given(data=st.data())
def test_transposed_convolution(target, data):
    rank = data.draw(RANKS)
    inputs, outputs, groups = channels_and_groups(data)
    stride = per_axis(data, rank, st.integers(1, 3))
    layer = seeded(
        getattr(nn, f"ConvTranspose{rank}d"),
        inputs,
        outputs,
        kernel_size=per_axis(data, rank, st.integers(1, 4)),
        stride=stride,
        padding=per_axis(data, rank, st.integers(0, 2)),
        output_padding=tuple(data.draw(st.integers(0, step - 1)) for step in stride),
        dilation=per_axis(data, rank, st.sampled_from([1, 1, 2])),
        groups=groups,
        bias=data.draw(st.booleans()),
    )
    check(data, target, layer, images(data, inputs, rank))


@fewer_examples
@given(data=st.data())
def test_pooling(target, data):
    rank, kind = data.draw(RANKS), data.draw(st.sampled_from(["max", "avg", "adaptive_max", "adaptive_avg"]))
    window = per_axis(data, rank, st.integers(1, 5))
    options = {"output_size": window}
    if kind in ("max", "avg"):
        options = {
            "kernel_size": window,
            "stride": per_axis(data, rank, st.integers(1, 3)),
            "padding": tuple(data.draw(st.integers(0, size // 2)) for size in window),
            "ceil_mode": data.draw(st.booleans()),
        }
    if kind == "max":
        options["dilation"] = per_axis(data, rank, st.sampled_from([1, 1, 2]))
    if kind == "avg":
        options["count_include_pad"] = data.draw(st.booleans())
    pool = functools.partial(getattr(functional, f"{kind}_pool{rank}d"), **options)
    check(data, target, pool, images(data, data.draw(WIDTHS), rank))


@fewer_examples
@given(data=st.data())
def test_linear(target, data):
    inputs, leading = data.draw(WIDTHS | st.integers(1, 1100)), data.draw(st.integers(0, 2))
    layer = seeded(nn.Linear, inputs, data.draw(WIDTHS | st.integers(1, 300)), bias=data.draw(st.booleans()))
    check(data, target, layer, lambda: (torch.randn(*(data.draw(LENGTHS) for _ in range(leading)), inputs),))


@fewer_examples
@given(data=st.data())
def test_matmul(target, data):
    batched, transposed = (data.draw(st.tuples(st.booleans(), st.booleans())) for _ in range(2))

    def draw():
        batch, rows, depth, columns = data.draw(st.tuples(BATCHES, LENGTHS, st.integers(0, 300), LENGTHS))
        shapes = [[batch] * batched[0] + [rows, depth], [batch] * batched[1] + [depth, columns]]
        matrices = map(torch.randn, shapes)
        return [x.mT.contiguous().mT if flag else x for x, flag in zip(matrices, transposed, strict=True)]

    check(data, target, lambda left, right: left @ right, draw)


@fewer_examples
@given(data=st.data())
def test_attention(target, data):
    heads, depth = data.draw(st.integers(1, 3)), data.draw(WIDTHS)
    value_depth = data.draw(st.just(depth) | WIDTHS)
    masking = data.draw(st.sampled_from(["none", "causal", "padding", "bool", "float"]))

    def attend(*inputs):
        return functional.scaled_dot_product_attention(*inputs, is_causal=masking == "causal")

    def draw():
        batch, queries, keys = data.draw(st.tuples(BATCHES, LENGTHS, st.integers(1, 200) | st.integers(380, 600)))
        sizes = [(queries, depth), (keys, depth), (keys, value_depth)]
        inputs = [torch.randn(batch, length, heads, width).transpose(1, 2) for length, width in sizes]
        masks = {
            "padding": torch.rand(batch, 1, 1, keys) < 0.7,
            "bool": torch.rand(queries, keys) < 0.5,
            "float": torch.randn(batch, heads, queries, keys),
        }
        return [*inputs, masks[masking]] if masking in masks else inputs

    note(f"masking: {masking}")
    check(data, target, attend, draw)


@fewer_examples
@given(data=st.data())
def test_transposition(target, data):
    order = data.draw(st.permutations(range(3)))
    shapes = st.tuples(*[st.integers(1, 3) | st.integers(15, 40)] * 3)

    def model(x, y):
        return x.permute(order).contiguous(), (x * y).permute(order).contiguous().relu()

    def draw():
        shape = data.draw(shapes)
        return torch.randn(shape), torch.randn(shape[-1])

    check(data, target, model, draw)


@fewer_examples
@given(data=st.data())
def test_recurrent_layer(target, data):
    layer = data.draw(st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]))
    model = layer(5, data.draw(WIDTHS), bidirectional=data.draw(st.booleans()))
    check(data, target, model, lambda: (torch.randn(data.draw(st.integers(1, 4)), data.draw(st.integers(1, 20)), 5),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8])
def test_loads_that_pick_from_a_window_stay_inside_it(target, dtype):
    def model(x):
        return x[:, ::2] + 1, x.flip(1) + 1, x.repeat_interleave(2, 1) + 1, functional.pad(x[:, ::2], (0, 0, 1, 1)) + 1

    tensors = [torch.randint(99, (2, n)).to(dtype) for n in (63, 1, 15, 16, 31, 32, 95)]
    calls = [(against_guard_page(x, at_end=at_end),) for x in tensors for at_end in (True, False)]
    assert_same_as_eager(model, *calls, target=target, variants=1)
