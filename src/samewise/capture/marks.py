"""Keeps a run of the model from leaving marks on tensors and on random generators."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from samewise.capture import private


def copy_leaves(leaves: Sequence[Any], with_attributes: bool = True) -> list[Any]:
    """Copies that keep strides, offsets and shared storage. Each is a new object, even where a tensor repeats."""
    storages: dict[int, Any] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        number = private.storage_of(tensor)
        if number not in storages:
            storages[number] = tensor.untyped_storage().clone()  # type: ignore[no-untyped-call]
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        if with_attributes:
            vars(blank).update(vars(tensor))
        return blank.set_(storages[number], tensor.storage_offset(), tensor.shape, tensor.stride())

    return [copy(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


class Backup:
    """The contents of tensors that are about to be written.

    The model writes to the real memory and the copy is put back, because views that it took earlier must see the write.
    """

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        self._storages: dict[int, tuple[Any, Any]] = {}
        self._counts: dict[int, tuple[torch.Tensor, int | None]] = {}
        for tensor in tensors:
            self.save(tensor)

    def save(self, tensor: torch.Tensor) -> None:
        number, storage = private.storage_of(tensor), tensor.untyped_storage()
        if number not in self._storages:
            self._storages[number] = storage, storage.clone()  # type: ignore[no-untyped-call]
        self._counts.setdefault(id(tensor), (tensor, private.write_count(tensor)))

    def restore(self) -> None:
        for storage, copy in self._storages.values():
            # Memory that did not change may be read-only, or in use by another thread.
            if not torch.equal(_bytes(storage)[: copy.nbytes()], _bytes(copy)):
                _bytes(storage)[: copy.nbytes()].copy_(_bytes(copy))
        # In reverse, so that a view that was saved after a write does not decide the count that it shares.
        for tensor, count in reversed(self._counts.values()):
            if count is not None:
                private.set_write_count(tensor, count)


def _bytes(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def foreign_random_state() -> tuple[Any, ...] | None:
    """The state of the generators of Python and NumPy, whose numbers a trace would freeze.

    None if there is another thread, which may draw from them too.
    """
    if threading.active_count() > 1:
        return None
    state: Any = np.random.get_state()
    return random.getstate(), *(part.tobytes() if isinstance(part, np.ndarray) else repr(part) for part in state)


def generator_states() -> list[torch.Tensor]:
    """The state of PyTorch's generator on the CPU, then on each GPU if CUDA is in use."""
    return [generator.get_state() for generator in _generators()]


def set_generator_states(states: Sequence[torch.Tensor]) -> None:
    for generator, state in zip(_generators(), states, strict=False):
        generator.set_state(state)


def _generators() -> tuple[torch.Generator, ...]:
    return torch.default_generator, *torch.cuda.default_generators


@contextlib.contextmanager
def random_state_kept(has_drawn: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Winds the generators back. Among other threads, whose numbers would then repeat, it winds back only PyTorch's,
    and only if this thread `has_drawn` from them.
    """
    is_alone = threading.active_count() == 1
    states = generator_states(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        if is_alone or has_drawn():
            set_generator_states(states[0])
        if is_alone:
            random.setstate(states[1])
            np.random.set_state(states[2])
