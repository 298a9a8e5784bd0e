"""Finds the kernels of a segment that could be stages of a chain, and what each needs of the one before it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from samewise.codegen.kernel import Kernel
from samewise.compiler.segments import Segment
from samewise.ir.bands import Reach, image_and_row, reach_of
from samewise.ir.elements import Tensor
from samewise.ir.expr import Term


class Stage(NamedTuple):
    """A kernel that writes `output`, and has a `reach` if it reads the output of the stage before it by rows.

    A chain that holds it starts at `earliest` or later, after all that write its other inputs. Its output `is_private`
    if the next kernel alone reads it.
    """

    output: Tensor
    images: Term
    height: Term
    reach: Reach | None
    earliest: int
    is_private: bool


def stages_of(segment: Segment) -> Iterator[Stage | None]:
    """For each kernel."""
    counts, temporaries = collections.Counter(kernel.node for kernel in segment.kernels), set(segment.temporaries)
    writers: dict[Tensor, int] = {}
    previous: Stage | None = None
    for k, kernel in enumerate(segment.kernels):
        output = kernel.node.outputs[0]
        if kernel.region is not None and counts[kernel.node] == 1 and output not in segment.aliases:
            is_private = output in temporaries and segment.lifetimes[output] == (k, k + 1)
            previous = _stage(segment, kernel, previous, writers, is_private)
        else:
            previous = None
        yield previous
        writers.update(dict.fromkeys(kernel.node.outputs, k))


def as_one_kernel(stages: Sequence[Kernel], bands: int) -> Kernel:
    """A chain, as a profile shows it. Its tensors are those that only one stage has."""
    uses = collections.Counter(each for stage in stages for each in stage.parameters if isinstance(each, Tensor))
    origins = tuple(origin for stage in stages for origin in stage.node.origins)
    return dataclasses.replace(
        stages[-1],
        kind="chain",
        node=dataclasses.replace(stages[-1].node, origins=origins),
        parameters=tuple(tensor for tensor, count in uses.items() if count == 1),
        tasks=bands,
        flops=sum(stage.flops for stage in stages),
    )


def _stage(
    segment: Segment, kernel: Kernel, previous: Stage | None, writers: Mapping[Tensor, int], is_private: bool
) -> Stage:
    node, source = kernel.node, previous.output if previous else None
    images, height = image_and_row(node.outputs[0], node.outputs[0].shape, segment.orders)
    reach = reach_of(node, source, segment.orders) if source is not None and source in kernel.parameters else None
    earliest = max((writers[each] + 1 for each in node.inputs if each in writers and each is not source), default=0)
    return Stage(node.outputs[0], images, height, reach, earliest, is_private)
