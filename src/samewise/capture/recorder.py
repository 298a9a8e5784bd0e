"""Runs operators and number functions for real, and writes each one down as a step."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from samewise.capture import private
from samewise.capture.held import NOT_DENSE, held
from samewise.capture.marks import Backup, generator_states
from samewise.capture.origins import Locator
from samewise.capture.replay import QUERIES, build_tensor, run_operator
from samewise.capture.schemas import flat, operator_named, signature_of
from samewise.capture.symbols import SYMBOLIC, Node, node_of, pinned, wrap
from samewise.errors import Unsupported
from samewise.ir.dtypes import DType
from samewise.ir.trace import (
    NUMBER_FUNCTIONS,
    Argument,
    Input,
    Named,
    NumberExample,
    Slot,
    Step,
    TensorExample,
    Weight,
)

_DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType if dtype is not DType.INDEX}
_PLAIN = frozenset({type(None), bool, int, float, complex, str})


def objection_to(tensor: torch.Tensor) -> str | None:
    """What keeps a tensor from being plain numbers in the memory of the CPU or of a GPU, to follow "is"."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"a {type(tensor).__name__}, a subclass of Tensor"
    if not tensor.is_cpu and not (tensor.is_cuda and torch.version.cuda):
        return f"on {tensor.device}, not on the CPU or an NVIDIA GPU"
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout != torch.strided:
        return f"a {str(tensor.layout).removeprefix('torch.')} tensor, not a dense one"
    if tensor.is_quantized:
        return "a quantized tensor"
    return None


class Recorder:
    """The trace so far. It holds computed tensors weakly, so tracing needs no more memory than a plain run."""

    def __init__(self, name_of: Callable[[object], str | None], reachable: Sequence[torch.Tensor]) -> None:
        self.is_open = True
        self.has_drawn = False
        self.in_script = False
        # The weights whose `requires_grad` Python has read, by their `id`.
        self.asked_for_gradients: dict[int, torch.Tensor] = {}
        self.inputs: list[Input] = []
        self.weights: list[Weight] = []
        self.weight_tensors: list[torch.Tensor] = []
        self.written_weights: set[int] = set()
        self.steps: list[Step] = []
        # The tensors whose rank may follow a size without a guard, unless a step shows that Python has asked for it.
        self.squeezed: set[Slot] = set()
        self.locator = Locator()
        self.backup = Backup()
        self.refusal: Unsupported | None = None
        # While set, this is asked for the value of a number in place of a guard.
        self.intercept_pin: Callable[[Node], Any] | None = None
        self._name_of, self._reachable = name_of, reachable
        self._new_slots: Iterator[Slot] = map(Slot, itertools.count())
        self._slots: dict[int, tuple[Slot, object]] = {}
        self._weight_slots: set[Slot] = set()
        self._weights_by_storage: dict[int, list[int]] = {}
        self._computed_by_storage: dict[int, tuple[object, list[TensorExample]]] = {}
        # Why each of these storages must not be written.
        self._protected: dict[int, str] = {}
        self._numbers: dict[tuple[Any, ...], Node] = {}
        self._guarded: set[Slot | None] = set()

    def refuse(self, reason: str) -> NoReturn:
        """Raises `Unsupported`, and remembers it in case the model catches it."""
        self.refusal = self.refusal or Unsupported(reason, self.locator.here())
        raise self.refusal

    def add_input(self, name: str, leaf: Any) -> Any:
        """Returns what the model gets for this leaf."""
        if not isinstance(leaf, torch.Tensor):
            slot = next(self._new_slots)
            self.inputs.append(Input(name, NumberExample(slot, leaf)))
            return wrap(Node(self, leaf, slot))
        _, neighbours = self._computed_by_storage.get(private.storage_of(leaf), (None, []))
        self.inputs.append(Input(name, self._add_computed(leaf, neighbours[0].slot if neighbours else None)))
        return leaf

    def add_literal(self, tensor: torch.Tensor) -> None:
        """Notes a tensor that this call built from Python's or NumPy's numbers."""
        if self.known_slot(tensor) is None:
            self._check(tensor, "a tensor made here")
            example = self._add_computed(tensor, None)
            self.weights.append(Weight(f"literal{len(self.weights)}", example, literal=True))
            self.weight_tensors.append(tensor.clone())
            if not tensor.untyped_storage().resizable():
                self.protect([tensor], "a tensor that shares memory with a NumPy array is written")

    def protect(self, tensors: Sequence[torch.Tensor], reason: str) -> None:
        """A write to one of these would outlast the call in eager, and not in the trace."""
        with private.unobserved():
            self._protected.update(dict.fromkeys(map(private.storage_of, tensors), reason))

    def known_slot(self, tensor: torch.Tensor) -> Slot | None:
        entry = self._slots.get(id(tensor))
        return entry and entry[0]

    def slot_of(self, tensor: torch.Tensor) -> Slot:
        """The slot of any tensor. One that the trace has not met is a weight."""
        entry = self._slots.get(id(tensor))
        if entry is not None:
            return entry[0]
        with private.unobserved():
            return self._meet(tensor)

    def is_constant_shape(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is a weight. Asking for its size does not make it part of the trace."""
        slot = self.known_slot(tensor)
        if slot is not None:
            return slot in self._weight_slots
        with private.unobserved():
            return objection_to(tensor) is not None or private.storage_of(tensor) not in self._computed_by_storage

    def is_intermediate(self, tensor: torch.Tensor) -> bool:
        slot = self.slot_of(tensor)
        return slot not in self._weight_slots and all(slot != each.example.slot for each in self.inputs)

    def _meet(self, tensor: torch.Tensor) -> Slot:
        name = self._name_of(tensor)
        self._check(tensor, name or "a tensor that the model holds")
        storage = private.storage_of(tensor)
        if storage in self._computed_by_storage:
            return self._meet_twin(tensor, self._computed_by_storage[storage][1])
        if name is None and all(objection_to(x) or private.storage_of(x) != storage for x in self._reachable):
            self.refuse("a tensor comes from another thread, or from somewhere else that samewise cannot watch")
        if tensor.is_neg():
            self.refuse(f"{name or 'a tensor that the model holds'} is a lazily negated view")
        neighbours = self._weights_by_storage.setdefault(storage, [])
        slot = next(self._new_slots)
        example = _describe(tensor, slot, self.weights[neighbours[0]].example.slot if neighbours else None)
        if neighbours and neighbours[0] in self.written_weights:
            self.written_weights.add(len(self.weights))
        neighbours.append(len(self.weights))
        self.weights.append(Weight(name or f"constant{len(self.weights)}", example))
        self.weight_tensors.append(tensor)
        self._slots[id(tensor)] = slot, None
        self._weight_slots.add(slot)
        return slot

    def _meet_twin(self, tensor: torch.Tensor, candidates: list[TensorExample]) -> Slot:
        """`nn.Parameter(x)` and `as_subclass` make a second object for a tensor, and no mode sees it happen."""
        twins = [example for example in candidates if _describe(tensor, example.slot, example.shares) == example]
        if not twins:
            self.refuse("a view of a computed tensor was made outside PyTorch's operators")
        self._bind(tensor, twins[-1].slot)
        return twins[-1].slot

    def _check(self, tensor: torch.Tensor, name: str) -> None:
        if objection := objection_to(tensor):
            self.refuse(f"{name} is {objection}")

    def _bind(self, tensor: torch.Tensor, slot: Slot) -> None:
        key, slots = id(tensor), self._slots
        slots[key] = slot, weakref.ref(tensor, lambda _: slots.pop(key, None))

    def _add_computed(self, tensor: torch.Tensor, shares: Slot | None) -> TensorExample:
        example = _describe(tensor, next(self._new_slots), shares)
        self._bind(tensor, example.slot)
        storage = private.storage_of(tensor)
        if storage not in self._weights_by_storage:
            if storage not in self._computed_by_storage:
                self._computed_by_storage[storage] = private.reserve_storage_number(tensor), []
            self._computed_by_storage[storage][1].append(example)
        return example

    def placed(self, tensor: torch.Tensor, device: torch.device | str | int | None) -> torch.Tensor:
        """A tensor that was made on the CPU, on `device` or else on the default one."""
        device = torch.get_default_device() if device is None else torch.device(device)
        if device.type not in ("cpu", "cuda"):
            self.refuse(f"a tensor is made on {device}")
        return (
            tensor
            if device.type == "cpu"
            else self.apply(torch.ops.aten.to.device, tensor, device, tensor.dtype, False, True)
        )

    def move_slot(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """From here on, the object `target` stands for what `source` holds."""
        self._bind(target, self.slot_of(source))

    def refer(self, value: Any) -> Argument:
        """A value as a trace spells it."""
        if type(value) in _PLAIN:
            return value  # type: ignore[no-any-return]
        if isinstance(value, torch.Tensor):
            return self.slot_of(value)
        if isinstance(value, list | tuple):
            return tuple(map(self.refer, value))
        if isinstance(value, (Node, *SYMBOLIC)):
            node = value if isinstance(value, Node) else node_of(value)
            return node.slot if node.recorder is self and node.slot is not None else node.value
        if isinstance(value, torch.dtype):
            return _name_dtype(value)
        if not isinstance(value, torch.device | torch.layout | torch.memory_format):
            self.refuse(f"an operator is given a {type(value).__name__}, which a trace cannot hold")
        return Named(type(value).__name__, str(value).removeprefix("torch."))

    def _add(self, step: Step) -> None:
        self.steps.append(dataclasses.replace(step, in_script=True) if self.in_script else step)

    def _attempt(self, step: Step, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a step. If it raises, it stays in the trace, for the model may catch the error and go on."""
        try:
            return function(*args, **kwargs)
        except Exception as error:
            self._add(dataclasses.replace(step, raised=type(error).__name__))
            raise

    def _number(self, operator: str, function: Callable[..., Any], *operands: Any, reuse: bool = True) -> Node:
        arguments = tuple(map(self.refer, operands))
        key = (operator, *(each if isinstance(each, Slot) else repr(each) for each in arguments))
        if reuse and key in self._numbers:
            return self._numbers[key]
        origin = self.locator.here()
        value = self._attempt(Step(operator, arguments, (), (), origin), function, *map(_real, operands))
        if isinstance(value, complex):
            self.refuse("a complex number leaves a tensor")
        slot = next(self._new_slots)
        self._add(Step(operator, arguments, (), (NumberExample(slot, value),), origin))
        self._numbers[key] = Node(self, value, slot)
        return self._numbers[key]

    def compute(self, name: str, *operands: Any) -> Node:
        """One of `NUMBER_FUNCTIONS`."""
        if not self.is_open:
            return Node(self, NUMBER_FUNCTIONS[name](*map(_real, operands)))
        return self._number(f"number.{name}", NUMBER_FUNCTIONS[name], *operands)

    def query(self, name: str, tensor: torch.Tensor, *details: Any) -> Node:
        """One of `QUERIES`. The answer about a tensor's element is not reused, since a write can change it."""
        with private.unobserved():
            return self._number(name, QUERIES[name], tensor, *details, reuse=name != "item")

    def pin(self, node: Node) -> Any:
        """The value of a number, on which the rest of the trace now depends."""
        if self.intercept_pin is not None:
            return self.intercept_pin(node)
        if node.slot not in self._guarded:
            self._guarded.add(node.slot)
            self._add(Step("guard", (node.slot, node.value), (), (), self.locator.here()))
        return node.value

    def note_rounding(self, floored: list[Any], rounded: list[Any]) -> None:
        """The `rounding` step."""
        self._add(Step("rounding", (self.refer(floored), self.refer(rounded)), (), (), self.locator.here()))

    def make_tensor(self, numbers: list[Any], shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """The `tensor` step."""
        with private.unobserved():
            step = Step("tensor", (self.refer(numbers), shape), (), (), self.locator.here())
            tensor: torch.Tensor = self._attempt(step, build_tensor, _real(numbers), shape, dtype)
            self._add(dataclasses.replace(step, results=(self._add_computed(tensor, None),)))
        return tensor

    def apply(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs one overload of an operator. Numbers among its results are guarded, since C++ is waiting for them."""
        with private.unobserved():
            signature = signature_of(operator)
            values = signature.bind(args, kwargs)
            positional, keywords = [], []
            name, written = signature.name, signature.written(values)
            for parameter, value in zip(signature.parameters, values, strict=True):
                argument: Argument = None if written else held(value, name, self._name_of(value))
                if argument is None:
                    argument = self.refer(_pin_all(value) if parameter.is_structural else value)
                elif name.startswith("aten."):
                    name = name.replace("aten", NOT_DENSE, 1)
                if parameter.is_keyword:
                    keywords.append((parameter.name, argument))
                else:
                    positional.append(argument)
            writes = tuple(map(self._prepare_write, written))
            step = Step(name, tuple(positional), tuple(keywords), (), self.locator.here(), writes)
            may_draw = torch.Tag.nondeterministic_seeded in operator.tags or not step.operator.startswith("aten.")
            states = generator_states() if may_draw else None
            result = self._attempt(step, run_operator, operator, _real(args), {k: _real(x) for k, x in kwargs.items()})
            self.has_drawn |= states is not None and not all(map(torch.equal, states, generator_states()))

            operands = [x for x in flat(values) if isinstance(x, torch.Tensor) and objection_to(x) is None]
            examples: list[TensorExample | NumberExample | None] = []
            result = self._adopt(result, step, operands, written, examples)
            self._add(Step(step.operator, step.arguments, step.keywords, tuple(examples), step.origin, writes))
            if step.operator.startswith("aten.squeeze") or (step.operator == "aten.t.default" and self.squeezed):
                self.squeezed.update(example.slot for example in examples if example is not None)
            if any(parameter.is_written and parameter.is_keyword for parameter in signature.parameters):
                self._forget_geometry(writes)
            for example in examples:
                if isinstance(example, NumberExample):
                    self.pin(Node(self, example.value, example.slot))
        return result

    def _prepare_write(self, tensor: torch.Tensor) -> Slot:
        storage = private.storage_of(tensor)
        if storage in self._protected:
            self.refuse(self._protected[storage])
        for index in self._weights_by_storage.get(storage, ()):
            self.written_weights.add(index)
            self.backup.save(self.weight_tensors[index])
        return self.slot_of(tensor)

    def _forget_geometry(self, slots: tuple[Slot, ...]) -> None:
        """`out=` resizes its tensor."""
        self._numbers = {key: node for key, node in self._numbers.items() if key[1] not in slots}

    def _adopt(
        self,
        result: Any,
        step: Step,
        operands: list[torch.Tensor],
        written: list[torch.Tensor],
        examples: list[TensorExample | NumberExample | None],
    ) -> Any:
        """Gives slots to what an operator returned, and returns what the model gets."""
        if isinstance(result, list | tuple):
            return type(result)([self._adopt(part, step, operands, written, examples) for part in result])
        if result is None:
            examples.append(None)
        elif type(result) in (bool, int, float):
            examples.append(NumberExample(next(self._new_slots), result))
        elif not isinstance(result, torch.Tensor):
            self.refuse(f"{step.operator} returns a {type(result).__name__}, which a trace cannot hold")
        elif any(result is tensor for tensor in written):
            examples.append(_describe(result, self.slot_of(result), self.slot_of(result)))
        else:
            self._check(result, f"the result of {step.operator}")
            if step.operator.startswith(NOT_DENSE) and operator_named(step.operator).is_view:
                self.refuse("the model takes a view of a sparse or quantized tensor")
            if id(result) in self._slots:
                # `contiguous` and its kin return their argument at some sizes only, so the result needs its own slot.
                result = torch.ops.aten.alias.default(result)
            storage = private.storage_of(result)
            shares = next((self.slot_of(x) for x in operands if private.storage_of(x) == storage), None)
            examples.append(self._add_computed(result, shares))
        return result

    def close(self) -> None:
        """Undoes the writes to weights. Symbolic numbers that the model kept are constants from now on."""
        self.is_open = False
        self.backup.restore()
        self.backup = Backup()
        self._numbers.clear()
        self._computed_by_storage.clear()


def _real(value: Any) -> Any:
    if isinstance(value, SYMBOLIC):
        return node_of(value).value
    if isinstance(value, list | tuple):
        return [_real(member) for member in value]
    return value.value if isinstance(value, Node) else value


def _pin_all(value: Any) -> Any:
    return [pinned(member) for member in value] if isinstance(value, list | tuple) else pinned(value)


def _name_dtype(dtype: torch.dtype) -> DType | Named:
    return _DTYPES.get(dtype) or Named("dtype", str(dtype).removeprefix("torch."))


def _describe(tensor: torch.Tensor, slot: Slot, shares: Slot | None) -> TensorExample:
    offset = int(tensor.storage_offset())
    return TensorExample(
        slot, _name_dtype(tensor.dtype), tuple(tensor.shape), tensor.stride(), offset, shares, str(tensor.device)
    )
