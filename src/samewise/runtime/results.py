"""The end of a call: what the caller gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from samewise.calls.arrays import NUMPY, Arrays, View, is_complex, torch_arrays
from samewise.errors import warn_of_rounding
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Term
from samewise.ir.graph import Alias, Graph
from samewise.ir.rewriting import symbols
from samewise.ir.trace import Slot
from samewise.runtime.device import Device, Places, Values, sizes_key


class _Sized(NamedTuple):
    """What the sizes in `key` settle: the results that are numbers, in their places, and the views of each base."""

    key: tuple[Any, ...] | None
    numbers: list[Any]
    views: list[list[View]]


class Results:
    """Those of one graph. It keeps what it has worked out for the latest sizes."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self._graph = graph
        # For each tensor, or position of a leaf: the results that are just that, and those that are views of it.
        self._uses: dict[Tensor | int, tuple[list[int], list[int]]] = {}
        self._numbers: dict[int, Term] = {}
        self._aliases: dict[int, Alias] = {}
        for k, each in enumerate(graph.results):
            if isinstance(each, Alias):
                self._uses.setdefault(each.base, ([], []))[1].append(k)
                self._aliases[k] = each
            elif isinstance(each, Tensor | Slot):
                self._uses.setdefault(each.number if isinstance(each, Slot) else each, ([], []))[0].append(k)
            else:
                self._numbers[k] = each
        self._retyped = [
            (k, x) for k, x in self._aliases.items() if x.dtype.is_complex or x.dtype is not self._dtype(x)
        ]
        sizes = (term for each in self._aliases.values() for term in (*each.shape, *each.strides, each.offset))
        self._symbols, self._latest = symbols(*sizes, *self._numbers.values()), _Sized(None, [], [])
        # Whether the segments make all their arrays of the kind that the caller wants.
        self._are_fit = not (device.is_gpu or graph.fallbacks)
        self._are_places = self._are_fit and not graph.roundings and all(isinstance(x, Tensor) for x in graph.results)

    def give(self, leaves: Sequence[Any], values: Values, places: Places, arrays: Arrays) -> list[Any]:
        """They are of the kind of `arrays`, whichever kind or device the program's own are of."""
        graph, sized = self._graph, self._latest
        if self._are_places:
            return [places[each] for each in graph.results]  # type: ignore[index]
        for floored, rounded, origin in graph.roundings:
            value = Evaluator(values)
            warn_of_rounding(value.shape(floored), value.shape(rounded), origin, stacklevel=1)
        if (key := sizes_key(values, self._symbols)) != sized.key:
            sized = self._latest = self._sized(key, Evaluator(values))
        results = sized.numbers.copy()
        for (base, (whole, viewing)), views in zip(self._uses.items(), sized.views, strict=True):
            if isinstance(base, int):
                # A tensor stays on its device.
                array = (arrays.receive if arrays is NUMPY else arrays.adopt)(leaves[base], graph.dtypes[base])
            elif self._are_fit:
                array = places[base]
            else:
                array = (torch_arrays() if base in graph.on_host else arrays).receive(places[base], base.dtype)
            for k in whole:
                results[k] = array
            if viewing:
                made = arrays.views(arrays.as_real(array) if is_complex(array) else array, views)
                for k, view in zip(viewing, made, strict=True):
                    results[k] = view
        for k, alias in self._retyped:
            view = arrays.retyped(results[k], alias.dtype.part)
            results[k] = arrays.as_complex(view, alias.is_conjugate) if alias.dtype.is_complex else view
        return results

    def _dtype(self, alias: Alias) -> Any:
        """That of its base."""
        return alias.base.dtype if isinstance(alias.base, Tensor) else self._graph.dtypes[alias.base]

    def _sized(self, key: tuple[Any, ...], value: Evaluator) -> _Sized:
        numbers = [value(self._numbers[k]) if k in self._numbers else None for k in range(len(self._graph.results))]
        views = [[_view(self._aliases[k], value) for k in viewing] for _, viewing in self._uses.values()]
        return _Sized(key, numbers, views)


def _view(alias: Alias, value: Evaluator) -> View:
    """A complex one is a view of floats, with a last axis for its parts."""
    # No element is reached through the stride of a short axis, so it need not make sense.
    shape, strides = value.shape(alias.shape), tuple(max(value(stride), 0) for stride in alias.strides)
    if alias.dtype.is_complex:
        return View((*shape, 2), (*(2 * stride for stride in strides), 1), 2 * value(alias.offset))
    return View(shape, strides, value(alias.offset))
