import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

import samewise
from sameness import assert_same_as_eager


def images(*sizes):
    return [(randn(2, 3, height, width),) for height, width in sizes]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_grows_and_crops(mode):
    assert_same_as_eager(lambda x: F.pad(x, (2, 3, -1, 1), mode), *images((5, 6), (3, 20), (4, 2), (2, 3)), variants=1)


def test_max_pool_names_the_first_maximum_and_the_last_nan():
    x = tensor([[[1.0, 1.0, math.nan, math.nan], [0.0, 1.0, math.nan, 2.0], [-math.inf] * 4]])
    assert_same_as_eager(lambda x: F.max_pool2d(x, 2, ceil_mode=True, return_indices=True), (x,))


@pytest.mark.parametrize("count_padding", [False, True])
def test_avg_pool_divides_a_clipped_window_by_its_own_size(count_padding):
    calls = images((6, 8), (7, 9), (1, 2))
    assert_same_as_eager(lambda x: F.avg_pool2d(x, 3, 2, 1, True, count_padding), *calls, variants=1)


def test_a_kernel_may_follow_the_input():
    assert_same_as_eager(lambda x: F.avg_pool2d(x, x.shape[2:]), *images((4, 5), (7, 2), (0, 2)), variants=1)


def test_adaptive_windows_overlap():
    def model(x):
        return F.adaptive_avg_pool2d(x, (3, 5)), F.adaptive_max_pool2d(x, (4, 3), return_indices=True)

    assert_same_as_eager(model, *images((6, 10), (8, 7), (2, 1), (11, 14), (0, 3)), variants=1)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_resizing_rounds_as_each_of_eagers_kernels_does(mode):
    """Eager changes kernels with the size of the output, and they differ where an axis keeps its size."""
    calls = images((10, 8), (4, 6), (4, 150), (1, 700), (90, 1))
    assert_same_as_eager(lambda x: F.interpolate(x, scale_factor=(1.2, 2.3), mode=mode), *calls, variants=1)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resized_in_fixed_point(mode, antialias):
    calls = [(torch.randint(256, (1, 3, *size), dtype=torch.uint8),) for size in [(20, 31), (7, 4), (1, 9)]]
    assert_same_as_eager(lambda x: F.interpolate(x, (7, 9), mode=mode, antialias=antialias), *calls, variants=1)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_survives_points_that_are_not_finite(padding):
    grid = randn(1, 3, 4, 2) * 2
    grid[0, 0, :, 0] = tensor([math.nan, math.inf, -math.inf, 1e30])
    call = (randn(1, 2, 5, 6), grid)
    assert_same_as_eager(lambda x, grid: F.grid_sample(x, grid, padding_mode=padding, align_corners=False), call)


def regions():
    boxes = tensor([[0, 1.5, 2, 9, 14.2], [1, -8, -3, 4, 5], [1, 6, 6, 6, 6], [0, 3, 1, 60, 50]])
    return [(randn(2, 5, 8, 9), boxes), (randn(2, 17, 3, 20), boxes[1:3].clone()), (randn(1, 5, 4, 4), randn(0, 5))]


@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True)])
def test_roi_align(ratio, aligned):
    ops = pytest.importorskip("torchvision.ops")
    assert_same_as_eager(lambda x, boxes: ops.roi_align(x, boxes, (3, 2), 0.5, ratio, aligned), *regions(), variants=1)


def test_roi_pool():
    ops = pytest.importorskip("torchvision.ops")
    assert_same_as_eager(lambda x, boxes: ops.roi_pool(x, boxes, (3, 2), 0.5), *regions(), variants=1)


def test_pixel_unshuffle_returns_an_empty_input_as_it_is():
    assert_same_as_eager(lambda x: F.pixel_unshuffle(x, 2), *images((4, 6), (4, 0), (3, 2)), variants=1)


def test_an_empty_transposed_convolution_asks_for_a_longer_input():
    compiled = samewise.compile(torch.nn.ConvTranspose1d(1, 1, 2, 2, 1), (torch.randn(1, 1, 4),))
    with pytest.raises(RuntimeError, match=r"needs input\.shape\[2\] >= 2, and input has shape \(1, 1, 1\)"):
        compiled(torch.randn(1, 1, 1))
