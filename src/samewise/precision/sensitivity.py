"""Measures how much the rounding in each layer would show in a model's results.

A trace is replayed in PyTorch, and one gradient of a random mix of its results is taken. Where a layer adds independent
noise, the square of that gradient times the noise's variance is, on average, the square of the error at the end. So one
backward pass rates all layers at once.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from samewise.capture.replay import GuardFailed, run_step
from samewise.ir.formats import Layer
from samewise.ir.trace import Slot, Step, Trace
from samewise.precision.decisions import name_of
from samewise.precision.noises import noised_arguments, noises_of
from samewise.precision.samples import copies_of

Array = np.ndarray[Any, Any]
# The positions of the activations and the weights among an operator's arguments.
_OPERANDS = {
    **dict.fromkeys(("linear", "mm", "matmul", "conv1d", "conv2d", "conv3d", "convolution"), (0, 1)),
    "addmm": (1, 2),
}
# The mean of fewer rows tells of these samples more than of the layer.
_FEWEST_ROWS = 64


class Visit(NamedTuple):
    """One run of a trace. `values` are those of its inputs and weights, and `fixed` the slots that it does not write.

    `layers` are by step, and `results` are the slots whose error counts.
    """

    trace: Trace
    values: Mapping[Slot, Any]
    fixed: frozenset[Slot]
    layers: Mapping[int, Layer]
    results: Sequence[Slot]


class Balance(NamedTuple):
    """As in `Rounding`."""

    centres: Array
    gains: Array


class Harm(NamedTuple):
    """The squared error of the results, if an operand had noise as large as the elements of each row or column are.

    `plain` and `plain_weights` are for the operands as they are, and the others are for them after balancing.
    """

    plain: float = 0.0
    activations: float = 0.0
    weights: float = 0.0
    plain_weights: float = 0.0


class _Operands(NamedTuple):
    """`x` has its channels last. `position` is that of the weights among the step's arguments, just after `x`."""

    x: torch.Tensor
    position: int
    is_convolution: bool
    is_transposed: bool

    def matrix(self, weights: torch.Tensor) -> torch.Tensor:
        """As [output, input, tap]."""
        weights = weights.detach().float()
        return (weights.T if self.is_transposed else weights)[..., None].flatten(2)

    def squares(self, weights: torch.Tensor) -> torch.Tensor:
        """As [output, input], summed over the taps."""
        squares = self.matrix(weights).square()
        return squares.sum(2) if squares.shape[2] > 1 else squares[:, :, 0]


def balances_of(visits: Iterable[Visit]) -> dict[Layer, Balance]:
    """The mean of each input channel, and the gains that make the product of the two operands' norms least."""
    moments: dict[Layer, torch.Tensor] = {}
    columns: dict[Layer, torch.Tensor] = {}

    def note(step: Step, layer: Layer, values: Mapping[Slot, Any]) -> list[Any]:
        if (operands := _operands(step, layer, values)) is not None:
            x = operands.x.reshape(-1, layer.inputs).float()
            sums = torch.stack([x.new_full((layer.inputs,), len(x)), x.sum(0), x.square().sum(0)]).double()
            moments[layer] = moments.get(layer, 0) + sums
            if layer not in columns:
                squares = operands.squares(values[_slot(step, operands.position)])
                columns[layer] = (squares.sum(1).clamp(min=1e-30).reciprocal() @ squares).double()
        return run_step(step, values.__getitem__)

    for visit in visits:
        with torch.no_grad(), contextlib.suppress(GuardFailed):
            _replay(visit, note)
    found = {}
    for layer, (count, total, squares) in moments.items():
        centres = total / count
        gains = (_padded(columns[layer]) / _padded((squares / count - centres**2).clamp(min=0))) ** 0.25
        balance = Balance(centres.float().numpy(), (gains / gains.log().mean().exp()).float().numpy())
        if np.isfinite(balance).all() and count[0] >= _FEWEST_ROWS:
            found[layer] = balance
    return found


def _padded(variances: torch.Tensor) -> torch.Tensor:
    """A channel that is silent in the samples may speak in other calls, so it must not get a huge gain."""
    return variances + 0.1 * variances.median() + 0.01 * variances.mean()


def harms_of(visit: Visit, balances: Mapping[Layer, Balance], random: torch.Generator) -> list[tuple[Layer, Harm]]:
    """One for each product that had something to multiply."""
    taps: dict[int, _Tap] = {}
    idle: set[int] = set()

    def tapped(step: Step, layer: Layer, values: Mapping[Slot, Any]) -> list[Any]:
        operands = _operands(step, layer, values)
        noised = [_slot(step, k) for k in range(noised_arguments(name_of(step), layer))]
        own = {slot: _watched(values[slot]) for slot in noised}
        if operands is not None:
            source, slot = _slot(step, operands.position - 1), _slot(step, operands.position)
            own[source], own[slot] = _watched(values[source]), values[slot].detach().requires_grad_()
        result, *others = run_step(step, lambda slot: own.get(slot, values[slot]))
        result = _watched(result)
        if not (values[noised[0]] if noised else result if operands is None else operands.x).any():
            idle.add(id(step))
        elif noised:
            taps[id(step)] = _NoiseTap(result, [own[slot] for slot in noised])
        elif operands is None:
            taps[id(step)] = _Tap(result)
        else:
            taps[id(step)] = _OperandTap(result, operands, own[source], own[slot], balances.get(layer))
        return [result, *others]

    with torch.inference_mode(False), torch.enable_grad(), contextlib.suppress(RuntimeError, GuardFailed):
        results = [x for x in _replay(visit, tapped) if isinstance(x, torch.Tensor) and x.requires_grad]
        # The tolerance bounds each result, and not their sum. So many of a kind, as a cache has, count as their mean.
        alike = Counter(x.shape for x in results)
        torch.autograd.backward(results, [_probe(x.detach(), random) / alike[x.shape] ** 0.5 for x in results])
    steps = ((id(visit.trace.steps[number]), layer) for number, layer in visit.layers.items())
    found = ((layer, taps[step].harm if step in taps else Harm()) for step, layer in steps if step not in idle)
    # Where autograd has given up or is cut off, the best guess is that a relative error passes through as it is.
    return [(layer, harm if all(harm) else Harm(1.0, 1.0, 1.0, 1.0)) for layer, harm in found]


def _watched(x: torch.Tensor) -> torch.Tensor:
    """A copy to put a hook on. `x` may be a view, and a write to a view would drop the hook."""
    return x + x.new_zeros((), requires_grad=True)


def _probe(result: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    size = result.abs().nan_to_num(0, 0, 0).double().norm().clamp(min=1e-30)
    return torch.randn(result.shape, generator=random, dtype=result.dtype).div(size)


class _Tap:
    """Rates a product whose operands are not known here. Its terms are taken to add up as if at random."""

    def __init__(self, result: torch.Tensor) -> None:
        self.harm, self._mean_square = Harm(), result.detach().float().square().mean()
        result.register_hook(self._rate)  # type: ignore[no-untyped-call]

    def _rate(self, gradient: torch.Tensor) -> None:
        self.harm = Harm(*[float(gradient.float().square().sum() * self._mean_square)] * 4)


class _NoiseTap(_Tap):
    """Rates attention or a depthwise layer, whose operands all have formats of one width, by their own gradients."""

    def __init__(self, result: torch.Tensor, arguments: Sequence[torch.Tensor]) -> None:
        self.harm, noises = Harm(), noises_of(arguments)
        for x, noise in zip((*arguments, result), (*noises.arguments, noises.result), strict=True):
            x.register_hook(functools.partial(self._add, noise))  # type: ignore[no-untyped-call]

    def _add(self, noise: torch.Tensor, gradient: torch.Tensor) -> None:
        half = float((gradient.float().square() * noise).sum()) / 2
        self.harm = Harm(*(each + half for each in self.harm))


class _OperandTap(_Tap):
    """Rates a product from its operands, and the gradients of its result, its activations and its weights."""

    def __init__(
        self,
        result: torch.Tensor,
        operands: _Operands,
        source: torch.Tensor,
        weights: torch.Tensor,
        balance: Balance | None,
    ) -> None:
        super().__init__(result)
        x = operands.x.float()
        self._operands, self._weights = operands._replace(x=x.new_empty(0)), weights.detach()
        plain = x.new_zeros(x.shape[-1]), x.new_ones(x.shape[-1])
        self._centres, self._gains = map(torch.from_numpy, balance) if balance else plain
        self._rows = [each.square().mean(-1) for each in (x, (x - self._centres) * self._gains)]
        source.register_hook(self._rate_source)  # type: ignore[no-untyped-call]
        weights.register_post_accumulate_grad_hook(self._rate_weights)  # type: ignore[no-untyped-call]

    def _rate(self, gradient: torch.Tensor) -> None:
        gradient, rows = gradient.float(), self._rows
        if self._operands.is_convolution:
            rows = [torch.nn.functional.interpolate(x[:, None], gradient.shape[2:], mode="area") for x in rows]
            gradient = gradient.movedim(1, -1)
        squares = self._operands.squares(self._weights)
        gradient = gradient.reshape(-1, len(squares))
        self._totals, self._norms = gradient.sum(0), (squares.sum(1), squares @ self._gains**-2)
        pairs = zip(rows, self._norms, strict=True)
        self.harm = Harm(*(float(sizes.reshape(-1) @ (gradient.square() @ norms)) for sizes, norms in pairs))

    def _rate_source(self, gradient: torch.Tensor) -> None:
        """`_rate` takes the outputs' errors to be independent. In a matrix of low rank they add up to much more."""
        squares = gradient.float().movedim(1 if self._operands.is_convolution else -1, -1).square()
        plain, balanced = (self._rows[0] * squares.sum(-1)).sum(), (self._rows[1] * (squares @ self._gains**-2)).sum()
        harm = self.harm
        self.harm = harm._replace(
            plain=max(harm.plain, float(plain)), activations=max(harm.activations, float(balanced))
        )

    def _rate_weights(self, weights: torch.Tensor) -> None:
        """All rows meet the same rounded weights, so their errors need not average out."""
        assert weights.grad is not None
        gradient, weights.grad = self._operands.matrix(weights.grad), None
        plain = torch.linalg.vector_norm(gradient.flatten(1), dim=1).square() @ self._norms[0] / gradient[0].numel()
        centred = gradient.addcmul_(self._totals[:, None, None], self._centres[:, None], value=-1).square_()
        sizes = centred.flatten(1) @ (self._gains**2).repeat_interleave(centred.shape[2]) / centred[0].numel()
        self.harm = self.harm._replace(weights=float(sizes @ self._norms[1]), plain_weights=float(plain))


def _slot(step: Step, position: int) -> Slot:
    slot = step.arguments[position]
    assert isinstance(slot, Slot)
    return slot


def _operands(step: Step, layer: Layer, values: Mapping[Slot, Any]) -> _Operands | None:
    """None unless the step is just the layer's product."""
    name = name_of(step)
    if name not in _OPERANDS or step.writes or (name == "convolution" and step.arguments[6]):
        return None
    x, weights = (values[_slot(step, position)] for position in _OPERANDS[name])
    is_convolution = name.startswith("conv")
    if weights.dim() != (x.dim() if is_convolution else 2):
        return None
    x = x.detach().movedim(1 if is_convolution else -1, -1)
    operands = _Operands(x, _OPERANDS[name][1], is_convolution, not is_convolution and name != "linear")
    shape = weights.shape[::-1] if operands.is_transposed else weights.shape[:2]
    return operands if (*shape, x.shape[-1]) == (layer.outputs, layer.inputs, layer.inputs) else None


def _replay(visit: Visit, run_layer: Callable[[Step, Layer, Mapping[Slot, Any]], list[Any]]) -> list[Any]:
    """The visit's results. It writes to copies."""
    steps, changing = visit.trace.steps, [slot for slot in visit.values if slot not in visit.fixed]
    values = {**visit.values, **dict(zip(changing, copies_of([visit.values[slot] for slot in changing]), strict=True))}
    last_uses = {slot: number for number, step in enumerate(steps) for slot in step.reads}
    last_uses.update(dict.fromkeys(visit.results, len(steps)))
    for number, step in enumerate(steps):
        layer = visit.layers.get(number)
        results = run_step(step, values.__getitem__) if layer is None else run_layer(step, layer, values)
        values.update((each.slot, x) for each, x in zip(step.results, results, strict=False) if each is not None)
        for slot in step.reads:
            if last_uses[slot] == number:
                values.pop(slot, None)
    return [values[slot] for slot in visit.results]
