"""`CompiledModel`, the object that users hold."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from samewise.inspection.explaining import Explanation, explain
from samewise.inspection.profiling import Profile, profile
from samewise.model.fallbacks import Fallback
from samewise.options import read_options
from samewise.precision.report import Precision
from samewise.runtime.engine import Engine
from samewise.saving.container import Array, pack, write_arrays, write_atomically
from samewise.saving.coverage import Coverage
from samewise.saving.loaded import SavedModel, load_pickled

if TYPE_CHECKING:
    from samewise.model.live import LiveModel

Model: TypeAlias = "LiveModel | SavedModel"


class CompiledModel:
    """A model as native code. Call it as the model is called: tensors give tensors, and NumPy arrays give arrays."""

    def __init__(self, model: Model) -> None:
        self._model = model
        if not isinstance(model, SavedModel):
            model.original.stand_in = weakref.ref(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._model.call(args, kwargs)

    @property
    def variants(self) -> int:
        """How many traces it holds: 1, unless the model's Python has taken another path."""
        return self._model.count_variants()

    @property
    def fallbacks(self) -> list[Fallback]:
        """What runs in PyTorch, each with the reason and the user's line."""
        return list(self._model.fallbacks.listed)

    @property
    def precision(self) -> Precision | None:
        """Each layer's format, the measured error and the number of samples. None if there is no tolerance."""
        return getattr(self._model, "precision", None)

    @property
    def threads(self) -> int:
        """How many threads one call may use. It can be set."""
        return self._model.engine.threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        for engine in self._engines():
            engine.set_threads(count)

    def _engines(self) -> list[Engine]:
        return [self._model.engine]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Where `inspect.signature` looks, for a library that asks what a `forward` takes."""
        if isinstance(self._model, SavedModel):
            raise AttributeError("a loaded model has no original")
        return self._model.original.forward

    def explain(self) -> Explanation:
        """The sizes that it accepts, its results' shapes as formulas, its guards and fallbacks, and what was fused."""
        return explain(self._model.all_variants(), self.fallbacks)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Prints each kernel of a call with its layers, its time, its GFLOP/s and its share of the FMA peak.

        The call is made several times, unless the model writes to an argument, a buffer or an attribute.
        """
        found = profile(self._model, args, kwargs)
        print(found)
        return found

    def save(self, path: str | os.PathLike[str], *, keep_float32: bool = True) -> Coverage:
        """Writes one file, atomically, which `samewise.load` runs on any CPU and without PyTorch.

        The model is first traced on the paths that other sizes would take. The result prints as a sentence that
        says whether the file is safe to ship. It is also a list of the paths that the file still lacks: a call that
        takes one will raise, unless such a call has been made before saving.

        A model with a tolerance keeps its formats. Without `keep_float32`, the weights of its lowered layers take half
        the bytes, and the tolerance is checked again with those.
        """
        arrays, coverage = self._arrays(keep_float32)
        write_atomically(Path(path), lambda file: write_arrays(file, arrays))
        return coverage

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the saved file. The target and the number of threads are those of the process that unpickles."""
        return load_bytes, (pack(self._arrays()[0]),)

    def __copy__(self) -> CompiledModel:
        """Another compiled model of the same original."""
        return type(self)(self._model.twin())

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModel:
        """A compiled model of a deep copy of the original, which may in its turn refer to this one."""
        twin = memo[id(self)] = object.__new__(type(self))
        CompiledModel.__init__(twin, self._model.twin(memo))
        return twin

    def _arrays(self, keep_float32: bool = True) -> tuple[dict[str, Array], Coverage]:
        """The arrays of the saved file, and the paths that it lacks."""
        if isinstance(self._model, SavedModel):
            summary = "The file takes the same calls as the one that this model was loaded from."
            return self._model.arrays(keep_float32), Coverage((), summary, self.variants)
        from samewise.saving.exploring import explored_arrays

        return explored_arrays(self._model, keep_float32)


def load_bytes(saved: bytes) -> CompiledModel:
    return CompiledModel(load_pickled(saved, Engine(read_options())))


# Pickles call this function by the name below, which is a part of their format.
load_bytes.__module__ = "samewise.saving.model"
sys.modules[load_bytes.__module__] = sys.modules[__name__]
