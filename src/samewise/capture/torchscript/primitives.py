"""The operators of TorchScript that never reach the dispatcher, written so that sizes stay symbolic.

One may return NotImplemented. If it has no tensors and changes nothing, TorchScript's own then runs on pinned numbers.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from samewise.capture import fast_paths, private
from samewise.capture.schemas import flat
from samewise.capture.symbols import compute, pinned

aten = torch.ops.aten
Tensor = torch.Tensor
Primitive = Callable[..., Any]

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Dtypes, devices and layouts are constants of a trace.
_CONSTANT_PROPERTIES = ("dtype", "device", "layout", "itemsize", "is_cpu", "is_cuda", "is_xpu", "is_mps", "is_meta")
_CONSTANT_PROPERTIES += ("is_nested", "is_sparse", "is_sparse_csr", "is_quantized", "is_mkldnn")  # type: ignore[assignment]


def _unobserved(function: Primitive) -> Primitive:
    def call(*args: Any, **kwargs: Any) -> Any:
        with private.unobserved():
            return function(*args, **kwargs)

    return call


# TorchScript has numbers for these.
_dtype = _unobserved(lambda code: code if code is None else aten.empty([], dtype=code, device="cpu").dtype)
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)


def _sizes(sizes: Any) -> Any:
    return list(sizes) if isinstance(sizes, tuple) else sizes


def _scalar(tensor: Tensor) -> Any:
    """A tensor that stands where a number should."""
    if tensor.dim():
        raise RuntimeError("Cannot input a tensor of dimension other than 0 as a scalar argument")
    return tensor.item()


def _implicit_int(tensor: Tensor) -> Any:
    if tensor.is_floating_point() or tensor.dtype is torch.bool:
        raise RuntimeError(f"Cannot input a tensor of type {tensor.dtype} as an integral argument")
    return _scalar(tensor)


def _to(tensor: Tensor, *rest: Any) -> Any:
    """The last two arguments are `non_blocking` and `copy`. A device, a dtype or both come before them."""
    *wanted, _, copy = rest
    device = next((each for each in wanted if isinstance(each, torch.device)), None)
    dtype = next((_dtype(each) for each in wanted if isinstance(each, int)), None)
    return tensor.to(device=device, dtype=dtype, copy=copy)


def _tensor(data: Any, dtype: int | None = None, device: Any = None, requires_grad: bool = False) -> Any:
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=_dtype(dtype))
    if dtype is None and not flat(data):
        return NotImplemented
    return torch.tensor(data, dtype=_dtype(dtype), device=device)


def _boxed(number: Any) -> Tensor:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")


def _copy(target: Tensor, source: Any) -> Any:
    return target.copy_(source) if isinstance(source, Tensor) else target.fill_(source)


def _autocast(tensor: Tensor, sources: tuple[torch.dtype, ...], on_gpu: Any, on_cpu: Any) -> Tensor:
    """A cast that TorchScript puts in under autocast. Each kind of device has a dtype, or None if it is off there."""
    dtype = on_gpu if tensor.is_cuda else on_cpu
    return tensor.to(dtype) if dtype is not None and tensor.dtype in sources else tensor


def _split(tensor: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    return list((aten.split_with_sizes.default if isinstance(sizes, list) else aten.split.Tensor)(tensor, sizes, dim))


# By their names, whatever the overload, and whether or not the dispatcher has it.
FOR_TENSORS: Mapping[str, Primitive] = {
    **{f"prim::{name}": _unobserved(getattr(torch.ops.prim, name)) for name in _CONSTANT_PROPERTIES},
    **{f"aten::{name}": operator.methodcaller(name) for name in ("dim", "numel", "item", "element_size")},
    **{f"aten::{name}": operator.methodcaller(name) for name in ("storage_offset", "cpu", "cuda", "get_device")},
    "aten::size": lambda tensor, *dim: _sizes(tensor.size(*dim)),
    "aten::stride": lambda tensor, *dim: _sizes(tensor.stride(*dim)),
    "prim::shape": lambda tensor: list(tensor.shape),
    "aten::_shape_as_tensor": lambda tensor: torch.tensor(list(tensor.shape), dtype=torch.int64),
    "aten::len": lambda tensor: tensor.size(0),
    "prim::nbytes": operator.attrgetter("nbytes"),
    "prim::requires_grad": operator.attrgetter("requires_grad"),
    "prim::data": operator.attrgetter("data"),
    "aten::is_contiguous": lambda tensor, code=0: tensor.is_contiguous(memory_format=_MEMORY_FORMATS[code]),
    "aten::is_same_size": torch.is_same_size,
    **dict.fromkeys(("aten::Bool", "aten::is_nonzero"), bool),
    "aten::Int": lambda tensor: math.trunc(tensor.item()),
    "aten::Float": lambda tensor: torch.sym_float(tensor.item()),
    "aten::IntImplicit": _implicit_int,
    "aten::FloatImplicit": lambda tensor: torch.sym_float(_scalar(tensor)),
    "aten::ScalarImplicit": _scalar,
    "aten::tensor_split": lambda *args: list(torch.tensor_split(*args)),
    "prim::abs": torch.abs,
    "aten::_autocast_to_reduced_precision": lambda tensor, gpu, cpu, gpu_code, cpu_code: _autocast(
        tensor, (torch.float32,), _dtype(gpu_code) if gpu else None, _dtype(cpu_code) if cpu else None
    ),
    "aten::_autocast_to_full_precision": lambda tensor, gpu, cpu: _autocast(
        tensor, (torch.float16, torch.bfloat16), torch.float32 if gpu else None, torch.float32 if cpu else None
    ),
    "aten::_native_multi_head_attention": fast_paths.attend,
    "aten::_transformer_encoder_layer_fwd": fast_paths.encode_layer,
}
# For the overloads that TorchScript has added to an operator of the dispatcher's.
FOR_OTHER_OVERLOADS: Mapping[str, Primitive] = {
    "aten::to": _to,
    "aten::copy_": _copy,
    "aten::split": _split,
    "aten::index": aten.index.Tensor,
    "aten::index_put": aten.index_put.default,
    "aten::index_put_": aten.index_put_.default,
    "aten::_index_put_impl_": lambda *args: aten.index_put_.default(*args[:4]),
    "aten::as_tensor": _tensor,
    **{f"aten::{name}": getattr(aten, name).default for name in ("mT", "mH", "numpy_T", "matrix_H")},
}


def _divide(a: Any, b: Any) -> Any:
    """A division by zero gives an infinity."""
    return a / b if b != 0 else NotImplemented


def _of_whole_numbers(function: Primitive) -> Primitive:
    return lambda *numbers: function(*numbers) if all(isinstance(x, int) for x in numbers) else NotImplemented


def _of_positive(name: str) -> Primitive:
    """Outside its domain the function gives NaN, where Python's would raise."""
    return lambda x, *base: compute(name, x) if not base and (x >= 0 if name == "sqrt" else x > 0) else NotImplemented


def _extreme(name: str) -> Primitive:
    def extreme(*numbers: Any) -> Any:
        members = numbers[0] if len(numbers) == 1 else numbers
        if not members or isinstance(members[0], list):
            return NotImplemented
        if any(isinstance(each, float) for each in members):
            members = list(map(torch.sym_float, members))
        return functools.reduce(lambda a, b: compute(name, b, a), members)

    return extreme


def _power(base: Any, exponent: Any) -> Any:
    """The result is a float, even of two ints."""
    return torch.sym_float(base) ** torch.sym_float(exponent) if base > 0 else NotImplemented


def _number(convert: Primitive) -> Primitive:
    return lambda value: NotImplemented if isinstance(value, str) else convert(value)


def _returning_first(change: Primitive) -> Primitive:
    return lambda container, *rest: (change(container, *rest), container)[1]


def _sort(items: list[Any], reverse: bool = False) -> None:
    items.sort(reverse=reverse)


def _pop_item(items: dict[Any, Any]) -> tuple[Any, Any]:
    """The first, where Python's takes the last."""
    key = next(iter(items))
    return key, items.pop(key)


def _of_containers(function: Primitive) -> Primitive:
    """Strings have methods of the same names, which count in bytes."""
    return lambda first, *rest: NotImplemented if isinstance(first, str) else function(first, *rest)


def _range_length(start: Any, stop: Any, step: Any) -> Any:
    step = pinned(step)
    return compute("max", -((start - stop) // step), 0) if step else NotImplemented


_FOR_CONTAINERS: Mapping[str, Primitive] = {
    **{name: _returning_first(getattr(list, name)) for name in ("append", "extend", "insert", "reverse", "remove")},
    **{name: getattr(dict, name) for name in ("get", "setdefault", "update")},
    **{name: getattr(list, name) for name in ("index", "count")},
    "len": len,
    "list": list,
    "Size": list,
    "sum": sum,
    "sort": _sort,
    "sorted": sorted,
    "copy": lambda items: items.copy(),
    "clear": lambda items: items.clear(),
    "pop": lambda items, *rest: items.pop(*rest),
    "popitem": _pop_item,
    "keys": list,
    "values": lambda items: list(items.values()),
    "items": lambda items: list(items.items()),
    "select": operator.getitem,
    "__getitem__": operator.getitem,
    "__contains__": operator.contains,
    "_set_item": _returning_first(operator.setitem),
    "Delete": operator.delitem,
    "add_": operator.iadd,
    "mul_": operator.imul,
    "slice": lambda items, start, stop, step: items[start:stop:step],
}
# For calls whose first argument is no tensor.
FOR_PLAIN_VALUES: Mapping[str, Primitive] = {
    **{f"aten::{name}": _of_containers(function) for name, function in _FOR_CONTAINERS.items()},
    **{f"aten::{name}": getattr(operator, name) for name in (*_COMPARISONS, "add", "sub", "mul", "neg")},
    **{f"aten::__{name}__": getattr(operator, f"__{name}__") for name in ("and", "or", "xor", "not")},
    **{f"aten::{name}": _of_positive(name) for name in ("sqrt", "log")},
    "aten::div": _divide,
    "aten::floordiv": _of_whole_numbers(operator.floordiv),
    "aten::remainder": _of_whole_numbers(operator.mod),
    "aten::divmod": _of_whole_numbers(divmod),
    "aten::pow": _power,
    "aten::pow.int_to_int": lambda base, exponent: base**exponent if exponent >= 0 else NotImplemented,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::round": lambda x: torch.sym_float(round(x)),
    "prim::abs": abs,
    "prim::min": _extreme("min"),
    "prim::max": _extreme("max"),
    "aten::Int": _number(math.trunc),
    "aten::Float": _number(torch.sym_float),
    "aten::Bool": bool,
    "aten::__range_length": _range_length,
    "aten::__derive_index": lambda index, start, step: start + index * step,
    "aten::dict": dict,
    "aten::tensor": _tensor,
    "aten::as_tensor": _tensor,
    "prim::NumToTensor": _boxed,
    "aten::manual_seed": lambda seed: torch.manual_seed(seed),
}
# Those of the above that have no work but on symbolic numbers. On plain ones, TorchScript's own are exact.
ARITHMETIC = frozenset(
    f"aten::{name}"
    for name in ("add", "sub", "mul", "neg", "div", "floordiv", "remainder", "pow", "floor", "ceil", "round", "Int")
)


def _unwrap(value: Any) -> Any:
    if value is None:
        raise RuntimeError("Unwrapping null optional")
    return value


# For a value of any type.
FOR_ANY: Mapping[str, Primitive] = {
    **dict.fromkeys(("prim::unchecked_cast", "prim::unchecked_unwrap_optional", "aten::wait"), lambda value: value),
    "aten::_unwrap_optional": _unwrap,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "prim::Uninitialized": lambda: None,
    "prim::ListConstruct": lambda *members: list(members),
    "prim::DictConstruct": lambda *parts: dict(zip(map(pinned, parts[::2]), parts[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::EnumValue": operator.attrgetter("value"),
    "prim::EnumName": operator.attrgetter("name"),
}
