"""A loaded model is called as the model was, and with NumPy's arrays."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import samewise
from samewise.cli.files import write_arrays


def loaded(path, model, *example):
    samewise.compile(model, example).save(path / "model")
    return samewise.load(path / "model")


def test_arguments_that_were_positional_may_come_by_name(tmp_path):
    def model(image, boxes, scale):
        return image * scale - boxes[0] * boxes[1]

    image, boxes = torch.randn(3), [torch.randn(3), torch.randn(1)]
    fast = loaded(tmp_path, model, image, boxes, 2.0)
    for _ in range(2):
        torch.testing.assert_close(fast(scale=3.0, boxes=boxes, image=image), model(image, boxes, 3.0))
        torch.testing.assert_close(fast(image, boxes, scale=2.0), model(image, boxes, 2.0))
    for args, kwargs in (((image, boxes), {"factor": 2.0}), ((image, boxes, 2.0), {"scale": 2.0})):
        with pytest.raises(samewise.CompileError, match="was not saved for"):
            fast(*args, **kwargs)


def test_bfloat16_goes_in_and_comes_out_as_numbers(tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            y = x * self.bias
            return y, y[1:], self.bias, x[0]

    model, x = Model(1, 3).bfloat16(), torch.randn(2000, 3).bfloat16()
    fast = loaded(tmp_path, model, x[:2])
    for rows in (x[:4], x[:4], x):
        for ours, theirs in zip(fast(rows.float().numpy().astype(ml_dtypes.bfloat16)), model(rows), strict=True):
            assert ours.dtype == ml_dtypes.bfloat16
            assert ours.astype(np.float32).tolist() == theirs.tolist()


def test_files_of_results_keep_the_values_of_bfloat16(tmp_path):
    arrays = {"y": np.array([1.5, -3], ml_dtypes.bfloat16)}
    assert np.load(write_arrays(tmp_path / "y.npy", arrays)).tolist() == [1.5, -3]
    assert safetensors.torch.load_file(write_arrays(tmp_path / "y.safetensors", arrays))["y"].tolist() == [1.5, -3]
