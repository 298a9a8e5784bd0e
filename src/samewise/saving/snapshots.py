"""A live model as it is at one moment. Its traces take all of its Python as constant, and set no attribute."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from samewise.calls.autocast import NO_AUTOCAST, autocast_in_force, autocast_of
from samewise.calls.effects import Effects
from samewise.calls.signatures import Signature
from samewise.calls.trees import flatten
from samewise.capture import find_difference, rehearse
from samewise.capture.carrying import Carrier
from samewise.capture.state import carried_over
from samewise.errors import CompileError, Unsupported, located
from samewise.model.examples import Example
from samewise.model.live import LiveModel
from samewise.model.merging import take_one_path
from samewise.model.recording import ModelRaised, Traced, check_against_plain_run, trace_call
from samewise.runtime.variant import Variant


class Snapshot:
    """Use it under the locks of the model's engine, and with autocast set to `autocast`.

    That is the state in force now, if the model has been called in it, and otherwise that of its first call.
    """

    def __init__(self, model: LiveModel) -> None:
        self._model, self._situation = model, model.situation()
        # The carried places in which some call leaves something of its data.
        self._filled = {name for each in model.examples.kept for name in each.fills}
        states = [autocast_of(each.signature) for each in model.examples.kept] or [NO_AUTOCAST]
        self.autocast = autocast_in_force() if autocast_in_force() in states else states[0]

    def variants(self) -> list[Variant]:
        """One for each path that the model's calls have taken. Raises `CompileError` if a file cannot hold them."""
        model = self._model
        examples = [each for each in model.examples.kept if self._is_usual(each.signature, len(each.leaves))]
        for example in {each.signature: each for each in examples}.values():
            self._require_any_order(example)
        own = [variant for variants in self._situation.variants.values() for variant in variants]
        if own and not model.follower.has_moved and all(each.recording.result.cls is not Effects for each in own):
            return [each for each in own if self._is_usual(each.recording.signature, _count_leaves(each))]
        if carried := sorted(self._filled.intersection(name for each in examples for name in each.reads)):
            raise _refusal(carried_over(carried[0]).reason)
        variants: list[Variant] = []
        random = torch.Generator().manual_seed(0)
        for example in examples:
            leaves = example.arguments(random)
            try:
                new = self.record(example.signature, leaves, {k: leaves[k] for k in example.fixed})
            except ModelRaised:
                continue  # The model has changed, and takes such calls no longer.
            except Unsupported as refusal:
                raise _refusal(located(refusal.reason, refusal.origin)) from None
            if fallbacks := new.program.graph.fallbacks:
                raise _refusal(f"{fallbacks[0].step.operator} runs in PyTorch: {fallbacks[0].why}")
            if not any(take_one_path(each.recording, new.recording) for each in variants):
                variants.append(new)
        return variants

    def record(self, signature: Signature, leaves: Sequence[Any], fixed: dict[int, Any]) -> Variant:
        """Raises `Unsupported` or `ModelRaised`."""
        follower = self._model.follower
        with self._model.original.entered(to_record=True):
            traced = self._trace(signature, leaves, fixed)
            weights = set(map(id, traced.recording.weights))
            for place in (each for each in self._situation.carried if each.name in self._filled):
                if not weights.isdisjoint(map(id, flatten(place.holder.get(place.key), torch.is_tensor)[0])):
                    raise carried_over(place.name)
            follower.weights.add(traced.survey.tensors, traced.folded)
            variant = Variant(traced.recording, self._model.engine)
            check_against_plain_run(traced, variant)
        for tensor in traced.written:
            follower.release(tensor)
        return variant

    def error_of(self, signature: Signature, leaves: Sequence[Any]) -> type[Exception] | None:
        """The class of what the model raises for a call in PyTorch, which leaves no mark."""
        carrier = self._carrier(self._model.original.order_of(signature))
        with self._model.original.entered(to_record=True), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                rehearse(carrier, signature[0], leaves, self._model.follower.weights.released)
            except Exception as error:
                return type(error)
        return None

    def _is_usual(self, signature: Signature, leaves: int) -> bool:
        """More kinds than leaves stand for circumstances, of which a file knows only its one state of autocast."""
        circumstances: list[object] = list(signature[1][leaves:])
        return circumstances == [self.autocast] * any(self.autocast)

    def _trace(self, signature: Signature, leaves: Sequence[Any], fixed: dict[int, Any]) -> Traced:
        carrier = self._carrier(self._model.original.order_of(signature))
        return trace_call(carrier, signature, leaves, fixed, self._model.follower.weights.released)

    def _carrier(self, order: Sequence[str]) -> Carrier:
        return Carrier(self._model.original.callable, (), self._situation.survey, order, stores=False)

    def _require_any_order(self, example: Example) -> None:
        """A file does not tell one order of keywords from another."""
        original = self._model.original
        order = original.order_of(example.signature)
        if len(original.loose(order)) > 1:
            leaves = example.arguments(torch.Generator().manual_seed(0))
            with original.entered(to_record=True), contextlib.suppress(Unsupported, ModelRaised):
                traced = self._trace(example.signature, leaves, {k: leaves[k] for k in example.fixed})
                if find_difference(self._carrier(order[::-1]), traced.structure, traced.inputs, traced.captured):
                    raise CompileError(
                        "cannot save this model, since the order of its keywords matters: give it named parameters"
                    )


def _count_leaves(variant: Variant) -> int:
    return len(variant.recording.fixed) + len(variant.recording.trace.inputs)


def _refusal(reason: str) -> CompileError:
    return CompileError(f"cannot save this model, since a saved model must run without Python or PyTorch, and {reason}")
