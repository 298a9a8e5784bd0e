"""The mathematics of Winograd's convolution with three taps: both factors are evaluated at a few points."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

# For squares of each side: the points are 0, these and their negatives, and infinity. For a side of 4, these two have
# a third of the rounding error of the textbook's 1 and 2, and their powers are still exact in float32.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}

# Each output of a square carries the rounding of the square's largest input, even one outside its own 3x3 window. So
# the largest input may be at most 2 to this power times the largest in any window.
MOST_BINADES_APART = 4
# Within these bounds, no transform or sum overflows, and what underflows is far below the rounding of the inputs.
SMALLEST_INPUT, LARGEST_INPUT, LARGEST_WEIGHT = 2.0**-60, 2.0**60, 2.0**30


def filter_transform(side: int) -> np.ndarray[Any, Any]:
    """One row for each point, in the order 0, a, -a, b, -b, infinity."""
    points = [0.0, *(sign * each for each in POINTS[side] for sign in (1, -1))]
    rows = [[p**k / math.prod(p - q for q in points if q != p) for k in range(3)] for p in points]
    return np.array([*rows, [0.0, 0.0, 1.0]])
