import itertools
import math

import pytest
import torch

from sameness import assert_same_as_eager


def z(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def part_by_part(_, ours, theirs):
    """Comparing complex numbers would take any two with a NaN in them as equal."""
    ours, theirs = (torch.view_as_real(x) if x.is_complex() else x[..., None] for x in (ours, theirs))
    return ~torch.isclose(ours, theirs, rtol=2e-5, atol=1e-6, equal_nan=True).all(-1)


def test_arithmetic_promotes_as_eager_does():
    def model(a, b, x):
        return a * b + x, x * 2j - a, a / b, 3 / a, x.double() + a, a.sum(0) * x.long(), b.mean(), a == a.conj()

    calls = [(z(m, n), z(n), torch.randn(m, 1)) for m, n in [(3, 5), (1, 20), (0, 2)]]
    assert_same_as_eager(model, *calls, (z(3, 5), z(4), torch.randn(3, 1)), variants=1)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_functions_at_zeros_and_infinities(dtype):
    def model(a):
        return a.abs(), a.angle(), a.log(), a.sqrt(), a.exp(), a * a.flip(0), a + a.flip(0), a.isfinite(), a.isinf()

    edges = 0.0, -0.0, 1.0, -2.5, 1e-30, math.inf, -math.inf, math.nan
    values = torch.tensor([complex(*pair) for pair in itertools.product(edges, edges)], dtype=dtype)
    # PyTorch's own vectors stray from C at such values, and it uses none for a strided tensor.
    assert_same_as_eager(model, (values.repeat_interleave(2)[::2],), mismatch=part_by_part)


def test_the_parts_are_views():
    def model(a):
        a.real.mul_(2)
        a.imag[0] = 1
        torch.view_as_real(a)[..., 1, :].neg_()
        return a.real, a.imag.t(), torch.view_as_real(a), a.conj(), a[1:].mH, a.view(torch.float32)

    assert_same_as_eager(model, (z(3, 4),), (z(5, 2),), (z(2, 1),), variants=1)


def test_pairs_of_floats_are_viewed_and_written_as_complex_numbers():
    def model(x):
        paired = torch.view_as_complex(x)
        paired[1:].mul_(1j)
        paired.conj()[0] += 1j
        return paired[::2], paired * 2

    calls = (torch.randn(4, 2),), (torch.randn(9, 2),), (torch.randn(4, 3),), (torch.randn(4, 4)[:, :2],)
    assert_same_as_eager(model, *calls, (torch.randn(4, 3)[:, :2],), (torch.randn(2, 4).t(),))


def test_results_share_the_memory_of_one_computed_tensor():
    compiled = assert_same_as_eager(lambda a: (b := a.t() * 2, b.real, b.conj()[1]), (z(3, 4),))
    whole, real, row = compiled(z(3, 4))
    whole.fill_(1 + 2j)
    assert real.eq(1).all()
    assert row.eq(1 - 2j).all()


def test_the_parts_of_a_conjugate():
    def model(a):
        return (
            a.conj().imag + 0,
            a.conj().real,
            a.conj().resolve_conj(),
            a.conj_physical(),
            a.conj().reshape(-1) * a[0, 0],
        )

    assert_same_as_eager(model, (z(3, 4),), (z(2, 2),), variants=1)


def test_strided_and_overlapping_arguments():
    def model(a, b):
        a.add_(1j)
        return b * 2, b[1:]

    base, other = z(4, 6), z(5, 3)
    assert_same_as_eager(model, (base[:, :3], base[:, 2:]), (other.t(), z(6, 2)[::2]))


def test_a_lazily_conjugated_argument_is_not_taken_for_its_memory():
    with pytest.warns(match="lazily conjugated"):
        assert_same_as_eager(lambda a: a * 2j, (z(3),), (z(3).conj(),), fallback=True)


def test_moving_and_indexing():
    def model(a, index):
        filled = torch.zeros(a.shape, dtype=a.dtype)
        filled[:, :2] = a[:, -2:]
        filled[index] += 1j
        padded = torch.nn.functional.pad(torch.cat([a, a.real]), (1, 1))
        return filled, padded, a[a.real > 0], torch.where(a.imag > 0, a, 2j).roll(1), a.cumsum(1), a.cdouble()

    calls = [(z(m, n), torch.tensor([0, k])) for m, n, k in [(3, 4, 2), (2, 9, 1), (2, 3, 2)]]
    assert_same_as_eager(model, *calls, variants=1)


def test_many_frames_are_stacked():
    def model(a):
        return torch.stack([a * (k + 1j) for k in range(70)], 1)

    assert_same_as_eager(model, (z(3),), (z(9),), variants=1)


class Filter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(6, 5, dtype=torch.complex64)
        self.mixing = torch.nn.Parameter(z(4, 5).t())
        self.convolution = torch.nn.Conv1d(1, 2, 3, dtype=torch.complex64)
        self.register_buffer("total", z(4))
        self.register_buffer("lazy", z(6).conj(), persistent=False)

    def forward(self, a):
        mixed = torch.einsum("bi,io->bo", self.linear(a * self.lazy), self.mixing)
        self.total += mixed.sum(0)
        return mixed @ mixed.mH, torch.vdot(a[0], a[0]), a.norm(dim=1), self.total.imag, self.convolution(a[:, None])


def test_complex_weights_and_buffers():
    def rescale(model):
        model.mixing.mul_(1j)

    assert_same_as_eager(Filter(), (z(3, 6),), (z(7, 6),), rescale, (z(2, 6),), (z(2, 5),))


def test_only_an_operator_without_code_falls_back():
    def model(a):
        b = a.t() * 2
        b.atan_()
        return torch.linalg.inv(b.conj()).abs() + 1

    with pytest.warns(match="no code"):
        compiled = assert_same_as_eager(model, (z(3, 3),), (z(4, 4),), fallback=True, variants=1)
    assert [each.what for each in compiled.fallbacks] == ["aten.atan_.default", "aten.linalg_inv.default"]
