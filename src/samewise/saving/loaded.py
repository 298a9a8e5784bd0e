"""A model that came from a file: it has its recordings, and no way to make another."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from samewise.calls.arrays import torch_arrays
from samewise.calls.signatures import Invocation, Signature, describe
from samewise.calls.trees import unflatten
from samewise.errors import CompileError, DeviceFailure, LoadError, Unsupported, located
from samewise.ir.graph import Failure, Graph
from samewise.model.dispatching import Dispatcher
from samewise.model.fallbacks import Fallback
from samewise.precision.report import Precision
from samewise.runtime.device import Stopwatch
from samewise.runtime.engine import Engine
from samewise.runtime.placing import gpu_of
from samewise.runtime.program import Miss
from samewise.runtime.variant import Recording, Variant, error_for, needs
from samewise.saving.confining import confine
from samewise.saving.container import Array, unpack
from samewise.saving.contents import ERRORS, Contents, read_contents
from samewise.saving.matching import (
    by_position,
    in_saved_layouts,
    positional_names,
    refusal_of,
    require_autocast,
    saved_signature,
)
from samewise.system.memo import remembered

_SIGNATURES_KEPT = 256
_NO_SIGNATURE: Any = None
_CURE = "to include it, make such a call once before saving"


class SavedVariant(Variant):
    """Raises `LoadError` if the recording cannot be lowered, or not safely. `name` settles the recording."""

    RECALLS = False

    def __init__(self, recording: Recording, engine: Engine, name: str | None) -> None:
        self._name = name
        with _blamed_on_the_file():
            super().__init__(recording, engine)
        # An array is writable if the file calls it state. Code that has taken it as fixed may rely on its values.
        writable = [
            k for k, array in enumerate(recording.weights, len(recording.trace.inputs)) if array.flags.writeable
        ]
        graph = self.program.graph
        if sorted(self.state) != writable or (not graph.writes and any(len(e.positions) > 1 for e in graph.externals)):
            raise LoadError("its trace does not write to what the file says that it does")

    def _lower(self, general: bool = False, stop: int | None = None) -> Graph:
        name, lower = (
            self._name and f"{self._name} {self._groups} {general} {stop} {self.device.is_gpu}",
            super()._lower,
        )
        with _blamed_on_the_file():
            if name is None:
                return confine(lower(general, stop))
            graph = remembered(name, self.recording.weights, lambda: confine(lower(general, stop)).named())
        return dataclasses.replace(graph, is_from_file=True)


@contextlib.contextmanager
def _blamed_on_the_file() -> Iterator[None]:
    """The compiler is written for traces that PyTorch has run, and may stumble anywhere on another."""
    try:
        yield
    except (LoadError, MemoryError, DeviceFailure):
        raise
    except Unsupported as refusal:
        raise LoadError(located(f"its trace cannot be compiled: {refusal.reason}", refusal.origin)) from refusal
    except Exception as error:
        raise LoadError(f"its trace cannot be compiled: {error!r}") from error


class SavedModel(Dispatcher):
    """The first variant is compiled at once. Each other one is lowered when those before it have missed a call."""

    def __init__(self, contents: Contents, engine: Engine) -> None:
        super().__init__(engine)
        self._contents = contents
        self._waiting: dict[Signature, list[int]] = {}
        for number, recording in enumerate(contents.recordings):
            self._waiting.setdefault(recording.signature, []).append(number)
        self._raises: dict[Variant, dict[int, str]] = {}
        self._matches: dict[Signature, Signature | None] = {}
        # Those of the matches that need no copy of an argument.
        self._plain: dict[Signature, Signature] = {}
        self._names = positional_names(contents.recordings)
        try:
            with engine.lock, _blamed_on_the_file():
                self._lower_next(contents.recordings[0].signature).program.build()
        except DeviceFailure as failure:
            self._give_up(failure)

    def _give_up(self, failure: DeviceFailure) -> None:
        self._variants = {}
        self._waiting = {signature: [] for signature in self._waiting}
        self.fallbacks.report([Fallback("the whole model", failure.reason)])

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = describe(args, kwargs)
        require_autocast(self._contents.autocast, call)
        for variant in () if call.copies else self._variants.get(self._plain.get(call.signature, _NO_SIGNATURE), ()):
            if (results := variant.try_plainly(call.leaves, call.arrays)) is not None:
                return unflatten(variant.recording.result, results)
        return self.invoke(self._matched(call, args, kwargs))

    def twin(self, memo: dict[int, Any] | None = None) -> SavedModel:
        """One with its own copy of the buffers that the model writes."""
        with self.engine.state_lock:
            contents = dataclasses.replace(read_contents(self._contents.arrays), checksum=self._contents.checksum)
        return SavedModel(contents, self.engine.twin())

    @property
    def precision(self) -> Precision | None:
        return self._contents.precision.report if self._contents.precision else None

    def count_variants(self) -> int:
        return len(self._contents.recordings)

    def all_variants(self) -> list[Variant]:
        with self.engine.lock:
            for signature, waiting in self._waiting.items():
                while waiting:
                    self._lower_next(signature)
        return super().all_variants()

    def _lower_next(self, signature: Signature) -> Variant:
        number, checksum = self._waiting[signature][0], self._contents.checksum
        variant = SavedVariant(self._contents.recordings[number], self.engine, checksum and f"{checksum} {number}")
        self._raises[variant] = self._contents.raises[number]
        self._add(variant)
        del self._waiting[signature][0]
        return variant

    def arrays(self, keep_float32: bool = True) -> dict[str, Array]:
        """Those of its file, with its buffers as they are now."""
        if not keep_float32 and not (self._contents.precision and self._contents.precision.weights):
            raise ValueError("a loaded model cannot drop its float32 weights: it has no samples to check that on")
        with self.engine.state_lock:
            return {name: x.copy() if x.flags.writeable else x for name, x in self._contents.arrays.items()}

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        call = describe(args, kwargs)
        require_autocast(self._contents.autocast, call)
        return self._matched(call, args, kwargs)

    def _matched(self, call: Invocation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        """The call as one with a saved signature."""
        signature = self._matches.get(call.signature) or self._match(call.signature)
        if signature is None:
            moved = by_position(self._names, args, kwargs)
            if len(moved[0]) > len(args):
                return self.describe(*moved)
            raise CompileError(located(refusal_of(call.signature, self._contents.recordings), None, _CURE))
        if signature[1] != call.signature[1]:
            call = in_saved_layouts(call, signature[1])
            if gpu := gpu_of(call.leaves):
                if gpu != self.engine.gpu_target:
                    cure = f'load it with target="cuda" while {gpu} is the current device, or move the arguments'
                    raise CompileError(f"an argument is on {gpu}, and this model was not loaded for it: {cure}")
                call = call._replace(arrays=torch_arrays(gpu))
        return Invocation(call.leaves, signature, call.arrays, call.copies)

    def _match(self, given: Signature) -> Signature | None:
        if len(self._matches) >= _SIGNATURES_KEPT:
            self._matches, self._plain = {}, {}
        matches = self._matches
        if given not in matches:
            saved = matches[given] = saved_signature(given, self._waiting)
            if saved is not None and saved[1] == given[1]:
                self._plain[given] = saved
        return matches[given]

    def invoke(self, call: Invocation, stopwatch: Stopwatch | None = None) -> Any:
        if self.fallbacks.listed:
            from samewise.saving.replaying import run_recordings

            with self.engine.state_lock:
                return run_recordings(self._contents.recordings, call)
        try:
            return super().invoke(call, stopwatch)
        except DeviceFailure as failure:
            self._give_up(failure)
            return self.invoke(call)
        except LoadError as refusal:
            raise LoadError(f"cannot run the saved model for this call: {refusal}") from refusal.__cause__

    def _missed(
        self,
        call: Invocation,
        tried: Sequence[Variant],
        misses: list[tuple[Variant, Miss]],
        stopwatch: Stopwatch | None,
    ) -> Any:
        for _, miss in misses:
            if miss.reason.failure is Failure.CHECK:
                raise error_for(miss)
        count = len(tried)
        while (variant := self._variant_after(call.signature, count)) is not None:
            count += 1
            is_answered, result = self._attempt(variant, call, stopwatch, misses)
            if not is_answered:
                is_answered, result = self._attempt_unlowered(call, stopwatch, misses)
            if is_answered:
                return result
            if misses and misses[-1][1].reason.failure is Failure.CHECK:
                raise error_for(misses[-1][1])
        if not misses:
            what = "for these numbers among its arguments, or for arguments that share memory in this way"
            raise CompileError(located(f"this model was not saved {what}", None, _CURE))
        for variant, miss in misses:
            if error := self._raises[variant].get(miss.reason.step):
                raise ERRORS[error](located("the model rejects this input", miss.reason.origin, needs(miss)))
        # The variant that held the longest is the nearest to the call's own path.
        _, miss = max(misses, key=lambda each: each[1].reason.step)
        raise CompileError(located("this call takes a path that was not saved", miss.reason.origin, needs(miss), _CURE))

    def _variant_after(self, signature: Signature, count: int) -> Variant | None:
        if self._waiting[signature]:
            with self.engine.lock:
                if self._waiting[signature] and len(self._variants.get(signature, ())) == count:
                    self._lower_next(signature)
        variants = self._variants.get(signature, ())
        return variants[count] if count < len(variants) else None


def read_file(path: Path) -> Contents:
    """Raises `OSError` as `open` does, and `LoadError` for what is in the file."""
    # Opening a pipe would wait for a writer.
    if not stat.S_ISREG(mode := path.stat().st_mode) and not stat.S_ISDIR(mode):
        raise LoadError(f"cannot load {path}: it is not a regular file")
    with _naming(path), path.open("rb") as file:
        return _read(file, os.fstat(file.fileno()).st_size)


def _read(file: BinaryIO, size: int) -> Contents:
    arrays, checksum = unpack(file, size)
    return dataclasses.replace(read_contents(arrays), checksum=checksum)


def load_file(path: Path, engine: Engine) -> SavedModel:
    contents = read_file(path)
    with _naming(path):
        return SavedModel(contents, engine)


def load_pickled(saved: bytes, engine: Engine) -> SavedModel:
    with _naming("a pickled model"):
        return SavedModel(_read(io.BytesIO(saved), len(saved)), engine)


@contextlib.contextmanager
def _naming(source: object) -> Iterator[None]:
    try:
        yield
    except LoadError as refusal:
        raise LoadError(f"cannot load {source}: {refusal}") from refusal.__cause__
