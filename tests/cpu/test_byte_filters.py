"""Images of bytes are resized to eager's very bits, however their colours lie and on every width of vector."""

import pytest
import torch
import torch.nn.functional as F

import samewise
from inspecting import kernels_of
from lowering_all import like, target_with
from sameness import assert_same_as_eager
from samewise.codegen import llvm
from samewise.codegen.targets import TARGETS


def photograph(height, width, colours=3):
    """Half of its bytes are extreme, so that a cubic filter saturates."""
    return torch.randint(-128, 384, (2, height, width, colours)).clamp(0, 255).byte().permute(0, 3, 1, 2)


def resize(x, height, width):
    return F.interpolate(x, (height, width), mode="bicubic", antialias=True)


@pytest.mark.parametrize(("colours", "target"), [(3, "avx2"), (4, "neon"), (2, "avx512"), (1, "avx2")])
def test_colours_that_lie_side_by_side(colours, target, monkeypatch):
    monkeypatch.setenv("SAMEWISE_GUARD_PAGES", "1")
    sizes = [(20, 31, 7, 9), (41, 300, 3, 17), (5, 9, 11, 70), (7, 33, 7, 8), (9, 65, 4, 65), (2, 2, 3, 2)]
    with target_with(**like(target)):
        assert_same_as_eager(resize, *[(photograph(h, w, colours), *size) for h, w, *size in sizes])


def test_colours_that_lie_apart_after_all():
    views = [photograph(12, 40), photograph(12, 40, 4)[:, :3], photograph(12, 40, 5), photograph(12, 40)[..., 3:]]
    assert_same_as_eager(lambda x: F.interpolate(x, (20, 33), mode="bilinear"), *zip(views))


def test_a_single_pixel_is_an_axis_too():
    assert_same_as_eager(lambda x: resize(resize(x, 1, 1), 3, 2), (photograph(6, 7, 5),))


def test_a_saved_model_resizes_bytes(tmp_path):
    samewise.compile(lambda x: resize(x, 5, 11), (photograph(8, 9),)).save(tmp_path / "resize.sw")
    x = photograph(30, 50)
    assert torch.equal(samewise.load(tmp_path / "resize.sw")(x), resize(x, 5, 11))


@pytest.mark.parametrize("target", ["avx512", "neon"])
def test_code_is_generated_for_other_targets(target):
    kernels = kernels_of(lambda x: resize(x, 70, 70), photograph(8, 9), target=target)
    filters = [llvm.object_code(each.text, TARGETS[target]) for each in kernels if each.kind == "filter"]
    assert len(filters) == 2
