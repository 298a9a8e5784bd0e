"""The two ends of a program: the values of its arguments and weights, and what the caller gets back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from samewise.errors import Unsupported
from samewise.ir.dtypes import INDEX, DType
from samewise.ir.elements import Tensor
from samewise.ir.expr import Shape, Term, dtype_of, symbol
from samewise.ir.graph import Alias, Argument, External
from samewise.ir.scalars import equal
from samewise.ir.trace import Input, NumberExample, Slot, TensorExample, Trace, Weight
from samewise.operators import aliasing
from samewise.operators.call import Call
from samewise.operators.summaries import Summary
from samewise.operators.values import Value, of_tensor


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent != 1 and stride != expected:
            return 0 in shape
        expected *= extent
    return True


class Boundary:
    """`groups` are the positions of the arguments that lie in one storage. `values` has a value for each position."""

    def __init__(self, op: Call, trace: Trace, summaries: Sequence[Summary], groups: Sequence[tuple[int, ...]]) -> None:
        self._op, self._builder = op, op.builder
        self.arguments: list[Argument] = []
        self.values: list[Value | Term] = []
        self._externals: dict[External, Value] = {}
        self._inputs = trace.inputs
        self._names: set[str] = set()
        for position, each in enumerate(trace.inputs):
            group = next((group for group in groups if position in group), (position,))
            self.values.append(self._argument(position, each, group))
        for position, (weight, summary) in enumerate(zip(trace.weights, summaries, strict=True), len(trace.inputs)):
            self.values.append(self._weight(position, weight, summary))

    @property
    def externals(self) -> tuple[External, ...]:
        return tuple(self._externals)

    def writes(self, op: Call) -> tuple[tuple[External, Tensor], ...]:
        changed = ((e, v) for e, v in self._externals.items() if v.storage.contents.tensor is not e.tensor)
        return tuple((external, self._owned(op, value)) for external, value in changed)

    def results(self, op: Call, outputs: list[Value | Term], taken: list[Tensor]) -> tuple[Any, ...]:
        """`taken` has the tensors that are already someone's memory."""
        tensors = list(dict.fromkeys(value for value in outputs if isinstance(value, Value)))
        sharers = Counter(value.storage for value in tensors)
        bases: dict[Any, Tensor] = {}
        found: dict[Value, Any] = {}
        for value in tensors:
            if value.root.position is not None or sharers[value.storage] > 1:
                aliasing.settle(op, value.links)
            if value.position is not None:
                owner = self.values[value.position]
                assert isinstance(owner, Value)
                alias = _alias(value.position, value, owner.as_real().offset)
                found[value] = Slot(value.position) if value is owner else alias
            elif sharers[value.storage] > 1:
                if value.storage not in bases:
                    bases[value.storage] = self._owned(op, value.storage.in_memory_order(), taken)
                found[value] = _alias(bases[value.storage], value)
            elif value.is_complex:
                found[value] = _alias(self._owned(op, value, taken), value.copy())
            else:
                found[value] = self._owned(op, value, taken)
        return tuple(found[value] if isinstance(value, Value) else value for value in outputs)

    def _owned(self, op: Call, value: Value, taken: list[Tensor] | None = None) -> Tensor:
        """A tensor with the elements of `value`, which the program allocates and can give away."""
        tensor = op.tensor_of(value)
        while (
            tensor in self._builder.constants
            or tensor in (taken or ())
            or any(e.tensor is tensor for e in self._externals)
        ):
            tensor = op.tensor_of(op.compute(tensor.shape, lambda *i, t=tensor: t[i], tensor.dtype))
            self._builder.computed.clear()
        if taken is not None:
            taken.append(tensor)
        return tensor

    def _symbols(self, name: str, values: Sequence[int]) -> tuple[Shape, Shape]:
        """A symbol for each value, and what is known of each."""
        own = tuple(symbol(name.replace("#", str(k))) for k in range(len(values)))
        self._builder.bind(dict(zip(own, values, strict=True)))
        return own, tuple(map(self._builder.knowledge.resolve, own))

    def _argument(self, position: int, given: Input, group: tuple[int, ...]) -> Value | Term:
        example = given.example
        name = given.name.replace("#", "") + (f"'{position}" if given.name in self._names else "")
        self._names.add(name)
        if isinstance(example, NumberExample):
            kind = dtype_of(example.value)
            number = symbol(name, kind, -(2**63), 2**63 - 1) if kind is INDEX else symbol(name, kind)
            self._builder.bind({number: example.value})
            self.arguments.append(Argument(name, value=number))
            return self._builder.knowledge.resolve(number)
        dtype = supported_dtype(name, example)
        own_shape, shape = self._symbols(f"{name}.shape[#]", example.shape)
        if len(group) == 1 and is_contiguous(example.shape, example.strides):
            self.arguments.append(Argument(name, own_shape))
            return self._external(name, dtype, shape, position)

        own_strides, strides = self._symbols(f"{name}.stride(#)", example.strides)
        members = [self._inputs[member].example for member in group]
        start = min(member.offset for member in members if isinstance(member, TensorExample))
        (own_offset,), (offset,) = self._symbols(f"{name}.offset", [example.offset - start])
        self.arguments.append(Argument(name, own_shape, own_strides, own_offset))
        external = next((external for external in self._externals if external.positions == group), None)
        if external is None:
            span = max(_end(member) - start for member in members if isinstance(member, TensorExample))
            (length,), _ = self._symbols(f"{name}.span", [span])
            external = External(_memory(f"{name}.memory", dtype, (length,)), group, flat=True)
            self._externals[external] = of_tensor(external.tensor)
            self._externals[external].storage.position = position
        memory = self._externals[external]
        memory = memory.as_complex() if memory.rank == 2 else memory
        if memory.dtype is not dtype:
            raise Unsupported(f"{name} shares memory with an argument of another dtype")
        if 1 in example.strides:
            inner = max((k for k, s in enumerate(example.strides) if s == 1), key=example.shape.__getitem__)
            self._op.assume(equal(strides[inner], 1))

        def address(indices: Shape) -> Shape:
            return (offset + sum(index * stride for index, stride in zip(indices, strides, strict=True)),)

        value = memory.view(shape, address)
        value.position, value.name = position, name
        return value

    def _weight(self, position: int, weight: Weight, summary: Summary) -> Value:
        example, dtype = weight.example, supported_dtype(weight.name, weight.example)
        if position in self._builder.knowledge.state:
            if not is_contiguous(example.shape, example.strides):
                raise Unsupported(f"the model writes to {weight.name}, which is not contiguous")
            return self._external(weight.name, dtype, example.shape, position)
        value = self._builder.constant(position - len(self._inputs), summary, dtype.part, weight.name)
        value = value.as_complex() if dtype.is_complex else value
        value.layout, value.name = lambda: (example.strides, 0), weight.name
        if weight.literal:
            return value.copy()
        value.position = value.storage.position = position
        return value

    def _external(self, name: str, dtype: DType, shape: Shape, position: int) -> Value:
        tensor = _memory(name, dtype, shape)
        value = self._externals[External(tensor, (position,), flat=False)] = of_tensor(tensor)
        value = value.as_complex() if dtype.is_complex else value
        value.position = value.storage.position = position
        value.name = name
        return value


def _memory(name: str, dtype: DType, shape: Shape) -> Tensor:
    return Tensor(name, dtype.part, (*shape, 2) if dtype.is_complex else shape)


def _alias(base: int | Tensor, value: Value, start: Term = 0) -> Alias:
    """`start` is the place of `base` in the storage, which counts the parts of a complex number."""
    offset = value.as_real().offset - start
    offset = offset // 2 if value.is_complex else offset
    return Alias(base, value.shape, value.strides, offset, value.dtype, value.is_conjugate)


def _end(example: TensorExample) -> int:
    last = sum((extent - 1) * stride for extent, stride in zip(example.shape, example.strides, strict=True))
    return example.offset + (0 if 0 in example.shape else max(last + 1, 0))


def supported_dtype(name: str, example: TensorExample) -> DType:
    if not isinstance(example.dtype, DType):
        raise Unsupported(f"{name} is of {example.dtype.name}, which samewise does not support")
    return example.dtype
