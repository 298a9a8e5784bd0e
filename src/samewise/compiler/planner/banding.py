"""Runs a chain. A task is a band of the last stage's rows, and calls each stage's own kernel for the rows it needs.

A private tensor exists only as a window of rows in the thread's scratch. Its address is shifted so that the kernels can
index it as if it were whole. A thread that goes on to the next band keeps the rows that the two share.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from samewise.codegen.builder import Function, Register
from samewise.codegen.words import Words
from samewise.compiler.planner.chaining import MOST_STAGES
from samewise.compiler.planner.format import KERNELS, NONE, Chain, Head, Planning, Rows, StageRow
from samewise.compiler.planner.placing import whole_lines
from samewise.cpu import pool

# The job's arguments.
WORKSPACE, FIRST_LAUNCH = range(2)
# A thread's scratch starts with the task that would go on from its last, and its progress. The arguments of a stage
# come next, then the windows, and then the stage's own scratch.
_NEXT_TASK, _PROGRESS = range(2)


class _Progress(NamedTuple):
    """Rows of one stage. Its window holds those from `held` to `done`. The band needs those from `low` to `high`."""

    held: Any
    done: Any
    low: Any
    high: Any


_ARGUMENTS = _PROGRESS + MOST_STAGES * len(_Progress._fields)


def own_scratch(p: Planning, chain: Chain) -> Register:
    """The bytes that a thread needs for a chain, besides those of its kernels."""
    return _windows_start(p) + chain.window_bytes  # type: ignore[no-any-return]


def bands_of(p: Planning, chain: Chain) -> Register:
    """For one image."""
    return (p.values[p.stages[chain.last].height] + chain.rows - 1) // chain.rows  # type: ignore[no-any-return]


def _windows_start(p: Planning) -> Register:
    return whole_lines(8 * (_ARGUMENTS + p.blueprint[Head.MOST_ARGUMENTS]))


def bands_function() -> Function:
    """It is called as a kernel is."""
    f = Function("bands", ["ptr", "ptr", "i64", "i64", "ptr"], linkage="internal")
    arguments, _, first, last, scratch = f.parameters
    p = Planning.within(f, Words(arguments).pointer(WORKSPACE))
    chain, words = p.chains[Words(arguments)[FIRST_LAUNCH]], Words(scratch)
    progress, bands = Rows(words.after(_PROGRESS), _Progress), bands_of(p, chain)
    with f.loop(first, last) as task:
        image, band = task // bands, task % bands
        with f.when(~words[_NEXT_TASK].equals(task) | band.equals(0)), f.loop(0, MOST_STAGES) as k:
            progress.update(k, done=0)
        words[_NEXT_TASK] = task + 1
        _find_rows(p, chain, progress, band * chain.rows)
        with f.loop(chain.first, chain.last + 1) as k:
            _run_stage(p, chain, progress, k, image)
    return f


def _find_rows(p: Planning, chain: Chain, progress: Rows[_Progress], top: Register) -> None:
    f = p.function
    start, end = f.variable(top), f.variable(top + chain.rows)
    with f.loop(0, chain.last - chain.first + 1) as back:
        stage, number = p.stages[chain.last - back], chain.last - back - chain.first
        height, unit = p.values[stage.height], stage.alignment
        low = f.maximum(f.minimum(start.get(), height - 1), 0) // unit * unit
        high = f.minimum((f.maximum(end.get(), 1) + unit - 1) // unit * unit, height)
        progress.update(number, low=low, high=high)
        offset = p.values[stage.offset]
        start.set(f.minimum(f.maximum(low, progress[number].done), high - 1) * stage.stride + offset)
        end.set((high - 1) * stage.stride + offset + stage.span)


def _run_stage(p: Planning, chain: Chain, progress: Rows[_Progress], k: Register, image: Register) -> None:
    f, values, stage, number = p.function, p.values, p.stages[k], k - chain.first
    _, bases, _, _, scratch = f.parameters
    own, window, windows = progress[number], p.windows[k], scratch.at(_windows_start(p), "i8")
    start = f.maximum(own.low, own.done)
    with f.when(~window.offset.equals(NONE) & (own.low < own.done)):
        place = windows.at(window.offset, "i8")
        shared = place.at((own.low - own.held) * window.row_bytes, "i8")
        f.call("memmove", [place, shared, (own.done - own.low) * window.row_bytes], "ptr")
    progress.update(number, held=own.low, done=own.high)
    with f.when(start < own.high):
        arguments = Words(scratch).after(_ARGUMENTS)
        p.copy_arguments(k, arguments)

        def redirect(position: Register, writer: Register) -> None:
            theirs = p.windows[writer]
            with f.when(~theirs.offset.equals(NONE)):
                line = image * values[p.stages[writer].height] + progress[writer - chain.first].held
                origin = windows.convert("ptrtoint", "i64") + theirs.offset - line * theirs.row_bytes
                arguments[position], arguments[position + 1] = pool.ARENA, origin - Words(bases)[pool.ARENA]

        redirect(stage.output_argument, k)
        with f.when(k > chain.first):
            redirect(stage.input_argument, k - 1)
        first, last = (_unit_at(p, stage, image, row) for row in (start, own.high))
        kernel, rest = Words(p.workspace.pointer(KERNELS)).pointer(k), scratch.at(own_scratch(p, chain), "i8")
        with f.when(values[p.launches[k].scratch] > 0):
            Words(rest)[0] = NONE
        f.invoke(kernel.text, [arguments.start, bases, first, ~last, rest])


def _unit_at(p: Planning, stage: StageRow, image: Register, row: Register) -> Register:
    """How many of the kernel's units come before a row."""
    values, unit = p.values, stage.alignment
    each_image, rows = ((count + unit - 1) // unit for count in (values[stage.height], row))
    return (image * each_image + rows) * (values[stage.units] // (values[stage.images] * each_image))  # type: ignore[no-any-return]
