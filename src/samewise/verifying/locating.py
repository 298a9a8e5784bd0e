"""Finds the first layer that differs, by having the engine convert a model that returns what its layers computed."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode

from samewise.capture.origins import Locator, call_model
from samewise.errors import Origin
from samewise.verifying.judging import Difference, Judge
from samewise.verifying.outcomes import Raised, Returned, buffers_of
from samewise.verifying.subject import Subject
from samewise.verifying.worker import Converted, Worker

# A call into PyTorch: the function's name, and how many calls of that name came before it.
Key = tuple[str, int]

# The shape of what stands for a call that was not made.
_ABSENT = (0, 7, 0)
_NO_CALL = ("", 0)
_MOST_CALLS = 400  # In one conversion. A longer model takes several.


class _Calls(TorchFunctionMode):
    """Hands `note` the tensor that each call gave, or wrote to. `torch.compile` must be able to trace this."""

    def __init__(self, note: Callable[[Key, torch.Tensor], None]) -> None:
        super().__init__()
        self.note = note
        self.counts: dict[str, int] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        tensor = args[0] if name == "__setitem__" else result[0] if isinstance(result, tuple) and result else result
        if not isinstance(tensor, torch.Tensor) or name in ("size", "numel", "__get__", "empty", "empty_like"):
            return result
        # `torch.jit.trace` does the arithmetic of sizes in tensors without axes.
        if tensor.dim() > 0 or any(isinstance(each, torch.Tensor) and each.dim() > 0 for each in args):
            name = name.strip("_")
            self.counts[name] = self.counts.get(name, -1) + 1
            self.note((name, self.counts[name]), tensor)
        return result


class Tapped(torch.nn.Module):
    """Returns the tensors of the calls `keys`. An engine drops the later calls, since nothing uses them."""

    def __init__(self, model: Callable[..., Any], keys: Sequence[Key]) -> None:
        super().__init__()
        self.model, self.keys, self.training = model, list(keys), False

    def forward(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        found: dict[Key, torch.Tensor] = {}

        def note(key: Key, tensor: torch.Tensor) -> None:
            if key in self.keys:
                found[key] = tensor.clone()

        with _Calls(note):
            self.model(*args, **kwargs)
        return tuple(found[key] if key in found else torch.zeros(_ABSENT) for key in self.keys)


class _Log(TorchFunctionMode):
    """Where in the model eager's calls were made. `latest` is the call that began last."""

    def __init__(self, subject: Subject, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.origins: dict[Key, Origin] = {}
        self.writers: dict[str, Origin] = {}
        self.failed: Origin | None = None
        self._subject, self._locator = subject, Locator()
        module = getattr(subject.model, "__self__", subject.model)
        named = module.named_modules() if isinstance(module, torch.nn.Module) else ()
        self._layers = {id(each): name for name, each in named}
        subject.run(tensors, self._run)

    def _run(self, *args: Any, **kwargs: Any) -> None:
        inputs = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        watched = dict(zip(self._subject.names, inputs, strict=False))
        watched |= {f"buffer {name}": x for name, x in buffers_of(self._subject.model).items()}
        self._versions = [(name, x, x._version) for name, x in watched.items() if not x.is_inference()]
        with self, _Calls(lambda key, _: self.origins.__setitem__(key, self._here())):
            call_model(self._subject.model, args, kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = function(*args, **(kwargs or {}))
        except Exception:
            self.failed = self._here()
            raise
        for name, tensor, version in self._versions:
            if name not in self.writers and tensor._version != version:
                self.writers[name] = self._here()
        return result

    def _here(self) -> Origin:
        frame: FrameType | None = sys._getframe()
        while frame is not None and not (
            frame.f_code.co_name == "_call_impl" and id(frame.f_locals.get("self")) in self._layers
        ):
            frame = frame.f_back
        layer = self._layers[id(frame.f_locals["self"])] if frame else ""
        return dataclasses.replace(self._locator.here(), layer=layer)


class Locating:
    """Replaces the worker's converted model."""

    def __init__(self, subject: Subject, worker: Worker, engine: str) -> None:
        self._subject, self._worker, self._engine = subject, worker, engine
        self._converted: tuple[list[Key], object] = [], None
        self._can_be_watched: bool | None = None

    def origin(self, difference: Difference, tensors: Sequence[torch.Tensor], got: object) -> Origin | None:
        subject = self._subject
        log, expected = _Log(subject, tensors), subject.run(tensors)
        if isinstance(expected, Raised):
            return log.failed or expected.origin
        if difference.name in log.writers:
            return log.writers[difference.name]
        lines = {(origin.file, origin.line): origin for origin in reversed(log.origins.values())}
        if isinstance(got, Raised) and got.origin and (got.origin.file, got.origin.line) in lines:
            return got.origin
        if len(set(log.origins.values())) == 1:
            return next(iter(log.origins.values()))
        if self._engine == "script":  # It compiles source code, and so cannot be watched.
            return None
        keys = list(log.origins)
        for start in range(0, len(keys), _MOST_CALLS):
            if key := self._first(keys[start : start + _MOST_CALLS], tensors):
                return log.origins[key]
        return None

    def _first(self, keys: list[Key], tensors: Sequence[torch.Tensor]) -> Key | None:
        """Where the engine gives no results to compare, this halves the list until one call is left."""
        found = self._compare(keys, tensors)
        if found is not False:
            return found
        if self._can_be_watched is None:
            self._can_be_watched = self._compare([_NO_CALL], tensors) is not False
        if not self._can_be_watched:
            return None
        if len(keys) == 1:
            return keys[0]
        half = len(keys) // 2
        return self._first(keys[:half], tensors) or self._first(keys[half:], tensors)

    def _compare(self, keys: list[Key], tensors: Sequence[torch.Tensor]) -> Key | Literal[False] | None:
        """The first key that differs, None if none does, or False if the engine fails."""
        subject, tapped = self._subject, Tapped(self._subject.model, keys)
        if self._converted[0] != keys:
            self._converted = keys, self._worker.convert(tapped)
        if not isinstance(self._converted[1], Converted):
            return False
        got, expected = self._worker.call(subject.arguments(tensors)), subject.run(tensors, tapped)
        usual = subject.run(subject.example, tapped)
        if not (isinstance(got, Returned) and isinstance(expected, Returned) and isinstance(usual, Returned)):
            return False
        if len(got.results) != len(keys):
            return False
        judge = Judge(self._engine, subject.names, usual, lambda: subject.witnesses(tensors, tapped))
        positions, ours = {name: k for k, name in enumerate(expected.results)}, list(got.results.values())
        for difference in judge.in_results(got, expected):
            position = positions[difference.name]
            # A call that eager makes for the example, and that the engine has not seen, goes by another name there.
            if ours[position].shape != _ABSENT or usual.results[difference.name].shape == _ABSENT:
                return keys[position]
        return None
