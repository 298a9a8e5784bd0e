"""The model and its example, what capture knows of them, and runs of eager that leave no mark on either."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from samewise.calls.arrays import NUMPY
from samewise.calls.signatures import as_tensors, is_array
from samewise.calls.trees import flatten, unflatten
from samewise.capture import capture, origin_of
from samewise.capture.marks import copy_leaves
from samewise.capture.runs import LOCK, name_inputs, tensors_kept
from samewise.capture.survey import Survey
from samewise.errors import Unsupported
from samewise.ir.graph import Graph
from samewise.ir.trace import Trace
from samewise.operators.lowering import lower
from samewise.verifying.outcomes import Arguments, Raised, Returned, buffers_of, observe, raised

_NUDGES = 2


class Subject:
    """`example` has the tensors of the call. Without a `graph`, `obstacle` says why. Raises what the model raises."""

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves, self._structure = flatten((args, kwargs), is_array)
        self.model, self.example = model, [x.detach() for x in as_tensors(leaves)]
        self.names = name_inputs(model, self._structure)
        self.trace: Trace | None = None
        self.graph: Graph | None = None
        self.obstacle = ""
        self._written: list[torch.Tensor] = []
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                captured = capture(model, self._structure, self.example)
            self.trace, self._written = captured.trace, [captured.weights[k] for k in captured.written]
            pairs: Any = zip(captured.weights, captured.trace.weights, strict=True)
            self.graph = lower(captured.trace, [NUMPY.adopt(x, weight.example.dtype) for x, weight in pairs])
        except Unsupported as refusal:
            self.obstacle = refusal.reason
        self._survey = Survey(model)
        with self._unmarked():
            generator = torch.get_rng_state()
            self.usual = observe(model, self.arguments(self.example), buffers_of(model))
            if not torch.equal(generator, torch.get_rng_state()):
                raise ValueError("the model draws random numbers, so no two runs agree: is .eval() missing?")

    def arguments(self, tensors: Sequence[torch.Tensor]) -> Arguments:
        """A call with copies of these tensors."""
        arguments: Arguments = unflatten(self._structure, copy_leaves(tensors))
        return arguments

    def run(self, tensors: Sequence[torch.Tensor], model: Callable[..., Any] | None = None) -> Returned | Raised:
        """Eager's outcome. `model` is one that wraps the subject's own."""
        model = model or self.model
        with self._unmarked():
            try:
                return observe(model, self.arguments(tensors), buffers_of(model))
            except Exception as error:
                return raised(error, origin_of(error))

    def witnesses(self, tensors: Sequence[torch.Tensor], model: Callable[..., Any] | None = None) -> list[Returned]:
        """Outcomes that differ from eager's by rounding alone: in float64, and with inputs nudged by a last digit."""
        function, generator = model or self.model, torch.Generator().manual_seed(0)

        def in_float64(*args: Any, **kwargs: Any) -> Any:
            with _Float64():  # type: ignore[no-untyped-call]
                return function(*args, **kwargs)

        def nudged(x: torch.Tensor) -> torch.Tensor:
            if not x.is_floating_point():
                return x
            direction = (torch.randint(2, x.shape, generator=generator) - 0.5) * torch.inf
            # Whole numbers are exact, and are often counts, classes or masks.
            return torch.where(x == x.round(), x, torch.nextafter(x, direction.to(x.dtype)))

        outcomes = [self.run(list(map(nudged, tensors)), model) for _ in range(_NUDGES)]
        outcomes.append(self.run(list(map(_widened, tensors)), in_float64))
        return [outcome for outcome in outcomes if isinstance(outcome, Returned)]

    @contextlib.contextmanager
    def _unmarked(self) -> Iterator[None]:
        with LOCK, tensors_kept(self._survey, self._written), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                yield
            finally:
                self._survey.restore()


class _Float64(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Widens what each operator takes and gives, which reaches the tensors that `model.double()` would miss."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.view.dtype:
            raise TypeError("the bits of a float have no wider form")
        args, kwargs = pytree.tree_map(_widened, (args, kwargs or {}))
        return pytree.tree_map(_widened, operator(*args, **kwargs))


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return value.to(_widened(value.dtype)) if isinstance(value, torch.Tensor) else value
