"""Autocast's casts are part of a trace."""

from functools import partial

import pytest
import torch
from torch import nn

import samewise
from sameness import assert_same_as_eager


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        with torch.autocast("cpu"):
            low = self.low(x)
            with torch.autocast("cpu", enabled=False):
                return low, self.high(x)


def test_blocks_inside_a_model_give_eagers_dtypes():
    assert_same_as_eager(Mixed(), (torch.randn(2, 4),), (torch.randn(5, 4),), variants=1)


def test_each_state_of_autocast_around_a_call_has_its_variant():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    fast = samewise.compile(model, (x,), fallback=False)
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        with torch.autocast("cpu", dtype), torch.no_grad():
            expected = model(x)  # It leaves the cast weights in autocast's cache.
            torch.testing.assert_close(fast(x), expected)
    assert fast.variants == 3


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (
            partial(torch.einsum, "bij,bjk->bik"),
            [[(2, 3, 4), (2, 4, 5)], [(1, 1, 9), (1, 9, 1)], [(2, 3, 1), (2, 1, 2)]],
        ),
        (partial(torch.einsum, "...ij,kj"), [[(2, 3, 4), (5, 4)], [(2, 3, 4), (5, 1)], [(2, 3, 4), (5, 3)]]),
        (partial(torch.einsum, "ij,j,ik->k"), [[(3, 4), (4,), (3, 2)], [(3, 1), (1,), (3, 2)], [(1, 4), (4,), (1, 2)]]),
        (partial(torch.einsum, "iix,i->i"), [[(3, 3, 2), (3,)]]),
        (lambda a, b: torch.einsum("ij,jk", a.bfloat16(), b), [[(3, 4), (4, 2)], [(3, 1), (1, 2)]]),
        (partial(torch.tensordot, dims=1), [[(2, 3), (3, 4)], [(1, 3), (3, 1)], [(2, 1), (1, 2)], [(2, 3), (4, 2)]]),
        (torch.inner, [[(2, 3), (4, 3)], [(1, 3), (1, 3)]]),
        (lambda *matrices: torch.linalg.multi_dot(matrices), [[(2, 3), (3, 4), (4, 2)]]),
        (partial(torch.linalg.matrix_power, n=3), [[(2, 2)], [(3, 3)]]),
    ],
)
def test_products_have_the_casts_that_are_inside_them(function, calls):
    with torch.autocast("cpu"):
        assert_same_as_eager(function, *([torch.randn(shape) for shape in call] for call in calls))


def test_any_other_operator_with_casts_inside_falls_back_alone():
    model = nn.Sequential(nn.LayerNorm(3), nn.GRU(3, 4))
    with torch.autocast("cpu"), pytest.warns(samewise.FallbackWarning, match="gru"):
        fast = assert_same_as_eager(model, (torch.randn(5, 2, 3),), (torch.randn(3, 1, 3),), fallback=True, variants=1)
    assert [each.what for each in fast.fallbacks] == ["autocast_cpu_bfloat16.gru.input"]


def test_a_model_that_enters_autocast_saves(tmp_path):
    model, x = Mixed(), torch.randn(5, 4)
    assert samewise.compile(model, (torch.randn(2, 4),)).save(tmp_path / "m") == []
    torch.testing.assert_close(samewise.load(tmp_path / "m")(x), model(x))


def test_a_file_keeps_the_autocast_of_its_calls_and_refuses_another(tmp_path):
    layer, x = nn.Linear(4, 4), torch.randn(5, 4)

    def model(x):
        return layer(x) if len(x) > 3 else -layer(x)

    plain = samewise.compile(model, (x[:2],))
    with torch.autocast("cpu"):
        low, expected = samewise.compile(model, (x[:2],)), model(x)
        plain.save(tmp_path / "plain")
    assert str(low.save(tmp_path / "low")).endswith("It always computes as under autocast to bfloat16 on cpu.")
    plain, low = samewise.load(tmp_path / "plain"), samewise.load(tmp_path / "low")
    torch.testing.assert_close((plain(x), low(x)), (model(x), expected))
    with torch.autocast("cpu"):
        torch.testing.assert_close(low(x), expected)
    for loaded in (plain, low):
        with torch.autocast("cpu", torch.float16), pytest.raises(samewise.CompileError, match="called under autocast"):
            loaded(x)
