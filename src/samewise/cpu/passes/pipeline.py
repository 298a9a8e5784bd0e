"""The passes, in their order."""

from __future__ import annotations

import functools
from collections.abc import Callable

from samewise.codegen.targets import Target
from samewise.cpu.passes.choose_kernels import choose_kernels
from samewise.cpu.passes.fuse_scales import fuse_scales
from samewise.cpu.passes.settle_formats import settle_formats
from samewise.cpu.passes.split_pools import split_pools
from samewise.ir.graph import Graph
from samewise.passes import run_passes
from samewise.passes.block_reductions import block_reductions
from samewise.passes.choose_layouts import choose_layouts
from samewise.passes.choose_sorts import choose_sorts
from samewise.passes.fuse import fuse
from samewise.passes.fuse_scans import fuse_scans
from samewise.passes.pack_tables import pack_tables
from samewise.passes.prune import prune
from samewise.passes.share_totals import share_totals
from samewise.passes.spare_packing import spare_packing
from samewise.passes.split_totals import split_totals
from samewise.passes.tabulate_positions import tabulate_positions
from samewise.passes.transpose_gathered import transpose_gathered
from samewise.passes.update_in_place import update_in_place


def optimise(graph: Graph, target: Target, inspect: Callable[[str, Graph], None]) -> Graph:
    """`inspect` sees the graph as it came, and after each pass."""
    passes: dict[str, Callable[[Graph], Graph]] = {
        "prune": prune,
        "spare_packing": spare_packing,
        "fuse": fuse,
        "pack_tables": pack_tables,
        "split_totals": split_totals,
        "choose_layouts": choose_layouts,
        "tabulate_positions": tabulate_positions,
        "transpose_gathered": transpose_gathered,
        "choose_sorts": choose_sorts,
        "block_reductions": functools.partial(block_reductions, vector_bits=32 * target.lanes),
        "share_totals": share_totals,
        "split_pools": split_pools,
        "settle_formats": functools.partial(settle_formats, target=target),
        "choose_kernels": functools.partial(choose_kernels, target=target),
        "fuse_scales": fuse_scales,
        "fuse_scans": fuse_scans,
        "prune_again": prune,
        "update_in_place": update_in_place,
    }
    return run_passes(graph, passes, inspect)
