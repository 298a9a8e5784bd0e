"""What a trace takes for granted about a call: its structure, and each leaf's type, rank and order in memory."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samewise.calls.arrays import NUMPY, Arrays, dtype_of_numpy, kind_of, numpy_dtype, torch_arrays
from samewise.calls.trees import LEAF, Structure, flatten, unflatten
from samewise.ir.dtypes import BFLOAT16, INDEX, DType


class TensorKind(NamedTuple):
    """What a trace takes for granted about a tensor. `order` has its axes from the outermost, if not contiguous."""

    dtype: str
    rank: int
    order: tuple[int, ...] | None
    device: str = "cpu"


# A number is "int" or "float", and a tensor that no trace can hold has a description.
Kind: TypeAlias = "str | TensorKind"
Signature: TypeAlias = "tuple[Structure, tuple[Kind, ...]]"

_NO_KEYWORDS = Structure("dict", dict, ())
_POSITIONAL = [
    Structure("tuple", tuple, None, (Structure("tuple", tuple, None, (LEAF,) * n), _NO_KEYWORDS)) for n in range(9)
]
_kinds: dict[tuple[Any, ...], TensorKind] = {}


class Invocation(NamedTuple):
    """`leaves` are all of the kind of `arrays`, or numbers. `copies` pairs each array that had to be copied with its
    copy. `given` has the arguments as they came, unless there are NumPy arrays among them.
    """

    leaves: Sequence[Any]
    signature: Signature
    arrays: Arrays
    copies: Sequence[tuple[Any, Any]] = ()
    given: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    # PyTorch's generators as they were before the call, if an attempt that fails may draw from them.
    random_state: Any = None
    numpy_arguments: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
    # For a model that follows its original, what ties the call to that.
    binding: Any = None
    # The lists, dicts and objects among the arguments, if they have been found already.
    containers: list[Any] | None = None
    # The rooms, by `id`, of the leaves that may grow in place, since only their containers and this call have them.
    free: Mapping[int, Any] = {}

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As they came, whatever is among them."""
        return self.given or self.numpy_arguments

    def set_apart(self, circumstance: Any) -> Invocation:
        """The call with a signature that no call without that circumstance has."""
        return self._replace(signature=(self.signature[0], (*self.signature[1], circumstance)))


_LAST_FIELDS = tuple(Invocation._field_defaults.values())[2:]


def is_array(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def is_leaf(value: Any) -> bool:
    return type(value) is float or (type(value) is int and -(2**63) <= value < 2**63) or is_array(value)


def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
    # The commonest calls skip the general steps, which are a quarter of a tiny model's time.
    if len(args) == 1 and not kwargs:
        x = args[0]
        if type(x) is np.ndarray:
            if (flags := x.flags).c_contiguous and flags.aligned and (signature := _one_array(x.dtype, x.ndim)):
                return Invocation(args, signature, NUMPY, numpy_arguments=(args, kwargs))
        elif (torch := sys.modules.get("torch")) is not None and type(x) is torch.Tensor:
            signature = _POSITIONAL[1], (_kind_of_tensor(x),)
            return tuple.__new__(Invocation, (args, signature, torch_arrays(), (), (args, kwargs), *_LAST_FIELDS))
    leaves: Sequence[Any]
    if kwargs or len(args) >= len(_POSITIONAL) or not all(map(is_leaf, args)):
        leaves, structure = flatten((args, dict(sorted(kwargs.items()))), is_leaf)
    else:
        leaves, structure = args, _POSITIONAL[len(args)]
    kinds: list[Kind] = []
    tensors = has_numpy = False
    for leaf in leaves:
        if type(leaf) in (int, float):
            kinds.append(type(leaf).__name__)
        elif isinstance(leaf, np.ndarray):
            has_numpy = True
        else:
            kinds.append(_kind_of_tensor(leaf))
            tensors = True
    if has_numpy:
        return _describe_with_numpy(leaves, structure, tensors)._replace(numpy_arguments=(args, kwargs))
    arrays = torch_arrays() if tensors or "torch" in sys.modules else NUMPY
    return Invocation(leaves, (structure, tuple(kinds)), arrays, (), (args, kwargs))


@functools.lru_cache(maxsize=256)
def _one_array(dtype: np.dtype[Any], rank: int) -> Signature | None:
    """That of a call with one contiguous array, unless such an array may need a copy."""
    own = dtype_of_numpy(dtype)
    return None if own is None or own.is_complex else (_POSITIONAL[1], (TensorKind(own.value, rank, None),))


def kind_of_leaf(leaf: Any) -> Kind:
    """Of a number or a tensor."""
    return type(leaf).__name__ if type(leaf) in (int, float) else _kind_of_tensor(leaf)


def _kind_of_tensor(x: Any) -> Kind:
    torch = sys.modules["torch"]
    is_plain = type(x) is torch.Tensor or type(x) is torch.nn.Parameter
    if (
        not (is_plain and ((is_cpu := x.is_cpu) or x.is_cuda) and x.layout is torch.strided)
        or x.is_nested
        or x.is_neg()
    ):
        return f"a {type(x).__name__} of {_name_of(x.dtype)} on {x.device}, with layout {x.layout}"
    key = x.dtype, x.ndim, None if x.is_contiguous() else _order(x.stride()), is_cpu or x.device
    if key[0].is_complex and x.is_conj():
        return f"a lazily conjugated view of {_name_of(x.dtype)}"
    return _kinds.get(key) or _kinds.setdefault(key, TensorKind(_name_of(x.dtype), key[1], key[2], str(x.device)))


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _order(strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _describe_with_numpy(given: Sequence[Any], structure: Structure, has_tensors: bool) -> Invocation:
    leaves, copies = list(given), []
    kinds: list[Kind] = []
    for position, leaf in enumerate(given):
        if not isinstance(leaf, np.ndarray):
            kinds.append(_kind_of_tensor(leaf) if is_array(leaf) else type(leaf).__name__)
            continue
        dtype = dtype_of_numpy(leaf.dtype) or dtype_of_numpy(leaf.dtype.newbyteorder("="))
        if dtype is None:
            taken = ", ".join(each.value for each in DType if each is not INDEX)
            raise TypeError(f"an array of {leaf.dtype} is no tensor: samewise takes {taken}")
        flags = leaf.flags
        # NumPy aligns a complex number only as its parts.
        is_split = dtype.is_complex and any(step % leaf.itemsize for step in (NUMPY.address(leaf), *leaf.strides))
        if (
            is_split
            or not (flags.aligned and leaf.dtype.isnative)
            or (not flags.c_contiguous and min(leaf.strides) < 0)
        ):
            leaves[position] = np.array(leaf, numpy_dtype(dtype), order="C")
            leaves[position].flags.writeable = flags.writeable
            copies.append((leaf, leaves[position]))
            leaf = leaves[position]
        kinds.append(TensorKind(dtype.value, leaf.ndim, None if leaf.flags.c_contiguous else _order(leaf.strides)))
    if has_tensors:
        leaves = as_tensors(leaves)
    return Invocation(leaves, (structure, tuple(kinds)), torch_arrays() if has_tensors else NUMPY, copies)


def require_separate(call: Invocation) -> None:
    """A write to one argument would not be seen through the copy of another."""
    originals = list(call.leaves)
    for original, copy in call.copies:
        originals = [original if _is_same(leaf, copy) else leaf for leaf in originals]
    if overlapping(originals) != overlapping(call.leaves):
        raise ValueError("the model writes, and an argument whose layout needs a copy shares memory with another")


def copy_back(call: Invocation, written: Sequence[Any]) -> None:
    """Gives the caller's arrays what was written to their copies."""
    written = list(written)
    for original, copy in call.copies:
        if any(_is_same(leaf, copy) for leaf in written):
            (original if isinstance(original, np.ndarray) else original.detach())[...] = copy
            written.append(original)


def _is_same(leaf: Any, copy: Any) -> bool:
    """A copy that NumPy made may be among the leaves as a tensor."""
    return is_array(leaf) and kind_of(leaf).address(leaf) == kind_of(copy).address(copy)


def as_tensors(leaves: Sequence[Any]) -> list[Any]:
    """Arrays as tensors in the same memory, with the same strides."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return [_as_tensor(x) if isinstance(x, np.ndarray) else x for x in leaves]


def _as_tensor(array: Any) -> Any:
    torch = torch_arrays().torch
    if dtype_of_numpy(array.dtype) is BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def overlapping(leaves: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    """The positions of the arrays whose spans of memory meet, in groups."""
    spans = [(*span, position) for position, leaf in enumerate(leaves) if (span := _span(leaf))]
    groups: list[list[int]] = []
    reached = 0
    for start, end, position in sorted(spans):
        if start >= reached:
            groups.append([position])
        else:
            groups[-1].append(position)
        if end > reached:
            reached = end
    if len(groups) == len(spans):
        return ()
    return tuple(sorted(tuple(sorted(group)) for group in groups if len(group) > 1))


def _span(leaf: Any) -> tuple[int, int] | None:
    """Where the memory of an array that has elements starts and ends."""
    if not is_array(leaf) or not (size := leaf.nbytes):
        return None
    is_numpy = isinstance(leaf, np.ndarray)
    start = end = NUMPY.address(leaf) if is_numpy else leaf.data_ptr()
    if leaf.flags.c_contiguous if is_numpy else leaf.is_contiguous():
        return start, start + size
    for extent, stride in zip(leaf.shape, kind_of(leaf).strides(leaf), strict=True):
        reach = (extent - 1) * stride * leaf.itemsize
        start, end = start + min(reach, 0), end + max(reach, 0)
    return start, end + leaf.itemsize


def with_constants(structure: Structure, leaves: Sequence[Any], fixed: Sequence[int]) -> tuple[list[Any], Structure]:
    """The same call, with the numbers at the positions `fixed` as a part of its structure."""
    positions = iter(range(len(leaves)))
    return flatten(unflatten(structure, leaves), lambda value: is_leaf(value) and next(positions) not in fixed)
