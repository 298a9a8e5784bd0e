"""The kernel of `IntegerDepthwise`. A task is a patch of one image, in one share of the channels.

It copies the patch with its halo, and rounds each channel by its own largest element. A pixel then becomes the word
that starts at it, so one dot takes several taps of a row. The patches depend on the image's size alone.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from samewise.codegen.builder import Register, Variable
from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.cpu.kernels.tiles import by_height, even_part
from samewise.cpu.kernels.windows import RUNS, Ending
from samewise.cpu.kernels.words import Words, anywhere, larger, magnitude
from samewise.ir.expr import Term
from samewise.ir.formats import TINY
from samewise.ir.integer_layers import SHARE, IntegerDepthwise

# With its halo, a patch of so many outputs about fills the first-level cache.
_MOST_ROWS, _MOST_PIXELS = 16, 256


class _Patch(NamedTuple):
    """The outputs of a task: `rows` from `top`, `columns` from `left`, and the channels from `channel`."""

    image: Register
    top: Register
    left: Register
    channel: Register
    rows: Register
    columns: Register


def patch_shape(rows: Term, columns: Term) -> tuple[Term, Term]:
    band = even_part(rows, _MOST_ROWS)
    return band, even_part(columns, _MOST_PIXELS // band)


def integer_depthwise_kernel(node: IntegerDepthwise, context: Context) -> Kernel:
    return _Generator(node, Frame(context)).kernel()


class _Generator:
    def __init__(self, node: IntegerDepthwise, frame: Frame) -> None:
        self.node, self.frame, self.f, self.lanes = node, frame, frame.function, frame.target.lanes
        self.words, self.ending = Words(frame, node.format), Ending(frame, node)
        self.shares, self.height, self.width, _ = node.filters.fixed_shape
        self.steps = node.words.fixed_shape[2]
        self.units, self.kept = self.f.stack(4 * SHARE), self.f.stack(4 * RUNS[-1] * self.lanes)

    def kernel(self) -> Kernel:
        frame, f, node = self.frame, self.f, self.node
        images, _, rows, columns = node.extents
        band, strip = patch_shape(rows, columns)
        # The last word starts before the patch, and a short run reads on beyond it.
        before, after = self.words.length - 1, RUNS[-1] * node.stride[1]
        self.pixels = frame.scratch(4 * SHARE * (before + math.prod(self._with_halo(band, strip)) + after))
        self.pixels = self.pixels.at(before * SHARE)
        counts = [images, (rows + band - 1) // band, (columns + strip - 1) // strip, self.shares]
        with frame.tasks(counts) as (image, row, column, share):
            top, left = row * frame.size(band), column * frame.size(strip)
            tall = f.minimum(frame.size(band), frame.size(rows) - top)
            wide = f.minimum(frame.size(strip), frame.size(columns) - left)
            patch = _Patch(image, top, left, share * SHARE, tall, wide)
            self.rows, self.columns = self._with_halo(tall, wide)
            peaks = self._copy(patch)
            is_finite = ~anywhere(~(peaks < math.inf))
            with f.when(is_finite):
                self._round(peaks, patch.channel)
            self._sum(patch, is_finite)
        outputs = math.prod(node.extents)
        cycles = outputs * (self.height * self.steps + 16) // self.lanes
        return frame.finish(
            "integer_depthwise", node, math.prod(counts), cycles, 2 * outputs * self.height * self.width
        )

    def _with_halo(self, rows: Any, columns: Any) -> tuple[Any, Any]:
        """Of sizes, or of registers."""
        down, across = self.node.stride
        return (rows - 1) * down + ((self.height - 1) * self.node.row_step + 1), (columns - 1) * across + self.width

    def _copy(self, patch: _Patch) -> Register:
        """Returns the largest magnitude of each channel."""
        frame, f, node = self.frame, self.f, self.node
        channels, height, width = map(frame.size, node.input.shape[1:])
        top = patch.top * node.stride[0] - frame.size(node.padding[0])
        left = patch.left * node.stride[1] - frame.size(node.padding[1])
        mask = None if node.input.shape[1] % SHARE == 0 else f.first_lanes(channels - patch.channel, SHARE)
        peaks = f.variable(0.0, "float", SHARE)
        with f.loop(0, self.rows) as i:
            corner = ((patch.image * height + top + i) * width + left) * channels + patch.channel
            inside = f.select(f.compare("ult", top + i, height), width, 0)
            with f.loop(0, self.columns) as j:
                source = frame.pointer(node.input).at(corner + j * channels)
                x = f.load(
                    f.select(f.compare("ult", left + j, inside), source, f.zeros(4 * SHARE)), "float", SHARE, mask
                )
                f.store(x, self.pixels.at((i * self.columns + j) * SHARE))
                peaks.set(larger(peaks.get(), magnitude(x)))
        return peaks.get()

    def _round(self, peaks: Register, channel: Register) -> None:
        """A word that runs past the end of its row does so with taps that are zero."""
        f, words = self.f, self.words
        unit = peaks * (1 / self.node.format.activations.peak) + TINY
        f.store(unit * f.load(self.frame.pointer(self.node.scales).at(channel), lanes=SHARE), self.units)
        factor, word = f.binary("fdiv", 1.0, unit), f.variable(0, "i32", SHARE)
        with f.loop(0, (self.rows * self.columns + (words.length - 1)) * SHARE, SHARE) as k:
            integer = words.rounded(f.load(self.pixels.at(k), lanes=SHARE), factor, words.offset)
            word.set(f.binary("lshr", word.get(), words.bits) | f.binary("shl", integer, 32 - words.bits))
            f.store(word.get(), self.pixels.at(k - (words.length - 1) * SHARE))

    def _sum(self, patch: _Patch, is_rounded: Register) -> None:
        frame, f, node, words = self.frame, self.f, self.node, self.words
        runs = (patch.columns + (RUNS[-1] - 1)) // RUNS[-1]
        length = (patch.columns + runs - 1) // runs
        with f.loop(0, f.minimum(frame.size(node.extents[1]) - patch.channel, SHARE), self.lanes) as c:
            taps = frame.pointer(node.words).at(patch.channel * (self.height * self.steps) + c)
            filters = frame.pointer(node.filters).at(patch.channel * (self.height * self.width) + c)
            start = f.variable(words.zeros())
            with f.loop(0, self.height * self.steps) as k:
                start.set(words.without_offset(start.get(), self._load(taps, k)))
            with (
                self.ending.channels(patch.image, self.ending.lanes(node.extents[1], patch.channel + c)),
                f.loop(0, patch.rows) as y,
                f.loop(0, patch.columns, length) as x,
            ):
                corner = self.pixels.at((y * node.stride[0] * self.columns + x * node.stride[1]) * SHARE + c)
                valid = f.minimum(length, patch.columns - x)
                with f.when(is_rounded):
                    by_height(f, valid, RUNS, functools.partial(self._sum_run, corner, taps, start.get(), c))
                with f.when(~is_rounded):
                    self._sum_plainly(corner, filters, valid)
                with f.loop(0, valid) as k:
                    total = f.load(self.kept.at(k * self.lanes), lanes=self.lanes)
                    self.ending.store(patch.top + y, patch.left + x + k, total)

    def _sum_run(self, corner: Register, taps: Register, start: Register, channel: Register, outputs: int) -> None:
        """Each word of pixels is loaded once for all the outputs that it reaches."""
        f, words, across = self.f, self.words, self.node.stride[1]
        sums: list[Variable] = [f.variable(start) for _ in range(outputs)]
        uses = sorted((x * across + j * words.length, x, j) for x in range(outputs) for j in range(self.steps))
        with f.loop(0, self.height) as i:
            row = corner.at(i * self.columns * (self.node.row_step * SHARE))
            tap: Callable[[int], Register] = functools.cache(lambda j: self._load(taps, i * self.steps + j))
            for column, reached in itertools.groupby(uses, key=lambda use: use[0]):
                pixels = self._load(row, column)
                for _, x, j in reached:
                    sums[x].set(words.add(sums[x].get(), pixels, tap(j)))
        unit = f.load(self.units.at(channel), lanes=self.lanes)
        for x, total in enumerate(sums):
            f.store(words.as_floats(total.get()) * unit, self.kept.at(x * self.lanes))

    def _sum_plainly(self, corner: Register, filters: Register, outputs: Register) -> None:
        f, node = self.f, self.node
        with f.loop(0, outputs) as x:
            total = f.variable(0.0, "float", self.lanes)
            with f.loop(0, self.height) as i, f.loop(0, self.frame.size(self.width)) as j:
                pixel = self._load(corner, i * node.row_step * self.columns + x * node.stride[1] + j)
                total.set(f.fma(pixel, self._load(filters, i * self.width + j), total.get()))
            f.store(total.get(), self.kept.at(x * self.lanes))

    def _load(self, shares: Register, number: Register | int) -> Register:
        return self.f.load(shares.at(number * SHARE), lanes=self.lanes)
