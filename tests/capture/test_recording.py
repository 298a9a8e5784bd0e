"""What a trace holds."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from capture.replaying import assert_needs_no_guard, captured, operators, replayed
from samewise.capture import run_step, version_of
from samewise.ir.dtypes import FLOAT64
from samewise.ir.trace import Named, Slot


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Dropout())
        self.tables = [torch.ones(1)]

    def forward(self, x, boxes, *, scale):
        return self.body(x) * self.tables[0] + boxes[0] * scale


def net_trace():
    model = Net().eval()
    return model, captured(model, torch.ones(1, 1, 2, 2), [torch.ones(1)], scale=torch.ones(1))


def test_inputs_and_weights_have_the_users_names():
    model, result = net_trace()
    assert [each.name for each in result.trace.inputs] == ["x", "boxes[0]", "scale"]
    assert [each.name for each in result.trace.weights] == ["body.0.weight", "body.0.bias", "tables[0]"]
    assert result.weights[0] is model.body[0].weight


def test_an_operator_is_whole_with_its_defaults_and_origin():
    step = net_trace()[1].trace.steps[0]
    assert (step.operator, step.arguments[3:]) == ("aten.conv2d.default", ((1, 1), (0, 0), (1, 1), 1))
    assert (step.origin.file, step.origin.layer) == (__file__, "body.0")
    assert step.origin.source.startswith("return self.body(x)")


def test_a_module_in_a_closure_is_named():
    head = nn.Linear(2, 2)
    result = captured(lambda x: head(x), torch.ones(2))
    assert (result.trace.weights[0].name, result.trace.steps[0].origin.layer) == ("head.weight", "head")


def test_without_code_of_the_users_the_origin_is_the_layer():
    origin = captured(nn.Sequential(nn.ReLU()), torch.ones(2)).trace.steps[0].origin
    assert (origin.file, origin.layer) == ("", "0")


def test_contiguous_is_recorded_when_it_has_nothing_to_do():
    x = torch.ones(2, 3)
    (step,) = assert_needs_no_guard(lambda x: x.contiguous(), (x,), (x.t(),)).trace.steps
    assert step.keywords == (("memory_format", Named("memory_format", "contiguous_format")),)
    assert step.results[0].slot != step.results[0].shares == step.arguments[0]


def test_every_conversion_is_one_operator_or_none():
    result = captured(lambda x: x.cpu().float().to(x).type_as(x.double()), torch.ones(2))
    assert [(step.operator, step.arguments[1]) for step in result.trace.steps] == [("aten.to.dtype", FLOAT64)] * 2


def test_python_scalars_are_no_weights():
    assert captured(lambda x: torch.sub(1, x) * 2.5 + x.shape[0], torch.ones(2)).weights == ()


def test_a_write_to_a_literal_does_not_last():
    result = assert_needs_no_guard(lambda x: torch.tensor([1.0]).add_(x.sum()), (2,), (3,))
    assert [each.literal for each in result.trace.weights] == [True]


def test_inputs_keep_their_strides_and_shared_storage():
    line = torch.arange(9.0)
    first, second, third = (x.example for x in captured(lambda *xs: xs, line, line[1::2], line).trace.inputs)
    assert (second.strides, second.offset, second.shares) == ((2,), 1, first.slot)
    assert third.slot != first.slot


def test_a_change_of_shape_in_place_is_a_view():
    def model(x):
        y = x + 1
        y.unsqueeze_(0).transpose_(0, 1)
        return y.squeeze_(1).t_(), y.shape

    assert not [name for name in operators(assert_needs_no_guard(model, (2, 3), (4, 5))) if "_." in name]


def test_out_is_a_write():
    def model(x):
        out = torch.empty_like(x)
        torch.add(x, 1, out=out)
        return out

    step = assert_needs_no_guard(model, (2,), (3,)).trace.steps[-1]
    assert step.writes == (dict(step.keywords)["out"],) == (step.results[0].slot,)


@pytest.mark.parametrize("twin", [nn.Parameter, lambda x: x.data, lambda x: x.as_subclass(torch.Tensor), torch.asarray])
def test_a_second_object_for_a_tensor_is_no_weight(twin):
    assert assert_needs_no_guard(lambda x: twin(x * 2) + 1, (2,), (3,)).weights == ()


def test_a_random_operator_is_recorded():
    result = captured(nn.Dropout(), torch.ones(64))
    assert not torch.equal(replayed(result, torch.ones(64)), replayed(result, torch.ones(64)))


def test_one_step_runs_alone():
    (step,) = captured(lambda x: x.max(0), torch.ones(2)).trace.steps
    assert [x.item() for x in run_step(step, {Slot(0): torch.tensor([1.0, 5.0, 2.0])}.get)] == [5.0, 1]


def test_the_version_follows_writes_and_new_memory():
    x = torch.ones(2)
    versions = [version_of(x), version_of(x), version_of(x.add_(1))]
    x.data = torch.ones(2)
    assert len({*versions, version_of(x)}) == 3
    with torch.inference_mode():
        y = torch.ones(2)
    assert version_of(y) == version_of(y)


def test_neither_dynamo_nor_sympy_is_imported():
    program = """
import sys, torch
from samewise.capture import capture
from samewise.calls.trees import flatten
leaves, structure = flatten(((torch.ones(1, 2, 3),), {}), torch.is_tensor)
capture(lambda x: torch.nn.functional.interpolate(x, max(x.shape[2], 4)) * x.shape[0] ** 0.5, structure, leaves)
print("sympy" in sys.modules or "torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
