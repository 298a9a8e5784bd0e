"""Chooses the chains of a call: kernels in a row that a thread takes a band of rows through, in its own cache.

A chain saves the barriers between its stages, and the trips of their tensors beyond the cache. It costs the rows at the
start of each thread's share that another thread computes too, and one pass over the weights for each band. Both depend
on the sizes, so the planner weighs them, in guessed cycles, for each way to cut the launches and each height of band.
"""

from __future__ import annotations

from samewise.codegen.builder import Function, Register, Variable
from samewise.compiler.planner.format import NONE, Chain, Head, Planning, StageRow, Window
from samewise.compiler.planner.placing import whole_lines
from samewise.compiler.planner.sharing import is_shared

MOST_STAGES = 6
# What it adds to read a tensor from beyond the core's cache or to write it there, if the kernel prefetches or not.
_FAR_BYTES_PER_CYCLE, _PREFETCHED_BYTES_PER_CYCLE = 6, 96
_NEAR_BYTES_PER_CYCLE = 64
# For each thread at a barrier, and for each call of a stage.
_BARRIER_CYCLES, _CALL_CYCLES = 3500, 300


def chain_function() -> Function:
    """Fills in the chains and their windows, and adapts the blocks to them. The runs must be there already."""
    p = Planning("chain")
    f, launches = p.function, p.count(Head.LAUNCHES)
    following, run_number = f.variable(0), f.variable(0)
    # Until the way back, an entry is the best chain that ends there, with the gain of all up to it.
    with f.loop(0, launches) as last:
        with f.when(p.runs[run_number.get()].last < last):
            following.set(last)
            run_number.set(run_number.get() + 1)
        run, stage = p.runs[run_number.get()], p.stages[last]
        p.chains[last] = Chain(last, NONE, 0, _gain_before(p, last), 0)
        with f.when(stage.stride > 0):
            # A chain lies within a run of slices, or outside all of them.
            is_sliced = run.first <= last
            images = f.select(is_sliced, run.members, p.values[stage.images])
            _try_heights(p, f.select(is_sliced, run.first, following.get()), last, images)
    position = f.variable(launches - 1)
    with f.forever() as finished:
        f.jump(finished, (last := position.get()) < 0)
        chain = p.chains[last]
        with f.when(chain.first < last):
            _form(p, chain.first, last, chain.rows)
        position.set(chain.first - 1)
    f.leave(launches)
    return f


def _gain_before(p: Planning, launch: Register) -> Register:
    return p.function.select(launch > 0, p.chains[p.function.maximum(launch - 1, 0)].gain, 0)


def _try_heights(p: Planning, earliest: Register, last: Register, images: Register) -> None:
    f, rows = p.function, p.function.variable(1)
    with f.when(p.values[p.launches[last].tasks] > 0), f.forever() as tried:
        f.jump(tried, rows.get() > p.values[p.stages[last].height])
        _Trial(p, last, images, rows.get()).lengthen(f.maximum(earliest, last - (MOST_STAGES - 1)), tried)
        # Winograd's squares need multiples of 4.
        rows.set(rows.get() + f.maximum(rows.get() // 16 * 4, 1))


class _Trial:
    """Emits the weighing of each chain that ends at `last` with bands of so many `rows`, from the shortest on."""

    def __init__(self, p: Planning, last: Register, images: Register, rows: Register) -> None:
        self.p, self.f, self.last, self.images, self.rows = p, p.function, last, images, rows
        self.threads, self.cache = p.values[p.blueprint[Head.THREADS]], p.blueprint[Head.CACHE_BYTES]
        self.height = p.values[p.stages[last].height]
        self.bands = images * ((self.height + rows - 1) // rows)
        self.held, self.weights, self.cycles, self.gain = (self.f.variable(0) for _ in range(4))

    def lengthen(self, earliest: Register, too_tall: str) -> None:
        """Jumps to `too_tall` if not even the last two stages fit the cache."""
        p, f = self.p, self.f
        position, limit = f.variable(self.last), f.variable(earliest)
        # The rows of a stage that one band needs, and how far they move on from one band to the next.
        needed, step, is_exact = f.variable(self.rows), f.variable(self.rows), f.variable(1, "i1")
        with f.forever() as ended:
            stage = p.stages[k := position.get()]
            f.jump(ended, (p.values[stage.units] <= 0) | (p.values[p.launches[k].tasks] <= 0))
            f.jump(ended, ~(step.get() % stage.alignment).equals(0))
            # Bands may overlap only in a tensor that no one else needs.
            f.jump(ended, ~is_exact.get() & stage.is_private.equals(0))
            needed.set(_rows_held(p, stage, needed.get(), is_exact.get()))
            self._add_stage(k, stage, needed.get(), step.get())
            is_too_large = self.held.get() > self.cache // 2
            f.jump(too_tall, is_too_large & (k >= self.last - 1))
            f.jump(ended, is_too_large)
            with f.when(k < self.last):
                self._consider(k)
            limit.set(f.maximum(limit.get(), stage.earliest))
            f.jump(ended, (k <= limit.get()) | stage.stride.equals(0))
            _step_back(p, stage, needed, is_exact)
            step.set(step.get() * stage.stride)
            position.set(k - 1)

    def _add_stage(self, k: Register, stage: StageRow, needed: Register, step: Register) -> None:
        p, f, values = self.p, self.f, self.p.values
        height, weights = values[stage.height], values[stage.weights]
        row_bytes, row_cycles = _row_bytes(p, stage), _per_row(p, stage, p.launches[k].cycles)
        shared_rows = f.maximum(needed - step, 0)
        _increase(self.held, needed * row_bytes)
        _increase(self.weights, weights)
        _increase(self.cycles, row_cycles * height * self.images)
        # The last tile of each band is half empty, and the rows that two bands share are moved.
        each_band = _CALL_CYCLES + (weights + shared_rows * row_bytes) // _NEAR_BYTES_PER_CYCLE
        _increase(self.gain, 0 - self.bands * each_band - self.threads * shared_rows * row_cycles)
        with f.when(k < self.last):
            size = row_bytes * height * self.images
            far = f.maximum(size - self.threads * self.cache // 4, 0) * (1 + stage.is_private)
            waiting = f.select(is_shared(values[p.launches[k].cycles], self.threads), self.threads, 0)
            _increase(self.gain, far // _FAR_BYTES_PER_CYCLE + waiting * _BARRIER_CYCLES)

    def _consider(self, first: Register) -> None:
        p, f, weights = self.p, self.f, self.weights.get()
        rounds = (self.bands + self.threads - 1) // self.threads
        # The threads wait for the one with most rows, and on average for half a band of one that was held up.
        lines = self.images * self.height
        idle_rows = f.maximum(f.minimum(rounds * self.rows, lines) * self.threads - lines, 0)
        idle_rows += (self.threads - 1) * self.rows // 4
        reloaded = f.select(self.held.get() + weights > self.cache * 3 // 4, self.bands * weights, 0)
        gain = self.gain.get() - self.cycles.get() // lines * idle_rows - reloaded // _PREFETCHED_BYTES_PER_CYCLE
        with f.when((total := gain + _gain_before(p, first)) > p.chains[self.last].gain):
            p.chains.update(self.last, first=first, rows=self.rows, gain=total)


def _increase(variable: Variable, amount: Register) -> None:
    variable.set(variable.get() + amount)


def _per_row(p: Planning, stage: StageRow, amount: Register) -> Register:
    """One row's share of what that register holds. A stage with tasks has rows."""
    return p.values[amount] // (p.values[stage.images] * p.values[stage.height])


def _row_bytes(p: Planning, stage: StageRow) -> Register:
    return _per_row(p, stage, p.tensors[stage.output].size)


def _rows_held(p: Planning, stage: StageRow, needed: Register, is_exact: Register) -> Register:
    """The `needed` ones, with what the stage's alignment may add at both ends."""
    f = p.function
    return f.minimum(needed + f.select(is_exact, 0, 2 * (stage.alignment - 1)), p.values[stage.height])


def _step_back(p: Planning, stage: StageRow, needed: Variable, is_exact: Variable) -> None:
    """From a stage's rows to those of the stage before it. They stay exact while they are just those of the band."""
    needed.set((needed.get() - 1) * stage.stride + stage.span)
    is_exact.set(is_exact.get() & ~stage.is_pointwise.equals(0))


def _form(p: Planning, first: Register, last: Register, rows: Register) -> None:
    """A private tensor gets a window in place of its block. All others are alive for the whole chain."""
    f = p.function
    needed, is_exact, end = f.variable(rows), f.variable(1, "i1"), f.variable(0)
    with f.loop(0, last - first + 1) as back:
        stage = p.stages[k := last - back]
        needed.set(_rows_held(p, stage, needed.get(), is_exact.get()))
        row_bytes, has_window = _row_bytes(p, stage), (k < last) & ~stage.is_private.equals(0)
        p.windows[k] = Window(f.select(has_window, end.get(), NONE), row_bytes)
        with f.when(has_window):
            _increase(end, whole_lines(needed.get() * row_bytes))
            p.blocks.update(stage.output, size=0)
        _step_back(p, stage, needed, is_exact)
    p.chains[first] = Chain(first, last, rows, 0, end.get())
    with f.loop(0, p.blueprint[Head.TEMPORARIES]) as k:
        block = p.blocks[k]
        with f.when((block.first_use <= last) & (first <= block.last_use)):
            p.blocks.update(k, first_use=f.minimum(block.first_use, first), last_use=f.maximum(block.last_use, last))
