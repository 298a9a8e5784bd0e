"""A graph from Dynamo -> a module like any other, which owns its weights and reads sizes from its tensors."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, cast

import torch
from torch import fx

_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')


class DynamoGraph:
    """`weights` are the positions of the parameters and buffers among its arguments.

    `floats` are those of Python floats, which Dynamo passes as tensors and the module takes as numbers.
    """

    def __init__(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
        self._module = module
        self._placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        pairs = enumerate(zip(self._placeholders, example_inputs, strict=True))
        self.weights = [position for position, (node, example) in pairs if _is_weight(node, example)]
        self._sizes = _sizes_of_tensors(self._placeholders)
        self.floats = [position for position, node in enumerate(self._placeholders) if _is_wrapped_float(node)]
        self.needs_gradients = False
        is_recording = was_recording = torch.is_grad_enabled()
        for node in module.graph.nodes:
            if _sets_grad_mode(node):
                is_recording = node.args[0]
            elif is_recording and node.op.startswith("call") and getattr(_example(node), "requires_grad", False):
                self.needs_gradients = True
        self._final_grad_mode = None if is_recording == was_recording else is_recording
        self._results = cast("Sequence[Any]", module.graph.output_node().args[0])
        self._orders = {k: order for k, node in enumerate(self._results) if (order := _memory_order(_example(node)))}
        self._inverses = {k: sorted(order, key=order.__getitem__) for k, order in self._orders.items()}

    def with_weights(self, weights: Mapping[int, torch.Tensor]) -> tuple[torch.nn.Module, list[int]]:
        """The module, and the positions of the arguments that it still takes. `finish` must be given its results."""
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        attributes: dict[str, Any] = {}
        inputs = [k for k, node in enumerate(self._placeholders) if k not in weights and node not in self._sizes]
        for position in inputs:
            copies[self._placeholders[position]] = graph.placeholder(self._placeholders[position].name)
        for position, weight in weights.items():
            node = self._placeholders[position]
            copies[node], attributes[node.name] = graph.get_attr(node.name), weight
        for node, (tensor, axis) in self._sizes.items():
            copies[node] = graph.call_method("size", (copies[tensor], axis))
        for node in (self._placeholders[position] for position in self.floats):
            copies.update(dict.fromkeys(node.users, copies[node]))
        for node in self._module.graph.nodes:
            if node not in copies and node.op != "output" and not _sets_grad_mode(node):
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {"line": _user_line(node)}
                if node.op in ("get_attr", "call_module"):
                    attributes[node.target] = functools.reduce(getattr, node.target.split("."), self._module)
        results = list(fx.map_arg(self._results, copies.__getitem__))
        for k, order in self._orders.items():
            results[k] = graph.call_method("permute", (results[k], order))
        graph.output(tuple(results))
        return _Interpreted(fx.GraphModule(attributes, graph)), inputs

    def finish(self, results: Sequence[Any]) -> Sequence[Any]:
        """Python goes on after a graph, and may `view` a result: so its axes lie in memory as they do in eager."""
        if self._final_grad_mode is not None:
            torch.set_grad_enabled(self._final_grad_mode)
        if not self._inverses:
            return results
        return [x.permute(self._inverses[k]) if k in self._inverses else x for k, x in enumerate(results)]


class _Interpreted(torch.nn.Module):
    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self.graph = graph
        self.train(False)

    def forward(self, *inputs: Any) -> Any:
        interpreter = _Interpreter(self.graph)
        interpreter.extra_traceback = False
        return interpreter.run(*inputs)


class _Interpreter(fx.Interpreter):
    """Runs each node in a frame that bears the user's file and line, where errors and fallbacks look for them."""

    def run_node(self, n: fx.Node) -> Any:
        line = n.meta.get("line")
        return _frame_at(*line)(super().run_node, n) if line else super().run_node(n)


@functools.lru_cache(maxsize=4096)
def _frame_at(file: str, line: int, function: str) -> Callable[..., Any]:
    code = (lambda run, node: run(node)).__code__
    names = {name: function for name in ("co_name", "co_qualname") if hasattr(code, name)}
    return FunctionType(code.replace(co_filename=file, co_firstlineno=line, **names), {})  # type: ignore[arg-type]


def _user_line(node: fx.Node) -> tuple[str, int, str] | None:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")]
    return (own[-1][0], int(own[-1][1]), own[-1][2]) if own else None


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _sets_grad_mode(node: fx.Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def _is_wrapped_float(node: fx.Node) -> bool:
    tensor = _example(node)
    is_scalar = isinstance(tensor, torch.Tensor) and tensor.dtype is torch.float64 and tensor.ndim == 0
    return is_scalar and all(user.target == "item" for user in node.users)


def _is_weight(node: fx.Node, example: Any) -> bool:
    """Dynamo names an argument for the way to it, as in `l_self_modules_norm_buffers_running_mean_`."""
    is_owned = type(example) is torch.nn.Parameter or (type(example) is torch.Tensor and "_buffers_" in node.name)
    if not is_owned or not (example.is_cpu or example.is_cuda) or example.layout is not torch.strided:
        return False
    return not _is_wrapped_float(node) and all(type(extent) is int for extent in _example(node).shape)


def _sizes_of_tensors(placeholders: Sequence[fx.Node]) -> dict[fx.Node, tuple[fx.Node, int]]:
    """Dynamo passes each size that varies as a number of its own. Read from the tensor, it is known to be that size."""
    places: dict[Any, tuple[fx.Node, int]] = {}
    for node in placeholders:
        if isinstance(tensor := _example(node), torch.Tensor):
            for axis, extent in enumerate(tensor.shape):
                if isinstance(extent, torch.SymInt):
                    places.setdefault(extent.node.expr, (node, axis))
    numbers = {node: number.node.expr for node in placeholders if isinstance(number := _example(node), torch.SymInt)}
    return {node: places[symbol] for node, symbol in numbers.items() if symbol in places}


def _memory_order(example: Any) -> list[int] | None:
    """The axes from the outermost, unless that is their own order."""
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided or example.is_nested:
        return None
    shape, strides = (
        [n.node.hint if isinstance(n, torch.SymInt) else n for n in each] for each in (example.shape, example.stride())
    )
    if None in strides:
        return None
    moving = [axis for axis, stride in enumerate(strides) if stride != 0 and shape[axis] != 1]
    by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
    order = [next(by_stride) if axis in moving else axis for axis in range(len(shape))]
    return None if order == sorted(order) else order
