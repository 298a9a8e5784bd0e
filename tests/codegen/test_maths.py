"""The polynomials, against float64, over the whole range of float32."""

import math

import pytest
import torch

import samewise
from samewise.codegen.targets import runnable_targets

UNITS = {
    **dict.fromkeys(["exp", "log", "tanh", "erf", "sin", "cos", "exp2", "expm1", "log2", "log10", "log1p"], 3),
    **dict.fromkeys(["atanh", "atan", "asin", "acos"], 3),
    **dict.fromkeys(["tan", "erfc"], 5),
    "lgamma": 1,
}


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("name", UNITS)
def test_error_is_a_few_units_in_the_last_place(name, target):
    function = getattr(torch, name)
    every_exponent = torch.arange(-(2**31), 2**31, 9973).int().view(torch.float32)
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 88.72, 88.73, -87.4, -103.9, 1e-45, 1, -1])
    x = torch.cat([every_exponent, torch.linspace(-5, 5, 200_001), special])
    got, exact = samewise.compile(function, (x[:9],), fallback=False, target=target)(x), function(x.double())
    rounded = exact.float()
    finite = rounded.isfinite()
    torch.testing.assert_close(got[~finite], rounded[~finite], equal_nan=True)
    unit = torch.nextafter(rounded.abs(), torch.tensor(math.inf)).double() - rounded.abs().double()
    assert ((got.double() - exact).abs() / unit)[finite].max() < UNITS[name]
    assert torch.equal(got.signbit()[finite], rounded.signbit()[finite])


@pytest.mark.parametrize("target", runnable_targets())
def test_an_angle_is_good_to_a_few_roundings(target):
    ends = torch.tensor([0.0, 1e-30, 1.0, 3e38, math.inf, math.nan])
    y, x = torch.cat([torch.cartesian_prod(*[torch.cat([ends, -ends])] * 2), torch.randn(200_000, 2)]).T.contiguous()
    got, exact = (
        samewise.compile(torch.atan2, (y, x), fallback=False, target=target)(y, x),
        y.double().atan2(x.double()),
    )
    torch.testing.assert_close(got.double(), exact, rtol=3e-7, atol=1e-44, equal_nan=True)
    assert torch.equal(got.signbit()[~exact.isnan()], exact.signbit()[~exact.isnan()])


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("name", ["exp", "expm1", "tanh", "log", "log1p", "sin", "cos", "tan"])
def test_float64_is_within_a_few_roundings_of_eager(name, target):
    function = getattr(torch, name)
    every_exponent = (torch.arange(-(2**17), 2**17) * (2**46 - 9973)).view(torch.float64)
    special = [0.0, -0.0, math.inf, -math.inf, math.nan, 709.78, 709.79, -708.5, -745.1, -745.2, 5e-324, 1, -1]
    x = torch.cat([torch.tensor(special, dtype=torch.float64), every_exponent, torch.randn(200_000).double() * 3])
    got, expected = samewise.compile(function, (x[:9],), fallback=False, target=target)(x), function(x)
    torch.testing.assert_close(got, expected, rtol=3 * 2.0**-52, atol=5e-324, equal_nan=True)
    assert torch.equal(got.signbit()[~got.isnan()], expected.signbit()[~got.isnan()])


def test_powers_of_a_base_have_whole_logarithms_and_are_exact():
    def model(twos, tens):
        return twos.exp2(), twos.exp2().log2(), tens.log10()

    example = torch.arange(-149.0, 128), (10.0 ** torch.arange(11.0).double()).float().repeat(3)
    assert all(map(torch.equal, samewise.compile(model, example, fallback=False)(*example), model(*example)))


@pytest.mark.parametrize("target", runnable_targets())
def test_remainders_are_exact_and_hypotenuses_good_to_a_rounding(target):
    ends = torch.tensor([0.0, 1e-45, 0.1, 1.0, 3.0, 3e38, math.inf, math.nan])
    spread = torch.randn(100_000, 2) * torch.randn(100_000, 2).mul(3).exp()
    a, b = torch.cat([torch.cartesian_prod(*[torch.cat([ends, -ends])] * 2), spread]).T.contiguous()
    rest, length = samewise.compile(lambda a, b: (a.fmod(b), a.hypot(b)), (a, b), fallback=False, target=target)(a, b)
    exact = a.double().fmod(b.double()).float()
    torch.testing.assert_close(rest, exact, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(length, a.double().hypot(b.double()).float(), rtol=2e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", runnable_targets())
def test_powers_are_good_to_a_rounding_and_exact_where_they_can_be(target):
    ends = torch.tensor([0.0, 1e-45, 0.5, 1.0, 2.0, 3.0, 10.0, 2.0**24 + 2, 3e38, math.inf, math.nan])
    spread = torch.randn(100_000, 2) * torch.randn(100_000, 2).exp()
    a, b = torch.cat([torch.cartesian_prod(*[torch.cat([ends, -ends])] * 2), spread]).T.contiguous()
    got, exact = samewise.compile(torch.pow, (a, b), fallback=False, target=target)(a, b), a.double() ** b.double()
    torch.testing.assert_close(got, exact.float(), rtol=1.2e-7, atol=0, equal_nan=True)
    is_held = exact == exact.float()
    assert torch.equal(got[is_held].view(torch.int32), exact[is_held].float().view(torch.int32))


def test_gelu_is_good_to_the_rounding_of_its_argument():
    x = torch.cat([torch.linspace(-9, 9, 400_001), torch.tensor([-1e30, -1e-20, 1e-20, 1e30])])
    got = samewise.compile(torch.nn.functional.gelu, (x[:9],), fallback=False)(x)
    assert ((got - torch.nn.functional.gelu(x.double())).abs() <= 3e-7 * x.abs()).all()


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("function", [torch.sigmoid, torch.nn.functional.silu], ids=lambda each: each.__name__)
def test_logistic_functions_are_good_to_a_few_roundings(function, target):
    x = torch.linspace(-86, 100, 400_001)
    compiled = samewise.compile(function, (x[:9],), fallback=False, target=target)
    torch.testing.assert_close(compiled(x).double(), function(x.double()), rtol=3e-7, atol=0)
    ends = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -88.72, -88.73, -1e30, 1e30])
    torch.testing.assert_close(compiled(ends), function(ends), rtol=1e-5, atol=0, equal_nan=True)
