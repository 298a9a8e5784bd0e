"""Transforms and complex arithmetic against eager: `python -m benchmark.audio`."""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, fft

import samewise
from benchmark.tables import duration, markdown

_TURNS, _CALLS = 5, 15
# Between turns, so that the other engine's threads stop spinning.
_PAUSE = 0.05
_FILTERS, _WINDOW = torch.rand(80, 201), torch.hann_window(1024)


def _log_mel(audio: Tensor) -> Tensor:
    spectrogram = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=True)
    decades = (_FILTERS @ spectrogram[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
    return (torch.maximum(decades, decades.max() - 8.0) + 4.0) / 4.0


def _resynthesised(audio: Tensor) -> Tensor:
    spectrogram = torch.stft(audio, 1024, 256, window=_WINDOW, return_complex=True)
    return torch.istft(torch.polar(spectrogram.abs().sqrt(), spectrogram.angle()), 1024, 256, window=_WINDOW)


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(3)


def _workloads() -> Iterator[tuple[str, Callable[..., Tensor], tuple[Tensor, ...]]]:
    yield "Whisper's log-mel, 30 s", _log_mel, (torch.randn(480_000),)
    yield "stft, polar and istft, 2x160000", _resynthesised, (torch.randn(2, 160_000),)
    turns = torch.randn(512, 1, 64, dtype=torch.complex64)
    yield "Rotary embedding, 1x512x32x128", _rotated, (torch.randn(1, 512, 32, 128), turns)
    for shape in ((2000, 512), (1, 2**20)):
        yield f"rfft, {shape[0]}x{shape[1]}", fft.rfft, (torch.randn(shape),)
    for shape in ((500, 1024), (16, 10007)):
        yield f"fft, {shape[0]}x{shape[1]}", fft.fft, (torch.randn(shape, dtype=torch.complex64),)
    yield "rfft2 and irfft2, 32x128x128", lambda x: fft.irfft2(fft.rfft2(x) * 2), (torch.randn(32, 128, 128),)


def _row(name: str, model: Callable[..., Tensor], arguments: tuple[Tensor, ...]) -> list[str]:
    compiled = samewise.compile(model, arguments, fallback=False)
    torch.testing.assert_close(compiled(*arguments), expected := model(*arguments), rtol=0, atol=_slack(expected))
    times: dict[Callable[..., Tensor], list[float]] = {model: [], compiled: []}
    for _ in range(_TURNS):
        for engine, seconds in times.items():
            time.sleep(_PAUSE)
            seconds += timeit.repeat(lambda engine=engine: engine(*arguments), number=1, repeat=_CALLS)
    eager, ours = map(statistics.median, times.values())
    return [name, duration(eager), duration(ours), f"{eager / ours:.2f}x"]


def _slack(expected: Tensor) -> float:
    return 1e-4 * float(expected.abs().max())


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        print(markdown(["Workload", "Eager", "samewise", "Speed-up"], [_row(*each) for each in _workloads()]))
