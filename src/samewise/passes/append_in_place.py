"""Makes `cache = cat([cache, new])` cost the new part alone, by giving the cache room to grow.

Needs a lowered graph. The argument becomes a tensor with a capacity in place of its length, and the concatenation an
`InPlace` update of that memory. The runtime finds or makes the room, and gives the result as a view of it.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from samewise.ir.elements import Tensor, load
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, axes, symbol, variable, varies
from samewise.ir.graph import Alias, Compute, Graph, InPlace, Node
from samewise.ir.rewriting import replace_loads, substitute, symbols
from samewise.ir.scalars import constant
from samewise.ir.trace import Slot


class Growth(NamedTuple):
    """The argument `old` grows along `axis` to be `joined`, in `memory`, which has a capacity on that axis.

    `result` is a view of it from `start` on, and is no longer computed.
    """

    old: Tensor
    axis: int
    joined: Tensor
    memory: Tensor
    result: Tensor
    start: Term


def append_in_place(graph: Graph, replacements: Mapping[int, int]) -> tuple[Graph, list[Growth]]:
    """`replacements` has, for each result that takes the place of an argument in its container, that argument."""
    definitions = {node.output: node for node in graph.nodes if isinstance(node, Compute)}
    growths = _growths(graph, replacements, definitions)
    if not growths:
        return graph, []
    hint, by_joined = Evaluator(graph.example), {each.joined: each for each in growths}
    roomy = {each.old: each.memory for each in growths}
    roomy |= {each.joined: dataclasses.replace(each.joined, shape=each.memory.shape) for each in growths}
    views = {each.result for each in growths}

    def moved(formula: Term) -> Term:
        return replace_loads(formula, lambda tensor, indices, mask: load(roomy.get(tensor, tensor), indices, mask))

    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Compute) and node.output in by_joined:
            node = _appending(node, by_joined[node.output], roomy[node.output])
        if views.isdisjoint(node.outputs):
            nodes.append(node if roomy.keys().isdisjoint(node.inputs) else node.rewritten(moved))
    capacities = {each.memory.shape[each.axis]: hint(each.joined.shape[each.axis]) for each in growths}
    return dataclasses.replace(
        graph,
        externals=tuple(dataclasses.replace(e, tensor=roomy.get(e.tensor, e.tensor)) for e in graph.externals),
        nodes=tuple(nodes),
        results=tuple(each for each in graph.results if not (isinstance(each, Tensor) and each in views)),
        example={**graph.example, **capacities},
        name=graph.name and f"{graph.name} {[(each.old, each.axis, each.joined, each.result) for each in growths]}",
    ), growths


def _growths(graph: Graph, replacements: Mapping[int, int], definitions: Mapping[Tensor, Compute]) -> list[Growth]:
    arguments = {each.positions[0]: each.tensor for each in graph.externals if not each.flat}
    given = {size for each in graph.arguments for size in (*each.shape, each.value)}
    returned = Counter(map(_memory_of, graph.results))
    needed_whole = {tensor for node in graph.nodes for tensor in node.whole_inputs}
    needed_whole.update(tensor for external, new in graph.writes for tensor in (external.tensor, new))
    read, growths = {tensor for node in graph.nodes for tensor in node.inputs}, []
    for number, position in replacements.items():
        result, old = graph.results[number], arguments.get(position)
        if old is None or graph.dtypes[position].is_complex or not isinstance(result, Tensor):
            continue
        joined, starts = _unsliced(result, definitions)
        axis = _axis_of_growth(definitions[joined], old) if joined in definitions else None
        if axis is None or any(k != axis and (starts[k], result.shape[k]) != (0, n) for k, n in enumerate(old.shape)):
            continue
        # The room is found before anything runs, so no size may depend on data.
        if not given.issuperset(symbols(joined.shape[axis], result.shape[axis], starts[axis])):
            continue
        is_private = returned[result] == 1 and not returned[position] and needed_whole.isdisjoint((old, joined))
        if is_private and (result is joined or not (returned[joined] or result in read)):
            shape = tuple(symbol(f"room for {old.name}") if k == axis else n for k, n in enumerate(old.shape))
            growths.append(Growth(old, axis, joined, dataclasses.replace(old, shape=shape), result, starts[axis]))
    return growths


def _memory_of(result: Any) -> Any:
    return result.base if isinstance(result, Alias) else result.number if isinstance(result, Slot) else result


def _unsliced(tensor: Tensor, definitions: Mapping[Tensor, Compute]) -> tuple[Tensor, Shape]:
    """The tensor that this one is a box of, as a sliding window is, and where the box starts. It may be itself."""
    body = definitions[tensor].body if tensor in definitions else None
    if (
        isinstance(body, Expr)
        and body.op == "load"
        and body.args[0] is True
        and len(body.args) == len(tensor.shape) + 1
    ):
        starts = tuple(index - axis for index, axis in zip(body.args[1:], axes(tensor.shape), strict=True))
        if not any(map(varies, starts)):
            return body.detail, starts
    return tensor, (0,) * len(tensor.shape)


def _axis_of_growth(node: Compute, old: Tensor) -> int | None:
    """The axis along which the node's tensor is `old` and then some more."""
    shape = node.output.shape
    if node.output.dtype is not old.dtype or len(shape) != len(old.shape):
        return None
    differing = [k for k, (new, extent) in enumerate(zip(shape, old.shape, strict=True)) if new != extent]
    if len(differing) != 1 or not isinstance(old.shape[axis := differing[0]], Expr):
        return None
    indices = tuple(
        variable(n) if k == axis else each for k, (each, n) in enumerate(zip(axes(shape), old.shape, strict=True))
    )
    is_longer = (shape[axis] >= old.shape[axis]) is True
    return axis if is_longer and node.at(indices) is old[indices] else None


def _appending(node: Compute, growth: Growth, output: Tensor) -> InPlace:
    axis, length = growth.axis, growth.old.shape[growth.axis]
    extents = tuple(n - length if k == axis else n for k, n in enumerate(node.output.shape))
    indices = tuple(index + length if k == axis else index for k, index in enumerate(axes(extents)))
    value = substitute(node.body, dict(zip(axes(node.output.shape), indices, strict=True)))
    parts = constant(0, output.dtype), extents, indices, value, True, len(extents)
    return InPlace(output, *parts, target=growth.memory, origins=node.origins)
