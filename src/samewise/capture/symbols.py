"""Numbers that remember where they came from.

To PyTorch they are a `SymInt` or a `SymFloat`, which C++ carries to the dispatcher untouched. To Python they are an
`int` or a `float`: `isinstance` says so, and their arithmetic is Python's own rather than PyTorch's imitation of it.
Nothing symbolic is a bool: `is True` cannot be intercepted, so a comparison is guarded at once.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from samewise.capture.messages import is_for_people
from samewise.ir.trace import NUMBER_FUNCTIONS, Slot

if TYPE_CHECKING:
    from samewise.capture.recorder import Recorder

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
# What `c10::SymNodeImpl` calls each of the number functions.
_NODE_FUNCTIONS = {name: name for name in (*_COMPARISONS, *_ARITHMETIC, "neg", "floor", "ceil")} | {
    "int_truediv": "truediv",
    "float_truediv": "truediv",
    "int_floordiv": "floordiv",
    "float_pow": "pow",
    "pow_by_natural": "pow",
    **{f"sym_{name}": name for name in ("min", "max", "and", "or", "not", "float")},
}
_NODE_GUARDS = ("int_", "bool_", "guard_int", "guard_float", "guard_bool", "expect_true", "guard_size_oblivious")
_NODE_FACTS = {
    **dict.fromkeys(("is_constant", "is_nested_int", "statically_known_true"), False),
    **dict.fromkeys(("is_symbolic", "has_hint"), True),
    **dict.fromkeys(("maybe_as_int", "maybe_as_float", "maybe_as_bool", "constant_int", "constant_bool"), None),
}


class Node:
    """What a `torch.SymInt` wraps: the value in this run, and the slot that holds it in any run.

    A node without a slot is a constant, and so is one that has outlived its trace.
    """

    __slots__ = ("recorder", "slot", "value")

    def __init__(self, recorder: Recorder, value: Any, slot: Slot | None = None) -> None:
        self.recorder, self.value, self.slot = recorder, value, slot

    @property
    def is_live(self) -> bool:
        return self.slot is not None and self.recorder.is_open

    def pin(self, *_: object) -> Any:
        """The plain value, for code that cannot do without it."""
        return self.recorder.pin(self) if self.is_live else self.value

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """The interface that PyTorch expects of a node."""
        if name in _NODE_FACTS:
            return lambda *_: _NODE_FACTS[name]
        if name in ("is_int", "is_float", "is_bool"):
            return lambda: type(self.value).__name__ == name.removeprefix("is_")
        if name in _NODE_GUARDS or name in ("guard_or_false", "guard_or_true"):
            return self.pin
        if name in _NODE_FUNCTIONS:
            return lambda *others: self.recorder.compute(_NODE_FUNCTIONS[name], self, *others)
        if name in ("wrap_int", "wrap_float", "wrap_bool"):
            return lambda value: Node(self.recorder, value)
        if name in ("str", "_graph_repr"):
            return lambda: repr(self.value)
        if name == "sym_sum":
            return lambda nodes: functools.reduce(lambda total, node: total.add(node), nodes)
        if name == "clone":
            return lambda: self
        raise AttributeError(name)


def node_of(number: Any) -> Node:
    node: Node = number.node
    return node


def is_symbolic(value: object) -> bool:
    return isinstance(value, SYMBOLIC)


def is_tensor_or_symbolic(value: object) -> bool:
    return isinstance(value, (torch.Tensor, *SYMBOLIC))


def wrap(node: Node) -> Any:
    """The number that the model sees."""
    if type(node.value) is bool or not node.is_live:
        return node.pin()
    kind: Any = Integer if type(node.value) is int else Float
    return kind(node)


def pinned(value: Any) -> Any:
    """A plain number in place of a symbolic one, at the price of a guard."""
    return node_of(value).pin() if is_symbolic(value) else value


def example_of(value: Any) -> Any:
    """A plain number in place of a symbolic one, for uses that cannot affect the trace."""
    return node_of(value).value if is_symbolic(value) else value


def compute(name: str, *operands: Any) -> Any:
    """One of `NUMBER_FUNCTIONS`, recorded if an operand is symbolic."""
    for operand in operands:
        if is_symbolic(operand) and node_of(operand).is_live:
            return wrap(node_of(operand).recorder.compute(name, *operands))
    return NUMBER_FUNCTIONS[name](*map(example_of, operands))


def _binary(name: str, first: Any, second: Any) -> Any:
    operands = [x.item() if type(x) in (np.int64, np.float64) else x for x in (first, second)]
    if not all(is_symbolic(x) or type(x) in (bool, int, float) for x in operands):
        if any(isinstance(x, int | float | complex | np.generic) and not is_symbolic(x) for x in operands):
            return NUMBER_FUNCTIONS[name](*map(pinned, operands))
        return NotImplemented
    base, exponent = operands
    # The type of a power follows the signs of its operands, and the type in a slot is fixed.
    if name == "pow" and isinstance(base, int) and isinstance(exponent, int) and exponent < 0:
        operands[0] = compute("float", base)
    elif name == "pow" and isinstance(exponent, float) and base < 0:
        operands = [pinned(base), pinned(exponent)]
    return compute(name, *operands)


class _Number:
    """What symbolic ints and floats have in common."""

    node: Any

    def __bool__(self) -> bool:
        return bool(compute("ne", self, 0))

    def __float__(self) -> float:
        value = self.node.pin()
        return float(value)

    def __hash__(self) -> int:
        return hash(self.node.pin())

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return compute("neg", self)

    def __abs__(self) -> Any:
        return compute("abs", self)

    def __divmod__(self, other: Any) -> Any:
        return _binary("floordiv", self, other), _binary("mod", self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _binary("floordiv", other, self), _binary("mod", other, self)

    def __sym_max__(self, other: Any) -> Any:
        return compute("max", *_promoted(self, other))

    def __sym_min__(self, other: Any) -> Any:
        return compute("min", *_promoted(self, other))

    def __sym_float__(self) -> Any:
        return self if isinstance(self, float) else compute("float", self)

    def __repr__(self) -> str:
        return repr(self._for_text())

    def __format__(self, specification: str) -> str:
        return format(self._for_text(), specification)

    def _for_text(self) -> Any:
        return self.node.pin() if self.node.is_live and not is_for_people(sys._getframe(2)) else self.node.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.node.pin(), dtype)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        return type(self.node.value), (self.node.pin(),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(self.node.pin(), name)


def _promoted(*operands: Any) -> list[Any]:
    is_float = any(isinstance(operand, float) for operand in operands)
    return [compute("float", x) if is_float and not isinstance(x, float) else x for x in operands]


def _define_operators() -> None:
    def define(method: str, name: str, order: Callable[[Any], Any]) -> None:
        setattr(_Number, method, lambda *operands: _binary(name, *order(operands)))

    for name in (*_COMPARISONS, *_ARITHMETIC, *_BITWISE):
        define(f"__{name}__", name, iter)
    for name in (*_ARITHMETIC, *_BITWISE):
        define(f"__r{name}__", name, reversed)


_define_operators()


class Integer(_Number, torch.SymInt):
    """A symbolic int."""

    # `isinstance` asks for `__class__` when the real type does not match.
    __class__ = property(lambda _: int)

    def __index__(self) -> int:
        return operator.index(self.node.pin())

    __int__ = __index__

    def __floor__(self) -> Any:
        return self

    __ceil__ = __trunc__ = __floor__

    def __round__(self, digits: Any = None) -> Any:
        return self if digits is None else round(self.node.pin(), digits)

    def __invert__(self) -> Any:
        return compute("sub", -1, self)

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        if modulus is None:
            return _binary("pow", self, exponent)
        return pow(*map(pinned, (self, exponent, modulus)))


class Float(_Number, torch.SymFloat):
    """A symbolic float."""

    __class__ = property(lambda _: float)

    def __int__(self) -> int:
        return operator.index(math.trunc(self))

    def __floor__(self) -> Any:
        return compute("floor", self)

    def __ceil__(self) -> Any:
        return compute("ceil", self)

    def __trunc__(self) -> Any:
        return compute("trunc", self)

    def __round__(self, digits: Any = None) -> Any:
        return compute("round", self) if digits is None else round(self.node.pin(), digits)

    def is_integer(self) -> bool:
        return bool(compute("mod", self, 1.0) == 0.0)
