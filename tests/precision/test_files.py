"""A plan in a saved file, on the command line and in an export to C."""

import json
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import samewise
from lowering_all import like, relative_error, target_with
from samewise.cli import main
from samewise.codegen.targets import runnable_targets
from samewise.export.interface import Status
from samewise.saving.container import PRECISION, pack, unpack

MODEL = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 128, 1), nn.ReLU(), nn.Conv2d(128, 128, 3, padding=1)
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(2), nn.Flatten()).eval(), (torch.randn(1, 3, 26, 26),)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The model and its file, in formats that every CPU has."""
    folder, namespace = tmp_path_factory.mktemp("tolerant"), {}
    exec(MODEL, namespace)
    (folder / "tolerant.py").write_text(MODEL)
    (folder / "images").mkdir()
    for number, image in enumerate(np.random.default_rng(0).standard_normal((16, 3, 26, 26))):
        np.save(folder / "images" / f"{number}.npy", image)
    options = ["--tolerance", "0.1", "--calibration", str(folder / "images"), "-o", str(folder / "saved")]
    with target_with(**like("avx2")):
        assert main(["compile", f"{folder}/tolerant.py:build", *options]) == 0
    return namespace["build"]()[0], folder / "saved"


def test_the_command_calibrates_on_files_and_writes_format_2(saved):
    (model, path), x = saved, torch.randn(2, 3, 20, 31)
    assert b'"format 2 sha256' in path.read_bytes()[:200]
    results = [samewise.load(path, target=target)(x) for target in runnable_targets()]
    assert 1e-3 < relative_error(results[0], model(x)) <= 0.1
    assert all(relative_error(each, results[0]) < 0.02 for each in results)
    assert samewise.load(path).precision.samples == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--tolerance", "-1"], "positive"), (["--calibration", "x.npy"], "serves a"), (["--drop-float32"], "needs a")],
)
def test_the_command_refuses_bad_options(options, message, tmp_path, capsys):
    assert main(["compile", "timm:none", "-o", str(tmp_path / "saved"), *options]) != 0
    assert message in capsys.readouterr().err


@target_with(**like("avx2"))
def test_a_file_without_float32_weights_is_half_the_size_and_holds_the_tolerance(tmp_path):
    model, samples = nn.Linear(256, 256), [(torch.randn(48, 256),) for _ in range(8)]
    fast = samewise.compile(model, samples[0], tolerance=1e-3, calibration=samples)
    fast.save(tmp_path / "whole"), fast.save(tmp_path / "half", keep_float32=False)
    assert (tmp_path / "half").stat().st_size < 0.55 * (tmp_path / "whole").stat().st_size
    samewise.load(tmp_path / "half").save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "half").read_bytes()
    loaded = samewise.load(tmp_path / "half")
    errors = [relative_error(loaded(*each), model(*each)) for each in samples]
    assert np.mean(errors) == pytest.approx(loaded.precision.error, rel=0.02) and max(errors) <= 1e-3
    for plain in (samewise.compile(model, samples[0]), samewise.load(tmp_path / "whole")):
        with pytest.raises(ValueError, match="drop its float32"):
            plain.save(tmp_path / "refused", keep_float32=False)


def test_a_file_with_nothing_lowered_is_of_format_1(tmp_path):
    samewise.compile(nn.Linear(4, 4), torch.randn(2, 4), tolerance=0.1).save(tmp_path / "saved")
    assert b'"format 1 sha256' in (tmp_path / "saved").read_bytes()[:200]


@pytest.mark.parametrize(
    "forge",
    [
        lambda plan, arrays: plan["layers"][1].__setitem__(3, "int3"),
        lambda plan, arrays: plan["layers"][1].__setitem__(4, 3),
        lambda plan, arrays: plan["layers"][1].__setitem__(1, 63),
        lambda plan, arrays: plan["narrowed"].append("0.weight"),
        lambda plan, arrays: plan.pop("error"),
        lambda plan, arrays: arrays.update({f"{PRECISION}.balance.1": np.zeros((2, 64), np.float32)}),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(forge, saved, tmp_path):
    with saved[1].open("rb") as file:
        arrays = unpack(file, saved[1].stat().st_size)[0]
    forge(plan := json.loads(arrays[PRECISION].tobytes()), arrays)
    (tmp_path / "forged").write_bytes(pack(arrays | {PRECISION: np.frombuffer(json.dumps(plan).encode(), np.uint8)}))
    with pytest.raises(samewise.LoadError):
        samewise.load(tmp_path / "forged")


def exported(path, target, folder):
    """A function that runs the export on an image, under qemu if the target is not this machine's."""
    is_arm = target.startswith("neon")
    compiler = ["aarch64-linux-gnu-gcc", "-static"] if is_arm else ["cc"]
    emulator = ["qemu-aarch64"] if is_arm else ["qemu-x86_64"] if "-" in target else []
    if platform.machine() != "x86_64" or not all(map(shutil.which, (compiler[0], *emulator))):
        pytest.skip("needs an x86 machine with a cross compiler and qemu")
    assert main(["export-c", str(path), "-o", str(folder), "--target", target]) == 0
    source = Path(__file__).parents[2] / "examples" / "classify.c"
    subprocess.run([*compiler, source, "model.o", "-I.", "-lm", "-lpthread", "-o", "run"], cwd=folder, check=True)

    def run(x, lacking=None):
        """The scores. A CPU that is `lacking` a feature must be refused."""
        x.numpy().tofile(folder / "image")
        command = [*emulator, *["-cpu", lacking] * bool(lacking), "./run", "model.weights", "image"]
        done = subprocess.run(
            [*command, *map(str, x.shape[2:])], cwd=folder, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == (Status.BAD_CPU if lacking else Status.OK), done.stderr
        assert not lacking or f"cannot run code for {target}" in done.stderr
        return torch.from_numpy(np.array(done.stdout.split(), np.float32))

    return run


@pytest.mark.parametrize("target", ["avx2", "neon", "neon-dot", "avx2-vnni"])
def test_an_export_gives_what_the_loaded_model_does(target, saved, tmp_path):
    (model, path), image = saved, torch.randn(1, 3, 14, 19)
    run = exported(path, target, tmp_path)
    if lacking := {"neon-dot": "cortex-a53", "avx2-vnni": "Haswell"}.get(target):
        run(image, lacking)
    if target != "avx2-vnni":
        got = run(image)
        assert relative_error(got, samewise.load(path)(image)[0]) < 0.2 * relative_error(got, model(image)[0])
        image[0, 0, 0, 0] = torch.inf
        assert torch.equal(run(image).isnan(), model(image)[0].isnan())


def test_a_plan_that_was_made_with_amx_holds_on_other_cpus(tmp_path):
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 1024, 4, 4)
    model, path = nn.Sequential(*layers, nn.Flatten()), tmp_path / "saved"
    *samples, (image,) = [(torch.randn(1, 3, 18, 34),) for _ in range(5)]
    with target_with(**like("avx512-amx")):
        fast = samewise.compile(model, samples[0], tolerance=0.03, calibration=samples)
        fast.save(path)
        with_amx = fast(image)
    assert {layer.format for layer in fast.precision.layers} >= {"bfloat16", "full int8"}
    error = relative_error(with_amx, model(image))
    assert relative_error(samewise.load(path)(image), model(image)) < 1.05 * error
    run = exported(path, "neon-bf16", tmp_path)
    run(image, lacking="neoverse-n1")
    assert relative_error(run(image), with_amx[0]) < 0.2 * error
    exported(path, "avx512-amx", tmp_path)(image, lacking="Haswell")
