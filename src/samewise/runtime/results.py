"""The end of a call: what the caller gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from samewise.calls.arrays import NUMPY, Arrays, is_complex, torch_arrays
from samewise.errors import warn_of_rounding
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Alias, Graph
from samewise.ir.trace import Slot
from samewise.runtime.device import Places, Values


def results_of(graph: Graph, leaves: Sequence[Any], values: Values, places: Places, arrays: Arrays) -> list[Any]:
    """They are of the kind of `arrays`, whichever kind or device the program's own are of."""
    value = Evaluator(values)
    for floored, rounded, origin in graph.roundings:
        warn_of_rounding(value.shape(floored), value.shape(rounded), origin, stacklevel=1)
    bases = dict.fromkeys(each.base if isinstance(each, Alias) else each for each in graph.results)
    memory: dict[Any, Any] = {}
    for base in bases:
        if isinstance(base, Tensor):
            memory[base] = (torch_arrays() if base in graph.on_host else arrays).receive(places[base], base.dtype)

    def leaf(position: int) -> Any:
        """A tensor stays on its device."""
        return (arrays.receive if arrays is NUMPY else arrays.adopt)(leaves[position], graph.dtypes[position])

    def result(each: Any) -> Any:
        if isinstance(each, Alias):
            base = memory[each.base] if isinstance(each.base, Tensor) else leaf(each.base)
            return _view(each, base, value, arrays)
        return (
            memory[each] if isinstance(each, Tensor) else leaf(each.number) if isinstance(each, Slot) else value(each)
        )

    return list(map(result, graph.results))


def _view(alias: Alias, base: Any, value: Evaluator, arrays: Arrays) -> Any:
    shape, strides, offset = value.shape(alias.shape), value.shape(alias.strides), value(alias.offset)
    base = arrays.as_real(base) if is_complex(base) else base
    if not alias.dtype.is_complex:
        return arrays.retyped(arrays.view(base, shape, strides, offset), alias.dtype)
    pairs = arrays.view(base, (*shape, 2), (*(2 * stride for stride in strides), 1), 2 * offset)
    return arrays.as_complex(arrays.retyped(pairs, alias.dtype.part), alias.is_conjugate)
