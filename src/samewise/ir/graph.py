"""A program: nodes in the order in which eager ran the operators that they come from.

A node's expressions are written over `axes(shape)` of what it defines. `Read` and `TorchCall` cut a program into
segments, since the sizes after them are known only once the nodes before them have run.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import secrets
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

from samewise.errors import Origin
from samewise.ir.dtypes import DType
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Shape, Term, axes, variables_of
from samewise.ir.formats import Rounding
from samewise.ir.layout import Orders, channels_last, with_innermost
from samewise.ir.rewriting import loads, substitute
from samewise.ir.sizes import running_totals
from samewise.ir.trace import Slot, Step

AnyNode = TypeVar("AnyNode", bound="Node")


class Members(NamedTuple):
    """How a node goes through the first axis of its result.

    `member` is the position along that axis, `others` are the node's other terms besides its formulas, and `inputs` the
    whole inputs of which it takes one block for each member.
    """

    member: Term
    others: Shape = ()
    inputs: tuple[Tensor, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """`origins` has one entry for each operator that was fused into the node."""

    origins: tuple[Origin, ...]

    # The names of the fields that hold an expression which may load, or a tuple of them.
    FORMULAS: ClassVar[tuple[str, ...]] = ()

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return ()

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        """The tensors that it takes as they lie in memory, and not through a formula."""
        return ()

    @property
    def loop_variables(self) -> Shape:
        """The variables that its formulas may use."""
        return axes(self.outputs[0].shape) if self.outputs else ()

    @property
    def sizes(self) -> Shape:
        """The sizes that it depends on, besides those in its formulas and in the shapes of its tensors."""
        return ()

    @property
    def stored(self) -> tuple[Term, ...]:
        """The formulas whose values go into its output as they are."""
        return ()

    @property
    def members(self) -> Members | None:
        """None if it may mix the members of a batch other than through its formulas."""
        return None

    @property
    def preferred_orders(self) -> Orders:
        """How its kernel would like its inputs to lie in memory."""
        return {}

    @property
    def formulas(self) -> list[Term]:
        found: list[Term] = []
        for name in self.FORMULAS:
            value = getattr(self, name)
            found += value if isinstance(value, tuple) else [value]
        return found

    @cached_property
    def loads(self) -> list[Expr]:
        return loads(*self.formulas)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        found = dict.fromkeys([*self.whole_inputs, *(load.detail for load in self.loads)])
        return tuple(tensor for tensor in found if tensor not in self.outputs)

    def rewritten(self: AnyNode, change: Callable[[Term], Term], **fields: Any) -> AnyNode:
        for name in self.FORMULAS:
            value = getattr(self, name)
            fields[name] = tuple(map(change, value)) if isinstance(value, tuple) else change(value)
        return dataclasses.replace(self, **fields)


@dataclass(frozen=True, eq=False)
class Definition(Node):
    """A node that defines one tensor."""

    output: Tensor

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output,)


@dataclass(frozen=True, eq=False)
class Compute(Definition):
    """Each element by one formula."""

    body: Term

    FORMULAS = ("body",)

    @property
    def stored(self) -> tuple[Term, ...]:
        return (self.body,)

    @property
    def members(self) -> Members:
        return Members(axes(self.output.shape)[0])

    def at(self, indices: Shape) -> Term:
        return substitute(self.body, dict(zip(axes(self.output.shape), indices, strict=True)))


@dataclass(frozen=True, eq=False)
class Concatenation(Definition):
    """Many `parts` one after another along `axis`. Each is a formula over its own shape, with one of `lengths` there.

    A `Compute` would have to ask of each element which part it is in.
    """

    axis: int
    lengths: Shape
    parts: tuple[Term, ...]

    FORMULAS = ("parts",)

    @property
    def loop_variables(self) -> Shape:
        return tuple(each for piece in self.pieces() for each in piece.variables)

    @property
    def stored(self) -> tuple[Term, ...]:
        return self.parts

    def pieces(self) -> Iterator[Piece]:
        before, after = self.output.shape[: self.axis], self.output.shape[self.axis + 1 :]
        for start, length, part in zip(running_totals(self.lengths), self.lengths, self.parts, strict=False):
            variables = axes((*before, length, *after))
            yield Piece(tuple(v + start if k == self.axis else v for k, v in enumerate(variables)), variables, part)


class Piece(NamedTuple):
    """A box within a tensor: the element at `indices` is `value`, for each of `variables`, one to an axis."""

    indices: Shape
    variables: Shape
    value: Term


@dataclass(frozen=True, eq=False)
class Update(Definition):
    """Scans, scatters and recurrences. The output starts as `initial`; then, for each of `axes(extents)` in order,
    `output[indices] = value` if `condition`. Those three may load the output as it then is. Steps that differ only
    in the last `independent` extents write different elements and read none of them, so they may run at once.

    If it `is_scan`, each step combines an element with the one before it along one axis, by an associative function.
    """

    initial: Term
    extents: Shape
    indices: Shape
    value: Term
    condition: Term
    independent: int = 0
    is_scan: bool = False

    FORMULAS = ("initial", "indices", "value", "condition")

    @property
    def loop_variables(self) -> Shape:
        return (*axes(self.output.shape), *axes(self.extents))

    @property
    def sizes(self) -> Shape:
        return self.extents

    @property
    def stored(self) -> tuple[Term, ...]:
        return (self.initial, self.value)


@dataclass(frozen=True, eq=False, kw_only=True)
class InPlace(Update):
    """An `Update` in the memory of the external `target`, whose other elements stay as they are."""

    target: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Overwrite(InPlace):
    """It replaces elements that the caller can see, which `initial` loads.

    To undo it, store each of `previous` at its flat position in `positions`, where that is not negative.
    """

    previous: Tensor
    positions: Tensor

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.previous, self.positions)


@dataclass(frozen=True, eq=False, kw_only=True)
class SetBits(Update):
    """The `Update` that lists the positions of the set bits of the int64 `words`, as far as the output has room.

    `ends` counts the bits up to and with each word. A kernel may work from those two, and skip the initial contents.
    """

    words: Tensor
    ends: Tensor

    WIDTH: ClassVar[int] = 64

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.words, self.ends)


@dataclass(frozen=True, eq=False)
class Sort(Definition):
    """The positions that put each row of the int64 `keys` in rising order, ties in their own order.

    The output's rows may be shorter than the keys', and then hold the first positions only.
    """

    keys: Tensor

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.keys,)


@dataclass(frozen=True, eq=False)
class Contraction(Definition):
    """A sum of products in float32. Eager's operands, widened exactly, and its result are of `precision`.

    `step` is the trace's step that it comes from. With a `rounding`, it may be computed in a lower format.
    """

    precision: DType = field(kw_only=True)
    step: int = field(default=0, kw_only=True)
    rounding: Rounding | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class MatMul(Contraction):
    """The sum over `depth` of `left * right`, in float32. `left` does not depend on the last axis."""

    depth: Expr
    left: Term
    right: Term

    FORMULAS = ("left", "right")

    def choice_among(self, constants: Container[Tensor]) -> tuple[Expr, int] | None:
        """If an index from data picks one of some constant matrices as `right`: that load, and the index's axis."""
        element = self.right.args[0] if getattr(self.right, "op", "") == "cast" else self.right
        if getattr(element, "op", "") != "load" or element.args[0] is not True or element.detail not in constants:
            return None
        within = {self.depth, axes(self.output.shape)[-1]}
        picks = [k for k, index in enumerate(element.args[1:]) if not variables_of(index) <= within or loads(index)]
        is_choice = (
            len(picks) == 1 and loads(index := element.args[1 + picks[0]]) and within.isdisjoint(index.variables)
        )
        return (element, picks[0]) if is_choice else None

    @property
    def loop_variables(self) -> Shape:
        return (*axes(self.output.shape), self.depth)

    @property
    def preferred_orders(self) -> Orders:
        return with_innermost(self.left, self.depth)


@dataclass(frozen=True, eq=False)
class Convolution(Contraction):
    """In float32, with a weight of constant shape. `padding` is that before each axis; all outside the input is 0."""

    input: Tensor
    weight: Tensor
    stride: tuple[int, ...]
    padding: Shape
    dilation: tuple[int, ...]
    groups: int

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.input, self.weight)

    @property
    def sizes(self) -> Shape:
        return self.padding

    @property
    def preferred_orders(self) -> Orders:
        return {self.input: channels_last(len(self.input.shape))}


@dataclass(frozen=True, eq=False)
class Attention(Contraction):
    """`softmax(scale * query @ key.T + bias) @ value` in float32; a row whose scores are all -inf gives zeros.

    The output's axes are (*batch, row, channel). Besides the batch, `query` is over (row, `depth`), `key` over
    (`position`, `depth`), `bias` over (row, `position`) and `value` over (`position`, channel). A score is -inf,
    even in place of NaN, where `visible`, which is over (row, `position`) too, does not hold. If it
    `is_causal`, those two say no more than that a row sees the positions up to its own.
    """

    depth: Expr
    position: Expr
    query: Term
    key: Term
    value: Term
    bias: Term
    scale: Term
    visible: Term
    is_causal: bool = False

    FORMULAS: ClassVar[tuple[str, ...]] = ("query", "key", "value", "bias", "scale", "visible")

    @property
    def loop_variables(self) -> Shape:
        return (*axes(self.output.shape), self.depth, self.position)

    @property
    def members(self) -> Members:
        return Members(axes(self.output.shape)[0], (self.depth, self.position))

    @property
    def preferred_orders(self) -> Orders:
        return with_innermost(self.key, self.depth) | with_innermost(self.value, axes(self.output.shape)[-1])


class Failure(enum.Enum):
    """What it means when a condition does not hold."""

    CHECK = "eager raises"
    GUARD = "the model takes another path"
    ASSUMPTION = "the general program must run"


@dataclass(frozen=True)
class Reason:
    """Why a condition is there. `message` has a `{}` for each of `values`, a size or a shape.

    `advice` is a simpler condition that is enough for this one, and is shown in its place.
    """

    failure: Failure
    step: int
    origin: Origin
    error: str = "RuntimeError"
    message: str = ""
    values: tuple[Any, ...] = ()
    advice: Term | None = None


@dataclass(frozen=True, eq=False)
class Condition(Node):
    """A condition on sizes. It is tested at the head of its segment."""

    holds: Term
    reason: Reason

    @property
    def shown(self) -> Term:
        return self.holds if self.reason.advice is None else self.reason.advice


@dataclass(frozen=True, eq=False)
class DataCheck(Node):
    """A condition on data, tested at the end of its segment: `failed` is a bool without axes."""

    failed: Tensor
    reason: Reason

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.failed,)


@dataclass(frozen=True, eq=False)
class Read(Node):
    """Gives a symbol the value of a tensor without axes."""

    source: Tensor
    symbol: Expr

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class TorchCall(Node):
    """Runs the trace's step of that `number` in PyTorch. `results` has the step's own, then the new contents of each
    argument that it writes. A result is a tensor whose extents are new symbols, a symbol, or None. `devices` has
    the place of each tensor among the arguments in eager. A complex tensor goes in and comes out as floats, with a last
    axis for its parts; `complex_slots` are the arguments that are so.
    """

    step: Step
    arguments: Mapping[Slot, Tensor | Term]
    results: tuple[Tensor | Expr | None, ...]
    why: str
    number: int
    devices: Mapping[Slot, str]
    complex_slots: frozenset[Slot] = frozenset()

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(result for result in self.results if isinstance(result, Tensor))

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        return tuple(argument for argument in self.arguments.values() if isinstance(argument, Tensor))


@dataclass(frozen=True)
class External:
    """Memory that the caller owns: of the call's leaves at `positions`, or of a weight that the model writes.

    If `flat`, the tensor has one axis, which spans all that the leaves touch. Otherwise it is the one contiguous leaf.
    For complex leaves it is of floats, and has a further axis for the two parts.
    """

    tensor: Tensor
    positions: tuple[int, ...]
    flat: bool


@dataclass(frozen=True)
class Alias:
    """A result that is a view of other memory: a leaf's or a weight's (by position), or another result's.

    Its `dtype`, or its parts if it is complex, has the width of that memory's. Strides and offset count its elements.
    """

    base: int | Tensor
    shape: Shape
    strides: Shape
    offset: Term
    dtype: DType
    is_conjugate: bool = False


@dataclass(frozen=True)
class Argument:
    """The symbols that one leaf gives values to. A number has `value`, and a leaf of flat memory has `strides`."""

    name: str
    shape: Shape = ()
    strides: Shape = ()
    offset: Term = 0
    value: Term | None = None


@dataclass(frozen=True)
class Graph:
    """Positions count the call's leaves, then the trace's weights; `dtypes` has the type of each.

    A result is a tensor, an alias, a number, or (as a `Slot` holding a position) the very leaf or weight.
    `writes` gives the final contents of each external that changes. `orders` lists the axes of a tensor from the
    outermost in memory to the innermost, where they do not lie in their own order. `meanings` has the step and
    the slot of each tensor that holds just what a step of the trace gave.
    """

    arguments: tuple[Argument, ...]
    externals: tuple[External, ...]
    constants: Mapping[Tensor, Any]
    nodes: tuple[Node, ...]
    results: tuple[Tensor | Alias | Slot | Term, ...]
    writes: tuple[tuple[External, Tensor], ...]
    example: Mapping[Expr, Any]
    general: bool
    dtypes: tuple[DType, ...]
    orders: Mapping[Tensor, tuple[int, ...]] = field(default_factory=dict)
    meanings: Mapping[Tensor, tuple[int, int]] = field(default_factory=dict)
    # If it is set, any graph of this name differs at most in the values of its constants.
    name: str | None = None
    # Whether its weights are a file's, so that copies of them may go to the cache.
    is_from_file: bool = False
    # Whether some of its constants are copies that a pass has made of weights.
    has_copied_weights: bool = False
    # A call warns where the floored and the rounded shape of a resize differ.
    roundings: tuple[tuple[Shape, Shape, Origin], ...] = ()
    # The results that eager gives on the CPU, although it uses a GPU.
    on_host: frozenset[Tensor] = frozenset()

    def named(self) -> Graph:
        """With a new name, for a graph that goes to the cache. A second lowering may simplify otherwise, so what is
        made of this one is cached under no name that the two would share.
        """
        return dataclasses.replace(self, name=secrets.token_hex())

    @property
    def fallbacks(self) -> list[TorchCall]:
        return [node for node in self.nodes if isinstance(node, TorchCall)]

    @property
    def is_one_segment(self) -> bool:
        return not any(isinstance(node, Read | TorchCall) for node in self.nodes)

    @property
    def head_conditions(self) -> list[Condition]:
        """Those of the first segment, which the arguments alone settle."""
        head = itertools.takewhile(lambda node: not isinstance(node, Read | TorchCall), self.nodes)
        return [node for node in head if isinstance(node, Condition)]

    @property
    def aliases(self) -> dict[Tensor, Tensor]:
        """For each tensor that lies in the memory of an external, that external."""
        return {node.output: node.target for node in self.nodes if isinstance(node, InPlace)}

    @property
    def escaping(self) -> list[Tensor]:
        """The tensors that the caller gets, which include the logs that undo a write."""
        bases = [result.base if isinstance(result, Alias) else result for result in self.results]
        bases += [t for node in self.nodes if isinstance(node, InPlace) for t in (node.output, *node.whole_inputs)]
        return list(dict.fromkeys([*(t for t in bases if isinstance(t, Tensor)), *(t for _, t in self.writes)]))
