"""Whole models with complex tensors: compiled, saved, loaded without PyTorch, and on the simulated GPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import samewise
from sameness import assert_same_as_eager
from samewise.codegen.targets import runnable_targets


class LogMel(nn.Module):
    """Whisper's front end, with a random bank of filters."""

    def __init__(self):
        super().__init__()
        self.register_buffer("filters", torch.rand(80, 201) / 40)

    def forward(self, audio):
        spectrogram = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=True)
        decades = (self.filters @ spectrogram[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (torch.maximum(decades, decades.max() - 8.0) + 4.0) / 4.0


class RotaryAttention(nn.Module):
    """Llama's, which turns each pair of channels by a complex product."""

    def __init__(self, heads=2, width=16):
        super().__init__()
        self.heads, self.project = heads, nn.Linear(heads * width, 3 * heads * width)
        angles = torch.outer(torch.arange(64.0), 1e4 ** -(torch.arange(0, width, 2) / width))
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def rotated(self, x, start):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        turns = self.turns[start : start + x.shape[1]].view(1, x.shape[1], 1, -1)
        return torch.view_as_real(pairs * turns).flatten(3).type_as(x)

    def forward(self, x, start):
        q, k, v = self.project(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k, v = (each.transpose(1, 2) for each in (self.rotated(q, start), self.rotated(k, start), v))
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class Equaliser(nn.Module):
    """Complex arguments, weights, state and results."""

    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.randn(9, 2, dtype=torch.complex64)[:, 0])
        self.register_buffer("total", torch.zeros((), dtype=torch.complex64))

    def forward(self, spectrum):
        spectrum.mul_(self.gains)
        self.total += spectrum.sum()
        return torch.fft.ifft(spectrum), spectrum.imag, self.total.clone()


def _signals():
    return [(torch.randn(shape),) for shape in [(1, 4000), (3, 1601), (1, 201), (1, 200), (2, 16000)]]


def _sequences():
    return [(torch.randn(b, n, 32), start) for b, n, start in [(2, 7, 3), (1, 1, 40), (3, 33, 0), (1, 9, 60)]]


@pytest.mark.parametrize("target", runnable_targets())
def test_a_log_mel_front_end(target):
    silence = (torch.cat([torch.randn(1, 900), torch.zeros(1, 2000)], 1),)
    assert_same_as_eager(LogMel(), *_signals(), silence, variants=1, target=target)


@pytest.mark.parametrize("target", [*runnable_targets(), "cuda-simulated"])
def test_rotary_embeddings(target):
    # The first variant takes `start` as a constant, and the second takes any.
    assert_same_as_eager(RotaryAttention(), *_sequences(), variants=2, target=target)


def test_only_the_transform_falls_back_on_a_gpu():
    calls = [(torch.randn(shape, dtype=torch.complex64),) for shape in [(2, 9), (5, 9)]]
    with pytest.warns(match="no Fourier transform for the GPU"):
        compiled = assert_same_as_eager(Equaliser(), *calls, target="cuda-simulated", fallback=True)
    assert [each.what for each in compiled.fallbacks] == ["aten.fft_ifft.default"]


_WITHOUT_PYTORCH = """
import sys
sys.modules["torch"] = None
import numpy as np, samewise
given = np.load("given.npz")
equalise, spectrum = samewise.load("equaliser"), given["spectrum"]
# Its elements are 12 bytes apart, which NumPy takes as aligned.
record = np.zeros(spectrum.shape, [("value", "c8"), ("tag", "f4")])
record["value"] = spectrum
equalise(spectrum)
np.savez("got", samewise.load("mel")(given["audio"]), *equalise(record["value"]), record["value"], spectrum)
"""


def test_saved_models_take_and_give_numpy_arrays(tmp_path):
    mel, equaliser = LogMel(), Equaliser().requires_grad_(False)
    audio, spectrum = torch.randn(2, 5000), torch.randn(4, 9, dtype=torch.complex64)
    samewise.compile(mel, _signals()[0], fallback=False).save(tmp_path / "mel")
    samewise.compile(equaliser, (spectrum[:2].clone(),), fallback=False).save(tmp_path / "equaliser")
    np.savez(tmp_path / "given", audio=audio, spectrum=spectrum)
    subprocess.run([sys.executable, "-c", _WITHOUT_PYTORCH], cwd=tmp_path, check=True)
    equaliser(spectrum.clone())
    expected = mel(audio), *equaliser(spectrum), spectrum, spectrum
    for got, wanted in zip(np.load(tmp_path / "got.npz").values(), expected, strict=True):
        torch.testing.assert_close(torch.from_numpy(got), wanted, rtol=2e-5, atol=2e-5)
