"""examples/classify.c, linked with an export and run without Python. Under qemu this executes the NEON kernels."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import samewise
from samewise.cli import main
from samewise.codegen.targets import runnable_targets
from samewise.export.interface import Status

SOURCE = Path(__file__).parents[2] / "examples" / "classify.c"

emulates_x86 = pytest.mark.skipif(
    not (shutil.which("qemu-x86_64") and "avx2" in runnable_targets()), reason="needs AVX2 and qemu"
)


class Classifier(nn.Module):
    """Every kind of kernel, with channels that fill no vector."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 5, stride=2), nn.BatchNorm2d(64), nn.ReLU())
        self.square = nn.Conv2d(64, 64, 3, padding=1)
        self.narrow = nn.Conv2d(64, 22, 1)
        self.depthwise = nn.Conv2d(22, 22, 3, stride=2, padding=1, groups=22)
        self.table = nn.Embedding(7, 22)
        self.mix, self.norm, self.head = nn.Linear(22, 66), nn.LayerNorm(22), nn.Linear(22, 10)

    def forward(self, image):
        tokens = functional.silu(self.depthwise(self.narrow(self.square(self.stem(image))))).flatten(2).transpose(1, 2)
        tokens = self.norm(tokens) + self.table(torch.arange(tokens.shape[1]) % 7)
        tokens = tokens + torch.fft.irfft(torch.fft.rfft(tokens, dim=1) * 0.5j, tokens.shape[1], dim=1).sin()
        query, key, value = self.mix(tokens).unflatten(2, (3, 2, 11)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query * 3, key, value).transpose(1, 2).flatten(2)
        scores = self.head((attended + tokens).mean(1)).mul(5).softmax(1)
        return scores + 2 * scores.gather(1, scores.argsort(1))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Classifier().eval(), tmp_path_factory.mktemp("saved") / "classifier.samewise"
    samewise.compile(model, (torch.randn(1, 3, 60, 60),), fallback=False).save(path)
    return model, path


def build(path, target, compiler, folder, exporter=main):
    assert exporter(["export-c", str(path), "-o", str(folder), "--target", target]) == 0
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    files = [SOURCE, "model.o", "-I.", "-lm", "-lpthread", "-o", "classify"]
    subprocess.run([*compiler, *strict, *files], cwd=folder, check=True)


def classified(image, emulator, folder):
    image.numpy().tofile(folder / "image.f32")
    command = [*emulator, "./classify", "model.weights", "image.f32", *map(str, image.shape[2:])]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def tools_for(target):
    """The compiler's command, and what runs the program."""
    if target in runnable_targets():
        tools = ["cc"], []
    elif target == "neon" and platform.system() == "Linux":
        tools = ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"]
    else:
        pytest.skip(f"this machine cannot run code for {target}")
    if missing := [each[0] for each in tools if each and not shutil.which(each[0])]:
        pytest.skip(f"needs {' and '.join(missing)}")
    return tools


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon"])
def test_c_gets_eagers_results_and_an_error_code(target, saved, tmp_path):
    (compiler, emulator), (model, path) = tools_for(target), saved
    build(path, target, compiler, tmp_path)
    for size in ((60, 60), (37, 83), (5, 5)):
        image = torch.randn(1, 3, *size)
        image[0, 0, 1, 1] = 300  # Winograd's kernel sums the squares around it the plain way.
        done = classified(image, emulator, tmp_path)
        assert done.returncode == 0, done.stderr
        np.testing.assert_allclose(np.array(done.stdout.split(), np.float32), model(image)[0].detach(), 1e-4, 1e-6)

    with pytest.raises(RuntimeError):
        model(too_small := torch.randn(1, 3, 4, 60))
    done = classified(too_small, emulator, tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "RuntimeError" in done.stderr
    assert "test_example.py" in done.stderr


@emulates_x86
@pytest.mark.parametrize(
    ("target", "lesser"),
    [("avx2", ["core2duo", "SandyBridge", "Haswell,-fma", "Haswell,-xsave"]), ("avx512", ["core2duo", "Haswell"])],
)
def test_a_lesser_cpu_is_refused(target, lesser, saved, tmp_path):
    build(saved[1], target, ["cc"], tmp_path)
    for cpu in lesser:
        done = classified(torch.randn(1, 3, 9, 9), ["qemu-x86_64", "-cpu", cpu], tmp_path)
        assert done.returncode == Status.BAD_CPU, cpu
        assert f"this CPU cannot run code for {target}" in done.stderr


class Folding(nn.Module):
    """Much of it depends on weights alone, and so is computed by the machine that exports it."""

    def __init__(self):
        super().__init__()
        self.stem, self.grouped = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1, groups=4)
        self.filters, self.scale = (torch.randn(16, 16, 3, 3) / 12).half(), torch.rand(16, 1, 1).double()

    def forward(self, image):
        filters = (self.grouped(self.filters.float()).tanh().half() * self.scale.half()).float().transpose(0, 1)
        return functional.conv2d(self.stem(image), filters).mean((2, 3))


@emulates_x86
def test_a_cpu_without_avx_can_export(tmp_path):
    def on_an_old_cpu(arguments):
        return subprocess.call(["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-m", "samewise", *arguments])

    model, image = Folding(), torch.randn(1, 3, 12, 12)
    samewise.compile(model, (image,), fallback=False).save(tmp_path / "saved")
    build(tmp_path / "saved", "avx2", ["cc"], tmp_path, on_an_old_cpu)
    scores = np.array(classified(image, [], tmp_path).stdout.split(), np.float32)
    np.testing.assert_allclose(scores, model(image)[0].detach(), 1e-3, 1e-4)
