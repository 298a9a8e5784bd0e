"""`format_1.samewise` was saved by the first release, and every later one must run it. Never save it again."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import samewise
from samewise.codegen.targets import runnable_targets

FILE = Path(__file__).with_name("format_1.samewise")


def _expected(image, tags, scale):
    """The model, in NumPy: a padded convolution, pooled in a way that depends on the height, then scored."""
    weights = safetensors.numpy.load_file(FILE)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3))
    features = np.einsum("nchwij,ocij->nohw", windows, weights["conv.weight"]) + weights["conv.bias"][:, None, None]
    pooled = (np.mean if image.shape[2] > 4 else np.max)(np.maximum(features, 0), (2, 3))
    return pooled @ weights["tags.weight"][tags].T * scale


@pytest.mark.parametrize("target", runnable_targets())
def test_a_file_of_format_1_runs(target):
    model, tags = samewise.load(FILE, target=target), np.array([4, 0, 3])
    for calls, (height, scale) in enumerate([(9, 0.5), (3, 2.0)], 1):
        image = np.random.randn(2, 3, height, 6).astype(np.float32)
        result = model(image, tags, scale=scale)
        np.testing.assert_allclose(result["scores"], _expected(image, tags, scale), rtol=1e-4, atol=1e-5)
        assert (result["late"].tolist(), result["calls"], result["rows"]) == ([4, 3], calls, height)
    with pytest.raises(IndexError):
        model(image, tags + 1, scale=1.0)
    with pytest.raises(ValueError, match="rejects"):
        model(image[..., :5], tags, scale=1.0)


_WITHOUT_PYTORCH = """
import importlib, pickle, pkgutil, sys
import numpy as np

class Absent:
    def find_spec(self, name, *_):
        assert name.partition(".")[0] != "torch", "PyTorch was asked for"

sys.meta_path.insert(0, Absent())
import samewise

for stage in ("ir", "operators", "passes", "codegen", "cpu", "weights", "compiler", "runtime"):
    package = importlib.import_module(f"samewise.{stage}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith(("fallback", "first_call", "gpu", "launches")):
            importlib.import_module(module.name)
model = pickle.loads(pickle.dumps(samewise.load(sys.argv[1])))
assert str(model.explain())
print(model(np.ones((2, 3, 5, 4), np.float32), np.array([1]), scale=1.0)["scores"].shape)
"""


def test_everything_from_operators_to_runtime_works_without_pytorch():
    assert subprocess.check_output([sys.executable, "-c", _WITHOUT_PYTORCH, FILE], text=True) == "(2, 1)\n"
