"""Infers which rows of an input a node needs for a band of its own rows.

Here a tensor is a stack of images: its outermost axis in memory counts the images, and the next one their rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from samewise.ir import sizes
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Shape, Term, axes, varies
from samewise.ir.graph import Compute, Node
from samewise.ir.layout import Orders, order_of
from samewise.ir.tiled import Tiled, Window


class Reach(NamedTuple):
    """Row `y` needs `span` rows of the same image from `stride * y + offset`, or the nearest that there are."""

    stride: int
    offset: Term
    span: int


def image_and_row(tensor: Tensor, indices: Shape, orders: Orders) -> Shape:
    """The indices along those two axes. There are fewer if the tensor has."""
    return tuple(indices[axis] for axis in order_of(tensor, orders)[:2])


def goes_by_rows(loops: Sequence[Term], tensor: Tensor, place: Shape, orders: Orders) -> bool:
    """Whether a nest of loops that stores at `place` has one for the images outermost, and then one for the rows."""
    leading = image_and_row(tensor, place, orders)
    is_whole = [getattr(each, "op", "") == "variable" and each.extent for each in leading]
    return tuple(loops[:2]) == leading and is_whole == list(image_and_row(tensor, tensor.shape, orders))


def reach_of(node: Node, source: Tensor, orders: Orders) -> Reach | None:
    """None unless all that the node reads of `source` is such a window."""
    if not isinstance(node, Compute | Tiled) or min(len(source.shape), len(node.output.shape)) < 2:
        return None
    place = node.place if isinstance(node, Tiled) else axes(node.output.shape)
    image, row = image_and_row(node.output, place, orders)
    images, height = image_and_row(source, source.shape, orders)
    reads = [each.args[1:] for each in node.loads if each.detail is source]
    if isinstance(node, Window) and source is node.input:
        reads.append(node.window)
    elif source in node.whole_inputs:
        return None
    found = [image_and_row(source, indices, orders) for indices in reads]
    if not found or not isinstance(image, Expr) or image.extent != images or any(own is not image for own, _ in found):
        return None
    total = _window(found[0][1], row, height)
    for _, index in found[1:]:
        total = _union(total, _window(index, row, height))
    return total


def _window(index: Term, row: Term, height: Term) -> Reach | None:
    while isinstance(index, Expr) and (edge := {"maximum": 0, "minimum": height - 1}.get(index.op)) is not None:
        if len(index.args) != 2 or edge not in index.args:
            return None
        index = index.args[index.args[0] == edge]
    offset: Term
    (parts, offset), stride, span = sizes.terms(index), 0, 1
    for term, scale in parts.items():
        if term is row:
            stride = scale
        elif not varies(term):
            offset += term * scale
        elif term.op == "variable" and isinstance(term.extent, int):
            offset, span = offset + min(scale, 0) * (term.extent - 1), span + abs(scale) * (term.extent - 1)
        else:
            return None
    return Reach(stride, offset, span) if stride > 0 else None


def _union(a: Reach | None, b: Reach | None) -> Reach | None:
    if a is None or b is None or a.stride != b.stride or not isinstance(shift := b.offset - a.offset, int):
        return None
    return Reach(a.stride, a.offset + min(shift, 0), max(a.span, shift + b.span) - min(shift, 0))
