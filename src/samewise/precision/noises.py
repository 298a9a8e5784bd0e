"""Where attention and depthwise layers round, and how coarsely.

The noise of each element is given as the mean square of a row that a product in the same format rounds as coarsely. In
int8 such a row's elements come to about 31 units.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from samewise.ir.formats import Layer


class Noises(NamedTuple):
    """For each of a step's first `arguments`, and for its `result`. They broadcast against those."""

    arguments: Sequence[torch.Tensor]
    result: torch.Tensor


def noised_arguments(operator: str, layer: Layer) -> int:
    """How many of the operator's first arguments `noises_of` takes, or 0 if it is no such layer."""
    if operator == "scaled_dot_product_attention":
        return 3
    return 2 if operator in ("conv2d", "convolution") and layer.inputs == 1 else 0


def noises_of(arguments: Sequence[torch.Tensor]) -> Noises:
    floats = [each.detach().float() for each in arguments]
    return _of_attention(*floats) if len(floats) == 3 else _of_depthwise(*floats)


def _of_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Noises:
    """A key's norm is that of both strands. The weights' noise shows as about half of a value's."""
    queries, keys, values = (each.square().mean(-1, keepdim=True) for each in (query, key, value))
    return Noises((queries, 2 * keys, values), values.mean() / 2)


def _of_depthwise(x: torch.Tensor, weight: torch.Tensor) -> Noises:
    """A channel's peak comes to 127 units, and the sum of a filter's magnitudes to about 480."""
    peaks, sums = x.abs().amax((-2, -1), keepdim=True), weight.abs().sum((1, 2, 3), keepdim=True)
    filters = torch.maximum(sums / 15, weight.abs().amax((1, 2, 3), keepdim=True) / 4)
    return Noises(((peaks / 4).square(), filters.square()), x.new_zeros(()))
