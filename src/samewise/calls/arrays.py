"""The caller's tensors: PyTorch's, or NumPy's. PyTorch is used only if the caller has imported it."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from samewise.ir.dtypes import BFLOAT16, INDEX, DType
from samewise.system import memory

_BUILT_IN = {dtype.numpy: dtype for dtype in DType if dtype not in (INDEX, BFLOAT16)}

_word_at, _FIRST_FIELD = ctypes.c_size_t.from_address, object.__basicsize__


@functools.cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """The type of the caller's arrays. Inside, a `DType.numpy` holds bfloat16 as its bits."""
    if dtype is not BFLOAT16:
        return dtype.numpy
    import ml_dtypes  # It can take most of a second, and few programs need it.

    return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]


def dtype_of_numpy(kind: np.dtype[Any]) -> DType | None:
    """The inverse of `numpy_dtype`."""
    return _BUILT_IN.get(kind) or (BFLOAT16 if kind.name == "bfloat16" and kind == numpy_dtype(BFLOAT16) else None)


class View(NamedTuple):
    """Its `offset` is from the start of its base."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Arrays(Protocol):
    """Strides and offsets count elements."""

    def address(self, array: Any) -> int: ...

    def strides(self, array: Any) -> tuple[int, ...]: ...

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any: ...

    def views(self, base: Any, views: Sequence[View]) -> list[Any]: ...

    def retyped(self, array: Any, dtype: DType) -> Any:
        """The same memory as a type of the same width."""

    def as_real(self, array: Any) -> Any:
        """The same memory of complex numbers as floats, with a last axis for their parts."""

    def as_complex(self, array: Any, is_conjugate: bool = False) -> Any:
        """The inverse of `as_real`. NumPy has no view that conjugates, and gives a copy for one."""

    def reordered(self, array: Any, order: tuple[int, ...]) -> Any:
        """A copy without gaps, whose axes lie in `order` from the outermost."""

    def adopt(self, array: Any, dtype: DType) -> Any:
        """An array of either kind as one of this kind, in the same memory unless that takes a copy between devices."""

    def receive(self, array: Any, dtype: DType) -> Any:
        """`adopt`, for the caller: a tensor is brought to this kind's device, and an array gets its public dtype."""

    def will_write(self, array: Any) -> None:
        """Raises if it is read-only."""

    def has_written(self, array: Any) -> None: ...


class NumPyArrays:
    def address(self, array: Any) -> int:
        # NumPy's own ways take ten times as long. Every compiled extension relies on this being the first field.
        return _word_at(id(array) + _FIRST_FIELD).value

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(stride // array.itemsize for stride in array.strides)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        own = numpy_dtype(dtype)
        size = math.prod(shape) * own.itemsize
        # A vector that straddles two cache lines is slow to store, and NumPy aligns to 16 bytes only.
        return np.empty(shape, own) if size < 4096 else memory.allocate(size, huge=False).view(own).reshape(shape)

    def views(self, base: Any, views: Sequence[View]) -> list[Any]:
        return [self._view(base, *each) for each in views]

    def _view(self, base: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
        if 0 in shape:
            return np.empty(shape, base.dtype)
        reach = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
        ends = [offset + sum(each for each in reach if (each > 0) == upper) for upper in (False, True)]
        # NumPy would make the view unchecked, where PyTorch knows the size of the storage.
        if ends[0] < 0 or ends[1] >= span_of(base.shape, self.strides(base)):
            raise RuntimeError(f"a view of shape {shape} and strides {strides} reaches outside its array")
        size = base.itemsize
        start = np.lib.stride_tricks.as_strided(base, (2,), (offset * size,))[1:]
        return np.lib.stride_tricks.as_strided(start, shape, [stride * size for stride in strides])

    def retyped(self, array: Any, dtype: DType) -> Any:
        return array.view(numpy_dtype(dtype))

    def as_real(self, array: Any) -> Any:
        return array[..., None].view(array.real.dtype)

    def as_complex(self, array: Any, is_conjugate: bool = False) -> Any:
        paired = array.view(f"c{2 * array.itemsize}")[..., 0]
        return np.conjugate(paired, out=np.empty_like(paired)) if is_conjugate else paired

    def reordered(self, array: Any, order: tuple[int, ...]) -> Any:
        copy = np.array(array.transpose(order), order="C").transpose(np.argsort(order))
        copy.flags.writeable = array.flags.writeable
        return copy

    def adopt(self, array: Any, dtype: DType) -> Any:
        if isinstance(array, np.ndarray):
            return array
        plain = (array.detach() if array.is_cpu else _on_the_cpu(array.detach())).resolve_conj()
        return plain.view(sys.modules["torch"].int16).numpy().view(np.uint16) if dtype is BFLOAT16 else plain.numpy()

    def receive(self, array: Any, dtype: DType) -> Any:
        array = self.adopt(array, dtype)
        return array if array.dtype == numpy_dtype(dtype) else self.retyped(array, dtype)

    def will_write(self, array: Any) -> None:
        if not array.flags.writeable:
            raise ValueError("the model writes to an argument that is a read-only array")

    def has_written(self, array: Any) -> None:
        pass


def _on_the_cpu(tensor: Any) -> Any:
    """A copy with the same strides."""
    span = tensor.as_strided((span_of(tensor.shape, tensor.stride()),), (1,))
    return span.cpu().as_strided(tensor.shape, tensor.stride())


class TorchArrays:
    def __init__(self, device: str) -> None:
        self.torch = torch = sys.modules["torch"]
        self.dtypes = {dtype: getattr(torch, dtype.value) for dtype in DType if dtype is not INDEX}
        self.device = torch.device(device)

    def address(self, array: Any) -> int:
        return array.data_ptr()  # type: ignore[no-any-return]

    def strides(self, array: Any) -> tuple[int, ...]:
        return array.stride()  # type: ignore[no-any-return]

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        # PyTorch parses separate sizes faster than a tuple.
        return self.torch.empty(*shape or [()], dtype=self.dtypes[dtype], device=self.device)

    def views(self, base: Any, views: Sequence[View]) -> list[Any]:
        cut, first = base.detach().as_strided, base.storage_offset()
        return [cut(shape, strides, max(first + offset, 0)) for shape, strides, offset in views]

    def retyped(self, array: Any, dtype: DType) -> Any:
        return array.view(self.dtypes[dtype])

    def as_real(self, array: Any) -> Any:
        return self.torch.view_as_real(array.detach())

    def as_complex(self, array: Any, is_conjugate: bool = False) -> Any:
        paired = self.torch.view_as_complex(array)
        return paired.conj() if is_conjugate else paired

    def reordered(self, array: Any, order: tuple[int, ...]) -> Any:
        return self.torch.empty_permuted(array.shape, order, dtype=array.dtype, device=array.device).copy_(
            array.detach()
        )

    def adopt(self, array: Any, dtype: DType) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        if not array.flags.writeable:
            # PyTorch has no read-only tensors. The strides stay, since a view of the result may be made by them.
            span = np.empty(span_of(array.shape, NUMPY.strides(array)), array.dtype)
            array, original = np.lib.stride_tricks.as_strided(span, array.shape, array.strides), array
            array[...] = original
        if dtype is BFLOAT16:
            return self.torch.from_numpy(array.view(np.int16)).view(self.torch.bfloat16).to(self.device)
        return self.torch.from_numpy(array).to(self.device)

    def receive(self, array: Any, dtype: DType) -> Any:
        return self.adopt(array, dtype).to(self.device)

    def will_write(self, array: Any) -> None:
        pass

    def has_written(self, array: Any) -> None:
        self.torch.autograd.graph.increment_version(array)


NUMPY = NumPyArrays()


@functools.cache
def torch_arrays(device: str = "cpu") -> TorchArrays:
    return TorchArrays(device)


def is_complex(array: Any) -> bool:
    return bool(array.dtype.kind == "c" if isinstance(array, np.ndarray) else array.dtype.is_complex)


def is_conjugate(array: Any) -> bool:
    """Whether it is a view whose elements are the conjugates of those in its memory."""
    return not isinstance(array, np.ndarray) and bool(array.is_conj())


def span_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def kind_of(array: Any) -> Arrays:
    return NUMPY if isinstance(array, np.ndarray) else torch_arrays()
