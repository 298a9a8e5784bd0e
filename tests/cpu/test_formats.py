"""The kernels of each lower format, with real and emulated dots, and those of 16-bit weights."""

import dataclasses
import math

import pytest
import torch
from torch import nn

import samewise
from inspecting import kernels_of, program_of
from lowering_all import Layers, kernels_in, lowered_to, relative_error
from sameness import assert_same_as_eager
from samewise.codegen import dots, llvm
from samewise.codegen.extensions import agrees_with_emulation, trial_text, with_checked_dots
from samewise.codegen.targets import EXTENDED, TARGETS, runnable_targets
from samewise.ir.formats import FORMATS
from samewise.ir.tiled import Product

HOST = TARGETS[runnable_targets()[0]]
# About twice what one layer of Gaussian weights gets.
ERRORS = {"int16": 2e-3, "int8 weights": 1.3e-2, "int8": 5e-2, "coarse int8": 8e-2, "int4 weights": 2e-1}


@pytest.mark.parametrize("name", ERRORS)
def test_each_layer_is_within_the_error_of_its_format(name):
    model = Layers()
    with lowered_to(name):
        fast = samewise.compile(model, (torch.randn(1, 3, 9, 11),), fallback=False)
        for shape in [(1, 3, 1, 1), (3, 3, 14, 23), (0, 3, 5, 5)]:
            x = torch.randn(shape)
            for ours, theirs in zip(fast(x), model(x), strict=True):
                assert ours.shape == theirs.shape
                assert not x.numel() or 1e-5 < relative_error(ours, theirs) < ERRORS[name]


@pytest.mark.parametrize("name", ["int16", "int8", "int4 weights"])
def test_the_tiles_of_avx512_give_the_same_on_many_threads(name, monkeypatch):
    model = nn.Sequential(nn.Conv2d(24, 64, 3, padding=1), nn.Conv2d(64, 70, 1))
    x, emulated = torch.randn(3, 24, 17, 13), tuple(dot.emulated for dot in TARGETS["avx512"].dots)
    with lowered_to(name):
        expected = samewise.compile(model, (x,), threads=1)(x)
    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")
    with lowered_to(name, lanes=16, registers=32, dots=emulated):
        fast = samewise.compile(model, (x,), threads=7)
        assert relative_error(fast(x), expected) < 0.2 * relative_error(expected, model(x))
        assert torch.equal(fast(x[1:2]), fast(x)[1:2])


@pytest.mark.parametrize("name", ["int16", "int8", "int8 weights"])
def test_every_dot_gives_the_same_sums(name):
    model, x = nn.Linear(700, 21, bias=False), torch.randn(45, 700)
    x[:20, 3], x[20:30, 4] = 1e6, -1e6
    results = []
    pairs = [(dots.PMADDWD, dots.PMADDUBSW), (dots.DPWSSD, dots.DPBUSD), (dots.DPWSSD, dots.SDOT)]
    for pair in pairs:
        with lowered_to(name, lanes=8, registers=16, dots=tuple(dot.emulated for dot in pair)):
            results.append(samewise.compile(model, (x,))(x))
    assert all(torch.equal(results[0], each) for each in results)
    with lowered_to(name, dots=()):
        assert relative_error(samewise.compile(model, (x,))(x), results[0]) < 1e-6


@pytest.mark.parametrize("name", ERRORS)
def test_sums_do_not_overflow_where_rows_are_parallel_to_weights(name):
    rows = torch.stack([torch.ones(640), -torch.ones(640), torch.randn(640), torch.randn(640).sign()])
    spikes = torch.zeros(4, 640)
    spikes[0, 0], spikes[1, :2], spikes[2, :4], spikes[3, 126:130] = 1, 1, -1, 1
    x = torch.cat([rows, spikes])
    model = nn.Linear(640, 16, bias=False)
    model.weight.data = torch.cat([x, x * 1e-25])
    with lowered_to(name):
        got, expected = samewise.compile(model, (x,))(x).double(), model(x).double()
    bound = x.double().norm(dim=1)[:, None] * model.weight.double().norm(dim=1)
    assert ((got - expected).abs() <= ERRORS[name] * 0.5 * bound).all()


@pytest.mark.parametrize("name", ["int16", "int8"])
def test_nan_and_infinity_come_out_as_in_eager_and_other_images_are_untouched(name):
    model, x = nn.Conv2d(16, 16, 3, 2, 1), torch.randn(2, 16, 9, 9)
    model.weight.data[3] *= torch.rand(16, 3, 3) ** 20
    with lowered_to(name):
        fast = samewise.compile(model, (x,), fallback=False)
        alone = fast(x[:1])
        for value in (math.inf, math.nan, 1e12):
            x[1, 2, 3, 3] = value
            got, expected = fast(x), model(x)
            assert torch.equal(got.isnan(), expected.isnan()) and torch.equal(got.isposinf(), expected.isposinf())
            assert value == math.inf or torch.equal(got[:1], alone)


@pytest.mark.parametrize("target", [*TARGETS, "avx512-vnni", "avx2-vnni", "neon-dot"])
def test_each_target_gets_code_with_its_own_dots(target):
    target = (TARGETS | EXTENDED)[target]
    for name in ("int16", "int8", "int4 weights"):
        (kernel,) = kernels_in(nn.Linear(40, 40), torch.randn(9, 40), name, target)
        dot, assembly = target.dot_for(FORMATS[name]), llvm.assembly(kernel.text, target)
        assert dot is dots.FMA or dot.name in assembly
        assert dot is not dots.DPWSSD or dots.PMADDWD.name not in assembly
    assert all(llvm.object_code(trial_text(dot, target), target) for dot in target.dots)


def test_a_dot_that_differs_from_its_emulation_is_not_used():
    target = with_checked_dots(HOST)
    assert target.dots or HOST.name == "neon"
    for dot in target.dots:
        wrong = dataclasses.replace(dot, left=dots.INT8 if dot.left is dots.UINT8 else dots.UINT8)
        if dot.left.bits == 8:
            assert not agrees_with_emulation(wrong, target)
            others = tuple(each for each in target.dots if each is not dot)
            assert with_checked_dots(dataclasses.replace(target, name="other", dots=(wrong, *others))).dots == others


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_of_16_bits_stay_at_that_width(dtype):
    model = nn.Sequential(nn.Conv2d(8, 20, 3, 2), nn.Flatten(2), nn.Linear(9, 37)).to(dtype)
    x = torch.randn(2, 8, 7, 7, dtype=dtype)
    assert_same_as_eager(model[0], (x,), (x[:1, :, :5],))
    assert_same_as_eager(nn.Linear(900, 37).to(dtype), *((torch.randn(n, 900, dtype=dtype),) for n in (1, 3, 20)))
    assert_same_as_eager(nn.Conv2d(100, 20, 3, 2, 1).to(dtype), (torch.randn(1, 100, 9, 9, dtype=dtype),))
    program = program_of(model, x)
    program.build()
    products = [node for node in program.executable.graph.nodes if isinstance(node, Product)]
    assert [node.panels.dtype.itemsize for node in products] == [2, 2]


@pytest.mark.parametrize(("name", "side"), [("int8", 2), ("int8", 4), ("int8 weights", 4)])
def test_winograds_method_magnifies_the_error_of_8_bits_as_the_ladder_expects(name, side):
    model, x = nn.Conv2d(32, 32, 3, padding=1, bias=False), torch.randn(2, 32, 13, 18)
    with lowered_to(name, side):
        assert [each.kind for each in kernels_of(model, x, target=HOST.name, with_folded=False)].count("winograd") == 1
        error = relative_error(samewise.compile(model, (x,))(x), model(x))
    assert 0.1 < error / (ERRORS[name] * {2: 3, 4: 15}[side] ** 0.5) < 0.6
