"""The launches of a segment for one set of sizes, and how they are enqueued."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from samewise.calls.arrays import torch_arrays
from samewise.codegen.kernel import as_word
from samewise.compiler.segments import Segment
from samewise.gpu.driver import Driver, Work
from samewise.gpu.kernels.kernel import Launch
from samewise.gpu.kernels.libraries import LibraryCall
from samewise.gpu.views import View
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.runtime.device import Stopwatch

Memory = dict[Tensor, torch.Tensor]


class _Launch(NamedTuple):
    """A kernel's `words` have a gap for each of `pointers`. `new` is allocated before it, and `dead` freed after."""

    kernel: Launch | LibraryCall
    entry: Any
    blocks: int
    words: list[int]
    pointers: list[tuple[int, Tensor]]
    new: list[Tensor]
    dead: list[Tensor]


class Launches:
    """The kernels of a segment, with their arguments for one set of sizes.

    Tensors come from PyTorch's allocator, which orders their reuse on the stream. `size` is their peak, in bytes.
    `calls` counts the runs so far, and `recordings` has one for each of the driver's circumstances.
    """

    def __init__(
        self,
        segment: Segment,
        value: Evaluator,
        entries: Mapping[str, Any],
        constants: Mapping[Tensor, torch.Tensor],
        driver: Driver,
    ) -> None:
        self.value, self._segment, self._driver = value, segment, driver
        self.calls = 0
        self.recordings: dict[Hashable, Work | None] = {}
        self._shapes = [value.shape(tensor.shape) for tensor in segment.live_out]
        self._counts = {
            each: int(value(each.size)) for each in (*segment.temporaries, *segment.live_in, *segment.live_out)
        }
        if any(count * tensor.dtype.itemsize >= 2**62 for tensor, count in self._counts.items()):
            raise MemoryError("this input needs more memory than any machine has")
        self.live_in_counts = [self._counts[tensor] for tensor in segment.live_in]
        kernels: list[Any] = [kernel for kernel in segment.kernels if value(kernel.tasks) > 0]
        tensors = [[each for each in kernel.parameters if isinstance(each, Tensor)] for kernel in kernels]
        self._constants = {each: constants[each] for own in tensors for each in own if each in constants}
        last = {each: k for k, own in enumerate(tensors) for each in own}
        known, temporaries = {*segment.live_in, *segment.flags, *self._constants}, set(segment.temporaries)
        self._steps: list[_Launch] = []
        held = self.size = sum(self._bytes(tensor) for tensor in segment.live_in)
        for k, (kernel, own) in enumerate(zip(kernels, tensors, strict=True)):
            new = [each for each in dict.fromkeys(own) if each not in known]
            dead = [each for each in dict.fromkeys(own) if last[each] == k and each in temporaries]
            known.update(new)
            held += sum(map(self._bytes, new))
            self.size = max(self.size, held + value(kernel.scratch))
            held -= sum(map(self._bytes, dead))
            if isinstance(kernel, LibraryCall):
                self._steps.append(
                    _Launch(kernel, None, 1, [], [], [t for t in new if t is not kernel.result.tensor], dead)
                )
                continue
            words = [0 if isinstance(each, Tensor) else as_word(value(each), each) for each in kernel.parameters]
            pointers = [(place, each) for place, each in enumerate(kernel.parameters) if isinstance(each, Tensor)]
            self._steps.append(_Launch(kernel, entries[kernel.name], value(kernel.tasks), words, pointers, new, dead))

    @property
    def count(self) -> int:
        return len(self._steps)

    def enqueue(
        self, live_in: Sequence[torch.Tensor], stream: int, stopwatch: Stopwatch | None = None
    ) -> list[torch.Tensor]:
        """The tensors that the segment gives, and then its flags if it has any."""
        segment = self._segment
        memory = {**self._constants, **dict(zip(segment.live_in, live_in, strict=True))}
        flags = [torch.empty(len(segment.flags), dtype=torch.bool, device=self._driver.device)] if segment.flags else []
        memory.update({tensor: flags[0][k : k + 1] for tensor, k in segment.flags.items()})
        for step in self._steps:
            for tensor in step.new:
                memory[tensor] = self._empty(tensor)
            if stopwatch is None:
                self._take(step, memory, stream)
            else:
                stopwatch(
                    step.kernel, self.value, self._driver.time(functools.partial(self._take, step, memory, stream))
                )
            for tensor in step.dead:
                del memory[tensor]
        # Autograd would refuse a later write to a view that was made here.
        given = (memory[each] if each in memory else self._empty(each) for each in segment.live_out)
        return [*(flat.view(shape).detach() for flat, shape in zip(given, self._shapes, strict=True)), *flags]

    def _take(self, step: _Launch, memory: Memory, stream: int) -> None:
        kernel, driver = step.kernel, self._driver
        if isinstance(kernel, LibraryCall):
            operands = [self._view(each, memory[each.tensor]) for each in kernel.operands]
            result = kernel.function(operands, *map(self.value, kernel.settings))
            memory[kernel.result.tensor] = self._laid_out(result, kernel.result)
            return
        words = step.words.copy()
        for place, tensor in step.pointers:
            words[place] = memory[tensor].data_ptr()
        if kernel.rounds is None:
            driver.launch(step.entry, step.blocks, kernel.threads, words, stream)
            return
        scratch = torch.empty(self.value(kernel.scratch), dtype=torch.uint8, device=driver.device)
        for number in range(self.value(kernel.rounds)):
            driver.launch(step.entry, step.blocks, kernel.threads, [*words, scratch.data_ptr(), number], stream)

    def _view(self, view: View, flat: torch.Tensor) -> torch.Tensor:
        shape = self.value.shape(view.shape)
        if 0 in shape:
            return flat.new_empty(shape)
        return flat.as_strided(shape, self.value.shape(view.strides), flat.storage_offset() + self.value(view.offset))

    def _laid_out(self, result: torch.Tensor, view: View) -> torch.Tensor:
        """The flat memory of a library's result, which is copied if its axes lie in another order than we expect."""
        shape, strides = self.value.shape(view.shape), self.value.shape(view.strides)
        result = result.reshape(shape)
        if (
            all(n == 1 or a == b for n, a, b in zip(shape, result.stride(), strides, strict=True))
            and not result.storage_offset()
        ):
            return result.as_strided((result.numel(),), (1,))
        flat = self._empty(view.tensor)
        self._view(view, flat).copy_(result)
        return flat

    def _empty(self, tensor: Tensor) -> torch.Tensor:
        return torch.empty(self._counts[tensor], dtype=torch_arrays().dtypes[tensor.dtype], device=self._driver.device)

    def _bytes(self, tensor: Tensor) -> int:
        return self._counts[tensor] * tensor.dtype.itemsize
