"""A GPU as a device. A segment is enqueued on the caller's stream, and as one recording at sizes that recur."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from samewise.calls.arrays import Arrays, torch_arrays
from samewise.calls.signatures import as_tensors
from samewise.capture.autocast import without_autocast
from samewise.compiler.dumping import Dump
from samewise.compiler.folding import Steps, Store, recipes, split_constants, still_needed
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
from samewise.ir.graph import Graph, Node
from samewise.passes.constants import constant_tensors
from samewise.runtime.device import Executable, Stopwatch, failed_check
from samewise.runtime.first_call import difference_between
from samewise.runtime.gpu_plans import Plan

# A recording costs a few runs to make, and copies the inputs and the results in each.
_CALLS_BEFORE_RECORDING, _FEWEST_RECORDED_LAUNCHES = 2, 4
# Atomic sums come in another order in each run.
_RECORDING_TOLERANCE = 0.05


class Gpu:
    """Holds the folded weights of one model."""

    is_gpu = True

    def __init__(self, driver: Driver) -> None:
        self.driver, self.store = driver, Store()

    def objection_to(self, node: Node) -> str | None:
        return nodes.objection_to(node, torch.are_deterministic_algorithms_enabled())

    def build(self, graph: Graph, threads: int) -> Executable:
        dump = Dump()
        optimised = optimise(graph, dump.graph)
        kernels = kernels_of(optimised)
        launches = {k.name: k for each in kernels.values() for k in each if isinstance(k, Launch)}
        dump.kernels(launches.values(), lambda text: ptx.assembly(text, ptx.OLDEST_ARCHITECTURE))
        folded, running, wanted = split_constants(optimised, constant_tensors(optimised))
        with _failures_reported(), self.driver.current() as stream:
            entries, owner = self.driver.load(list(launches.values()), threads)
            constants = self._fold(
                optimised.constants, [(node, kernels[node]) for node in folded], wanted, entries, stream
            )
            self.driver.finish()  # A call may come on any stream.
        return Executable(optimised, running, kernels, constants, entries, owner)

    def _fold(
        self, weights: Mapping[Tensor, Any], steps: Steps, wanted: set[Tensor], entries: Mapping[str, Any], stream: int
    ) -> dict[Tensor, torch.Tensor]:
        """The `wanted` tensors, in memory of our own: a later change to the model does not reach them."""
        store, keys = self.store, recipes(weights, steps, self.store)
        _, needed = still_needed(steps, wanted, keys, store)
        last = {tensor: node for node, _ in needed for tensor in node.inputs}
        made: dict[Tensor, torch.Tensor] = {}

        def array_of(tensor: Tensor) -> torch.Tensor:
            if keys[tensor] in store.arrays:
                return store.arrays[keys[tensor]]  # type: ignore[no-any-return]
            if tensor not in made:
                weight = torch_arrays().adopt(weights[tensor], tensor.dtype)
                made[tensor] = weight.to(self.driver.device, copy=True, memory_format=torch.contiguous_format)
            return made[tensor]

        for node, kernels in needed:
            segment = Segment([node], kernels, {}, {node.output})
            plan = Plan(segment, Evaluator({}), entries, {}, self.driver)
            (made[node.output],) = plan.enqueue([array_of(each) for each in segment.taken], stream)
            for tensor in node.inputs:
                if last[tensor] is node and tensor not in wanted:
                    made.pop(tensor, None)
        return {tensor: store.arrays.setdefault(keys[tensor], array_of(tensor)) for tensor in wanted}

    def plan(self, executable: Executable, segment: Segment, value: Evaluator, threads: int) -> Plan:
        return Plan(segment, value, executable.entries, executable.constants, self.driver)

    def run(
        self, segment: Segment, plan: Plan, taken: Sequence[Any], arrays: Arrays, stopwatch: Stopwatch | None
    ) -> list[Any]:
        driver = self.driver
        with driver.current() as stream:
            inputs = [self._brought(array, count) for array, count in zip(taken, plan.taken_counts, strict=True)]
            circumstances = driver.circumstances(stream)
            if stopwatch is None and (recording := plan.recordings.get(circumstances)) is not None:
                made = recording(inputs)
            else:
                with _failures_reported():
                    made = plan.enqueue(inputs, stream, stopwatch)
                    plan.calls += 1
                    is_due = plan.calls > _CALLS_BEFORE_RECORDING and plan.launches >= _FEWEST_RECORDED_LAUNCHES
                    if is_due and circumstances is not None and circumstances not in plan.recordings:
                        plan.recordings[circumstances] = self._record(plan, inputs, made)
            if segment.flags and any(flags := made.pop().tolist()):
                raise failed_check(segment, flags)
        return made

    def _record(self, plan: Plan, inputs: list[torch.Tensor], expected: list[torch.Tensor]) -> Work | None:
        """A recording that gives what the plain launches have just given."""
        recording = self.driver.record(plan.enqueue, list(map(_memory_of, inputs, plan.taken_counts)), plan.size)
        pairs = zip(recording(inputs), expected, strict=True) if recording else ()
        return None if any(difference_between(*pair, _RECORDING_TOLERANCE) for pair in pairs) else recording

    def _brought(self, array: Any, count: int) -> torch.Tensor:
        """A tensor on the device that starts with the `count` elements at the start of `array`, and is aligned."""
        tensor = as_tensors([array])[0] if isinstance(array, np.ndarray) else array
        if tensor.device == self.driver.device and not tensor.data_ptr() % WIDEST_ACCESS:
            return tensor  # type: ignore[no-any-return]
        return _memory_of(tensor, count).to(self.driver.device, copy=True)

    def write(self, target: Any, source: Any) -> None:
        _memory_of(as_tensors([target])[0], source.numel()).copy_(source.view(-1))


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
