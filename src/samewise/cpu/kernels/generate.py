"""The generator of each kind of node."""

from __future__ import annotations

from samewise.codegen.kernel import Context, Kernel
from samewise.codegen.reuse import reusing
from samewise.cpu.kernels.attention import attention_kernel
from samewise.cpu.kernels.blocked import blocked_kernel
from samewise.cpu.kernels.byte_filters import byte_filter_kernel
from samewise.cpu.kernels.decoding import pieces_kernel
from samewise.cpu.kernels.depthwise import depthwise_kernel
from samewise.cpu.kernels.fourier import fourier_kernel
from samewise.cpu.kernels.fourier_tables import fourier_table_kernel
from samewise.cpu.kernels.gemv import with_gemv
from samewise.cpu.kernels.integer_attention import integer_attention_kernel
from samewise.cpu.kernels.integer_depthwise import integer_depthwise_kernel
from samewise.cpu.kernels.integer_product import integer_product_kernel
from samewise.cpu.kernels.loops import compute_kernels, concatenation_kernels, update_kernels
from samewise.cpu.kernels.mixed_attention import mixed_attention_kernel
from samewise.cpu.kernels.mixed_product import mixed_product_kernel
from samewise.cpu.kernels.product import product_kernel
from samewise.cpu.kernels.scans import scan_kernel
from samewise.cpu.kernels.selection import ranked_kernel, shortlist_kernel
from samewise.cpu.kernels.set_bits import set_bits_kernel
from samewise.cpu.kernels.sorting import sort_kernel
from samewise.cpu.kernels.winograd import winograd_kernel
from samewise.ir.blocked import Blocked
from samewise.ir.byte_filters import ByteFilter
from samewise.ir.decoding import AttentionPieces
from samewise.ir.fourier import Fourier, FourierTable
from samewise.ir.graph import Attention, Compute, Concatenation, Node, SetBits, Sort, Update
from samewise.ir.integer_layers import IntegerAttention, IntegerDepthwise
from samewise.ir.mixed import MixedAttention, MixedProduct
from samewise.ir.ranking import Ranked, Shortlist
from samewise.ir.scans import Scan
from samewise.ir.tiled import Depthwise, IntegerProduct, Product, Winograd


def kernels_for(node: Node, context: Context) -> list[Kernel]:
    if any(0 in output.shape for output in node.outputs):
        return []
    # A concatenation is one of a kind, and has too many formulas to be worth comparing.
    return concatenation_kernels(node, context) if isinstance(node, Concatenation) else reusing(_anew, node, context)


def _anew(node: Node, context: Context) -> list[Kernel]:
    match node:
        case Blocked():
            return [blocked_kernel(node, context)]
        case ByteFilter():
            return [byte_filter_kernel(node, context)]
        case Compute():
            return compute_kernels(node, context)
        case SetBits():
            return [set_bits_kernel(node, context)]
        case Update():
            return update_kernels(node, context)
        case Ranked():
            return [ranked_kernel(node, context)]
        case Shortlist():
            return [shortlist_kernel(node, context)]
        case Scan():
            return [scan_kernel(node, context)]
        case Sort():
            return [sort_kernel(node, context)]
        case Fourier():
            return [fourier_kernel(node, context)]
        case FourierTable():
            return [fourier_table_kernel(node, context)]
        case IntegerProduct():
            return with_gemv(node, context, lambda: integer_product_kernel(node, context))
        case MixedProduct():
            return [mixed_product_kernel(node, context)]
        case Product():
            return with_gemv(node, context, lambda: product_kernel(node, context))
        case Depthwise():
            return [depthwise_kernel(node, context)]
        case IntegerDepthwise():
            return [integer_depthwise_kernel(node, context)]
        case Winograd():
            return [winograd_kernel(node, context)]
        case AttentionPieces():
            return [pieces_kernel(node, context)]
        case IntegerAttention():
            return [integer_attention_kernel(node, context)]
        case MixedAttention():
            return [mixed_attention_kernel(node, context)]
        case Attention():
            return [attention_kernel(node, context)]
    raise AssertionError(f"no kernel for {type(node).__name__}")
