"""The mode that sees Python's calls into PyTorch, before C++ can decide anything from the example's sizes."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from samewise.capture import indexing, private, substitutes
from samewise.capture.dispatch import OperatorMode
from samewise.capture.literals import is_computed, tensor_from
from samewise.capture.messages import is_for_people
from samewise.capture.recorder import Recorder
from samewise.capture.symbols import pinned, wrap

aten = torch.ops.aten
Tensor = torch.Tensor

COMPUTES_GRADIENTS = "the model computes gradients"
# Each element of `tolist` takes two steps. Beyond this many, PyTorch is the better place for the model.
_LONGEST_LIST = 4096
_ESCAPES = {
    **dict.fromkeys(("numpy", "__array__"), "the values of a tensor go to NumPy"),
    **dict.fromkeys(("apply_", "map_", "map2_"), "a Python function is applied to each element of a tensor"),
    **dict.fromkeys(("backward", "grad"), COMPUTES_GRADIENTS),
    **dict.fromkeys(
        ("data_ptr", "const_data_ptr", "untyped_storage", "storage", "is_set_to", "__dlpack__", "__reduce_ex__"),
        "the model reaches for the memory of a tensor",
    ),
    **dict.fromkeys(private.MEMORY_ACCESSORS, "the model reaches for the memory of a tensor"),
    "dim_order": "the model asks for the order of a tensor's axes in memory",
}

Handler = Callable[..., Any]
_HANDLERS: dict[Any, Handler] = {Tensor.__getitem__: indexing.get_item, Tensor.__setitem__: indexing.set_item}
_GEOMETRY: dict[Any, Handler] = {}


class FunctionMode(TorchFunctionMode):
    """Answers questions about tensors with symbolic numbers, and translates what would not reach the dispatcher."""

    def __init__(self, recorder: Recorder, operators: OperatorMode) -> None:
        super().__init__()
        self._recorder, self._operators = recorder, operators

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        name = getattr(function, "__name__", "")
        key = function
        if name in ("__get__", "__set__"):
            key, accessor, name = function.__self__, name, getattr(function.__self__, "__name__", "")
            if accessor == "__set__" and name == "data":
                recorder.refuse("the model assigns to the .data of a tensor")
            if accessor == "__get__" and name == "requires_grad" and recorder.is_constant_shape(args[0]):
                recorder.asked_for_gradients[id(args[0])] = args[0]
            if accessor == "__set__" or name == "grad":
                return function(*args)
        if name in _ESCAPES:
            recorder.refuse(f"{_ESCAPES[name]} ({name})")
        if key in _GEOMETRY:
            tensor = args[0] if args else kwargs["input"]
            if recorder.is_constant_shape(tensor):
                return function(*args, **kwargs)
            return _GEOMETRY[key](recorder, *args, **kwargs)
        if key in _HANDLERS:
            result = _HANDLERS[key](recorder, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if key is Tensor.stft:
            with self:  # Its Python reads sizes, and a mode is off while it handles a call.
                return torch.stft(*args, **kwargs)
        if key is torch.nn.functional.local_response_norm:
            with self:
                return substitutes.local_response_norm(*args, **kwargs)
        if isinstance(function, FunctionType) and function.__module__ not in private.SIZE_BLIND_MODULES:
            recorder.refuse(f"{function.__module__}.{name} hands itself to __torch_function__, which hides its sizes")
        return self._operators.call_binding(function, args, kwargs)


def _handles(table: dict[Any, Handler], *functions: Any) -> Callable[[Handler], Handler]:
    """A handler takes the recorder and the call's arguments. It returns NotImplemented to let the call go on."""

    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _along(recorder: Recorder, query: str, tensor: Tensor, axis: Any) -> Any:
    if axis is None:
        return tuple(wrap(recorder.query(query, tensor, each)) for each in range(tensor.dim()))
    axis = operator.index(axis)
    tensor.size(axis)  # Raises for an axis that is not there.
    return wrap(recorder.query(query, tensor, axis % tensor.dim()))


@_handles(_GEOMETRY, Tensor.size, Tensor.shape, aten.sym_size.int)
def _size(recorder: Recorder, tensor: Tensor, dim: Any = None) -> Any:
    size = _along(recorder, "size", tensor, dim)
    return torch.Size(size) if dim is None else size


@_handles(_GEOMETRY, Tensor.dim, Tensor.ndim, Tensor.ndimension)
def _rank(recorder: Recorder, tensor: Tensor) -> Any:
    if recorder.known_slot(tensor) in recorder.squeezed and tensor.dim():
        recorder.query("size", tensor, 0)
    return tensor.dim()


@_handles(_GEOMETRY, Tensor.stride, aten.sym_stride.int)
def _stride(recorder: Recorder, tensor: Tensor, dim: Any = None) -> Any:
    return _along(recorder, "stride", tensor, dim)


@_handles(_GEOMETRY, Tensor.storage_offset, aten.sym_storage_offset.default)
def _storage_offset(recorder: Recorder, tensor: Tensor) -> Any:
    return wrap(recorder.query("storage_offset", tensor))


@_handles(_GEOMETRY, Tensor.numel, Tensor.nelement, torch.numel, aten.sym_numel.default)
def _numel(recorder: Recorder, input: Tensor) -> Any:
    return functools.reduce(operator.mul, _along(recorder, "size", input, None) or (1,))


@_handles(_GEOMETRY, Tensor.nbytes)
def _nbytes(recorder: Recorder, tensor: Tensor) -> Any:
    return _numel(recorder, tensor) * tensor.element_size()


@_handles(_GEOMETRY, Tensor.__len__)
def _length(recorder: Recorder, tensor: Tensor) -> Any:
    return pinned(_size(recorder, tensor, 0)) if tensor.dim() else len(tensor)


@_handles(_GEOMETRY, Tensor.is_contiguous)
def _is_contiguous(recorder: Recorder, tensor: Tensor, memory_format: Any = torch.contiguous_format) -> Any:
    return wrap(recorder.query("is_contiguous", tensor, memory_format))


@_handles(_HANDLERS, Tensor.is_same_size, torch.is_same_size)
def _is_same_size(recorder: Recorder, input: Tensor, other: Tensor) -> Any:
    return input.dim() == other.dim() and _size(recorder, input) == _size(recorder, other)


@_handles(_HANDLERS, Tensor.contiguous)
def _contiguous(recorder: Recorder, tensor: Tensor, memory_format: Any = torch.contiguous_format) -> Any:
    return recorder.apply(aten.contiguous.default, tensor, memory_format=memory_format)


@_handles(_HANDLERS, aten._assert_scalar.default)
def _assert_scalar(recorder: Recorder, holds: Any, message: str) -> None:
    """`torch.export` writes it. The comparison has been guarded already."""
    if not holds:
        raise RuntimeError(message)


@_handles(_HANDLERS, aten.sym_constrain_range_for_size.default)
def _constrain_size(recorder: Recorder, size: Any, *, min: int | None = None, max: int | None = None) -> None:
    if size < (min or 0) or (max is not None and size > max):
        raise RuntimeError(f"Invalid value range for {size} between [{min or 0}, {max}].")


@_handles(_HANDLERS, aten._assert_tensor_metadata.default)
def _assert_metadata(
    recorder: Recorder, tensor: Tensor, size: Any = None, stride: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """`torch.export` writes it. All but sizes and strides are constants of a trace."""
    if size is not None or stride is not None:
        return NotImplemented
    with private.unobserved():
        return aten._assert_tensor_metadata.default(tensor, None, None, *args, **kwargs)


@_handles(_HANDLERS, Tensor.item, aten.item.default)
def _item(recorder: Recorder, tensor: Tensor) -> Any:
    return wrap(recorder.query("item", tensor))


@_handles(_HANDLERS, Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero)
def _truth(recorder: Recorder, input: Tensor) -> bool:
    if input.numel() != 1 and _numel(recorder, input) != 1:
        with private.unobserved():
            return bool(input)
    return bool(_item(recorder, input))


@_handles(_HANDLERS, Tensor.__int__)
def _int(recorder: Recorder, tensor: Tensor) -> int:
    return int(_item(recorder, tensor))


@_handles(_HANDLERS, Tensor.__float__)
def _float(recorder: Recorder, tensor: Tensor) -> float:
    return float(_item(recorder, tensor))


@_handles(_HANDLERS, Tensor.__index__)
def _index(recorder: Recorder, tensor: Tensor) -> Any:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.numel() != 1:
        return NotImplemented
    return int(_item(recorder, tensor))


@_handles(_HANDLERS, Tensor.tolist)
def _to_list(recorder: Recorder, tensor: Tensor) -> Any:
    if tensor.dim() == 0:
        return _item(recorder, tensor)
    if tensor.numel() > _LONGEST_LIST:
        recorder.refuse(f"tolist takes {tensor.numel()} values out of a tensor")
    rows = range(_size(recorder, tensor, 0))
    return [_to_list(recorder, recorder.apply(aten.select.int, tensor, 0, row)) for row in rows]


@_handles(_HANDLERS, Tensor.tensor_split, torch.tensor_split)
def _split_at(recorder: Recorder, input: Tensor, *args: Any, **options: Any) -> Any:
    """C++ would read the cuts out of their tensor unseen."""
    cuts = args[0] if args else None
    if not isinstance(cuts, Tensor) or cuts.dtype is not torch.int64 or cuts.dim() > 1 or not cuts.is_cpu:
        return NotImplemented
    overload = aten.tensor_split.indices if cuts.dim() else aten.tensor_split.sections
    return tuple(recorder.apply(overload, input, _to_list(recorder, cuts), *args[1:], **options))


@_handles(_HANDLERS, Tensor.__repr__)
def _describe(recorder: Recorder, tensor: Tensor, **options: Any) -> str:
    with private.unobserved():
        return tensor.__repr__(**options)  # type: ignore[no-any-return, no-untyped-call]


@_handles(_HANDLERS, Tensor.__format__)
def _format(recorder: Recorder, tensor: Tensor, specification: str) -> str:
    """The text of one number can be parsed back or be a key. That of a whole tensor is taken to be for people."""
    if tensor.dim() == 0 and _text_may_steer():
        return format(pinned(_item(recorder, tensor)), specification)
    with private.unobserved():
        return format(tensor, specification)


def _text_may_steer() -> bool:
    """Asks about the statement that called into PyTorch."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") in (__name__, "torch._tensor", "torch.overrides"):
        frame = frame.f_back
    return not is_for_people(frame)


@_handles(_HANDLERS, Tensor.__deepcopy__)
def _deep_copy(recorder: Recorder, tensor: Tensor, memo: object) -> Any:
    return recorder.apply(aten.clone.default, tensor)


@_handles(_HANDLERS, torch.tensor, torch.as_tensor)
def _tensor(recorder: Recorder, data: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if isinstance(data, Tensor) or not is_computed(data):
        return NotImplemented
    return recorder.placed(tensor_from(recorder, data, dtype), device)


@_handles(_HANDLERS, torch.asarray)
def _as_array(recorder: Recorder, obj: Any, **options: Any) -> Any:
    return _tensor(recorder, obj, **options)


@_handles(_HANDLERS, Tensor.new_tensor)
def _new_tensor(recorder: Recorder, tensor: Tensor, data: Any, dtype: Any = None, **options: Any) -> Any:
    return _tensor(recorder, data, dtype or tensor.dtype, options.get("device") or tensor.device)


@_handles(_HANDLERS, Tensor.new)
def _new(recorder: Recorder, tensor: Tensor, *args: Any, **options: Any) -> Any:
    if len(args) == 1 and type(args[0]) in (list, tuple):
        return _tensor(recorder, args[0], tensor.dtype, options.get("device") or tensor.device)
    sizes = args[0] if len(args) == 1 and isinstance(args[0], torch.Size) else args
    if options or not sizes or not all(isinstance(size, int) for size in sizes):
        return NotImplemented
    return recorder.apply(aten.empty.memory_format, list(sizes), dtype=tensor.dtype, device=tensor.device)
