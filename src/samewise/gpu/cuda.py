"""The `Driver` of a real GPU, on `cuda-bindings` and in PyTorch's context. No other file needs the hardware."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from cuda.bindings import driver as cu

from samewise.capture import private
from samewise.errors import DeviceFailure
from samewise.gpu import ptx
from samewise.gpu.driver import Work
from samewise.gpu.kernels.kernel import Launch
from samewise.system import affinity

_MOST_ARGUMENTS = 4095
# A recording keeps its memory, so none may need over this share of the GPU's. Launches cost little beside such work.
_RECORDED_SHARE = 1 / 64


def _checked(outcome: tuple[Any, ...]) -> Any:
    """Each function of the bindings returns its status, and then its result if it has one."""
    if outcome[0]:
        raise DeviceFailure(f"the GPU's driver reports {outcome[0].name}")
    return outcome[-1]


class Cuda:
    """One serves a GPU for the life of the process, as do the kernels that it loads."""

    def __init__(self, device: torch.device) -> None:
        self.device, properties = device, torch.cuda.get_device_properties(device)
        self._architecture, self._memory = 10 * properties.major + properties.minor, properties.total_memory
        if self._architecture < ptx.OLDEST_ARCHITECTURE:
            raise DeviceFailure(f"{properties.name} is older than compute capability {ptx.OLDEST_ARCHITECTURE / 10}")
        _checked(cu.cuInit(0))
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(_checked(cu.cuDeviceGet(device.index))))
        self._entries: dict[str, Any] = {}
        self._recorders: dict[int, _Recorder] = {}
        # A launch takes the address of each argument, and has copied them when it returns.
        self._lock, self._words = threading.RLock(), (ctypes.c_int64 * _MOST_ARGUMENTS)()
        self._addresses = (ctypes.c_int64 * _MOST_ARGUMENTS)(
            *range(ctypes.addressof(self._words), ctypes.addressof(self._words) + 8 * _MOST_ARGUMENTS, 8)
        )

    def load(self, kernels: Sequence[Launch], threads: int) -> tuple[dict[str, Any], object]:
        def load_one(kernel: Launch) -> None:
            image = ptx.assembly(kernel.text, self._architecture).encode() + b"\0"
            _checked(cu.cuCtxSetCurrent(self._context))
            module = _checked(cu.cuModuleLoadData(image))
            self._entries[kernel.name] = _checked(cu.cuModuleGetFunction(module, kernel.name.encode()))

        with affinity.unpinned(), ThreadPoolExecutor(threads, "samewise-ptx") as pool:
            list(pool.map(load_one, [kernel for kernel in kernels if kernel.name not in self._entries]))
        return self._entries, None

    @contextlib.contextmanager
    def current(self) -> Iterator[int]:
        with torch.cuda.device(self.device.index):
            _checked(cu.cuCtxSetCurrent(self._context))  # A new thread has none until PyTorch launches a kernel.
            yield private.current_stream(self.device.index)

    def launch(self, entry: Any, blocks: int, threads: int, words: Sequence[int], stream: int) -> None:
        with self._lock:
            self._words[: len(words)] = list(words)
            _checked(
                cu.cuLaunchKernel(entry, blocks, 1, 1, threads, 1, 1, 0, stream, ctypes.addressof(self._addresses), 0)
            )

    def finish(self) -> None:
        torch.cuda.current_stream().synchronize()

    def time(self, work: Callable[[], None]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def circumstances(self, stream: int) -> Hashable | None:
        # Under the user's own capture, the launches simply join that graph.
        return None if torch.cuda.is_current_stream_capturing() else (stream, *private.library_settings())

    def record(self, work: Callable[..., list[torch.Tensor]], like: Sequence[torch.Tensor], size: int) -> Work | None:
        if size > _RECORDED_SHARE * self._memory:
            return None
        if not private.is_allocator_caching():
            return None  # What is freed during the capture would be gone before the first replay.
        stream = torch.cuda.current_stream()
        with self._lock:
            if stream.cuda_stream not in self._recorders:
                self._recorders[stream.cuda_stream] = _Recorder(stream)
        return self._recorders[stream.cuda_stream].record(work, like, size)


class _Recorder:
    """Makes CUDA graphs for one stream. They run one after another, so all of them work in one pool of memory.

    The pool is never freed, since PyTorch's libraries keep their workspaces in it.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._lock, self._pool = stream, threading.RLock(), torch.cuda.MemPool()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._pool))
        # PyTorch's own streams are shared out in turn, and nobody else may use one that is being captured.
        handle = int(_checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self._own = torch.cuda.ExternalStream(handle)  # type: ignore[no-untyped-call]

    def record(self, work: Callable[..., list[torch.Tensor]], like: Sequence[torch.Tensor], size: int) -> Work | None:
        own = self._own.cuda_stream
        with self._lock, torch.cuda.stream(self._own), torch.cuda.use_mem_pool(self._pool):
            self._own.wait_stream(self._stream)
            try:
                # Blocks are cut from this one, so the pool grows by doubling, and not with every larger size.
                torch.empty(1 << size.bit_length(), dtype=torch.uint8, device=self._own.device)
                inputs = [each.clone() for each in like]
                work(inputs, own)  # The libraries set themselves up for this thread and stream.
                _checked(cu.cuStreamBeginCapture(own, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
                try:
                    outputs = work(inputs, own)
                finally:
                    graph = _checked(cu.cuStreamEndCapture(own))
            except (RuntimeError, DeviceFailure):
                return None  # The same work has just run without a recording, and can go on so.
            finally:
                self._stream.wait_stream(self._own)
        executable = _checked(cu.cuGraphInstantiate(graph, 0))
        _checked(cu.cuGraphDestroy(graph))
        sources = [(each.data_ptr(), each.nbytes) for each in inputs]
        results = [(each.data_ptr(), each.nbytes, each.shape, each.dtype) for each in outputs]
        stream, device, lock = cu.CUstream(self._stream.cuda_stream), self._own.device, self._lock

        def replay(given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            with lock:
                for tensor, (address, count) in zip(given, sources, strict=True):
                    _checked(cu.cuMemcpyDtoDAsync(address, tensor.data_ptr(), count, stream))
                _checked(cu.cuGraphLaunch(executable, stream))
                made = [torch.empty(shape, dtype=dtype, device=device) for _, _, shape, dtype in results]
                for tensor, (address, count, _, _) in zip(made, results, strict=True):
                    _checked(cu.cuMemcpyDtoDAsync(tensor.data_ptr(), address, count, stream))
            return made

        weakref.finalize(replay, cu.cuGraphExecDestroy, executable).atexit = False
        return replay


@functools.cache
def driver_of(name: str) -> Cuda:
    return Cuda(torch.device(name))
