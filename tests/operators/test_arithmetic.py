import math

import pytest
import torch

import samewise
from sameness import assert_same_as_eager

EDGES = torch.tensor([0.0, -0.0, 0.5, -0.5, 1, -1, 2.5, -7, 1e-30, 1e30, math.inf, -math.inf, math.nan])
INTEGERS = torch.tensor([1, -1, 2, -3, 7, 63, 64, 200, 2**63 - 1, -(2**63)])


def test_operands_broadcast_either_way_in_one_variant():
    shapes = [((3, 4), (3, 4)), ((1, 4), (3, 1)), ((0, 2), (1, 2)), ((3, 4), (2, 4))]
    calls = [(torch.randn(a), torch.randn(b)) for a, b in shapes]
    assert_same_as_eager(lambda a, b: torch.where(a > b, a - b, a.add(b, alpha=2)), *calls, variants=1)


@pytest.mark.parametrize("values", [EDGES, INTEGERS], ids=["floats", "integers"])
def test_quotients_and_remainders_at_the_edges(values):
    def model(a, b):
        return a // b, a % b, a.fmod(b), a / b

    assert_same_as_eager(model, (values[:, None], values))


def test_an_integer_divided_by_zero_raises_unless_the_result_is_empty():
    six, zero = torch.tensor([6, 7]), torch.tensor([0])
    assert_same_as_eager(lambda a, b: a // b, (six, zero + 2), (six, zero), (six[:0], zero), (six, zero - 4))


def test_a_size_as_a_divisor_may_be_zero():
    x = torch.arange(5)
    assert_same_as_eager(
        lambda x, y: x % y.shape[0], (x, torch.ones(3)), (x, torch.ones(0)), (x, x.float()), variants=1
    )


def test_powers_of_integers_wrap_and_negative_exponents_leave_units():
    assert_same_as_eager(torch.pow, (INTEGERS[:, None], INTEGERS))


@pytest.mark.parametrize("exponent", [0, 2, 0.5, -0.5, -1, 1.7])
def test_powers_at_the_edges(exponent):
    assert_same_as_eager(lambda x: x**exponent, (EDGES,))


def test_shifts_beyond_the_width():
    assert_same_as_eager(lambda a, b: (a << b, a >> b, a.byte() >> b.byte()), (INTEGERS[:, None], INTEGERS))


def test_greatest_divisors_of_the_slowest_pair():
    a, b = torch.tensor([7540113804746346429, -12, 0, 0]), torch.tensor([4660046610375530309, 18, 5, 0])
    assert_same_as_eager(lambda a, b: (a.gcd(b), b.gcd(a), a.lcm(b)), (a, b))


def test_half_floats_keep_a_factor_wide_and_round_a_summand():
    x = torch.tensor([-60000.0, 0.001, 3.0], dtype=torch.float16)
    assert_same_as_eager(lambda x: (x + 70000, x * 70000, x / 70000), (x,))


def test_work_in_place_is_done_in_the_promoted_type():
    assert_same_as_eager(lambda x, y: x.sub_(y), (torch.tensor([1e8, 1.0]), torch.tensor([1e8 + 1, 2.0], dtype=float)))


def test_neighbours_and_exponents_come_from_the_bits():
    def model(a, b):
        return a.nextafter(b).view(torch.int32).masked_fill((a + b).isnan(), 0), a.signbit(), *torch.frexp(a * 1e-10)

    assert_same_as_eager(model, (EDGES[:-1, None], EDGES))


@pytest.mark.parametrize("length", [2, 38])
def test_the_choice_between_two_zeros_does_not_depend_on_their_place(length):
    """The signs are those of eager's whole vectors on x86. Its last elements, and Arm cores, can have others."""

    def model(a, b):
        return [choose(a, b).rsqrt() for choose in (torch.maximum, torch.minimum, torch.fmax, torch.fmin)]

    a = torch.tensor([-0.0, 0.0]).repeat(length // 2)
    results = samewise.compile(model, (a, -a), fallback=False)(a, -a)
    assert torch.equal(torch.stack(results), torch.stack([-a, -a, a, a]).rsqrt())
