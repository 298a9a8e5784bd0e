"""The kernel of `SetBits`, which takes a step for each set bit and none for the others."""

from __future__ import annotations

from samewise.codegen.kernel import Context, Frame, Kernel
from samewise.ir.graph import SetBits


def set_bits_kernel(node: SetBits, context: Context) -> Kernel:
    frame = Frame(context)
    f, room, ends = frame.function, frame.size(node.output.size), frame.pointer(node.ends)
    before = f.load(ends.at(f.maximum(frame.first - 1, 0), "i64"), "i64")
    place = f.variable(f.select(frame.first > 0, before, 0))
    with f.loop(frame.first, frame.last) as word:
        bits = f.variable(f.load(frame.pointer(node.words).at(word, "i64"), "i64"))
        with f.forever() as done:
            f.jump(done, bits.get().equals(0) | f.compare("uge", place.get(), room))
            lowest = f.call("llvm.cttz.i64", [bits.get(), f.constant(1, "i1")], "i64")
            f.store(word * node.WIDTH + lowest, frame.pointer(node.output).at(place.get(), "i64"))
            bits.set(bits.get() & bits.get() - 1)
            place.set(place.get() + 1)
    return frame.finish("set_bits", node, node.words.size, 4 * node.words.size + 2 * node.output.size)
