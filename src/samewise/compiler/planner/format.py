"""The words of a blueprint and of a workspace, and how the planner's functions reach them.

A blueprint is constant, and holds no address of its own. A workspace belongs to one call at a time.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from samewise.codegen.builder import Function, Operand, Register
from samewise.codegen.words import Words
from samewise.cpu import pool

# No machine has this many bytes. Times the most threads, or plus another such amount, it still fits in a word.
MOST_BYTES = 1 << 52
# In place of a register.
NONE = -1


class Outcome(enum.IntEnum):
    """What an entry point gives, other than the number of a condition or a flag that has failed."""

    DONE = -1
    PAUSED = -2  # Call `samewise_run` again.
    OVERFLOW = -3  # Some size does not fit in 64 bits.
    TOO_LARGE = -4


class Head(enum.IntEnum):
    """The first words of a blueprint. A table has two: where it starts in the blueprint, and its count of rows."""

    REGISTERS = 0  # What each holds at first.
    INPUTS = 2  # The register of each.
    INSTRUCTIONS = 4
    AMOUNTS = 6  # The registers that count bytes or tasks.
    EXTENTS = 8  # The registers of the shapes that the caller allocates.
    TENSORS = 10
    LAUNCHES = 12
    STAGES = 14  # One for each launch.
    # Single numbers.
    TEMPORARIES = 16  # This many of the tensors, the first ones, lie in the arena.
    FLAGS = enum.auto()
    THREADS = enum.auto()  # A register.
    CACHE_BYTES = enum.auto()  # A core's own.
    SLICE_BYTES = enum.auto()  # For each thread.
    MOST_ARGUMENTS = enum.auto()
    # Where each area starts in the workspace.
    INPUT_AREA = enum.auto()
    EXTENT_AREA = enum.auto()
    VALUE_AREA = enum.auto()
    ARGUMENT_AREA = enum.auto()
    BLOCK_AREA = enum.auto()
    ORDER_AREA = enum.auto()
    TOP_AREA = enum.auto()
    PLACED_AREA = enum.auto()  # The end of the highest block of the latest plan, or `NONE`. Then its blocks.
    RUN_AREA = enum.auto()
    CHAIN_AREA = enum.auto()
    WINDOW_AREA = enum.auto()


HEAD_WORDS = max(Head) + 1

# The first words of a workspace. After PATIENCE nanoseconds, unless that is negative, `samewise_run` pauses before its
# next kernel. LATEST is the launch that it made last, or the first of that chain.
TABLES, KERNELS, ARENA_BYTES, IS_SHARED, NEXT_LAUNCH, NEXT_RUN, NEXT_MEMBER, LATEST = range(8)
JOB = 8
PATIENCE = JOB + pool.JOB_WORDS
BASES = PATIENCE + 1


class TensorRow(NamedTuple):
    """A tensor in a blueprint. `offset`, `size` and `batch` are registers, and the other two are launches."""

    offset: Any
    size: Any
    batch: Any
    first_use: Any
    last_use: Any


class LaunchRow(NamedTuple):
    """A kernel in a blueprint. `arguments` is where their registers are listed, and `node` tells nodes apart.

    The rest are registers. Of its tensors' bytes, members of the `batch` have `own_bytes` and share `common_bytes`.
    """

    arguments: Any
    argument_count: Any
    node: Any
    tasks: Any
    cycles: Any
    scratch: Any
    batch: Any
    own_bytes: Any
    common_bytes: Any


class StageRow(NamedTuple):
    """A kernel as a stage of a chain: see `Stage`, `Region` and `Reach`. One that can be no stage has no `units`, and
    one that cannot follow the launch before it has no `stride`.

    `units`, `images`, `height`, `weights` and `offset` are registers, and `output` is a tensor. The two arguments are
    the positions of that tensor and of the one before it. A stage `is_pointwise` if each row reads just its own.
    """

    units: Any = 0
    alignment: Any = 1
    images: Any = 0
    height: Any = 0
    weights: Any = 0
    output: Any = 0
    output_argument: Any = 0
    is_private: Any = 0
    earliest: Any = 0
    offset: Any = 0
    stride: Any = 0
    span: Any = 0
    is_pointwise: Any = 0
    input_argument: Any = 0


class Chain(NamedTuple):
    """The launches from `first` to `last` are one job, with bands of so many `rows` of the last one's output.

    It is the entry of its first launch. A launch that runs alone has `NONE` as its `last`.
    """

    first: Any
    last: Any
    rows: Any
    gain: Any
    window_bytes: Any


class Window(NamedTuple):
    """Where a stage's rows lie among its chain's windows, or `NONE` if they go to its tensor."""

    offset: Any
    row_bytes: Any


class Block(NamedTuple):
    """A tensor's memory in one call. If it `is_slice`, it holds just the members that a run is working on."""

    offset: Any
    size: Any
    first_use: Any
    last_use: Any
    is_slice: Any


class Run(NamedTuple):
    """The launches from `first` to `last` take `members` at a time of the `total` in the register `batch`."""

    first: Any
    last: Any
    batch: Any
    total: Any
    members: Any


Row = TypeVar("Row", bound=NamedTuple)


class Rows(Generic[Row]):
    """An array of named tuples of words."""

    def __init__(self, words: Words, kind: type[Row]) -> None:
        self._words, self._width = words, len(kind._fields)
        self._kind: type[Row] = kind

    def __getitem__(self, number: Operand) -> Row:
        row = self._words.after(number * self._width)
        return self._kind._make(row[k] for k in range(self._width))

    def __setitem__(self, number: Operand, values: Row) -> None:
        self.update(number, **values._asdict())

    def update(self, number: Operand, **values: Operand) -> None:
        row = self._words.after(number * self._width)
        for name, value in values.items():
            row[self._kind._fields.index(name)] = value


class Planning:
    """A function of the planner, which takes a workspace and `words` more, and gives a word."""

    def __init__(self, name: str, words: int = 0, linkage: str = "internal") -> None:
        function = Function(name, ["ptr", *["i64"] * words], "i64", linkage)
        self._open(function, function.parameters[0])

    @classmethod
    def within(cls, function: Function, workspace: Register) -> Planning:
        """For a function with other parameters."""
        planning = cls.__new__(cls)
        planning._open(function, workspace)
        return planning

    def _open(self, function: Function, workspace: Register) -> None:
        self.function, self.workspace = function, Words(workspace)
        self.blueprint = Words(self.workspace.pointer(TABLES))
        self.values = self.area(Head.VALUE_AREA)
        self.tensors = Rows(self.table(Head.TENSORS), TensorRow)
        self.launches = Rows(self.table(Head.LAUNCHES), LaunchRow)
        self.stages = Rows(self.table(Head.STAGES), StageRow)
        self.chains = Rows(self.area(Head.CHAIN_AREA), Chain)
        self.windows = Rows(self.area(Head.WINDOW_AREA), Window)
        self.blocks = Rows(self.area(Head.BLOCK_AREA), Block)
        self.runs = Rows(self.area(Head.RUN_AREA), Run)

    def area(self, which: Head) -> Words:
        return self.workspace.after(self.blueprint[which])

    def table(self, which: Head) -> Words:
        return self.blueprint.after(self.blueprint[which])

    def count(self, which: Head) -> Register:
        return self.blueprint[which + 1]

    def rows(self, which: Head, width: int) -> Iterator[tuple[Register, list[Register]]]:
        """Emits a loop over a table. The body of a `for` over this is the body of that loop."""
        table = self.table(which)
        with self.function.loop(0, self.count(which)) as k:
            yield k, [table[k * width + column] for column in range(width)]

    def copy_arguments(self, number: Register, place: Words) -> None:
        """Of that launch."""
        launch = self.launches[number]
        registers = self.blueprint.after(launch.arguments)
        with self.function.loop(0, launch.argument_count) as k:
            place[k] = self.values[registers[k]]

    def call(self, name: str, *words: Register) -> Register:
        return self.function.invoke(f"@{name}", [self.workspace.start, *words], "i64")

    def rewind(self) -> None:
        for position in (NEXT_LAUNCH, NEXT_RUN, NEXT_MEMBER):
            self.workspace[position] = 0
