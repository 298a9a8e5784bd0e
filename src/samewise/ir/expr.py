"""The one node type of sizes, indices, conditions and elements.

Expressions are hash-consed, so `a is b` and `a == b` both ask whether two are the same formula. A constant of
type INDEX is a plain `int`, and a constant of type BOOL a plain `bool`. Build expressions with the operators
below and the functions of `scalars`; `make` is for those functions alone, since it simplifies nothing.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Hashable
from typing import Any, NoReturn, TypeAlias, final

from samewise.ir import numbers
from samewise.ir.dtypes import BOOL, INDEX, DType
from samewise.system import forking

Term: TypeAlias = "Expr | Any"  # An expression, or the plain number that it folded to.
Shape: TypeAlias = "tuple[Term, ...]"

LARGEST_SIZE = 2**48  # No address space is larger, and a double holds every whole number up to it.
NO_VARIABLES: frozenset[Expr] = frozenset()

_PYTHON_TYPES = {bool: BOOL, int: INDEX, complex: DType.COMPLEX128}
# A `WeakValueDictionary` runs Python whenever a value dies, and a Ctrl-C that came then would be ignored.
_interned: dict[Hashable, _Entry] = {}
_dead: list[_Entry] = []
_serials = itertools.count()
_interning = forking.awaited(threading.RLock())


class _Entry(weakref.ref["Expr"]):
    __slots__ = ("key",)

    key: Hashable


@final
class Expr:
    """`low` and `high` bound the value of an integer. `variables` are the free ones; `reads` is true over a load.

    `samples` are the values of a size for a few choices of its symbols.
    """

    __slots__ = (
        "__weakref__",
        "args",
        "detail",
        "dtype",
        "high",
        "low",
        "op",
        "reads",
        "samples",
        "serial",
        "variables",
    )

    op: str
    dtype: DType
    args: tuple[Term, ...]
    detail: Any
    low: Any
    high: Any
    variables: frozenset[Expr]
    reads: bool
    samples: tuple[int, ...] | None
    serial: int

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self} is not known while compiling: check it, guard it or select on it")

    def __repr__(self) -> str:
        from samewise.ir.printer import formula

        return formula(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.op, self.dtype, self.args, self.detail, self.low, self.high)

    @property
    def extent(self) -> Term:
        """How many values a variable takes."""
        return self.args[0]

    def __add__(self, other: Term) -> Term:
        return scalars.add(self, other)

    def __radd__(self, other: Term) -> Term:
        return scalars.add(other, self)

    def __sub__(self, other: Term) -> Term:
        return scalars.subtract(self, other)

    def __rsub__(self, other: Term) -> Term:
        return scalars.subtract(other, self)

    def __mul__(self, other: Term) -> Term:
        return scalars.multiply(self, other)

    def __rmul__(self, other: Term) -> Term:
        return scalars.multiply(other, self)

    def __truediv__(self, other: Term) -> Term:
        return scalars.divide(self, other)

    def __rtruediv__(self, other: Term) -> Term:
        return scalars.divide(other, self)

    def __floordiv__(self, other: Term) -> Term:
        return scalars.floordiv(self, other)

    def __rfloordiv__(self, other: Term) -> Term:
        return scalars.floordiv(other, self)

    def __mod__(self, other: Term) -> Term:
        return scalars.mod(self, other)

    def __rmod__(self, other: Term) -> Term:
        return scalars.mod(other, self)

    def __neg__(self) -> Term:
        return scalars.negate(self)

    def __abs__(self) -> Term:
        return scalars.absolute(self)

    def __lt__(self, other: Term) -> Term:
        return scalars.less(self, other)

    def __le__(self, other: Term) -> Term:
        return scalars.at_most(self, other)

    def __gt__(self, other: Term) -> Term:
        return scalars.less(other, self)

    def __ge__(self, other: Term) -> Term:
        return scalars.at_most(other, self)

    def __and__(self, other: Term) -> Term:
        return scalars.bitwise("and", self, other)

    def __or__(self, other: Term) -> Term:
        return scalars.bitwise("or", self, other)

    def __xor__(self, other: Term) -> Term:
        return scalars.bitwise("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__


def make(op: str, dtype: DType, args: Shape, detail: Any = None, low: Any = None, high: Any = None) -> Expr:
    # -0.0 equals 0.0 and NaN equals nothing, so a float constant is known by its spelling.
    key = (op, dtype, args, repr(detail) if op == "constant" else detail)
    if (entry := _interned.get(key)) is not None and (node := entry()) is not None:
        return node
    node = Expr()
    node.op, node.dtype, node.args, node.detail, node.serial = op, dtype, args, detail, next(_serials)
    if low is None or low < dtype.lowest or high > dtype.highest:
        low, high = (-(2**63), 2**63 - 1) if dtype is INDEX else (dtype.lowest, dtype.highest)
    node.low, node.high = low, high
    # Even a reduction that loads nothing is a loop, and belongs in a kernel.
    variables, reads = NO_VARIABLES, op in ("load", "reduce")
    for arg in args:
        if type(arg) is Expr:
            reads = reads or arg.reads
            if not arg.variables <= variables:
                variables = variables | arg.variables if variables else arg.variables
    if op == "variable":
        variables = frozenset((node,))
    elif op == "reduce":
        variables = variables.difference(detail[1])
    node.variables, node.reads = variables, reads
    node.samples = _samples(node) if dtype is INDEX and not variables and not reads else None
    return _intern(key, node)


def _intern(key: Hashable, node: Expr) -> Expr:
    with _interning:
        while _dead:
            if _interned.get((entry := _dead.pop()).key) is entry:
                del _interned[entry.key]
        if key in _interned and (earlier := _interned[key]()) is not None:
            return earlier
        entry = _Entry(node, _dead.append)
        entry.key = key
        _interned[key] = entry
        return node


def _restored(op: str, dtype: DType, args: Shape, detail: Any, low: Any, high: Any) -> Term:
    """Normal forms are ordered by age, and variables numbered by it, so both are renewed in this process."""
    if op == "variable" and isinstance(detail, int) and detail < 0:
        return variable(args[0])
    if dtype is INDEX and op in ("sum", "product", "minimum", "maximum"):
        order = sorted(range(len(args)), key=lambda k: getattr(args[k], "serial", -1))
        args = tuple(args[k] for k in order)
        detail = (detail[0], tuple(detail[1][k] for k in order)) if op == "sum" else detail
    node = make(op, dtype, args, detail, low, high)
    node.low = max(node.low, low)
    return node


def _samples(node: Expr) -> tuple[int, ...] | None:
    if node.op == "symbol":
        return tuple(
            min(max(value, node.low), node.high) for value in (0, 1 + node.serial % 7, 9001 + 37 * (node.serial % 64))
        )
    columns = [arg.samples if type(arg) is Expr else (arg,) * 3 for arg in node.args]
    if None in columns or node.op not in ("sum", "product", "floordiv", "mod", "minimum", "maximum"):
        return None
    rows = zip(*columns, strict=True)
    if node.op == "sum":
        return tuple(node.detail[0] + sum(map(int.__mul__, node.detail[1], row)) for row in rows)
    return tuple(numbers.OPERATIONS[node.op](*row) for row in rows)


def symbol(name: str, dtype: DType = INDEX, low: Any = 0, high: Any = LARGEST_SIZE) -> Expr:
    """A number that arrives with a call: by default a size."""
    if dtype is not INDEX:
        low, high = dtype.lowest, dtype.highest
    return make("symbol", dtype, (), (name, low, high), low, high)


def axis(position: int, extent: Term) -> Term:
    """The index along one axis of the tensor that a node defines."""
    if extent == 1:
        return 0
    return make("variable", INDEX, (extent,), position, 0, min(max(highest(extent) - 1, 0), LARGEST_SIZE))


def axes(shape: Shape) -> Shape:
    return tuple(axis(position, extent) for position, extent in enumerate(shape))


def variable(extent: Term) -> Term:
    """An index from 0 to `extent`, distinct from every other."""
    return axis(-1 - next(_serials), extent)


def fixed_extent(index: Expr) -> int:
    """The extent of a variable that runs along a weight, which no call changes."""
    assert isinstance(index.extent, int), f"{index} has extent {index.extent}"
    return index.extent


def dtype_of(term: Term) -> DType:
    if type(term) is Expr:
        return term.dtype
    return _PYTHON_TYPES.get(type(term), DType.FLOAT64)


def lowest(term: Term) -> Any:
    return term.low if type(term) is Expr else term


def highest(term: Term) -> Any:
    return term.high if type(term) is Expr else term


def variables_of(term: Term) -> frozenset[Expr]:
    return term.variables if type(term) is Expr else NO_VARIABLES


def varies(term: Term) -> bool:
    """Whether a term differs from element to element, so that the sizes of a call do not settle it."""
    return type(term) is Expr and (term.reads or bool(term.variables))


from samewise.ir import scalars  # noqa: E402  (The operators above are its functions, and it needs this class.)
