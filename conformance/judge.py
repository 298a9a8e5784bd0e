"""Compiles an entry on one sample, makes every other call on that compiled model, and compares each with eager."""

from __future__ import annotations

import random
import re
import traceback
import zlib
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import samewise
from conformance import entries, open_choices
from conformance.calls import Call, apart_from_sizes, doubled, extremes, misfits
from conformance.comparison import (
    Outcome,
    describe_error,
    duplicate,
    first_difference,
    observe,
    on_gpu,
    tensors_in,
    tree_difference,
    unasserting,
    unequal,
)
from conformance.rounding import beyond_eagers_rounding
from conformance.verdicts import Effort, Status, Trial, Verdict
from samewise.errors import DeviceFailure
from samewise.operators.lowering import FAULTY_RULE

NEW_VARIANT = "(a new variant for sizes alone)"

# Told each call before it is made, and whether it is eager's, so that a crash can be laid at the right door.
Announce = Callable[[Call, bool], None]


def judge(trial: Trial, effort: Effort, announce: Announce, fatal_to_eager: frozenset[str]) -> Verdict:
    """Stops at the first wrong call. It goes on after a refusal, which must not hide a wrong call behind it."""
    subject = _Subject(trial)
    refusals: list[tuple[Call, str, str]] = []
    for call in _calls(trial, effort):
        if call.label in fatal_to_eager:
            continue
        announce(call, True)
        if effort.device != "cpu":
            call = Call(
                call.label,
                *on_gpu((call.args, call.kwargs | ({"device": "cuda"} if call.kwargs.get("device") else {}))),
            )
        if trial.form == "out" and "out" not in call.kwargs:
            call = _with_out(subject.function, call)
        expected = _observe(unasserting(subject.function), call)
        if subject.compiled is None and expected.error is not None:
            continue
        announce(call, False)
        try:
            difference = subject.difference(call, expected)
        except _Refusal as refusal:
            refusals.append((call, *refusal.args))
            continue
        if difference:
            return Verdict(trial, effort, Status.WRONG, str(call), difference)
    if refusals:
        blockers = tuple(sorted({blocker for _, _, blocker in refusals}))
        return Verdict(trial, effort, Status.REFUSED, str(refusals[0][0]), refusals[0][1], blockers)
    return Verdict(trial, effort, Status.UNTESTED if subject.compiled is None else Status.SAME)


class _Refusal(Exception):
    """Its arguments are the reason, and a short name for what is lacking."""


class _Subject:
    """An operator, and the one compiled model that serves all its calls."""

    def __init__(self, trial: Trial) -> None:
        self.entry = trial.entry
        self.function = entries.function(trial)
        self.compiled: Any = None
        self._served: dict[Hashable, Call] = {}

    def difference(self, call: Call, expected: Outcome) -> str | None:
        if self.compiled is None and (fault := self._compile(call)):
            return fault
        variants = self.compiled.variants
        got = _observe(self.compiled, call)
        _raise_if_refused(got.error)
        if difference := self._compare(call, got, expected):
            return difference + _raised_at(got.error)
        if expected.error is None:
            ranks = tuple(x.dim() if isinstance(x, torch.Tensor) else None for x in tree_leaves(expected.result))
            earlier = self._served.setdefault((apart_from_sizes((call.args, call.kwargs)), ranks), call)
            # Where the sizes are equal too, it was the values that Python looked at.
            resized = [x.shape for x in earlier.tensors] != [x.shape for x in call.tensors]
            if resized and self.compiled.variants > variants:
                raise _Refusal(f"needs a new variant, although only sizes differ from {earlier}", NEW_VARIANT)
        return None

    def _compile(self, call: Call) -> str | None:
        args, kwargs = duplicate((call.args, call.kwargs))
        try:
            self.compiled = samewise.compile(self.function, args, example_kwargs=kwargs or None, fallback=False)
        except Exception as error:
            _raise_if_refused(error)
            return f"compile raises {describe_error(error)}{_raised_at(error)}"
        return tree_difference((args, kwargs), (call.args, call.kwargs), "after compile, input", unequal)

    def _compare(self, call: Call, got: Outcome, expected: Outcome) -> str | None:
        if open_choices.has_open_results(self.entry) and got.error is None and expected.error is None:
            ours, theirs = (open_choices.settled(self.entry, call, x.result) for x in (got, expected))
            return tree_difference(ours, theirs, "with open choices set aside, item", unequal)
        before = (call.args, call.kwargs) if call.kwargs else call.args
        return first_difference(got, expected, before, beyond_eagers_rounding(self.entry, self.function, call))


def _calls(trial: Trial, effort: Effort) -> Iterator[Call]:
    chance = random.Random(f"{trial} {effort.seed}")
    samples = entries.samples(trial, 2 * effort.seed)
    redrawn = entries.samples(trial, 2 * effort.seed + 1)
    for number in _choose(len(samples), effort, chance):
        sample = samples[number]
        yield sample
        if number < len(redrawn) and sample.tensors:
            yield Call(f"{sample.label}, other values", redrawn[number].args, redrawn[number].kwargs)
        if open_choices.allows_doubling(trial.entry):
            yield from doubled(sample)
        if not open_choices.allows_derived_calls(trial.entry):
            continue
        if effort.harsh and open_choices.checks_sizes(trial.entry):
            yield from misfits(sample, chance)
        if effort.harsh and not open_choices.may_cast_to_integer(trial.entry, sample):
            yield from extremes(sample, chance)
    errors = entries.error_samples(trial, effort.seed)
    yield from (errors[number] for number in _choose(len(errors), effort, chance))


def _choose(count: int, effort: Effort, chance: random.Random) -> list[int]:
    return sorted(chance.sample(range(count), min(count, effort.samples or count)))


def _observe(function: Callable[..., Any], call: Call) -> Outcome:
    # Each call has its own seed, so random numbers that were frozen at compile time show.
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(zlib.crc32(call.label.encode()))
    return observe(function, *duplicate((call.args, call.kwargs)))


def _with_out(function: Callable[..., Any], call: Call) -> Call:
    outputs = tuple(torch.ones_like(x) for x in tensors_in(_observe(function, call).result))
    if not outputs:
        return call
    return Call(call.label, call.args, call.kwargs | {"out": outputs[0] if len(outputs) == 1 else outputs})


def _raise_if_refused(error: Exception | None) -> None:
    # A rule that raises, and a GPU's result that fails its check, become fallbacks for users. Here they stay wrong.
    is_fault = error is not None and (isinstance(error.__cause__, DeviceFailure) or FAULTY_RULE in str(error))
    if isinstance(error, samewise.CompileError) and not is_fault:
        reason = str(error).partition("\n")[0]
        operator = re.search(r"\b(?:aten|prims)(?:\.|::)\w+(?:\.\w+)?", reason)
        raise _Refusal(reason, operator[0] if operator else re.sub(r"\b\d+\b", "N", reason)[:80])


def _raised_at(error: Exception | None) -> str:
    """Where in the compiler an error arose, for a fault that is an error."""
    package = Path(samewise.__file__).parent
    frames = traceback.extract_tb(error.__traceback__) if error else []
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(package)]
    return f" [{Path(ours[-1].filename).relative_to(package)}:{ours[-1].lineno}]" if ours else ""
