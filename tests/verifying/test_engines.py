"""Faults that other compilers really have, each found from the model and one good example. Run by `make engines`.

A release that mends its fault fails its test here.
"""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import samewise
from benchmark import workloads

pytestmark = pytest.mark.engines


def finding(kind, model, *example, engine):
    report = samewise.verify(model, example, engine=engine, scripts=None)
    found = [each for each in report.findings if each.kind == kind]
    assert found, str(report)
    return found[0]


def upsample(x):
    x = x.relu()
    x = F.interpolate(x, scale_factor=2.3)
    return x + 1


def test_onnxruntime_makes_50_times_2_3_into_115():
    found = finding("shape", upsample, torch.randn(1, 2, 6), engine="onnxruntime")
    assert found.shapes == {"x": (1, 1, 50)}
    assert "115" in found.message
    assert "interpolate" in found.origin.source


def test_onnxruntime_drops_a_fill_of_an_input():
    found = finding("lost write", lambda x: x.fill_(3), torch.randn(1, 3, 10, 10), engine="onnxruntime")
    assert "fill_" in found.origin.source


def test_openvino_returns_an_empty_transposed_convolution():
    model = nn.Sequential(nn.ConvTranspose1d(1, 1, kernel_size=2, padding=1), nn.Sigmoid()).eval()
    found = finding("missing error", model, torch.randn(1, 1, 4), engine="openvino")
    assert (found.shapes, found.origin.layer) == ({"input": (1, 1, 1)}, "0")


def test_openvino_wraps_an_int64():
    assert str(2**31 + 1) in finding("values", lambda x: x + 1, torch.arange(4), engine="openvino").inputs


def test_inductor_dies_of_a_division_by_zero():
    def model(a, b):
        a = a + 1
        return torch.div(a, b, rounding_mode="trunc")

    found = finding("crash", model, torch.arange(8), torch.arange(1, 9), engine="inductor")
    assert "b[0] = 0" in found.inputs
    assert "torch.div" in found.origin.source


def test_tvm_turns_nan_into_zero_and_its_fixed_axes_are_limits():
    report = samewise.verify(upsample, (torch.randn(1, 2, 6),), engine="tvm", scripts=None)
    (found,) = report.findings
    assert (found.kind, found.origin.source) == ("values", "x = x.relu()")
    assert "x.shape[2] at 6" in report.limits[-1]


def test_onnxruntime_is_the_same_on_a_resnet():
    model, example = torchvision.models.resnet18().eval(), (torch.randn(1, 3, 64, 64),)
    report = samewise.verify(model, example, engine="onnxruntime", scripts=None)
    assert report.ok, str(report)


@pytest.mark.parametrize("name", workloads.STANDARD)
def test_samewise_is_the_same_on_each_workload(name):
    workload = workloads.build(name)
    report = samewise.verify(workload.model, workload.inputs, budget=20, scripts=None)
    assert report.ok, str(report)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino", "tvm"])
@pytest.mark.parametrize("shape", [(3, 4), ()])
def test_bfloat16_reaches_an_engine_and_comes_back(engine, shape):
    def model(x, y, flags):
        return x.float() + 1, (y * 2).bfloat16(), ~flags

    example = torch.randn(shape).bfloat16(), torch.randn(shape), torch.ones(2, dtype=torch.bool)
    report = samewise.verify(model, example, engine=engine, budget=5, scripts=None)
    assert report.ok, str(report)
