"""Products of one row with a large weight, and float32 weights that 16 bits hold exactly."""

import copy
import math

import pytest
import torch
from torch import nn

import samewise
from inspecting import program_of
from lowering_all import lowered_to, with_cache
from sameness import assert_same_as_eager
from samewise.ir.tiled import Product


class Gated(nn.Module):
    def __init__(self, inputs=811, outputs=221):
        super().__init__()
        self.layer = nn.Linear(inputs, outputs)

    def forward(self, x):
        return self.layer(x[..., 2::2]).tanh() * x[..., 1:2]


def kinds_that_run(fast, x):
    return {each.kind for each in fast.profile(x).kernels} - {"loops"}


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_one_row_has_a_kernel_of_its_own(threads):
    one, *others = (torch.randn(*rows, 1624) for rows in [(1, 1), (1, 2), (0, 1), (5, 3)])
    fast = assert_same_as_eager(Gated(), *((x,) for x in (one, *others, one * 2)), threads=threads, variants=1)
    assert [kinds_that_run(fast, x) for x in (one, others[0])] == [{"gemv"}, {"product"}]


@pytest.mark.parametrize("name", ["int16", "int8 weights", "int8", "int4 weights"])
def test_a_lower_format_gives_a_row_alone_what_it_gives_it_in_a_batch(name):
    x = torch.randn(3, 1624)
    with lowered_to(name):
        fast = samewise.compile(Gated(), (x[:1],), fallback=False)
        assert kinds_that_run(fast, x[:1]) == {"gemv"}
        assert torch.equal(torch.cat([fast(row[None]) for row in x]), fast(x))


def width_of(layer):
    program = program_of(layer, torch.randn(2, layer.in_features))
    (product,) = (node for node in program.executable.graph.nodes if isinstance(node, Product))
    return product.panels.dtype.value


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_are_halved_only_while_that_loses_nothing(dtype, monkeypatch):
    with_cache(monkeypatch, 1 << 20)
    layer, limits = nn.Linear(400, 400, bias=False).to(dtype).float(), torch.finfo(dtype)
    layer.weight.data[0, :3] = torch.tensor([limits.max, -limits.tiny * limits.eps, -0.0])
    assert width_of(layer) == str(dtype).removeprefix("torch.")
    fast, rows = samewise.compile(layer, (torch.randn(1, 400),), fallback=False), torch.eye(400)
    for last in (1.0, 1 + limits.eps / 2, limits.tiny * limits.eps / 2, 2.0**16, 0.5):
        with torch.no_grad():
            layer.weight[-1, -1] = last
        assert torch.equal(fast(rows), layer.weight.T)
        assert torch.equal(fast(rows[-1:]), layer.weight.T[-1:])
    other = copy.deepcopy(layer)
    other.weight.data[1, :2] = torch.tensor([math.nan, -math.inf])
    assert_same_as_eager(other, (rows[:1],), (rows[:9],))
