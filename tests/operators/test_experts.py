import pytest
import torch

from inspecting import program_of
from sameness import assert_same_as_eager

pytestmark = pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="this PyTorch has no grouped_mm")


def experts(dtype=torch.float32):
    weight = torch.randn(5, 40, 16).to(dtype)
    return lambda x, ends: torch.nn.functional.grouped_mm(x, weight.mT, offs=ends)


def call(*counts, dtype=torch.float32):
    return torch.randn(sum(counts), 16).to(dtype), torch.tensor(counts).cumsum(0).int()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_groups_of_any_sizes(dtype):
    groups = [(0, 1, 0, 0, 1), (3, 3, 3, 3, 3), (0, 0, 0, 0, 1), (101, 0, 7, 250, 0), (0, 0, 0, 0, 0)]
    assert_same_as_eager(experts(dtype), *[call(*counts, dtype=dtype) for counts in groups], variants=1)


def test_the_matrices_are_packed_once():
    program = program_of(experts(), *call(0, 1, 0, 0, 1))
    assert max(array.size for array in program.executable.constants.values()) >= 5 * 40 * 16
    assert [kernel.kind for kernel in program.segments[0].kernels].count("product") == 1


@pytest.mark.filterwarnings("ignore::samewise.FallbackWarning")
def test_offsets_that_fall_give_eagers_result():
    x, _ = call(2, 2, 2, 2, 2)
    assert_same_as_eager(experts(), call(2, 2, 2, 2, 2), (x, torch.tensor([6, 3, 3, 8, 10]).int()), fallback=True)
