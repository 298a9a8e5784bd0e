import pytest
import torch
from torch import fft

from sameness import assert_same_as_eager

# Every radix, primes beyond them, lines shorter than a vector, and lines too long to be interleaved.
LENGTHS = 12, 1, 2, 3, 7, 16, 17, 30, 34, 143, 400, 401, 1202, 2310, 4096, 5003


def to_rounding(_, ours, theirs):
    """Each element of a transform carries the rounding of its whole line."""
    size = theirs.abs().square().mean(-1, keepdim=True).sqrt()
    return ~((ours - theirs).abs() <= 40 * torch.finfo(theirs.dtype).eps * size)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(fft.fft, torch.complex64), (fft.ifft, torch.complex128), (fft.rfft, torch.float32), (fft.ihfft, torch.float64)],
)
def test_one_variant_transforms_every_length(function, dtype):
    calls = [(torch.randn(rows, n, dtype=dtype),) for n in LENGTHS for rows in (2, 1, 11)]
    assert_same_as_eager(function, *calls, (torch.ones(2, 0, dtype=dtype),), variants=1, mismatch=to_rounding)


def test_an_inverse_real_transform_cuts_or_pads_to_any_length():
    calls = [
        (torch.randn(rows, bins, dtype=torch.complex64), torch.ones(n))
        for n in (*LENGTHS, 0)
        for rows, bins in ((2, n // 2 + 1), (1, 5), (11, n + 1))
    ]
    assert_same_as_eager(lambda z, like: fft.irfft(z, like.shape[0]), *calls, variants=1, mismatch=to_rounding)


@pytest.mark.parametrize("length", [1, 2, 37, 74, 441, 512])
def test_a_constant_length_needs_no_table_in_the_call(length):
    def model(x):
        spectrum = fft.rfft(x, length, norm="ortho")
        return spectrum, fft.hfft(spectrum, length, norm="forward")

    compiled = assert_same_as_eager(model, (torch.randn(9, 60),), (torch.randn(1, 600),), variants=1)
    assert "fourier_table" not in str(compiled.profile(torch.randn(9, 60)))


def test_transforms_along_several_axes():
    def model(x):
        return fft.fft2(x), fft.irfftn(fft.rfftn(x, dim=(2, 0)) * 1j, dim=(2, 0)), fft.fftshift(fft.ifft2(x, (4, -1)))

    assert_same_as_eager(model, *[(torch.randn(shape),) for shape in [(3, 4, 6), (2, 5, 7), (4, 1, 17)]], variants=1)


def test_a_line_does_not_show_in_its_neighbours():
    x = torch.randn(16, 64)
    x[3] *= 1e30
    x[4, 5] = torch.nan
    x[6] = 0
    compiled = assert_same_as_eager(lambda x: fft.rfft(x)[[0, 2, 5, 6, 7]], (x,))
    assert not compiled(x)[3].angle().any()


def test_frequencies_follow_a_length():
    def model(x):
        return fft.fftfreq(x.shape[0], 0.25), fft.rfftfreq(x.shape[0], dtype=torch.float64)

    assert_same_as_eager(model, *[(torch.ones(n),) for n in (4, 7, 1)], variants=1)


@pytest.mark.parametrize(
    "options",
    [
        {"n_fft": 16, "hop_length": 4},
        {"n_fft": 21, "hop_length": 5, "win_length": 16, "normalized": True, "onesided": False},
        {"n_fft": 16, "center": False},
    ],
)
def test_a_signal_goes_to_its_spectrogram_and_back(options):
    def model(x, window):
        spectrogram = torch.stft(x, window=window, return_complex=True, **options)
        masked = torch.polar(spectrogram.abs().sqrt(), spectrogram.angle())
        length = None if options.get("center", True) else x.shape[-1]
        return spectrogram, torch.istft(masked, window=window, length=length, **options)

    window = torch.hamming_window(16)
    calls = [(torch.randn(rows, n), window) for rows, n in [(2, 100), (1, 333), (3, 21), (2, 8), (2, 15)]]
    bad_windows = [(torch.randn(2, 100), other) for other in (window[:15], window * 0)]
    assert_same_as_eager(model, *calls, *bad_windows, variants=1)


def test_an_inverse_spectrogram_is_cut_or_padded_to_its_length():
    def model(z, like):
        return torch.istft(z, 8, 2, window=torch.hann_window(8) + 0.1, length=like.shape[0])

    calls = [(torch.randn(5, 9, dtype=torch.complex64), torch.ones(n)) for n in (16, 3, 20, 40, 0)]
    misfits = [(torch.randn(shape, dtype=torch.complex64), torch.ones(9)) for shape in [(8, 9), (6, 9), (5, 0)]]
    assert_same_as_eager(model, *calls, *misfits, variants=1)
