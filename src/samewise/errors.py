"""The errors and warnings of samewise itself. Where eager PyTorch raises, its own type is raised instead."""

from __future__ import annotations

import warnings
from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """The line of the user's code that a step came from."""

    file: str = ""
    line: int = 0
    function: str = ""
    source: str = ""
    layer: str = ""


class CompileError(NotImplementedError):
    """A model, or one call of it, cannot be compiled."""


class LoadError(ValueError):
    """A file is not a saved model that this release can run."""


class FallbackWarning(UserWarning):
    """Part of a model runs in PyTorch."""


class Unsupported(Exception):
    """A stage cannot express something. Its caller falls back to PyTorch, or raises `CompileError`."""

    def __init__(self, reason: str, origin: Origin | None = None) -> None:
        super().__init__(reason)
        self.reason, self.origin = reason, origin


class DeviceFailure(Unsupported):
    """A GPU's driver or libraries have failed, or its result is not PyTorch's. The code must not run again."""


def located(message: str, origin: Origin | None, *details: str) -> str:
    """A message, then the user's line, then further lines of detail."""
    lines = [message]
    if origin is not None and origin.file:
        layer = f' (layer "{origin.layer}")' if origin.layer else ""
        lines.append(f"  at {origin.file}:{origin.line} in {origin.function}{layer}")
        if origin.source:
            lines.append(f"    {origin.source}")
    elif origin is not None and origin.layer:
        lines.append(f'  in layer "{origin.layer}"')
    return "\n".join([*lines, *(f"  {detail}" for detail in details if detail)])


def warn_of_rounding(
    floored: tuple[int, ...], rounded: tuple[int, ...], origin: Origin | None, stacklevel: int
) -> None:
    """The warning of `interpolate`, in eager and compiled, if the two shapes differ."""
    if floored != rounded:
        message = (
            f"interpolate floors the scaled size to {floored}, where OpenCV, scikit-image and SciPy round it to "
            f"{rounded}: pass round_with_scale_factor=True to round, or False to floor without this warning"
        )
        warnings.warn(located(message, origin), stacklevel=stacklevel)
