"""LLVM IR -> an object file -> code in this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llvmlite import binding

from samewise.codegen.targets import Target
from samewise.system import affinity, forking, host

# Cached code is keyed by this: change it with the options and passes below.
PIPELINE = 1
# Each thread holds a module and a code generator in memory, and parsing is not shared out.
_MOST_THREADS, _TEXTS_PER_THREAD = 6, 3

LOCK = forking.awaited(threading.RLock())
# llvmlite takes this one around every call, as when the garbage collector frees a module.
forking.awaited(binding.ffi.lib._lock._lock)
_libraries = itertools.count()


@functools.cache
def _machine(target: Target, thread: int = 0) -> Any:
    """One serves one thread at a time."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(host.triple(target.architecture))
    return machine.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


@contextlib.contextmanager
def parsed(*texts: str) -> Iterator[tuple[Any, Any]]:
    """One module of all the texts, and a context of its own: the global one would keep every constant for ever.

    Both are freed at the end. If a traceback kept them, a collection might free the context first, which is fatal.
    """
    with binding.create_context() as context, binding.parse_assembly(texts[0], context) as module:
        for text in texts[1:]:
            with binding.parse_assembly(text, context) as part:
                module.link_in(part)
        yield module, context


@contextlib.contextmanager
def optimised(text: str, machine: Any, link: Callable[[Any, Any, Any], None] | None = None) -> Iterator[Any]:
    """Use it under `LOCK`. `link` is first given the module, its context and the machine, to add what it calls."""
    with parsed(text) as (module, context):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if link is not None:
            link(module, context, machine)
        if "presplitcoroutine" in text:  # Only whole pipelines have the passes for coroutines.
            builder = pass_builder(machine)
            builder.getModulePassManager().run(module, builder)
        # The generators have hoisted, vectorised and unrolled already, and the full pipeline takes as long as the rest.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.run(module, pass_builder(machine))
        yield module


def pass_builder(machine: Any) -> Any:
    return binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=1))


def object_code(text: str, target: Target) -> bytes:
    with LOCK, optimised(text, _machine(target)) as module:
        return bytes(_machine(target).emit_object(module))


def object_codes(texts: Sequence[str], target: Target, threads: int) -> list[bytes]:
    threads = min(threads, _MOST_THREADS, len(texts) // _TEXTS_PER_THREAD)
    # The function behind `emit_object`, without llvmlite's lock. Each module has its own context, so none is needed.
    emit = getattr(getattr(binding.ffi.lib, "LLVMPY_TargetMachineEmitToMemory", None), "_cfn", None)
    done: dict[str, bytes] = {}
    if threads > 1 and emit is not None:
        waiting = iter(sorted(texts, key=len, reverse=True))
        # Whatever no thread gets done is done below, where an error is raised in the usual way.
        with (
            LOCK,
            affinity.unpinned(),
            contextlib.suppress(RuntimeError),
            ThreadPoolExecutor(threads, "samewise-llvm") as pool,
        ):
            for thread in range(threads):
                pool.submit(done.update, _emitted(emit, waiting, _machine(target, thread)))
    return [done.get(text) or object_code(text, target) for text in texts]


def _emitted(emit: Any, texts: Iterator[str], machine: Any) -> Iterator[tuple[str, bytes]]:
    library = binding.ffi.lib
    for text in texts:
        with binding.ffi.OutputString() as error, optimised(text, machine) as module:
            buffer = emit(machine, module, 1, error)
        if buffer:
            code = ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
            library.LLVMPY_DisposeMemoryBuffer(buffer)
            yield text, code


def assembly(text: str, target: Target) -> str:
    with LOCK, optimised(text, _machine(target)) as module:
        return str(_machine(target).emit_assembly(module))


def version() -> str:
    return ".".join(map(str, binding.llvm_version_info))


@functools.cache
def _linker() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    ctypes.CDLL(host.MATH_LIBRARY, ctypes.RTLD_GLOBAL)
    return binding.create_lljit_compiler(use_jit_link=True)


class Library:
    """Linked code. It is unmapped when this object dies."""

    def __init__(self, objects: Iterable[bytes], names: Iterable[str]) -> None:
        names = list(names)
        with LOCK:
            builder = binding.JITLibraryBuilder().add_current_process()
            for code in objects:
                builder.add_object_img(code)
            for name in names:
                builder.export_symbol(name)
            self._tracker = builder.link(_linker(), f"samewise{next(_libraries)}")
        self.addresses: Mapping[str, int] = {name: self._tracker[name] for name in names}
