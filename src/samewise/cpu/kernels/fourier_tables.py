"""The kernel of `FourierTable`. It runs in each call whose length is not a constant, so it spares sines and cosines."""

from __future__ import annotations

import math

from samewise.codegen.builder import Operand, Register
from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.cpu.kernels.butterflies import CONVOLUTION_RADICES, Complex, Line, Workspace, branch
from samewise.ir.fourier import FourierTable, Signal

# A root of unity is the product of one that is a multiple of this many steps and one that is fewer, both in float64.
_FINE_STEPS = 64


def fourier_table_kernel(node: FourierTable, context: Context) -> Kernel:
    frame, transform = Frame(context), node.transform
    f, work = frame.function, Workspace(frame, transform, node.output)
    fine, coarse = (
        Line(frame.scratch(8 * count), frame.scratch(8 * count), "double")
        for count in (_FINE_STEPS, transform.room // _FINE_STEPS + 1)
    )

    def prepare(period: Register) -> None:
        angle = f.constant(-math.tau, "double") / period.convert("sitofp", "double")
        for line, count, step in ((fine, _FINE_STEPS, 1), (coarse, period // _FINE_STEPS + 1, _FINE_STEPS)):
            with f.loop(0, count) as k:
                turned = (k * step).convert("sitofp", "double") * angle
                line.at(k).store(Complex(*(f.call(name, [turned], "double") for name in ("cos", "sin"))))

    def root(power: Register, lanes: int = 1) -> Complex:
        wide = fine.at(power % _FINE_STEPS).load(lanes) * coarse.at(power // _FINE_STEPS).load(1)
        return Complex(*(part.convert("fptrunc", work.kind) for part in wide.parts))

    def fill(line: Line, count: Operand) -> None:
        with f.loop(0, count, work.lanes) as power:
            line.at(power).store(root(power, work.lanes))

    with f.loop(frame.first, frame.last):
        if isinstance(transform.length, int):
            # A constant may be written to a file, which must not depend on what the memory held before.
            with f.loop(0, frame.size(node.output.size)) as place:
                f.store(f.constant(0, work.kind), frame.pointer(node.output).at(place, work.kind))
        prepare(work.span)
        fill(work.table.roots, work.span)
        if transform.signal is not Signal.COMPLEX or work.is_convolved is not False:
            prepare(2 * work.points)
            fill(work.table.half_roots, work.points + 1)
        if work.is_convolved is not False:
            with branch(f, work.is_convolved):
                square = f.variable(0)
                with f.loop(0, work.points) as k:
                    work.table.chirp.at(k).store(root(square.get()))
                    square.set((square.get() + 2 * k + 1) % (2 * work.points))
                _transform_chirp(work)
    return frame.finish("fourier_table", node, 1, 4 * transform.points + 10_000)


def _transform_chirp(work: Workspace) -> None:
    """The spectrum includes the scale of the inverse transform that follows it."""
    f, line = work.f, work.current
    scale = f.constant(1, work.kind) / work.span.convert("sitofp", work.kind)
    with f.loop(0, work.span, work.lanes) as place:
        line.at(place).store(work.zeros())
    with f.loop(0, work.points) as k:
        value = Complex(*(part * scale for part in work.table.chirp.at(k).load(1).conjugate().parts))
        line.at(k).store(value)
        line.at(work.span - k).store(value)
    work.run_passes(CONVOLUTION_RADICES)
    with f.loop(0, work.span) as k:
        work.table.spectrum.at(k).store(work.current.at(k).load(1))
