"""Operators that autocast has no rule for, but whose C++ calls a product that it has one for.

No mode sees those casts. For the common products they are spelt out, and any other such operator runs in PyTorch.
"""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch

from samewise.calls.autocast import Autocast
from samewise.capture import private
from samewise.capture.autocast import UnderAutocast
from samewise.capture.marks import generator_states, set_generator_states
from samewise.capture.recorder import Recorder
from samewise.capture.replay import run_operator
from samewise.capture.schemas import flat, signature_of
from samewise.capture.symbols import example_of, wrap

aten = torch.ops.aten
Tensor = torch.Tensor

_CAST_BY_AUTOCAST = (torch.float32, torch.float16, torch.bfloat16)


def apply_under_autocast(
    recorder: Recorder, state: Autocast, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """`recorder.apply`, for an operator that has reached the dispatch mode while autocast is on."""
    signature = signature_of(operator)
    floats = [x for x in flat([args, list(kwargs.values())]) if isinstance(x, Tensor) and x.dtype in _CAST_BY_AUTOCAST]
    device = floats[0].device.type if floats else "cpu"
    dtype = getattr(state, device, None)
    if floats and dtype and _may_cast_inside(operator, device):
        with private.unobserved():
            products = _Products(recorder, getattr(torch, dtype))
            spelling: Callable[..., Any] = _SPELLINGS.get(signature.name, lambda *_: None)
            if (result := spelling(products, operator, *signature.bind(tuple(args), kwargs))) is not None:
                return result
            if _differs(operator, wrapped := UnderAutocast(operator, device, dtype), args, kwargs):
                operator = wrapped
    return recorder.apply(operator, *args, **kwargs)


@functools.cache
def _may_cast_inside(operator: Any, device: str) -> bool:
    signature = signature_of(operator)
    return (
        signature.name.startswith("aten.")
        and not (torch.Tag.pointwise in operator.tags or operator.is_view or "empty" in signature.family)
        and not any(parameter.is_written for parameter in signature.parameters)
        and signature.family not in private.UPDATES_STATISTICS
        and not private.has_autocast_rule(operator, device)
    )


def _differs(operator: Any, wrapped: UnderAutocast, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether autocast shows in the example's results, or in its error."""

    def plain(value: Any) -> Any:
        return list(map(plain, value)) if isinstance(value, list | tuple) else example_of(value)

    def outcome(function: Any) -> list[Any]:
        try:
            return flat(run_operator(function, plain(args), {name: plain(x) for name, x in kwargs.items()}))
        except Exception as error:
            return [type(error)]
        finally:
            set_generator_states(states)

    def is_same(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return type(a) is type(b) and repr(a) == repr(b)
        return (a.dtype, a.shape) == (b.dtype, b.shape) and bool(((a == b) | ((a != a) & (b != b))).all())

    states = generator_states()
    return not all(map(is_same, outcome(operator), outcome(wrapped)))


class _Products:
    """Each method gives None for a call that it does not spell out."""

    def __init__(self, recorder: Recorder, dtype: torch.dtype) -> None:
        self._recorder, self._dtype = recorder, dtype

    def _cast(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or (self._dtype if x.dtype in _CAST_BY_AUTOCAST else x.dtype)
        return x if x.dtype is dtype else self._recorder.apply(aten.to.dtype, x, dtype)

    def _size(self, x: Tensor, axis: int) -> Any:
        return x.shape[axis] if self._recorder.is_constant_shape(x) else wrap(self._recorder.query("size", x, axis))

    def chain(self, operator: Any, matrices: Sequence[Tensor]) -> Any:
        if len(matrices) < 2 or len({x.dtype for x in matrices}) > 1:
            return None
        return self._recorder.apply(operator, list(map(self._cast, matrices)))

    def power(self, operator: Any, x: Tensor, exponent: Any) -> Any:
        return self._recorder.apply(operator, self._cast(x), exponent) if exponent >= 2 else None

    def inner(self, operator: Any, a: Tensor, b: Tensor) -> Any:
        return self._contraction(operator, a, b, [-1], [-1]) if a.dim() and b.dim() else None

    def tensordot(self, operator: Any, a: Tensor, b: Tensor, left: Sequence[int], right: Sequence[int]) -> Any:
        return self._contraction(operator, a, b, left, right, left, right)

    def _contraction(
        self, operator: Any, a: Tensor, b: Tensor, left: Sequence[int], right: Sequence[int], *rest: Any
    ) -> Any:
        """A result of one element is a dot product, which autocast leaves alone."""
        if a.dtype is not b.dtype:
            return None
        kept = [(x, k) for x, axes in ((a, left), (b, right)) for k in range(x.dim()) if not {k, k - x.dim()} & {*axes}]
        if math.prod(self._size(x, k) for x, k in kept) != 1:
            a, b = self._cast(a), self._cast(b)
        return self._recorder.apply(operator, a, b, *rest)

    def einsum(self, operator: Any, equation: str, tensors: Sequence[Tensor], path: Sequence[int] | None) -> Any:
        """Pair by pair. A pair is a matrix product, and so is cast, only if it sums over an axis that is not 1."""
        if len(tensors) < 2 or (parsed := _parsed(equation, [x.dim() for x in tensors])) is None:
            return None
        inputs, output = parsed
        operands = [self._without_ones(x, labels, output) for x, labels in zip(tensors, inputs, strict=True)]
        steps = iter(path or ())
        while len(operands) > 1:
            first, second = sorted((next(steps, 0), next(steps, 1)))
            (b, right), (a, left) = operands.pop(second), operands.pop(first)
            needed = output + "".join(labels for _, labels in operands)
            (a, left), (b, right) = self._summed(a, left, needed + right), self._summed(b, right, needed + left)
            kept = "".join(x for x in dict.fromkeys(left + right) if x in needed) if operands else output
            dtype = None if set(left).difference(needed) else torch.promote_types(a.dtype, b.dtype)
            pair = self._recorder.apply(operator, f"{left},{right}->{kept}", [self._cast(x, dtype) for x in (a, b)])
            operands.insert(len(operands) if path else 0, (pair, kept))
        return operands[0][0]

    def _without_ones(self, x: Tensor, labels: str, output: str) -> tuple[Tensor, str]:
        ones = {label for k, label in enumerate(labels) if label not in output and self._size(x, k) == 1}
        return self._summed(x, labels, "".join(set(labels) - ones))

    def _summed(self, x: Tensor, labels: str, needed: str) -> tuple[Tensor, str]:
        kept = "".join(label for label in dict.fromkeys(labels) if label in needed)
        return x if kept == labels else self._recorder.apply(aten.einsum.default, f"{labels}->{kept}", [x]), kept


def _parsed(equation: str, ranks: Sequence[int]) -> tuple[list[str], str] | None:
    """The labels of each operand and of the result, with spare letters for an ellipsis. None if it is malformed."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    if not arrow:
        right = "..." + "".join(sorted(x for x in set(left) if x.isalpha() and left.count(x) == 1))
    if len(parts) != len(ranks):
        return None
    covered = [rank - len(part.replace("...", "")) for part, rank in zip(parts, ranks, strict=True)]
    spare = "".join(x for x in string.ascii_letters if x not in equation)[: max(*covered, 0)]
    inputs = [part.replace("...", spare[len(spare) - count :], 1) for part, count in zip(parts, covered, strict=True)]
    output = right.replace("...", spare, 1)
    labels = set("".join(inputs))
    is_valid = list(map(len, inputs)) == list(ranks) and labels <= set(string.ascii_letters)
    return (inputs, output) if is_valid and len(labels.intersection(output)) == len(output) else None


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "aten.einsum.default": _Products.einsum,
    "aten.tensordot.default": _Products.tensordot,
    "aten.inner.default": _Products.inner,
    **dict.fromkeys(("aten.linalg_matrix_power.default", "aten.matrix_power.default"), _Products.power),
    **dict.fromkeys(("aten.linalg_multi_dot.default", "aten.chain_matmul.default"), _Products.chain),
}
