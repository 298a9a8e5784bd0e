"""What a model says of its precision."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple


class LayerFormat(NamedTuple):
    """A layer with the weight of that name, or attention. One that is not lowered has its dtype as its `format`."""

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

    It is None while nothing is lowered because the model awaits calibration. If it `is_from_example`, no samples were
    given.
    """

    tolerance: float
    error: float | None = None
    samples: int = 0
    is_from_example: bool = False
    layers: tuple[LayerFormat, ...] = ()
    decisions: tuple[Decision, ...] = ()

    @property
    def summary(self) -> str:
        """All but the list of the layers."""
        head = f"Tolerance {self.tolerance:g}: "
        if self.error is None:
            return head + "not calibrated for the model as it now is, so no layer is lowered"
        where = f"{self.samples} sample{'s' * (self.samples != 1)}"
        if self.is_from_example:
            where = f"the example{'s' * (self.samples != 1)} alone, with a wider margin: calibration would be surer"
        counts = Counter(layer.format for layer in self.layers).most_common()
        lines = [
            f"{head}measured error {self.error:.2g} on {where}",
            *(f"The decision {op} at {line} changed for {n} of {self.samples}" for op, line, n in self.decisions),
            "Layers: " + (", ".join(f"{count} in {name}" for name, count in counts) or "none that can be lowered"),
        ]
        return "\n".join(lines)

    def as_data(self) -> dict[str, Any]:
        rows = {name: [each._asdict() for each in getattr(self, name)] for name in ("layers", "decisions")}
        return {**vars(self), **rows}

    def __str__(self) -> str:
        width = max((len(each.format) for each in self.layers), default=0)
        layers = (f"  {each.format:<{width}}  {each.weight} ({each.inputs} -> {each.outputs})" for each in self.layers)
        return "\n".join([self.summary, *layers])
