"""The passes for a GPU, in their order."""

from __future__ import annotations

import functools
from collections.abc import Callable

from samewise.gpu.passes.assume_small import assume_small
from samewise.gpu.passes.choose_libraries import choose_libraries
from samewise.gpu.passes.merge_products import merge_products
from samewise.gpu.passes.settle_scatters import settle_scatters
from samewise.gpu.passes.split_reductions import split_reductions
from samewise.gpu.passes.stride_operands import stride_operands
from samewise.ir.graph import Graph
from samewise.passes import run_passes
from samewise.passes.choose_layouts import choose_layouts
from samewise.passes.fuse import fuse
from samewise.passes.prune import prune


def optimise(graph: Graph, inspect: Callable[[str, Graph], None]) -> Graph:
    """`inspect` sees the graph as it came, and after each pass."""
    passes: dict[str, Callable[[Graph], Graph]] = {
        "prune": prune,
        "choose_libraries": choose_libraries,
        "merge_products": merge_products,
        "settle_scatters": settle_scatters,
        "prune_again": prune,
        "fuse": functools.partial(fuse, is_shared_by_rows=True),
        "choose_layouts": choose_layouts,
        "stride_operands": stride_operands,
        "split_reductions": split_reductions,
        "assume_small": assume_small,
    }
    return run_passes(graph, passes, inspect)
