"""`torch.compile(model, backend="samewise")`. PyTorch finds `compile_graph` through an entry point."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samewise.dynamo.graphs import DynamoGraph
from samewise.dynamo.weights import Stamps, stamps_of
from samewise.errors import CompileError, FallbackWarning
from samewise.model.following.original import Original
from samewise.model.live import LiveModel
from samewise.options import Options, read_options
from samewise.runtime.engine import Engine
from samewise.system import forking

_OPTIONS = ("fallback", "target", "threads")
# Packing a weight pays only if it lasts. One that has twice lasted fewer calls than this becomes an argument.
_LEAST_CALLS, _MOST_SHORT_LIVES = 8, 2


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` are `fallback`, `target` and `threads`, as for `samewise.compile`. Every `mode` gives the same code."""
    options = dict(options or {})
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"the samewise backend has no option {unknown[0]!r}: it has {', '.join(_OPTIONS)}")
    graph = DynamoGraph(module, example_inputs)
    if not graph.needs_gradients:
        return CompiledGraph(graph, read_options(**options)).run
    if not options.get("fallback", True):
        raise CompileError("samewise computes no gradients: call the model under torch.no_grad()")
    _say_that_gradients_run_in_pytorch()
    return module.forward


@functools.cache
def _say_that_gradients_run_in_pytorch() -> None:
    message = "gradients are needed, so the model runs in PyTorch: call it under torch.no_grad() to compile it"
    warnings.warn(message, FallbackWarning, stacklevel=2)


class _Instance:
    """The code of a graph for one set of weights. `weights` are their positions among the arguments."""

    def __init__(self, weights: list[int], inputs: list[int], stamps: Stamps, model: LiveModel) -> None:
        self.weights, self.inputs, self.stamps, self.model = weights, inputs, stamps, model
        self.calls = 0
        self.watchers: list[weakref.ref[torch.Tensor]] = []


class CompiledGraph:
    """Dynamo passes weights as arguments, and calls one graph for all modules of a class. Each gets its own code."""

    def __init__(self, graph: DynamoGraph, options: Options) -> None:
        self._graph, self._engine = graph, Engine(options)
        self._weights = graph.weights
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._short_lives: Counter[int] = Counter()
        self._lock = forking.awaited(threading.RLock())

    def run(self, *arguments: Any) -> Any:
        instance = self._instance_for(arguments)
        instance.calls += 1
        if floats := self._graph.floats:
            arguments = tuple(x.item() if position in floats else x for position, x in enumerate(arguments))
        # The graph needs no gradients, though its arguments may require them.
        with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
            results = instance.model.call(tuple([arguments[position] for position in instance.inputs]), {})
        if instance.calls == 1:
            # What the graph itself writes is state, and will change with every call.
            self._short_lives.update(dict.fromkeys(_changed(instance, arguments), _MOST_SHORT_LIVES))
        return self._graph.finish(results)

    def _instance_for(self, arguments: Sequence[Any]) -> _Instance:
        with self._lock:
            weights = [arguments[position] for position in self._weights]
            key = tuple(map(id, weights))
            old = self._instances.get(key)
            if old is not None and old.stamps == stamps_of(weights):
                return old
            if old is not None:
                self._retire(key, _changed(old, arguments))
            lasting = [
                position
                for position in self._weights
                # PyTorch does not count the writes to an inference tensor.
                if self._short_lives[position] < _MOST_SHORT_LIVES and not arguments[position].is_inference()
            ]
            if lasting != self._weights:
                self._weights, self._instances = lasting, {}
            return self._instantiate(arguments)

    def _instantiate(self, arguments: Sequence[Any]) -> _Instance:
        weights = {position: arguments[position] for position in self._weights}
        key, stamps = tuple(map(id, weights.values())), stamps_of(weights.values())
        # Aliases, so that a model that is deleted dies, and takes its code with it.
        aliases = {position: weight.detach() for position, weight in weights.items()}
        module, inputs = self._graph.with_weights(aliases)
        instance = _Instance(self._weights, inputs, stamps, LiveModel(Original(module), self._engine))
        instance.watchers = [
            weakref.ref(weight, functools.partial(self._on_death, key, position))
            for position, weight in weights.items()
        ]
        self._instances[key] = instance
        return instance

    def _on_death(self, key: tuple[int, ...], position: int, _: object) -> None:
        self._retire(key, [position])

    def _retire(self, key: tuple[int, ...], changed: Sequence[int]) -> None:
        instance = self._instances.pop(key, None)
        if instance is not None and instance.calls < _LEAST_CALLS:
            self._short_lives.update(changed)


def _changed(instance: _Instance, arguments: Sequence[Any]) -> list[int]:
    now = stamps_of(arguments[position] for position in instance.weights)
    return [position for position, a, b in zip(instance.weights, instance.stamps, now, strict=True) if a != b]
