"""Turns a write through a view into new contents for its storage, and decides which results share memory."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable

from samewise.errors import Unsupported
from samewise.ir.elements import when
from samewise.ir.expr import Shape, Term
from samewise.ir.layout import channels_last
from samewise.ir.scalars import all_of, any_of, equal, not_, select
from samewise.ir.trace import TensorExample
from samewise.operators.call import Call
from samewise.operators.values import Link, Storage, Value, dense_strides, whole

_ALWAYS_CONTIGUOUS = (
    *("linear", "matmul", "mm", "bmm", "addmm", "embedding", "layer_norm", "softmax"),
    *("masked_fill", "log_sigmoid", "mvlgamma", "special_multigammaln", "renorm", "rrelu"),
)


class Relatives:
    """The values that may share memory, and the last step that uses each."""

    def __init__(self) -> None:
        self._by_root: dict[Storage, list[tuple[Value, int]]] = defaultdict(list)

    def add(self, value: Value, last_use: int) -> None:
        self._by_root[value.root].append((value, last_use))

    def settle_for_write(self, op: Call, target: Value) -> None:
        """Guards each view-or-copy between `target` and a value that could show the write."""
        relatives = self._by_root[target.root]
        relatives[:] = [(value, last_use) for value, last_use in relatives if last_use > op.number]
        for value, _ in relatives:
            settle(op, (link for link in value.links + target.links if (link in value.links) != (link in target.links)))


def settle(op: Call, links: Iterable[Link]) -> None:
    for link in links:
        if op.guard(link.is_view()) != link.was_view:
            raise Unsupported("samewise cannot tell whether a reshaped tensor shares memory with the original")


def as_traced(op: Call, value: Value, example: TensorExample, arguments: list[Value]) -> Value:
    """A rule's result, in a storage of its own unless eager's lay in an argument's."""
    result = _with_traced_memory(op, value, example, arguments)
    if example.shares is None and result.rank > 1 and op.name not in _ALWAYS_CONTIGUOUS:
        ranked = [each for each in arguments if each.rank > 1]
        own = (_keeps_order(op, each) for each in ranked if each.links and value.view_if is None)
        result.storage.doubts = tuple(dict.fromkeys([*(d for each in ranked for d in each.storage.doubts), *own]))
    return result


def _keeps_order(op: Call, value: Value) -> Callable[[], Term]:
    """A result's axes lie as its operands' do, and those of a `reshape` lie otherwise in a view than in a copy."""

    @functools.cache
    def condition() -> Term:
        axes = sorted(range(value.rank), key=lambda axis: (-op.hint(value.strides[axis]), axis))
        if any(value.is_dense(order) is True for order in (None, axes)):
            return True
        pairs = itertools.combinations([(value.shape[axis], value.strides[axis]) for axis in axes], 2)
        return any_of(value.is_empty, all_of(*(any_of(m <= 1, n <= 1, a >= b) for (m, a), (n, b) in pairs)))

    return condition


def settle_strides(op: Call, value: Value) -> None:
    """For an operator that can see strides: guards what their order was taken from."""
    for doubt in value.storage.doubts:
        op.guard(doubt())


def _with_traced_memory(op: Call, value: Value, example: TensorExample, arguments: list[Value]) -> Value:
    if value.view_if is None:
        if example.shares is None:
            return value if value.has_own_strides else value.copy(_memory_order(op, value, example, arguments))
        if not any(value.storage is argument.storage for argument in arguments):
            raise Unsupported(f"{op.name} returns a view that samewise cannot follow")
        return value
    if value.is_conjugate:
        op.guard(value.view_if())  # A view stays lazily conjugated and a copy does not, which some operators refuse.
    result = value.alias() if example.shares else value.copy(_memory_order(op, value, example, []))
    result.root, result.links = value.root, (*value.links, Link(value.view_if, example.shares is not None))
    result.layout = value.layout
    return result


def view_or_copy(view: Value, is_view: Callable[[], Term], order: Iterable[int] | None = None) -> Value:
    """What a rule returns where eager gives `view` if `is_view()`, and otherwise a copy with its axes in `order`."""
    result = view.alias()
    result.view_if = is_view = functools.cache(is_view)

    def layout() -> tuple[Shape, Term]:
        pairs = zip(view.strides, dense_strides(view.shape, order), strict=True)
        return tuple(select(is_view(), shared, own) for shared, own in pairs), select(is_view(), view.offset, 0)

    result.layout = layout
    return result


def write(op: Call, target: Value, source: Value) -> None:
    """`source` has the shape of `target`, and is read before anything is written."""
    storage = target.storage
    if source.dtype is not target.dtype:
        original = source
        source = op.compute(source.shape, lambda *indices: original[indices], target.dtype)
    if target.is_complex:
        source, target = (source.conjugated() if target.is_conjugate else source).copy().as_real(), target.as_real()
    source = source.retyped(storage.dtype)
    if target.to_storage is None:
        resized = source if source.shape == target.shape else source.view(target.shape, tuple)
        storage.contents = resized.copy().storage.contents
        return
    to_storage, from_storage, old = target.to_storage, target.from_storage, whole(storage)
    # The caller's memory can be written in place, which a formula for all of its elements could not.
    if from_storage is None or storage.position is not None:
        apart = 0 if from_storage is None else target.rank
        new = op.update(old, target.shape, lambda _, *indices: (to_storage(indices), source[indices], True), apart)
    else:

        def element(*indices: Term) -> Term:
            held, place = from_storage(indices)
            return when(held, source[place], old[indices])

        new = op.compute(storage.shape, element, storage.dtype)
    storage.contents = new.storage.contents


def require_no_overlap(op: Call, target: Value, operands: Iterable[Value]) -> None:
    """The two kinds of overlap that PyTorch refuses; it is silent about those that are hard to detect."""
    if target.to_storage is not None and target.from_storage is None:
        repeats = any_of(*(all_of(n > 1, equal(s, 0)) for n, s in zip(target.shape, target.strides, strict=True)))
        op.require(not_(repeats), "cannot write to a tensor in which several elements share one place: clone it first")
    others, target = [each.as_real() for each in operands if each is not target], target.as_real()
    for other in others:
        if other.storage is target.storage and (other.to_storage or target.to_storage):
            start, other_start = target.offset, other.offset
            same = other.rank == target.rank and all_of(
                equal(start, other_start), equal(target.numel, other.numel), *map(equal, target.strides, other.strides)
            )
            meet = all_of(start < other_start + other.numel, other_start < start + target.numel)
            partial = all_of(_has_no_gaps(target), _has_no_gaps(other), meet, not_(same))
            op.require(not_(partial), "cannot write to memory that overlaps a part of its input: clone it first")


def _has_no_gaps(value: Value) -> Term:
    pairs = list(zip(value.shape, value.strides, strict=True))
    distinct = all_of(*(any_of(equal(extent, 1), stride > 0) for extent, stride in pairs))
    span = 1 + sum((extent - 1) * stride for extent, stride in pairs)
    return all_of(not_(value.is_empty), distinct, equal(span, value.numel))


def _memory_order(op: Call, value: Value, example: TensorExample, arguments: list[Value]) -> Iterable[int] | None:
    """Eager's order of axes. Where axes of length 1 leave it open, it is the rule's, or else an argument's."""
    rank = len(example.shape)
    if rank < 2:
        return None

    def fits(order: Iterable[int]) -> bool:
        strides = [example.strides[k] for k in order if example.shape[k] > 1]
        return all(outer > inner for outer, inner in itertools.pairwise(strides))

    is_open = min(example.shape) <= 1 and op.name not in _ALWAYS_CONTIGUOUS
    if is_open and value.usual_order and (usual := value.usual_order()) and fits(usual):
        return usual
    exact = sorted(range(rank), key=lambda k: (-example.strides[k], k))
    if fits(range(rank)) and (exact == list(range(rank)) or not fits(exact)):
        return None
    for argument in arguments:
        if argument.rank == rank:
            strides = [op.hint(stride) for stride in argument.strides]
            if fits(order := sorted(range(rank), key=lambda k, strides=strides: -strides[k])):  # type: ignore[misc]
                return order
    return next((order for order in (range(rank), channels_last(rank)) if fits(order)), exact)
