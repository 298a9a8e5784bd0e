"""Views between complex numbers and their parts, and the other operators that only move complex numbers."""

from __future__ import annotations

from samewise.errors import Unsupported
from samewise.ir.dtypes import DType
from samewise.ir.expr import Shape, Term
from samewise.ir.scalars import all_of, any_of, equal, select
from samewise.operators.aliasing import settle_strides
from samewise.operators.aten import views
from samewise.operators.call import Call
from samewise.operators.registry import holds_for_complex, lowers_complex
from samewise.operators.values import Value

_VIEWS = """alias detach lift_fresh permute transpose t unsqueeze squeeze expand select slice narrow split unbind
    diagonal split_with_sizes unfold"""
_OTHER_VIEWS = """resolve_conj resolve_neg positive contiguous view.default view_copy.default _unsafe_view reshape
    view_as reshape_as flatten ravel unflatten swapaxes swapdims numpy_T mT movedim moveaxis atleast_1d atleast_2d
    atleast_3d broadcast_to expand_as broadcast_tensors meshgrid unsafe_split unsafe_split_with_sizes chunk
    unsafe_chunk tensor_split hsplit vsplit dsplit linalg_diagonal"""
_COPIES = """clone to _to_copy type_as copy copy_ fill zero where.self where.ScalarOther where.ScalarSelf where.Scalar
    masked_fill cat concat concatenate stack hstack vstack row_stack dstack column_stack pad constant_pad_nd
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d flip
    flipud fliplr rot90 roll repeat tile diag_embed diag diagflat tril triu im2col col2im pixel_shuffle pixel_unshuffle
    index index_put index_select gather take take_along_dim masked_select repeat_interleave scatter scatter_add
    index_add index_copy index_fill masked_scatter slice_scatter select_scatter diagonal_scatter embedding"""
_NEW = "full zeros ones empty"
holds_for_complex(
    *(name + suffix for name in _VIEWS.split() for suffix in ("", "_copy")),
    *_OTHER_VIEWS.split(),
    *_COPIES.split(),
    *(form.format(name) for name in _NEW.split() for form in ("{}", "{}_like", "new_{}")),
    *("scalar_tensor", "eye"),
)


@lowers_complex("view_as_real", "view_as_real_copy")
def view_as_real(op: Call, z: Value) -> Value:
    """A view that negates is a copy here. That is refused if a write or a result could show it."""
    view = z.as_real()
    if not z.is_conjugate:
        return view

    def is_view() -> Term:
        raise Unsupported("the model depends on the sharing of memory with the parts of a lazy conjugate")

    signed = op.compute(view.shape, lambda *i: select(equal(i[-1], 0), view[i], -view[i]), view.dtype)
    signed.root, signed.links, signed.view_if, signed.layout = z.root, z.links, is_view, view.layout
    return signed


@lowers_complex("real")
def real(op: Call, z: Value) -> Value:
    return z.as_real().selected(z.rank, 0)


@lowers_complex("imag")
def imaginary(op: Call, z: Value) -> Value:
    pairs = view_as_real(op, z)
    part = pairs.selected(z.rank, 1)
    part.view_if = pairs.view_if
    return part


@lowers_complex("view_as_complex", "view_as_complex_copy")
def view_as_complex(op: Call, x: Value) -> Value:
    op.require(equal(x.shape[-1], 2), "needs a last dimension of size 2, not {}", x.shape[-1])
    settle_strides(op, x)
    outer = (any_of(equal(n, 1), equal(stride % 2, 0)) for n, stride in zip(x.shape[:-1], x.strides, strict=False))
    aligned = all_of(equal(x.strides[-1], 1), equal(x.offset % 2, 0), *outer)
    op.require(aligned, "needs a last stride of 1, and an offset and other strides that are even, not {}", x.strides)
    return x.as_complex()


@lowers_complex("view.dtype")
def view_as_type(op: Call, x: Value, dtype: DType) -> Value:
    if x.dtype is dtype:
        return x.alias()
    if x.dtype.part is not dtype.part or x.is_conjugate:
        raise Unsupported(f"{x.dtype} is viewed as {dtype}")
    *outer, width = x.shape
    op.require(equal(x.strides[-1], 1), "needs a last stride of 1 to change the size of the elements")
    if x.is_complex:
        return x.as_real().reshaped((*outer, 2 * width))
    op.require(equal(width % 2, 0), "needs an even last dimension, not {}", width)
    return view_as_complex(op, x.reshaped((*outer, width // 2, 2)))


@lowers_complex("conj", "_conj", "conj_physical", "_conj_physical", "_conj_copy")
def conjugate(op: Call, z: Value) -> Value:
    return z.conjugated().laid_out_like(z)


@lowers_complex("matrix_H", "mH", "adjoint")
def adjoint(op: Call, z: Value) -> Value:
    return views.transpose_matrices(op, z).conjugated()


@lowers_complex("as_strided", "as_strided_copy")
def as_strided(op: Call, z: Value, sizes: Shape, strides: Shape, offset: Term | None = None) -> Value:
    doubled = (*(2 * stride for stride in strides), 1)
    view = views.as_strided(op, z.as_real(), (*sizes, 2), doubled, None if offset is None else 2 * offset).as_complex()
    return view.conjugated() if z.is_conjugate else view
