"""Packs the weights that one computed index looks up into a single table, so that one gather fetches them all.

Needs a fused graph. An integer takes only the bits that its values need, counted from its own position where that is
fewer, as it is for the children of a tree's nodes. The values that a formula sees do not change.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from samewise.ir.dtypes import BOOL, FLOAT32, INDEX, INT32, INT64
from samewise.ir.elements import Tensor, load
from samewise.ir.expr import Expr, Shape, Term
from samewise.ir.graph import Compute, Graph, Node
from samewise.ir.layout import address
from samewise.ir.rewriting import rebuild, transform
from samewise.ir.scalars import bitcast, bitwise, cast

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class _Field:
    """`bits` bits of a 32-bit word, from `shift` on.

    An integer is stored less `low`, and less its position if `is_relative`.
    """

    word: int
    shift: int
    bits: int
    low: int
    is_relative: bool


def pack_tables(graph: Graph) -> Graph:
    packer = _Packer(dict(graph.constants))
    nodes = tuple(packer.rewritten(node) if isinstance(node, Compute) else node for node in graph.nodes)
    has_packed = len(packer.arrays) > len(graph.constants)
    return dataclasses.replace(graph, nodes=nodes, constants=packer.arrays, has_copied_weights=has_packed)


class _Packer:
    def __init__(self, arrays: dict[Tensor, Array]) -> None:
        self.arrays = arrays
        self._packed: dict[tuple[Tensor, ...], tuple[Tensor, dict[Tensor, _Field]]] = {}

    def rewritten(self, node: Compute) -> Node:
        groups: dict[tuple[Shape, Shape], list[Expr]] = defaultdict(list)
        for each in node.loads:
            table, last = each.detail, each.args[-1]
            # Rows of a table, as in an embedding, are loaded as vectors already.
            if table in self.arrays and isinstance(last, Expr) and last.reads and table.shape and _fits(table):
                groups[table.shape, each.args].append(each)
        company = {
            each: tuple(sorted((other.detail for other in group), key=repr))
            for group in groups.values()
            if len(group) > 1
            for each in group
        }

        def change(part: Expr, operands: Shape) -> Term:
            return self._look_up(part.detail, company[part], operands) if part in company else rebuild(part, operands)

        return node.rewritten(lambda body: transform(body, lambda part: part.reads, change)) if company else node

    def _look_up(self, table: Tensor, tables: tuple[Tensor, ...], operands: Shape) -> Term:
        if tables not in self._packed:
            self._packed[tables] = self._pack(tables)
        packed, fields = self._packed[tables]
        field, position = fields[table], address(table, operands[1:], {})
        if packed.dtype is INT32:
            word = load(packed, (position, 0), operands[0])
        else:
            pair = load(packed, (position, field.word // 2), operands[0])
            word = cast(bitwise("shift_right", pair, 32) if field.word % 2 else pair, INT32)
        if table.dtype is FLOAT32:
            return bitcast(word, FLOAT32)
        stored = bitwise(
            "and", bitwise("shift_right", word, field.shift) if field.shift else word, (1 << field.bits) - 1
        )
        return cast(cast(stored, INDEX) + field.low + (position if field.is_relative else 0), table.dtype)

    def _pack(self, tables: tuple[Tensor, ...]) -> tuple[Tensor, dict[Tensor, _Field]]:
        columns = {table: _column(table, self.arrays[table].reshape(-1)) for table in tables}
        used: list[int] = []
        words: list[Array] = []
        fields = {}
        for table, (values, bits, low, is_relative) in sorted(columns.items(), key=lambda item: -item[1][1]):
            word = next((k for k, taken in enumerate(used) if taken + bits <= 32), len(used))
            if word == len(used):
                used.append(0)
                words.append(np.zeros(table.size, np.uint32))
            words[word] |= values.astype(np.uint32) << np.uint32(used[word])
            fields[table] = _Field(word, used[word], bits, low, is_relative)
            used[word] += bits
        dtype = INT32 if len(words) == 1 else INT64
        padding = [np.zeros_like(words[0])] * (len(words) % 2 if dtype is INT64 else 0)
        array = np.stack([*words, *padding], axis=1).view(dtype.numpy)
        packed = Tensor("+".join(table.name for table in tables), dtype, array.shape)
        self.arrays[packed] = array
        return packed, fields


def _fits(table: Tensor) -> bool:
    if table.dtype.is_float:
        return table.dtype is FLOAT32
    return table.low is not None and table.low >= -(2**30) and table.high < 2**30


def _column(table: Tensor, values: Array) -> tuple[Array, int, int, bool]:
    """What is stored, and its bits, its lowest value and whether it counts from its position."""
    if table.dtype is FLOAT32:
        return np.ascontiguousarray(values).view(np.uint32), 32, 0, False
    plain = values.astype(np.int64)
    relative = plain - np.arange(len(plain))
    is_relative = table.dtype is not BOOL and np.ptp(relative) < np.ptp(plain)
    chosen = relative if is_relative else plain
    return chosen - chosen.min(), max(int(np.ptp(chosen)).bit_length(), 1), int(chosen.min()), bool(is_relative)
