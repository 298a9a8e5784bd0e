"""The nodes that only a graph for a GPU has, and the forms of an `Update` that run in parallel."""

from __future__ import annotations

import math
from dataclasses import dataclass

from samewise.ir.byte_filters import ByteFilter
from samewise.ir.dtypes import INDEX
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Term, axes, highest
from samewise.ir.fourier import Fourier, FourierTable
from samewise.ir.graph import MatMul, Node, Update
from samewise.ir.rewriting import loads, reductions

# One thread takes this many steps of a loop in about the time of a launch.
FEW_STEPS = 64
# A recurrence runs in one block, which reads its weights at each step. Past this many, PyTorch's kernels are faster.
_MOST_RECURRENT_WEIGHTS = 1 << 18
_COMMUTATIVE = ("add", "multiply", "minimum", "maximum", "and", "or")


@dataclass(frozen=True, eq=False)
class Gemm(MatMul):
    """A product for cuBLAS, whose factors are of `precision`. The output is too, or else it is float32.

    `bias` has one element for each column.
    """

    bias: Tensor | None = None

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return () if self.bias is None else (self.bias,)


def is_long(reduction: Expr) -> bool:
    """Whether threads should share it."""
    return bool(highest(math.prod(each.extent for each in reduction.detail[1])) > FEW_STEPS)


def steps_of(node: Update) -> list[Expr]:
    return [each for each in axes(node.extents) if isinstance(each, Expr)]


def own_loads(node: Update) -> list[Expr]:
    return [each for each in loads(*node.indices, node.value, node.condition) if each.detail is node.output]


def separate_steps(node: Update) -> list[Expr]:
    """The variables whose values touch different elements, so that their order is free."""
    places = [node.indices, *(each.args[1:] for each in own_loads(node))]
    shared = [place[0] for place in zip(*places, strict=True) if all(index is place[0] for index in place)]
    return [each for each in dict.fromkeys(shared) if each in steps_of(node)]


def goes_by_data(node: Update) -> bool:
    return any(isinstance(index, Expr) and index.reads for index in node.indices)


def is_overwrite(node: Update) -> bool:
    """Whether no step looks at what another has written."""
    return not own_loads(node)


def accumulated(node: Update) -> Expr | None:
    """What each step combines with the element at its place, if it is best done by an atomic operation."""
    value, own = node.value, own_loads(node)
    if own != [node.output[node.indices]] or own[0] in loads(*node.indices, node.condition):
        return None
    if separate_steps(node) and not goes_by_data(node):
        return None
    value = _uncast(value)
    if not isinstance(value, Expr) or value.op not in _COMMUTATIVE or value.dtype is INDEX:
        return None
    others = [each for each in value.args if _uncast(each) is not own[0]]
    return others[0] if len(others) == 1 and own[0] not in loads(others[0]) else None


def _uncast(term: Term) -> Term:
    return term.args[0] if isinstance(term, Expr) and term.op == "cast" else term


def objection_to(node: Node, is_deterministic: bool) -> str | None:
    """Why a node would keep most of a GPU idle, or break PyTorch's promise of repeatable results, if it would."""
    if isinstance(node, Fourier | FourierTable):
        return "samewise has no Fourier transform for the GPU"
    if isinstance(node, ByteFilter):
        return "samewise has no filter of bytes for the GPU"
    if not isinstance(node, Update) or node.is_scan or is_overwrite(node):
        return None
    if accumulated(node) is not None:
        is_unfit = is_deterministic and node.output.dtype.is_float
        return "it would combine floats in any order, and deterministic algorithms are on" if is_unfit else None
    if node.independent:
        weights = (each.detail.size for each in loads(*reductions(node.value)) if each.detail is not node.output)
        is_large = any(isinstance(size, int) and size > _MOST_RECURRENT_WEIGHTS for size in weights)
        return "a recurrent layer this wide has no parallel form on the GPU" if is_large else None
    is_short = highest(math.prod(node.extents)) <= FEW_STEPS
    if separate_steps(node) or is_short or not goes_by_data(node):
        return None
    return "its steps have no parallel form on the GPU"
