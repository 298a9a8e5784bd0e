"""A generated GPU function, and the frame that every generator writes it in.

A kernel takes one 64-bit argument for each of its parameters, and its grid and its blocks have one axis. The text is
LLVM IR for NVPTX, whose only intrinsics of that target are those named here.
"""

from __future__ import annotations

from dataclasses import dataclass

from samewise.codegen.builder import Function, Register, module
from samewise.codegen.kernel import Flattener, Kernel, named
from samewise.ir.dtypes import INDEX
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Term, dtype_of
from samewise.ir.graph import Node
from samewise.ir.layout import Orders

THREAD_INDEX, BLOCK_INDEX = "llvm.nvvm.read.ptx.sreg.tid.x", "llvm.nvvm.read.ptx.sreg.ctaid.x"
BARRIER, SHUFFLE = "llvm.nvvm.barrier.cta.sync.aligned.all", "llvm.nvvm.shfl.sync.bfly.i32"
# Each is good to two units in the last place, and needs no branch.
QUICK_EXP2, QUICK_DIVISION = "llvm.nvvm.ex2.approx.ftz.f32", "llvm.nvvm.div.full"
# The names of libdevice's functions are those of C, after this.
LIBDEVICE = "__nv_"
WARP = 32
_REGISTERS = 1 << 16  # Of one block.


@dataclass(frozen=True)
class Context:
    """What a generator knows besides its node. If it `is_small`, indices have 32 bits.

    A node that `runs_once` takes even its constant sizes as arguments, so that those of one form share their code.
    """

    orders: Orders
    hint: Evaluator
    is_small: bool
    runs_once: bool


@dataclass(frozen=True)
class Launch(Kernel):
    """A kernel whose `tasks` are blocks of `threads`.

    One that has `rounds` is launched that often, with two more arguments: its `scratch`, and the number of the round.
    """

    threads: int
    rounds: Term | None = None


class Frame(Flattener):
    def __init__(self, context: Context) -> None:
        super().__init__(context.orders)
        self.context, self.function = context, Function("KERNEL", [], linkage="ptx_kernel")
        self.index_kind = "i32" if context.is_small else "i64"
        self._parameters: list[Tensor | Term] = []
        self._loaded: dict[Tensor | Expr, Register] = {}
        self._shared_bytes = 0

    def size(self, term: Term) -> Register:
        """A term that the sizes settle, as 64 bits."""
        if isinstance(term, Expr):
            if term not in self._loaded:
                self._loaded[term] = self._parameter(term, "i64")
            return self._loaded[term]
        is_baked = not self.context.runs_once or dtype_of(term) is not INDEX or -2 <= term <= 2
        return self.function.constant(term) if is_baked else self._parameter(term, "i64")

    def count(self, term: Term) -> Register:
        """`size`, at the width of an index."""
        return self.size(term).resize(self.index_kind)

    def pointer(self, tensor: Tensor) -> Register:
        """It is aligned to 16 bytes."""
        tensor = self._whole.get(tensor, tensor)
        if tensor not in self._loaded:
            self._loaded[tensor] = self._parameter(tensor, "ptr")
        return self._loaded[tensor]

    def round_arguments(self) -> tuple[Register, Register]:
        """The scratch and the number of the round. `finish` puts them after all other parameters."""
        return Register(self.function, "%scratch", "ptr"), Register(self.function, "%round", "i64")

    def thread(self) -> Register:
        return self.function.call(THREAD_INDEX, [], "i32")

    def block(self) -> Register:
        return self.function.call(BLOCK_INDEX, [], "i32").resize(self.index_kind, signed=False)

    def barrier(self) -> None:
        """Every thread of the block must come here."""
        self.function.call(BARRIER, [self.function.constant(0, "i32")])

    def shuffle(self, word: Register, flipped: int) -> Register:
        """The 32 bits of the thread whose index differs in the bits of `flipped`. All of the block must come here."""
        f = self.function
        every_lane, others = f.constant(-1, "i32"), [f.constant(each, "i32") for each in (flipped, WARP - 1)]
        return f.call(SHUFFLE, [every_lane, word, *others], "i32")

    def shared(self, size: int) -> Register:
        """At least that many bytes of the block's own. Every call gives the same ones."""
        self._shared_bytes = max(self._shared_bytes, size)
        return self.function.emit("addrspacecast ptr addrspace(3) @shared to ptr", "ptr")

    def finish(
        self, kind: str, node: Node, blocks: Term, threads: int, scratch: Term = 0, rounds: Term | None = None
    ) -> Launch:
        f = self.function
        if self._shared_bytes:
            f.declarations[f"@shared = internal addrspace(3) global [{self._shared_bytes} x i8] undef, align 16"] = None
        f.parameters += self.round_arguments() if rounds is not None else ()
        # Given the size of a block instead, ptxas spills to fit more blocks on a multiprocessor.
        name, text = named(kind, module(f, attributes=f'"nvvm.maxnreg"="{min(_REGISTERS // threads, 255)}"'))
        return Launch(name, text, tuple(self._parameters), blocks, 0, scratch, 0, kind, node, threads, rounds)

    def _parameter(self, meaning: Tensor | Term, kind: str) -> Register:
        self._parameters.append(meaning)
        self.function.parameters.append(register := Register(self.function, f"%p{len(self._parameters)}", kind))
        return register
