"""A kernel's LLVM IR -> PTX, which a GPU's driver turns into machine code."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from llvmlite import binding

from samewise.codegen import llvm
from samewise.errors import DeviceFailure
from samewise.gpu.kernels.kernel import LIBDEVICE
from samewise.system import cache

# Compute capabilities. The first has bfloat16, and the drivers of later GPUs compile the PTX of the second.
OLDEST_ARCHITECTURE, _NEWEST_ARCHITECTURE = 80, 90
_TRIPLE = "nvptx64-nvidia-cuda"
# The first version in which a kernel may have over 512 arguments. It came with CUDA 12.1.
_VERSION = "+ptx81"


def assembly(text: str, architecture: int) -> str:
    chip = f"sm_{_NEWEST_ARCHITECTURE if architecture >= _NEWEST_ARCHITECTURE else OLDEST_ARCHITECTURE}"
    key = cache.key_of(f"{llvm.version()} {llvm.PIPELINE} {chip} {_VERSION}\n{text}")
    if (stored := cache.read(key)) is None:
        with llvm.LOCK:
            machine = _machine(chip)
            with llvm.optimised(text, machine, _link_libdevice if f"@{LIBDEVICE}" in text else None) as module:
                stored = machine.emit_assembly(module).encode()
        cache.write(key, stored)
    return stored.decode()


@functools.cache
def _machine(chip: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(_TRIPLE).create_target_machine(chip, _VERSION, opt=2)


def _link_libdevice(module: Any, context: Any, machine: Any) -> None:
    """NVIDIA's functions of floats, which eager's own kernels call too."""
    own = {each.name for each in module.functions if not each.is_declaration}
    with binding.parse_bitcode(_libdevice(), context) as library:
        library.triple, library.data_layout = module.triple, module.data_layout
        module.link_in(library)
    for function in module.functions:
        if not function.is_declaration and function.name not in own:
            function.linkage = "internal"
    passes = binding.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_always_inliner_pass()
    passes.run(module, llvm.pass_builder(machine))


@functools.cache
def _libdevice() -> bytes:
    from cuda import pathfinder

    try:
        return Path(pathfinder.find_bitcode_lib("device")).read_bytes()
    except pathfinder.BitcodeLibNotFoundError as error:
        raise DeviceFailure('its functions of floats need libdevice: pip install "samewise[cuda]"') from error
