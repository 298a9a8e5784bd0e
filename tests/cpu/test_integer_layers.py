"""Attention and depthwise layers in the lower formats."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samewise
from lowering_all import kernels_in, lowered_to, relative_error
from samewise.codegen import dots, llvm
from samewise.codegen.extensions import with_extensions
from samewise.codegen.targets import EXTENDED, TARGETS, target_to_run
from samewise.ir.formats import FORMATS

ERRORS = {"int16": 5e-4, "int8": 5e-2}
WIDE_TILES = {"lanes": 16, "registers": 32, "dots": (dots.DPWSSD.emulated, dots.DPBUSD.emulated)}
NARROW_TILES = {"lanes": 4, "registers": 32, "dots": (dots.DPWSSD.emulated, dots.SDOT.emulated)}


def own_tiles(name):
    """This machine's, unless it has no dot for the format, and so would stay in float32."""
    return WIDE_TILES if with_extensions(target_to_run(None)).dot_for(FORMATS[name]) is dots.FMA else {}


def attention(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def operands(batch, rows, keys, depth=40, channels=24):
    q, k, v = (
        torch.randn(batch, 2, rows, depth),
        torch.randn(batch, 2, keys, depth),
        torch.randn(batch, 2, keys, channels),
    )
    return q, k, v, torch.rand(batch, 1, rows, keys) < 0.8


class Filters(nn.Module):
    def __init__(self):
        super().__init__()
        self.square = nn.Conv2d(21, 21, 7, 1, 3, groups=21)
        self.odd = nn.Conv2d(21, 21, (3, 6), (3, 2), (2, 4), (2, 1), groups=21)

    def forward(self, x):
        return self.square(x).relu(), self.odd(x)


@pytest.mark.parametrize("name", ERRORS)
def test_attention_is_within_its_error_and_a_masked_key_changes_nothing(name, monkeypatch):
    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")
    with lowered_to(name, **own_tiles(name)):
        fast = samewise.compile(attention, operands(2, 9, 11), fallback=False, threads=3)
        for sizes in [(2, 37, 203), (1, 5, 3), (3, 16, 97, 67, 5), (1, 20, 30, 600, 3)]:
            x = operands(*sizes)
            assert 1e-6 < relative_error(fast(*x), attention(*x)) < ERRORS[name]
        q, k, v, mask = operands(2, 21, 130)
        mask[..., 7], mask[..., 96:], mask[0, 0, 4] = False, False, False
        before = fast(q, k, v, mask)
        assert not before[0, :, 4].any() and torch.equal(fast(q[1:], k[1:], v[1:], mask[1:]), before[1:])
        assert torch.equal(fast(q, k[:, :, :96].clone(), v[:, :, :96].clone(), mask[..., :96].clone()), before)
        k[:, :, 7], v[:, :, 7], v[:, :, 100] = 1e9, -1e30, 1e9
        assert torch.equal(fast(q, k, v, mask), before)
        # Scores and values that are all alike make the largest sums.
        alike = [torch.ones_like(each) for each in (q, k, v, mask)]
        assert relative_error(fast(*alike), attention(*alike)) < 2 * ERRORS[name]
        for which, value in [(0, math.nan), (0, math.inf), (1, -math.inf), (1, math.nan), (2, math.nan), (2, math.inf)]:
            x = operands(2, 9, 11)
            x[which][1, 0, 3, 2] = value
            got, expected = fast(*x), attention(*x)
            assert torch.equal(got.isnan(), expected.isnan()) and torch.equal(got.isinf(), expected.isinf())


@pytest.mark.parametrize("name", ERRORS)
def test_causal_attention_on_shared_heads_is_the_same_with_every_dot(name):
    def causal(x):
        q, k, v = (each.transpose(1, 2) for each in x.unflatten(2, (8, 32)).split([4, 2, 2], 2))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    x, results = torch.randn(2, 150, 256), []
    for changes in (own_tiles(name), WIDE_TILES, NARROW_TILES):
        with lowered_to(name, **changes):
            fast = samewise.compile(causal, (x,), fallback=False)
            results.append(fast(x))
            assert torch.equal(fast(x[:, :50].clone()), results[-1][:, :, :50])
    error = relative_error(results[0], causal(x))
    assert 1e-6 < error < ERRORS[name] and all(relative_error(each, results[0]) < 0.2 * error for each in results)


@pytest.mark.parametrize("name", ERRORS)
def test_depthwise_layers_are_within_their_error_and_each_image_is_on_its_own(name, monkeypatch):
    model, x = Filters(), torch.randn(2, 21, 19, 37)
    model.square.weight.data[0], model.square.weight.data[1], x[0, 0] = 1, 0, 5
    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")
    with lowered_to(name, **WIDE_TILES):
        elsewhere = samewise.compile(model, (x,), threads=1)(x)
    with lowered_to(name, **own_tiles(name)):
        fast = samewise.compile(model, (x,), fallback=False, threads=3)
        assert all(map(torch.equal, fast(x), elsewhere))
        for each in (x, torch.randn(1, 21, 2, 3), torch.randn(1, 21, 1, 300), x[:0]):
            for ours, theirs in zip(fast(each), model(each), strict=True):
                assert ours.shape == theirs.shape
                assert not each.numel() or 1e-6 < relative_error(ours, theirs) < ERRORS[name]
        x[1, 2, 3, 3], x[1, 20, 18, 30] = math.nan, math.inf
        for ours, theirs, before in zip(fast(x), model(x), elsewhere, strict=True):
            assert torch.equal(ours.isnan(), theirs.isnan()) and torch.equal(ours.isinf(), theirs.isinf())
            assert relative_error(ours[1].nan_to_num(0, 0, 0), theirs[1].nan_to_num(0, 0, 0)) < ERRORS[name]
            assert torch.equal(ours[0], before[0])


@pytest.mark.parametrize("target", [TARGETS["neon"], *EXTENDED.values()], ids=lambda t: t.name)
def test_each_target_uses_its_own_dot_or_stays_in_float32(target):
    layer = nn.Conv2d(16, 16, 5, groups=16)
    kernels = kernels_in(lambda x: attention(y := layer(x), y, y, None), torch.randn(1, 16, 12, 12), "int8", target)
    lowered, dot = [each for each in kernels if each.kind.startswith("integer_")], target.dot_for(FORMATS["int8"])
    assert len(lowered) == (0 if dot is dots.FMA else 2)
    assert all(dot.name in llvm.assembly(each.text, target) for each in lowered)
