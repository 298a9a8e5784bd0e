"""Puts the ways to lower a model in order, from the most time gained for the error to the least."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from samewise.ir.formats import FORMATS, Format, Layer, PrecisionPlan, Range, Rounding
from samewise.precision.sensitivity import Balance, Harm

# How much Winograd's method magnifies the variance of the rounding, by the side of its squares.
_MAGNIFICATION = {None: 1.0, 2: 3.0, 4: 15.0}
# The variance of rounding to 8 significant bits, over the number's square.
_NOISE_OF_BFLOAT16 = 2.75e-6
# Where only the largest of a group sets its scale, real activations have this many times a Gaussian's noise.
_HEAVY_TAILS = 4.0
# The guesses of cycles are not good enough to trust a smaller gain: over float32, and over another format.
_LEAST_FIRST_GAIN, _LEAST_GAIN = 0.06, 0.03
# The last rungs take most of the error, and are not worth it for this share of the cycles.
_NEGLIGIBLE = 0.005
# Where a format has 16 bits throughout, balancing gains nothing that is needed.
_PLAIN = FORMATS["int16"]

ROUNDINGS = (
    *(Rounding(each) for each in FORMATS.values()),
    *(Rounding(FORMATS[name], side) for name in ("int16", "int8 weights", "int8") for side in (2, 4)),
)


class Rung(NamedTuple):
    """A step for one layer. It adds `harm` to the square of the error, and takes `gain` off the cycles."""

    layer: Layer
    rounding: Rounding
    harm: float
    gain: float


class Ladder:
    """Each prefix of the rungs is a plan, with its guessed `errors` and `cycles`. So a longer one is never slower.

    `costs` has the cycles of each layer as it is, under None, and with each of `ROUNDINGS`.
    """

    def __init__(
        self,
        costs: Mapping[Layer, Mapping[Rounding | None, float]],
        harms: Mapping[Layer, Harm],
        balances: Mapping[Layer, Balance],
    ) -> None:
        rungs = (rung for layer, harm in harms.items() for rung in _rungs(layer, costs[layer], harm))
        self._rungs, self._balances = sorted(rungs, key=lambda rung: rung.harm / rung.gain), balances
        self.errors = list(map(math.sqrt, itertools.accumulate((rung.harm for rung in self._rungs), initial=0.0)))
        total = float(sum(each[None] for each in costs.values()))
        self.cycles = list(itertools.accumulate((-rung.gain for rung in self._rungs), initial=total))

    def highest(self, error: float) -> int:
        """The fewest rungs that are about as fast as any plan whose guessed error is no more than this."""
        fastest = self.cycles[bisect.bisect_right(self.errors, error) - 1]
        return next(rungs for rungs, cycles in enumerate(self.cycles) if cycles <= fastest * (1 + _NEGLIGIBLE))

    def plan(self, rungs: int) -> PrecisionPlan:
        chosen = {rung.layer: rung.rounding for rung in self._rungs[:rungs]}
        for layer, rounding in chosen.items():
            if _is_balanced(rounding) and layer in self._balances:
                chosen[layer] = Rounding(rounding.format, None, *self._balances[layer])
        return PrecisionPlan(chosen)


def _is_balanced(rounding: Rounding) -> bool:
    return rounding.format is not _PLAIN and rounding.format.parts == 1 and rounding.side is None


def _rungs(layer: Layer, cycles: Mapping[Rounding | None, float], harm: Harm) -> Iterator[Rung]:
    """The lower convex hull of the layer's choices, so that each step costs more for its gain than the one before."""
    harms = {rounding: _harm_of(rounding, harm, layer) for rounding in ROUNDINGS}
    reached, now, least = 0.0, cycles[None], _LEAST_FIRST_GAIN
    while steps := [
        Rung(layer, each, max(harms[each] - reached, 0.0), now - cycles[each])
        for each in ROUNDINGS
        if cycles[each] < now * (1 - least) and math.isfinite(harms[each])
    ]:
        yield (best := min(steps, key=lambda rung: rung.harm / rung.gain))
        reached, now, least = reached + best.harm, now - best.gain, _LEAST_GAIN


def _harm_of(rounding: Rounding, harm: Harm, layer: Layer) -> float:
    form = rounding.format
    if form.is_float:
        # A split also leaves out the product of the low parts.
        return _NOISE_OF_BFLOAT16**form.parts * (form.parts * harm.plain + harm.weights)
    activations, weights = (_noise(form, each, layer) for each in (form.activations, form.weights))
    if not _is_balanced(rounding):
        return (activations * harm.plain + weights * harm.plain_weights) * _MAGNIFICATION[rounding.side]
    if form.activations.norm == math.inf:
        activations *= _HEAVY_TAILS
    return activations * harm.activations + weights * harm.weights


def _noise(form: Format, integers: Range, layer: Layer) -> float:
    """The variance of rounding, a twelfth of a unit's square, over the mean square of a group of Gaussian elements."""
    _, size = form.grouping(max(layer.inputs, form.group // 2))
    return max(size / form.strands / integers.norm**2, 2 * math.log(size) / integers.peak**2) / 12
