"""Recurrent layers and their cells.

A layer is one product for all the inputs, and then one `Update` over (direction, batch, time, phase, unit). Each phase
takes one gate's product with the hidden state, and combines it with what the phase before it stored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from samewise.errors import Unsupported
from samewise.ir.elements import reduce, when
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import all_of, call, cast, equal, maximum, select
from samewise.operators.aten.activations import logistic
from samewise.operators.aten.products import matrix_product
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value

# The kernel that takes several rows at once reads whole vectors of weights.
_WIDEST_VECTOR = 16


@dataclass(frozen=True)
class _Cell:
    """`gates` has PyTorch's number for the gate of each phase, and `carried` the phase that stores each state.

    `combine(phase, given, recurrent, before, kept)` is what a phase stores. `given` and `recurrent` are the gate's
    products with the input and the hidden state, `before` is from the phase before, and `kept` is the last state's
    value from the step before.
    """

    gates: tuple[int, ...]
    carried: tuple[int, ...]
    combine: Callable[[Term, Term, Term, Term, Term], Term]


def _pick(options: Sequence[Term], which: Term) -> Term:
    chosen = options[-1]
    for k in reversed(range(len(options) - 1)):
        chosen = select(equal(which, k), options[k], chosen)
    return chosen


def _lstm(phase: Term, given: Term, recurrent: Term, before: Term, cell: Term) -> Term:
    gate = logistic(given + recurrent)
    squashed = call("tanh", select(equal(phase, 1), given + recurrent, before))
    return _pick([gate, before * squashed, gate * cell + before, gate * squashed], phase)


def _gru(phase: Term, given: Term, recurrent: Term, before: Term, hidden: Term) -> Term:
    gate = logistic(given + recurrent)
    return _pick([gate, call("tanh", given + before * recurrent), (hidden - before) * gate + before], phase)


_CELLS = {
    "lstm": _Cell((0, 2, 1, 3), (3, 2), _lstm),
    "gru": _Cell((0, 2, 1), (2,), _gru),
    "rnn_tanh": _Cell((0,), (0,), lambda _, given, recurrent, *__: call("tanh", given + recurrent)),
    "rnn_relu": _Cell((0,), (0,), lambda _, given, recurrent, *__: maximum(given + recurrent, 0)),
}


@dataclass(frozen=True)
class _Weights:
    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None


@lowers("lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input")
def layers(
    op: Call,
    x: Value,
    initial: Value | tuple[Value, ...],
    parameters: tuple[Value, ...],
    has_biases: bool,
    count: int,
    dropout: Term,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    if train and count > 1 and op.pin(dropout) != 0:
        raise Unsupported("dropout between recurrent layers is random")
    states, directions = initial if isinstance(initial, tuple) else (initial,), 1 + bidirectional
    each = len(parameters) // (count * directions)
    weights = []
    for start in range(0, len(parameters), each):
        own = parameters[start : start + each]
        weights.append(_Weights(*own) if has_biases else _Weights(own[0], own[1], None, None, *own[2:]))
    x = x if batch_first else x.moved(0, 1)
    op.require(x.shape[1] > 0, "needs a sequence of at least one step")
    finals = []
    for state in states:
        op.same_size(state.shape[0], len(weights), "has initial states for {} layers and directions, not {}")
    for first in range(0, len(weights), directions):
        own_states = [state.sliced(0, first, directions) for state in states]
        x, final = _layer(op, _CELLS[op.name], x, own_states, weights[first : first + directions])
        finals.append(final)

    def stacked(parts: Sequence[Value]) -> Value:
        def element(k: Term, *indices: Term) -> Term:
            return _pick([part[(k % directions, *indices)] for part in parts], k // directions)

        return op.compute((len(weights), *parts[0].shape[1:]), element)

    output = x if batch_first else x.moved(0, 1)
    return [op.compute(output.shape, lambda *indices: output[indices]), *map(stacked, zip(*finals, strict=True))]


@lowers("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")
def one_step(op: Call, x: Value, initial: Value | tuple[Value, ...], *parameters: Value) -> list[Value]:
    states = [state.unsqueezed(0) for state in (initial if isinstance(initial, tuple) else (initial,))]
    _, finals = _layer(op, _CELLS[op.name.removesuffix("_cell")], x.unsqueezed(1), states, [_Weights(*parameters)])
    return [op.compute(final.shape[1:], lambda b, j, final=final: final[0, b, j]) for final in finals]


def _layer(
    op: Call, cell: _Cell, x: Value, initial: Sequence[Value], weights: Sequence[_Weights]
) -> tuple[Value, list[Value]]:
    """`x` and the output are (batch, time, unit); the states are (direction, batch, unit)."""
    (batch, length, _), dtype, directions = x.shape, x.dtype.computed_as, len(weights)
    gates, is_projected = len(cell.gates), weights[0].projection is not None
    # With a projection the hidden state is narrower than the cell.
    units, narrow = op.pin(weights[0].hidden.shape[0]) // gates, op.pin(weights[0].hidden.shape[1])
    _require_fit(op, x, initial, weights, gates * units, (narrow, units))
    carried = (gates, *cell.carried[1:]) if is_projected else cell.carried
    zero = cast(0, dtype)

    def parameter(name: str, direction: Term, phase: Term, unit: Term, *rest: Term) -> Term:
        row, tensors = _pick(cell.gates, phase) * units + unit, [getattr(each, name) for each in weights]
        return _pick([zero if each is None else each.read((row, *rest), dtype) for each in tensors], direction)

    def column(name: str, k: Term, *rest: Term) -> Term:
        return parameter(name, k // (gates * units), k // units % gates, k % units, *rest)

    def recurrent_weight(direction: Term, phase: Term, k: Term, unit: Term) -> Term:
        own = when(k < narrow, parameter("hidden", direction, phase, unit, k), zero)
        projections = [each.projection.read((unit, k), dtype) for each in weights if each.projection is not None]
        if not projections:
            return own
        return select(phase < gates, own, when(unit < narrow, _pick(projections, direction), zero))

    columns, phases = directions * gates * units, gates + is_projected
    joined = op.compute((weights[0].input.shape[1], columns), lambda k, n: column("input", n, k), dtype)
    product = matrix_product(op, x, joined)
    bias = op.compute((columns,), lambda n: column("input_bias", n), dtype)
    given = op.compute(product.shape, lambda b, t, n: product[b, t, n] + bias[n], dtype)
    # An odd number of vectors, or the rows of a block of columns would compete for a few sets of the cache.
    padded = (directions, phases, units, (-(-units // _WIDEST_VECTOR) | 1) * _WIDEST_VECTOR)
    matrices = op.compute(padded, lambda *i: when(i[-1] < units, recurrent_weight(*i), zero), dtype)
    biases = op.compute((directions, phases, units), lambda *i: parameter("hidden_bias", *i), dtype)

    def time_of(direction: Term, step: Term) -> Term:
        return step + direction * (length - 1 - 2 * step)

    def start(direction: Term, b: Term, slot: Term, unit: Term) -> Term:
        value = zero
        for phase, state in zip(carried, initial, strict=True):
            is_there = all_of(equal(slot, phase), unit < state.shape[2])
            value = when(is_there, state.read((direction, b, unit), dtype), value)
        return value

    def advance(
        stored: Value, direction: Term, b: Term, step: Term, phase: Term, unit: Term
    ) -> tuple[Shape, Term, Term]:
        slot, is_gate = (step + 1) * phases + phase, phase < gates
        source = select(is_gate, step * phases + carried[0], slot - 1)
        total = reduce("sum", [units], lambda k: stored[direction, b, source, k] * matrices[direction, phase, k, unit])
        n = (direction * gates + select(is_gate, phase, 0)) * units + unit
        earlier = (stored[direction, b, each, unit] for each in (slot - 1, step * phases + carried[-1]))
        recurrent = total + biases[direction, phase, unit]
        value = cell.combine(phase, given[b, time_of(direction, step), n], recurrent, *earlier)
        return (direction, b, slot, unit), select(is_gate, value, select(unit < narrow, total, zero)), True

    blank = op.compute((directions, batch, (length + 1) * phases, units), start, dtype)
    stored = op.update(blank, (directions, batch, length, phases, units), advance, independent=1)

    def output(b: Term, t: Term, n: Term) -> Term:
        return _pick(
            [stored[d, b, (time_of(d, t) + 1) * phases + carried[0], n % narrow] for d in range(directions)],
            n // narrow,
        )

    finals = [
        stored.selected(2, length * phases + phase).sliced(2, 0, width)
        for phase, width in zip(carried, (narrow, units), strict=False)
    ]
    return op.compute((batch, length, directions * narrow), output, dtype), finals


def _require_fit(
    op: Call, x: Value, initial: Sequence[Value], weights: Sequence[_Weights], rows: int, widths: tuple[int, int]
) -> None:
    message = "has a parameter of shape {} where it needs {}"
    for each in weights:
        op.same_size(x.shape[2], each.input.shape[1], "has an input of width {} and weights for {}")
        op.same_size(each.input.shape[0], rows, "has {} rows of input weights, not {}")
        wanted = [(each.hidden, (rows, widths[0])), (each.projection, widths)]
        for tensor, shape in (*wanted, (each.input_bias, (rows,)), (each.hidden_bias, (rows,))):
            if tensor is not None:
                op.same_shape(tensor.shape, shape, message)
    for state, width in zip(initial, widths, strict=False):
        op.same_shape(state.shape[1:], (x.shape[0], width), "has a state of shape {} where it needs {}")
