"""Each test here runs on the simulator. With `--gpu`, it runs on real hardware instead."""

import re
import subprocess

import pytest
import torch

from gpu.benches import Hardware, Simulated
from samewise.gpu import ptx
from samewise.gpu.simulator import Simulator

pathfinder = pytest.importorskip("cuda.pathfinder", reason="NVIDIA's tools are for Linux")


@pytest.fixture
def gpu(request):
    if request.config.getoption("--gpu"):
        # With TF32, the order of a sum shows in the third digit.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield Hardware()
        torch.cuda.synchronize()
    else:
        yield Simulated()


@pytest.fixture
def hardware(gpu):
    if not isinstance(gpu, Hardware):
        pytest.skip("needs --gpu")
    return gpu


@pytest.fixture(scope="session")
def _assembled():
    return set()


@pytest.fixture(autouse=True)
def _kernels_assemble_without_spills(monkeypatch, tmp_path, _assembled):
    texts, load = {}, Simulator.load

    def noting(self, kernels, threads):
        texts.update((each.name, each.text) for each in kernels if each.name not in _assembled)
        return load(self, kernels, threads)

    monkeypatch.setattr(Simulator, "load", noting)
    yield
    for architecture in (80, 90) if texts else ():
        files = [tmp_path / f"{name}.ptx" for name in texts]
        for file, text in zip(files, texts.values(), strict=True):
            file.write_text(ptx.assembly(text, architecture))
            options = ["--verbose", f"--gpu-name=sm_{architecture}", "--output-file", tmp_path / "out"]
            run = subprocess.run(
                [pathfinder.find_nvidia_binary_utility("ptxas"), *options, file], capture_output=True, text=True
            )
            assert run.returncode == 0, run.stderr
            assert set(re.findall(r"(\d+) bytes spill", run.stderr)) == {"0"}, run.stderr
    _assembled.update(texts)
