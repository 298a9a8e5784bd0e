"""A live model that keeps a tolerance."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from samewise.calls.signatures import Invocation
from samewise.model.dispatching import Interposer
from samewise.model.following.original import Original
from samewise.model.live import LiveModel
from samewise.precision.calibration import Calibration
from samewise.precision.narrowing import can_be_narrowed, narrowed, widened
from samewise.precision.report import Precision
from samewise.precision.samples import MOST_SAMPLES, Sample, samples_of
from samewise.runtime.device import Stopwatch
from samewise.runtime.engine import Engine
from samewise.runtime.variant import Recording, Variant

# A model that has changed must last this many calls before it is calibrated again, and each time four times as many.
_PATIENCE, _MOST_PATIENCE = 8, 2048


def live_model(original: Original, engine: Engine) -> LiveModel:
    """One that keeps the tolerance among the engine's options, if there is one."""
    return LiveModel(original, engine) if engine.options.tolerance is None else TolerantModel(original, engine)


class TolerantModel(LiveModel):
    """It is calibrated by `prepare`, or else by the call that completes its samples.

    A plan was checked for the model as it then was. So when the weights or the Python change, the engine forgets the
    plan, and nothing is lowered until the model has been calibrated again.
    """

    def __init__(self, original: Original, engine: Engine, samples: Sequence[Sample] | None = None) -> None:
        super().__init__(original, engine)
        tolerance, given = engine.options.tolerance, engine.options.calibration
        assert tolerance is not None
        self._precision, self._is_from_example = Precision(tolerance), given is None
        if samples is None:
            samples = () if given is None or isinstance(given, int) else samples_of(given)
        self.samples = list(samples)
        self._wanted = min(given, MOST_SAMPLES) if isinstance(given, int) else 1
        self._patience, self._calls, self._changes = 0, 0, engine.changes

    @property
    def precision(self) -> Precision:
        self.situation()
        return Precision(self._precision.tolerance) if self.engine.plan is None else self._precision

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().prepare(args, kwargs)
        if self._is_from_example:
            self.samples = [Sample(args, kwargs)]
        self.calibrate()

    def invoke(self, call: Invocation, stopwatch: Stopwatch | None = None) -> Any:
        if self.engine.plan is not None or isinstance(stopwatch, Interposer):
            return super().invoke(call, stopwatch)
        if len(self.samples) < self._wanted:
            # Only a call that succeeds is a sample.
            sample, result = Sample(*call.arguments), super().invoke(call, stopwatch)
            self.samples.append(sample)
            self.calibrate()
            return result
        self._calls, self._changes = self._calls + 1 if self._changes == self.engine.changes else 1, self.engine.changes
        if not self._patience:
            self.calibrate()
        elif self._calls > self._patience:
            # The model may no longer take its samples, and that is no fault of this call.
            with contextlib.suppress(ValueError):
                self.calibrate()
        return super().invoke(call, stopwatch)

    def calibrate(self) -> None:
        """Does nothing if it has a plan, or too few samples."""
        engine = self.engine
        with engine.state_lock, engine.lock:
            self.situation()
            if engine.plan is not None or len(self.samples) < self._wanted:
                return
            self._calls, self._patience = 0, min(4 * self._patience, _MOST_PATIENCE)
            self.replace_variants(lambda each: each if each.plan is None else Variant(each.recording, engine))
            trial, precision = self._calibration().run()
            self.situation()
            self.replace_variants(trial.adopted)
            self._precision, engine.plan, self._patience = precision, trial.plan, self._patience or _PATIENCE

    def checked_narrowing(self) -> tuple[set[str], Precision]:
        """The weights that a file may hold narrowed, and the precision with those. Call it under the engine's locks."""
        plan = self.engine.plan
        assert plan is not None
        names = {layer.weight for layer in plan.roundings}
        error = self._calibration().error_with(plan, functools.partial(_with_narrowed, names))
        return names, dataclasses.replace(self._precision, error=error)

    def _calibration(self) -> Calibration:
        return Calibration(self, self._precision.tolerance, self.samples, self._is_from_example)

    def _new_like(self, original: Original) -> LiveModel:
        return TolerantModel(original, self.engine.twin(), self.samples)


def _with_narrowed(names: set[str], recording: Recording) -> Recording:
    weights = list(recording.weights)
    for k, (weight, tensor) in enumerate(zip(recording.trace.weights, recording.weights, strict=True)):
        if weight.name in names and tensor.dtype is torch.float32 and can_be_narrowed(x := tensor.numpy(force=True)):
            weights[k] = torch.from_numpy(widened(*narrowed(x)))
    return dataclasses.replace(recording, weights=weights)
