"""The generator of each kind of node."""

from __future__ import annotations

from samewise.codegen.kernel import Context, Kernel
from samewise.cpu.kernels.attention import attention_kernel
from samewise.cpu.kernels.depthwise import depthwise_kernel
from samewise.cpu.kernels.loops import compute_kernels, update_kernels
from samewise.cpu.kernels.product import product_kernel
from samewise.cpu.kernels.sorting import sort_kernel
from samewise.cpu.kernels.winograd import winograd_kernel
from samewise.ir.graph import Attention, Compute, Node, Sort, Update
from samewise.ir.tiled import Depthwise, Product, Winograd


def kernels_for(node: Node, context: Context) -> list[Kernel]:
    if all(0 in output.shape for output in node.outputs):
        return []
    match node:
        case Compute():
            return compute_kernels(node, context)
        case Update():
            return update_kernels(node, context)
        case Sort():
            return [sort_kernel(node, context)]
        case Product():
            return [product_kernel(node, context)]
        case Depthwise():
            return [depthwise_kernel(node, context)]
        case Winograd():
            return [winograd_kernel(node, context)]
        case Attention():
            return [attention_kernel(node, context)]
    raise AssertionError(f"no kernel for {type(node).__name__}")
