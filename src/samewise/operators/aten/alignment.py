"""The CTC loss: the likelihood of a sequence of labels, summed over all its alignments with the frames."""

from __future__ import annotations

import math

import numpy as np

from samewise.errors import Unsupported
from samewise.ir.dtypes import INDEX, INT64
from samewise.ir.elements import reduce, when
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import add, all_of, cast, equal, exp, inside, log, maximum, select, unequal
from samewise.operators.aten.losses import MEAN, reduced
from samewise.operators.aten.scans import last_or_zero, scan
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value


def _log_sum(*terms: Term) -> Term:
    largest = terms[0]
    for term in terms[1:]:
        largest = maximum(largest, term)
    shift = select(equal(largest, -math.inf), 0.0, largest)
    return log(sum((exp(term - shift) for term in terms[1:]), exp(terms[0] - shift))) + shift


def _lengths(op: Call, given: Value | Shape, batch: Term) -> Value:
    if not isinstance(given, Value):
        given = op.table(np.array([op.pin(length) for length in given], np.int64))
    op.same_size(given.numel, batch, "got {} lengths for {} sequences")
    return given.reshaped((given.numel,))


@lowers("ctc_loss")
def ctc_loss(
    op: Call,
    scores: Value,
    targets: Value,
    frames: Value | Shape,
    labels: Value | Shape,
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Value:
    is_batched, dtype = scores.rank == 3, scores.dtype
    scores = scores if is_batched else scores.unsqueezed(1)
    time, batch, classes = scores.shape
    op.require(all_of(time > 0, batch > 0, inside(blank, classes)), "cannot align scores of shape {}", scores.shape)
    frames, labels = _lengths(op, frames, batch), _lengths(op, labels, batch)
    op.require_all(
        (batch,), lambda n: inside(frames.read((n,), INDEX), time + 1), "has a length beyond {} frames", time
    )
    op.require_all((batch,), lambda n: labels[n] >= 0, "has a target of negative length")
    if targets.rank == 1:
        ends = scan(op, (batch,), 0, lambda i: labels.read(i, INT64), add, INT64)
        op.require(
            equal(last_or_zero(ends), cast(targets.numel, INT64)), "has lengths that do not add up to its targets"
        )
        longest = op.read(maximum(reduce("max", (batch,), lambda n: labels.read((n,), INT64)), 0), 1)
    elif targets.rank == 2:
        op.same_size(targets.shape[0], batch, "got {} targets for {} sequences")
        longest = targets.shape[1]
        op.require_all(
            (batch,), lambda n: labels.read((n,), INDEX) <= longest, "has a length beyond {} labels", longest
        )
    else:
        raise Unsupported("the targets of ctc_loss have neither one axis nor two")

    def symbol(n: Term, state: Term) -> Term:
        """The states of a target are its labels, with a blank around each."""
        k, length = state // 2, labels.read((n,), INDEX)
        place = (n, k) if targets.rank == 2 else (ends.read((n,), INDEX) - length + k,)
        is_label = all_of(equal(state % 2, 1), k < length, inside(place[-1], targets.shape[-1]))
        return when(is_label, targets.read(place, INT64), blank)

    symbols = op.compute((batch, 2 * longest + 1), symbol, INT64)
    op.require_all(symbols.shape, lambda *i: inside(symbols.read(i, INDEX), classes), "has a label that is no class")

    def score(t: Term, n: Term, state: Term) -> Term:
        label = symbols.read((n, state), INDEX)
        return when(inside(label, classes), scores[t, n, label], 0.0)

    def advance(paths: Value, t: Term, n: Term, state: Term) -> tuple[Shape, Term, Term]:
        one, two = maximum(state - 1, 0), maximum(state - 2, 0)
        may_skip = all_of(state > 1, unequal(symbols[n, state], symbols[n, two]))
        ways = select(state > 0, paths[t, n, one], -math.inf), select(may_skip, paths[t, n, two], -math.inf)
        is_needed = all_of(t + 1 < frames.read((n,), INDEX), state <= 2 * labels.read((n,), INDEX))
        return (t + 1, n, state), _log_sum(paths[t, n, state], *ways) + score(t + 1, n, state), is_needed

    first = op.compute(symbols.shape, lambda n, s: select(s < 2, score(0, n, s), -math.inf), dtype)
    start = op.compute((time, *symbols.shape), lambda _, n, s: first[n, s], dtype)
    paths = op.update(start, (time - 1, *symbols.shape), advance, independent=2)

    def loss(n: Term = 0) -> Term:
        t, length = frames.read((n,), INDEX) - 1, labels.read((n,), INDEX)
        endings = (2 * length, 2 * length - 1)
        reached = (
            when(all_of(inside(t, time), inside(s, symbols.shape[1])), paths[t, n, s], -math.inf) for s in endings
        )
        own = select(all_of(t < 0, equal(length, 0)), 0.0, -_log_sum(*reached))
        own = select(equal(own, math.inf), 0.0, own) if zero_infinity else own
        return own / cast(maximum(length, 1), dtype) if reduction == MEAN else own

    return reduced(op, (batch,) if is_batched else (), loss, reduction)
