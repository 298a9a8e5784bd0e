"""Compiles one model, compares it with eager, and times both."""

from __future__ import annotations

import copy
import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import samewise
from conformance.comparison import describe_error, first_difference, observe, tree_difference
from samewise.calls.trees import flatten, unflatten
from zoo import detectors, families, flops, forests, pretrained, recipes, sequences
from zoo.subject import Call, Recipe, Subject

GROUPS = {
    "detector": detectors,
    "forest": forests,
    "sequence": sequences,
    "pretrained": pretrained,
    "recipe": recipes,
    "timm": families,
}
# A model is "broken" if it could not be tried.
VERDICTS = ("same", "rounding", "refused", "wrong", "broken")
# In a deep network every output carries the rounding of the largest.
_SHARE_OF_LARGEST = 1e-4
# A model that is further from eager is never called the same. The model in float64 tells it from a wrong one:
# eager's own rounding must be of the same order as ours.
_TIMES_EAGERS_ERROR = 4
# Where eager is this far from float64, a fault could hide in the rounding.
_CHAOS = 1e-2
# The threads of the contestant before spin for a while.
_TURNS, _SETTLING_SECONDS = 3, 0.03


@dataclass
class Result:
    """`verdict` is one of `VERDICTS`. `distance` is from eager, as a share of the largest value. Times are seconds."""

    name: str
    verdict: str = "broken"
    note: str = ""
    distance: float = 0.0
    variants: int = 0
    share: float = 1.0
    compiling: float | None = None
    eager: float | None = None
    ours: float | None = None
    rival: float | None = None


def run(name: str, seconds: float) -> Result:
    """Each contestant is timed for about `seconds`. With none, nothing is timed and the inputs are small."""
    group, _, model = name.partition("/")
    result = Result(name)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    try:
        subject = GROUPS[group].build(model, is_small=not seconds)
    except Exception as error:
        return Result(name, note=describe_error(error))
    try:
        if isinstance(subject, Recipe):
            _follow(subject, result, seconds)
        else:
            _try(subject, result, seconds)
    except samewise.CompileError as error:
        result.verdict, result.note = "refused", describe_error(error)
    except Exception as error:
        result.verdict, result.note = "wrong", describe_error(error)
    return result


def _try(subject: Subject, result: Result, seconds: float) -> None:
    model, example = subject.model, subject.example
    start = time.perf_counter()
    fast = samewise.compile(model, example.args, example_kwargs=example.kwargs, fallback=subject.may_fall_back)
    result.compiling = time.perf_counter() - start
    # The original may keep a cache that the next size would meet, and the compiled model starts from none.
    reference = copy.deepcopy(model)
    result.verdict = "same"
    for number, call in enumerate([example, *subject.others]):
        if difference := _compare(subject, reference, fast, call, result):
            result.verdict, result.note = "wrong", f"call {number}: {difference}"
            return
    result.variants = fast.variants
    if fast.fallbacks:
        result.share = flops.share_in_our_code(model, fast, example)
        fallbacks = "in PyTorch: " + ", ".join(each.what for each in fast.fallbacks)
        result.note = "; ".join(filter(None, [result.note, fallbacks]))
    if seconds:
        with torch.no_grad():
            runs = [lambda: example.on(model), lambda: example.on(fast), *filter(None, [subject.rival])]
            result.eager, result.ours, result.rival, *_ = *_medians(runs, seconds), None


def _follow(recipe: Recipe, result: Result, seconds: float) -> None:
    def use_all() -> tuple[list[torch.Tensor], Any]:
        torch.manual_seed(0)
        leaves, structure = flatten([use() for use in recipe.uses], _is_numeric)
        return list(map(torch.as_tensor, leaves)), structure

    theirs, structure = use_all()
    eager = _medians(recipe.uses[:1], seconds) if seconds else [None]
    for module in recipe.modules:
        samewise.accelerate(module, fallback=False)
    recipe.anew()
    start = time.perf_counter()
    ours, our_structure = use_all()
    result.compiling = time.perf_counter() - start
    forwards = [module.forward for module in (recipe.in_use() if recipe.in_use else recipe.modules)]
    result.variants = sum(forward.variants for forward in forwards)
    if our_structure != structure:
        result.note = "the result has another structure, or other words"
    elif not all(forward.variants and not forward.fallbacks for forward in forwards):
        result.note = "it has run in PyTorch"
    elif not (difference := tree_difference(ours, theirs, "result", _beyond_any_rounding)):
        result.distance = max(map(_distance, ours, theirs), default=0.0)
        result.note = f"it is {result.distance:.1e} from eager's" if result.distance > _SHARE_OF_LARGEST else ""
    else:
        result.note = difference
    result.verdict = "wrong" if result.note else "same"
    result.eager, result.ours = *eager, *(_medians(recipe.uses[:1], seconds) if seconds else [None])


def _is_numeric(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.floating | float)


def _compare(subject: Subject, reference: Any, fast: Any, call: Call, result: Result) -> str | None:
    """Gives the first difference that is not rounding, and notes the largest rounding in `result`."""
    expected, got = (observe(each, call.args, call.kwargs) for each in (reference, fast))
    if isinstance(got.error, samewise.CompileError):
        raise got.error
    if expected.error is not None or got.error is not None:
        return first_difference(got, expected, expected.inputs)
    (ours, our_structure), (theirs, structure) = map(_tensors, subject.comparable(got.result, expected.result))
    if our_structure != structure:
        return "the result has another structure"
    if difference := tree_difference(ours, theirs, "result", _beyond_any_rounding):
        return difference
    result.distance = max([result.distance, *map(_distance, ours, theirs)])
    if far := [k for k, pair in enumerate(zip(ours, theirs, strict=True)) if _distance(*pair) > _SHARE_OF_LARGEST]:
        exact, _ = _tensors(subject.comparable(_in_float64(reference, call), expected.result)[0])
        for k in far:
            if exact[k].shape != theirs[k].shape:
                return f"result {k} is {_distance(ours[k], theirs[k]):.1e} from eager's"
            our, their = (_distance(each[k], exact[k]) for each in (ours, theirs))
            note = f"from float64, result {k} is {our:.1e} and eager's {their:.1e}"
            if our > _TIMES_EAGERS_ERROR * their:
                return note
            if result.verdict != "broken":
                result.verdict, result.note = "rounding" if their < _CHAOS else "broken", note
    return None


def _in_float64(model: Any, call: Call) -> Any:
    leaves, structure = _tensors((call.args, call.kwargs))
    wide = Call(*unflatten(structure, [x.double() if x.is_floating_point() else x for x in leaves]))
    with torch.no_grad():
        return wide.on(copy.deepcopy(model).double())


def _tensors(tree: Any) -> tuple[list[torch.Tensor], Any]:
    return flatten(tree, lambda value: isinstance(value, torch.Tensor))


def _beyond_any_rounding(_position: int, ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    if not theirs.is_floating_point():
        return ours != theirs
    return ~(ours.isfinite() & theirs.isfinite()) & ~torch.isclose(ours, theirs, equal_nan=True)


def _distance(x: torch.Tensor, reference: torch.Tensor) -> float:
    """The largest difference of finite elements, as a share of the largest of them in `reference`."""
    if not x.is_floating_point() or not x.numel():
        return 0.0
    gap, largest = ((each.nan_to_num(0, 0, 0).abs().max().item()) for each in (x - reference, reference))
    return gap / largest if largest else math.inf if gap else 0.0


def _medians(runs: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """They take turns, so that a busy spell of the machine slows all."""
    times: list[list[float]] = [[] for _ in runs]
    for turn in range(1, _TURNS + 1):
        for run, own in zip(runs, times, strict=True):
            time.sleep(_SETTLING_SECONDS)
            while len(own) < turn or sum(own) < seconds * turn / _TURNS:
                start = time.perf_counter()
                run()
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]
