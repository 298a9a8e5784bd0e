import math

import pytest
import torch
from torch import special

import samewise
from sameness import assert_same_as_eager

_POSITIVE = torch.tensor([0, 1e-10, 0.1, 0.9, 0.999, 1, 2, 2.01, 3.3, 7.9, 8.1, 26.5, 77.7, 720, math.inf], dtype=float)
POINTS = torch.cat([_POSITIVE, -_POSITIVE, torch.tensor([math.nan])])


@pytest.mark.parametrize(
    "name", ["erfinv", "ndtri", "erfcx", "log_ndtr", "digamma", "i0", "i1e", "modified_bessel_k0", "modified_bessel_k1"]
)
def test_every_piece_of_a_function_in_float64(name):
    assert_same_as_eager(lambda x: getattr(special, name)(x), (POINTS,))


@pytest.mark.parametrize("name", ["bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1"])
def test_every_piece_of_a_function_in_float32(name):
    assert_same_as_eager(lambda x: getattr(special, name)(x), (POINTS.float(),))


def test_zeta_under_a_negative_offset():
    assert_same_as_eager(
        lambda s, q: special.zeta(s, q), (torch.tensor([[0.5], [1], [2], [2.5], [7]]).double(), POINTS)
    )


def test_incomplete_gamma_from_zero_to_infinity():
    points = _POSITIVE.float()
    assert_same_as_eager(lambda a, x: (torch.igamma(a, x), torch.igammac(a, x)), (points[:, None], points))


def test_the_degree_of_a_polynomial_is_data():
    x = torch.tensor([[-1.0], [-0.4], [0], [1], [1.5]], dtype=float)
    degrees = [torch.tensor(each) for each in ([0, 1, 2], [-1, 9, 30, 2000], [0])]
    assert_same_as_eager(
        lambda x, n: (special.legendre_polynomial_p(x, n), special.chebyshev_polynomial_v(x, n)),
        *[(x, n) for n in degrees],
        variants=1,
    )


def test_erfinv_keeps_its_digits_in_float32():
    steps = 2.0 ** -torch.linspace(0, 24, 500)
    x = torch.cat([steps, steps - 1, steps**4, torch.tensor([0, -1, 1.5, torch.nan])])
    ours = samewise.compile(torch.erfinv, (x,), fallback=False)(x)
    torch.testing.assert_close(ours, x.double().erfinv().float(), rtol=6e-7, atol=0, equal_nan=True)
