"""The kernel of `Fourier`: a task copies lines into its buffers, transforms them there, and copies them out.

Where there are many short lines, a task takes one for each lane, so that all its vectors are full. Otherwise it takes
one line, and a vector holds neighbouring elements. Lines never mix: a large one does not show in another.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from samewise.codegen.builder import BYTES, Operand, Register
from samewise.codegen.emitter import Emitter
from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.cpu.kernels.butterflies import Complex, Line, Workspace, branch, interleaved
from samewise.cpu.kernels.transposing import transpose_square
from samewise.ir.expr import Term
from samewise.ir.fourier import Fourier, Signal
from samewise.ir.scalars import all_of, not_, select

# Of one part of a task's interleaved lines. With more, its four buffers crowd the second cache.
_MOST_INTERLEAVED_BYTES = 1 << 15
# Rough cycles for each point of a line, and operations: five for each level of a typical transform.
_CYCLES, _FLOPS = 8, 45


def fourier_kernel(node: Fourier, context: Context) -> Kernel:
    frame, transform, rows = Frame(context), node.transform, math.prod(node.batch)
    f, vector_bytes = frame.function, 4 * context.target.lanes
    lanes = vector_bytes // node.output.dtype.itemsize
    lines = select(all_of(2 * rows >= lanes, transform.points * vector_bytes <= _MOST_INTERLEAVED_BYTES), lanes, 1)
    task = _Task(frame, node, lines)
    scale, written = Emitter(frame)(node.scale), node.output.shape[-1]
    if transform.signal is Signal.REAL:
        scale = f.select(task.holds(transform.is_halved), scale * 0.5, scale)
    read_width, written_width = frame.size(transform.read), frame.size(written)

    with f.loop(frame.first, frame.last) as number:
        row = number * task.lines
        left = frame.size(rows) - row
        for part, buffer in zip(node.parts, task.current.parts, strict=False):
            task.copy_in(frame.pointer(part).at(row * read_width, task.kind), buffer, read_width, left)
        {Signal.COMPLEX: task.of_complex, Signal.REAL: task.of_real, Signal.HERMITIAN: task.of_hermitian}[
            transform.signal
        ]()
        for k, buffer in enumerate(task.current.parts[: 1 if transform.signal is Signal.HERMITIAN else 2]):
            target = frame.pointer(node.output).at((frame.size(k * rows) + row) * written_width, task.kind)
            task.copy_out(buffer, target, written_width, left, scale)
    work = rows * transform.points
    return frame.finish("fourier", node, (rows + lines - 1) // lines, _CYCLES * work, _FLOPS * work)


class _Task(Workspace):
    """A `place` in a buffer counts floats, so it is an element's position times `lines`. Loops run on into the margin
    after a line, and what they leave there is never used.
    """

    def __init__(self, frame: Frame, node: Fourier, lines: Term) -> None:
        super().__init__(frame, node.transform, node.table, lines)
        self._frame, self._transform = frame, node.transform
        self._length, self._is_wide = frame.size(node.transform.length), self.lines > 1
        self._square = self.f.stack(self.lanes * self.lanes * BYTES[self.kind])

    def holds(self, condition: Term) -> Register:
        return self._frame.size(select(condition, 1, 0)) > 0

    def of_complex(self) -> None:
        if self.is_convolved is False:
            self.run_passes(self.radices)
            return
        f, table = self.f, self.table
        with branch(f, self.is_convolved):
            self._change(self.points, lambda z, place: z * self._factor(table.chirp, place))
            with f.loop(self.points * self.lines, self.span * self.lines, self.lanes) as place:
                self.current.at(place).store(self.zeros())
        # The second round is the inverse transform, as the conjugate of the transform of the conjugate.
        with f.loop(0, f.select(f.like(self.is_convolved, "i1"), 2, 1)) as round_number:
            with f.when(round_number > 0):
                self._change(self.span, lambda z, place: (z * self._factor(table.spectrum, place)).conjugate())
            self.run_passes(self.radices)
        with branch(f, self.is_convolved):
            self._change(self.points, lambda z, place: z.conjugate() * self._factor(table.chirp, place))

    def of_real(self) -> None:
        self._if(self._transform.is_halved, self._pair_up)
        self._if(not_(self._transform.is_halved), self._clear_imaginary)
        self.of_complex()

        def untangle() -> None:
            self.current.at(self.points * self.lines).store(self.current.load(self.lanes))
            self._combine_mirrored()

        self._if(self._transform.is_halved, untangle)
        self._make_ends_real()

    def of_hermitian(self) -> None:
        self._make_ends_real()
        self._if(self._transform.is_halved, self._combine_mirrored)
        self._if(not_(self._transform.is_halved), self._complete)
        self.of_complex()
        self._if(self._transform.is_halved, self._unpair)

    def copy_in(self, source: Register, buffer: Register, width: Register, left: Register) -> None:
        """`left` lines remain. If they are fewer than the lanes, the last one is repeated."""
        f, kind, lanes = self.f, self.kind, self.lanes

        def block(start: Operand, mask: Register | None) -> None:
            with f.when(~self._is_wide):
                f.store(f.load(source.at(start, kind), kind, lanes, mask), buffer.at(start, kind))
            with f.when(self._is_wide):
                for k in range(lanes):
                    line = source.at(f.minimum(left - 1, k) * width + start, kind)
                    f.store(f.load(line, kind, lanes, mask), self._square.at(k * lanes, kind))
                transpose_square(self._square, lanes, buffer.at(start * lanes, kind), lanes, lanes, kind)

        self._in_blocks(width, block)

    def copy_out(self, buffer: Register, target: Register, width: Register, left: Register, scale: Register) -> None:
        f, kind, lanes = self.f, self.kind, self.lanes

        def block(start: Operand, mask: Register | None) -> None:
            def store(pointer: Register, row: Operand) -> None:
                # Adding zero leaves no -0, which would make the angle of silence pi.
                f.store(f.fma(f.load(pointer, kind, lanes), scale, 0.0), target.at(width * row + start, kind), mask)

            with f.when(~self._is_wide):
                store(buffer.at(start, kind), 0)
            with f.when(self._is_wide):
                transpose_square(buffer.at(start * lanes, kind), lanes, self._square, lanes, lanes, kind)
                for k in range(lanes):
                    store(self._square.at(k * lanes, kind), f.minimum(left - 1, k))

        self._in_blocks(width, block)

    def _in_blocks(self, width: Register, block: Callable[[Operand, Register | None], None]) -> None:
        """Covers a line of a tensor, which has no margin. The last block overlaps, since masked stores are slow."""
        f, least = self.f, self._transform.length // 2 + 1
        self._if(least < self.lanes, lambda: self._short(width, block))
        with f.when(width >= self.lanes), f.loop(0, width, self.lanes) as start:
            block(f.minimum(start, width - self.lanes), None)

    def _short(self, width: Register, block: Callable[[Operand, Register | None], None]) -> None:
        with self.f.when(width < self.lanes):
            block(0, self.f.first_lanes(width, self.lanes))

    def _if(self, condition: Term, body: Callable[[], None]) -> None:
        if condition is not False:
            with branch(self.f, condition is True or self.holds(condition)):
                body()

    def _change(self, count: Register, change: Callable[[Complex, Register], Complex]) -> None:
        line = self.current
        with self.f.loop(0, count * self.lines, self.lanes) as place:
            line.at(place).store(change(line.at(place).load(self.lanes), place))

    def _factor(self, line: Line, place: Register) -> Complex:
        """The elements of a table's line that go with the vector at `place`."""
        f = self.f
        loaded = line.at(f.select(self._is_wide, place // self.lanes, place)).load(self.lanes)
        return Complex(*(f.select(self._is_wide, f.lane(part, 0), part) for part in loaded.parts))

    def _mirrored(self, line: Line, total: Register, place: Register) -> Complex:
        """The conjugates of the elements whose positions make `total` with those of the vector at `place`."""
        f, backwards = self.f, range(self.lanes)[::-1]
        loaded = line.at((total + 1) * self.lines - self.lanes - place).load(self.lanes)
        return Complex(*(f.select(self._is_wide, x, f.shuffle(x, x, backwards)) for x in loaded.parts)).conjugate()

    def _pair_up(self) -> None:
        """Takes even elements as real parts, and odd ones as imaginary parts."""
        f, kind, lanes, source, target = self.f, self.kind, self.lanes, self.current.real, self.spare
        with f.loop(0, self.points * self.lines, lanes) as place:
            both = [f.load(source.at(2 * place + k * lanes, kind), kind, lanes) for k in (0, 1)]
            parts = (
                f.select(self._is_wide, both[k], f.shuffle(both[0], both[1], range(k, 2 * lanes, 2))) for k in (0, 1)
            )
            target.at(place).store(Complex(*parts))
        self.swap()

    def _unpair(self) -> None:
        f, source, target = self.f, self.current, self.spare.real
        with f.loop(0, self.points * self.lines, self.lanes) as place:
            parts = source.at(place).load(self.lanes).conjugate().parts
            both = f.select(self._is_wide, f.shuffle(*parts, range(2 * self.lanes)), interleaved(parts))
            f.store(both, target.at(2 * place, self.kind))
        self.swap()

    def _combine_mirrored(self) -> None:
        """From the transform of paired elements to twice that of the real line. The same step takes a Hermitian line
        to the one whose transform has the conjugates of its pairs.
        """
        source, target = self.current, self.spare
        with self.f.loop(0, (self.points + 1) * self.lines, self.lanes) as place:
            own, other = source.at(place).load(self.lanes), self._mirrored(source, self.points, place)
            target.at(place).store(
                own + other + (own - other).times_minus_i() * self._factor(self.table.half_roots, place)
            )
        self.swap()

    def _clear_imaginary(self) -> None:
        self._change(self.points, lambda z, _: Complex(z.real, self.zeros().imaginary))

    def _complete(self) -> None:
        """Adds the half that a Hermitian line of odd length leaves out."""
        line, length = self.current, self._length
        with self.f.loop((length + 1) // 2 * self.lines, length * self.lines, self.lanes) as place:
            line.at(place).store(self._mirrored(line, length, place))

    def _make_ends_real(self) -> None:
        """The elements of a Hermitian line that are their own mirror images."""
        f = self.f
        for position in (0, f.select(self.holds(self._transform.is_halved), self.points, 0)):
            pointer = self.current.at(self.lines * position).imaginary
            loaded = f.load(pointer, self.kind, self.lanes)
            f.store(f.select(f.first_lanes(self.lines, self.lanes), 0.0, loaded), pointer)
