"""The `forward` of a module that `samewise.accelerate` has sped up."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from samewise.api.compiled import CompiledModel
from samewise.inspection.explaining import Explanation, explain
from samewise.model.accelerating import Acceleration, ClassForward, Entry, leave_layer
from samewise.model.differentiable import DifferentiableModel
from samewise.model.fallbacks import Fallback
from samewise.options import read_options
from samewise.precision.model import TolerantDifferentiableModel
from samewise.precision.samples import with_samples_read
from samewise.runtime.engine import Engine
from samewise.runtime.variant import Variant

_SHALLOW = Fallback("a shallow copy of the module", "only the original is accelerated: accelerate the copy too")


class AcceleratedForward(CompiledModel):
    """Its variants and fallbacks include those of the layers that have been called from outside it."""

    def __init__(self, module: torch.nn.Module, options: dict[str, Any]) -> None:
        options = with_samples_read(options)
        Engine(read_options(**options))  # Bad options must leave the module as it is.
        if isinstance(earlier := vars(module).get("forward"), AcceleratedForward):
            if earlier._module is module:
                earlier.undo()
            else:
                earlier._leave(module)
        leave_layer(module)
        replaced = module.forward if isinstance(module, torch.jit.ScriptModule) else vars(module).get("forward")
        self.__setstate__((module, list(module.modules())[1:], replaced, options))
        vars(module)["forward"] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        twin = self._shallow_copy_in(sys._getframe(1))
        if twin is None:
            return self.entry(*args, **kwargs)
        self._acceleration.exceptions.report([_SHALLOW])
        with self._acceleration.plainly():
            return ClassForward(twin)(*args, **kwargs)

    def _shallow_copy_in(self, caller: FrameType) -> torch.nn.Module | None:
        """Such a copy has this very object for its `forward`, so only the caller knows which module is meant."""
        if self._replaced is not None or caller.f_code.co_varnames[:1] != ("self",):
            return None
        module = caller.f_locals.get("self")
        is_copy = module is not self._module and isinstance(module, torch.nn.Module)
        return module if is_copy and vars(module).get("forward") is self else None

    def undo(self) -> torch.nn.Module:
        """Makes the module as it was before `accelerate`, and returns it."""
        module = self._module
        if vars(module).get("forward") is not self:
            raise RuntimeError("this is no longer the module's forward: it has been undone already, or wrapped")
        self._acceleration.leave_layers()
        self._leave(module)
        return module

    def _leave(self, module: torch.nn.Module) -> None:
        del vars(module)["forward"]
        vars(module).update({} if self._replaced is None else {"forward": self._replaced})

    @property
    def variants(self) -> int:
        return len(self._all_variants())

    @property
    def fallbacks(self) -> list[Fallback]:
        return [*self._acceleration.fallbacks.listed, *self._acceleration.exceptions.listed]

    def explain(self) -> Explanation:
        return explain(self._all_variants(), self.fallbacks)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return ClassForward(self._module).__wrapped__ if self._replaced is None else self._replaced

    def __getattr__(self, name: str) -> Any:
        """Libraries ask a `forward` for what a method has."""
        if name in ("__code__", "__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__self__", "__func__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(f"an accelerated forward has no attribute {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        """The module refers to this object, so that is made first and filled in later."""
        state = self._module, list(self._module.modules())[1:], self._replaced, self._options
        return object.__new__, (type(self),), state

    def __setstate__(self, state: tuple[torch.nn.Module, list[torch.nn.Module], Any, dict[str, Any]]) -> None:
        """The module itself may not have its attributes yet."""
        self._module, layers, self._replaced, self._options = state
        engine = Engine(read_options(**self._options))
        kind = DifferentiableModel if engine.options.tolerance is None else TolerantDifferentiableModel
        self._acceleration = Acceleration(engine, kind)
        self._acceleration.enter_layers(layers)
        forward = ClassForward(self._module) if self._replaced is None else self._replaced
        self.entry = Entry(self._acceleration, self._module, forward)

    # These two go through `__reduce__`, and keep the module.
    __copy__ = __deepcopy__ = None  # type: ignore[assignment]

    @property
    def _model(self) -> DifferentiableModel:  # type: ignore[override]
        return self.entry.model

    def _engines(self) -> list[Engine]:
        return [self._acceleration.engine, self._acceleration.engine_of_layers]

    def _all_variants(self) -> list[Variant]:
        return [variant for model in self._acceleration.models for variant in model.all_variants()]
