"""Plans are arithmetic on sizes, so how work and memory scale can be counted without running anything."""

import pytest
import torch
import torch.nn.functional as F

from benchmark import models
from inspecting import plan_of, program_of, shaped
from sameness import assert_same_as_eager


@pytest.fixture(scope="module")
def resnet():
    return program_of(models.classifier("resnet50", 64, layers=(1, 2, 2, 2)), torch.randn(1, 3, 64, 64))


@pytest.fixture(scope="module")
def bert():
    model = models.TextEncoder(vocab_size=50, num_hidden_layers=1)
    return program_of(model, torch.zeros(1, 8, dtype=torch.long), torch.ones(1, 8, dtype=torch.long))


def largest_live_set(segment, plan):
    sizes = {tensor: plan.value(tensor.size) * tensor.dtype.itemsize for tensor in segment.temporaries}
    return max(
        sum(size for tensor, size in sizes.items() if segment.lifetimes[tensor][0] <= k <= segment.lifetimes[tensor][1])
        for k in range(len(segment.kernels))
    )


def test_no_large_layer_starves_64_cores(resnet, bert):
    for program, inputs in ((resnet, [shaped(1, 3, 224, 224)]), (bert, [shaped(1, 128)] * 2)):
        segment, plan = plan_of(program, *inputs, threads=64)
        large = [(k.kind, plan.value(k.tasks)) for k in segment.kernels if plan.value(k.flops) > 100e6]
        assert len(large) >= 6
        assert not [(kind, count) for kind, count in large if count < 64]


@pytest.mark.parametrize("shape", [(1, 3, 224, 224), (16, 3, 224, 224), (1, 3, 700, 720)])
def test_tensors_take_little_more_than_the_largest_live_set(resnet, shape):
    segment, plan = plan_of(resnet, shaped(*shape), threads=2)
    assert plan.arena <= 1.2 * largest_live_set(segment, plan)


def test_memory_of_attention_is_linear_in_the_length():
    program = program_of(lambda x: F.scaled_dot_product_attention(x * 2, x, x).relu(), torch.randn(1, 2, 9, 64))
    short, long = (plan_of(program, shaped(1, 2, length, 64))[1].arena for length in (1024, 8192))
    assert long <= 8 * short


def test_weights_are_held_once():
    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.Linear(512, 256))
    held = sum(array.nbytes for array in program_of(model, torch.randn(2, 256)).executable.constants.values())
    assert held <= 1.05 * sum(parameter.nbytes for parameter in model.parameters())


def test_a_large_batch_needs_memory_for_its_first_layers_only_a_slice_at_a_time(resnet):
    one, many = (plan_of(resnet, shaped(count, 3, 224, 224), threads=2) for count in (1, 16))
    assert many[1].arena <= 6 * largest_live_set(*one)


def test_temporaries_are_right_whether_or_not_a_new_size_changes_them():
    def model(x, y):
        scores = (x @ x.T).softmax(1)
        return (scores @ scores).softmax(0) + y.amax()

    sizes = [(5, 3), (5, 4), (40, 4), (40, 9), (5, 9), (5, 3)]
    assert_same_as_eager(model, *((torch.randn(rows, 6), torch.randn(length)) for rows, length in sizes), variants=1)
