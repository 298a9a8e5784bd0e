"""Counts and finds the set elements of a mask, with a quarter of a byte for each element.

The mask is packed into words of bits, with a running count for each word.
"""

from __future__ import annotations

from samewise.ir.dtypes import BOOL, INDEX, INT64
from samewise.ir.elements import reduce, when
from samewise.ir.expr import Term, axes
from samewise.ir.graph import SetBits
from samewise.ir.scalars import add, all_of, bitwise, cast, constant, inside, unequal
from samewise.operators.aten.scans import last_or_zero, scan
from samewise.operators.call import Call
from samewise.operators.values import Value, as_shape


class Hits:
    """The elements of `mask` that are not zero, in row-major order. `total` is their number, an int64."""

    def __init__(self, op: Call, mask: Value) -> None:
        self._op, flat = op, mask.reshaped((mask.numel,))

        def bit(word: Term, k: Term) -> Term:
            position = word * SetBits.WIDTH + k
            is_hit = when(position < flat.numel, flat.read((position,), BOOL), False)
            return bitwise("shift_left", cast(is_hit, INT64), cast(k, INT64))

        shape = ((flat.numel + SetBits.WIDTH - 1) // SetBits.WIDTH,)
        self._words = op.compute(shape, lambda word: reduce("sum", (SetBits.WIDTH,), lambda k: bit(word, k)), INT64)
        self._ends = scan(op, shape, 0, lambda word: _bit_count(self._words[word]), add, INT64)
        self.total = last_or_zero(self._ends)

    def positions(self, count: Term) -> Value:
        """The int64 positions of the first `count`. Past the last hit they are arbitrary."""
        op, extents = self._op, (*self._words.shape, SetBits.WIDTH)
        words, ends, (word, k) = op.tensor_of(self._words), op.tensor_of(self._ends), axes(extents)
        earlier = words[word] & bitwise("shift_left", 1, cast(k, INT64)) - 1
        place = cast(when(word > 0, ends[word - 1], 0) + _bit_count(earlier), INDEX)
        is_set = unequal(bitwise("shift_right", words[word], cast(k, INT64)) & 1, 0)
        step = (place,), cast(word * SetBits.WIDTH + k, INT64), all_of(is_set, inside(place, count))
        output = op.builder.tensor(INT64, as_shape([count]))
        return op.define(
            SetBits(output, constant(0, INT64), extents, *step, words=words, ends=ends, origins=op.origins)
        )


def _bit_count(word: Term) -> Term:
    """Adds up neighbouring fields, which are twice as wide each time."""
    for width in (1, 2, 4, 8, 16, 32):
        lower = sum(((1 << width) - 1) << start for start in range(0, 64, 2 * width))
        word = (word & lower) + (bitwise("shift_right", word, width) & lower)
    return word
