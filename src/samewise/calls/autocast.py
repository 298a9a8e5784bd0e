"""The state of `torch.autocast` around a call, which is as much a part of it as its arguments are."""

from __future__ import annotations

import sys
from typing import NamedTuple

from samewise.calls.signatures import Signature


class Autocast(NamedTuple):
    """For each kind of device, the name of the dtype that autocast casts to, or None where it is off."""

    cpu: str | None = None
    cuda: str | None = None

    def __str__(self) -> str:
        parts = [f"to {dtype} on {device}" for device, dtype in self._asdict().items() if dtype]
        return f"autocast {' and '.join(parts)}" if parts else "no autocast"


NO_AUTOCAST = Autocast()


def autocast_of(signature: Signature) -> Autocast:
    """The state that a call has been set apart by."""
    kinds: tuple[object, ...] = signature[1]
    return next((kind for kind in kinds if isinstance(kind, Autocast)), NO_AUTOCAST)


def autocast_in_force() -> Autocast:
    """On this thread. A process without PyTorch has none."""
    torch = sys.modules.get("torch")
    if torch is None or not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        return NO_AUTOCAST
    dtypes = (torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in Autocast._fields)
    return Autocast(*(str(dtype).removeprefix("torch.") if dtype else None for dtype in dtypes))
