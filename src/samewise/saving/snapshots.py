"""A live model as it is at one moment. Its traces take all of its Python as constant, and set no attribute."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from samewise.capture.carrying import Carrier
from samewise.errors import CompileError, Unsupported, located
from samewise.merging import take_one_path
from samewise.recording import ModelRaised, check_against_plain_run, trace_call
from samewise.runtime.effects import Effects
from samewise.runtime.signatures import Signature
from samewise.runtime.variant import Variant

if TYPE_CHECKING:
    from samewise.live import LiveModel


class Snapshot:
    """Use it under the locks of the model's engine."""

    def __init__(self, model: LiveModel) -> None:
        self._model, self._situation = model, model._situation()
        self._written = model._follower.weights.released

    def variants(self) -> list[Variant]:
        """One for each path that the model's calls have taken. Raises `CompileError` if a file cannot hold them."""
        model = self._model
        own = [variant for variants in self._situation.variants.values() for variant in variants]
        if own and not model._follower.has_moved and all(each.recording.result.cls is not Effects for each in own):
            return [each for each in own if _is_usual(each.recording.signature, _count_leaves(each))]
        examples = [each for each in model._examples.kept if _is_usual(each.signature, len(each.leaves))]
        reads = {name for each in examples for name in each.reads}
        if carried := sorted(reads.intersection(name for each in examples for name in each.fills)):
            raise _refusal(f"the model keeps state in Python: {carried[0]} carries over from one call to the next")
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
        model, target = self._model, self._model._target
        carrier = Carrier(
            target.callable_for(model), (), self._situation.survey, target.order_of(signature), stores=False
        )
        with target.entered(to_record=True):
            traced = trace_call(carrier, signature, leaves, fixed, self._written)
            model._follower.note_weights(traced.survey, traced.folded)
            variant = Variant(traced.recording, model._engine, model._follower.before_folding)
            check_against_plain_run(traced, variant)
        for tensor in traced.written:
            model._follower.release(tensor)
        self._written = model._follower.weights.released
        return variant


def _is_usual(signature: Signature, leaves: int) -> bool:
    """More kinds than leaves stand for a circumstance such as autocast, which a file cannot tell."""
    return len(signature[1]) == leaves


def _count_leaves(variant: Variant) -> int:
    return len(variant.recording.fixed) + len(variant.recording.trace.inputs)


def _refusal(reason: str) -> CompileError:
    return CompileError(f"cannot save this model, since a saved model must run without Python or PyTorch, and {reason}")
