"""Real architectures on a GPU, compiled once and called at other sizes."""

import pytest
import torch

from benchmark import models
from sameness import within_share_of_largest

SHARES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 2e-1}


def assert_one_variant_serves(gpu, model, calls, dtype):
    model = model.to(dtype)
    gpu.assert_same(model, *calls, variants=1, mismatch=within_share_of_largest(SHARES[dtype]))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("tf_efficientnetv2_b0", torch.float32), ("resnet50", torch.float32), ("resnet18", torch.bfloat16)],
    ids=str,
)
def test_classifier(gpu, name, dtype):
    calls = [(torch.randn(n, 3, *size).to(dtype),) for n, *size in ((1, 64, 64), (2, 97, 65), (1, 33, 130), (1, 1, 1))]
    assert_one_variant_serves(gpu, models.classifier(name, 96), calls, dtype)


def test_unet(gpu):
    calls = [(torch.randn(n, 3, *size),) for n, *size in ((1, 32, 32), (2, 52, 20), (1, 30, 32))]
    assert_one_variant_serves(gpu, models.unet(), calls, torch.float32)


@pytest.mark.parametrize("dtype", SHARES, ids=str)
def test_bert(gpu, dtype):
    def sentences(*lengths):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        return torch.randint(1, 500, mask.shape) * mask, mask

    unknown_token = (torch.tensor([[3, 500]]), torch.ones(1, 2, dtype=torch.int64))
    calls = [sentences(16), sentences(33, 5, 20), unknown_token, sentences(1)]
    assert_one_variant_serves(gpu, models.TextEncoder(vocab_size=500, num_hidden_layers=2), calls, dtype)
