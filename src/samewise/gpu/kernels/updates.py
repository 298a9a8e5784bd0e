"""The kernels that take the steps of an `Update`, on an output that has its initial contents."""

from __future__ import annotations

import contextlib
import math

from samewise.codegen.builder import BYTES, Register
from samewise.codegen.instructions import kind_of, stored_kind
from samewise.gpu.kernels.emitter import Emitter
from samewise.gpu.kernels.groups import ENOUGH_THREADS, THREADS, Groups, group_of
from samewise.gpu.kernels.kernel import Context, Frame, Launch
from samewise.gpu.kernels.loops import shared_reductions
from samewise.gpu.nodes import accumulated, is_overwrite, own_loads, separate_steps, steps_of
from samewise.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from samewise.ir.elements import masked
from samewise.ir.expr import Expr, Term, axes, variable
from samewise.ir.graph import Update
from samewise.ir.layout import order_of
from samewise.ir.scalars import maximum, minimum

_ATOMICS = {
    **{
        (name, dtype): atomic
        for name, atomic in (("add", "add"), ("maximum", "max"), ("minimum", "min"))
        for dtype in (INT32, INT64)
    },
    **{("add", dtype): "fadd" for dtype in (FLOAT32, FLOAT64)},
}
_ORDERING = 'syncscope("device") monotonic'


def steps_kernel(node: Update, context: Context) -> Launch:
    frame = Frame(context)
    emit = Emitter(frame, changing=frame.flat(node.output))
    if node.is_scan:
        return _scan(node, emit)
    return _at_once(node, emit) if is_overwrite(node) or accumulated(node) is not None else _in_order(node, emit)


def _at_once(node: Update, emit: Emitter) -> Launch:
    """A thread for each step."""
    frame, output = emit.frame, node.output
    address, (value, condition) = frame.address(output, node.indices), frame.flattened_all([node.value, node.condition])
    groups = Groups(emit, steps_of(node), 1, THREADS)
    with groups.only_if(emit(condition)):
        if (operand := accumulated(node)) is None:
            emit.store(output, address, emit(value))
        elif atomic := _ATOMICS.get((value.op, output.dtype)):
            term = emit(frame.flattened(operand))
            emit.f.emit(f"atomicrmw {atomic} {emit.element(output, address)}, {term} {_ORDERING}", term.kind)
        else:
            emit(frame.flattened(operand))
            _compare_and_swap(emit, emit.element(output, address), frame.flattened(own_loads(node)[0]), value)
    return frame.finish("scatter", node, groups.blocks, THREADS)


def _compare_and_swap(emit: Emitter, pointer: Register, current: Expr, value: Term) -> None:
    f, kind = emit.f, stored_kind(current.dtype)
    bits = f"i{8 * BYTES[kind]}"
    seen = f.variable(f.emit(f"load volatile {bits}, {pointer}, align {BYTES[kind]}", bits))
    with f.forever() as done:
        old = seen.get()
        with emit.scope({current: ~old.equals(0) if current.dtype is BOOL else old.convert("bitcast", kind)}):
            new = emit(value).convert("zext" if current.dtype is BOOL else "bitcast", bits)
        outcome = f.emit(f"cmpxchg {pointer}, {old}, {new} {_ORDERING} monotonic", f"{{ {bits}, i1 }}")
        seen.set(f.emit(f"extractvalue {outcome}, 0", bits))
        f.jump(done, f.emit(f"extractvalue {outcome}, 1", "i1"))


def _in_order(node: Update, emit: Emitter) -> Launch:
    """A group for each chain of steps. Its members share a step's long reductions, and its independent elements."""
    frame, f, output = emit.frame, emit.f, node.output
    terms = [
        frame.address(output, node.indices),
        *frame.flattened_all([masked(node.value, node.condition), node.condition]),
    ]
    outer, free = separate_steps(node), axes(node.extents)[len(node.extents) - node.independent :]
    inner = [each for each in steps_of(node) if each in free and each not in outer]
    ordered = [each for each in steps_of(node) if each not in (*outer, *inner)]
    shared = shared_reductions(terms, [*outer, *ordered])
    length: Term = math.prod(each.extent for each in inner)
    for reduction in shared:
        length = maximum(length, math.prod(each.extent for each in reduction.detail[1]))
    members, threads = group_of(length)
    groups = Groups(emit, outer, members, threads)
    with contextlib.ExitStack() as loops:
        for each in ordered:
            index = loops.enter_context(f.loop(frame.count(0), frame.count(each.extent)))
            loops.enter_context(emit.scope({each: index}))
        for reduction in shared:
            emit.bind({reduction: groups.reduce(reduction)})
        for (address, value, condition), is_own in groups.shares(inner, terms, in_vectors=False):
            with groups.only_if(is_own), f.when(emit(condition)), emit.scope():
                emit.store(output, address, emit(value))
        if members != 1:
            frame.barrier()
    steps = math.prod(minimum(each.extent, 1) for each in (*ordered, *inner))
    return frame.finish("update", node, groups.blocks * steps, threads)


def _scan(node: Update, emit: Emitter) -> Launch:
    """Each member scans a stretch of a row, and then combines that with the totals of the stretches before it."""
    frame, f, output = emit.frame, emit.f, node.output
    steps = axes(node.extents)
    axis = next(k for k, index in enumerate(node.indices) if index != steps[k])
    outer = [steps[k] for k in order_of(output, frame.context.orders) if k != axis and isinstance(steps[k], Expr)]
    length, position = output.shape[axis], variable(output.shape[axis])
    address = frame.address(output, (*steps[:axis], position, *steps[axis + 1 :]))
    element = frame.flat(output)[address]
    value, before, here = frame.flattened_all([node.value, output[steps], output[node.indices]])

    def combined(first: Register, second: Register) -> Register:
        with emit.scope({before: first, here: second}):
            return emit(value)

    filling = ENOUGH_THREADS // maximum(math.prod(each.extent for each in outer), 1)
    members, threads = group_of(minimum(length // 16, filling))
    groups = Groups(emit, outer, members, threads)
    stretch = frame.count((length + members - 1) // members)
    start = groups.member * stretch
    end = f.minimum(start + stretch, frame.count(length))
    running = f.variable(Register(f, "zeroinitializer", kind_of(output.dtype)))
    with groups.only_if(), f.loop(start, end) as index, emit.scope({position: index}):
        running.set(f.select(index.equals(start), emit(element), combined(running.get(), emit(element))))
        emit.store(output, address, running.get())
    if members != 1:
        memory, like = groups.publish(running.get()), running.get()
        with groups.only_if(groups.member > 0, start < end):
            first = groups.thread - groups.member.resize("i32")
            running.set(groups.published(memory, first, like))
            with f.loop(first + 1, groups.thread) as thread:
                running.set(combined(running.get(), groups.published(memory, thread, like)))
            with f.loop(start, end) as index, emit.scope({position: index}):
                emit.store(output, address, combined(running.get(), emit(element)))
    return frame.finish("scan", node, groups.blocks * minimum(length, 1), threads)
