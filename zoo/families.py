"""The smallest model of each timm family. `python -m zoo.families` chooses them again, for a newer timm."""

from __future__ import annotations

import contextlib
from pathlib import Path

import torch
from torch import nn

from zoo.subject import Call, Subject

_CHOSEN = Path(__file__).with_name("families.txt")
_MOST_PARAMETERS = 100_000_000
_SMALL_SIDE = 64


def names() -> list[str]:
    return _CHOSEN.read_text().split()


def build(name: str, is_small: bool) -> Subject:
    import timm

    model = timm.create_model(name).eval()
    channels, height, width = model.pretrained_cfg["input_size"]
    if is_small and _accepts(model, (1, channels, _SMALL_SIDE, _SMALL_SIDE)):
        height = width = _SMALL_SIDE
    # A model of fixed size rejects the last, and so must we.
    sizes = [(1, height, width), (2, height, width), (1, height + 33, width + 32)]
    example, *others = (Call((torch.randn(batch, channels, *size),)) for batch, *size in sizes)
    # Statistics from a few other samples can make a deep model's activations explode on these.
    enliven(model, torch.cat([*example.args, *others[0].args]))
    return Subject(model, example, others)


def enliven(model: nn.Module, *inputs: object) -> None:
    """Fresh models silence their branches with scales near zero, and a fault there would not show."""
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_silent = name.endswith(("weight", "gain", "scale")) and parameter.abs().max() < 1e-4
            if is_silent and parameter.dim() > 1 and parameter[0].numel() > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            elif is_silent or "gamma" in name.rpartition(".")[2]:
                parameter.uniform_(0.3, 0.7)
        for norm in norms:
            norm.momentum, norm.training = 1.0, True
            # A few samples can give a variance near zero, which would magnify every rounding error.
            norm.eps = max(norm.eps, 1e-2)
            if norm.affine:
                norm.weight.uniform_(0.3, 0.7)
                norm.bias.normal_(std=0.1)
        if norms:
            model(*inputs)
    model.eval()


def _accepts(model: nn.Module, shape: tuple[int, ...]) -> bool:
    with contextlib.suppress(AssertionError, RuntimeError, ValueError), torch.no_grad():
        model(torch.zeros(shape))
        return True
    return False


class _TooLarge(BaseException):
    pass


def _parameter_count(name: str, limit: int) -> int:
    """Or `limit`, as soon as the model that is being built has that many."""
    import timm

    count = 0

    def add(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        nonlocal count
        count += parameter.numel()
        if count >= limit:
            raise _TooLarge

    with nn.modules.module.register_module_parameter_registration_hook(add), contextlib.suppress(_TooLarge):
        with torch.device("meta"):
            model = timm.create_model(name)
        return sum(parameter.numel() for parameter in model.parameters())
    return limit


def _choose() -> None:
    import timm

    chosen = []
    for family in timm.list_modules():
        best, least = None, _MOST_PARAMETERS
        # Names tend to put a family's small members last ("tiny") or first ("18").
        members = timm.list_models(module=family)
        for name in dict.fromkeys([*members[-1:], *members]):
            if (count := _parameter_count(name, least)) < least:
                best, least = name, count
        chosen += [best] if best else []
    _CHOSEN.write_text("\n".join(chosen) + "\n")


if __name__ == "__main__":
    _choose()
