"""Activations. Most run in the epilogue of a convolution or a product, so their formulas are short."""

from __future__ import annotations

import math
from typing import Any

from samewise.errors import Unsupported
from samewise.ir.dtypes import BOOL, FLOAT64, INT64
from samewise.ir.expr import Term
from samewise.ir.scalars import (
    all_of,
    any_of,
    call,
    cast,
    clamp,
    equal,
    exp,
    fma,
    maximum,
    minimum,
    not_,
    select,
    unequal,
)
from samewise.operators.aten.arithmetic import mul
from samewise.operators.aten.casts import LARGEST_FINITE, floating, parameter, pointwise, rounded, scalar
from samewise.operators.call import Call
from samewise.operators.registry import lowers
from samewise.operators.values import Value


def logistic(x: Term) -> Term:
    return 1 / call("one_plus_decay", x)


def log_logistic(x: Term) -> Term:
    return minimum(x, 0) - call("log1p", exp(-abs(x)))


@lowers("relu")
def relu(op: Call, x: Value) -> Value:
    return pointwise(op, lambda p: maximum(0, p), x)


@lowers("hardtanh")
def hardtanh(op: Call, x: Value, low: Term = -1, high: Term = 1) -> Value:
    """Unlike `clamp` it never promotes: for integers, the limits are truncated."""
    if not x.dtype.is_float:
        low, high = scalar(op, low, INT64), scalar(op, high, INT64)
        if not x.dtype.is_signed:
            op.require(all_of(low >= 0, high >= 0), "cannot give an unsigned type a negative limit")
    low, high = (rounded(scalar(op, end, x.dtype), x.dtype) for end in (low, high))
    return pointwise(op, lambda p: clamp(p, low, high), x)


@lowers("relu6")
def relu6(op: Call, x: Value) -> Value:
    return hardtanh(op, x, 0, 6)


@lowers("sigmoid", "special_expit")
def sigmoid(op: Call, x: Value) -> Value:
    return floating(op, logistic, x)


@lowers("silu")
def silu(op: Call, x: Value) -> Value:
    return floating(op, lambda p: p / call("one_plus_decay", p), x)


@lowers("hardsigmoid")
def hardsigmoid(op: Call, x: Value) -> Value:
    return floating(op, lambda p: clamp(p + 3, 0, 6) * (1 / 6), x)


@lowers("hardswish")
def hardswish(op: Call, x: Value) -> Value:
    return floating(op, lambda p: p * clamp(p + 3, 0, 6) * (1 / 6), x)


@lowers("gelu")
def gelu(op: Call, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "none":
        return floating(op, lambda p: p * fma(call("coarse_erf", p * math.sqrt(0.5)), 0.5, 0.5), x)
    # (1 + tanh(y)) / 2 is the logistic function of 2y, which costs one exponential.
    scale = 2 * math.sqrt(2 / math.pi)
    return floating(op, lambda p: p / call("one_plus_decay", p * fma(p * p, 0.044715 * scale, scale)), x)


@lowers("mish")
def mish(op: Call, x: Value) -> Value:
    def element(p: Term) -> Term:
        # tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2), and rounds to 1 long before n overflows.
        e = exp(minimum(p, 40))
        n = e * (e + 2)
        return p * (n / (n + 2))

    return floating(op, element, x)


@lowers("leaky_relu")
def leaky_relu(op: Call, x: Value, negative_slope: Term = 0.01) -> Value:
    slope = parameter(op, negative_slope, x.dtype)
    return floating(op, lambda p: select(p > 0, p, p * slope), x)


@lowers("rrelu")
def rrelu(op: Call, x: Value, lower: Term, upper: Term, training: bool = False, generator: Any = None) -> Value:
    if training:
        raise Unsupported("rrelu draws random numbers in training")
    lower, upper = cast(lower, FLOAT64), cast(upper, FLOAT64)
    op.require(lower <= upper, "needs a lower bound that is at most the upper")
    return leaky_relu(op, x, (lower + upper) / 2)


@lowers("prelu")
def prelu(op: Call, x: Value, weight: Value) -> Value:
    channels, count = x.shape[1] if x.rank > 1 else 1, weight.numel
    op.require(any_of(equal(count, 1), equal(count, channels)), "has {} weights for {} channels", count, channels)
    shape = [count if axis == 1 else 1 for axis in range(x.rank)]
    slopes = weight.view(shape, lambda indices: (indices[1] if x.rank > 1 else 0,) * weight.rank)
    return prelu_kernel(op, x, slopes)


@lowers("_prelu_kernel")
def prelu_kernel(op: Call, x: Value, weight: Value) -> Value:
    return floating(op, lambda p, slope: select(p > 0, p, p * slope), x, weight)


@lowers("elu")
def elu(op: Call, x: Value, alpha: Term = 1, scale: Term = 1, input_scale: Term = 1) -> Value:
    alpha, scale, input_scale = (parameter(op, each, x.dtype) for each in (alpha, scale, input_scale))
    return floating(op, lambda p: select(p < 0, call("expm1", p * input_scale) * (alpha * scale), p * scale), x)


@lowers("selu")
def selu(op: Call, x: Value) -> Value:
    return elu(op, x, 1.6732632423543772, 1.0507009873554805)


@lowers("celu")
def celu(op: Call, x: Value, alpha: Term = 1.0) -> Value:
    alpha = cast(alpha, FLOAT64)
    op.require(unequal(alpha, 0), "ZeroDivisionError: alpha cannot be 0")
    return elu(op, x, alpha, 1, 1 / alpha)


@lowers("softplus")
def softplus(op: Call, x: Value, beta: Term = 1, threshold: Term = 20) -> Value:
    beta, threshold = parameter(op, beta, x.dtype), parameter(op, threshold, x.dtype)
    return floating(op, lambda p: select(p * beta > threshold, p, call("log1p", exp(p * beta)) / beta), x)


@lowers("log_sigmoid")
def log_sigmoid(op: Call, x: Value) -> Value:
    return floating(op, log_logistic, x)


@lowers("threshold")
def threshold(op: Call, x: Value, limit: Term, value: Term) -> Value:
    limit, value = parameter(op, limit, x.dtype), rounded(scalar(op, value, x.dtype), x.dtype)
    return pointwise(op, lambda p: select(p <= limit, value, p), x)


@lowers("hardshrink")
def hardshrink(op: Call, x: Value, lambd: Term = 0.5) -> Value:
    limit = rounded(scalar(op, lambd, x.dtype), x.dtype)
    return floating(op, lambda p: select(abs(p) <= limit, 0, p), x)


@lowers("softshrink")
def softshrink(op: Call, x: Value, lambd: Term = 0.5) -> Value:
    lambd = cast(lambd, FLOAT64)
    op.require(all_of(lambd >= 0, lambd <= LARGEST_FINITE[x.dtype]), f"needs a lambda from 0 to the largest {x.dtype}")
    limit = rounded(scalar(op, lambd, x.dtype), x.dtype)
    return floating(op, lambda p: select(p > limit, p - limit, select(p < -limit, p + limit, p * 0)), x)


@lowers("glu")
def glu(op: Call, x: Value, dim: int = -1) -> Value:
    axis = x.axis(dim)
    op.require(equal(x.shape[axis] % 2, 0), f"cannot halve dimension {axis} of size {{}}", x.shape[axis])
    half = x.shape[axis] // 2
    return floating(
        op, lambda p, gate: p / call("one_plus_decay", gate), x.sliced(axis, 0, half), x.sliced(axis, half, half)
    )


@lowers("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(op: Call, x: Value, p: Term, train: Term) -> Value:
    p = cast(p, FLOAT64)
    op.require(all_of(p >= 0, p <= 1), "needs a probability from 0 to 1")
    if op.guard(any_of(not_(train), equal(p, 0))):
        return x.alias()
    raise Unsupported("dropout draws random numbers in training: call model.eval()")


@lowers("native_dropout_backward")
def apply_dropout_mask(op: Call, x: Value, mask: Value, scale: Term) -> Value:
    return mul(op, mul(op, x, mask), scale)


@lowers("native_dropout")
def native_dropout(op: Call, x: Value, p: Term, train: bool | None) -> tuple[Value, Value]:
    if train is not False:
        raise Unsupported("dropout draws random numbers in training: call model.eval()")
    # The mask of an empty tensor has that tensor's type.
    return x.alias(), op.compute(x.shape, lambda *_: True, x.dtype if op.guard(x.is_empty) else BOOL)
