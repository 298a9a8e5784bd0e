"""What the programs of one model share, and the choice of a device for each."""

from __future__ import annotations

import dataclasses
import importlib.util
import threading

from samewise.codegen.targets import CUDA, GPU_TARGETS, target_to_run
from samewise.errors import CompileError, Unsupported
from samewise.ir.formats import PrecisionPlan
from samewise.options import Options, read_options
from samewise.runtime.cpu import Cpu
from samewise.runtime.device import Device
from samewise.system import forking, host


class Engine:
    """The devices, threads and locks of one model. If `gpu_target` is set, a trace that uses no GPU runs there."""

    def __init__(self, options: Options) -> None:
        self.options, name = options, options.target
        self.gpu_target = name if name in GPU_TARGETS else None
        try:
            self.cpu = Cpu(target_to_run(name), options.guards_pages)
        except Unsupported as refusal:
            raise CompileError(refusal.reason) from None
        self.threads = options.threads or host.available_cores()
        self.lock, self.state_lock = forking.awaited(threading.RLock()), forking.awaited(threading.RLock())
        self._gpus: dict[str, Device] = {}
        self.has_gpus = False
        # The formats of new variants, and how often the model has changed so that its plan could not be trusted.
        self.plan: PrecisionPlan | None = None
        self.changes = 0
        if self.gpu_target:
            self.gpu_target = _resolved(self.gpu_target)

    def twin(self) -> Engine:
        """One with the same settings, which shares nothing."""
        return Engine(self.options)

    def forget_plan(self) -> None:
        self.plan, self.changes = None, self.changes + 1

    def set_threads(self, count: int | None) -> None:
        """None stands for the default."""
        self.options = dataclasses.replace(self.options, threads=read_options(threads=count).threads)
        self.threads = self.options.threads or host.available_cores()

    def device_for(self, gpu: str | None) -> Device:
        """The device of a trace that used `gpu`, such as "cuda:0", or none. Raises `Unsupported` if it is unfit."""
        name = gpu or self.gpu_target
        if name is None:
            return self.cpu
        from samewise.gpu import open_driver
        from samewise.runtime.gpu import Gpu

        with self.lock:
            if name not in self._gpus:
                self._gpus[name], self.has_gpus = Gpu(open_driver(name), name), True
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
