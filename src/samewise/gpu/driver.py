"""What a GPU's device needs of the hardware, or of what stands in for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch

from samewise.gpu.kernels.kernel import Launch

# Enqueues kernels and library calls on the current stream: from the tensors that a segment takes to new ones.
Work = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class Driver(Protocol):
    """Raises `DeviceFailure` where the hardware's own driver reports an error."""

    device: torch.device

    def load(self, kernels: Sequence[Launch], threads: int) -> tuple[dict[str, Any], object]:
        """The entry point of each kernel by name, and an object to keep while they may run."""

    def current(self) -> contextlib.AbstractContextManager[int]:
        """Makes this the thread's GPU, and gives the stream that PyTorch is using on it."""

    def launch(self, entry: Any, blocks: int, threads: int, words: Sequence[int], stream: int) -> None: ...

    def finish(self) -> None:
        """Waits for the current stream."""

    def time(self, work: Callable[[], None]) -> float:
        """The seconds that the GPU takes for what `work` enqueues."""

    def circumstances(self, stream: int) -> Hashable | None:
        """All that a recording made now would take for granted. None if there can be no recording."""

    def record(
        self, work: Callable[[Sequence[torch.Tensor], int], list[torch.Tensor]], like: Sequence[torch.Tensor], size: int
    ) -> Work | None:
        """`work`, which also takes a stream, as one launch for tensors `like` these. At most `size` bytes are in use
        at once. None if it is not worth the memory.
        """
