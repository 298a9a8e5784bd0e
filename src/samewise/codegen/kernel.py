"""A generated function, and the frame that every generator writes it in.

A kernel is `void (i64* arguments, ptr* bases, i64 first, i64 last, ptr scratch)`, and does tasks `first` to `last`.
A tensor takes two arguments: a position in `bases`, and an offset in bytes. Nearly every whole number is an
argument too, even a constant one, so that layers of one form share their code.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samewise.codegen.builder import Function, Register, Variable, module
from samewise.codegen.targets import Target
from samewise.ir import numbers
from samewise.ir.dtypes import INDEX
from samewise.ir.elements import Tensor, load
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import Expr, Shape, Term, dtype_of, symbol
from samewise.ir.graph import Node
from samewise.ir.layout import address
from samewise.ir.rewriting import replace_loads

# The threads of the call that is being planned.
THREADS = symbol("threads", low=1, high=1 << 16)


@dataclass(frozen=True)
class Context:
    """What a generator knows besides its node."""

    target: Target
    orders: Mapping[Tensor, tuple[int, ...]]
    hint: Evaluator
    # What `reuse.py` keeps of each form of node.
    generated: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)


class Region(NamedTuple):
    """How a kernel can compute just a band of its output, as a stage of a chain. For rows, see `ir/bands.py`.

    Its work is so many `units`, in the order of the rows and as many for each `alignment` rows of an image. That must
    hold at every size, since a chain that is planned for a batch runs on slices of it. A stage is asked for a range of
    units, by a call with the bits of `last` inverted. They are its tasks, unless it lays those over `Frame.units`.
    """

    units: Term
    alignment: int = 1


class Units(NamedTuple):
    """A call's range of the units of a `Region`: all of them, unless it is a stage."""

    start: Register
    end: Register


@dataclass(frozen=True)
class Kernel:
    """`cycles` guesses the time of all tasks on one core. `scratch` is in bytes, for each thread."""

    name: str
    text: str
    parameters: tuple[Tensor | Term, ...]
    tasks: Term
    cycles: Term
    scratch: Term
    flops: Term
    kind: str
    node: Node
    region: Region | None = field(default=None, kw_only=True)


class Flattener:
    """Rewrites loads by their address in memory."""

    def __init__(self, orders: Mapping[Tensor, tuple[int, ...]]) -> None:
        self._orders = orders
        self._flat: dict[Tensor, Tensor] = {}
        self._whole: dict[Tensor, Tensor] = {}

    def flat(self, tensor: Tensor) -> Tensor:
        """The same memory with one axis."""
        if tensor not in self._flat:
            self._flat[tensor] = Tensor(tensor.name, tensor.dtype, (tensor.size,), tensor.low, tensor.high)
            self._whole[self._flat[tensor]] = tensor
        return self._flat[tensor]

    def address(self, tensor: Tensor, indices: Shape) -> Term:
        return address(tensor, self.flattened_all(indices), self._orders)

    def flattened(self, term: Term) -> Term:
        """`term`, with each load by its address."""

        def by_address(tensor: Tensor, indices: Shape, mask: Term) -> Term:
            return load(self.flat(tensor), (address(tensor, indices, self._orders),), mask)

        return replace_loads(term, by_address)

    def flattened_all(self, terms: Sequence[Term]) -> Shape:
        return tuple(map(self.flattened, terms))


class Frame(Flattener):
    def __init__(self, context: Context) -> None:
        super().__init__(context.orders)
        self.context, self.target = context, context.target
        self.function = Function("KERNEL", ["ptr", "ptr", "i64", "i64", "ptr"])
        self._arguments, self._bases, self.first, self.last, self._scratch = self.function.parameters
        self._parameters: list[Tensor | Term] = []
        self._helpers: list[Function] = []
        self._words = 0
        self._scratch_size: Term = 0
        self._loaded: dict[Tensor | Expr, Register] = {}
        self.region: Region | None = None

    def size(self, term: Term) -> Register:
        """A term that the sizes settle, as 64 bits."""
        if not isinstance(term, Expr) and dtype_of(term) is INDEX and -2 <= term <= 2:
            return self.function.constant(term)
        if term in self._loaded:
            return self._loaded[term]
        self._parameters.append(term)
        with self.function.at_entry():
            register = self._next_word()
        if isinstance(term, Expr):
            self._loaded[term] = register
        return register

    def pointer(self, tensor: Tensor) -> Register:
        tensor = self._whole.get(tensor, tensor)
        if tensor not in self._loaded:
            self._parameters.append(tensor)
            with self.function.at_entry():
                base = self.function.load(self._bases.at(self._next_word(), "ptr"), "ptr")
                self._loaded[tensor] = base.at(self._next_word(), "i8")
        return self._loaded[tensor]

    def scratch(self, size: Term) -> Register:
        """That many bytes of the thread's own, aligned to a cache line."""
        offset = self.size(self._scratch_size)
        self._scratch_size += (size + 63) // 64 * 64
        with self.function.at_entry():
            return self._scratch.at(offset, "i8")

    def memory(self) -> Variable:
        """A word that lasts from one of a thread's calls to its next within a job. The planner starts it at -1."""
        assert self._scratch_size == 0, "it is the first word of the scratch"
        return Variable(self.scratch(8), "i64", 1)

    def call_helper(self, arguments: Sequence[Register]) -> Function:
        """Calls a new function, and gives it to be written."""
        helper = Function(f"helper{len(self._helpers)}", [each.kind for each in arguments], linkage="internal")
        self._helpers.append(helper)
        self.function.invoke(f"@{helper.name}", arguments)
        return helper

    @property
    def is_stage(self) -> Register:
        return self.last < 0

    def units(self, total: Term) -> Units:
        """For a kernel that lays its tasks over the units that it is asked for."""
        f, is_stage = self.function, self.is_stage
        return Units(f.select(is_stage, self.first, 0), f.select(is_stage, ~self.last, self.size(total)))

    @contextlib.contextmanager
    def tasks(self, counts: Sequence[Term | Register], units: Units | None = None) -> Iterator[list[Register]]:
        """Loops over this call's tasks, and gives each one's place in a grid of `counts`.

        If the grid is laid over some `units`, a stage does all of it.
        """
        f, first, last = self.function, self.first, self.function.maximum(self.last, ~self.last)

        def count_of(count: Term | Register) -> Register:
            return count if isinstance(count, Register) else self.size(count)

        limits = [count_of(count) for count in counts[1:]]
        if units is not None:
            everything = functools.reduce(Register.__mul__, limits, count_of(counts[0]))
            first, last = f.select(self.is_stage, 0, first), f.select(self.is_stage, everything, last)
        rest, digits = first, []
        for limit in reversed(limits):
            digits.append(f.variable(rest % limit))
            rest = rest // limit
        digits.append(f.variable(rest))
        with f.loop(first, last):
            place = [digit.get() for digit in digits]
            yield place[::-1][: len(counts)]
            carry = f.constant(1)
            for digit, now, limit in zip(digits, place, reversed(limits), strict=False):
                wraps = (following := now + carry).equals(limit)
                digit.set(f.select(wraps, 0, following))
                carry = wraps.resize("i64", signed=False)
            digits[-1].set(place[-1] + carry)

    def finish(self, kind: str, node: Node, tasks: Term, cycles: Term, flops: Term = 0) -> Kernel:
        name, text = named(kind, module(self.function, *self._helpers))
        parameters = tuple(self._parameters)
        return Kernel(name, text, parameters, tasks, cycles, self._scratch_size, flops, kind, node, region=self.region)

    def _next_word(self) -> Register:
        self._words += 1
        return self.function.load(self._arguments.at(self._words - 1, "i64"), "i64")


def named(kind: str, text: str) -> tuple[str, str]:
    """A name that the text settles, and the text with its function `KERNEL` so named."""
    name = f"{kind}_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    return name, text.replace("@KERNEL", f"@{name}")


def as_word(value: Any, term: Term) -> int:
    """The value of a term as a kernel takes it: its bits, as a signed number."""
    bits = numbers.to_bits(value, dtype_of(term)) if isinstance(value, float) else int(value)
    return (bits + 2**63) % 2**64 - 2**63
