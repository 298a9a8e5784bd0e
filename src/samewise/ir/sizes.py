"""The algebra of sizes and indices: whole numbers that never wrap, with Python's floor division.

The normal form is a sum of products. A sum of sizes stays whole inside a product, so that `(i * (h + 1)) // (h + 1)`
cancels. Division by zero is never evaluated where it matters: a check comes first, or the loop is empty.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from samewise.ir import expr as ir
from samewise.ir.dtypes import BOOL, INDEX
from samewise.ir.memoising import memoised

Factors: TypeAlias = "tuple[ir.Expr, ...]"
Monomial: TypeAlias = "tuple[int, Factors]"

_GROUP = 4


def terms(x: ir.Term) -> tuple[dict[ir.Expr, int], int]:
    """The coefficient of each term, and the constant."""
    if not isinstance(x, ir.Expr):
        return {}, int(x)
    if x.op == "sum":
        return dict(zip(x.args, x.detail[1], strict=True)), x.detail[0]
    return {x: 1}, 0


def from_terms(parts: dict[ir.Expr, int], constant: int) -> ir.Term:
    kept = sorted((term for term, coefficient in parts.items() if coefficient), key=_serial)
    if not kept:
        return constant
    if len(kept) == 1 and constant == 0 and parts[kept[0]] == 1:
        return kept[0]
    low = high = constant
    for term in kept:
        ends = term.low * parts[term], term.high * parts[term]
        low, high = low + min(ends), high + max(ends)
    return ir.make("sum", INDEX, tuple(kept), (constant, tuple(parts[term] for term in kept)), low, high)


def combine(scaled: Iterable[tuple[int, ir.Term]], constant: int = 0) -> ir.Term:
    """The sum of `coefficient * term` over the pairs."""
    parts: dict[ir.Expr, int] = {}
    for scale, x in scaled:
        if not isinstance(x, ir.Expr):
            constant += scale * x
        elif x.op == "sum":
            constant += scale * x.detail[0]
            for term, coefficient in zip(x.args, x.detail[1], strict=True):
                parts[term] = parts.get(term, 0) + scale * coefficient
        else:
            parts[x] = parts.get(x, 0) + scale
    return from_terms(parts, constant)


@memoised
def add(a: ir.Term, b: ir.Term, scale: int = 1) -> ir.Term:
    """`a + b * scale`."""
    return combine(((1, a), (scale, b)))


def running_totals(lengths: Sequence[ir.Term]) -> list[ir.Term]:
    """0, and the sum up to each of some sizes. Sums of many symbols are nested, so that each has few terms."""
    if len(lengths) <= _GROUP:
        return list(itertools.accumulate(lengths, initial=0))
    groups = [running_totals(lengths[k : k + _GROUP]) for k in range(0, len(lengths), _GROUP)]
    starts = running_totals([_sealed(group[-1]) for group in groups])
    return [start + part for start, group in zip(starts, groups, strict=False) for part in group[:-1]] + starts[-1:]


def _sealed(size: ir.Term) -> ir.Term:
    """The same size as one term, which no sum takes apart."""
    return ir.make("maximum", INDEX, (0, size), None, max(size.low, 0), size.high) if len(terms(size)[0]) > 2 else size


@memoised
def multiply(a: ir.Term, b: ir.Term) -> ir.Term:
    if not isinstance(a, ir.Expr):
        return b if a == 1 else combine([(a, b)])
    if not isinstance(b, ir.Expr):
        return a if b == 1 else combine([(b, a)])
    return _total((p * q, f + g) for p, f in monomials(a) for q, g in monomials(b))


def monomials(x: ir.Term) -> list[Monomial]:
    """One for each term that varies, and one for all the rest."""
    parts, constant = terms(x)
    found = [(coefficient, factors(term)) for term, coefficient in parts.items() if ir.varies(term)]
    fixed = {term: coefficient for term, coefficient in parts.items() if not ir.varies(term)}
    if not fixed:
        return [*found, (constant, ())] if constant else found
    common = math.gcd(constant, *fixed.values()) * (1 if max(fixed.values()) > 0 else -1)
    whole = from_terms({term: coefficient // common for term, coefficient in fixed.items()}, constant // common)
    return [*found, (common, factors(whole))]


def factors(term: ir.Expr) -> Factors:
    return term.args if term.op == "product" else (term,)


def product(parts: Factors) -> ir.Term:
    if len(parts) < 2:
        return parts[0] if parts else 1
    low = high = 1
    for factor in parts:
        ends = low * factor.low, low * factor.high, high * factor.low, high * factor.high
        low, high = min(ends), max(ends)
    return ir.make("product", INDEX, tuple(sorted(parts, key=_serial)), None, low, high)


@memoised
def floordiv(a: ir.Term, d: ir.Term) -> ir.Term:
    if d in (0, 1):
        return a if d == 1 else 0
    if not isinstance(a, ir.Expr) and not isinstance(d, ir.Expr):
        return a // d
    if ir.highest(d) < 0:
        return floordiv(-a, -d)
    quotient, rest = _split(a, d)
    if _within(rest, d):
        return quotient
    if shared := _shared_factor(rest, d):
        return quotient + floordiv(shared[1], shared[3])
    parts, constant = terms(rest)
    if len(parts) == 1 and ir.lowest(d) >= 0:
        ((inner, coefficient),) = parts.items()
        if inner.op == "floordiv" and coefficient == 1 and ir.lowest(inner.args[1]) >= 0:
            return quotient + floordiv(inner.args[0] + constant * inner.args[1], inner.args[1] * d)
    low, high = ir.lowest(rest), ir.highest(rest)
    if ir.lowest(d) >= 0:
        ends = [end // max(divisor, 1) for end in (low, high) for divisor in (ir.lowest(d), ir.highest(d))]
        low, high = min(ends), max(ends)
    else:
        low, high = -max(-low, high), max(-low, high)
    return quotient + (low if low == high else ir.make("floordiv", INDEX, (rest, d), None, low, high))


@memoised
def mod(a: ir.Term, d: ir.Term) -> ir.Term:
    if d in (0, 1):
        return 0
    if not isinstance(a, ir.Expr) and not isinstance(d, ir.Expr):
        return a % d
    if ir.highest(d) < 0:
        return -mod(-a, -d)
    _, rest = _split(a, d)
    if _within(rest, d):
        return rest
    if shared := _shared_factor(rest, d):
        common, coarse, fine, divisor = shared
        return mod(coarse, divisor) * common + fine
    if isinstance(rest, ir.Expr) and rest.op == "mod" and _split(rest.args[1], d)[1] == 0:
        return mod(rest.args[0], d)
    return ir.make("mod", INDEX, (rest, d), None, min(ir.lowest(d) + 1, 0), max(ir.highest(d) - 1, 0))


@memoised
def extreme(op: str, a: ir.Term, b: ir.Term) -> ir.Term:
    """`op` is "minimum" or "maximum"."""
    for small, large in ((a, b), (b, a)):
        if ir.highest(small) <= ir.lowest(large):
            return small if op == "minimum" else large
    for small, large in ((a, b), (b, a)):
        if bounds.never_negative(large - small):
            return small if op == "minimum" else large
    pick = min if op == "minimum" else max
    low, high = pick(ir.lowest(a), ir.lowest(b)), pick(ir.highest(a), ir.highest(b))
    if op == "maximum" and low < 0 <= ir.lowest(a + b):
        low = 0  # The larger of two is at least their mean, as in `abs`.
    return ir.make(op, INDEX, tuple(sorted((a, b), key=_serial)), None, low, high)


@memoised
def nonnegative(x: ir.Term) -> ir.Term:
    if bounds.never_negative(x):
        return True
    if bounds.never_negative(-1 - x):
        return False
    parts, constant = terms(x)
    if len(parts) == 1:
        # Solving for what is under a division tells the user which input sizes will do.
        ((term, coefficient),) = parts.items()
        bound = -(constant // coefficient) if coefficient > 0 else constant // -coefficient + 1
        above = None
        if term.op == "floordiv" and isinstance(term.args[1], int):
            above = term.args[0] - bound * term.args[1]
        elif term.op == "maximum" and isinstance(term.args[0], int):
            above = term.args[1] - bound
        if above is not None:
            return nonnegative(above if coefficient > 0 else -1 - above)
    common = math.gcd(*parts.values())
    return ir.make("nonnegative", BOOL, (from_terms({t: c // common for t, c in parts.items()}, constant // common),))


@memoised
def zero(x: ir.Term) -> ir.Term:
    parts, constant = terms(x)
    if not parts:
        return constant == 0
    common = math.gcd(*parts.values()) * (1 if next(iter(parts.values())) > 0 else -1)
    if constant % common or bounds.never_negative(x - 1) or bounds.never_negative(-1 - x):
        return False
    if bounds.never_negative(x) and bounds.never_negative(-x):
        return True
    return ir.make("zero", BOOL, (from_terms({t: c // common for t, c in parts.items()}, constant // common),))


@memoised
def recombine(x: ir.Term) -> ir.Term:
    """Turns `(i // d) * d + i % d` back into `i`, as in the address of a reshaped tensor."""
    for coefficient, parts in monomials(x):
        for position, factor in enumerate(parts):
            if factor.op == "mod" and factor.variables:
                whole, divisor = factor.args
                scale = product(parts[:position] + parts[position + 1 :]) * coefficient
                other = x + (whole - floordiv(whole, divisor) * divisor - factor) * scale
                if _divisions(other) < _divisions(x):
                    return recombine(other)
    return x


def _divisions(x: ir.Term) -> int:
    return sum(f.op in ("mod", "floordiv") and bool(f.variables) for _, parts in monomials(x) for f in parts)


def _serial(term: ir.Term) -> int:
    return term.serial if isinstance(term, ir.Expr) else -1


def _total(parts: Iterable[Monomial]) -> ir.Term:
    return combine((coefficient, product(each)) for coefficient, each in parts)


def _within(x: ir.Term, d: ir.Term) -> bool:
    return x == 0 or (bounds.never_negative(x) and bounds.never_negative(d - 1 - x))


def _without(parts: Factors, removed: Factors) -> Factors | None:
    left = list(parts)
    for factor in removed:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def _split(a: ir.Term, d: ir.Term) -> tuple[ir.Term, ir.Term]:
    """A quotient and a rest, with `a == quotient * d + rest`."""
    if not isinstance(d, ir.Expr):
        parts, constant = terms(a)
        return (
            from_terms({t: c // d for t, c in parts.items() if c % d == 0}, constant // d),
            from_terms({t: c for t, c in parts.items() if c % d}, constant % d),
        )
    if len(divisor := monomials(d)) != 1:
        return 0, a
    ((scale, removed),) = divisor
    quotient, rest = [], []
    for coefficient, each in monomials(a):
        left = _without(each, removed) if coefficient % scale == 0 else None
        if left is None:
            rest.append((coefficient, each))
        else:
            quotient.append((coefficient // scale, left))
    return _total(quotient), _total(rest)


def _shared_factor(a: ir.Term, d: ir.Term) -> tuple[ir.Term, ir.Term, ir.Term, ir.Term] | None:
    """`(common, coarse, fine, part)` with `a == coarse * common + fine`, `d == part * common`, `fine < common`."""
    if ir.lowest(d) < 0 or len(divisor := monomials(d)) != 1:
        return None
    ((scale, parts),) = divisor
    for coefficient, each in monomials(a):
        shared = tuple(factor for factor in dict.fromkeys(parts) if factor in each and factor.low >= 0)
        common = product(shared) * math.gcd(coefficient, scale)
        if common != 1 and common != d:
            coarse, fine = _split(a, common)
            smaller, left = _split(d, common)
            if left == 0 and _within(fine, common):
                return common, coarse, fine, smaller
    return None


from samewise.ir import bounds  # noqa: E402  (Proofs are made of this algebra, and it simplifies by proofs.)
