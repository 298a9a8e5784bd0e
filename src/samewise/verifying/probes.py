"""The calls that are tried: their sizes, their unusual values, and the tensors that are made for them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from samewise.ir.dtypes import INDEX, DType
from samewise.ir.graph import DataCheck, Failure, Read, TorchCall
from samewise.ir.trace import Slot, TensorExample, Trace
from samewise.verifying.sizes import Move, Sizes, SizeSpace, in_turn
from samewise.verifying.subject import Subject

# The first that float32, int32 and float64 cannot hold.
_LARGE_INTEGERS = (2**24 + 1, 2**31 + 1, -(2**31) - 1, 2**53 + 1)
_GRID = 8
_CASTS = ("aten.to.", "aten._to_copy.", "aten.type_as.")


class Change(NamedTuple):
    """The first element of one input gets `value`. With None, all its elements are drawn anew.

    It is a tuple, in which `math.nan` equals itself.
    """

    tensor: int
    value: int | float | None


@dataclass(frozen=True)
class Probe:
    sizes: Sizes
    change: Change | None = None


class Plan:
    """`probes` come in the order of their promise, and `notes` say what was left out. `values` are by move."""

    def __init__(self, subject: Subject, space: SizeSpace, seed: int) -> None:
        self._subject, self._space, self._seed = subject, space, seed
        self.notes: list[str] = []
        if subject.graph is None:
            self.notes.append(f"sizes were chosen without a trace, since {subject.obstacle}")
        self.values = {move: space.telling_values(move) for move in space.moves}
        example = space.example
        rows = [[Probe(space.moved(example, move, n)) for n in values] for move, values in self.values.items()]
        rows += [[Probe(example, Change(k, value)) for value in self._unusual(k)] for k in range(len(subject.example))]
        self.probes = list(dict.fromkeys([Probe(example), *in_turn(rows), *map(Probe, self._combinations())]))

    def tensors(self, probe: Probe) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(self._seed)
        pairs = zip(self._subject.example, self._space.shapes(probe.sizes), strict=True)
        tensors = [x if x.shape == shape else _resized(x, shape, generator) for x, shape in pairs]
        if probe.change is not None and (x := tensors[probe.change.tensor]).numel():
            if probe.change.value is None:
                changed = _drawn(x.shape, x.dtype, generator)
            else:
                changed = x.clone()
                changed[(0,) * x.dim()] = probe.change.value
            tensors[probe.change.tensor] = changed
        return tensors

    def describe_change(self, probe: Probe) -> str:
        if probe.change is None:
            return ""
        name, rank = self._subject.names[probe.change.tensor], self._subject.example[probe.change.tensor].dim()
        if probe.change.value is None:
            return f"{name} random"
        return f"{name}{[0] * rank if rank else ''} = {probe.change.value}"

    def _combinations(self) -> list[Sizes]:
        """Every axis at its smallest, then a grid over the two that have most to show."""
        space = self._space
        legal = {
            move: [n for n in values if n and space.is_legal(space.moved(space.example, move, n))]
            for move, values in self.values.items()
        }
        smallest = space.example
        for move, values in legal.items():
            if values and space.is_legal(trial := space.moved(smallest, move, min(*values, smallest[move[0]]))):
                smallest = trial
        moves: list[Move] = sorted(filter(legal.__getitem__, legal), key=lambda move: -len(legal[move]))
        pair = next(((a, b) for a, b in itertools.combinations(moves, 2) if not set(a) & set(b)), None)
        grid = []
        if pair is not None:
            for first, second in itertools.product(*(legal[move][:_GRID] for move in pair)):
                grid.append(space.moved(space.moved(space.example, pair[0], first), pair[1], second))
        return list(filter(space.allows, [smallest, *grid]))

    def _unusual(self, position: int) -> list[int | float | None]:
        subject = self._subject
        dtype, name = subject.example[position].dtype, subject.names[position]
        if dtype is torch.bool or dtype.is_complex:
            return [None]
        if dtype.is_floating_point:
            if subject.trace is not None and _casts_to_integer(subject.trace):
                self.notes.append(f"{name} got no NaN: the model casts floats to integers, which NaN leaves undefined")
                return [None, 0.0]
            return [math.nan, None, 0.0]
        values = [0, -1, *(end for n in self._extents() for end in (n, n - 1, -n - 1, -n))]
        nodes = subject.graph.nodes if subject.graph else None
        if nodes is None or any(
            isinstance(n, TorchCall) or (isinstance(n, Read) and n.symbol.dtype is INDEX) for n in nodes
        ):
            self.notes.append(f"{name} got no large integers: its values may decide how much memory the model takes")
        else:
            values[2:2] = _LARGE_INTEGERS
        return [value for value in dict.fromkeys(values) if torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max]

    def _extents(self) -> list[int]:
        """The sizes that the model's checks hold indices against."""
        value, graph = self._space.evaluator(self._space.example), self._subject.graph
        reasons = [node.reason for node in (graph.nodes if graph else ()) if isinstance(node, DataCheck)]
        named = [each for reason in reasons if reason.failure is Failure.CHECK for each in reason.values]
        terms = [term for each in named for term in (each if isinstance(each, tuple) else (each,))]
        return [extent for extent in map(value, terms) if type(extent) is int]


def _casts_to_integer(trace: Trace) -> bool:
    """Whether a float that comes from an input is cast to an integer."""
    floats = {each.example.slot for each in trace.inputs if _dtype(each.example).is_float}
    for step in trace.steps:
        if any(isinstance(each, Slot) and each in floats for each in _flat(step.arguments)):
            results = [each for each in step.results if isinstance(each, TensorExample)]
            if step.operator.startswith(_CASTS) and any(_dtype(each).is_integer for each in results):
                return True
            floats.update(each.slot for each in results if _dtype(each).is_float)
    return False


def _flat(arguments: Sequence[object]) -> list[object]:
    return [each for argument in arguments for each in (argument if isinstance(argument, tuple) else (argument,))]


def _dtype(example: object) -> DType:
    dtype = getattr(example, "dtype", None)
    return dtype if isinstance(dtype, DType) else DType.BOOL


def _drawn(shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(tuple(shape), generator=generator, dtype=dtype)
    return torch.randint(2, tuple(shape), generator=generator).to(dtype)


def _resized(x: torch.Tensor, shape: Sizes, generator: torch.Generator) -> torch.Tensor:
    """Made of the example's own elements, which the model is known to accept as tokens, masks or probabilities."""
    # An example of zeros or ones would hide every misplaced element.
    if x.numel() == 0 or (x.is_floating_point() and x.numel() > 1 and x.min() == x.max()):
        return _drawn(shape, x.dtype, generator)
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if new <= old:
            x = x.narrow(axis, 0, new)
            continue
        more = x.index_select(axis, torch.randint(old, (new - old,), generator=generator))
        if x.is_floating_point() and not torch.equal(more, more.round()):
            # Repeats would be ties, whose order PyTorch leaves open. This keeps signs, and stays within 0 to 1.
            more *= 1 - torch.rand(more.shape, generator=generator) / 2
        x = torch.cat([x, more], axis)
    return x.clone(memory_format=torch.contiguous_format)
