"""No file kills the process. Mutants run with every tensor against a page that cannot be read."""

import collections
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import forging
import samewise
from samewise.saving.container import pack
from samewise.saving.contents import write_contents


def _written(x):
    x[1:, ::2] += x[:-1, ::2].flip(0)
    return x.t()[1:], x.unfold(1, 2, 1), x.diagonal(1)


def _resynthesised(x):
    window = torch.hamming_window(6)
    return torch.istft(torch.stft(x, 8, 3, 6, window, return_complex=True), 8, 3, 6, window, length=30)


def _models():
    x, image, index = torch.randn(4, 6), torch.randn(2, 4, 7, 6), torch.tensor([1, 0, 1])
    layers = nn.Conv2d(4, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 1, 1), nn.Conv2d(16, 16, 3, 1, 1, groups=16)
    return {
        "convolutions": (nn.Sequential(*layers).eval(), image),
        "transposed": (nn.Sequential(nn.ConvTranspose2d(4, 2, 3, 2), nn.BatchNorm2d(2)).eval(), image),
        "pools": (lambda x: (F.max_pool2d(x, 2, 2, 1), F.avg_pool2d(x, 3), F.adaptive_avg_pool2d(x, (3, 2))), image),
        "resizes": (lambda x: (F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.pixel_shuffle(x, 2)), image),
        "pads": (lambda x: (F.pad(x, (1, 2), "reflect"), F.pad(x, (2, -1)), x.roll(2, 1), x.repeat(2, 1)), x),
        "views": (lambda x: x.permute(0, 2, 3, 1).reshape(-1, 4)[1:, 2].unsqueeze(0).expand(3, -1) * 2, image),
        "pieces": (lambda x: (torch.cat(x.split(2, 1)[::-1]), x.narrow(1, 1, 2) + 1), x),
        "rows": (lambda x: (torch.stack(x.unbind(0), 1), x.chunk(2)[-1] + 1), x),
        "writes": (_written, x),
        "gathers": (lambda x, i: (x[i], x.index_select(1, i), x.gather(0, i[None]), F.embedding(i, x)), x, index),
        "scatters": (lambda x, i: (x.index_add(0, i, x[:3]), x.scatter(1, i[None], 2.0), F.one_hot(i, 3)), x, index),
        "sorts": (lambda x: (x.topk(2).indices, x.sort(0).values, x.cumsum(1), x.argmax(0), x.kthvalue(2)[0]), x),
        "counts": (lambda x: (x[x > 0], x.nonzero(), torch.arange(x.max().long().item() % 5)), x),
        "products": (nn.Sequential(nn.Linear(6, 24), nn.LayerNorm(24), nn.Softmax(1)).eval(), x),
        "attention": (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True) @ x.transpose(2, 3), image),
        "transforms": (lambda x: (torch.fft.irfft(torch.fft.fft(x, 17, 0)[1:] * 1j, 9), torch.fft.rfft2(x).imag), x),
        "spectrograms": (_resynthesised, torch.randn(2, 40)),
        "pairs": (lambda z: (z.t()[1:].conj(), torch.view_as_real(z).flatten(1) * 2), torch.complex(x, x)),
        "sizes": (lambda x: x.new_ones(x.shape[0] ** 2 // 3, (x.shape[1] << 1) % 5 + 1).tril(1).sum(0), x),
    }


@pytest.mark.fuzz
def test_no_forged_file_kills_or_hangs_the_loader(tmp_path, request):
    for name, (model, *example) in _models().items():
        variants = samewise.compile(model, example, fallback=False)._model.all_variants()
        (tmp_path / f"{name}.samewise").write_bytes(pack(write_contents(variants, {})))
    first, count = request.config.getoption("--first-program"), 2 * request.config.getoption("--programs")
    command = [sys.executable, forging.__file__, tmp_path, str(first), str(count)]
    run = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "SAMEWISE_GUARD_PAGES": "1"})
    lines = run.stdout.splitlines()
    assert run.returncode == 0, f"seed {lines[-1:]}: {run.stderr[-2000:]}"
    assert not [line for line in lines if line.endswith("hung")]
    outcomes = collections.Counter(line.split()[-1] for line in lines)
    assert min(outcomes["refused"], outcomes["ran"]) > count // 10, "the mutations are too mild or too wild"
