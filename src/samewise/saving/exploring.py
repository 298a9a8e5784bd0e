"""Before a model is saved, traces the paths that other sizes would take. A loaded model cannot."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch

from samewise.calls.signatures import Signature, describe
from samewise.calls.trees import unflatten
from samewise.capture.autocast import autocast_set_to
from samewise.errors import CompileError, Unsupported
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr
from samewise.ir.graph import Condition, Failure
from samewise.ir.printer import formula
from samewise.ir.rewriting import symbols, walk
from samewise.ir.scalars import not_
from samewise.ir.trace import NumberExample
from samewise.model.examples import Outline
from samewise.model.live import NEEDS_GRADIENTS, LiveModel
from samewise.model.recording import ModelRaised
from samewise.precision.model import TolerantModel
from samewise.runtime.variant import Variant
from samewise.saving.candidates import Budget, Obstacles, Values, candidates
from samewise.saving.container import Array
from samewise.saving.contents import ERRORS, SCRIPT_ERROR, write_contents
from samewise.saving.coverage import Coverage, Lack, call_at, coverage, sizes_taken
from samewise.saving.precisions import with_precision
from samewise.saving.snapshots import Snapshot

_MOST_VARIANTS = 64
# The model is taken to raise beyond a guard once this many calls there have.
_MOST_REFUSALS = 8
# A longer formula tells a reader nothing.
_LONGEST_FORMULA = 120
_MOST_SIGNATURES_SHOWN = 3


@dataclass(frozen=True)
class Exploration:
    """`held` are the model's own variants, and `variants` begin with them. `raises` has, for a variant and a step
    that is a guard, the error that the model raised in every call that failed the guard and had no variant.
    """

    held: tuple[Variant, ...]
    variants: tuple[Variant, ...]
    raises: dict[tuple[Variant, int], str]
    coverage: Coverage


_explorations: weakref.WeakKeyDictionary[LiveModel, Exploration] = weakref.WeakKeyDictionary()


def explored(model: LiveModel) -> Exploration:
    """What a file of the model would hold. Raises `CompileError` if there can be none."""
    if fallbacks := [each for each in model.fallbacks.listed if each != NEEDS_GRADIENTS]:
        raise CompileError(f"cannot save this model, since a saved model must run without PyTorch, and {fallbacks[0]}")
    with model.engine.state_lock, model.engine.lock:
        snapshot = Snapshot(model)
        with autocast_set_to(snapshot.autocast):
            if not (held := tuple(snapshot.variants())):
                raise CompileError("cannot save this model: it has no compiled code")
            if (found := _explorations.get(model)) is None or found.held != held:
                found = _explorations[model] = _Explorer(snapshot, held).run()
    return found


def explored_arrays(model: LiveModel, keep_float32: bool = True) -> tuple[dict[str, Array], Coverage]:
    """The arrays of the model's file, and the paths that it lacks."""
    with model.engine.state_lock, model.engine.lock:
        if isinstance(model, TolerantModel):
            model.calibrate()
        elif not keep_float32:
            raise ValueError("only a model that was compiled with a tolerance can drop its float32 weights")
        found = explored(model)
        arrays, plan = write_contents(found.variants, found.raises), model.engine.plan
        if isinstance(model, TolerantModel) and plan is not None and plan.roundings:
            names, report = ((), model.precision) if keep_float32 else model.checked_narrowing()
            arrays = with_precision(arrays, plan, report, names)
        return arrays, copy.copy(found.coverage)


class _Explorer:
    def __init__(self, snapshot: Snapshot, held: tuple[Variant, ...]) -> None:
        self._snapshot, self._held = snapshot, held
        self._variants = list(held)
        self._obstacle = Obstacles()
        self._budget = functools.cache(lambda variant: Budget(variant.program.graph))
        self._raises: dict[tuple[Variant, int], str] = {}
        # The class of the error of each made-up call that has been run, or None.
        self._errors: dict[tuple[Any, ...], type[Exception] | None] = {}
        self._random = torch.Generator().manual_seed(0)

    def run(self) -> Exploration:
        # The list grows while it is walked, so the paths nearest to the example come first.
        for variant in self._variants:
            if not (variant.recording.groups and variant.program.graph.writes) and not self._free_numbers(variant):
                for guard in _guards_at_head(variant):
                    self._flip(variant, guard)
        lacks = list(dict.fromkeys(self._lacks()))
        firsts = {variant.recording.signature: variant for variant in reversed(self._held)}
        taken = [self._sizes_taken(each) for each in self._held if each in firsts.values()][:_MOST_SIGNATURES_SHOWN]
        found = coverage(taken, lacks, self._snapshot.autocast, len(self._variants))
        return Exploration(self._held, tuple(self._variants), self._raises, found)

    def _free_numbers(self, variant: Variant) -> bool:
        """Whether the variant takes numbers among the arguments as constants, and another now takes them as inputs."""
        if not variant.recording.fixed or variant not in self._held:
            return False
        values = dict(variant.program.graph.example)
        leaves = self._leaves(variant, values)
        for other in (each for each in self._like(variant.recording.signature) if not each.recording.fixed):
            numbers = {each.value: leaf for each, leaf in zip(other.program.graph.arguments, leaves, strict=True)}
            if _is_answer(self._obstacle(other, {**values, **{x: n for x, n in numbers.items() if x is not None}})):
                return True
        return len(self._variants) < _MOST_VARIANTS and self._trace(variant, values, {})

    def _flip(self, variant: Variant, guard: Condition) -> None:
        """Beyond a pinned size lie as many paths as values, and only the small ones are traced."""
        graph, is_pinned, failures = variant.program.graph, _is_pin(variant, guard), 0
        for values in candidates(graph, guard, only_small=is_pinned):
            if len(self._variants) >= _MOST_VARIANTS or failures >= _MOST_REFUSALS:
                return
            if not self._fails_at(variant, guard, values) or not self._budget(variant).allows(values):
                continue
            fixed, key = dict(variant.recording.fixed), _key_of(variant, values)
            if self._is_covered(variant, guard, values) or (
                not self._errors.get(key) and self._trace(variant, values, fixed)
            ):
                if _is_branch(variant, guard):
                    return
            elif not (is_pinned and self._errors.get(key)):
                failures += 1

    def _trace(self, variant: Variant, values: Values, fixed: dict[int, Any]) -> bool:
        """Whether this has added a variant."""
        leaves, signature = self._leaves(variant, values), variant.recording.signature
        structure, kinds = describe(*unflatten(signature[0], leaves)).signature
        try:
            new = self._snapshot.record((structure, (*kinds, *signature[1][len(kinds) :])), leaves, fixed)
        except Unsupported:
            return False
        except ModelRaised as raised:
            self._errors[_key_of(variant, values)] = type(raised.error)
            return False
        if not new.program.graph.fallbacks:
            self._variants.append(new)
        return not new.program.graph.fallbacks

    def _like(self, signature: Signature) -> list[Variant]:
        return [variant for variant in self._variants if variant.recording.signature == signature]

    def _peers(self, variant: Variant) -> list[Variant]:
        """Those that a call of this one may go to. An axis of length 1 can hide the order of its arguments' axes."""
        own = variant.recording
        return [
            other
            for other in self._variants
            if _without_orders(other.recording.signature) == _without_orders(own.signature)
            and (not other.recording.fixed or repr(other.recording.fixed) == repr(own.fixed))
            and (other.recording.groups == own.groups or not other.program.graph.writes)
        ]

    def _fails_at(self, variant: Variant, guard: Condition, values: Values) -> bool:
        if Evaluator(values)(guard.holds) or (obstacle := self._obstacle(variant, values)) is None:
            return False
        return (obstacle.reason.failure, obstacle.reason.step) == (Failure.GUARD, guard.reason.step)

    def _is_covered(self, variant: Variant, guard: Condition, values: Values) -> bool:
        """Whether a call that fails this guard gets eager's result or error, or else fails a guard further on."""
        for other in self._peers(variant):
            obstacle = self._obstacle(other, values)
            if obstacle is None or _is_answer(obstacle) or obstacle.reason.step > guard.reason.step:
                return True
            if obstacle.reason.step == guard.reason.step and (other, obstacle.reason.step) in self._raises:
                return True
        return False

    def _leaves(self, variant: Variant, values: Values) -> list[Any]:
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

    def _sizes_taken(self, variant: Variant) -> str:
        peers = self._peers(variant)
        others = [each.program.graph for each in peers]
        return sizes_taken(variant.program.graph, others, lambda x: any(not self._obstacle(v, x) for v in peers))

    def _lacks(self) -> Iterator[Lack]:
        """One for each line of code at most."""
        taken = {path for each in self._variants for k in range(len(_guards(each))) for path in _paths(each, k, False)}
        lacking = set()
        for variant in self._variants:
            recording, guards = variant.recording, _guards(variant)
            if all(each.recording.fixed for each in self._like(recording.signature)):
                yield Lack(f"calls whose numbers are not {', '.join(map(repr, recording.fixed.values()))}")
            elif recording.fixed and len(guards) == len(_guards_at_head(variant)):
                continue
            for k, guard in enumerate(guards):
                is_open = guard.reason.origin not in lacking and taken.isdisjoint(_paths(variant, k, True))
                if is_open and (lack := self._lack_beyond(variant, guard)) is not None:
                    lacking.add(guard.reason.origin)
                    yield lack

    def _lack_beyond(self, variant: Variant, guard: Condition) -> Lack | None:
        """None if the file answers each call that was found to fail the guard, or the model raises for them."""
        graph, origin = variant.program.graph, guard.reason.origin
        cases = self._cases(guard)
        given = {x for each in graph.arguments for x in (*each.shape, *each.strides, each.value)}
        if not given.issuperset(symbols(guard.holds)):
            return Lack("calls whose data takes another path", origin, cases)
        errors: list[type[Exception]] = []
        too_large, can_fail = None, False
        for values in candidates(graph, guard) if guard in _guards_at_head(variant) else ():
            can_fail = can_fail or not Evaluator(values)(guard.holds)
            if not self._fails_at(variant, guard, values) or self._is_covered(variant, guard, values):
                continue
            if not self._budget(variant).allows(values):
                too_large = too_large or values
            elif (error := self._error_at(variant, values)) is None:
                return Lack(f"calls such as {call_at(graph, values)}", origin, cases)
            elif len(errors := [*errors, error]) >= _MOST_REFUSALS:
                break
        if len(names := set(map(_name_in_files, errors))) == 1 and (name := names.pop()):
            self._raises[variant, guard.reason.step] = name
        if too_large and not errors:
            return Lack(f"calls such as {call_at(graph, too_large)}", origin, cases)
        return None if can_fail else Lack("calls whose sizes or strides take another path", origin, cases)

    def _error_at(self, variant: Variant, values: Values) -> type[Exception] | None:
        if (key := _key_of(variant, values)) not in self._errors:
            self._errors[key] = self._snapshot.error_of(variant.recording.signature, self._leaves(variant, values))
        return self._errors[key]

    def _cases(self, guard: Condition) -> str:
        """Those that were saved for the guard's line of code, if they can be read."""
        alike = (each for variant in self._variants for each in _guards(variant) if each.reason == guard.reason)
        cases = list(dict.fromkeys(formula(each.holds) for each in alike))
        text = ", or ".join(cases[:3]) + (f", or one of {len(cases) - 3} more" if len(cases) > 3 else "")
        return f", which do not have {text}" if len(text) <= _LONGEST_FORMULA else ""


def _key_of(variant: Variant, values: Values) -> tuple[Any, ...]:
    """Tells made-up calls apart."""
    given = (values[x] for each in variant.program.graph.arguments for x in each.shape or [each.value] if x is not None)
    return variant.recording.signature, repr(variant.recording.fixed), *given


def _is_answer(obstacle: Condition | None) -> bool:
    """Whether the variant gives a result or eager's error, as far as the sizes tell."""
    return obstacle is None or obstacle.reason.failure is Failure.CHECK


def _name_in_files(error: type[Exception]) -> str | None:
    if issubclass(error, torch.jit.Error):
        return SCRIPT_ERROR
    return next((cls.__name__ for cls in error.__mro__ if cls in ERRORS.values()), None)


def _without_orders(signature: Signature) -> tuple[Any, ...]:
    return signature[0], *(kind if isinstance(kind, str) else kind[:2] for kind in signature[1])


def _guards_at_head(variant: Variant) -> list[Condition]:
    return [each for each in variant.program.graph.head_conditions if each.reason.failure is Failure.GUARD]


def _guards(variant: Variant) -> list[Condition]:
    nodes = variant.program.graph.nodes
    return [node for node in nodes if isinstance(node, Condition) and node.reason.failure is Failure.GUARD]


def _is_branch(variant: Variant, guard: Condition) -> bool:
    """Whether the guard is an `if` of the model's Python, which has just one other side."""
    steps, number = variant.recording.trace.steps, guard.reason.step
    return 0 <= number < len(steps) and steps[number].operator == "guard" and type(steps[number].arguments[1]) is bool


def _is_pin(variant: Variant, guard: Condition) -> bool:
    is_equality = getattr(guard.holds, "op", "") in ("zero", "equal")
    return is_equality and not _is_branch(variant, guard) and all(each.op != "mod" for each in walk([guard.holds]))


def _paths(variant: Variant, position: int, is_flipped: bool) -> Iterator[tuple[Any, ...]]:
    """Names for the way up to a guard and through it, or through its other side: by formulas, and by Python's `if`s."""
    recording, guards = variant.recording, _guards(variant)
    guard = guards[position]
    last = not_(guard.holds) if is_flipped else guard.holds
    yield recording.signature, frozenset([*(each.holds for each in guards[:position]), last])
    if _is_branch(variant, guard):
        *earlier, (slot, side) = (
            x.arguments for x in recording.trace.steps[: guard.reason.step + 1] if x.operator == "guard"
        )
        yield recording.signature, repr((recording.fixed, earlier)), slot, side != is_flipped
