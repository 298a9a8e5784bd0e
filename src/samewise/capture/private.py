"""Every private name of PyTorch that samewise uses. Importing never fails: `require` reports what is missing."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import gc
import importlib
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from samewise.errors import Unsupported

_missing: list[str] = []


def _find(module: str, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        _missing.append(f"{module}.{path}")
        return object


def require() -> None:
    """Raises `Unsupported` if this release of PyTorch lacks something that capture needs."""
    if _missing:
        raise Unsupported(f"PyTorch {torch.__version__} is not supported: it has no {', '.join(_missing)}")


_TorchDispatchMode = _find("torch.utils._python_dispatch", "TorchDispatchMode")
_DisableTorchDispatch = _find("torch", "_C._DisableTorchDispatch")
_set_versions = _find("torch", "_C._autograd._unsafe_set_version_counter")
_StorageWeakRef = _find("torch.multiprocessing.reductions", "StorageWeakRef")
_find("torch", "Tensor._version")
_find("torch", "UntypedStorage._cdata")
_find("torch", "ops.aten.add.Tensor._schema")
_find("torch", "_check_with")
_find("torch.masked", "_ops._input_mask")
_find("torch", "_native_multi_head_attention")
_find("torch", "_transformer_encoder_layer_fwd")
_find("torch", "nn.Module._compiled_call_impl")
_find("torch", "nn.Module._call_impl")
_global_pre_hooks = _find("torch.nn.modules.module", "_global_forward_pre_hooks")
_global_hooks = _find("torch.nn.modules.module", "_global_forward_hooks")
is_autocast_on = _find("torch", "_C._is_any_autocast_enabled")
assert_true = _find("torch", "_assert_async")
without_function_modes = _find("torch", "_C.DisableTorchFunction")
_ConcreteModuleType = _find("torch", "_C.ConcreteModuleType")
insert_autocasts = _find("torch", "_C._jit_pass_autocast")
drop_dead_code = _find("torch", "_C._jit_pass_dce")
parse_schema = _find("torch", "_C.parse_schema")
match_schema = _find("torch", "_C._check_schema_allow_fake_script_object")
is_dispatched = _find("torch", "_C._dispatch_has_kernel")

# `torch._check` and its kin all end here, and the first thing that this function does is to import SymPy.
CHECK = (torch, "_check_with")
# The C++ at the end of the fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.
FAST_ATTENTION, FAST_ENCODER_LAYER = (torch, "_native_multi_head_attention"), (torch, "_transformer_encoder_layer_fwd")
# Where `nn.Module.__call__` looks for something to call in its place. The class has None there.
COMPILED_CALL = (torch.nn.Module, "_compiled_call_impl")
# What broadcasts the mask of each function in `torch.masked`.
INPUT_MASK = (_find("torch.masked", "_ops"), "_input_mask")
# Operators that read a tensor's one element.
ITEM_OPERATORS = ("aten.item.default", "aten._local_scalar_dense.default")
# Operators that update running statistics without saying so in their schemas, and the argument that turns this on.
UPDATES_STATISTICS = {
    "batch_norm": "training",
    "native_batch_norm": "training",
    "_batch_norm_impl_index": "training",
    "instance_norm": "use_input_stats",
}
# Modules whose Python functions may run with the function mode off, because they read no sizes.
SIZE_BLIND_MODULES = ("torch", "torch._tensor", "torch.nn.init", "torch.amp.autocast_mode")
# The module of the classes of TorchScript's named tuples.
SCRIPT_TUPLES = "torch._jit_internal"
# Methods and properties that hand out a tensor's memory.
MEMORY_ACCESSORS = ("_typed_storage", "_cdata", "_base")


class DispatchMode(_TorchDispatchMode):  # type: ignore[misc, valid-type]
    """A mode that sees operators as they reach the dispatcher."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports Dynamo, which takes seconds.


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides what runs inside from both kinds of mode."""
    with without_function_modes(), _DisableTorchDispatch():
        yield


def current_stream(gpu: int) -> int:
    """The handle of this thread's stream, several times faster than `torch.cuda.current_stream` gives it."""
    return torch._C._cuda_getCurrentRawStream(gpu)


def is_allocator_caching() -> bool:
    """Whether the GPU's memory comes from PyTorch's own pools, as it does unless the environment says otherwise."""
    return torch.cuda.get_allocator_backend() == "native" and torch._C._cuda_cudaCachingAllocator_is_enabled()


def library_settings() -> tuple[Any, ...]:
    """What steers PyTorch's choice of kernels for products, convolutions and attention on a GPU."""
    c = torch._C
    precisions = (c._get_fp32_precision_getter("cuda", each) for each in ("matmul", "conv"))
    sums = (
        c._get_cublas_allow_fp16_reduced_precision_reduction(),
        c._get_cublas_allow_bf16_reduced_precision_reduction(),
    )
    attention = c._get_flash_sdp_enabled(), c._get_mem_efficient_sdp_enabled(), c._get_cudnn_sdp_enabled()
    cudnn = c._get_cudnn_enabled(), c._get_cudnn_benchmark(), c._get_cudnn_deterministic()
    return (
        *precisions,
        *sums,
        c._get_cublas_allow_fp16_accumulation(),
        *attention,
        *cudnn,
        c._get_deterministic_algorithms(),
    )


def has_autocast_rule(operator: Any, device: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), f"Autocast{device.upper()}")


def schema_of(operator: Any) -> Any:
    return operator._schema


def storage_of(tensor: torch.Tensor) -> int:
    """A number that tensors have in common exactly when they lie in one storage, even an empty one."""
    return int(tensor.untyped_storage()._cdata)


def reserve_storage_number(tensor: torch.Tensor) -> object:
    """While the result lives, no other storage gets this one's number. The memory itself can still be freed."""
    return _StorageWeakRef(tensor.untyped_storage())


def write_count(tensor: torch.Tensor) -> int | None:
    """How often a tensor has been written. PyTorch does not count for inference tensors."""
    return None if tensor.is_inference() else tensor._version


def set_write_count(tensor: torch.Tensor, count: int) -> None:
    _set_versions((tensor,), (count,))


def version_of(tensor: torch.Tensor) -> tuple[int | None, int]:
    """A token that changes when the tensor is written or given other memory.

    It misses what PyTorch does not count: writes through `.data` or NumPy, and writes to an inference tensor.
    """
    try:
        return tensor._version, tensor.data_ptr()
    except RuntimeError:
        return None, tensor.data_ptr()


def dict_of_class(cls: type) -> dict[str, Any]:
    """The dict that `vars` gives a read-only view of."""
    return gc.get_referents(vars(cls))[0]  # type: ignore[no-any-return]


def set_size_method(name: str, method: object) -> None:
    """Replaces a method of `torch.Size`, which is written in C and allows neither assignment nor subclasses."""
    dict_of_class(torch.Size)[name] = method
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Size))


def script_object_of(module: torch.jit.ScriptModule) -> Any:
    """The module in C++."""
    return module._c


def address_of_script(script: Any) -> int:
    """Of a script module's C++ object."""
    return hash(script)


def attributes_of_script(script: Any) -> list[str]:
    """The names of a script module's attributes, weights and children. An object of another class shows none."""
    if not isinstance(script, torch.ScriptModule):
        return []
    described = _ConcreteModuleType.from_jit_type(script._type())
    return [*described.get_attributes(), *(name for name, _ in described.get_modules())]


def method_of_script(script: Any, name: str) -> Any:
    return script._get_method(name)


def script_with(values: dict[str, int]) -> Any:
    """A new script module in C++, with these attributes in this order."""
    module = torch._C.ScriptModule("probe", torch._C.CompilationUnit(), False)  # type: ignore[call-arg]
    for name, value in values.items():
        module._register_attribute(name, torch.IntType.get(), value)  # type: ignore[attr-defined]
    return module


def own_tensors_and_children(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts in which a module keeps its parameters, buffers and children."""
    attributes = vars(module)
    return tuple(attributes[name] for name in ("_parameters", "_buffers", "_modules") if name in attributes)


def hooks_outside_forward(module: torch.nn.Module) -> list[object]:
    """The dicts of a module's hooks on gradients and on its `state_dict`."""
    names = ("_backward_hooks", "_backward_pre_hooks", "_state_dict_hooks", "_state_dict_pre_hooks")
    names += ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")  # type: ignore[assignment]
    return [vars(module)[name] for name in names if name in vars(module)]


def bookkeeping_of(module: torch.nn.Module) -> list[object]:
    """What a module keeps about its hooks and buffers. It changes only when they do."""
    names = ("_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs")
    return [vars(module).get(name) for name in (*names, "_non_persistent_buffers_set")]


def global_hooks() -> list[object]:
    """The dicts of the hooks that run around every module's `forward`."""
    return [_global_pre_hooks, _global_hooks]


def implementation_of(value: torch.Tensor | torch.UntypedStorage) -> int:
    """The address of the C++ object."""
    return int(value._cdata)


def call_with_hooks(module: torch.nn.Module) -> Any:
    """What `nn.Module.__call__` does."""
    return module._call_impl


def without_child(module: torch.nn.Module, name: str) -> torch.nn.Module:
    """A shallow copy of a module, in which one child is None."""
    twin = copy.copy(module)
    vars(twin)["_modules"] = {**module._modules, name: None}
    return twin


def gradient_hooks_of(tensor: torch.Tensor) -> dict[int, Any]:
    """The very dict that autograd looks in."""
    return tensor._backward_hooks or {}


def are_saved_tensors_hooked() -> bool:
    """Whether something handles the tensors that are saved for a backward pass, as a checkpoint does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def frame_in_dynamo() -> tuple[CodeType, dict[str, Any]] | None:
    """The code and the locals of the frame that Dynamo is compiling, if this release of PyTorch tells."""
    try:
        frame = importlib.import_module("torch._dynamo.symbolic_convert").InstructionTranslator.current_tx()
        return frame.f_code, frame.f_locals
    except (ImportError, AttributeError):
        return None


def is_transformed() -> bool:
    """Whether `vmap`, `jvp`, a dispatch mode or their kin are at work, and must see each operator."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
    )


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Whether no other tensor lies in its memory. Python's object for the storage counts as a user too."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2 and tensor._use_count() == 1  # type: ignore[attr-defined]
