"""What a model says of its precision."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class LayerFormat(NamedTuple):
    """A product with the weight of that name. One that is not lowered has its dtype as its `format`."""

    weight: str
    inputs: int
    outputs: int
    format: str


class Decision(NamedTuple):
    """An operator that turns floats into a choice, and the number of samples for which it chose unlike float32."""

    operator: str
    line: str
    changed: int


@dataclass(frozen=True)
class Precision:
    """`error` is the largest among the results, measured on that many `samples`.

    It is None while nothing is lowered because the model awaits calibration. If it `is_from_example`, the one sample
    was the example.
    """

    tolerance: float
    error: float | None = None
    samples: int = 0
    is_from_example: bool = False
    layers: tuple[LayerFormat, ...] = ()
    decisions: tuple[Decision, ...] = ()

    def __str__(self) -> str:
        head = f"Tolerance {self.tolerance:g}: "
        if self.error is None:
            return head + "not calibrated for the model as it now is, so no layer is lowered"
        where = f"{self.samples} sample{'s' * (self.samples != 1)}"
        if self.is_from_example:
            where = "the example alone, so with a wider margin: pass calibration= for more speed and more certainty"
        counts = Counter(layer.format for layer in self.layers).most_common()
        lines = [
            f"{head}measured error {self.error:.2g} on {where}",
            "Layers: " + (", ".join(f"{count} in {name}" for name, count in counts) or "none that can be lowered"),
        ]
        width = max((len(name) for name, _ in counts), default=0)
        lines += [f"  {each.format:<{width}}  {each.weight} ({each.inputs} -> {each.outputs})" for each in self.layers]
        if self.decisions:
            lines.append("Decisions on floats, which are within the tolerance:")
            lines += [f"  {op} at {line} changed for {n} of {self.samples} samples" for op, line, n in self.decisions]
        return "\n".join(lines)
