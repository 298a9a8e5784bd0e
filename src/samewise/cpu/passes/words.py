"""What the passes share that prepare words of integers for attention and for depthwise layers."""

from __future__ import annotations

import functools
from collections.abc import Callable

from samewise.codegen.dots import Dot
from samewise.codegen.targets import Target
from samewise.ir.dtypes import INT32
from samewise.ir.expr import Term
from samewise.ir.formats import FORMATS, Rounding
from samewise.ir.scalars import bitwise, call, cast

# There are too few weights in these layers for narrower ones to gain anything.
_FORMATS = FORMATS["int16"], FORMATS["int8"]


def word_dot(target: Target, rounding: Rounding | None) -> Dot | None:
    """None if the layer stays in float32."""
    if rounding is None or rounding.format not in _FORMATS:
        return None
    dot = target.dot_for(rounding.format)
    return None if dot.left.is_float else dot


def tile_dot(target: Target, rounding: Rounding | None) -> Dot | None:
    """The dot of attention in bfloat16, which only AMX makes faster than integers would."""
    form = FORMATS["bfloat16"]
    dot = target.dot_for(form) if rounding is not None and rounding.format == form and target.runs(form) else None
    return dot if dot is not None and dot.rows == target.lanes else None


def word_of(dot: Dot, element: Callable[[int], Term]) -> Term:
    """Rounds each `element` of a word, and joins them."""
    bits = dot.right.bits
    integers = (cast(call("rint", element(k)), INT32) for k in range(dot.products_per_word))
    parts = (bitwise("shift_left", bitwise("and", x, (1 << bits) - 1), k * bits) for k, x in enumerate(integers))
    return functools.reduce(functools.partial(bitwise, "or"), parts)
