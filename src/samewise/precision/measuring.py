"""The error of results against a reference, over several samples."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import torch


class Deviation(NamedTuple):
    """Sums of squares over that many `elements`: of the difference, and of the reference."""

    difference: float
    reference: float
    elements: int


class Outcome(NamedTuple):
    """What one sample gave: a deviation for each float result, and for each decision whether it changed."""

    deviations: Mapping[Hashable, Deviation]
    decisions: Mapping[Hashable, bool]


class Error(NamedTuple):
    """Of the result that fares worst: `overall` in all samples together, and in its `worst` sample."""

    overall: float
    worst: float


def deviation(ours: torch.Tensor, theirs: torch.Tensor) -> Deviation:
    """It is infinite unless NaN and the infinities are in the same places."""
    ours, theirs = ((torch.view_as_real(x) if x.is_complex() else x).cpu().double() for x in (ours, theirs))
    is_special = ~theirs.isfinite()
    agrees = is_special & ((ours == theirs) | (ours.isnan() & theirs.isnan()))
    difference = float((ours - theirs).masked_fill(agrees, 0).square().sum())
    reference = float(theirs.masked_fill(is_special, 0).square().sum())
    return Deviation(math.inf if math.isnan(difference) else difference, reference, theirs.numel())


def error_of(outcomes: Iterable[Outcome]) -> Error:
    by_result: dict[Hashable, list[Deviation]] = defaultdict(list)
    for outcome in outcomes:
        for name, each in outcome.deviations.items():
            by_result[name].append(each)
    overall = worst = 0.0
    for deviations in by_result.values():
        difference, reference, elements = map(sum, zip(*deviations, strict=True))
        overall = max(overall, _ratio(difference, reference))
        # A sample whose result happens to be near zero is held to the size of the others.
        usual = reference / max(elements, 1)
        worst = max(worst, *(_ratio(d.difference, max(d.reference, d.elements * usual)) for d in deviations))
    return Error(overall, worst)


def _ratio(difference: float, reference: float) -> float:
    if not difference:
        return 0.0
    return math.sqrt(difference / reference) if reference and math.isfinite(difference) else math.inf
