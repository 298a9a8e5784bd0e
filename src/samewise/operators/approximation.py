"""Turns a smooth function into a formula, by Chebyshev interpolation while the operator is lowered."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from samewise.ir.dtypes import FLOAT64, DType
from samewise.ir.expr import Term, dtype_of
from samewise.ir.scalars import fma

_NODES = 48  # Even, so that no node lies in the middle of the interval, where a reference may be singular.
# Of the largest coefficient. Under the first lies the rounding of the reference; float32 hides the second.
_NEGLIGIBLE, _NEGLIGIBLE_IN_FLOAT32 = 2e-15, 2e-10
# Arithmetic in float32 loses as much itself.
_FLOAT32_ROUNDING = 3e-8


@dataclass(frozen=True)
class Interpolant:
    """`reference` from `low` to `high`, to about 14 digits of its largest value there.

    If it `serves` a narrower result, 9 digits do, and 7 for a term that is in float32 itself.
    """

    reference: Callable[[float], float]
    low: float
    high: float
    serves: DType = FLOAT64

    @functools.cached_property
    def _series(self) -> np.ndarray[Any, Any]:
        angles = (np.arange(_NODES) + 0.5) * np.pi / _NODES
        values = [self.reference(float(x)) for x in self.low + (self.high - self.low) * np.cos(angles / 2) ** 2]
        coefficients = np.cos(np.outer(np.arange(_NODES), angles)) @ np.array(values) * (2 / _NODES)
        coefficients[0] /= 2
        return np.asarray(coefficients)

    def _coefficients(self, dtype: DType) -> list[float]:
        negligible = _NEGLIGIBLE if self.serves is FLOAT64 else _NEGLIGIBLE_IN_FLOAT32
        least = (negligible if dtype is FLOAT64 else _FLOAT32_ROUNDING) * abs(self._series).max()
        return [float(each) for each in self._series[: np.flatnonzero(abs(self._series) > least)[-1] + 1]]

    def __call__(self, x: Term) -> Term:
        """Clenshaw's recurrence."""
        first, *others = self._coefficients(dtype_of(x))
        t = (x * 2 - (self.low + self.high)) / (self.high - self.low)
        current: Term = 0.0
        previous: Term = 0.0
        for coefficient in reversed(others):
            current, previous = fma(t * 2, current, coefficient - previous), current
        return fma(t, current, first - previous)
