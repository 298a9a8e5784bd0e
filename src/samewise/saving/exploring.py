"""Before a model is saved, traces the paths that other sizes would take. A loaded model cannot."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from samewise.calls.signatures import Signature, describe, is_array
from samewise.calls.trees import unflatten
from samewise.errors import CompileError, Unsupported, located
from samewise.ir import sizes
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Term
from samewise.ir.graph import Condition, Failure, Graph
from samewise.ir.printer import formula
from samewise.ir.rewriting import symbols, walk
from samewise.ir.scalars import not_
from samewise.ir.trace import NumberExample
from samewise.model.examples import Outline
from samewise.model.live import NEEDS_GRADIENTS, LiveModel
from samewise.model.recording import ModelRaised
from samewise.runtime.variant import Variant
from samewise.saving.container import Array
from samewise.saving.contents import ERRORS, SCRIPT_ERROR, write_contents
from samewise.saving.snapshots import Snapshot

_MOST_VARIANTS = 64
_SMALL = (*range(1, 17), 0)
# A guard is left alone once this many calls beyond it have raised.
_MOST_REFUSALS = 4
# No made-up input has more elements than this, unless the example has a quarter of them.
_MOST_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Exploration:
    """`held` are the model's own variants, and `variants` begin with them. `raises` has, for a variant and a step
    that is a guard, the error that the model raised in every call that failed the guard.
    """

    held: tuple[Variant, ...]
    variants: tuple[Variant, ...]
    raises: dict[tuple[Variant, int], str]
    uncovered: tuple[str, ...]


_explorations: weakref.WeakKeyDictionary[LiveModel, Exploration] = weakref.WeakKeyDictionary()


def explored_arrays(model: LiveModel) -> tuple[dict[str, Array], list[str]]:
    """The arrays of the model's file, and the paths that it lacks."""
    if fallbacks := [each for each in model.fallbacks.listed if each != NEEDS_GRADIENTS]:
        raise CompileError(f"cannot save this model, since a saved model must run without PyTorch, and {fallbacks[0]}")
    with model.engine.state_lock, model.engine.lock:
        snapshot = Snapshot(model)
        if not (held := tuple(snapshot.variants())):
            raise CompileError("cannot save this model: it has no compiled code")
        if (found := _explorations.get(model)) is None or found.held != held:
            found = _explorations[model] = _Explorer(snapshot, held).run()
        return write_contents(found.variants, found.raises), list(found.uncovered)


class _Explorer:
    def __init__(self, snapshot: Snapshot, held: tuple[Variant, ...]) -> None:
        self._snapshot, self._held = snapshot, held
        self._variants = list(held)
        self._general: dict[Variant, Graph] = {}
        self._outcomes: dict[tuple[Variant, int], list[str | None]] = defaultdict(list)
        self._random = torch.Generator().manual_seed(0)

    def run(self) -> Exploration:
        # The list grows while it is walked, so the paths nearest to the example come first.
        for variant in self._variants:
            if not (variant.recording.groups and variant.program.graph.writes) and not self._free_numbers(variant):
                for guard in _guards_at_head(variant):
                    self._flip(variant, guard)
        raises = {key: seen[0] for key, seen in self._outcomes.items() if len(set(seen)) == 1 and seen[0]}
        return Exploration(self._held, tuple(self._variants), raises, tuple(dict.fromkeys(self._uncovered(raises))))

    def _free_numbers(self, variant: Variant) -> bool:
        """Whether the variant takes numbers among the arguments as constants, and another now takes them as inputs."""
        if not variant.recording.fixed or variant not in self._held:
            return False
        signature, leaves = variant.recording.signature, self._leaves(variant, dict(variant.program.graph.example))
        if any(self._answers(other, leaves) for other in self._like(signature) if not other.recording.fixed):
            return True
        return len(self._variants) < _MOST_VARIANTS and self._trace(signature, leaves, {}) == ""

    def _flip(self, variant: Variant, guard: Condition) -> None:
        graph, outcomes = variant.program.graph, self._outcomes[variant, guard.reason.step]
        for values in _candidates(graph, guard):
            if len(self._variants) >= _MOST_VARIANTS or sum(each != "" for each in outcomes) >= _MOST_REFUSALS:
                return
            obstacle = self._obstacle(variant, values)
            if obstacle is None or (obstacle.reason.failure, obstacle.reason.step) != (
                Failure.GUARD,
                guard.reason.step,
            ):
                continue
            leaves = self._leaves(variant, values)
            signature = describe(*unflatten(variant.recording.signature[0], leaves)).signature
            if any(self._answers(other, leaves) for other in self._like(signature)):
                outcomes.append("")
            else:
                outcomes.append(self._trace(signature, leaves, dict(variant.recording.fixed)))

    def _trace(self, signature: Signature, leaves: list[Any], fixed: dict[int, Any]) -> str | None:
        """Gives "" for a new variant, the name of the model's error, or None if a file cannot hold the path."""
        try:
            variant = self._snapshot.record(signature, leaves, fixed)
        except Unsupported:
            return None
        except ModelRaised as raised:
            if isinstance(raised.error, torch.jit.Error):
                return SCRIPT_ERROR
            return next((cls.__name__ for cls in type(raised.error).__mro__ if cls in ERRORS.values()), None)
        if variant.program.graph.fallbacks:
            return None
        self._variants.append(variant)
        return ""

    def _like(self, signature: Signature) -> list[Variant]:
        return [variant for variant in self._variants if variant.recording.signature == signature]

    def _answers(self, variant: Variant, leaves: Sequence[Any]) -> bool:
        """Whether the variant would give a result or eager's error, as far as the sizes tell."""
        if (inputs := variant.inputs_of(leaves)) is None:
            return False
        values = dict(variant.program.graph.example)
        for argument, leaf in zip(variant.program.graph.arguments, inputs, strict=True):
            if is_array(leaf):
                values.update([*zip(argument.shape, leaf.shape, strict=True)])
                values.update([*zip(argument.strides, leaf.stride(), strict=False)])
            else:
                values[cast("Expr", argument.value)] = leaf
        obstacle = self._obstacle(variant, values)
        return obstacle is None or obstacle.reason.failure is Failure.CHECK

    def _obstacle(self, variant: Variant, values: dict[Expr, Any]) -> Condition | None:
        """The first check or guard that these sizes fail."""
        value = Evaluator(values)
        failed = next((each for each in variant.program.graph.head_conditions if not value(each.holds)), None)
        if failed is None or failed.reason.failure is not Failure.ASSUMPTION:
            return failed
        if variant not in self._general:
            self._general[variant] = variant._lower(general=True)
        return next((each for each in self._general[variant].head_conditions if not value(each.holds)), None)

    def _leaves(self, variant: Variant, values: dict[Expr, Any]) -> list[Any]:
        """Made-up data at these sizes."""
        recording, leaves = variant.recording, []
        for argument, given in zip(variant.program.graph.arguments, recording.trace.inputs, strict=True):
            if isinstance(given.example, NumberExample):
                leaves.append(values[cast("Expr", argument.value)])
                continue
            shape, strides = [values[size] for size in argument.shape], given.example.strides
            order = sorted(range(len(shape)), key=lambda axis: -strides[axis] if argument.strides else axis)
            dtype = getattr(torch, str(given.example.dtype))
            leaves.append(Outline(tuple(shape), tuple(order), dtype, given.example.device).made_up(self._random))
        for position, number in sorted(recording.fixed.items()):
            leaves.insert(position, number)
        return leaves

    def _uncovered(self, raises: dict[tuple[Variant, int], str]) -> Iterator[str]:
        rejected = {each.holds for variant, step in raises for each in _guards(variant) if each.reason.step == step}
        taken = {
            (variant.recording.signature, frozenset(each.holds for each in guards[: k + 1]))
            for variant in self._variants
            for guards in [_guards(variant)]
            for k in range(len(guards))
        }
        for variant in self._variants:
            recording, guards = variant.recording, _guards(variant)
            if all(each.recording.fixed for each in self._like(recording.signature)):
                yield f"calls whose numbers are not {', '.join(map(repr, recording.fixed.values()))}"
            elif recording.fixed and len(guards) == len(_guards_at_head(variant)):
                continue
            for k, guard in enumerate(guards):
                other = frozenset([*(each.holds for each in guards[:k]), not_(guard.holds)])
                if (recording.signature, other) not in taken and guard.holds not in rejected:
                    yield self._beyond(guard)

    def _beyond(self, guard: Condition) -> str:
        """All the cases that were saved for the guard's line of code, since each is the others' uncovered side."""
        reason = guard.reason
        alike = (each for variant in self._variants for each in _guards(variant) if each.reason == reason)
        cases = list(dict.fromkeys(formula(each.holds) for each in alike))
        more = f", or one of {len(cases) - 3} more" if len(cases) > 3 else ""
        return located(f"calls that do not have {', or '.join(cases[:3])}{more}", reason.origin)


def _guards_at_head(variant: Variant) -> list[Condition]:
    return [each for each in variant.program.graph.head_conditions if each.reason.failure is Failure.GUARD]


def _guards(variant: Variant) -> list[Condition]:
    nodes = variant.program.graph.nodes
    return [node for node in nodes if isinstance(node, Condition) and node.reason.failure is Failure.GUARD]


def _candidates(graph: Graph, guard: Condition) -> Iterator[dict[Expr, Any]]:
    """The example with one of the guard's sizes changed: alone, or with those that equal it, as they often must."""
    example = dict(graph.example)
    extents = [size for argument in graph.arguments for size in argument.shape]
    numbers = [argument.value for argument in graph.arguments if argument.value is not None]
    most = max([_MOST_ELEMENTS, *(4 * math.prod(example[n] for n in each.shape) for each in graph.arguments)])
    # Beyond a pinned size lie as many paths as values, and the neighbours of each would lead on without end.
    is_pinned = getattr(guard.holds, "op", "") in ("zero", "equal") and all(n.op != "mod" for n in walk([guard.holds]))
    for size in symbols(guard.holds):
        if (size not in extents and size not in numbers) or (is_pinned and size.dtype.is_float):
            continue
        now = example[size]
        equals = [each for each in extents if example[each] == now] if size in extents else [size]
        nearby = (now - 1, now + 1, 2 * now, now // 2, *_thresholds(guard.holds), *(example[each] for each in extents))
        signs = (-1,) if size in numbers else ()
        for value in dict.fromkeys(map(type(now), (*_SMALL, *signs, *(() if is_pinned else nearby)))):
            for group in [equals] if equals == [size] else [equals, [size]]:
                values = {**example, **dict.fromkeys(group, value)}
                fits = all(math.prod(values[n] for n in each.shape) <= most for each in graph.arguments)
                if value != now and fits and (value >= 0 if size in extents else not abs(value) > most):
                    yield values


def _thresholds(condition: Term) -> Iterator[int]:
    """The constants that a size is compared with, and their neighbours."""
    for each in walk([condition]):
        if each.op == "sum":
            parts, constant = sizes.terms(each)
            for coefficient in parts.values():
                yield from (abs(constant // coefficient) + step for step in (-1, 0, 1))
