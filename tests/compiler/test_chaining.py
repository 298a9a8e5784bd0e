"""Kernels that run as a chain give the very bits that they give apart. A small cache makes small tensors worth it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samewise
from inspecting import plan_of, program_in, program_of, shaped
from lowering_all import like, lowered_to, with_cache
from sameness import assert_same_as_eager, within_share_of_largest
from samewise.compiler.planner import blueprint, slicing


class Around(nn.Module):
    """`middle` gets a wide tensor. With `shows`, a later layer reads that too."""

    def __init__(self, middle, shows=False):
        super().__init__()
        self.middle, self.shows = middle, shows
        self.first, self.expand, self.project = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 32, 1), nn.Conv2d(32, 8, 1)
        self.last = nn.Conv2d(32, 8, 3)

    def forward(self, x):
        wide = self.expand(self.first(x)).relu()
        narrow = self.project(self.middle(wide))
        return (narrow * 2, self.last(wide)) if self.shows else narrow.amax(1)


def depthwise(*window, **settings):
    return nn.Conv2d(32, 32, *window, groups=32, **settings)


CHAINED = {
    "depthwise": lambda: depthwise(3, 1, 1),
    "strided": lambda: depthwise(5, 2, 2),
    "dilated": lambda: depthwise(3, 1, 2, 2),
    "rows skipped": lambda: depthwise(1, 3),
    "more padding than window": lambda: depthwise(3, 1, 4),
    "two windows": lambda: nn.Sequential(depthwise(3, 1, 1), nn.ReLU(), depthwise(3, 2, 0)),
    "grouped": lambda: nn.Conv2d(32, 32, 3, 2, 1, groups=2),
    "winograd": lambda: nn.Conv2d(32, 32, 3, 1, 1),
    "winograd, then a window": lambda: nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU(), depthwise(3, 1, 1)),
    "pool": lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
}
APART = {
    "flip": lambda x: x.flip(2) + x,
    "first row": lambda x: x + x[:, :, :1],
    "column mean": lambda x: x - x.mean(2, keepdim=True),
    "another image": lambda x: x + x.flip(0),
    "transpose": lambda x: F.max_pool2d(x.mT, 2),
    "roll": lambda x: F.max_pool2d(x.roll(5, 2), 2),
}
SIZES = [(1, 150, 24), (3, 261, 37), (1, 1603, 21), (2, 5, 5), (0, 9, 9)]


def images():
    return [(torch.randn(count, 8, height, width),) for count, height, width in SIZES]


@pytest.mark.parametrize("middle", CHAINED)
def test_a_chain_gives_the_bits_of_its_kernels(middle, monkeypatch):
    with_cache(monkeypatch, 1 << 20)
    model, calls = Around(CHAINED[middle]()).eval(), images()
    calls[2][0][0, 0, 200, 4] = torch.nan
    chained = assert_same_as_eager(model, *calls, threads=3, mismatch=within_share_of_largest(1e-5))
    _, plan = plan_of(program_in(chained), *calls[2], threads=3)
    assert max(map(len, plan.chains)) >= 3
    monkeypatch.setattr(blueprint, "stages_of", lambda segment: [None] * len(segment.kernels))
    apart = samewise.compile(model, calls[0], threads=1)
    for call in calls:
        torch.testing.assert_close(chained(*call), apart(*call), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("middle", APART)
def test_a_layer_that_reads_far_rows_waits_for_them(middle, monkeypatch):
    with_cache(monkeypatch, 256 << 10)
    assert_same_as_eager(Around(APART[middle]), *images()[:3], threads=2, mismatch=within_share_of_largest(1e-5))


@pytest.mark.parametrize(
    ("name", "changes", "stride", "kind"), [("int8", {}, 2, "integers"), ("bfloat16", like("avx512-amx"), 1, "mixed")]
)
def test_lower_formats_are_chained_too(name, changes, stride, kind, monkeypatch):
    with_cache(monkeypatch, 1 << 20)
    model, (example,), (x,) = Around(nn.Conv2d(32, 32, 3, stride, 1)), *images()[:3:2]
    with lowered_to(name, **changes):
        chained = samewise.compile(model, (example,), threads=2)
        assert any(chain.count(kind) >= 2 for chain in plan_of(program_in(chained), x)[1].chains)
        monkeypatch.setattr(blueprint, "stages_of", lambda segment: [None] * len(segment.kernels))
        assert torch.equal(chained(x), samewise.compile(model, (example,), threads=1)(x))


@pytest.mark.parametrize("middle", ["depthwise", "rows skipped"])
def test_a_tensor_that_is_read_later_is_written_whole(middle, monkeypatch):
    with_cache(monkeypatch, 256 << 10)
    model = Around(CHAINED[middle](), shows=True)
    assert_same_as_eager(model, *images()[:3], threads=2, mismatch=within_share_of_largest(1e-5))


def test_a_chain_within_slices_of_a_batch(monkeypatch):
    """The last slice has one image, of so few pixels that a depthwise kernel alone would share out its channels."""
    with_cache(monkeypatch, 256 << 10)
    monkeypatch.setattr(slicing, "slice_bytes", lambda cache: 8 * 2 * 4 * 128 * 49 + 10_000)
    wide = nn.Conv2d(8, 128, 1), nn.ReLU(), nn.Conv2d(128, 128, 3, 1, 1, groups=128)
    model, x = nn.Sequential(*wide, nn.Conv2d(128, 8, 1)), torch.randn(57, 8, 7, 7)
    fast = assert_same_as_eager(model, (x,), threads=1, mismatch=within_share_of_largest(1e-5))
    _, plan = plan_of(program_in(fast), x)
    assert plan.slices == [8]
    assert any("depthwise" in chain for chain in plan.chains)


def test_the_wide_tensors_of_a_chain_take_no_memory(monkeypatch):
    with_cache(monkeypatch, 1 << 20)
    _, plan = plan_of(program_of(Around(depthwise(3, 1, 1)), *images()[0]), shaped(1, 8, 4000, 256), threads=2)
    assert plan.arena < 4 * 32 * 4000 * 256


def test_few_rows_for_many_threads_are_not_chained(monkeypatch):
    with_cache(monkeypatch, 2 << 20)
    program = program_of(Around(depthwise(5, 1, 2)), *images()[0])
    _, plan = plan_of(program, shaped(1, 8, 16, 512), threads=64)
    assert not any("depthwise" in chain for chain in plan.chains)


def test_a_profile_shows_a_chain_with_all_its_layers(monkeypatch):
    with_cache(monkeypatch, 256 << 10)
    x = torch.randn(1, 8, 403, 9)
    profile = samewise.compile(Around(depthwise(3, 1, 1)), (x,), threads=1).profile(x)
    assert any({"expand", "middle", "project"} <= set(row.layers) for row in profile.kernels if row.kind == "chain")
    assert sum(row.flops for row in profile.kernels) == 2 * 403 * 9 * (8 * 8 + 2 * 8 * 32 + 9 * 32)


def test_three_rows_give_the_same_bits_however_they_are_cut_up(monkeypatch):
    """So few rows are summed in another order by a low tile than by a tall one."""
    with_cache(monkeypatch, 1 << 20)
    model, x = nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 8)), torch.randn(1, 3, 256)
    chained, apart = (samewise.compile(model, (x,), threads=threads) for threads in (3, 1))
    assert plan_of(program_in(chained), x, threads=3)[1].chains
    assert torch.equal(chained(x), apart(x))
