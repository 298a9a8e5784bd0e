"""What the choices of all tuned kernels share: epilogues, packed operands and the shape of a tile."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samewise.codegen.targets import Target
from samewise.errors import Origin
from samewise.ir.dtypes import FLOAT32, DType
from samewise.ir.elements import Tensor, load
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, axes
from samewise.ir.graph import Compute, Contraction, Definition, Graph, Node
from samewise.ir.rewriting import replace_loads, substitute
from samewise.ir.tiled import SUM, Tile
from samewise.passes.constants import constant_tensors

# A second shape of tile takes time to compile, and must gain this much.
_SECOND_TILE = 1.03


@dataclass(frozen=True)
class Epilogue:
    """The `Compute` that alone reads the result of `core`, if there is one."""

    core: Definition
    reader: Compute | None

    @property
    def output(self) -> Tensor:
        return (self.reader or self.core).output

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(self.core.origins + (self.reader.origins if self.reader else ())))

    def at(self, indices: Shape) -> tuple[Tensor, Term, Shape]:
        """The output, the formula and the place of the store, for one element of the core's result."""
        if self.reader is None:
            return self.output, SUM, indices
        source = self.core.output
        use = next(each for each in self.reader.loads if each.detail is source)
        values = dict(zip(use.args[1:], indices, strict=True))
        formula = replace_loads(self.reader.body, lambda t, at, mask: SUM if t is source else load(t, at, mask))
        return self.output, substitute(formula, values), tuple(substitute(v, values) for v in axes(self.output.shape))


class Scheduler:
    """The graph so far."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.target, self.hint = target, Evaluator(graph.example)
        self.constants = constant_tensors(graph)
        self.arrays = dict(graph.constants)
        self.orders = dict(graph.orders)
        self.nodes: list[Node] = []
        self._computed: dict[tuple[Any, ...], Tensor] = {}

    def compute(
        self,
        source: Node,
        shape: Sequence[Term],
        element: Callable[..., Term],
        order: tuple[int, ...] | None = None,
        dtype: DType = FLOAT32,
    ) -> Tensor:
        body = element(*axes(tuple(shape)))
        key = (tuple(shape), body, order)
        if key not in self._computed:
            tensor = self._computed[key] = Tensor(
                f"{source.outputs[0].name}.{len(self._computed)}", dtype, tuple(shape)
            )
            self.nodes.append(Compute(tensor, body, origins=source.origins))
            if order is not None:
                self.orders[tensor] = order
        return self._computed[key]

    def table(self, array: np.ndarray[Any, Any]) -> Tensor:
        key = (array.shape, array.tobytes())
        if key not in self._computed:
            self._computed[key] = Tensor(f"table{len(self._computed)}", DType(array.dtype.name), array.shape)
            self.arrays[self._computed[key]] = array
        return self._computed[key]

    def stored(self, source: Node, formula: Term, variables: Sequence[Term]) -> Term:
        """A load of `formula`, computed beforehand with its axes in the order of `variables`."""
        own = [each for each in variables if isinstance(each, Expr)]
        tensor = self.compute(
            source, [v.extent for v in own], lambda *i: substitute(formula, dict(zip(own, i, strict=True)))
        )
        return tensor[tuple(own)]

    def plainly(self, epilogue: Epilogue, element: Callable[..., Term]) -> None:
        """Computes the core's result by a formula, in the kernel of any other."""
        if epilogue.reader is None:
            body = element(*axes(epilogue.output.shape))
        else:
            source = epilogue.core.output
            body = replace_loads(epilogue.reader.body, lambda t, i, m: element(*i) if t is source else load(t, i, m))
        self.nodes.append(Compute(epilogue.output, body, origins=epilogue.origins))

    def panel_dtype(self, node: Contraction, weights: Sequence[Tensor]) -> DType:
        """Weights of 16 bits stay at that width, and are widened as they are loaded."""
        return node.precision if node.precision.is_half and self.constants.issuperset(weights) else FLOAT32

    def likely(self, *extents: Term) -> int:
        return math.prod(max(int(self.hint(extent)), 1) for extent in extents)

    def tile(self, columns: Term, is_ragged: bool = False) -> Tile:
        """The tile that takes the fewest cycles for each row, counting the columns that pad the last panel.

        A kernel that `is_ragged` can have code of its own for a narrower last panel.
        """
        target, lanes = self.target, self.target.lanes
        needed = max(self.likely(columns), 1 if isinstance(columns, int) else 32)

        def panel_cycles(rows: int, width: int) -> float:
            products, loaded = rows * width / lanes, rows + -(-width // lanes)
            # Two products start each cycle and take four; loads run beside them, but are not quite free.
            return (max(products, 8, loaded) + 0.25 * loaded + 1) / rows

        def cycles(tile: Tile) -> float:
            width = tile.vectors * lanes
            whole = (needed - 1) // width
            total = whole * panel_cycles(tile.rows, width) + panel_cycles(tile.rows, tile.last_columns or width)
            return total * (_SECOND_TILE if whole and tile.last_columns else 1)

        # The sums, one row of the panel and one broadcast must fit the registers. Each row takes a pointer too.
        tiles = [Tile(min(8, (target.registers - vectors - 1) // vectors), vectors) for vectors in range(1, 6)]
        if is_ragged and isinstance(columns, int):
            # Some cores multiply a vector of 512 bits in two halves, so that one half takes half the time.
            step = min(lanes, 8)
            ends = [-(-((needed - 1) % (tile.vectors * lanes) + 1) // step) * step for tile in tiles]
            tiles += [Tile(t.rows, t.vectors, n) for t, n in zip(tiles, ends, strict=True) if n < t.vectors * lanes]
        return min((tile for tile in tiles if tile.rows >= 4), key=cycles)
