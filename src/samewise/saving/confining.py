"""Keeps the program of a file inside its tensors, whatever the file says.

An operator's rule may rely on PyTorch having accepted the operator's constant arguments, and a file can lie about
that. So this does not rely on the rules. It takes a lowered graph, and for each index of each load and store either
proves it in bounds, reduces that to a condition on sizes, or masks the access. For the traces of real models the
first two nearly always succeed, and the kernels are those that ran before saving.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from samewise.codegen.kernel import THREADS
from samewise.errors import LoadError, Origin, located
from samewise.ir import sizes
from samewise.ir.bounds import never_negative
from samewise.ir.byte_filters import ByteFilter
from samewise.ir.checker import check
from samewise.ir.dtypes import FLOAT32, INDEX, INT64
from samewise.ir.elements import Tensor, load
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, dtype_of, highest, lowest, varies
from samewise.ir.fourier import Fourier, FourierTable
from samewise.ir.graph import (
    Attention,
    Compute,
    Concatenation,
    Condition,
    Convolution,
    DataCheck,
    Failure,
    Graph,
    MatMul,
    Node,
    Read,
    Reason,
    Sort,
    TorchCall,
    Update,
)
from samewise.ir.rewriting import replace_loads, walk
from samewise.ir.scalars import all_of, constant, equal, inside, parts_of, select, unequal
from samewise.passes.constants import constant_tensors
from samewise.saving import limits
from samewise.saving.ranges import Ranges

# Kernels compute indices in 64 bits. Sums and products may wrap on the way; the operands of these may not.
_ORDERED = ("floordiv", "mod", "minimum", "maximum", "nonnegative", "zero")
_WORD = 2**62


def confine(graph: Graph) -> Graph:
    """Raises `LoadError` for a graph that no trace of a real model gives."""
    check(graph)
    given = [each for a in graph.arguments for each in (*a.shape, *a.strides, a.offset, a.value)]
    given += [external.tensor.shape[0] for external in graph.externals if external.flat]
    given += [THREADS, *(node.symbol for node in graph.nodes if isinstance(node, Read))]
    named = [each for each in given if isinstance(each, Expr)]
    _expect(len(set(named)) == len(named), "two sizes have one name")
    for external, tensor in graph.writes:
        _expect((tensor.dtype, tensor.shape) == (external.tensor.dtype, external.tensor.shape), "a write does not fit")
    confiner = _Confiner(graph)
    for node in graph.nodes:
        confiner.add(node)
    graph = dataclasses.replace(graph, nodes=tuple(confiner.nodes))
    _limit_constants(graph)
    return graph


def _expect(holds: object, fault: str) -> None:
    if not holds:
        raise LoadError(f"its trace is not valid: {fault}")


def _limit_constants(graph: Graph) -> None:
    """What depends on weights alone is computed while loading, so no caller has asked for that memory."""
    stored = sum(array.itemsize * _elements_stored(array.shape, array.strides) for array in graph.constants.values())
    computed = sum(tensor.size * tensor.dtype.itemsize for tensor in constant_tensors(graph))
    most = limits.CONSTANT_BYTES + limits.CONSTANT_GROWTH * stored
    _expect(computed <= most, f"its constants would take {computed} bytes, and {most} are allowed")


def _elements_stored(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return math.prod(extent for extent, stride in zip(shape, strides, strict=True) if stride)


class _Confiner:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self._general, self._hint = graph.general, Evaluator(graph.example)
        self._known: set[Term] = {True}
        self._ranges = Ranges()
        self._inspected: set[Expr] = set()
        self._origins: tuple[Origin, ...] = ()

    def add(self, node: Node) -> None:
        self._origins = node.origins
        if isinstance(node, TorchCall):
            raise LoadError(located(f"it needs PyTorch for {node.step.operator}: {node.why}", node.step.origin))
        if isinstance(node, Condition):
            self._known.update(parts_of("and", node.holds))
        elif isinstance(node, Read | DataCheck):
            _expect(node.inputs[0].shape == (), "a number is read from a tensor with axes")
        else:
            kinds = Compute | Concatenation | Update | MatMul | Attention | Convolution | Sort | Fourier | FourierTable
            _expect(isinstance(node, kinds | ByteFilter), "an unknown node")
            _expect(len(node.outputs[0].shape) <= limits.RANK, f"a tensor has more than {limits.RANK} axes")
            node = self._confined(node)
            self._ranges.define(node)
        self.nodes.append(node)

    def _confined(self, node: Node) -> Node:
        if isinstance(node, Convolution):
            self._insist(_is_convolution(node), "has a convolution whose shapes do not fit")
            self._require_narrow(*node.padding, *map(math.prod, zip(node.output.shape[2:], node.stride, strict=True)))
        elif isinstance(node, Fourier | FourierTable):
            self._insist(node.fits, "has a Fourier transform whose shapes do not fit")
            self._require_narrow(node.transform.length)
        elif isinstance(node, Sort):
            keys, kept = node.keys.shape, node.output.shape
            fits = node.keys.dtype is INT64 and len(keys) > 0 and keys[:-1] == kept[:-1] and kept[-1] <= keys[-1]
            self._insist(fits, "sorts more elements than there are")
        else:
            self._require_no_wrapping(node)
        if isinstance(node, ByteFilter):
            self._insist(node.fits, "has a filter whose shapes do not fit")
            self._require_narrow(node.length)
        if isinstance(node, Concatenation):
            fits = equal(sizes.running_totals(node.lengths)[-1], node.output.shape[node.axis])
            self._insist(all_of(fits, *(length >= 0 for length in node.lengths)), "joins parts that do not fit")
        if isinstance(node, Update):
            _expect(len(node.indices) == len(node.output.shape), "a store has the wrong number of indices")
            if (missing := self._unproved(node.output.shape, node.indices, node.condition)) is not True:
                node = dataclasses.replace(node, condition=all_of(node.condition, missing))
        if all(self._unproved(each.detail.shape, each.args[1:], each.args[0]) is True for each in node.loads):
            return node
        return node.rewritten(lambda formula: replace_loads(formula, self._safe_load))

    def _safe_load(self, tensor: Tensor, indices: Shape, mask: Term) -> Term:
        missing = self._unproved(tensor.shape, indices, mask)
        # Later indices are proved from the range of the tensor's elements, so the stand-in must lie in it.
        stand_in = constant(tensor.low or 0, tensor.dtype)
        return select(missing, load(tensor, indices, all_of(mask, missing)), stand_in)

    def _unproved(self, shape: Shape, indices: Shape, mask: Term) -> Term:
        """What must be added to `mask` to keep an access in bounds."""
        facts = [each.args[0] for each in parts_of("and", mask) if isinstance(each, Expr) and each.op == "nonnegative"]
        missing = []
        for index, extent in zip(indices, shape, strict=True):
            if isinstance(index, Expr) and index.op == "variable" and index.extent == extent:
                continue
            # The algebra's proofs take it for granted that nothing is divided by zero.
            divisors = all_of(*(unequal(each.args[1], 0) for each in _divisions(index)))
            if not self._rely_on(divisors):
                missing += [divisors, extent > 0]
            if not (self._is_settled(index, facts) and self._is_settled(extent - 1 - index, facts)):
                missing.append(inside(index, extent))
        given = parts_of("and", mask)
        return all_of(*(part for part in parts_of("and", all_of(*missing)) if part not in given))

    def _is_settled(self, goal: Term, facts: list[Expr]) -> bool:
        """Whether `goal` is never negative where none of `facts` is, given conditions that this may add."""
        if goal in facts or never_negative(goal):
            return True
        parts, _ = sizes.terms(goal)
        for fact in facts:
            for term, coefficient in sizes.terms(fact)[0].items():
                times, rest = divmod(parts.get(term, 0), coefficient)
                others = [each for each in facts if each is not fact]
                if varies(term) and times > 0 and not rest and self._is_settled(goal - times * fact, others[:4]):
                    return True
        return self._rely_on(self._ranges.of(goal)[0] >= 0)

    def _rely_on(self, condition: Term) -> bool:
        """A call for which an added condition fails is run by the general program, which has masks instead."""
        if isinstance(condition, bool):
            return condition
        if all(part in self._known for part in parts_of("and", condition)):
            return True
        if self._general or varies(condition) or not self._hint(condition):
            return False
        self._establish(condition, Failure.ASSUMPTION)
        return True

    def _insist(self, condition: Term, fault: str) -> None:
        _expect(condition is not False, f"it {fault}")
        self._establish(condition, Failure.CHECK, "RuntimeError", f"the saved model {fault}")

    def _establish(self, condition: Term, failure: Failure, error: str = "RuntimeError", message: str = "") -> None:
        if not self._known.issuperset(parts := parts_of("and", condition)):
            self._known.update(parts)
            reason = Reason(failure, -1, self._origins[0], error, message)
            self.nodes.append(Condition(condition, reason, origins=self._origins))

    def _require_no_wrapping(self, node: Node) -> None:
        """A tensor that is only a view, or that is fused away, can be far larger than memory."""
        loops = [*node.outputs[0].shape, *getattr(node, "extents", ())]
        if any(highest(extent) > limits.ELEMENTS for extent in loops):
            self._require_narrow(*loops)
        for each in walk(node.formulas, lambda each: varies(each) and each not in self._inspected):
            self._inspected.add(each)
            if each.op == "variable":
                self._require_narrow(each.extent)
            elif each.op in _ORDERED and dtype_of(each.args[0]) is INDEX:
                # An index that comes from data is an int64 already, and is compared as it is used.
                self._require_narrow(*(arg for arg in each.args if not getattr(arg, "reads", False)), most=_WORD)

    def _require_narrow(self, *terms: Term, most: int = limits.ELEMENTS) -> None:
        for term in terms:
            if lowest(term) < -most or highest(term) > most:
                low, high = self._ranges.of(term)
                fits = all_of(low >= -most, high <= most)
                if most == _WORD and not self._hint(fits):
                    fits = all_of(low >= -(2**63), high < 2**63)
                _expect(fits is not False, "an index does not fit in 64 bits")
                self._establish(
                    fits, Failure.CHECK, "MemoryError", "this input needs a tensor that no machine can hold"
                )


def _divisions(index: Term) -> Iterator[Expr]:
    return (each for each in walk([index], varies) if each.op in ("floordiv", "mod") and each.dtype is INDEX)


def _is_convolution(node: Convolution) -> Term:
    source, weight, output = node.input.shape, node.weight.shape, node.output.shape
    numbers = (*weight, *node.stride, *node.dilation, node.groups)
    ranks = {len(source), len(weight), len(output), *(2 + len(n) for n in (node.stride, node.padding, node.dilation))}
    return (
        ranks in ({3}, {4}, {5})
        and {node.input.dtype, node.weight.dtype, node.output.dtype} == {FLOAT32}
        and all(type(number) is int and 0 < number <= limits.CONVOLUTION for number in numbers)
        and weight[0] % node.groups == 0
        and all_of(
            equal(source[0], output[0]),
            equal(source[1], weight[1] * node.groups),
            equal(output[1], weight[0]),
            *(padding >= 0 for padding in node.padding),
        )
    )
