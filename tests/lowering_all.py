"""Forces a format on every layer, for the tests of kernels."""

import contextlib
import dataclasses

import pytest
import torch
from torch import nn

from inspecting import kernels_of
from samewise.codegen.targets import EXTENDED, TARGETS, runnable_targets
from samewise.ir.formats import FORMATS, PrecisionPlan, Rounding
from samewise.passes.apply_plan import apply_plan, layers_of
from samewise.runtime import cpu, variant


class Layers(nn.Module):
    """Each result has been through one lowered layer."""

    def __init__(self):
        super().__init__()
        self.stem, self.linear = nn.Conv2d(3, 10, 5, 2, 2, bias=False), nn.Linear(600, 33, bias=False)
        self.wide = nn.ModuleList(
            nn.Conv2d(24, 20, *geometry, bias=False) for geometry in [(1,), (3, 1, 1), ((1, 3), 2, (0, 2), 2)]
        )
        self.transposed = nn.ConvTranspose2d(24, 9, 2, 2, bias=False)

    def forward(self, x):
        image = (x.repeat(1, 8, 1, 1) * torch.arange(1, 25).view(-1, 1, 1)).sin()
        tokens = image.repeat(1, 25, 1, 1).permute(0, 2, 3, 1)
        return self.stem(x), self.linear(tokens), self.transposed(image), *(layer(image) for layer in self.wide)


@contextlib.contextmanager
def lowered_to(name, side=None, **changes):
    """`changes` are made to this machine's target."""
    lower = variant.lower_recording

    def marked(*args, **kwargs):
        graph = lower(*args, **kwargs)
        rounding = Rounding(FORMATS[name], side=side or (4 if name == "int16" else None))
        return apply_plan(graph, PrecisionPlan(dict.fromkeys(layers_of(graph).values(), rounding)))

    with pytest.MonkeyPatch.context() as patch, target_with(**changes):
        patch.setattr(variant, "lower_recording", marked)
        yield


@contextlib.contextmanager
def target_with(**changes):
    """This machine's target, with those changes."""
    with pytest.MonkeyPatch.context() as patch:
        if changes:
            host = runnable_targets()[0]
            patch.setitem(TARGETS, host, dataclasses.replace(TARGETS[host], name="emulated", **changes))
        yield


def with_cache(monkeypatch, size):
    monkeypatch.setattr(cpu, "with_own_cache", lambda target: dataclasses.replace(target, cache=size))


def like(name):
    """The changes that give this machine's target the tiles of another, and emulations of its dots."""
    target = (TARGETS | EXTENDED)[name]
    return {"lanes": target.lanes, "registers": target.registers, "dots": tuple(dot.emulated for dot in target.dots)}


def kernels_in(model, x, name, target):
    with lowered_to(name), pytest.MonkeyPatch.context() as patch:
        patch.setitem(TARGETS, "wanted", target)
        return kernels_of(model, x, target="wanted", with_folded=False)


def relative_error(ours, theirs):
    return float((ours.double() - theirs.detach().double()).norm() / theirs.detach().double().norm())
