"""Computes what depends on weights alone, by running its kernels once. Packed weights come about this way."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from samewise.calls.arrays import kind_of
from samewise.codegen.kernel import Kernel
from samewise.compiler.segments import Segment
from samewise.cpu import pool
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Definition, Graph, Node
from samewise.system import memory

Array = np.ndarray[Any, Any]


class Store:
    """The folded tensors of a model, by how they were made, so that all its variants share them."""

    def __init__(self) -> None:
        self.arrays: dict[Hashable, Any] = {}
        # An array's address stands for its contents only while it lives.
        self._sources: dict[Hashable, Array] = {}

    def key_of(self, array: Array) -> Hashable:
        if isinstance(array, np.ndarray) and array.nbytes <= 1024:
            return array.dtype.str, array.shape, array.tobytes()
        arrays = kind_of(array)
        key = arrays.address(array), str(array.dtype), tuple(array.shape), arrays.strides(array)
        self._sources.setdefault(key, array)
        return key


Steps = Sequence[tuple[Definition, Sequence[Kernel]]]


def split_constants(graph: Graph, constant: set[Tensor]) -> tuple[list[Definition], list[Node], set[Tensor]]:
    """The nodes to fold, those that run in each call, and the `constant` tensors that the latter read."""
    folded = [node for node in graph.nodes if isinstance(node, Definition) and node.output in constant]
    nodes = [node for node in graph.nodes if not isinstance(node, Definition) or node.output not in constant]
    return folded, nodes, {tensor for node in nodes for tensor in node.inputs if tensor in constant}


def recipes(weights: Mapping[Tensor, Array], steps: Steps, store: Store) -> dict[Tensor, Hashable]:
    """The key in the store of each weight, and of each tensor that the steps make."""
    keys = {tensor: store.key_of(array) for tensor, array in weights.items()}
    for node, kernels in steps:
        recipe = [
            (k.name, *(keys.get(each) if isinstance(each, Tensor) else each for each in k.parameters)) for k in kernels
        ]
        keys[node.output] = hashlib.sha256(repr((node.output.dtype, node.output.shape, recipe)).encode()).digest()
    return keys


def still_needed(
    steps: Steps, wanted: set[Tensor], keys: Mapping[Tensor, Hashable], store: Store
) -> tuple[set[Tensor], Steps]:
    """The tensors on the way to the `wanted` ones that the store lacks, and the steps that make them."""
    missing = {tensor for tensor in wanted if keys[tensor] not in store.arrays}
    needed = []
    for node, kernels in reversed(steps):
        if node.output in missing:
            needed.append((node, kernels))
            missing.update(tensor for tensor in node.inputs if keys[tensor] not in store.arrays)
    return missing, needed[::-1]


def fold(
    weights: Mapping[Tensor, Array],
    steps: Steps,
    wanted: set[Tensor],
    addresses: Mapping[str, int],
    store: Store,
    threads: int,
) -> dict[Tensor, Array]:
    """The `wanted` tensors, in memory of our own: a later change to the model does not reach them."""
    keys = recipes(weights, steps, store)
    missing, needed = still_needed(steps, wanted, keys, store)
    uses = Counter(tensor for node, _ in needed for tensor in node.inputs)
    arrays: dict[Tensor, Array] = {}
    # In the order of use, so that a kernel which fetches past the end of its weights fetches the next kernel's.
    kept = {keys[t]: t for t in (*weights, *(node.outputs[0] for node, _ in steps)) if t in wanted and t in missing}
    homes = dict(zip(kept, _in_one_block(list(kept.values())), strict=True))

    def array_of(tensor: Tensor) -> Array:
        if tensor not in arrays:
            found = store.arrays.get(keys[tensor])
            arrays[tensor] = found if found is not None else np.require(weights[tensor], requirements=["C", "A"])
        return arrays[tensor]

    for node, kernels in needed:
        home = homes.get(keys[node.outputs[0]])
        output = arrays[node.outputs[0]] = home if home is not None else _in_one_block(node.outputs)[0]
        known = {tensor: array_of(tensor) for tensor in node.inputs}
        _run(Segment([], kernels, {**known, node.outputs[0]: output}, set()), addresses, threads)
        for tensor in node.inputs:
            uses[tensor] -= 1
            if not uses[tensor] and tensor not in wanted:
                del arrays[tensor]
    for key, tensor in kept.items():
        if tensor in weights:
            homes[key][...] = weights[tensor]
    store.arrays.update(homes)
    return {tensor: store.arrays[keys[tensor]] for tensor in wanted}


def _in_one_block(tensors: Sequence[Tensor]) -> list[Array]:
    sizes = [math.prod(tensor.fixed_shape) * tensor.dtype.itemsize for tensor in tensors]
    if memory.guards_pages():
        blocks = [memory.allocate_guarded(size) for size in sizes]
    else:
        starts = list(itertools.accumulate((-(-size // memory.LINE) * memory.LINE for size in sizes), initial=0))
        whole = memory.allocate(starts[-1])
        blocks = [whole[start : start + size] for start, size in zip(starts, sizes, strict=False)]
    return [block.view(t.dtype.numpy).reshape(t.fixed_shape) for block, t in zip(blocks, tensors, strict=True)]


def _run(segment: Segment, addresses: Mapping[str, int], threads: int) -> None:
    plan, driver = segment.plan(Evaluator({}), threads, addresses), pool.driver()
    arena = memory.allocate(plan.arena)
    bases = segment.bases(0, arena.ctypes.data, driver.pool(threads) if plan.is_shared else 0)
    driver.run(plan.table, len(plan.kernels), bases)
