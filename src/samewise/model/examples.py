"""Remembers the calls that a live model was traced for, so that it can be traced again when it is saved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from samewise.calls.effects import fields_of
from samewise.calls.signatures import Invocation, Signature, as_tensors, is_array
from samewise.calls.trees import leaf_names
from samewise.capture.marks import copy_leaves
from samewise.capture.state import slots_that_follow
from samewise.ir.trace import TensorExample
from samewise.runtime.variant import Variant

if TYPE_CHECKING:
    from samewise.model.following.situations import Situation

_MOST_EXAMPLES = 64


class Outline(NamedTuple):
    """A tensor without its data."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    dtype: torch.dtype
    device: str

    def made_up(self, random: torch.Generator) -> torch.Tensor:
        """Floats between 0 and 1, and indices of 0, suit the most operators."""
        tensor = torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device="cpu")
        is_float = self.dtype.to_real().is_floating_point
        return (tensor.uniform_(generator=random) if is_float else tensor.fill_(self.dtype is torch.bool)).to(
            self.device
        )


class Example(NamedTuple):
    """`leaves` are numbers, tensors or outlines, and `fixed` the positions of the numbers that were constants.

    `reads` names the carried places that its trace used, and `fills` those that it left something of its data in.
    """

    signature: Signature
    leaves: Sequence[Any]
    fixed: tuple[int, ...]
    reads: frozenset[str]
    fills: frozenset[str]

    def arguments(self, random: torch.Generator) -> list[Any]:
        return [leaf.made_up(random) if isinstance(leaf, Outline) else leaf for leaf in self.leaves]


class Examples:
    def __init__(self, kept: Sequence[Example] = ()) -> None:
        self.kept = tuple(kept)

    def add(self, own: Invocation, variant: Variant, situation: Situation) -> None:
        """The data is kept only if it may choose the path."""
        recording, leaves = variant.recording, as_tensors(own.leaves)
        if any(step.operator == "item" for step in recording.trace.steps):
            leaves = copy_leaves(leaves, with_attributes=False)
        else:
            leaves = [_outline(leaf) if is_array(leaf) else leaf for leaf in leaves]
        fixed = tuple(k for k in recording.fixed if k < len(leaves))
        example = Example(own.signature, leaves, fixed, _reads(variant, situation), _fills(variant, situation))
        self.kept = (*self.kept, example)[-_MOST_EXAMPLES:]


def _outline(tensor: torch.Tensor) -> Outline:
    axes = range(tensor.dim())
    order = axes if tensor.is_contiguous() else sorted(axes, key=lambda axis: -tensor.stride()[axis])
    return Outline(tuple(tensor.shape), tuple(order), tensor.dtype, str(tensor.device))


def _reads(variant: Variant, situation: Situation) -> frozenset[str]:
    trace = variant.recording.trace
    used = {slot for step in trace.steps for slot in step.reads}
    used.update(trace.outputs[: len(leaf_names(fields_of(variant.recording.result).result))])
    names = [each.name for each in trace.inputs if each.example.slot in used]
    read = (k for keyword, k in situation.keywords.items() if any(name.startswith(keyword) for name in names))
    return frozenset(situation.carried[k].name for k in read)


def _fills(variant: Variant, situation: Situation) -> frozenset[str]:
    trace, (result, stored, *_) = variant.recording.trace, fields_of(variant.recording.result)
    given = (each for each in trace.inputs if not each.name.startswith(tuple(situation.keywords)))
    following = slots_that_follow(
        trace, {each.example.slot for each in given if isinstance(each.example, TensorExample)}
    )
    outputs = iter(trace.outputs[len(leaf_names(result)) :])
    slots = {
        k: [next(outputs) for _ in leaf_names(value)] for k, value in zip(stored.detail, stored.children, strict=True)
    }
    return frozenset(name for (_, name), each in slots.items() if following.intersection(each))
