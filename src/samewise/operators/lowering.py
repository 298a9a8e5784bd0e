"""Lowers a trace to a graph, one step after another."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from samewise.calls.arrays import NUMPY
from samewise.errors import Origin, Unsupported
from samewise.ir.dtypes import INDEX, DType
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Term, dtype_of, symbol
from samewise.ir.graph import Alias, Graph, TorchCall
from samewise.ir.memoising import answers_forgotten
from samewise.ir.rewriting import symbols
from samewise.ir.scalars import all_of, equal
from samewise.ir.trace import NumberExample, Slot, Step, TensorExample, Trace
from samewise.operators import aliasing, python
from samewise.operators.boundary import Boundary, supported_dtype
from samewise.operators.builder import Builder, Knowledge, Objection, Restart
from samewise.operators.call import Call, RaisedAsTraced
from samewise.operators.ranks import blind_squeezes
from samewise.operators.recalling import recalled
from samewise.operators.registry import Rule, pure_forms, rule_for
from samewise.operators.summaries import Summary, summary_of
from samewise.operators.values import Value, of_tensor
from samewise.system.collector import seldom_collected

# PyTorch lets these write to a tensor that repeats an element, since every copy gets the same value.
_MAY_OVERLAP = ("fill_", "zero_", "masked_fill_", "index_fill_", "index_put_")
# In the reason for a fallback that is a fault of ours, and no case that a rule leaves out.
FAULTY_RULE = "cannot be lowered"


@seldom_collected()
@answers_forgotten()
def lower(
    trace: Trace,
    weights: Sequence[np.ndarray[Any, Any]],
    groups: Sequence[tuple[int, ...]] = (),
    *,
    state: Sequence[int] = (),
    general: bool = False,
    stop: int | None = None,
    objection_to: Objection = lambda _: None,
    may_recall: bool = False,
) -> Graph:
    """`groups` are the positions of arguments that share a storage. `state` are the indices of weights that may
    change between calls, besides those that the trace writes. With `stop`, the graph has only the checks of the steps
    before that one. An operator falls back if there is an `objection_to` one of its nodes. Raises `Unsupported` if
    the trace cannot be lowered even with fallbacks. If it `may_recall` the graph from the cache, there must be no
    objection to any node.
    """
    dtypes = [supported_dtype(weight.name, weight.example) for weight in trace.weights]
    arrays = [NUMPY.as_real(x) if dtype.is_complex else x for x, dtype in zip(weights, dtypes, strict=True)]
    summaries = tuple(summary_of(array, dtype.part) for array, dtype in zip(arrays, dtypes, strict=True))
    settings = summaries, tuple(groups), tuple(state), general, stop
    anew = functools.partial(_lower_until_settled, trace, *settings, objection_to)
    graph = recalled(trace, settings, anew, _has_no_fault) if may_recall else anew()
    constants = {tensor: arrays[each] if isinstance(each, int) else each for tensor, each in graph.constants.items()}
    return dataclasses.replace(graph, constants=constants)


def _has_no_fault(graph: Graph) -> bool:
    """A rule may have failed for want of memory or of stack, which another process would have."""
    return not any(FAULTY_RULE in node.why for node in graph.fallbacks)


def _lower_until_settled(
    trace: Trace,
    weights: Sequence[Summary],
    groups: Sequence[tuple[int, ...]],
    state: Sequence[int],
    general: bool,
    stop: int | None,
    objection_to: Objection,
) -> Graph:
    """The graph, with the `Source` of each constant in place of its array."""
    knowledge = Knowledge(state={len(trace.inputs) + index for index in state})
    last_use = {slot: k for k, step in enumerate(trace.steps) for slot in step.reads}
    last_use.update(dict.fromkeys(trace.outputs, len(trace.steps)))
    devices, blind = trace.devices, blind_squeezes(trace)
    while True:
        builder = Builder(knowledge, general, objection_to)
        builder.blind_squeezes = blind
        try:
            graph = _Lowering(trace, builder, dict(last_use), devices).run(weights, groups, stop)
            if not builder.is_outdated:
                return graph
        except (Restart, Unsupported):
            if not builder.is_outdated:
                raise
        except RecursionError:
            raise Unsupported("a tensor is a view of a view, hundreds of times over") from None
        knowledge.restarts += 1


class _Lowering:
    def __init__(self, trace: Trace, builder: Builder, last_use: dict[Slot, int], devices: dict[Slot, str]) -> None:
        self.trace, self.builder, self.last_use, self.devices = trace, builder, last_use, devices
        self.values: dict[Slot, Value | Term] = {}
        self.relatives = aliasing.Relatives()
        self.meanings: dict[Tensor, tuple[int, int]] = {}
        self.end = len(trace.steps)

    def run(self, weights: Sequence[Summary], groups: Sequence[tuple[int, ...]], stop: int | None) -> Graph:
        trace, builder = self.trace, self.builder
        boundary = Boundary(Call(builder, Step("arguments", (), (), (), Origin()), -1), trace, weights, groups)
        examples = [each.example for each in trace.inputs] + [each.example for each in trace.weights]
        for given, value in zip(examples, boundary.values, strict=True):
            if isinstance(value, Value) and value.position is not None:
                self.last_use[given.slot] = self.end
            self._assign(given.slot, value)
        for number, step in enumerate(trace.steps[:stop]):
            self._step(Call(builder, step, number))
            for slot in (example.slot for example in step.results if example is not None):
                value = self.values.get(slot)
                if isinstance(value, Value) and value.to_storage is None and value.storage.contents.tensor is not None:
                    self.meanings.setdefault(value.storage.contents.tensor, (number, slot.number))
        last = trace.steps[-1].origin if trace.steps else Origin()
        ending = Call(builder, Step("results", (), (), (), last), self.end)
        writes = boundary.writes(ending) if stop is None else ()
        outputs = [self.values[slot] for slot in trace.outputs] if stop is None else []
        results = boundary.results(ending, outputs, [tensor for _, tensor in writes])
        dtypes = tuple(value.dtype if isinstance(value, Value) else dtype_of(value) for value in boundary.values)
        return Graph(
            tuple(boundary.arguments),
            boundary.externals,
            builder.constants,
            tuple(builder.nodes),
            results,
            writes,
            builder.example,
            builder.general,
            dtypes,
            meanings=self.meanings,
            roundings=tuple(builder.roundings),
            on_host=frozenset(self._on_host(results) if trace.gpu else ()),
        )

    def _on_host(self, results: Sequence[Any]) -> Iterator[Tensor]:
        for slot, result in zip(self.trace.outputs, results, strict=False):
            memory = result.base if isinstance(result, Alias) else result
            if isinstance(memory, Tensor) and self.devices[slot] == "cpu":
                yield memory

    def _tensor_in(self, slot: Slot) -> Value:
        value = self.values[slot]
        assert isinstance(value, Value)
        return value

    def _assign(self, slot: Slot, value: Value | Term) -> None:
        self.values[slot] = value
        if isinstance(value, Value):
            self.relatives.add(value, self.last_use.get(slot, -1))

    def _look_up(self, argument: Any) -> Any:
        if isinstance(argument, Slot):
            return self.values[argument]
        return tuple(map(self._look_up, argument)) if isinstance(argument, tuple) else argument

    def _step(self, op: Call) -> None:
        builder, step = self.builder, op.step
        before = len(builder.nodes), len(builder.known)
        try:
            self._lower(op)
        except RaisedAsTraced:
            pass
        except Restart:
            raise
        except Exception as error:
            # A fault in a rule must cost speed, not the call.
            why = error.reason if isinstance(error, Unsupported) else f"{op.name} {FAULTY_RULE}: {error!r}"
            if step.operator in python.STEPS or step.raised:
                raise Unsupported(why, step.origin) from error
            builder.forget(*before)
            self._fall_back(op, why, error)

    def _lower(self, op: Call) -> None:
        step = op.step
        arguments, keywords = self._look_up(step.arguments), {key: self._look_up(each) for key, each in step.keywords}
        tensors = [value for slot in step.reads if isinstance(value := self.values[slot], Value)]
        rule = _rule(step, _is_complex((arguments, *keywords.values(), *(each.dtype for each in op.examples))))
        for number in () if step.operator in python.STEPS else (self.values[slot] for slot in step.reads):
            if isinstance(number, Expr) and _may_overflow(number):
                _require_int64(op, number)
        outs = [key for key, each in step.keywords if isinstance(each, Slot) and each in step.writes]
        returned = rule(op, *arguments, **{key: value for key, value in keywords.items() if key not in outs})
        if step.raised:
            raise Unsupported(f"the model catches an error of {op.name} that samewise does not know")
        results = list(_flat(returned))
        if step.operator == "guard" and isinstance(step.arguments[0], Slot):
            self.values[step.arguments[0]] = step.arguments[1]
        if len(results) != len(step.results):
            raise Unsupported(f"{op.name} has {len(step.results)} results in PyTorch, and {len(results)} here")
        settled: list[tuple[TensorExample | NumberExample, Any]] = []
        for result, example in zip(results, step.results, strict=True):
            if isinstance(example, NumberExample):
                settled.append((example, python.as_traced(op, result, example)))
            elif example is not None and result is None:
                if example.slot in self.last_use:
                    raise Unsupported(f"the model uses a result of {op.name} that serves the gradient alone")
            elif example is not None:
                if op.builder.hint.shape(result.shape) != example.shape or (
                    result.dtype is not example.dtype and example.slot not in step.writes
                ):
                    raise Unsupported(f"{op.name} gives {example.dtype}{list(example.shape)} in PyTorch, but not here")
                written = example.slot in step.writes
                settled.append(
                    (example, result.copy() if written else aliasing.as_traced(op, result, example, tensors))
                )
        unreturned = [self._tensor_in(slot) for slot in step.writes if all(slot != each.slot for each, _ in settled)]
        if not all(target in op.overwritten for target in unreturned):
            raise Unsupported(f"{op.name} writes to an argument that it does not return")
        for target in unreturned:
            self._write(op, target, op.overwritten[target])
        for example, result in settled:
            if example.slot in step.writes:
                self._write_result(op, example.slot, result, tensors, resizes=bool(outs))
            else:
                self._assign(example.slot, result)

    def _write_result(self, op: Call, slot: Slot, result: Value, operands: list[Value], resizes: bool) -> None:
        target = self._tensor_in(slot)
        if not resizes:
            op.same_shape(target.shape, result.shape, "cannot store in shape {} a result of shape {}")
        elif not op.guard(target.rank == result.rank and all_of(*map(equal, target.shape, result.shape))):
            if target.root.position is not None or not op.guard(target.is_empty):
                raise Unsupported(f"{op.name} resizes its out= tensor")
            self._assign(slot, op.compute(result.shape, lambda *indices: result[indices], target.dtype))
            return
        if op.name not in _MAY_OVERLAP:
            aliasing.require_no_overlap(op, target, operands)
        self._write(op, target, result)

    def _write(self, op: Call, target: Value, source: Value) -> None:
        self.relatives.settle_for_write(op, target)
        position, state = target.storage.position, self.builder.knowledge.state
        if position is not None and position >= len(self.trace.inputs) and position not in state:
            state.add(position)
            self.builder.restart()
        aliasing.write(op, target, source)

    def _fall_back(self, op: Call, why: str, cause: Exception) -> None:
        step, builder = op.step, self.builder
        for tensor_example in op.examples:
            is_written = tensor_example.slot in step.writes
            shape = builder.hint.shape(self._tensor_in(tensor_example.slot).shape) if is_written else None
            is_unfit = tensor_example.shape != shape if is_written else tensor_example.shares is not None
            if is_unfit or not isinstance(tensor_example.dtype, DType):
                raise Unsupported(why, step.origin) from cause
        arguments = {slot: self.values[slot] for slot in step.reads}
        held = {slot: op.tensor_of(value) if isinstance(value, Value) else value for slot, value in arguments.items()}
        results = [
            None if example is None or example.slot in step.writes else self._unknown(example, f"{op.number}.{k}")
            for k, example in enumerate(step.results)
        ]
        written = [builder.tensor(x.dtype.part, x.as_real().shape) for x in map(self._tensor_in, step.writes)]
        devices = {slot: self.devices[slot] for slot in held if slot in self.devices}
        paired = frozenset(slot for slot, value in arguments.items() if _is_complex(value))
        builder.nodes.append(
            TorchCall(step, held, (*results, *written), why, op.number, devices, paired, origins=op.origins)
        )
        builder.is_cut = True
        for example, result in zip(step.results, results, strict=True):
            if isinstance(example, TensorExample) and isinstance(result, Tensor):
                self._assign(example.slot, aliasing.as_traced(op, _seen_as(result, example.dtype), example, []))
            elif example is not None and result is not None:
                self._assign(example.slot, result)
        for slot, tensor in zip(step.writes, written, strict=True):
            aliasing.require_no_overlap(op, self._tensor_in(slot), [])
            self._write(op, self._tensor_in(slot), _seen_as(tensor, self._tensor_in(slot).dtype))

    def _unknown(self, example: TensorExample | NumberExample, label: str) -> Tensor | Expr:
        if isinstance(example, NumberExample):
            dtype = dtype_of(example.value)
            number = symbol(f"number{label}", dtype, *((-(2**63), 2**63 - 1) if dtype is INDEX else ()))
            self.builder.bind({number: example.value})
            return number
        assert isinstance(example.dtype, DType)
        shape = tuple(symbol(f"result{label}.shape[{axis}]") for axis in range(len(example.shape)))
        self.builder.bind(dict(zip(shape, example.shape, strict=True)))
        return self.builder.tensor(example.dtype.part, (*shape, 2) if example.dtype.is_complex else shape)


def _seen_as(tensor: Tensor, dtype: object) -> Value:
    return of_tensor(tensor).as_complex() if _is_complex(dtype) else of_tensor(tensor)


def _rule(step: Step, is_complex: bool) -> Rule:
    rule = python.STEPS.get(step.operator) or rule_for(step.operator, is_complex)
    if rule is None and step.writes:
        rule = next(filter(None, (rule_for(form, is_complex) for form in pure_forms(step.operator))), None)
    if rule is None:
        raise Unsupported(f"samewise has no code for {step.operator}{' with complex numbers' if is_complex else ''}")
    return rule


def _is_complex(argument: Any) -> bool:
    if isinstance(argument, tuple):
        return any(map(_is_complex, argument))
    return argument.is_complex if isinstance(argument, Value | DType) else isinstance(argument, complex)


def _may_overflow(number: Expr) -> bool:
    """Python's ints have no limit, and PyTorch's have. A mere product of a few sizes counts elements, and so fits."""
    if number.dtype is not INDEX or max(-number.low - 1, number.high) < 2**63:
        return False
    if number.samples is None or any(each.low < 0 for each in symbols(number)):
        return True
    return abs(number.samples[1]) > 2**31


def _require_int64(op: Call, number: Expr) -> None:
    if not op.guard(all_of(number >= -(2**63), number < 2**63)):
        raise Unsupported(f"{op.name} is given an integer of more than 64 bits")


def _flat(returned: Any) -> Iterator[Any]:
    if isinstance(returned, tuple | list):
        for each in returned:
            yield from _flat(each)
    else:
        yield returned
