"""A GPU as a device. A segment is enqueued on the caller's stream, and as one recording at sizes that recur."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from samewise.calls.arrays import Arrays, torch_arrays
from samewise.calls.signatures import as_tensors
from samewise.capture.autocast import without_autocast
from samewise.codegen.kernel import Kernel
from samewise.compiler.build import Executable
from samewise.compiler.device import Code, Inspect, Kernels
from samewise.compiler.segments import Segment
from samewise.errors import DeviceFailure
from samewise.gpu import nodes, ptx
from samewise.gpu.driver import Driver, Work
from samewise.gpu.kernels.emitter import WIDEST_ACCESS
from samewise.gpu.kernels.generate import kernels_of
from samewise.gpu.kernels.kernel import Launch
from samewise.gpu.passes.pipeline import optimise
from samewise.ir.elements import Tensor
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Condition, DataCheck, Graph, Node
from samewise.ir.rewriting import symbols
from samewise.runtime.device import Places, Stopwatch, Values, sizes_key
from samewise.runtime.first_call import difference_between
from samewise.runtime.launches import Launches

# A recording costs a few runs to make, and copies the inputs and the results in each.
_CALLS_BEFORE_RECORDING, _FEWEST_RECORDED_LAUNCHES = 2, 4
# Atomic sums come in another order in each run.
_RECORDING_TOLERANCE = 0.05
_SIZES_KEPT = 64


class Gpu:
    is_gpu = runs_here = True

    def __init__(self, driver: Driver, name: str) -> None:
        self.driver, self.name = driver, name

    def name_for(self, graph: Graph) -> str:
        return self.name

    def objection_to(self, node: Node) -> str | None:
        return nodes.objection_to(node, torch.are_deterministic_algorithms_enabled())

    def generate(self, graph: Graph, inspect: Inspect) -> tuple[Graph, Kernels]:
        graph = optimise(graph, inspect)
        return graph, kernels_of(graph)

    def assembly(self, kernel: Kernel) -> str | None:
        return ptx.assembly(kernel.text, ptx.OLDEST_ARCHITECTURE) if isinstance(kernel, Launch) else None

    def load(self, kernels: Sequence[Kernel], threads: int) -> Code:
        launches = {each.name: each for each in kernels if isinstance(each, Launch)}
        with _failures_reported(), self.driver.current():
            return Code(*self.driver.load(list(launches.values()), threads))

    def hold(self, tensors: Sequence[Tensor], fill: Callable[[Sequence[Any]], None], name: str | None) -> list[Any]:
        with _failures_reported(), self.driver.current():
            dtypes, device = torch_arrays().dtypes, self.driver.device
            fill(arrays := [torch.empty(each.fixed_shape, dtype=dtypes[each.dtype], device=device) for each in tensors])
            self.driver.finish()  # A call may come on any stream.
        return arrays

    def bring(self, weight: Any, tensor: Tensor) -> torch.Tensor:
        array: torch.Tensor = torch_arrays().adopt(weight, tensor.dtype)
        return array.to(self.driver.device, copy=True, memory_format=torch.contiguous_format)

    def compute(self, segment: Segment, code: Code, inputs: Sequence[Any], output: Any, threads: int) -> torch.Tensor:
        with self.driver.current() as stream:
            (made,) = Launches(segment, Evaluator({}), code.entries, {}, self.driver).enqueue(inputs, stream)
            self.driver.finish()  # The code may be unloaded next.
        return made if output is None else output.copy_(made)

    def runner(self, segment: Segment, executable: Executable) -> _Runner:
        return _Runner(segment, executable, self.driver)

    def write(self, target: Any, source: Any) -> None:
        _memory_of(as_tensors([target])[0], source.numel()).copy_(source.view(-1))


class _Runner:
    """Keeps the launches for the sizes that it has seen lately, since a recording holds for one set of them."""

    def __init__(self, segment: Segment, executable: Executable, driver: Driver) -> None:
        self._segment, self._executable, self.driver = segment, executable, driver
        terms = [term for k in segment.kernels for term in (*k.parameters, k.tasks, k.cycles, k.scratch)]
        terms += [extent for tensor in (*segment.lifetimes, *segment.live_out) for extent in tensor.shape]
        self._symbols = symbols(*terms, *(condition.holds for condition in segment.conditions))
        self._recent: dict[tuple[Any, ...], Launches | Condition] = {}

    def run(
        self, values: Values, places: Places, arrays: Arrays, stopwatch: Stopwatch | None
    ) -> Condition | DataCheck | None:
        segment, key = self._segment, sizes_key(values, self._symbols)
        known = self._recent.pop(key, None)
        launches = self._recent[key] = known or self._prepare(Evaluator(values))
        if isinstance(launches, Condition):
            return launches
        made = self._enqueue(launches, [places[tensor] for tensor in segment.live_in], stopwatch)
        if segment.flags and any(flags := made.pop().tolist()):
            return segment.first_check(flags.index(True))
        places.update(zip(segment.live_out, made, strict=True))
        return None

    def _prepare(self, value: Evaluator) -> Launches | Condition:
        for oldest in list(self._recent)[: max(len(self._recent) + 1 - _SIZES_KEPT, 0)]:
            self._recent.pop(oldest, None)
        failed = next((condition for condition in self._segment.conditions if not value(condition.holds)), None)
        built = self._executable
        return failed or Launches(self._segment, value, built.code.entries, built.constants, self.driver)

    def _enqueue(self, launches: Launches, live_in: Sequence[Any], stopwatch: Stopwatch | None) -> list[torch.Tensor]:
        driver = self.driver
        with driver.current() as stream:
            inputs = [
                self._brought(array, count) for array, count in zip(live_in, launches.live_in_counts, strict=True)
            ]
            circumstances = driver.circumstances(stream)
            if stopwatch is None and (recording := launches.recordings.get(circumstances)) is not None:
                made = recording(inputs)
            else:
                with _failures_reported():
                    made = launches.enqueue(inputs, stream, stopwatch)
                    launches.calls += 1
                    is_due = launches.calls > _CALLS_BEFORE_RECORDING and launches.count >= _FEWEST_RECORDED_LAUNCHES
                    if is_due and circumstances is not None and circumstances not in launches.recordings:
                        launches.recordings[circumstances] = self._record(launches, inputs, made)
        return made

    def _record(self, launches: Launches, inputs: list[torch.Tensor], expected: list[torch.Tensor]) -> Work | None:
        """A recording that gives what the plain launches have just given."""
        recording = self.driver.record(
            launches.enqueue, list(map(_memory_of, inputs, launches.live_in_counts)), launches.size
        )
        pairs = zip(recording(inputs), expected, strict=True) if recording else ()
        return None if any(difference_between(*pair, _RECORDING_TOLERANCE) for pair in pairs) else recording

    def _brought(self, array: Any, count: int) -> torch.Tensor:
        """A tensor on the device that starts with the `count` elements at the start of `array`, and is aligned."""
        tensor = as_tensors([array])[0] if isinstance(array, np.ndarray) else array
        if tensor.device == self.driver.device and not tensor.data_ptr() % WIDEST_ACCESS:
            return tensor  # type: ignore[no-any-return]
        return _memory_of(tensor, count).to(self.driver.device, copy=True)


def _memory_of(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Elements from a tensor's first on, unknown to autograd."""
    blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return blank.set_(tensor.untyped_storage(), tensor.storage_offset(), (count,), (1,))


@contextlib.contextmanager
def _failures_reported() -> Iterator[None]:
    """Around work for PyTorch's libraries, which the caller's modes must not reach."""
    try:
        with torch.no_grad(), without_autocast():
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise DeviceFailure(f"the GPU's code failed: {str(error).partition(chr(10))[0]}") from error
