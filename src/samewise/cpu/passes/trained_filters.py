"""Tells trained 3x3 filters from those that were written down: boxes, masks, stencils, whole numbers.

Eager's sums are often exact with the second kind, and models compare them or divide by them, so the rounding of
Winograd's method would show. The verdict is a formula of the weights, and is folded with them: no code depends on it.
"""

from __future__ import annotations

from samewise.cpu.passes.tiling import Scheduler
from samewise.ir.dtypes import BOOL, FLOAT32
from samewise.ir.elements import Tensor, reduce
from samewise.ir.expr import Term
from samewise.ir.graph import Node
from samewise.ir.scalars import all_of, any_of, cast, equal, unequal
from samewise.ir.winograd import LARGEST_WEIGHT

# Under a ninth, so that one tap which is zero in every channel is too much. Trained bfloat16 weights have about 2%.
_MOST_ZEROS_AND_REPEATS = 0.1
# Adding this many times the largest weight rounds the others to 11 bits of it, which whole numbers to 2048 survive.
_COARSE_GRID = 2.0**12


def looks_trained(scheduler: Scheduler, node: Node, taps: Tensor) -> Tensor:
    """A bool for each panel of `taps`, which is [panel, tap, input channel, output channel of the panel].

    It holds if each filter is all zeros, or else is finite, has few zeros and repeats, and lies on no coarse grid.
    """
    panels, count, inputs, width = taps.fixed_shape

    def largest_of(panel: Term, output: Term) -> Term:
        return reduce("max", (count, inputs), lambda tap, c: abs(taps[panel, tap, c, output]))

    largest = scheduler.compute(node, (panels, width), largest_of)

    def is_trained(panel: Term, output: Term) -> Term:
        def is_zero_or_repeat(tap: Term, c: Term) -> Term:
            weight, following = taps[panel, tap, c, output], (c + 1) % inputs
            own = [cast(equal(weight, taps[panel, other, c, output]), FLOAT32) for other in range(count)]
            next_channel = [equal(weight, taps[panel, other, following, output]) for other in range(count)]
            return cast(any_of(equal(weight, 0), sum(own[1:], own[0]) > 1, *next_channel), FLOAT32)

        def is_off_grid(tap: Term, c: Term) -> Term:
            weight, offset = abs(taps[panel, tap, c, output]), largest[panel, output] * _COARSE_GRID
            return unequal(weight + offset - offset, weight)

        is_varied = reduce("sum", (count, inputs), is_zero_or_repeat) <= _MOST_ZEROS_AND_REPEATS * count * inputs
        is_fine = reduce("max", (count, inputs), is_off_grid)
        bound = largest[panel, output]
        return any_of(equal(bound, 0), all_of(bound <= LARGEST_WEIGHT, is_varied, is_fine))

    filters = scheduler.compute(node, (panels, width), is_trained, dtype=BOOL)
    return scheduler.compute(node, (panels,), lambda p: reduce("min", (width,), lambda k: filters[p, k]), dtype=BOOL)
