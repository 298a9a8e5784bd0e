import pytest
import torch

import samewise
from sameness import assert_same_as_eager


def test_a_cast_that_changes_nothing_shares_memory():
    assert_same_as_eager(
        lambda x: (x.float().add_(1), x.to(x, copy=True).add_(1), x.double().add_(1)), (torch.ones(3),)
    )


def test_a_change_of_memory_format_copies_only_when_it_must():
    x = torch.randn(2, 3, 4, 5)
    calls = (x,), (x.contiguous(memory_format=torch.channels_last),), (x[:, :1].clone(),)
    assert_same_as_eager(lambda x: x.to(memory_format=torch.channels_last), *calls)


def test_a_size_that_overflows_the_filled_type_raises():
    def model(x):
        return torch.full((2,), x.shape[0], dtype=torch.int8)

    assert_same_as_eager(model, *[(torch.ones(n),) for n in (3, 127, 128, 0)], variants=1)


def test_masked_fill_checks_a_value_that_it_reads_from_a_tensor():
    x = torch.arange(4, dtype=torch.int32)
    assert_same_as_eager(lambda x, value: x.masked_fill(x > 1, value), (x, torch.tensor(9)), (x, torch.tensor(2**40)))


def test_copy_broadcasts_its_source_only():
    calls = [(torch.zeros(a), torch.ones(b, dtype=torch.int64)) for a, b in [(3, 3), (3, 1), (1, 3), (0, 1)]]
    assert_same_as_eager(lambda x, source: x.copy_(source), *calls, variants=1)


def test_bytes_are_regrouped_by_a_view_of_another_type():
    def model(x):
        return x.view(torch.uint8) + 0, x.view(torch.int64) + 0

    assert_same_as_eager(model, *[(torch.randn(2, n),) for n in (4, 3, 6)], variants=1)


def test_a_view_of_another_type_shares_its_memory():
    def model(x):
        y = x + 1
        bits = y.view(torch.int32)
        y.mul_(3)
        bits[..., 1:].bitwise_and_(-65536)
        x.view(torch.int32).t().bitwise_xor_(-(2**31))
        return y, bits, x.view(torch.int32)[1:], bits.as_strided((1,), (1,)) + 0, bits.view(torch.float32) + x

    assert_same_as_eager(model, (torch.randn(3, 4),), (torch.randn(2, 19),), (torch.randn(5, 3).t(),))


def test_bits_of_half_floats_survive_a_write_through_a_view():
    def model(x):
        x.view(torch.float16)[::2].neg_()
        return x.view(torch.bfloat16).view(torch.int16) + 0

    every_pattern = torch.arange(-(2**15), 2**15).short()
    every_pattern[::2] = 7
    assert_same_as_eager(model, (torch.arange(4).short(),), (every_pattern,), variants=1)


def test_a_write_through_a_view_of_another_width_is_refused():
    def model(x):
        y = x + 1
        y.view(torch.int16).bitwise_and_(-256)
        return y

    with pytest.raises(samewise.CompileError, match="different widths"):
        samewise.compile(model, (torch.randn(4),), fallback=False)


def test_bools_are_viewed_as_bytes():
    assert_same_as_eager(lambda x: (x > 0).view(torch.uint8) * 3, (torch.randn(2, 5),), (torch.randn(7, 3),))


def test_bools_become_half_floats():
    assert_same_as_eager(lambda x: (x.half(), x.bfloat16()), (torch.tensor([True, False]),))
