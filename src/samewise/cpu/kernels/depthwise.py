"""The kernel of `Depthwise`. A task is a run of pixels in one row: each input is loaded once for all that it reaches.

Where a vector holds several small groups, each member of a group is spread over the group's lanes in turn.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from samewise.codegen.builder import Register, Variable
from samewise.codegen.emitter import Lanes
from samewise.codegen.kernel import THREADS, Context, Frame, Kernel, Region
from samewise.cpu.kernels.tiles import outgrows_caches
from samewise.cpu.kernels.windows import RUNS, Ending, Pixels
from samewise.ir.scalars import maximum, select
from samewise.ir.tiled import Depthwise
from samewise.system.memory import LINE

_MOST_UNROLLED_TAPS = 9
# A small image has too few runs for the threads, so a task takes only a share of the channels: whole cache lines.
_FEW_TASKS, _SHARE = 8, 96


def depthwise_kernel(node: Depthwise, context: Context) -> Kernel:
    frame = Frame(context)
    f, count, longest = frame.function, context.target.lanes, RUNS[-1]
    images, channels, rows, columns = node.extents
    _, height, group, width, _ = node.filters.fixed_shape
    (down, across), (row_step, column_step) = node.stride, node.dilation
    pixels = Pixels(frame, node, height, (longest - 1) * across + (width - 1) * column_step + 1)
    ending, kept = Ending(frame, node), f.stack(4 * longest * count)
    runs = (columns + longest - 1) // longest
    length = frame.size((columns + runs - 1) // maximum(runs, 1))

    def each_row() -> Iterator[tuple[Register, Register]]:
        if group == 1 and height * width <= _MOST_UNROLLED_TAPS:
            yield from ((f.constant(i), f.constant(0)) for i in range(height))
            return
        with f.loop(0, height) as i, f.loop(0, group) as member:
            yield i, member

    def add_row(sums: list[Variable], i: Register, member: Register, filters: Register, lanes: Lanes) -> None:
        weights = [f.load(filters.at(j * count), lanes=count) for j in range(width)]
        uses = sorted((x * across + j * column_step, x, j) for x in range(len(sums)) for j in range(width))
        for column, reached in itertools.groupby(uses, key=lambda use: use[0]):
            pixel = pixels.load(i, column, lanes)
            if group > 1:
                pixel = f.permute(
                    pixel, f.sequence([lane - lane % group for lane in range(count)]) + member.resize("i32")
                )
            for _, x, j in reached:
                sums[x].set(f.fma(pixel, weights[j], sums[x].get()))

    def fetch_next_run(pixel: Register, channel: Register) -> None:
        """Its outputs, and the rows of its input that no row above has read. Hardware does not follow these strides."""
        stride = frame.size(channels)
        for i in range(max(height - down, 0), height):
            with f.loop(0, min(longest * across, pixels.stride)) as column:
                f.prefetch(pixels.address(i, column).at(channel + length * across * stride))
        with f.loop(0, longest) as x:
            f.prefetch(frame.pointer(node.output).at((pixel + length + x) * stride + channel))

    is_large = outgrows_caches(frame, node.input) & ~frame.is_stage
    share = select(images * rows * runs < _FEW_TASKS * THREADS, _SHARE, maximum(channels, 1))
    counts = [(channels + share - 1) // share, images, rows, runs]
    # A stage does the tasks of the first share, each for all the channels.
    ending.offer(Region(images * rows * runs))
    taken = f.select(frame.is_stage, frame.size(channels), frame.size(share))
    with frame.tasks(counts) as (part, image, row, run):
        left, first = run * length, part * taken
        valid = f.minimum(length, frame.size(columns) - left)
        pixels.point_at(image, row * down, left * across, row_step)
        with f.loop(first, f.minimum(first + taken, frame.size(channels)), count) as c:
            lanes = ending.lanes(channels, c)
            with f.when(is_large & (c % (LINE // 4)).equals(0)):
                fetch_next_run(((image * frame.size(rows) + row) * frame.size(columns) + left), c)
            filters = frame.pointer(node.filters).at(c * (height * group * width))
            for outputs in RUNS:
                with f.when((valid >= longest) if outputs == longest else (valid < longest)):
                    sums = [f.variable(0.0, "float", count) for _ in range(outputs)]
                    for i, member in each_row():
                        add_row(sums, i, member, filters.at((i * group + member) * (width * count)), lanes)
                    for x, total in enumerate(sums):
                        f.store(total.get(), kept.at(x * count))
            with ending.channels(image, lanes), f.loop(0, valid) as offset:
                ending.store(row, left + offset, f.load(kept.at(offset * count), lanes=count))

    steps = math.prod(node.extents) * height * width * group
    cycles = (steps + 16 * math.prod(node.extents)) // count
    return frame.finish("depthwise", node, math.prod(counts), cycles, 2 * steps)
