"""Einstein summation, as a chain of matrix products of two operands each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from samewise.errors import Unsupported
from samewise.ir.dtypes import INT64
from samewise.ir.expr import Term
from samewise.ir.scalars import multiply
from samewise.operators.aten.contractions import contract, narrowed
from samewise.operators.aten.products import rounded
from samewise.operators.aten.reductions import sum_
from samewise.operators.broadcasting import broadcast_shape, broadcast_to
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value


@dataclass(frozen=True)
class _Operand:
    """A tensor with a distinct label for each axis."""

    value: Value
    labels: tuple[str, ...]

    def arranged(self, labels: Sequence[str]) -> Value:
        return self.value.permuted(map(self.labels.index, labels))

    def narrowed(self, op: Call, label: str, other: _Operand) -> _Operand:
        size = other.value.shape[other.labels.index(label)]
        return _Operand(narrowed(op, self.value, self.labels.index(label), size), self.labels)

    def at(self, indices: Mapping[str, Term]) -> Term:
        return self.value.read(indices[label] for label in self.labels)


def _labels(subscripts: str, covered: int) -> tuple[str, ...]:
    """The axes under an ellipsis are numbered from its end, since that is where they line up."""
    before, ellipsis, after = subscripts.partition("...")
    return (*before, *(str(k) for k in reversed(range(covered if ellipsis else 0))), *after)


def _parsed(equation: str, ranks: Sequence[int]) -> tuple[list[tuple[str, ...]], tuple[str, ...]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    covered = [rank - len(part.replace("...", "")) for part, rank in zip(parts, ranks, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(label for label, uses in Counter(left).items() if uses == 1 and label.isalpha()))
    return list(map(_labels, parts, covered)), _labels(right, max(covered))


def _diagonal(op: Call, x: Value, labels: tuple[str, ...]) -> _Operand:
    sizes: dict[str, Term] = {}
    for label, size in zip(labels, x.shape, strict=True):
        sizes[label] = op.same_size(sizes.get(label, size), size, f"repeats {label} for sizes {{}} and {{}}")
    distinct = tuple(sizes)
    return _Operand(x.view(sizes.values(), lambda i: tuple(i[distinct.index(label)] for label in labels)), distinct)


def _summed(op: Call, x: _Operand, needed: Collection[str]) -> _Operand:
    dropped = tuple(k for k, label in enumerate(x.labels) if label not in needed)
    kept = tuple(label for label in x.labels if label in needed)
    return _Operand(sum_(op, x.value, dropped), kept) if dropped else x


def _paired(op: Call, a: _Operand, b: _Operand, needed: set[str], sizes: Mapping[str, Term]) -> _Operand:
    a, b = _summed(op, a, {*needed, *b.labels}), _summed(op, b, {*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    depth = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = (*batch, *rows, *columns)
    if depth:
        left, right = a.arranged(batch + rows + depth), b.arranged(batch + depth + columns)
        return _Operand(contract(op, left, right, len(batch), len(depth)), labels)

    def element(*indices: Term) -> Term:
        named = dict(zip(labels, indices, strict=True))
        return multiply(a.at(named), b.at(named))

    return _Operand(op.compute((sizes[label] for label in labels), element), labels)


def _may_change_shape(x: _Operand) -> bool:
    """If so it is no weight, which would be packed once where it stands."""
    return not all(isinstance(extent, int) for extent in x.value.shape)


@lowers("einsum")
def einsum(op: Call, equation: str, tensors: Sequence[Value], *, path: Sequence[int] | None = None) -> Value:
    inputs, output = _parsed(equation, [x.rank for x in tensors])
    operands = [_diagonal(op, x, labels) for x, labels in zip(tensors, inputs, strict=True)]
    for label in sorted({label for labels in inputs for label in labels}.difference(output)):
        if len(users := [k for k, each in enumerate(operands) if label in each.labels]) == 2:
            a, b = (operands[k] for k in users)
            operands[users[0]], operands[users[1]] = a.narrowed(op, label, b), b.narrowed(op, label, a)
    sizes: dict[str, Term] = {}
    for each in operands:
        for label, size in zip(each.labels, each.value.shape, strict=True):
            (sizes[label],) = broadcast_shape(op, (sizes.get(label, 1),), (size,))
    sums = len(sizes) > len(output)
    if sums and any(x.dtype is not op.dtype or not (x.dtype.part.is_float or x.dtype is INT64) for x in tensors):
        raise Unsupported("the type of this einsum depends on the sizes of its operands")
    if any(x.dtype is not tensors[0].dtype for x in tensors):
        operands = [_Operand(rounded(op, each.value), each.labels) for each in operands]
    operands = [
        _Operand(broadcast_to(op, each.value, tuple(sizes[label] for label in each.labels)), each.labels)
        for each in operands
    ]
    steps = iter(path or ())
    while len(operands) > 1:
        first, second = sorted((next(steps, 0), next(steps, 1)))
        b, a = operands.pop(second), operands.pop(first)
        needed = {*output, *(label for each in operands for label in each.labels)}
        if output and output[-1:] == a.labels[-1:] and output[-1] not in b.labels and _may_change_shape(b):
            # A product's columns lie in a row, so they had better be the result's last axis.
            a, b = b, a
        paired = _paired(op, a, b, needed, sizes)
        operands.insert(len(operands) if path else 0, _Operand(rounded(op, paired.value), paired.labels))
    return _summed(op, operands[0], output).arranged(output)
