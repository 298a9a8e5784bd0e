"""Time a model, and eager PyTorch beside it unless the model is a saved one."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from samewise.api.compiled import CompiledModel
from samewise.calls.signatures import is_array
from samewise.calls.trees import flatten, unflatten
from samewise.cli.calls import call_with
from samewise.cli.models import (
    Source,
    add_engine_arguments,
    add_model_arguments,
    compile_source,
    is_saved,
    load_model,
    load_saved,
    with_inputs,
)
from samewise.cli.reporting import CommandError, Report
from samewise.cli.shapes import InputShape, filled
from samewise.cli.tolerances import add_tolerance_arguments, require_valid_tolerance, tolerance_settings
from samewise.ir.agreement import following
from samewise.ir.expr import Expr
from samewise.ir.graph import Graph
from samewise.ir.trace import NumberExample
from samewise.system.progress import progress

EXAMPLES = """\
samewise bench timm:resnet50 --threads 4
samewise bench resnet.samewise --input 8x3x320x320 --json
samewise bench bert.samewise --input input_ids=8x64
"""

_LEAST_CALLS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, may_be_saved=True)
    add_engine_arguments(parser)
    add_tolerance_arguments(parser)
    parser.add_argument("--seconds", type=float, default=2.0, metavar="S", help="how long to time each (default: 2)")


def run(options: argparse.Namespace) -> Report:
    if not 0 <= options.seconds < float("inf"):
        raise CommandError(f"--seconds must be 0 or more, not {options.seconds}")
    require_valid_tolerance(options)
    if options.tolerance is not None and is_saved(options.model):
        raise CommandError("a saved model keeps the tolerance that it was compiled with")
    settings = {"target": options.target, "threads": options.threads}
    source = None if is_saved(options.model) else _source_of(options, settings)
    settings = tolerance_settings(source, options, **settings) if source else settings
    start = time.perf_counter()
    model = compile_source(source, **settings) if source else load_saved(options.model, **settings)
    args, kwargs = (source.args, source.kwargs) if source else _example_of(model, options.input)
    with progress("timing samewise"):
        model(*args, **kwargs)
        first = time.perf_counter() - start
        times = {"samewise": _time(lambda: model(*args, **kwargs), options.seconds)}
    if source:
        import torch

        torch.set_num_threads(model.threads)
        with progress("timing eager"), torch.inference_mode():
            times["eager"] = _time(lambda: source.model(*args, **kwargs), options.seconds)

    shapes = [list(x.shape) for x in flatten((args, kwargs), is_array)[0]]
    engine = model._model.engine
    target, fallbacks = engine.gpu_target or engine.cpu.target.name, len(model.fallbacks)
    data = {"shapes": shapes, "target": target, "threads": model.threads, "fallbacks": fallbacks}
    lines = [
        f"Inputs {', '.join(map(str, shapes))}; target {target}; threads {model.threads}; fallbacks {fallbacks}",
        f"First result after {first:.2f} s",
        *(
            f"{name:8} {each['median_ms']:10.3f} ms (median of {each['calls']} calls; fastest {each['fastest_ms']:.3f})"
            for name, each in times.items()
        ),
    ]
    if source:
        data["speedup"] = times["eager"]["median_ms"] / times["samewise"]["median_ms"]
        lines.append(f"{data['speedup']:.2f} times eager's speed")
    if (precision := model.precision) is not None:
        lines.append(precision.summary)
        data["precision"] = precision.as_data()
    return Report("\n".join(lines), {**data, "first_result_seconds": first, **times})


def _time(call: Callable[[], object], seconds: float) -> dict[str, float]:
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < _LEAST_CALLS:
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return {"median_ms": statistics.median(times), "fastest_ms": min(times), "calls": len(times)}


def _source_of(options: argparse.Namespace, settings: dict[str, Any]) -> Source:
    """MODEL with its example. Where `--input` describes only some of its tensors, the others stay, and follow."""
    source = load_model(options)
    import torch

    from samewise.capture.runs import name_inputs

    leaves, structure = flatten((source.args, source.kwargs), is_array)
    names = name_inputs(source.model, structure)
    if not 0 < len(options.input) < len(names) or any(each.name not in (None, *names) for each in options.input):
        return with_inputs(source, options)
    chosen = _chosen(names, options.input)
    variants = compile_source(source, **settings)._model.all_variants()
    shapes = _shapes(variants[0].program.graph, chosen) if variants else {}
    for position, (name, leaf) in enumerate(zip(names, leaves, strict=True)):
        if name in chosen or shapes.get(name, leaf.shape) != tuple(leaf.shape):
            wanted, leaf = chosen.get(name) or InputShape(name, shapes[name], None), torch.as_tensor(leaf)
            new = torch.from_numpy(wanted.array("float32" if leaf.is_floating_point() else "int64"))
            leaves[position] = new.to(leaf.device, None if wanted.dtype else leaf.dtype)
    return Source(source.model, *unflatten(structure, leaves))


def _example_of(model: CompiledModel, given: Sequence[InputShape]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call that the model was compiled on, with the shapes that are given in place of its own."""
    variant = model._model.all_variants()[0]
    examples = {each.name: each.example for each in variant.recording.trace.inputs}
    chosen = _chosen(list(examples), given)
    shapes, arrays = _shapes(variant.program.graph, chosen), {}
    for name, example in examples.items():
        if isinstance(example, NumberExample):
            arrays[name] = filled((), type(example.value).__name__)
            arrays[name][...] = example.value
        else:
            arrays[name] = chosen.get(name, InputShape(name, shapes[name], None)).array(str(example.dtype))
    return call_with(model, arrays)


def _chosen(names: Sequence[str], given: Sequence[InputShape]) -> dict[str, InputShape]:
    unnamed = [each for each in given if not each.name]
    chosen = {**dict(zip(names, unnamed, strict=False)), **{each.name: each for each in given if each.name}}
    if len(unnamed) > len(names) or not chosen.keys() <= set(names):
        raise CommandError(f"--input does not match the model, which takes {', '.join(names)}")
    return chosen


def _shapes(graph: Graph, chosen: dict[str, InputShape]) -> dict[str, tuple[int, ...]]:
    """Of each argument, with the sizes that must agree with the chosen ones changed to suit."""
    changed: dict[Expr, int] = {}
    for argument in graph.arguments:
        if argument.name in chosen and len(chosen[argument.name].shape) == len(argument.shape):
            changed.update(zip(argument.shape, chosen[argument.name].shape, strict=True))
    values = {**graph.example, **changed, **following(graph, changed)}
    return {argument.name: tuple(values[size] for size in argument.shape) for argument in graph.arguments}
