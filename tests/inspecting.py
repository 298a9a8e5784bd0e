"""Looks inside a compiled model, for the tests of passes and kernels."""

import itertools
from typing import NamedTuple

import torch

import samewise
from samewise.codegen.kernel import THREADS, Context
from samewise.codegen.targets import TARGETS
from samewise.compiler.planner.format import ARENA_BYTES, Head, Run
from samewise.cpu.kernels.generate import kernels_for
from samewise.cpu.passes.pipeline import optimise
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Definition
from samewise.passes.constants import constant_tensors
from samewise.runtime.arguments import bind


def program_of(model, *example, **options):
    return program_in(samewise.compile(model, example, fallback=False, **options))


def program_in(compiled):
    ((variant,),) = compiled._model._variants.values()
    return variant.program


def kernels_of(model, *example, target, with_folded=True):
    """The kernels for that target, in order, whatever this machine is. Folded ones run once, on the weights."""
    graph = optimise(program_of(model, *example).graph, TARGETS[target], lambda *_: None)
    context = Context(TARGETS[target], graph.orders, Evaluator(graph.example))
    left_out = () if with_folded else constant_tensors(graph)
    nodes = [node for node in graph.nodes if isinstance(node, Definition) and node.outputs[0] not in left_out]
    return [kernel for node in nodes for kernel in kernels_for(node, context)]


def kinds_of_kernels(model, *example):
    """Of those that run in each call. The target is fixed, since the choice of kernels depends on it."""
    return [kernel.kind for kernel in kernels_of(model, *example, target="avx512", with_folded=False)]


class Plan(NamedTuple):
    """`slices` has their count for each run of kernels that is taken in slices, and `chains` the kinds of each chain's
    kernels.
    """

    arena: int
    slices: list[int]
    value: Evaluator
    chains: list[list[str]]


def plan_of(program, *inputs, threads=1):
    """The one segment of a program, and its plan for other inputs. Tensors on the meta device will do."""
    ((segment, runner),) = program.schedules.whole
    values = bind(program.graph, inputs)[0] | {THREADS: threads}
    workspace = runner.plan(values)
    words, first = workspace.words, workspace.blueprint.words[Head.RUN_AREA]
    runs = (Run(*words[k : k + len(Run._fields)]) for k in itertools.count(first, len(Run._fields)))
    slices = [-(-run.total // run.members) for run in itertools.takewhile(lambda run: run.total, runs)]
    ends = {k: workspace.chain_at(k).last for k in range(len(segment.kernels))}
    chains = [[kernel.kind for kernel in segment.kernels[k : last + 1]] for k, last in ends.items() if last > k]
    return segment, Plan(words[ARENA_BYTES], slices, Evaluator(values), chains)


def shaped(*shape):
    return torch.empty(shape, device="meta")
