"""Nodes that stand for one tuned kernel, with the work on each of its results fused in."""

from __future__ import annotations

from dataclasses import dataclass, field

from samewise.ir.dtypes import FLOAT32
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Shape, Term, make, variable
from samewise.ir.formats import Format
from samewise.ir.graph import Definition, Members

# What an epilogue calls the kernel's own result.
SUM = make("variable", FLOAT32, (0,), "sum")


@dataclass(frozen=True)
class Tile:
    """The sums that stay in registers: `rows` of `vectors` each. The last panel may have fewer: `last_columns`."""

    rows: int
    vectors: int
    last_columns: int | None = None


@dataclass(frozen=True, eq=False)
class Tiled(Definition):
    """Stores `epilogue`, a formula of `SUM` and of the kernel's variables, at `place` in the output."""

    epilogue: Term
    place: Shape

    @property
    def stored(self) -> tuple[Term, ...]:
        return (self.epilogue,)


@dataclass(frozen=True, eq=False)
class Product(Tiled):
    """`SUM` is that of `left * right` over `taps` and `depth`, for each of `batch`, `rows` and `column`.

    `left` is one load, which gives zero where it is masked. It moves by a fixed stride along `depth`: by one, if it has
    a mask. The right factor is `panels[*batch, column // width, *taps, depth, column % width]`, padded with zeros,
    where `width` is that of the tile. They may be 16-bit floats.

    If `choice` reads data, the panels have one axis in place of the batch's, and that is the position along it.
    A `scale` is a load that moves by one along `depth`, as `left` then does, and that is multiplied by it first.
    """

    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    column: Expr
    taps: tuple[Expr, ...]
    depth: Term
    left: Term
    panels: Tensor
    tile: Tile
    choice: Term = field(default=0, kw_only=True)
    scale: Term = field(default=1, kw_only=True)

    FORMULAS = ("epilogue", "left", "choice", "scale")

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.panels,)

    @property
    def loop_variables(self) -> Shape:
        return (SUM, *self.batch, *self.rows, self.column, *self.taps, self.depth)

    @property
    def members(self) -> Members:
        member = self.place[0]
        loops = [each for each in (*self.batch, *self.rows) if each is not member]
        others = (*self.place[1:], *loops, self.column, *self.taps, self.depth)
        return Members(member, others, (self.panels,) if member in self.batch and self.choice == 0 else ())


@dataclass(frozen=True)
class IntegerWeights:
    """A matrix in a lower format, whose depth is padded with zeros to `groups` of `group_size`.

    `integers` is [panel, step, column, k], where a step is what the target's dot takes of a column at once. In int4, a
    byte holds a column of the panel's first half and, above it, one of the second. `scales` is [panel, group, column].
    So is `starts`, which a dot with unsigned activations starts its sums from, to cancel their offset.
    """

    format: Format
    groups: int
    group_size: int
    integers: Tensor
    scales: Tensor
    starts: Tensor | None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.integers, self.scales) if self.starts is None else (self.integers, self.scales, self.starts)

    def __str__(self) -> str:
        return self.format.name


@dataclass(frozen=True, eq=False)
class IntegerProduct(Product):
    """A product without a batch, whose `panels` are the integers of `weights`. `left` moves by one along `depth`.

    If there is a `balance`, it is a gain and a shift for each step of `depth`, which are applied before rounding.
    It sets the flag `overflow` if the activations are infinite, or so large that their squares are.
    """

    weights: IntegerWeights
    overflow: Tensor
    balance: tuple[Tensor, ...]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output, self.overflow)

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (*self.weights.tensors, *self.balance)


@dataclass(frozen=True, eq=False)
class Window(Tiled):
    """A convolution in two dimensions. `variables` are its (image, channel, row, column); `input` is channels-last."""

    variables: Shape
    extents: Shape
    input: Tensor
    padding: Shape
    filters: Tensor

    FORMULAS = ("epilogue",)

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.input, self.filters)

    @property
    def loop_variables(self) -> Shape:
        return (SUM, *self.variables)

    @property
    def sizes(self) -> Shape:
        return self.padding

    @property
    def window(self) -> Shape:
        """The indices of an input that one sum takes, as far as the image and the row go."""
        raise NotImplementedError

    @property
    def members(self) -> Members:
        member = self.place[0] if self.place[0] is self.variables[0] else 0
        return Members(member, (*self.place[1:], *self.extents[1:], *self.padding), (self.input,))


@dataclass(frozen=True, eq=False)
class Depthwise(Window):
    """Groups of one channel, or of so few that a vector holds several, with as many outputs as inputs.

    `filters` is [channel // lanes, kernel row, input of the group, kernel column, channel % lanes].
    """

    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def window(self) -> Shape:
        image, _, row, _ = self.variables
        return image, 0, row * self.stride[0] - self.padding[0] + variable(self.filters.shape[1]) * self.dilation[0], 0


@dataclass(frozen=True, eq=False)
class Winograd(Window):
    """A 3x3 kernel with stride 1, on squares of `side` outputs. `filters` is [panel, point, input channel, width].

    The method spreads the rounding of each input over its whole square. Where that could show, the kernel makes plain
    sums with `taps`, which is [panel, tap, input channel, width]: for a square whose inputs are uneven or not finite,
    and for a panel where the bool `is_trained[panel]` does not hold.
    """

    side: int
    tile: Tile
    taps: Tensor
    is_trained: Tensor

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.input, self.filters, self.taps, self.is_trained)

    @property
    def window(self) -> Shape:
        return self.variables[0], 0, self.variables[2] - self.padding[0] + variable(3), 0


@dataclass(frozen=True, eq=False)
class IntegerWinograd(Winograd):
    """The products at each point are in a lower format: `filters` are the integers of `weights`, which has a panel for
    each point of each panel. `overflow` is as for `IntegerProduct`.
    """

    weights: IntegerWeights
    overflow: Tensor

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output, self.overflow)

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.input, self.taps, self.is_trained, *self.weights.tensors)
