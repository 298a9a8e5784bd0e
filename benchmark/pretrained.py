"""Workloads with real weights and inputs. Calibration and judging take different photographs and texts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

Calls = tuple[tuple[Tensor, ...], ...]
# The model, the calls to calibrate on, and those to judge on.
Built = tuple[nn.Module, Calls, Calls]

_COUNT = 32


class _Field(nn.Module):
    """A model of transformers with tensors in and one tensor out, which every exporter can handle."""

    def __init__(self, inner: nn.Module, result: str, *arguments: str) -> None:
        super().__init__()
        self.inner, self.result, self.arguments = inner, result, arguments

    def forward(self, first: Tensor, second: Tensor | None = None) -> Tensor:
        return self.inner(**dict(zip(self.arguments, (first, second), strict=False)))[self.result]


def _crops(photographs: Sequence[Any], mean: Sequence[float], std: Sequence[float]) -> Calls:
    from torchvision.transforms import v2

    steps = (
        v2.ToImage(),
        v2.RandomResizedCrop(224, (0.3, 1.0)),
        v2.ToDtype(torch.float32, True),
        v2.Normalize(mean, std),
    )
    crop = v2.Compose(steps)
    return tuple((torch.as_tensor(crop(photographs[k % len(photographs)]))[None].clone(),) for k in range(_COUNT))


def _on_photographs(model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> Built:
    from skimage import data
    from sklearn.datasets import load_sample_images

    china, flower = (image.copy() for image in load_sample_images().images)
    seen = data.astronaut(), data.coffee(), china, data.immunohistochemistry()
    unseen = data.chelsea(), data.rocket(), flower, data.stereo_motorcycle()[0]
    return model.eval(), _crops(seen, mean, std), _crops(unseen, mean, std)


def _classifier(name: str) -> Built:
    import timm

    model = timm.create_model(name, pretrained=True)
    return _on_photographs(model, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def _vit() -> Built:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224", trust_remote_code=False)
    return _on_photographs(_Field(model, "logits", "pixel_values"), [0.5] * 3, [0.5] * 3)


def _encoder(name: str, length: int) -> Built:
    """The texts are pages of Python's own help."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = (kind.from_pretrained(name, trust_remote_code=False) for kind in (AutoTokenizer, AutoModel))
    texts = [" ".join(text.split()) for _, text in sorted(topics.items()) if len(text.split()) > length]
    rows = (tokenizer(text, truncation=True, max_length=length, return_tensors="pt") for text in texts)
    calls = tuple((row["input_ids"], row["attention_mask"]) for row in rows)
    encoder = _Field(model, "last_hidden_state", "input_ids", "attention_mask").eval()
    return encoder, calls[0::2][:_COUNT], calls[1::2][:_COUNT]


BUILDERS: dict[str, Callable[[], Built]] = {
    "real-resnet50": functools.partial(_classifier, "resnet50.a1_in1k"),
    "real-effnetv2": functools.partial(_classifier, "tf_efficientnetv2_b0.in1k"),
    "real-mobilenetv3": functools.partial(_classifier, "mobilenetv3_large_100.ra_in1k"),
    "real-vit": _vit,
    "real-bert": functools.partial(_encoder, "google-bert/bert-base-uncased", 128),
    "real-minilm": functools.partial(_encoder, "sentence-transformers/all-MiniLM-L6-v2", 32),
}
