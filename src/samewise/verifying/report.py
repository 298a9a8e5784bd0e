"""What `verify` found, as plain data that prints well. It needs no PyTorch."""

from __future__ import annotations

import dataclasses
import enum
import textwrap
from dataclasses import dataclass
from typing import Any

from samewise.errors import Origin, located


class Kind(str, enum.Enum):
    """How an engine differs from eager. Each member equals its text."""

    CONVERSION_FAILED = "conversion failed"
    CRASH = "crash"
    SHAPE = "shape"
    DTYPE = "dtype"
    VALUES = "values"
    LOST_WRITE = "lost write"
    MISSING_ERROR = "missing error"
    OTHER_ERROR = "other error"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Finding:
    """`inputs` describes the smallest call that was seen to show it, and `shapes` has the shape of each tensor in it.

    `origin` is the first layer that differs, with the user's line. `script` is the file that reproduces it.
    """

    kind: Kind
    message: str
    inputs: str
    shapes: dict[str, tuple[int, ...]]
    origin: Origin | None = None
    script: str | None = None

    def __str__(self) -> str:
        script = f"reproduce: python {self.script}" if self.script else ""
        return located(f"{self.kind}: {self.message}", self.origin, f"with {self.inputs}", script)


@dataclass(frozen=True)
class Trial:
    """One call. `sizes` has one for each of the report's axes, and `change` says what was done to the values.

    `outcome` is "same", "both raise", "limit", or the kind of a finding.
    """

    sizes: tuple[int, ...]
    change: str
    outcome: str


@dataclass(frozen=True)
class Report:
    """`limits` are the axes that the engine openly fixed. `notes` say what was not tried. `example` is by `axes`."""

    engine: str
    findings: tuple[Finding, ...]
    limits: tuple[str, ...]
    notes: tuple[str, ...]
    axes: tuple[str, ...]
    example: tuple[int, ...]
    trials: tuple[Trial, ...]

    @property
    def ok(self) -> bool:
        return not self.findings

    @property
    def headline(self) -> str:
        tried = _count(len(self.trials), "input")
        if self.ok:
            return f"{self.engine} is the same as eager PyTorch on {tried}"
        return f"{self.engine} differs from eager PyTorch: {_count(len(self.findings), 'finding')} from {tried}"

    def as_dict(self) -> dict[str, Any]:
        """The same facts, ready for `json.dumps`."""
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def html(self) -> str:
        """One self-contained page, with a map of the sizes that pass and fail."""
        from samewise.verifying.page import page

        return page(self)

    def __str__(self) -> str:
        findings = [f"{k}. {textwrap.indent(str(each), ' ').lstrip()}" for k, each in enumerate(self.findings, 1)]
        remarks = [*(f"Limit: {each}" for each in self.limits), *(f"Note: {each}" for each in self.notes)]
        return "\n\n".join(filter(None, [self.headline, *findings, "\n".join(remarks)]))

    __repr__ = __str__


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
