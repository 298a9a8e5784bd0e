"""What the programs of one model share, and the choice of a device for each."""

from __future__ import annotations

import importlib.util
import os
import threading

from samewise.errors import CompileError, Unsupported
from samewise.runtime.cpu import Cpu
from samewise.runtime.device import Device
from samewise.runtime.folding import Store
from samewise.runtime.pool import thread_count
from samewise.target.cpu import CUDA, GPU_TARGETS, target_to_run


class Engine:
    """`target` and `threads` are as for `samewise.compile`. A model that uses no GPU runs on `gpu_target`, if set."""

    def __init__(self, target: str | None = None, threads: int | None = None) -> None:
        name = self._name = target or os.environ.get("SAMEWISE_TARGET")
        self.gpu_target = name if name in GPU_TARGETS else None
        try:
            self.cpu = Cpu(target_to_run(name))
        except Unsupported as refusal:
            raise CompileError(refusal.reason) from None
        self.threads = thread_count(threads)
        self.lock, self.state_lock = threading.RLock(), threading.RLock()
        self._gpus: dict[str, Device] = {}
        self.has_gpus = False
        if self.gpu_target:
            self.gpu_target = _resolved(self.gpu_target)

    def twin(self) -> Engine:
        """One with the same settings, which shares nothing."""
        return Engine(self._name, self.threads)

    def forget_weights(self) -> None:
        """Code that is built from now on folds the weights anew. Older code keeps what it has."""
        for device in (self.cpu, *self._gpus.values()):
            device.store = Store()

    def device_for(self, gpu: str | None) -> Device:
        """The device of a trace that used `gpu`, such as "cuda:0", or none. Raises `Unsupported` if it is unfit."""
        name = gpu or self.gpu_target
        if name is None:
            return self.cpu
        from samewise.gpu import open_gpu

        with self.lock:
            if name not in self._gpus:
                self._gpus[name], self.has_gpus = open_gpu(name), True
            return self._gpus[name]


def _resolved(target: str) -> str:
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(f'the target {target} needs PyTorch: pip install "samewise[cuda]"', name="torch")
    import torch

    if target != CUDA:
        return target
    if not torch.cuda.is_available():
        raise ValueError("the target cuda needs an NVIDIA GPU, and PyTorch finds none")
    return f"cuda:{torch.cuda.current_device()}"
