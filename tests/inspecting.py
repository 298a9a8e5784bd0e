"""Looks inside a compiled model, for the tests of passes and kernels."""

import torch

import samewise
from samewise.codegen.kernel import Context
from samewise.codegen.targets import TARGETS
from samewise.cpu.kernels.generate import kernels_for
from samewise.cpu.passes.pipeline import optimise
from samewise.ir.evaluation import Evaluator
from samewise.ir.graph import Definition
from samewise.passes.constants import constant_tensors


def program_of(model, *example, **options):
    compiled = samewise.compile(model, example, fallback=False, **options)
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


def plan_of(program, *inputs, threads=1):
    """The one segment of a program, and its plan for other inputs. Tensors on the meta device will do."""
    (segment,) = program.segments
    pairs = zip(program.graph.arguments, inputs, strict=True)
    sizes = {symbol: size for argument, x in pairs for symbol, size in zip(argument.shape, x.shape, strict=True)}
    return segment, segment.plan(Evaluator(sizes), threads, {kernel.name: 0 for kernel in segment.kernels})


def shaped(*shape):
    return torch.empty(shape, device="meta")
