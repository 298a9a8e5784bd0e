"""Finds the line of the user's code that is running, or that an error came from."""

from __future__ import annotations

import dataclasses
import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from samewise.errors import Origin

_MACHINERY = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parent.parent}{os.sep}", "<frozen ")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def is_installed(file: str) -> bool:
    """Whether a file belongs to an installed package."""
    return "site-packages" in file or "dist-packages" in file


@functools.lru_cache(maxsize=1024)
def is_machinery(file: str) -> bool:
    """Whether a file is part of PyTorch, samewise or Python, and so of no model."""
    return file.startswith(_MACHINERY) or (file.startswith(_STANDARD_LIBRARY) and not is_installed(file))


def callers_stack_level() -> int:
    """For `warnings.warn` in the function that calls this: the nearest frame that is the user's."""
    frames = enumerate(traceback.walk_stack(sys._getframe(1)), 1)
    return next((level for level, (frame, _) in frames if not is_machinery(frame.f_code.co_filename)), 1)


def call_model(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Marks the stack: frames outside this one belong to whoever compiles, not to the model."""
    return model(*args, **kwargs)


def call_layer(layer: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Marks the stack with the name of a layer, where a traceback keeps it for `origin_of`."""
    return call(*args, **kwargs)


def call_in_script(instruction: Any, call: Callable[..., Any], *args: Any) -> Any:
    """Marks the stack with an instruction of TorchScript, whose `origin` no frame of Python has."""
    return call(*args)


def _in_script(frame: FrameType, layer: str) -> Origin:
    origin: Origin = frame.f_locals["instruction"].origin
    return dataclasses.replace(origin, layer=".".join(filter(None, (layer, origin.layer))))


class Locator:
    """Gives the origin of what is running now. Steps from one line and layer share one object."""

    def __init__(self) -> None:
        self.layer = ""
        self._known: dict[tuple[str, int, str], Origin] = {}

    def here(self) -> Origin:
        frame: FrameType | None = sys._getframe(1)
        layer = self.layer
        while frame is not None and frame.f_code is not call_model.__code__:
            file = frame.f_code.co_filename
            if frame.f_code is call_in_script.__code__:
                origin = _in_script(frame, self.layer)
                layer = max(layer, origin.layer, key=len)
                if origin.file:
                    return dataclasses.replace(origin, layer=layer)
            elif not is_machinery(file):
                key = (file, frame.f_lineno, layer)
                if key not in self._known:
                    self._known[key] = _origin(frame, frame.f_lineno, layer)
                return self._known[key]
            frame = frame.f_back
        return Origin(layer=layer)


def origin_of(error: BaseException) -> Origin | None:
    """Where in the model an error that came out of `capture` was raised."""
    place = Origin()
    layer = outer = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_code is call_model.__code__:
            place = Origin()
        elif frame.f_code is call_layer.__code__:
            layer = outer = frame.f_locals.get("layer", layer)
        elif frame.f_code is call_in_script.__code__ and "instruction" in frame.f_locals:
            origin = _in_script(frame, outer)
            place, layer = origin if origin.file else place, origin.layer
        elif not is_machinery(frame.f_code.co_filename):
            place = _origin(frame, line, layer)
    return dataclasses.replace(place, layer=layer) if place.file or layer else None


def _origin(frame: FrameType, line: int | None, layer: str) -> Origin:
    code, line = frame.f_code, line or 0
    function = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return Origin(code.co_filename, line, function, linecache.getline(code.co_filename, line).strip(), layer)
