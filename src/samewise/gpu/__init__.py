"""The back end for NVIDIA GPUs.

`passes/` and `kernels/` turn a lowered graph into launches of our own kernels and calls of PyTorch's libraries, and
`device` runs them through a `Driver`: that of `cuda`, or that of `simulator`, which needs no GPU.
"""

from __future__ import annotations

from samewise.errors import DeviceFailure
from samewise.runtime.device import Device
from samewise.target.cpu import SIMULATED_CUDA


def open_gpu(name: str) -> Device:
    """A device for one model, on the simulator or on a GPU such as "cuda:0"."""
    from samewise.gpu.device import Gpu

    if name == SIMULATED_CUDA:
        from samewise.gpu.simulator import Simulator

        return Gpu(Simulator())
    try:
        from samewise.gpu.cuda import driver_of
    except ImportError as error:
        raise DeviceFailure(f'a GPU needs the module {error.name}: pip install "samewise[cuda]"') from error
    return Gpu(driver_of(name))
