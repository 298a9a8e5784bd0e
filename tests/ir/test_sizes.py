"""The algebra of sizes against Python's own arithmetic: whatever it simplifies, values and ranges must stay true."""

import itertools
import math
import operator
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samewise.ir import scalars
from samewise.ir.dtypes import BOOL, FLOAT64, INDEX, INT32, INT64, UINT8
from samewise.ir.evaluation import Evaluator
from samewise.ir.expr import LARGEST_SIZE, Expr, highest, lowest, symbol, variable
from samewise.ir.rewriting import substitute
from samewise.ir.sizes import recombine

SYMBOLS = {"h": symbol("h"), "w": symbol("w"), "c": symbol("c", low=1, high=5), "n": symbol("n", low=-9, high=9)}
# A formula is a name, a number, or a tuple of an operation's name and its operands.
EXTENTS = {"i": "h", "j": "w", "k": 4, "p": ("*", "h", "w"), "q": ("*", ("+", "w", 1), ("*", "c", 2))}


def _truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _scaled(rounding, combine):
    def ours(size, factor):
        scaled = combine(scalars.cast(size, FLOAT64), factor)
        return scalars.cast(scaled if rounding == "trunc" else scalars.call(rounding, scaled), INDEX)

    def python(size, factor):
        whole = round(combine(size, factor)) if rounding == "rint" else getattr(math, rounding)(combine(size, factor))
        if max(abs(size), abs(whole)) >= 2**63:
            raise OverflowError
        return whole

    return ours, python


def _through(dtype, combine):
    def wrapped(value):
        return (value - dtype.lowest) % 2**dtype.bits + dtype.lowest

    def python(a, b):
        if max(abs(a), abs(b)) >= 2**63:
            raise OverflowError
        return wrapped(combine(wrapped(a), wrapped(b)))

    return lambda a, b: scalars.cast(combine(scalars.cast(a, dtype), scalars.cast(b, dtype)), INDEX), python


# Each operation as the algebra builds it, and as Python computes it.
ARITHMETIC = {
    "+": (scalars.add, operator.add),
    "-": (scalars.subtract, operator.sub),
    "*": (scalars.multiply, operator.mul),
    "//": (scalars.floordiv, operator.floordiv),
    "%": (scalars.mod, operator.mod),
    "truncdiv": (scalars.truncdiv, _truncated),
    "min": (scalars.minimum, min),
    "max": (scalars.maximum, max),
    "distance": (lambda a, b: scalars.absolute(scalars.subtract(a, b)), lambda a, b: abs(a - b)),
}
COMPARISONS = {
    "<": (scalars.less, operator.lt),
    "<=": (scalars.at_most, operator.le),
    "==": (scalars.equal, operator.eq),
    "!=": (scalars.unequal, operator.ne),
}
LOGIC = {"and": (scalars.all_of, operator.and_), "or": (scalars.any_of, operator.or_)}
SCALINGS = {
    f"{rounding} {combine.__name__}": _scaled(rounding, combine)
    for rounding in ("floor", "ceil", "trunc", "rint")
    for combine in (operator.mul, operator.truediv)
}
WRAPPING = {
    f"{dtype} {combine.__name__}": _through(dtype, combine)
    for dtype in (UINT8, INT32, INT64)
    for combine in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.and_)
}
OPERATIONS = {
    **ARITHMETIC,
    **COMPARISONS,
    **LOGIC,
    **SCALINGS,
    **WRAPPING,
    "abs": (scalars.absolute, abs),
    "not": (scalars.not_, operator.not_),
    "select": (scalars.select, lambda condition, chosen, otherwise: chosen if condition else otherwise),
    "recombine": (recombine, int),
}
OURS, PYTHON = 0, 1


def compute(formula, names, side):
    if isinstance(formula, tuple):
        return OPERATIONS[formula[0]][side](*(compute(operand, names, side) for operand in formula[1:]))
    return names[formula] if isinstance(formula, str) else formula


NAMES = {**SYMBOLS, **{name: variable(compute(extent, SYMBOLS, OURS)) for name, extent in EXTENTS.items()}}


def points(sizes):
    """Values for every name: each variable at both its ends and in between, the corners included."""
    extents = {name: compute(extent, sizes, PYTHON) for name, extent in EXTENTS.items()}
    extents = {name: extent if extent <= LARGEST_SIZE else 0 for name, extent in extents.items()}  # No loop is longer.
    for shares in [*itertools.product((0, 1), repeat=3), (0.3, 0.8, 0.5), (0.7, 0.4, 0.2)]:
        chosen = zip(extents.items(), itertools.cycle(shares))
        yield {**sizes, **{name: (extent - 1) * int(share * 10) // 10 for (name, extent), share in chosen if extent}}


def assert_same_as_python(formula, all_sizes):
    term = compute(formula, NAMES, OURS)
    for point in itertools.chain.from_iterable(map(points, all_sizes)):
        try:
            expected = compute(formula, point, PYTHON)
        except (ZeroDivisionError, OverflowError, KeyError):
            continue  # A check comes before a zero divisor, and a variable of an empty loop has no value.
        values = {NAMES[name]: value for name, value in point.items()}
        variables = {NAMES[name]: value for name, value in point.items() if name in EXTENTS}
        assert Evaluator(values)(term) == expected, (term, point)
        assert Evaluator(values)(substitute(term, variables)) == expected, (term, point)
        assert lowest(term) <= expected <= highest(term), (term, point)


def _applied(table, *operands):
    return st.tuples(st.sampled_from(list(table)), *operands)


_small = st.integers(-4, 8)
_size = st.sampled_from(["h", "w", "c", 2, 3, 4, ("+", "w", 1), ("*", "h", "w"), ("*", "w", 2), ("*", "c", 2)])
_index = st.sampled_from([*EXTENTS, ("+", ("*", "i", "w"), "j"), ("+", ("*", "j", 4), "k"), ("-", ("-", "w", 1), "j")])
_factor = st.sampled_from([0.1, 0.25, 0.5, 0.7, 1.0, 1.5, 2.0, 2.3, 3.0, 7.0, 1 / 3, -0.5, -2.0])
_leaf = st.one_of(_index, _size, _small, st.just("n"))


def _conditions(operand):
    comparison = _applied(COMPARISONS, operand, operand)
    return st.one_of(comparison, _applied(LOGIC, comparison, comparison), st.tuples(st.just("not"), comparison))


def _whole_numbers(operand):
    return st.one_of(
        _applied(ARITHMETIC, operand, operand),
        _applied(["//", "%", "*"], operand, _size),
        _applied(["+", "-"], operand, operand),
        _applied(["abs", "recombine"], operand),
        _applied(["select"], _conditions(operand), operand, operand),
    )


def _mixed(operand):
    return st.one_of(
        _whole_numbers(operand), _applied(SCALINGS, operand, _factor), _applied(WRAPPING, operand, operand)
    )


WHOLE = st.recursive(_leaf, _whole_numbers, max_leaves=8)
MIXED = st.recursive(_leaf, _mixed, max_leaves=5)
_extent = st.one_of(st.integers(0, 7), st.sampled_from([50, 255, 2**24 + 1, 2**31, LARGEST_SIZE]))
SIZES = st.lists(
    st.fixed_dictionaries({"h": _extent, "w": _extent, "c": st.integers(1, 5), "n": st.integers(-9, 9)}), max_size=2
).map(lambda drawn: [*drawn, *CORNERS])
CORNERS = [
    {"h": h, "w": w, "c": c, "n": n}
    for h, w, c, n in [(0, 0, 1, 0), (1, 1, 1, -1), (3, 0, 2, 9), (2, 5, 5, -9), (7, 3, 3, 2)]
]


@pytest.mark.fuzz
@given(WHOLE, SIZES)
def test_whole_numbers(formula, sizes):
    assert_same_as_python(formula, sizes)


@pytest.mark.fuzz
@given(_conditions(WHOLE), SIZES)
def test_conditions(formula, sizes):
    assert_same_as_python(formula, sizes)


@pytest.mark.fuzz
@given(st.one_of(MIXED, _conditions(MIXED)), SIZES)
def test_sizes_that_pass_through_floats_and_narrow_integers(formula, sizes):
    assert_same_as_python(formula, sizes)


@pytest.mark.fuzz
@given(WHOLE, _size, _size, SIZES)
def test_the_address_of_a_reshaped_index(index, width, stride, sizes):
    address = ("+", ("*", ("//", index, width), ("*", width, stride)), ("*", ("%", index, width), stride))
    assert_same_as_python(("recombine", address), sizes)


def test_a_size_is_scaled_in_double():
    assert Evaluator({NAMES["w"]: 50})(compute(("floor mul", "w", 2.3), NAMES, OURS)) == 114


def test_the_distance_between_two_sizes_is_a_size():
    assert lowest(abs(SYMBOLS["h"] - SYMBOLS["w"])) == 0
    assert lowest(abs((SYMBOLS["h"] + 1) // 3 - 1)) == 0


def test_a_flat_index_is_proved_inside_and_taken_apart_again():
    h, w, i, j = (NAMES[name] for name in "hwij")
    flat = i * w + j
    assert scalars.inside(flat, h * w) is True
    assert (flat // w, flat % w) == (i, j)


def test_what_sizes_leave_open_stays_open():
    condition = NAMES["h"] <= NAMES["w"]
    assert isinstance(condition, Expr)
    assert condition.dtype is BOOL


def test_no_python_runs_when_an_expression_dies():
    """A Ctrl-C that came then would be ignored."""
    size, events, earlier = symbol("short-lived") * 3 + 1, [], sys.getprofile()
    sys.setprofile(lambda _, event, __: events.append(event))
    del size
    sys.setprofile(earlier)
    assert "call" not in events
