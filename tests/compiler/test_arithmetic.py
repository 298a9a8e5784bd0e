"""The planner computes sizes as Python does, even where they do not fit in 64 bits."""

import pytest
import torch

import samewise
from sameness import assert_same_as_eager

NUMBERS = [3, 5, -7, 0, 2**31, -(2**40), 2**62, 2**63 - 1, -(2**63)]


@pytest.mark.parametrize(
    "formula",
    [
        lambda n, k: (n * n * n + k) % 1009,
        lambda n, k: n // -3 % 11 + n % -5 + k // 2,
        lambda n, k: (-n // k) % 13,
        lambda n, k: torch.sym_max(torch.sym_min(n * k, 9), -9),
        lambda n, k: int(n * 1e-3 * k) % 17,
    ],
)
def test_numbers_are_pythons(formula):
    fast = samewise.compile(lambda x, n: x + formula(n, x.shape[0]), (torch.zeros(2), 4), fallback=False)
    for n in NUMBERS:
        for count in (1, 6):
            assert fast(torch.zeros(count), n).tolist() == [formula(n, count)] * count


def test_a_guard_may_overflow():
    def model(x):
        return x + 1 if x.shape[0] ** 5 % 3 == 1 else x - 1

    assert_same_as_eager(model, *[(torch.ones(n),) for n in (4, 5, 10**4, 10**4 + 1)], variants=2)


def test_a_temporary_that_no_machine_can_hold_is_a_memory_error():
    fast = samewise.compile(lambda x, n: x.expand(n, n).cumsum(0).cumsum(1)[-1, -1], (torch.ones(1), 2))
    assert fast(torch.ones(1), 3) == 9
    for n in (2**28, 2**31 - 1):
        with pytest.raises((MemoryError, RuntimeError)):
            fast(torch.ones(1), n)
    assert fast(torch.ones(1), 4) == 16
