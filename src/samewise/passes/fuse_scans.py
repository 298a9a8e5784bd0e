"""Makes a `Scan` of each `Update` that is one, with the formula that alone reads it as its result.

Needs a fused graph with layouts.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from samewise.ir.elements import Tensor, load
from samewise.ir.expr import axes
from samewise.ir.graph import Compute, Graph, Node, Update
from samewise.ir.rewriting import loads, reductions, replace_loads
from samewise.ir.scans import Scan, operand
from samewise.passes.constants import constant_tensors


def fuse_scans(graph: Graph) -> Graph:
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.inputs:
            readers[tensor].append(node)
    escaping, constants, orders = set(graph.escaping), constant_tensors(graph), dict(graph.orders)
    nodes: list[Node] = []
    # A scan runs in the place of its reader, where all that its result loads is ready.
    waiting: dict[Node, Scan] = {}
    for node in graph.nodes:
        if not isinstance(node, Update) or not _is_plain_scan(node):
            nodes.append(waiting.get(node, node))
            continue
        scan = _as_scan(node)
        if reductions(scan.element):
            # A reduction is faster in a kernel that can choose its own lanes.
            stored = Tensor(f"{node.output.name}.elements", node.output.dtype, node.output.shape)
            nodes.append(Compute(stored, scan.element, origins=node.origins))
            scan = dataclasses.replace(scan, element=stored[axes(stored.shape)])
            if node.output in orders:
                orders[stored] = orders[node.output]
        reader, *others = readers[node.output] or [node]
        is_alone = not others and node.output not in escaping and reader not in waiting
        is_folded = node.output in constants and not constants.issuperset(reader.outputs)
        if is_alone and not is_folded and _is_result(reader, node.output):
            waiting[reader] = _with_result(scan, reader)
        else:
            nodes.append(scan)
    return dataclasses.replace(graph, nodes=tuple(nodes), orders=orders)


def _is_plain_scan(node: Update) -> bool:
    """The steps of a loaded file's scan have masks, where they could not be shown to stay in bounds."""
    return node.is_scan and node.condition is True and all(each.args[0] is True for each in loads(node.value))


def _as_scan(node: Update) -> Scan:
    output, steps = node.output, axes(node.extents)
    axis = next(k for k, index in enumerate(node.indices) if index != steps[k])
    running, following = operand("running", output.dtype), operand("following", output.dtype)
    combined = replace_loads(node.value, lambda _, at, __: following if at[axis] == node.indices[axis] else running)
    return Scan(output, axis, running, following, node.initial, combined, running, origins=node.origins)


def _is_result(node: Node, source: Tensor) -> bool:
    """Whether each element of `node` takes that same element of `source`, and not as an index."""
    if not isinstance(node, Compute) or node.output.shape != source.shape or reductions(node.body):
        return False
    own, uses = source[axes(source.shape)], [each for each in node.loads if each.detail is source]
    return uses == [own] and own not in loads(*(arg for each in node.loads for arg in each.args))


def _with_result(scan: Scan, reader: Node) -> Scan:
    (body,), (output,) = reader.formulas, reader.outputs
    result = replace_loads(body, lambda t, at, mask: scan.running if t is scan.output else load(t, at, mask))
    origins = tuple(dict.fromkeys(scan.origins + reader.origins))
    return dataclasses.replace(scan, output=output, result=result, origins=origins)
