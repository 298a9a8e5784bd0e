"""Puts the formula of a `Compute` in the place of its loads, where that repeats no work.

Needs a pruned graph. Later nodes are settled first, so a value with several uses that end up in one formula is still
computed there, once. Work on weights alone stays apart, to be done while compiling.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from samewise.ir.elements import Tensor, load, masked
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, axes, variables_of
from samewise.ir.graph import Attention, Compute, Concatenation, Graph, MatMul, Node, Update
from samewise.ir.numbers import MATH
from samewise.ir.rewriting import loads, rebuild, reductions, replace_loads, walk
from samewise.passes.constants import constant_tensors

# The operations in one formula. A longer chain saves no traffic worth having, and LLVM's time grows faster than it.
_LARGEST_FORMULA = 400
_LARGEST_FREE_FORMULA = 12
# These are written out in line, and count as many operations.
_LONG_FUNCTIONS, _FUNCTION_SIZE = MATH.keys() - {"floor", "ceil", "trunc", "rint", "sqrt", "copysign"}, 16
_LARGEST_LAYER = 24
_ENDS = ("load", "reduce")


def fuse(graph: Graph, is_shared_by_rows: bool = False) -> Graph:
    """If work `is_shared_by_rows`, a kernel computes an element once for all its passes over a row, as in a norm."""
    hint, constants = Evaluator(graph.example), constant_tensors(graph)
    nodes: dict[int, Node] = dict(enumerate(graph.nodes))
    whole = {*graph.escaping, *(tensor for node in graph.nodes for tensor in node.whole_inputs)}
    whole.update(tensor for node in graph.nodes if isinstance(node, Concatenation) for tensor in node.inputs)
    readers: dict[Tensor, set[int]] = defaultdict(set)
    for position in reversed(range(len(nodes))):
        producer, places = nodes[position], [position]
        if isinstance(producer, Compute) and producer.output not in whole:
            consumers = {k: nodes[k] for k in sorted(readers[producer.output])}
            folded = producer.output in constants and not all(
                constants.issuperset(c.outputs) for c in consumers.values()
            )
            others = list(consumers.values())
            if not folded and (_pays(producer, others, hint) or (is_shared_by_rows and _feeds_rows(producer, others))):
                nodes.update({k: _inlined(producer, consumer) for k, consumer in consumers.items()})
                del nodes[position]
                places = list(consumers)
        for tensor in producer.inputs:
            readers[tensor].update(places)
    return dataclasses.replace(graph, nodes=tuple(map(_finished, nodes.values())))


@dataclass(frozen=True, eq=False)
class _Growing(Compute):
    """A long formula whose settled operations are set aside, so that they are not built again for each new one.

    It is `body`, once the loads of each of `layers` have been replaced by the formulas of the next, and those of the
    last by the `tips`. `settled` counts the operations outside the tips.
    """

    layers: tuple[_Layer, ...]
    tips: tuple[Term, ...]
    settled: int

    FORMULAS = ("tips",)


class _Layer(NamedTuple):
    """`ends` are the outermost loads and reductions of `formulas`."""

    formulas: list[Term]
    ends: tuple[Expr, ...]


def _set_aside(node: Node) -> Node:
    if not isinstance(node, Compute) or (size := _size(*node.formulas)) <= _LARGEST_LAYER:
        return node
    reading = walk(node.formulas, lambda each: each.reads and each.op not in _ENDS)
    operands = [*node.formulas, *(operand for each in reading for operand in each.args)]
    ends = tuple(dict.fromkeys(each for each in operands if isinstance(each, Expr) and each.op in _ENDS))
    if (settled := size - _size(*ends)) <= _LARGEST_LAYER:
        return node
    layers = (*(node.layers if isinstance(node, _Growing) else ()), _Layer(node.formulas, ends))
    return _Growing(node.output, node.body, layers, ends, _settled(node) + settled, origins=node.origins)


def _settled(node: Node) -> int:
    return node.settled if isinstance(node, _Growing) else 0


def _finished(node: Node) -> Node:
    if not isinstance(node, _Growing):
        return node
    formulas = list(node.tips)
    for layer in reversed(node.layers):
        done: dict[Term, Term] = dict(zip(layer.ends, formulas, strict=True))
        for each in walk(layer.formulas, lambda each: each.reads and each.op not in _ENDS):
            done[each] = rebuild(each, tuple(done.get(operand, operand) for operand in each.args))
        formulas = [done.get(formula, formula) for formula in layer.formulas]
    return Compute(node.output, formulas[0], origins=node.origins)


def _inlined(producer: Compute, consumer: Node) -> Node:
    def element(tensor: Tensor, indices: Shape, mask: Term) -> Term:
        return masked(producer.at(indices), mask) if tensor is producer.output else load(tensor, indices, mask)

    origins = tuple(dict.fromkeys(producer.origins + consumer.origins))
    return _set_aside(consumer.rewritten(lambda formula: replace_loads(formula, element), origins=origins))


def _pays(producer: Compute, consumers: list[Node], hint: Evaluator) -> bool:
    body, output = producer.body, producer.output
    if isinstance(body, Expr) and body.op == "load" and body.args[0] is True and len(producer.loads) == 1:
        return True
    is_free = _is_free(producer)
    uses = [(consumer, each) for consumer in consumers for each in consumer.loads if each.detail is output]
    if all(_takes_any_formula(consumer, each, is_free) for consumer, each in uses) and is_free:
        return True
    if len(uses) != 1:
        return not uses
    ((consumer, use),) = uses
    size = _settled(consumer) + _size(body, *consumer.formulas)
    if not _takes_any_formula(consumer, use, is_free) or size > _LARGEST_FORMULA:
        return False
    own = {each for each in axes(output.shape) if isinstance(each, Expr)}
    theirs = _loop_variables(consumer, use)
    if any(not own <= each.variables for each in reductions(body)):
        # Its reductions are hoisted out of some of its axes, and that works only while those stay plain axes.
        plain = [index for index in use.args[1:] if index != 0]
        return (
            use.args[0] is True
            and len(set(plain)) == len(plain)
            and set(plain) == theirs
            and isinstance(consumer, Compute)
            and theirs <= set(axes(consumer.output.shape))
        )
    if not theirs <= use.variables:
        return False
    one_to_one = all(_is_shifted_variable(index) for index in use.args[1:])
    count = math.prod(_likely(each.extent, hint) for each in use.variables)
    # A reduction that is read in windows or at computed places would lose the axis of its vectors or tiles.
    is_in_window = not use.variables <= set(axes(consumer.outputs[0].shape))
    if not one_to_one and any(is_in_window or _is_over_pairs(each) for each in reductions(body)):
        return False
    return one_to_one or count <= 1.3 * math.prod(_likely(extent, hint) for extent in output.shape)


def _is_over_pairs(total: Expr) -> bool:
    """Whether several results share each operand, as in a product. A tile can use that only along plain axes."""
    operands = loads(total)
    return len(operands) > 1 and not any(total.variables <= each.variables for each in operands)


def _feeds_rows(producer: Compute, consumers: list[Node]) -> bool:
    """Whether its one consumer reduces rows of it, and reads it just once in each pass."""
    if len(consumers) != 1 or not isinstance(consumer := consumers[0], Compute) or reductions(producer.body):
        return False
    uses = [each for each in consumer.loads if each.detail is producer.output]
    passes, own = reductions(*consumer.formulas), set(axes(consumer.output.shape)) - {0}

    def is_once_for_each_element(use: Expr) -> bool:
        indices = [index for index in use.args[1:] if index != 0]
        loops = [own, *({*each.variables, *each.detail[1]} for each in passes)]
        return use.args[0] is True and len(indices) == len(use.variables) and set(indices) in loops

    is_small = len(uses) * _size(producer.body) + _settled(consumer) + _size(*consumer.formulas) <= _LARGEST_FORMULA
    return 1 < len(uses) <= len(passes) + 1 and is_small and all(map(is_once_for_each_element, uses))


def _takes_any_formula(consumer: Node, use: Expr, is_free: bool) -> bool:
    if isinstance(consumer, Attention):
        return is_free and use not in loads(consumer.query, consumer.key, consumer.value)
    return not isinstance(consumer, MatMul)


def _loop_variables(consumer: Node, use: Expr) -> set[Expr]:
    """The variables of the loops that the load will sit in."""
    around = [each for each in reductions(*consumer.formulas) if use in loads(each)]
    if around:
        return {v for each in around for v in (*each.variables, *each.detail[1])}
    in_steps = isinstance(consumer, Update) and use not in loads(consumer.initial)
    shape = consumer.extents if isinstance(consumer, Update) and in_steps else consumer.outputs[0].shape
    return {each for each in axes(shape) if isinstance(each, Expr)}


def _is_shifted_variable(index: Term) -> bool:
    moving = list(walk([index], lambda node: bool(node.variables) or node.reads))
    return len(variables_of(index)) <= 1 and all(node.op in ("variable", "sum") for node in moving)


def _is_free(node: Compute) -> bool:
    """Whether computing an element again costs about as much as loading it."""
    steps = list(walk([node.body], lambda each: each.reads))
    return (
        len(node.loads) <= 1
        and _size(node.body) <= _LARGEST_FREE_FORMULA
        and all(
            each.op != "reduce" and (not each.dtype.is_float or each.op in ("load", "cast", "select")) for each in steps
        )
        and (
            bool(steps)
            or all(not each.dtype.is_float or each.op in ("constant", "cast", "select") for each in walk([node.body]))
        )
    )


def _size(*formulas: Term) -> int:
    operations = walk(formulas, lambda node: node.reads or bool(node.variables))
    return sum(_FUNCTION_SIZE if each.op in _LONG_FUNCTIONS else 1 for each in operations)


def _likely(extent: Term, hint: Evaluator) -> int:
    """An example of one pixel must not make a repetition look free."""
    return extent if isinstance(extent, int) else max(int(hint(extent)), 2)
