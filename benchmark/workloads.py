"""What is raced. A workload is named `model`, or `model@size` for another size than its usual one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmark import models, pretrained

STANDARD = ("effnetv2", "mobilenetv3", "resnet50", "unet", "bert", "minilm", "forest")
EXTRA = (
    *("convnext", "resnext", "regnet", "vit", "vit@4x224x224", "resnet50@16x224x224", "mobilenetv3@16x224x224"),
    *("effnetv2@1x384x512", "resnet50@1x97x161", "bert@1x384", "minilm@16x64"),
)


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: tuple[Tensor, ...]
    other_inputs: tuple[Tensor, ...]  # At another size, for an engine that is built at one size and run at another.
    calibration: pretrained.Calls = ()
    judged: pretrained.Calls = ()


def _images(batch: int, height: int, width: int) -> tuple[Tensor, ...]:
    return (torch.randn(batch, 3, height, width),)


def _sentences(batch: int, length: int) -> tuple[Tensor, ...]:
    return torch.randint(models.VOCABULARY, (batch, length)), torch.ones(batch, length, dtype=torch.int64)


def _rows(count: int) -> tuple[Tensor, ...]:
    return (torch.randn(count, models.FEATURES),)


def _heads(length: int) -> tuple[Tensor, ...]:
    return (torch.randn(1, 4, length, 64),)


@dataclass(frozen=True)
class _Recipe:
    model: Callable[[], nn.Module]
    inputs: Callable[..., tuple[Tensor, ...]] = _images
    size: tuple[int, ...] = (1, 224, 224)
    other_size: tuple[int, ...] = (1, 96, 128)


_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_RECIPES = {
    "effnetv2": _Recipe(lambda: models.classifier("tf_efficientnetv2_b0")),
    "mobilenetv3": _Recipe(lambda: models.classifier("mobilenetv3_large_100")),
    "resnet50": _Recipe(lambda: models.classifier("resnet50")),
    "unet": _Recipe(models.unet, size=(1, 256, 256)),
    "bert": _Recipe(models.TextEncoder, _sentences, (1, 128), (1, 17)),
    "minilm": _Recipe(lambda: models.TextEncoder(**_MINILM), _sentences, (1, 32), (1, 17)),
    "forest": _Recipe(models.Forest, _rows, (10_000,), (50,)),
    "convnext": _Recipe(lambda: models.classifier("convnext_tiny")),
    "resnext": _Recipe(lambda: models.classifier("resnext50_32x4d")),
    "regnet": _Recipe(lambda: models.classifier("regnety_008")),
    # Its table of positions fixes the size of the image, so only the batch can differ.
    "vit": _Recipe(lambda: models.classifier("vit_small_patch16_224"), other_size=(2, 224, 224)),
    "attention": _Recipe(models.SelfAttention, _heads, (8192,), (100,)),
    "tiny": _Recipe(lambda: nn.Sequential(nn.Linear(models.FEATURES, 8), nn.ReLU()).eval(), _rows, (1,), (5,)),
}


def parse(name: str) -> tuple[str, tuple[int, ...]]:
    model, _, size = name.partition("@")
    if model not in _RECIPES:
        raise ValueError(f"no model {model!r}: choose from {', '.join(_RECIPES)}")
    usual = _RECIPES[model].size
    if not size:
        return model, usual
    if len(size.split("x")) != len(usual) or not all(map(str.isdigit, size.split("x"))):
        raise ValueError(f"a size of {model} is written like {model}@{'x'.join(map(str, usual))}")
    return model, tuple(map(int, size.split("x")))


def build(name: str) -> Workload:
    torch.manual_seed(0)
    if name in pretrained.BUILDERS:
        module, calibration, judged = pretrained.BUILDERS[name]()
        return Workload(module, tuple(x.clone() for x in judged[0]), (), calibration, judged)
    model, size = parse(name)
    recipe = _RECIPES[model]
    return Workload(recipe.model(), recipe.inputs(*size), recipe.inputs(*recipe.other_size))


def inputs_of(model: str, batch: int) -> tuple[Tensor, ...]:
    """Of the usual size, but for the batch."""
    return _RECIPES[model].inputs(batch, *_RECIPES[model].size[1:])


def run_and_count(workload: Workload) -> tuple[Tensor, int]:
    """Eager's result, and the FLOPs of its convolutions, matrix products and attention."""

    def attention(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])

    # PyTorch's counter knows only the GPU's attention kernels.
    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        return workload.model(*workload.inputs), counter.get_total_flops()
