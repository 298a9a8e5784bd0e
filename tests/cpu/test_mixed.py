"""The kernel of the mixed formats: with emulated tiles and dots, and with the real ones where this machine has them."""

import dataclasses
import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional

import samewise
from lowering_all import Layers, kernels_in, like, lowered_to, relative_error, target_with
from sameness import assert_same_as_eager
from samewise.codegen import dots, extensions, llvm
from samewise.codegen.extensions import trial_text, with_checked_dots, with_extensions
from samewise.codegen.targets import EXTENDED, TARGETS, runnable_targets
from samewise.ir.formats import FORMATS, Rounding
from samewise.ir.mixed import MixedProduct
from samewise.precision import ladder

# About twice what one layer of Gaussian weights gets.
ERRORS = {"split bfloat16": 1e-5, "bfloat16": 5e-3, "full int8": 2e-2}
HOST = TARGETS[runnable_targets()[0]]
AMX = like("avx512-amx")


def mixed_products(fast):
    ((variant,),) = fast._model._variants.values()
    return [node for node in variant.program.executable.graph.nodes if isinstance(node, MixedProduct)]


def layers_are_within_the_error_of(name):
    model = Layers()
    fast = samewise.compile(model, (torch.randn(1, 3, 9, 11),), fallback=False)
    for shape in [(1, 3, 1, 1), (3, 3, 14, 23), (0, 3, 5, 5)]:
        x = torch.randn(shape)
        for ours, theirs in zip(fast(x), model(x), strict=True):
            assert ours.shape == theirs.shape
            assert not x.numel() or relative_error(ours, theirs) < ERRORS[name]
    return fast


@pytest.mark.parametrize(
    ("name", "target"),
    [("split bfloat16", "avx512-amx"), ("full int8", "avx512-amx"), ("bfloat16", "neon-bf16")],
)
def test_each_layer_is_within_the_error_of_its_format(name, target, monkeypatch):
    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")
    with lowered_to(name, **like(target)):
        assert len(mixed_products(layers_are_within_the_error_of(name))) == 6


@pytest.mark.parametrize("name", ERRORS)
def test_this_machine_runs_the_format_or_a_finer_one(name):
    model, x = nn.Linear(600, 33, bias=False), torch.randn(9, 600)
    with lowered_to(name):
        if with_checked_dots(with_extensions(HOST)).runs(FORMATS[name]):
            assert len(mixed_products(layers_are_within_the_error_of(name))) == 6
        else:
            assert relative_error(samewise.compile(model, (x,))(x), model(x)) < ERRORS[name] / 3


@pytest.mark.parametrize("target", ["avx512-amx", "avx512-bf16"])
def test_a_band_gives_the_sums_of_rounded_operands_at_every_size(target, monkeypatch):
    class Windows(nn.Module):
        def __init__(self):
            super().__init__()
            self.square, self.tall = nn.Conv2d(30, 20, 3, padding=1), nn.Conv2d(30, 9, (4, 2), padding=(3, 1))
            self.line = nn.Conv1d(30, 8, 5, padding=2)

        def forward(self, x):
            return self.square(x).relu(), self.tall(x), self.line(x.flatten(2))

    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")
    model = Windows().bfloat16().float()
    with lowered_to("bfloat16", **like(target)):
        fast = samewise.compile(model, (torch.randn(1, 30, 40, 40),), threads=3, fallback=False)
        for images, *size in [(1, 1, 1), (70, 1, 1), (5, 7, 7), (2, 40, 1), (1, 2, 1300), (2, 31, 29)]:
            x = torch.randn(images, 30, *size)
            torch.testing.assert_close(fast(x), model(x.bfloat16().float()), rtol=0, atol=2e-5)
    assert all(node.band for node in mixed_products(fast))


@pytest.mark.parametrize("name", ["split bfloat16", "full int8"])
def test_a_result_depends_on_no_other_image_or_thread_and_has_eagers_nan_and_infinity(name):
    model, x = nn.Conv2d(64, 40, 3, padding=1), torch.randn(3, 64, 9, 13)
    with lowered_to(name, **AMX):
        alone = samewise.compile(model, (x,), threads=1)(x[:1])
        fast = samewise.compile(model, (x,), threads=7, fallback=False)
        # The last of these would round to infinity.
        for value in (1e12, math.nan, math.inf, 3.4e38):
            x[1, 2, 0, 0] = value
            got, expected = fast(x), model(x)
            assert torch.equal(got.isnan(), expected.isnan()) and torch.equal(got.isposinf(), expected.isposinf())
            assert value > 1e19 or torch.equal(got[:1], alone)


def test_every_dot_gives_the_same_sums_of_full_int8_and_none_overflows():
    model, x = nn.Linear(1100, 21, bias=False), torch.cat([torch.randn(33, 1100), torch.ones(1, 1100)])
    model.weight.data[:2] = torch.tensor([[1], [-1e-25]])
    results = []
    for target in ("avx512-amx", "avx2-vnni", "neon-dot"):
        with lowered_to("full int8", **like(target)):
            results.append(samewise.compile(model, (x,))(x))
    assert all(torch.equal(results[0], each) for each in results)
    torch.testing.assert_close(results[0][-1, :2], model(x)[-1, :2], rtol=1e-5, atol=0)


def test_the_bias_makes_up_for_the_rounding_of_weights_where_inputs_have_an_offset():
    model = nn.Linear(256, 256, bias=False)
    *samples, (x,) = [((torch.randn(64, 256) + 30).bfloat16().float(),) for _ in range(5)]
    with target_with(**like("neon-bf16")), pytest.MonkeyPatch.context() as patch:
        patch.setattr(ladder, "ROUNDINGS", [Rounding(FORMATS["bfloat16"])])
        fast = samewise.compile(model, samples[0], tolerance=0.01, calibration=samples)
        assert 1e-5 < relative_error(fast(x), model(x)) < 2e-4


def test_attention_on_tiles_is_within_its_error_and_has_eagers_nan_and_infinity(monkeypatch):
    def attention(q, k, v, mask):
        return functional.scaled_dot_product_attention(q, k, v, mask)

    def causal(x):
        q, k, v = (each.transpose(1, 2) for each in x.unflatten(2, (8, 64)).split([4, 2, 2], 2))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def operands(rows, keys, depth=40, channels=24):
        shapes = (rows, depth), (keys, depth), (keys, channels)
        return *(torch.randn(2, 2, *shape) for shape in shapes), torch.rand(2, 1, rows, keys) < 0.8

    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")
    with lowered_to("bfloat16", **AMX):
        fast = samewise.compile(attention, operands(9, 11), fallback=False, threads=3)
        for sizes in [(300, 203), (5, 3, 3, 70), (33, 97, 67, 5)]:
            x = operands(*sizes)
            assert 1e-4 < relative_error(fast(*x), attention(*x)) < 6e-3
        for which, value in [(0, math.nan), (1, -math.inf), (2, math.nan), (2, math.inf), (2, 3.4e38)]:
            x = operands(9, 11)
            x[which][1, 0, 3, 2] = value
            got, expected = fast(*x), attention(*x)
            assert torch.equal(got.isnan(), expected.isnan()) and torch.equal(got.isinf(), expected.isinf())
        fast = samewise.compile(causal, (x := torch.randn(2, 150, 512),), fallback=False)
        assert 1e-4 < relative_error(fast(x), causal(x)) < 6e-3
        assert torch.equal(fast(x[1:, :50].clone()), fast(x)[1:, :, :50])
    *_, kernel = kernels_in(causal, x, "bfloat16", target := EXTENDED["avx512-amx"])
    assert all(name in llvm.assembly(kernel.text, target) for name in ("tdpbf16ps", "tilerelease"))


@pytest.mark.parametrize("changes", [AMX, {}], ids=["amx", "host"])
def test_a_model_in_bfloat16_takes_the_dots_with_no_tolerance(changes):
    model, x = nn.Linear(900, 37).bfloat16(), torch.randn(20, 900).bfloat16()
    special = x.clone()
    special[0, 0], special[1, 899], special[2, 5] = math.inf, math.nan, 1e30
    with target_with(**changes):
        fast = assert_same_as_eager(model, (x,), (x[:1],), (special,), variants=1)
        assert_same_as_eager(nn.Conv2d(40, 20, 3, 2, 1).bfloat16(), (torch.randn(1, 40, 9, 9).bfloat16(),))
        assert not mixed_products(assert_same_as_eager(nn.Linear(900, 37), (x.float(),)))
    if changes:
        (product,) = mixed_products(fast)
        assert product.overflow is None and product.left.dtype is dots.BFLOAT16


def test_each_tolerance_takes_its_own_format_with_amx():
    model, samples = nn.Linear(256, 512), [(torch.randn(64, 256),) for _ in range(4)]
    with target_with(**AMX):
        for tolerance, name in zip((2e-5, 6e-3, 0.05), ERRORS, strict=True):
            report = samewise.compile(model, samples[0], tolerance=tolerance, calibration=samples).precision
            assert [layer.format for layer in report.layers] == [name]


@pytest.mark.parametrize(
    ("target", "name"),
    [*(("avx512-amx", name) for name in ERRORS), ("avx512-bf16", "bfloat16"), ("neon-bf16", "bfloat16")],
)
def test_each_target_gets_code_with_its_own_instructions(target, name):
    target = EXTENDED[target]
    *_, kernel = kernels_in(nn.Linear(40, 40), torch.randn(9, 40), name, target)
    dot, assembly = target.dot_for(FORMATS[name]), llvm.assembly(kernel.text, target)
    assert dot.name in assembly and "__trunc" not in assembly
    configuring = ["sttilecfg", "ldtilecfg", "tilerelease", "ldtilecfg"] if dot.rows > 1 else []
    assert sorted(re.findall(r"\w+tilecfg|tilerelease", assembly)) == sorted(configuring)
    assert dot.name in llvm.assembly(trial_text(dot, target), target)


def test_each_dot_that_this_machine_has_passes_its_trial():
    target = with_extensions(HOST)
    allowed = [dot for dot in target.dots if dot.rows == 1 or extensions._may_use_tiles()]
    assert list(with_checked_dots(target).dots) == allowed


def test_a_process_that_is_refused_tiles_keeps_its_other_dots(monkeypatch):
    monkeypatch.setattr(extensions, "_may_use_tiles", lambda: False)
    target = dataclasses.replace(HOST, name="refused", dots=(*HOST.dots, dots.TDPBF16PS, dots.TDPBSSD))
    assert with_checked_dots(target).dots == HOST.dots
