"""The instructions that multiply and add, as data, each with an emulation in plain vector code."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass

from samewise.codegen.builder import Register
from samewise.codegen.instructions import kind_of
from samewise.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType


class Form(enum.Enum):
    """How an instruction takes its operands."""

    ADDS = "sums, left and right give the new sums"
    ADDS_WORDS = "the same, with left and right passed in the type of the sums"
    MULTIPLIES = "left and right give what is to be added"


@dataclass(frozen=True)
class Dot:
    """An instruction that adds to each lane of `sum` the products of `depth` neighbours of `left` and of `right`.

    A core starts `per_cycle` of them in a cycle. `intrinsic` is LLVM's name, with `{bits}` for the width of a vector.
    One without an intrinsic is emulated. Integer sums wrap around.
    """

    name: str
    left: DType
    right: DType
    sum: DType
    depth: int
    per_cycle: float
    intrinsic: str | None = None
    form: Form = Form.ADDS

    @property
    def products_per_word(self) -> int:
        """The products of one instruction, for each 32 bits of its vectors."""
        return self.depth * 32 // self.sum.bits

    def add(self, sums: Register, left: Register, right: Register) -> Register:
        """`left` and `right` have `depth` lanes for each lane of `sums`."""
        f = sums.function
        if self.sum.is_float:
            return f.fma(left, right, sums)
        if self.intrinsic is None:
            return sums + self._emulated(left, right)
        name = self.intrinsic.format(bits=sums.lanes * self.sum.bits)
        if self.form is Form.MULTIPLIES:
            return sums + f.call(name, [left, right], sums.kind, sums.lanes)
        if self.form is Form.ADDS_WORDS:
            left, right = left.reinterpret(sums.kind), right.reinterpret(sums.kind)
        return f.call(name, [sums, left, right], sums.kind, sums.lanes)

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

# These two need an addition each, which takes the place of a multiplication now and then.
PMADDWD = Dot("vpmaddwd", INT16, INT16, INT32, 2, 1.7, "llvm.x86.avx2.pmadd.wd", Form.MULTIPLIES)
PMADDUBSW = Dot("vpmaddubsw", UINT8, INT8, INT16, 2, 1.7, "llvm.x86.avx2.pmadd.ub.sw", Form.MULTIPLIES)
# With 512 bits, additions have no ports of their own, but the one for 16 bits still does twice the work.
PMADDWD_512 = Dot("vpmaddwd", INT16, INT16, INT32, 2, 1, "llvm.x86.avx512.pmaddw.d.512", Form.MULTIPLIES)
PMADDUBSW_512 = Dot("vpmaddubsw", UINT8, INT8, INT16, 2, 1, "llvm.x86.avx512.pmaddubs.w.512", Form.MULTIPLIES)
DPWSSD = Dot("vpdpwssd", INT16, INT16, INT32, 2, 2, "llvm.x86.avx512.vpdpwssd.{bits}", Form.ADDS_WORDS)
DPBUSD = Dot("vpdpbusd", UINT8, INT8, INT32, 4, 2, "llvm.x86.avx512.vpdpbusd.{bits}", Form.ADDS_WORDS)
SDOT = Dot("sdot", INT8, INT8, INT32, 4, 2, "llvm.aarch64.neon.sdot.v4i32.v16i8")
