"""Loss functions: a value for each element or each sample, and then their mean or their sum."""

from __future__ import annotations

import math
from collections.abc import Callable

from samewise.errors import Unsupported
from samewise.ir.dtypes import BOOL, INDEX, INT64
from samewise.ir.elements import reduce, when
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import (
    absolute,
    all_of,
    any_of,
    call,
    cast,
    equal,
    exp,
    inside,
    log,
    maximum,
    minimum,
    not_,
    select,
    sqrt,
    unequal,
)
from samewise.operators.aten.distances import pairwise_distance
from samewise.operators.aten.normalization import log_softmax
from samewise.operators.aten.reductions import Reduction, square
from samewise.operators.broadcasting import Operand, broadcast_to, elementwise
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value, inserted, removed

NONE, MEAN, SUM = range(3)


def reduced(op: Call, shape: Shape, loss: Callable[..., Term], reduction: int, count: Term = None) -> Value:
    """A mean divides by `count`: by default, the number of losses."""
    if reduction == NONE:
        return op.compute(shape, loss)
    total = reduce("sum", shape, loss)
    divisor = 1 if reduction == SUM else math.prod(shape) if count is None else count
    return op.compute((), lambda: total / cast(divisor, total.dtype))


def _pointwise(op: Call, loss: Callable[..., Term], reduction: int, x: Value, *others: Operand) -> Value:
    if not x.dtype.is_float:
        raise Unsupported(f"{op.name} of integers")
    wide = op.dtype.computed_as
    losses = elementwise(op, loss, x, *others, dtype=wide, result=wide)
    return reduced(op, losses.shape, lambda *i: losses[i], reduction)


def _like(op: Call, operand: Value | None, x: Value) -> Operand:
    """An optional factor that eager multiplies in place, so that it cannot make the loss larger than `x`."""
    return 1.0 if operand is None else broadcast_to(op, operand, x.shape)


@lowers("mse_loss")
def mse_loss(op: Call, x: Value, target: Value, reduction: int = MEAN) -> Value:
    return _pointwise(op, lambda a, b: square(a - b), reduction, x, target)


@lowers("l1_loss")
def l1_loss(op: Call, x: Value, target: Value, reduction: int = MEAN) -> Value:
    return _pointwise(op, lambda a, b: absolute(a - b), reduction, x, target)


@lowers("smooth_l1_loss", "huber_loss")
def smooth_l1_loss(op: Call, x: Value, target: Value, reduction: int = MEAN, bend: Term = 1.0) -> Value:
    def loss(a: Term, b: Term, bend: Term) -> Term:
        gap = absolute(a - b)
        near, far = 0.5 * gap * gap, gap - 0.5 * bend
        return select(gap < bend, near, bend * far) if op.name == "huber_loss" else select(gap < bend, near / bend, far)

    return _pointwise(op, loss, reduction, x, target, op.pin(bend))


def _require_shape_of(op: Call, x: Value, target: Value) -> None:
    if not op.guard(x.rank == target.rank and all_of(*map(equal, x.shape, target.shape))):
        raise Unsupported(f"{op.name} of an input and a target that differ in shape")


@lowers("binary_cross_entropy")
def binary_cross_entropy(
    op: Call, x: Value, target: Value, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    _require_shape_of(op, x, target)

    def are_probabilities(*i: Term) -> Term:
        return all_of(*(all_of(each.read(i) >= 0, each.read(i) <= 1) for each in (x, target)))

    def loss(p: Term, t: Term, w: Term) -> Term:
        return ((t - 1.0) * maximum(call("log1p", -p), -100.0) - t * maximum(log(p), -100.0)) * w

    op.require_all(x.shape, are_probabilities, "needs every element of its input and target to be between 0 and 1")
    return _pointwise(op, loss, reduction, x, target, _like(op, weight, x))


@lowers("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    op: Call, x: Value, target: Value, weight: Value | None = None, positive: Value | None = None, reduction: int = MEAN
) -> Value:
    _require_shape_of(op, x, target)

    def loss(a: Term, t: Term, w: Term, p: Term) -> Term:
        log_sigmoid = minimum(a, 0.0) - call("log1p", exp(-absolute(a)))
        return ((1.0 - t) * a - (log_sigmoid if positive is None else log_sigmoid * ((p - 1.0) * t + 1.0))) * w

    return _pointwise(op, loss, reduction, x, target, _like(op, weight, x), _like(op, positive, x))


@lowers("kl_div")
def kl_div(op: Call, x: Value, target: Value, reduction: int = MEAN, *, log_target: bool = False) -> Value:
    def loss(a: Term, t: Term) -> Term:
        return exp(t) * (t - a) if log_target else select(equal(t, 0), 0.0, t * log(t)) - t * a

    return _pointwise(op, loss, reduction, x, target)


@lowers("poisson_nll_loss")
def poisson_nll_loss(op: Call, x: Value, target: Value, is_log: bool, full: bool, eps: Term, reduction: int) -> Value:
    def loss(a: Term, t: Term, eps: Term) -> Term:
        plain = exp(a) - t * a if is_log else a - t * log(a + eps)
        return plain + select(t <= 1, 0.0, t * log(t) - t + 0.5 * log(math.tau * t)) if full else plain

    return _pointwise(op, loss, reduction, x, target, eps)


@lowers("soft_margin_loss")
def soft_margin_loss(op: Call, x: Value, target: Value, reduction: int = MEAN) -> Value:
    def loss(a: Term, t: Term) -> Term:
        return call("log1p", cast(cast(exp(-a * t), x.dtype), a.dtype))

    return _pointwise(op, loss, reduction, x, _like(op, target, x))


@lowers("margin_ranking_loss")
def margin_ranking_loss(op: Call, a: Value, b: Value, target: Value, margin: Term, reduction: int) -> Value:
    return _pointwise(op, lambda p, q, t, m: maximum(-t * (p - q) + m, 0.0), reduction, a, b, target, margin)


@lowers("hinge_embedding_loss")
def hinge_embedding_loss(op: Call, x: Value, target: Value, margin: Term, reduction: int) -> Value:
    def loss(a: Term, t: Term, m: Term) -> Term:
        return select(equal(t, 1), 0.0, maximum(m - a, 0.0)) + select(equal(t, -1), 0.0, a)

    return _pointwise(op, loss, reduction, x, target, margin)


@lowers("cosine_embedding_loss")
def cosine_embedding_loss(op: Call, a: Value, b: Value, target: Value, margin: Term, reduction: int) -> Value:
    if not (a.dtype.is_float and b.dtype.is_float):
        raise Unsupported(f"{op.name} of integers")
    wide = op.dtype.computed_as

    def dot(p: Value, q: Value) -> Value:
        products = elementwise(op, lambda u, v: u * v, p, q, dtype=wide, result=wide)
        lanes = Reduction(products.shape, -1)
        return lanes.compute(op, lambda at: lanes.of("sum", at, products.read), wide)

    def loss(ab: Term, aa: Term, bb: Term, t: Term, m: Term) -> Term:
        eps = cast(cast(1e-12, op.dtype), wide)
        cosine = ab / sqrt((aa + eps) * (bb + eps))
        return select(equal(t, 1), 1.0 - cosine, select(equal(t, -1), maximum(cosine - m, 0.0), 0.0))

    return _pointwise(op, loss, reduction, dot(a, b), dot(a, a), dot(b, b), target, margin)


@lowers("triplet_margin_loss")
def triplet_margin_loss(
    op: Call, anchor: Value, near: Value, far: Value, margin: Term, order: Term, eps: Term, swap: bool, reduction: int
) -> Value:
    pairs = [(anchor, near), (anchor, far), (near, far) if swap else (anchor, far)]
    distances = [pairwise_distance(op, a, b, order, eps) for a, b in pairs[: 3 if swap else 2]]

    def loss(positive: Term, m: Term, *negatives: Term) -> Term:
        return maximum(m + positive - (minimum(*negatives) if swap else negatives[0]), 0.0)

    return _pointwise(op, loss, reduction, distances[0], margin, *distances[1:])


class _Classes:
    """Scores that have an axis of classes, and an optional weight for each class."""

    def __init__(self, op: Call, scores: Value, weight: Value | None) -> None:
        self.scores, self.weights, self.axis = scores, weight, min(scores.rank - 1, 1)
        self.count, self.samples = scores.shape[self.axis], removed(scores.shape, self.axis)
        self.dtype = op.dtype.computed_as
        if weight is not None:
            op.same_shape(weight.shape, (self.count,), "has weights of shape {}, and the classes have shape {}")

    def weight(self, label: Term) -> Term:
        return cast(1, self.dtype) if self.weights is None else self.weights.read((label,), self.dtype)

    def score(self, sample: Shape, label: Term) -> Term:
        return self.scores.read(inserted(sample, self.axis, label), self.dtype)

    def loss(self, sample: Shape, label: Term) -> Term:
        return -self.score(sample, label) * self.weight(label)


@lowers("nll_loss", "nll_loss2d", "nll_loss_nd")
def nll_loss(
    op: Call, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Term, smoothing: float = 0.0
) -> Value:
    if x.rank == 1 and target.rank == 1:
        op.same_size(target.shape[0], 1, "got {} targets for {} sample", ValueError)
        target = target.selected(0, 0)
    elif x.rank > 1:
        error = ValueError if op.name in ("nll_loss_nd", "cross_entropy_loss") else RuntimeError
        op.same_size(x.shape[0], target.shape[0], "got a batch of {} inputs and one of {} targets", error)
        op.same_shape(x.shape[2:], target.shape[1:], "got inputs over shape {} and targets over shape {}")
    classes = _Classes(op, x, weight)
    if x.rank == 3 or x.rank > 4:
        # Eager folds the other axes into two, which it makes empty if the input is.
        op.require(any_of(classes.count > 0, target.is_empty), "has targets of shape {}, and no classes", target.shape)

    def label(i: Shape) -> Term:
        return target.read(i, INDEX)

    def is_ignored(i: Shape) -> Term:
        return equal(target.read(i, INT64), cast(ignored, INT64))

    def counts(i: Shape) -> Term:
        return all_of(not_(is_ignored(i)), inside(label(i), classes.count))

    def loss(*i: Term) -> Term:
        own = classes.loss(i, label(i))
        if smoothing > 0:
            spread = reduce("sum", (classes.count,), lambda k: classes.loss(i, k))
            own = (1 - smoothing) * own + spread * (smoothing / cast(classes.count, classes.dtype))
        return when(counts(i), own, 0.0)

    message = "has a target outside its {} classes"
    op.require_all(target.shape, lambda *i: any_of(is_ignored(i), counts(i)), message, classes.count, error=IndexError)
    total_weight = reduce("sum", target.shape, lambda *i: when(counts(i), classes.weight(label(i)), 0.0))
    return reduced(op, target.shape, loss, reduction, total_weight)


@lowers("cross_entropy_loss")
def cross_entropy(
    op: Call, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Term, smoothing: Term
) -> Value:
    scores, smoothing = log_softmax(op, x, min(x.rank - 1, 1)), op.pin(smoothing)
    if not target.dtype.is_float:
        if target.rank == x.rank:
            op.require(unequal(x.numel, target.numel), "takes a target in the shape of its input for probabilities")
        return nll_loss(op, scores, target, weight, reduction, ignored, smoothing)
    # A target of another shape is taken for labels, and so meets their first check.
    first = (
        equal(x.shape[0], target.shape[0]) if x.rank > 1 else any_of(*(equal(target.numel, n) for n in (1, x.numel)))
    )
    op.require(first, "got an input of shape {} and a target of shape {}", x.shape, target.shape, error=ValueError)
    op.same_shape(x.shape, target.shape, "got an input of shape {} and probabilities of shape {}")
    classes = _Classes(op, scores, weight)

    def term(i: Shape, k: Term) -> Term:
        share = target.read(inserted(i, classes.axis, k), classes.dtype)
        if smoothing > 0:
            share = share * (1 - smoothing) + smoothing / cast(classes.count, classes.dtype)
        return classes.loss(i, k) * share

    count = select(classes.count > 0, math.prod(classes.samples), 0)
    return reduced(
        op, classes.samples, lambda *i: reduce("sum", (classes.count,), lambda k: term(i, k)), reduction, count
    )


def _as_batch(op: Call, x: Value) -> Value:
    """A row of scores for each sample."""
    op.require(x.shape[-1] > 0 if x.rank else True, "needs at least one class, not shape {}", x.shape)
    return x.reshaped(((1, 1, *x.shape))[-2:])


@lowers("multi_margin_loss")
def multi_margin_loss(
    op: Call, x: Value, target: Value, power: Term, margin: Term, weight: Value | None, reduction: int
) -> Value:
    scores, labels = _as_batch(op, x), target.reshaped((target.numel,))
    op.same_size(labels.numel, scores.shape[0], "got {} targets for {} samples")
    classes, squared = _Classes(op, scores, weight), op.pin(power) == 2

    def is_valid(n: Term) -> Term:
        return inside(labels.read((n,), INDEX), classes.count)

    def loss(n: Term = 0) -> Term:
        label = labels.read((n,), INDEX)

        def term(k: Term) -> Term:
            gap = cast(margin, classes.dtype) - classes.score((n,), label) + classes.score((n,), k)
            return select(
                all_of(gap > 0, unequal(k, label)), (square(gap) if squared else gap) * classes.weight(label), 0.0
            )

        return when(is_valid(n), reduce("sum", (classes.count,), term), 0.0) / cast(classes.count, classes.dtype)

    op.require_all(labels.shape, is_valid, "has a target outside its {} classes", classes.count)
    return reduced(op, target.shape, loss, reduction)


@lowers("multilabel_margin_loss")
def multilabel_margin_loss(op: Call, x: Value, target: Value, reduction: int = MEAN) -> Value:
    scores, labels = _as_batch(op, x), target.reshaped((1, 1, *target.shape)[-2:])
    op.same_shape(scores.shape, labels.shape, "got an input of shape {} and a target of shape {}")
    width, dtype = scores.shape[1], x.dtype.computed_as
    message = "has a target outside its {} classes"
    op.require_all(labels.shape, lambda *i: inside(labels.read(i, INDEX) + 1, width + 1), message, width)

    def length(n: Term) -> Term:
        """The labels of a sample end at the first -1."""
        return reduce("min", (width,), lambda k: cast(select(labels[n, k] < 0, k, width), INT64))

    lengths = op.compute(scores.shape[:1], length, INT64)

    def is_listed(n: Term, k: Term) -> Term:
        return all_of(k < lengths.read((n,), INDEX), inside(labels.read((n, k), INDEX), width))

    def is_other(n: Term, other: Term) -> Term:
        return not_(
            reduce("max", (width,), lambda k: all_of(is_listed(n, k), equal(labels.read((n, k), INDEX), other)))
        )

    others = op.compute(scores.shape, is_other, BOOL)

    def loss(n: Term = 0) -> Term:
        def term(k: Term, other: Term) -> Term:
            gap = (
                1.0 - when(is_listed(n, k), scores.read((n, labels.read((n, k), INDEX))), 0.0) + scores.read((n, other))
            )
            return select(all_of(is_listed(n, k), others[n, other], gap > 0), gap, 0.0)

        return reduce("sum", (width, width), term) / cast(width, dtype)

    return reduced(op, x.shape[:-1], loss, reduction)
