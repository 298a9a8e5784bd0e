"""Sorts and selects by the digits of keys. Both look only at the bits in which the keys at hand differ."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from samewise.codegen.builder import Operand, Register, Variable
from samewise.ir.dtypes import INT64

# The counts of a digit's values, and the lines that a pass writes to, stay in the caches nearest the core.
_NARROWEST_DIGIT, _WIDEST_DIGIT = 4, 11
_LANES = 8


class Bound(NamedTuple):
    """A place in the sorted order: before the element with that key and position."""

    key: Register
    position: Register

    def is_after(self, key: Register, position: Register) -> Register:
        return (key < self.key) | (key.equals(self.key) & (position < self.position))


def word(array: Register, position: Operand) -> Register:
    return array.function.load(array.at(position, "i64"), "i64")


def set_word(array: Register, position: Operand, value: Register) -> None:
    array.function.store(value, array.at(position, "i64"))


def sampled_position(k: Register, spacing: Register) -> Register:
    """One in the `k`th stretch of that length, at uneven steps which no period of the data follows."""
    return k * spacing + k * k * 40_503 % spacing


def radix_sort(keys: Register, length: Register, low: Bound, high: Bound, output: Register, spare: Register) -> None:
    """Writes the positions from `low` to `high` in the sorted order to their place in `output`.

    That same part of `spare` is overwritten. While they are sorted, each position has bits of its key above it.
    """
    f = keys.function
    before, count, least, greatest = _survey(keys, length, low, high)
    output = output.at(before, "i64")
    words, others = f.variable(output), f.variable(spare.at(before, "i64"))
    seen, held = f.variable(0), f.variable(0)
    with f.forever() as done:
        f.jump(done, held.get() >= count)
        position = seen.get()
        key = word(keys, position)
        set_word(output, held.get(), position)
        held.set(held.get() + _one_if(high.is_after(key, position) & ~low.is_after(key, position)))
        seen.set(position + 1)
    low_bits, bits = bit_length(length), f.select(count > 1, bit_length(greatest - least), 0)
    positions, counts = f.binary("shl", 1, low_bits) - 1, f.stack(8 << _WIDEST_DIGIT)
    with f.loop(0, bits, 64 - low_bits) as skipped:
        with f.loop(0, count) as k:
            position = word(words.get(), k) & positions
            part = f.binary("lshr", word(keys, position) - least, skipped)
            set_word(words.get(), k, f.binary("shl", part, low_bits) | position)
        wanted, widest = f.minimum(bits - skipped, 64 - low_bits), _digit_width(count)
        passes = (wanted + widest - 1) // widest
        width = (wanted + passes - 1) // passes
        with f.loop(low_bits, low_bits + wanted, width) as shift:
            _distribute(words, others, count, counts, shift, width)
    with f.loop(0, count) as k:
        set_word(output, k, word(words.get(), k) & positions)


def _survey(keys: Register, length: Register, low: Bound, high: Bound) -> list[Register]:
    """How many keys come before `low`; and the number, the least and the greatest of those from there to `high`."""
    f = keys.function
    totals = [f.variable(first, "i64", _LANES) for first in (0, 0, INT64.highest, INT64.lowest)]
    steps: list[Callable[[Register, Register], Register]] = [Register.__add__, Register.__add__, f.minimum, f.maximum]

    def add(first: Register, mask: Register | None) -> None:
        key, position = f.load(keys.at(first, "i64"), "i64", _LANES, mask), f.sequence(range(_LANES), "i64") + first
        is_early = low.is_after(key, position)
        is_early, is_own = (each & (mask or 1) for each in (is_early, high.is_after(key, position) & ~is_early))
        terms = _one_if(is_early), _one_if(is_own), *(f.select(is_own, key, n) for n in (INT64.highest, INT64.lowest))
        for total, step, term in zip(totals, steps, terms, strict=True):
            total.set(step(total.get(), term))

    whole = length - length % _LANES
    with f.loop(0, whole, _LANES) as first:
        add(first, None)
    add(whole, f.first_lanes(length - whole, _LANES))
    names = zip(("add", "add", "smin", "smax"), totals, strict=True)
    return [f.call(f"llvm.vector.reduce.{name}.v{_LANES}i64", [total.get()], "i64") for name, total in names]


def _distribute(
    words: Variable, others: Variable, count: Register, counts: Register, shift: Register, width: Register
) -> None:
    """One stable pass from `words` to `others`, which are then swapped."""
    f, source, target = count.function, words.get(), others.get()
    values = f.binary("shl", 1, width)
    _tally(counts, values, count, lambda k: f.binary("lshr", word(source, k), shift) & values - 1)
    total = f.variable(0)
    with f.loop(0, values) as digit:
        own = word(counts, digit)
        set_word(counts, digit, total.get())
        total.set(total.get() + own)
    with f.loop(0, count) as k:
        moved = word(source, k)
        digit = f.binary("lshr", moved, shift) & values - 1
        place = word(counts, digit)
        set_word(target, place, moved)
        set_word(counts, digit, place + 1)
    words.set(target)
    others.set(source)


def radix_select(keys: Register, candidates: Register, length: Register, rank: Register) -> Register:
    """The one of `length` rising positions that has that rank among them. The `candidates` are overwritten.

    It keeps those whose leading digit is that of the wanted one, until all that are left tie.
    """
    f = keys.function
    count, wanted, counts = f.variable(length), f.variable(rank), f.stack(8 << _WIDEST_DIGIT)
    with f.forever() as done:
        least, greatest = f.variable(INT64.highest), f.variable(INT64.lowest)
        with f.loop(0, count.get()) as k:
            key = word(keys, word(candidates, k))
            least.set(f.minimum(least.get(), key))
            greatest.set(f.maximum(greatest.get(), key))
        f.jump(done, least.get().equals(greatest.get()))
        width = _digit_width(count.get())
        shift = f.maximum(bit_length(greatest.get() - least.get()) - width, 0)

        def digit_of(k: Register) -> Register:
            return f.binary("lshr", word(keys, word(candidates, k)) - least.get(), shift)

        _tally(counts, f.binary("shl", 1, width), count.get(), digit_of)
        digit, kept = f.variable(0), f.variable(0)
        with f.forever() as reached:
            own = word(counts, digit.get())
            f.jump(reached, wanted.get() < own)
            wanted.set(wanted.get() - own)
            digit.set(digit.get() + 1)
        with f.loop(0, count.get()) as k:
            stays = digit_of(k).equals(digit.get())
            set_word(candidates, kept.get(), word(candidates, k))
            kept.set(kept.get() + _one_if(stays))
        count.set(kept.get())
    return word(candidates, wanted.get())


def _tally(counts: Register, values: Register, count: Register, digit_of: Callable[[Register], Register]) -> None:
    f = counts.function
    with f.loop(0, values, _LANES) as first:
        set_word(counts, first, f.constant(0, "i64", _LANES))
    with f.loop(0, count) as k:
        digit = digit_of(k)
        set_word(counts, digit, word(counts, digit) + 1)


def _digit_width(count: Register) -> Register:
    """Clearing and adding up the counts must cost less than the keys themselves."""
    f = count.function
    return f.minimum(f.maximum(bit_length(count) - 2, _NARROWEST_DIGIT), _WIDEST_DIGIT)


def bit_length(x: Register) -> Register:
    return 64 - x.function.call("llvm.ctlz.i64", [x, x.function.constant(0, "i1")], "i64")


def _one_if(condition: Register) -> Register:
    return condition.resize("i64", signed=False)
