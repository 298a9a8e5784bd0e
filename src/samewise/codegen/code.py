"""LLVM IR -> code that can be called, compiling only what neither this process nor the cache has."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

from samewise.codegen import llvm
from samewise.codegen.kernel import Kernel
from samewise.codegen.targets import Target
from samewise.system import cache, host

# The library that holds each kernel, for as long as some model uses it.
_linked: weakref.WeakValueDictionary[tuple[str, str], llvm.Library] = weakref.WeakValueDictionary()


def object_codes(texts: Sequence[str], target: Target, threads: int = 1) -> list[bytes]:
    setting = f"{llvm.version()} {llvm.PIPELINE} {host.triple(target.architecture)} {target}"
    keys = {text: cache.key_of(f"{setting}\n{text}") for text in texts}
    found = {text: code for text, key in keys.items() if (code := cache.read(key)) is not None}
    missing = [text for text in keys if text not in found]
    for text, code in zip(missing, llvm.object_codes(missing, target, threads), strict=True):
        found[text] = code
        cache.write(keys[text], code)
    return [found[text] for text in texts]


def link_module(text: str, names: Sequence[str], target: Target) -> llvm.Library:
    return llvm.Library(object_codes([text], target), names)


def link(kernels: Iterable[Kernel], target: Target, threads: int = 1) -> dict[str, llvm.Library]:
    """The library of each kernel, by name. Keep it while the kernel may run."""
    texts = {kernel.name: kernel.text for kernel in kernels}
    found = {name: library for name in texts if (library := _linked.get((target.name, name))) is not None}
    if missing := [name for name in texts if name not in found]:
        library = llvm.Library(object_codes([texts[name] for name in missing], target, threads), missing)
        for name in missing:
            found[name] = _linked[target.name, name] = library
    return found
