import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samewise


def explained(model, *example):
    (variant,) = samewise.compile(model, example).explain().variants
    return variant


def test_accepted_sizes_are_ranges_and_results_are_formulas():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 8, 3, 2)).eval()
    variant = explained(model, torch.randn(1, 3, 16, 16))
    assert variant.inputs[0].shape == ("any", "3", ">= 5", ">= 5")
    assert variant.checks == ()
    x = torch.randn(2, 3, 21, 10)
    assert tuple(eval(size, {"input": x}) for size in variant.outputs[0].shape) == model(x).shape
    assert ("0", "1") in variant.fused


def test_an_upper_bound_is_shown():
    table = torch.randn(512)
    assert explained(lambda x: x + table.narrow(0, 0, len(x)), torch.randn(4)).inputs[0].shape == ("0 to 512",)


def test_a_condition_that_is_no_range_is_shown_with_its_line():
    (check,) = explained(lambda x: F.pixel_unshuffle(x, 2)[..., 0], torch.randn(1, 1, 4, 4)).checks[:1]
    assert "% 2" in check.text
    assert "pixel_unshuffle" in check.origin.source


def test_each_variant_has_its_guards():
    def model(x):
        if x.shape[0] > 4:
            return x + 1
        return x.mul_(2)

    fast = samewise.compile(model, (torch.randn(8),))
    fast(torch.randn(2))
    long, short = fast.explain().variants
    assert [guard.text for guard in (*long.guards, *short.guards)] == ["x.shape[0] >= 5", "x.shape[0] <= 4"]
    assert long.guards[0].origin.source == "if x.shape[0] > 4:"
    assert (long.writes, short.writes) == ((), ("x",))
    assert "Variant 2 of 2" in str(fast.explain())


def test_fallbacks_and_checks_on_data_are_shown_and_all_is_json():
    def model(x, i):
        return torch.linalg.eigvalsh(x)[i], x.shape[0] // 2

    with pytest.warns(samewise.FallbackWarning):
        explanation = samewise.compile(model, (torch.eye(3), torch.tensor([1]))).explain()
    assert "eigvalsh runs in PyTorch" in str(explanation).replace(".default", "")
    assert "IndexError if" in str(explanation)
    data = json.loads(json.dumps(explanation.as_dict()))
    assert data["variants"][0]["outputs"][1]["formula"] == "x.shape[0] // 2"


@pytest.mark.parametrize("options", [{}, {"recompute_scale_factor": True}, {"mode": "area"}, {"mode": "linear"}])
def test_a_resize_is_pointed_out_only_where_floor_and_round_differ(options):
    def model(x):
        return F.interpolate(x, scale_factor=2.3, **options)

    (remark,) = explained(model, torch.randn(1, 1, 6)).resizes
    assert "(1, 1, 13)" in remark.text and "(1, 1, 14)" in remark.text
    assert explained(model, torch.randn(1, 1, 4)).resizes == ()
