"""Rates each layer of a model on some of its samples: the cycles that each format would take, and the harm."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from samewise.calls.arrays import Arrays
from samewise.codegen.extensions import with_checked_dots
from samewise.codegen.targets import Target
from samewise.cpu.passes.costs import cycles, cycles_row_by_row
from samewise.cpu.passes.tiling_integer_attention import attention_cycles
from samewise.cpu.passes.tiling_integer_depthwise import depthwise_cycles
from samewise.cpu.passes.words import tile_dot, word_dot
from samewise.ir.evaluation import Evaluator
from samewise.ir.formats import Layer, Rounding
from samewise.ir.graph import Attention, Contraction, Convolution, MatMul
from samewise.ir.trace import Slot, Trace
from samewise.model.dispatching import Interposer
from samewise.precision.ladder import ROUNDINGS, Ladder
from samewise.precision.samples import copies_of
from samewise.precision.sensitivity import Harm, Visit, balances_of, harms_of
from samewise.precision.trials import Runner
from samewise.runtime.arguments import bind
from samewise.runtime.variant import Variant


class Rater(Interposer):
    """Notes each run of a variant, to be replayed. `cycles` are those of all the runs, with nothing lowered.

    If the model can `generate`, a sample is a prompt, and its layers are also rated for a reply of half its length.
    That comes a row at a time, so its cost is the bytes of the weights. Its error needs no samples of its own: a row's
    rounding does not depend on the other rows, and so each position of a prompt has that of a step of decoding.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.dtypes: dict[Layer, str] = {}
        self._costs: dict[Layer, dict[Rounding | None, float]] = defaultdict(lambda: defaultdict(float))
        self._visits: list[Visit] = []
        self._pending: list[tuple[Variant, Visit]] = []
        self._samples, self.cycles = 0, 0.0
        self._generates = callable(getattr(runner.model.original.module, "generate", None))

    def note(self, numbers: Sequence[int]) -> None:
        def done(number: int, _: Any) -> None:
            pending, self._pending = self._pending, []
            for variant, visit in pending if number in numbers else ():
                self._add(variant, visit)

        self._runner.run(numbers, self, "tracing", done)
        self._samples += len(numbers)

    def ladder(self, may_balance: bool) -> Ladder:
        balances = balances_of(self._runner.counted(self._visits, "measuring activations")) if may_balance else {}
        harms: dict[Layer, Harm] = defaultdict(Harm)
        random = torch.Generator().manual_seed(0)
        for visit in self._runner.counted(self._visits, "rating layers"):
            for layer, harm in harms_of(visit, balances, random):
                harms[layer] = Harm(*(a + b / self._samples for a, b in zip(harms[layer], harm, strict=True)))
        return Ladder(self._costs, harms, balances)

    def run(self, variant: Variant, inputs: Sequence[Any], arrays: Arrays) -> list[Any]:
        recording, (layers, choices, _) = variant.recording, self._runner.anatomy(variant)
        trace, leaves = recording.trace, [*inputs, *recording.weights]
        slots = _given_slots(trace)
        lasting = {k for k, each in enumerate(trace.weights, len(inputs)) if not each.literal} - set(variant.state)
        # Autograd cannot keep an inference tensor.
        copied = [k for k, x in enumerate(leaves) if k not in lasting or x.is_inference()]
        values = {slots[k]: leaves[k].detach() for k in lasting}
        values.update(zip((slots[k] for k in copied), copies_of([leaves[k] for k in copied]), strict=True))
        results = variant.run(inputs, arrays)
        judged = list(dict.fromkeys([*trace.outputs, *(slot for each in choices for slot in each.floats)]))
        by_step = {node.step: layer for node, layer in layers.items()}
        if layers:
            visit = Visit(trace, values, frozenset(slots[k] for k in lasting), by_step, judged)
            self._pending.append((variant, visit))
        return results

    def _add(self, variant: Variant, visit: Visit) -> None:
        self._visits.append(visit)
        graph, trace, target = variant.program.graph, visit.trace, with_checked_dots(variant.engine.cpu.target)
        leaves = [visit.values[slot] for slot in _given_slots(trace)]
        hint, layers = Evaluator({**graph.example, **bind(graph, leaves)[0]}), self._runner.anatomy(variant).layers
        for node, layer in layers.items():
            self.dtypes[layer] = str(node.precision)
            self.cycles += _cycles(target, hint, node, None)
            for rounding in (None, *ROUNDINGS):
                self._costs[layer][rounding] += _cycles(target, hint, node, rounding)
                if self._generates and isinstance(node, MatMul):
                    self._costs[layer][rounding] += cycles_row_by_row(target, hint, node, rounding) / 2


def _cycles(target: Target, hint: Evaluator, node: Contraction, rounding: Rounding | None) -> float:
    """A rounding that the node cannot take lasts for ever."""
    if isinstance(node, MatMul) or (isinstance(node, Convolution) and node.groups == 1):
        return cycles(target, hint, node, rounding)
    dot = word_dot(target, rounding) or (tile_dot(target, rounding) if isinstance(node, Attention) else None)
    if rounding is not None and (rounding.side or dot is None):
        return math.inf
    if isinstance(node, Attention):
        return attention_cycles(target, hint, node, rounding)
    assert isinstance(node, Convolution)
    return depthwise_cycles(target, hint, node, rounding)


def _given_slots(trace: Trace) -> list[Slot]:
    return [*(each.example.slot for each in trace.inputs), *(each.example.slot for each in trace.weights)]
