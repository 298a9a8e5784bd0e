"""`torch.compile(model, backend="samewise")`. PyTorch finds `compile_graph` through an entry point."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from samewise.dynamo.graphs import DynamoGraph
from samewise.dynamo.samples import graph_inputs, is_whole_call
from samewise.dynamo.weights import Stamps, stamps_of
from samewise.errors import CompileError, FallbackWarning
from samewise.model.following.original import Original
from samewise.model.live import LiveModel
from samewise.options import Options, read_options
from samewise.precision.model import live_model
from samewise.precision.samples import with_samples_read
from samewise.runtime.engine import Engine
from samewise.system import forking

_OPTIONS = ("fallback", "target", "threads", "tolerance", "calibration")
# Packing a weight pays only if it lasts. One that has twice lasted fewer calls than this becomes an argument.
_LEAST_CALLS, _MOST_SHORT_LIVES = 8, 2


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` are the settings of `samewise.compile`. Every `mode` gives the same code."""
    given, options = options, dict(options or {})
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"the samewise backend has no option {unknown[0]!r}: it has {', '.join(_OPTIONS)}")
    graph = DynamoGraph(module, example_inputs)
    if not graph.needs_gradients:
        options = with_samples_read(options)
        if isinstance(given, dict) and isinstance(given.get("calibration"), Iterator):
            given.update(options)  # Later graphs get the same dict, and the iterator is spent.
        return _compiled(graph, module, example_inputs, read_options(**options)).run
    if not options.get("fallback", True):
        raise CompileError("samewise computes no gradients: call the model under torch.no_grad()")
    _say_that_gradients_run_in_pytorch()
    return module.forward


def _compiled(graph: DynamoGraph, module: fx.GraphModule, examples: Sequence[Any], options: Options) -> CompiledGraph:
    if options.tolerance is not None and not is_whole_call(module):
        message = "Dynamo has cut the model into graphs, whose errors would add up, so it keeps its precision"
        warnings.warn(f"{message}: use samewise.compile or samewise.accelerate for a tolerance", stacklevel=2)
        options = dataclasses.replace(options, tolerance=None, calibration=None)
    if not isinstance(options.calibration, list):
        return CompiledGraph(graph, options)
    samples = graph_inputs(module, examples, options.calibration)
    return CompiledGraph(graph, dataclasses.replace(options, calibration=None), samples)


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
    """Dynamo passes weights as arguments, and calls one graph for all modules of a class. Each gets its own code.

    `samples` are for a tolerance. Each has tensors by position, and takes the other arguments from the first call.
    """

    def __init__(self, graph: DynamoGraph, options: Options, samples: Sequence[Mapping[int, Any]] = ()) -> None:
        self._graph, self._engine, self._samples = graph, Engine(options), samples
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
        instance = _Instance(
            self._weights, inputs, stamps, live_model(Original(module), self._engine_for(arguments, inputs))
        )
        instance.watchers = [
            weakref.ref(weight, functools.partial(self._on_death, key, position))
            for position, weight in weights.items()
        ]
        self._instances[key] = instance
        return instance

    def _engine_for(self, arguments: Sequence[Any], inputs: Sequence[int]) -> Engine:
        """A plan of precisions holds for one set of weights, so under a tolerance each has an engine of its own."""
        options, floats = self._engine.options, self._graph.floats
        if options.tolerance is None:
            return self._engine
        own = {k: arguments[k].item() if k in floats else arguments[k] for k in inputs}
        samples = [tuple(sample.get(k, own[k]) for k in inputs) for sample in self._samples]
        return Engine(dataclasses.replace(options, calibration=samples or options.calibration))

    def _on_death(self, key: tuple[int, ...], position: int, _: object) -> None:
        self._retire(key, [position])

    def _retire(self, key: tuple[int, ...], changed: Sequence[int]) -> None:
        instance = self._instances.pop(key, None)
        if instance is not None and instance.calls < _LEAST_CALLS:
            self._short_lives.update(changed)


def _changed(instance: _Instance, arguments: Sequence[Any]) -> list[int]:
    now = stamps_of(arguments[position] for position in instance.weights)
    return [position for position, a, b in zip(instance.weights, instance.stamps, now, strict=True) if a != b]
