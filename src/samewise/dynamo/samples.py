"""The user's samples are calls of the model. This makes them calls of a graph, if that is the whole of the model."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import fx

from samewise.calls.trees import flatten, leaf_names
from samewise.capture import private
from samewise.precision.samples import Sample

# The files of PyTorch through which a call of a compiled model reaches the model's own code.
_WRAPPERS = ("eval_frame.py", "external_utils.py", "module.py")


def is_whole_call(module: fx.GraphModule) -> bool:
    """Whether nothing of the compiled call runs before or after the graph that Dynamo is now compiling."""
    frame = private.frame_in_dynamo()
    if frame is None or frame[0].co_name.startswith("torch_dynamo_resume"):
        return False
    outwards = [(Path(each.filename), each.function) for each in inspect.stack(0)]
    inside = list(itertools.takewhile(lambda each: each[1] != "compile_wrapper", outwards))
    between = itertools.takewhile(lambda each: each[0].name != "convert_frame.py", reversed(inside))
    is_outermost = all(file.name in _WRAPPERS and file.is_relative_to(torch.__path__[0]) for file, _ in between)
    return is_outermost and not getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True)


def graph_inputs(module: fx.GraphModule, examples: Sequence[Any], samples: Iterable[Sample]) -> list[dict[int, Any]]:
    """For each sample that has the graph's dtypes and fixed sizes, its tensors by their position among the inputs."""
    frame = private.frame_in_dynamo()
    assert frame is not None
    signature = _signature_of(frame[0])
    given = {name: frame[1][name] for name in signature.parameters if name in frame[1]}
    owner = [value for value in list(given.values())[:1] if isinstance(value, torch.nn.Module)]
    paths = {id(tensor): path for path, tensor in _tensors_in(given).items()}
    wanted = {position: paths[id(each)] for position, each in enumerate(examples) if id(each) in paths}
    shown = [node.meta["example_value"] for node in module.graph.nodes if node.op == "placeholder"]
    found = []
    for number, sample in enumerate(samples):
        args, kwargs = sample.arguments()
        try:
            tensors = _tensors_in(signature.bind_partial(*owner, *args, **kwargs).arguments)
        except TypeError as error:
            raise ValueError(f"the model rejects calibration sample {number}: {error}") from None
        if wanted and all(path in tensors and _fits(tensors[path], shown[k]) for k, path in wanted.items()):
            found.append({position: tensors[path] for position, path in wanted.items()})
    return found


def _signature_of(code: CodeType) -> inspect.Signature:
    return inspect.signature(FunctionType(code, {}, closure=tuple(CellType() for _ in code.co_freevars)))


def _tensors_in(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    leaves, structure = flatten(dict(arguments), torch.is_tensor)
    return dict(zip(leaf_names(structure, ""), leaves, strict=True))


def _fits(tensor: torch.Tensor, example: torch.Tensor) -> bool:
    """Dynamo has taken it for granted that a size which varies is at least 2."""
    if (tensor.dtype, tensor.dim(), tensor.device) != (example.dtype, example.dim(), example.device):
        return False
    return all(n == m if type(m) is int else n > 1 for n, m in zip(tensor.shape, example.shape, strict=True))
