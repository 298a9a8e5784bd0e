"""The back end for NVIDIA GPUs.

`passes/` and `kernels/` turn a lowered graph into launches of our own kernels and calls of PyTorch's libraries, and
`runtime/gpu.py` runs them through a `Driver`: that of `cuda`, or that of `simulator`, which needs no GPU.
"""

from __future__ import annotations

from samewise.codegen.targets import SIMULATED_CUDA
from samewise.errors import DeviceFailure
from samewise.gpu.driver import Driver


def open_driver(name: str) -> Driver:
    """That of the simulator, or of a GPU such as "cuda:0"."""
    if name == SIMULATED_CUDA:
        from samewise.gpu.simulator import Simulator

        return Simulator()
    try:
        from samewise.gpu.cuda import driver_of
    except ImportError as error:
        raise DeviceFailure(f'a GPU needs the module {error.name}: pip install "samewise[cuda]"') from error
    return driver_of(name)
