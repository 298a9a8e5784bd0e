"""Chooses a plan of precisions for a model, and checks it in compiled code.

A few samples rate the layers, which gives a ladder of plans with guessed errors. Trials then find how high one may
climb. The plan that is adopted has been run on all samples, most of which the rating has not seen. No clock is read, so
the same samples give the same plan.
"""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence

from samewise.capture.marks import random_state_kept
from samewise.ir.formats import PrecisionPlan
from samewise.model.dispatching import Interposer
from samewise.model.live import LiveModel
from samewise.precision.ladder import Ladder
from samewise.precision.measuring import error_of
from samewise.precision.rating import Rater
from samewise.precision.report import Decision, LayerFormat, Precision
from samewise.precision.samples import Sample
from samewise.precision.trials import DecisionName, Runner, Trial
from samewise.runtime.variant import Recording
from samewise.system.progress import Activity

# The share of the tolerance that the measured error may take, from so many samples on. The example may be made up.
_MARGINS = ((16, 0.7), (4, 0.55), (1, 0.4))
_MARGIN_OF_AN_EXAMPLE = 0.3
# How many samples rate the layers, and how many a first trial runs: as many as so many cycles allow, within limits.
_RATING_CYCLES, _RATING_SAMPLES = 2.5e9, (3, 8)
_TRIAL_CYCLES, _TRIAL_SAMPLES = 6e9, (6, 32)
_MOST_FIRST_TRIALS = 3
# Another trial must promise to take off this share of the cycles.
_LEAST_GAIN = 0.01
# The load that the next trial aims at.
_AIM = 0.93
# One trial corrects the guessed errors by no more than this factor.
_MOST_CORRECTION = 8.0
# An error under this share of the guess is no reason to climb: the general program may have answered the samples.
_IMPLAUSIBLE = 0.02


class Calibration:
    """Use it under the locks of the model's engine. To `run` it, none of the model's variants may have a plan."""

    def __init__(
        self, model: LiveModel, tolerance: float, samples: Sequence[Sample], is_from_example: bool, activity: Activity
    ) -> None:
        self._tolerance, self._is_from_example = tolerance, is_from_example
        self.runner = Runner(model, samples, activity)
        self._rater = Rater(self.runner)
        self._margin = next(margin for least, margin in _MARGINS if len(samples) >= least)
        self._margin = _MARGIN_OF_AN_EXAMPLE if is_from_example else self._margin
        self._all = random.Random(0).sample(range(len(samples)), len(samples))
        self._rating: Sequence[int] = ()

    def run(self) -> tuple[Trial, Precision]:
        """Raises `ValueError` if the model rejects a sample, or misses the tolerance with nothing lowered."""
        self.runner.run_eagerly()
        if not all(each.program.graph.is_one_segment for each in self.runner.model.all_variants()):
            # A model that takes too many paths is split into parts, which name their weights in their own way.
            self.runner.run(self._all, Interposer(), "tracing", lambda *_: None)
        self._rater.note(self._all[:1])
        cycles, count = max(self._rater.cycles, 1.0), len(self._all)
        most = min(_within(_RATING_CYCLES / cycles, *_RATING_SAMPLES), -(-count // 3))
        # Each example is a call of another kind.
        self._rating = self._all if self._is_from_example else self._all[:most]
        self._rater.note(self._rating[1:])
        unseen = self._all[len(self._rating) :] or self._all
        # Centres that are fitted to all the samples would hide their error.
        with random_state_kept():
            ladder = self._rater.ladder(count > len(self._rating))
        trial = self._climb(ladder, unseen[: _within(_TRIAL_CYCLES / cycles, *_TRIAL_SAMPLES)])
        return trial, self._report(trial)

    def error_with(self, plan: PrecisionPlan, change: Callable[[Recording], Recording]) -> float:
        """Of a plan that has been adopted, after a change. Raises `ValueError` if that takes half of the margin."""
        self.runner.run_eagerly()
        error = error_of(self.runner.judge(Trial(self.runner, plan, change), self._all)).overall
        if error > self._tolerance * (1 + self._margin) / 2:
            raise ValueError(f"without its float32 weights the model's error is {error:.2g}, too near its tolerance")
        return error

    def _climb(self, ladder: Ladder, few: Sequence[int]) -> Trial:
        """Finds the height with a `few` samples, and then steps down until all samples agree."""
        best, trial = 0, Trial(self.runner, PrecisionPlan())
        rungs, failed = ladder.highest(self._margin * self._tolerance), len(ladder.errors)
        loads: dict[int, float] = {}
        for _ in range(_MOST_FIRST_TRIALS):
            if ladder.cycles[rungs] >= ladder.cycles[best] * (1 - _LEAST_GAIN):
                break
            load = loads[rungs] = self._load(attempt := Trial(self.runner, ladder.plan(rungs)), few)
            best, trial, failed = (rungs, attempt, failed) if load <= 1 else (best, trial, rungs)
            if load * self._margin * self._tolerance < ladder.errors[rungs] * _IMPLAUSIBLE and load <= 1:
                break
            if best and math.isfinite(loads.get(failed, math.inf)):
                share = (_AIM - loads[best]) / (loads[failed] - loads[best])
                rungs = ladder.highest(max(ladder.errors[best] * (1 - share) + ladder.errors[failed] * share, 0))
            else:
                rungs = min(_corrected(ladder, rungs, load), failed - 1)
        else:
            if not best:
                best, trial = rungs, Trial(self.runner, ladder.plan(rungs))
        while (load := self._load(trial, self._all)) > 1 and best:
            best = min(_corrected(ladder, best, load), best - 1)
            trial = Trial(self.runner, ladder.plan(best))
        return trial

    def _load(self, trial: Trial, numbers: Sequence[int]) -> float:
        """The trial's error over what is allowed. No one sample may pass the tolerance itself."""
        outcomes = dict(zip(numbers, self.runner.judge(trial, numbers), strict=True))
        error, unseen = error_of(outcomes.values()), error_of(outcomes[n] for n in numbers if n not in self._rating)
        return max(max(error.overall, unseen.overall) / self._margin, error.worst) / self._tolerance

    def _report(self, trial: Trial) -> Precision:
        outcomes = self.runner.judge(trial, self._all)
        error = error_of(outcomes).overall
        if error > self._tolerance:
            raise ValueError(
                f"a tolerance of {self._tolerance:g} cannot be held: with no layer lowered, rounding alone makes the "
                f"results differ from PyTorch's by {error:.2g}"
            )
        changes: dict[tuple[str, str], set[int]] = defaultdict(set)
        for number, outcome in enumerate(outcomes):
            for name, has_changed in outcome.decisions.items():
                assert isinstance(name, DecisionName)
                changes[name.operator, name.line].update([number] if has_changed else [])
        formats = self._rater.dtypes | {layer: each.format.name for layer, each in trial.plan.roundings.items()}
        layers = tuple(LayerFormat(*layer, name) for layer, name in formats.items())
        decisions = tuple(Decision(*place, len(numbers)) for place, numbers in changes.items())
        return Precision(self._tolerance, error, len(outcomes), self._is_from_example, layers, decisions)


def _corrected(ladder: Ladder, rungs: int, load: float) -> int:
    """The height to try next, if the load goes with the guessed error."""
    factor = min(max(_AIM / max(load, 1e-9), 1 / _MOST_CORRECTION), _MOST_CORRECTION)
    return ladder.highest(ladder.errors[rungs] * factor)


def _within(count: float, least: int, most: int) -> int:
    return int(min(max(count, least), most))
