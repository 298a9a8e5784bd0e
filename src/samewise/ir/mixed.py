"""The nodes of a product and of attention in a mixed format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from samewise.ir.elements import Tensor
from samewise.ir.expr import Term
from samewise.ir.formats import Format
from samewise.ir.graph import Attention
from samewise.ir.tiled import Product


class Band(NamedTuple):
    """The variables of a convolution whose strides and dilations are 1. An axis of one element has 0 for its own."""

    image: Term
    y: Term
    x: Term
    tap_y: Term
    tap_x: Term


@dataclass(frozen=True)
class MixedWeights:
    """A matrix whose depth is padded with zeros to `groups` of `group_size`.

    `values` is [panel, step, part, word, column, k], where a word is four bytes of a column's depth. Integers have
    `scales`, which is [panel, group, column]. So is `starts`, which cancels the offset of unsigned activations.
    """

    format: Format
    groups: int
    group_size: int
    values: Tensor
    scales: Tensor | None = None
    starts: Tensor | None = None

    def __str__(self) -> str:
        return self.format.name


@dataclass(frozen=True, eq=False)
class MixedProduct(Product):
    """A product without a batch, whose `panels` are the values of `weights`. `left` moves by one along `depth`, and may
    be bfloat16. `balance` and `overflow` are as for `IntegerProduct`, but there is no flag where nothing is rounded.

    With a `band`, the depth of each tap is padded on its own.
    """

    weights: MixedWeights
    overflow: Tensor | None
    balance: tuple[Tensor, ...]
    band: Band | None

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output,) if self.overflow is None else (self.output, self.overflow)

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        tables = (each for each in (self.weights.scales, self.weights.starts) if each is not None)
        return (self.panels, *tables, *self.balance)


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedAttention(Attention):
    """Both products round their operands to bfloat16. It sets the flag `overflow` wherever a result is not finite."""

    format: Format
    overflow: Tensor

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output, self.overflow)
