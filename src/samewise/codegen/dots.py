"""The instructions that multiply and add, as data, each with an emulation in plain vector code."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from samewise.codegen.builder import Register
from samewise.codegen.instructions import cast, kind_of
from samewise.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType


@dataclass(frozen=True)
class Dot:
    """An instruction that adds to each lane of `sum` the products of `depth` neighbours of `left` and of `right`.

    A core starts `per_cycle` of them in a cycle. `intrinsic` is LLVM's name, with `{bits}` for the width of a vector.
    One without an intrinsic is emulated. One that `only_multiplies` needs an addition after it. Integer sums
    wrap around. Where Winograd's inner product pays for narrow weights, it does the work of `paired_per_cycle`.

    One with several `rows` works on AMX's tiles. It is like `rows` dots for each of that many vectors of sums.
    """

    name: str
    left: DType
    right: DType
    sum: DType
    depth: int
    per_cycle: float
    intrinsic: str | None = None
    only_multiplies: bool = False
    rows: int = 1
    paired_per_cycle: float = 0

    @property
    def products_per_word(self) -> int:
        """The products of one instruction, for each 32 bits of its vectors."""
        return self.depth * 32 // self.sum.bits

    @property
    def rate(self) -> float:
        """The products of one cycle, for each 32 bits of its vectors."""
        return self.per_cycle * self.products_per_word * self.rows**2

    @property
    def step(self) -> int:
        """The depth that a mixed product takes in each round of its loop: a tile's row, or four dots."""
        return max(self.rows, 4) * self.depth

    @property
    def emulated(self) -> Dot:
        return dataclasses.replace(self, intrinsic=None)

    def add(self, sums: Register, left: Register, right: Register) -> Register:
        """`left` and `right` have `depth` lanes for each lane of `sums`."""
        f = sums.function
        if self.left is FLOAT32:
            return f.fma(left, right, sums)
        if self.intrinsic is None:
            return self._in_floats(sums, left, right) if self.sum.is_float else sums + self._emulated(left, right)
        if self.left is BFLOAT16:
            left, right = left.convert("bitcast", "bfloat"), right.convert("bitcast", "bfloat")
        name = self.intrinsic.format(bits=sums.lanes * self.sum.bits)
        if self.only_multiplies:
            total = sums + f.call(name, [left, right], sums.kind, sums.lanes)
            # LLVM would regroup a chain of additions, and run out of registers. It cannot see through this.
            return f.invoke('asm sideeffect "", "=v,0"', [total], total.kind, total.lanes)
        return f.call(name, [sums, left, right], sums.kind, sums.lanes)

    def _in_floats(self, sums: Register, left: Register, right: Register) -> Register:
        """The real ones differ from this, and from each other, in how they round a sum. They also flush denormals."""
        f = sums.function
        for k in range(self.depth):
            a, b = (cast(f.shuffle(x, x, range(k, x.lanes, self.depth)), self.left, self.sum) for x in (left, right))
            sums = f.fma(a, b, sums)
        return sums

    def _emulated(self, left: Register, right: Register) -> Register:
        f = left.function
        products = left.resize("i32", self.left.is_signed) * right.resize("i32", self.right.is_signed)
        parts = (f.shuffle(products, products, range(k, products.lanes, self.depth)) for k in range(self.depth))
        total = functools.reduce(Register.__add__, parts)
        if self.sum.bits < 32:
            # The products of one instruction saturate before they are added.
            total = f.minimum(f.maximum(total, self.sum.lowest), self.sum.highest)
        return total.resize(kind_of(self.sum))


FMA = Dot("fma", FLOAT32, FLOAT32, FLOAT32, 1, 2)

# Their additions take the place of a multiplication now and then.
PMADDWD = Dot("vpmaddwd", INT16, INT16, INT32, 2, 1.55, "llvm.x86.avx2.pmadd.wd", True, paired_per_cycle=1.6)
PMADDUBSW = Dot("vpmaddubsw", UINT8, INT8, INT16, 2, 1.55, "llvm.x86.avx2.pmadd.ub.sw", only_multiplies=True)
# On Intel's cores, additions of 512 bits have no port of their own.
PMADDWD_512 = dataclasses.replace(PMADDWD, per_cycle=1.05, paired_per_cycle=0, intrinsic="llvm.x86.avx512.pmaddw.d.512")
PMADDUBSW_512 = dataclasses.replace(PMADDUBSW, per_cycle=1.05, intrinsic="llvm.x86.avx512.pmaddubs.w.512")
DPWSSD = Dot("vpdpwssd", INT16, INT16, INT32, 2, 2, "llvm.x86.avx512.vpdpwssd.{bits}")
DPBUSD = Dot("vpdpbusd", UINT8, INT8, INT32, 4, 2, "llvm.x86.avx512.vpdpbusd.{bits}")
SDOT = Dot("sdot", INT8, INT8, INT32, 4, 2, "llvm.aarch64.neon.sdot.v4i32.v16i8")
DPBF16PS = Dot("vdpbf16ps", BFLOAT16, BFLOAT16, FLOAT32, 2, 2, "llvm.x86.avx512bf16.dpbf16ps.{bits}")
BFDOT = Dot("bfdot", BFLOAT16, BFLOAT16, FLOAT32, 2, 2, "llvm.aarch64.neon.bfdot.v4f32.v8bf16")
# One can start every 16 cycles, but the second-level cache does not deliver a tile for each in that time.
TDPBF16PS = Dot("tdpbf16ps", BFLOAT16, BFLOAT16, FLOAT32, 2, 1 / 28, "llvm.x86.tdpbf16ps", rows=16)
TDPBSSD = Dot("tdpbssd", INT8, INT8, INT32, 4, 1 / 28, "llvm.x86.tdpbssd", rows=16)
