"""An operator on a weight that only PyTorch can read falls back alone."""

import pytest
import torch
from torch import nn

import samewise
from sameness import assert_same_as_eager

pytestmark = pytest.mark.filterwarnings("ignore::samewise.FallbackWarning", "ignore:.*(quantiz|Sparse|torch.jit)")


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_product_with_a_sparse_weight(layout):
    model = nn.Linear(3, 2)
    model.edges = torch.randn(4, 4).relu().to_sparse(layout=layout)

    def function(x):
        return (model.edges @ model(x)).relu() / model.edges.shape[0]

    def replace(_):
        model.edges = torch.eye(4).to_sparse(layout=layout)

    x = (torch.randn(4, 3),)
    calls = x, (torch.randn(5, 3),), lambda _: model.edges.mul_(2), x, replace, x
    fast = assert_same_as_eager(function, *calls, fallback=True)
    assert {each.what for each in fast.fallbacks} == {"sparse_or_quantized.matmul.default"}


def test_a_view_of_a_sparse_weight_is_not_taken_for_a_copy():
    edges = torch.eye(2).to_sparse()
    fast = samewise.compile(lambda x: edges.values().add_(x), (torch.ones(2),))
    assert fast(torch.ones(2)).tolist() == edges.values().tolist() == [2, 2]


@pytest.mark.parametrize("convert", [lambda model: model, torch.jit.script])
def test_dynamically_quantized_layers(convert):
    model = convert(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 4), nn.GELU()), {nn.Linear}))
    calls = (torch.randn(2, 3),), (torch.randn(5, 3),)
    fast = assert_same_as_eager(model, *calls, fallback=True, variants=1, reference=model)
    assert [each.what for each in fast.fallbacks] == ["quantized.linear_dynamic.default"]
