"""What an operator's rule works with: it states conditions through a `Call`, and then defines its results."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from samewise.errors import Unsupported
from samewise.ir import numbers
from samewise.ir.dtypes import BOOL, FLOAT64, INDEX, INT64, DType
from samewise.ir.elements import Tensor, reduce
from samewise.ir.expr import Expr, Shape, Term, axes, dtype_of, highest, lowest, symbol, varies
from samewise.ir.graph import (
    Compute,
    Condition,
    Contraction,
    DataCheck,
    Definition,
    Failure,
    Read,
    Reason,
    Sort,
    Update,
)
from samewise.ir.rewriting import loads, substitute, walk
from samewise.ir.scalars import all_of, cast, equal, not_, select
from samewise.ir.trace import Step, TensorExample
from samewise.operators.builder import Builder
from samewise.operators.summaries import summary_of
from samewise.operators.values import Contents, Storage, Value, as_shape, of_parts, of_tensor, replaced, whole

_MOST_UNROLLED = 1 << 14
_MOST_CHEAP_STEPS = 24
_SLOW = {*numbers.MATH, "reduce"} - {"floor", "ceil", "trunc", "rint", "sqrt", "copysign"}


class RaisedAsTraced(Exception):
    """The check that made the traced operator raise has been reached."""


class Call:
    """One step of a trace, while it is lowered. `name` is the operator's, without namespace or overload."""

    def __init__(self, builder: Builder, step: Step, number: int) -> None:
        self.builder, self.step, self.number = builder, step, number
        self.name = step.operator.split(".")[1] if step.operator.count(".") == 2 else step.operator
        self.origins = (step.origin,)
        # New contents for the arguments that the operator writes without returning them: running statistics.
        self.overwritten: dict[Value, Value] = {}

    @property
    def examples(self) -> list[TensorExample]:
        """The tensors that eager returned."""
        return [result for result in self.step.results if isinstance(result, TensorExample)]

    @property
    def dtype(self) -> DType:
        """The type of eager's first result."""
        dtype = self.examples[0].dtype if self.examples else DType.FLOAT32
        if not isinstance(dtype, DType):
            raise Unsupported(f"tensors of {dtype.name} are not supported")
        return dtype

    def hint(self, term: Term) -> Any:
        """The value in the example. It may guide a choice between programs that are both right, and nothing else."""
        return self.builder.hint(term)

    def require(
        self, condition: Term, message: str, *values: Any, error: type[Exception] = RuntimeError, advice: Term = None
    ) -> None:
        """A precondition on sizes and numbers: where it is false, eager raises `error`.

        `message` follows the operator's name, and has a `{}` for each of `values` (sizes, or tuples of them).
        `advice` implies `condition`, and is what the error asks for.
        """
        if varies(condition):
            self.require_all((), lambda: condition, message, *values, error=error)
        elif self.step.raised:
            if not self.guard(condition):
                raise RaisedAsTraced
        elif condition is not True:
            if not self.hint(condition):
                shown = (self.builder.hint.shape(v) if isinstance(v, tuple) else self.hint(v) for v in values)
                raise Unsupported(
                    f"PyTorch accepts a case that samewise does not: {self.name} {message.format(*shown)}"
                )
            self._establish(condition, Failure.CHECK, error, message, values, advice)

    def require_all(
        self,
        shape: Shape,
        condition: Callable[..., Term],
        message: str,
        *values: Any,
        error: type[Exception] = RuntimeError,
    ) -> None:
        """A precondition on data, for every index of `shape`. The program runs on, so mask what it would spoil."""
        self._test_data(shape, condition, self._reason(Failure.CHECK, error, message, values))

    def assume_all(self, shape: Shape, condition: Callable[..., Term]) -> None:
        """Where this is false of the data, the general program does the call again. It cannot be used there."""
        assert not self.builder.general
        self._test_data(shape, condition, self._reason(Failure.ASSUMPTION))

    def assume(self, condition: Term) -> bool:
        """True if the rule may rely on a condition on sizes. Otherwise it must be right either way."""
        if condition in self.builder.known:
            return True
        if self.builder.general or varies(condition) or not self.hint(condition):
            return False
        self._establish(condition, Failure.ASSUMPTION)
        return True

    def guard(self, condition: Term) -> bool:
        """The condition's value in the example. A call that differs costs a variant, so this is a last resort."""
        held = bool(self.hint(condition))
        self._establish(condition if held else not_(condition), Failure.GUARD)
        return held

    def pin(self, number: Term) -> Any:
        """The value in the example, under a guard."""
        value = self.hint(number)
        self.guard(equal(number, value))
        return value

    def unrolled(self, count: Term) -> int:
        """`pin`, for how often a rule repeats something. A saved file must not be able to ask for any number."""
        if (value := self.pin(count)) > _MOST_UNROLLED:
            raise Unsupported(f"{self.name} would be unrolled {value} times")
        return int(value)

    def compute(self, shape: Iterable[Term], element: Callable[..., Term], dtype: DType | None = None) -> Value:
        """A tensor whose element is `element(*indices)`, cast to `dtype`: by default, that of eager's result."""
        shape, dtype = as_shape(shape), dtype or self.dtype
        body = cast(element(*axes(shape)), dtype)
        if not dtype.is_complex:
            return self._computed(shape, body, dtype)
        result = of_parts(*(self._computed(shape, part, dtype.part) for part in body.args))
        apart = result.storage.contents.element

        def in_pairs(indices: Shape) -> Term:
            """A little arithmetic costs less than two tensors that are written only to be interleaved."""
            if isinstance(indices[-1], int):
                return apart(indices)
            return select(equal(indices[-1], 0), *substitute(body, dict(zip(axes(shape), indices, strict=False))).args)

        if _is_cheap(body):
            result.storage.contents = Contents(in_pairs)
        return result

    def _computed(self, shape: Shape, body: Term, dtype: DType) -> Value:
        node = self.builder.computed.get((shape, body))
        if node is None or node.output.dtype is not dtype:
            output = self.builder.tensor(dtype, shape, lowest(body), highest(body))
            node = self.builder.computed[shape, body] = Compute(output, body, origins=self.origins)
            self.builder.nodes.append(node)
        # An `arange` or a `full` is seen through, so that checks on it can be proved.
        is_stored = isinstance(body, Expr) and (body.reads or any(each.op in _SLOW for each in walk([body], varies)))
        element = node.output.__getitem__ if is_stored else node.at
        return whole(Storage(dtype, shape, Contents(element, node.output)))

    def update(
        self,
        initial: Value,
        extents: Iterable[Term],
        step: Callable[..., tuple[Shape, Term, Term]],
        independent: int = 0,
        is_scan: bool = False,
    ) -> Value:
        """A copy of `initial`, changed for each index of `extents` in row-major order.

        `step(current, *indices)` returns where to write, what, and whether; it may read `current`, the tensor so far.
        Where it does not write, nothing that `what` loads is read. For the last two, see `Update`.
        """
        extents = as_shape(extents)
        starts = initial.parts() if initial.is_complex else [initial]
        outputs = [self.builder.tensor(start.dtype, start.shape) for start in starts]
        current = of_parts(*map(of_tensor, outputs)) if initial.is_complex else of_tensor(*outputs)
        indices, value, condition = step(current, *axes(extents))
        values = cast(value, initial.dtype).args if initial.is_complex else [cast(value, initial.dtype)]
        for start, output, part in zip(starts, outputs, values, strict=True):
            if any(each.detail in outputs and each.detail is not output for each in loads(part)):
                raise Unsupported(f"each step of {self.name} mixes the parts of complex numbers")
            fields = start[axes(start.shape)], extents, tuple(indices), part, condition
            self.define(Update(output, *fields, independent, is_scan, origins=self.origins))
        return current.copy()

    def sort(self, keys: Value, count: Term | None = None) -> Value:
        """The int64 positions that stably sort the last axis of int64 `keys`, or the first `count` of them."""
        shape = keys.shape if count is None else as_shape(replaced(keys.shape, -1, count))
        output = self.builder.tensor(INT64, shape, 0, max(highest(keys.shape[-1]) - 1, 0))
        return self.define(Sort(output, self.tensor_of(keys), origins=self.origins))

    def table(self, array: np.ndarray[Any, Any]) -> Value:
        """A constant of the rule's own."""
        dtype = DType(array.dtype.name)
        return self.builder.constant(array, summary_of(array, dtype), dtype)

    def read(self, element: Term, example: Any, name: str = "count", low: int = 0) -> Term:
        """Makes a number of an element that only running can tell; `example` is its value in the traced run.

        This ends a segment. An integer becomes a size, or with a negative `low` any int64.
        """
        dtype = FLOAT64 if dtype_of(element).is_float else BOOL if dtype_of(element) is BOOL else INDEX
        if not varies(element):
            return cast(element, dtype)
        source = self.tensor_of(self.compute((), lambda: element, INT64 if dtype is INDEX else dtype))
        label = f"{name}{len(self.builder.nodes)}"
        number = symbol(label, dtype, -(2**63), 2**63 - 1) if low < 0 else symbol(label, dtype)
        self.builder.nodes.append(Read(source, number, origins=self.origins))
        self.builder.bind({number: example})
        self.builder.is_cut = True
        return number

    def tensor_of(self, value: Value) -> Tensor:
        """A tensor that holds just the elements of `value`: if they are complex, with a last axis for their parts."""
        value = value.copy().as_real() if value.is_complex else value
        if value.to_storage is not None or value.storage.contents.tensor is None:
            value = self.compute(value.shape, lambda *indices: value[indices], value.dtype)
        assert value.storage.contents.tensor is not None
        return value.storage.contents.tensor

    def define(self, node: Definition) -> Value:
        if objection := self.builder.objection_to(node):
            raise Unsupported(objection)
        self.builder.nodes.append(
            dataclasses.replace(node, step=self.number) if isinstance(node, Contraction) else node
        )
        return of_tensor(node.output)

    def same_size(self, a: Term, b: Term, message: str, error: type[Exception] = RuntimeError) -> Term:
        """Requires two sizes to be equal, and returns the simpler. `message` has a `{}` for each."""
        self.require(equal(a, b), message, a, b, error=error)
        return simpler(a, b)

    def same_shape(self, a: Shape, b: Shape, message: str, error: type[Exception] = RuntimeError) -> Shape:
        """Requires two shapes to be equal, and returns the simpler sizes. `message` has a `{}` for each."""
        self.require(len(a) == len(b) and all_of(*map(equal, a, b)), message, tuple(a), tuple(b), error=error)
        return tuple(map(simpler, a, b))

    def _test_data(self, shape: Shape, condition: Callable[..., Term], reason: Reason) -> None:
        failed = reduce("max", shape, lambda *indices: not_(condition(*indices)))
        if failed is False:
            return
        if self.step.raised:
            raise Unsupported("the model catches an error that depends on the values of a tensor")
        flag = self.builder.tensor(BOOL, ())
        self.builder.nodes.append(Compute(flag, failed, origins=self.origins))
        self.builder.nodes.append(DataCheck(flag, reason, origins=self.origins))

    def _establish(self, condition: Term, failure: Failure, *details: Any) -> None:
        if condition is not True:
            self.builder.establish(Condition(condition, self._reason(failure, *details), origins=self.origins))

    def _reason(
        self,
        failure: Failure,
        error: type[Exception] = RuntimeError,
        message: str = "",
        values: Shape = (),
        advice: Term = None,
    ) -> Reason:
        if self.step.in_script and error is not NotImplementedError:
            error = RuntimeError
        return Reason(failure, self.number, self.step.origin, error.__name__, f"{self.name} {message}", values, advice)


def _is_cheap(body: Term) -> bool:
    steps = [each for each in walk([body], varies) if each.dtype.is_float]
    return len(steps) <= _MOST_CHEAP_STEPS and not any(each.op in _SLOW for each in steps)


def simpler(a: Term, b: Term) -> Term:
    """Of two sizes that are known to be equal, the one to go on with."""
    return min(a, b, key=lambda size: (2 - (size.op == "symbol"), size.serial) if isinstance(size, Expr) else (0, 0))
