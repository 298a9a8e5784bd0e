"""A live model that keeps a tolerance."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from samewise.calls.signatures import Invocation, Signature
from samewise.model.differentiable import DifferentiableModel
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
from samewise.system.host import release_free_memory
from samewise.system.progress import progress

# A model that has changed must last this many calls before it is calibrated again, and each time four times as many.
_PATIENCE, _MOST_PATIENCE = 8, 2048
_MOST_EXAMPLES = 4


def live_model(original: Original, engine: Engine) -> LiveModel:
    """One that keeps the tolerance among the engine's options, if there is one."""
    return LiveModel(original, engine) if engine.options.tolerance is None else TolerantModel(original, engine)


class TolerantModel(LiveModel):
    """It is calibrated by `prepare`, or else by the call that completes its samples. Its engine serves it alone.

    A plan was checked for the model as it then was. So when the weights or the Python change, the engine forgets the
    plan, and nothing is lowered until the model has been calibrated again.
    """

    def __init__(self, original: Original, engine: Engine, *others: Any) -> None:
        super().__init__(original, engine, *others)
        tolerance, given = engine.options.tolerance, engine.options.calibration
        assert tolerance is not None
        self._precision, self._is_from_example = Precision(tolerance), given is None
        self._samples = [] if given is None or isinstance(given, int) else samples_of(given)
        self._wanted = min(given, MOST_SAMPLES) if isinstance(given, int) else 1
        # With no samples given, the first call of each signature is an example.
        self._exemplified: set[Signature] = set()
        self._patience, self._calls, self._changes = 0, 0, engine.changes

    @property
    def precision(self) -> Precision:
        self.situation()
        return Precision(self._precision.tolerance) if self.engine.plan is None else self._precision

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().prepare(args, kwargs)
        if self._is_from_example:
            self._samples.append(Sample(args, kwargs))
            self._exemplified.add(self.describe(args, kwargs).signature)
        self.calibrate()

    def invoke(self, call: Invocation, stopwatch: Stopwatch | None = None) -> Any:
        if isinstance(stopwatch, Interposer):
            return super().invoke(call, stopwatch)
        is_example = self._is_from_example and len(self._samples) < _MOST_EXAMPLES
        if (is_example and call.signature not in self._exemplified) or len(self._samples) < self._wanted:
            return self._invoke_as_sample(call, stopwatch)
        if self.engine.plan is None:
            self._calls = self._calls + 1 if self._changes == self.engine.changes else 1
            self._changes = self.engine.changes
            if self._calls > self._patience:
                self._calibrate_in_call()
        return super().invoke(call, stopwatch)

    def _invoke_as_sample(self, call: Invocation, stopwatch: Stopwatch | None) -> Any:
        """Only a call that succeeds is one."""
        with self.engine.state_lock:
            sample, result = Sample(*call.arguments), super().invoke(call, stopwatch)
            self._samples.append(sample)
            self._exemplified.add(call.signature)
            self.engine.plan = None
            self._calibrate_in_call()
        return result

    def _calibrate_in_call(self) -> None:
        """A model that has changed may no longer take its samples, and that is no fault of the present call."""
        with contextlib.suppress(*[ValueError] * (self._precision.error is not None)):
            self.calibrate()

    def calibrate(self) -> None:
        """Does nothing if it has a plan, or too few samples. Raises `ValueError` as `Calibration.run` does."""
        engine = self.engine
        with engine.state_lock, engine.lock:
            self.situation()
            if engine.plan is not None or len(self._samples) < self._wanted:
                return
            self._calls, self._patience = 0, min(4 * self._patience, _MOST_PATIENCE)
            with self._calibration() as calibration:
                self.replace_variants(lambda each: each if each.plan is None else Variant(each.recording, engine))
                trial, precision = calibration.run()
                self.situation()
                self.replace_variants(trial.adopted)
            self._precision, engine.plan, self._patience = precision, trial.plan, self._patience or _PATIENCE
        del calibration, trial
        release_free_memory()

    def checked_narrowing(self) -> tuple[set[str], Precision]:
        """The weights that a file may hold narrowed, and the precision with those. Call it under the engine's locks."""
        plan = self.engine.plan
        assert plan is not None
        names = {layer.weight for layer in plan.roundings}
        with self._calibration() as calibration:
            error = calibration.error_with(plan, functools.partial(_with_narrowed, names))
        return names, dataclasses.replace(self._precision, error=error)

    @contextlib.contextmanager
    def _calibration(self) -> Iterator[Calibration]:
        tolerance = self._precision.tolerance
        with progress(f"calibrating {self.original.name} for a tolerance of {tolerance:g}", is_command=False) as shown:
            yield Calibration(self, tolerance, self._samples, self._is_from_example, shown)

    def _new_like(self, original: Original) -> LiveModel:
        twin = TolerantModel(original, self.engine.twin())
        twin._samples, twin._exemplified = list(self._samples), set(self._exemplified)
        return twin


class TolerantDifferentiableModel(TolerantModel, DifferentiableModel):
    """The `forward` of an accelerated module."""


def _with_narrowed(names: set[str], recording: Recording) -> Recording:
    weights = list(recording.weights)
    for k, (weight, tensor) in enumerate(zip(recording.trace.weights, recording.weights, strict=True)):
        if weight.name in names and tensor.dtype is torch.float32 and can_be_narrowed(x := tensor.numpy(force=True)):
            weights[k] = torch.from_numpy(widened(*narrowed(x)))
    return dataclasses.replace(recording, weights=weights)
