"""With SAMEWISE_DUMP=folder: the graph after each pass, and each kernel as LLVM IR and as assembly."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

from samewise.codegen.kernel import Kernel
from samewise.ir.checker import check
from samewise.ir.graph import Graph
from samewise.ir.printer import listing


class Dump:
    """The files of one program, in a folder of their own."""

    def __init__(self, root: Path | None) -> None:
        self._folder: Path | None = None
        self._graphs = itertools.count()
        if root is not None:
            root.mkdir(parents=True, exist_ok=True)
            folders = (root / f"program{number}" for number in itertools.count())
            self._folder = next(folder for folder in folders if not folder.exists())
            self._folder.mkdir(exist_ok=True)

    @property
    def is_wanted(self) -> bool:
        return self._folder is not None

    def graph(self, name: str, graph: Graph) -> None:
        if self._folder is not None:
            (self._folder / f"{next(self._graphs):02}_{name}.txt").write_text(listing(graph), "utf-8")
            check(graph)

    def kernels(self, kernels: Iterable[Kernel], assembly: Callable[[Kernel], str | None]) -> None:
        if self._folder is not None:
            for name, kernel in {kernel.name: kernel for kernel in kernels}.items():
                if (listed := assembly(kernel)) is not None:
                    (self._folder / f"{name}.ll").write_text(kernel.text)
                    (self._folder / f"{name}.s").write_text(listed)
