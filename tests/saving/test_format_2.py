"""`format_2.samewise` has a layer in each format, and narrowed weights. Every later release must run it."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import samewise
from samewise.codegen.targets import runnable_targets

FILE = Path(__file__).with_name("format_2.samewise")
ERRORS = {"int16": 1e-3, "int8 weights": 0.01, "int8": 0.03, "int4 weights": 0.12}


@pytest.mark.parametrize("target", runnable_targets())
def test_a_file_of_format_2_runs(target):
    model, stored = samewise.load(FILE, target=target), safetensors.numpy.load_file(FILE)
    assert [layer.format for layer in model.precision.layers] == list(ERRORS)
    x = np.random.default_rng(0).standard_normal((50, 64), np.float32) + 1
    for k, (result, most) in enumerate(zip(model(x), ERRORS.values(), strict=True)):
        expected = x @ (stored[f"layers.{k}.weight"] * stored[f"samewise.precision.scales.{k}"][:, None]).T
        assert most / 50 < np.linalg.norm(result - expected) / np.linalg.norm(expected) < most
