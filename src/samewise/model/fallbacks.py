"""The record of what runs in PyTorch instead of our code."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from samewise.errors import CompileError, FallbackWarning, Origin, located
from samewise.runtime.variant import Variant


@dataclass(frozen=True)
class Fallback:
    """Something that runs in PyTorch: `what` is an operator, a `forward`, or "the whole model"."""

    what: str
    reason: str
    origin: Origin | None = None

    def __str__(self) -> str:
        return located(f"{self.what} runs in PyTorch: {self.reason}", self.origin)


class Fallbacks:
    """The fallbacks of one model, each once, in the order in which they came."""

    def __init__(self, are_allowed: bool) -> None:
        self.listed: dict[Fallback, None] = {}
        self._are_allowed = are_allowed

    def report(self, fallbacks: Sequence[Fallback], cause: Exception | None = None) -> None:
        """Warns of a model's first one. Raises `CompileError` if they are not allowed."""
        if not fallbacks:
            return
        first, is_first = fallbacks[0], not self.listed
        if not self._are_allowed:
            cure = "with fallback=True, this would run in PyTorch"
            raise CompileError(located(f"cannot compile {first.what}: {first.reason}", first.origin, cure)) from cause
        self.listed.update(dict.fromkeys(fallbacks))
        if is_first:
            from samewise.capture import callers_stack_level

            more = f"\n  and {len(self.listed) - 1} more: see .fallbacks" if len(self.listed) > 1 else ""
            warnings.warn(f"{first}{more}", FallbackWarning, stacklevel=callers_stack_level())


def operators_in_pytorch(variant: Variant) -> list[Fallback]:
    return [Fallback(node.step.operator, node.why, node.step.origin) for node in variant.program.graph.fallbacks]
