"""The two places where the GPU's code is held against eager. Tests make their models and calls on the CPU."""

import copy

import torch

import samewise
from conformance.comparison import on_gpu, unasserting
from sameness import assert_same_as_eager


class Simulated:
    target, device = "cuda-simulated", "cpu"

    def put(self, tree):
        return tree

    def compile(self, model, *example, **options):
        return samewise.compile(model, example, target=self.target, **{"fallback": False, **options})

    def assert_same(self, model, *calls, **options):
        return assert_same_as_eager(model, *calls, target=self.target, **options)


class Hardware(Simulated):
    target, device = "cuda", "cuda"

    def put(self, tree):
        """A module, or tensors with their strides and overlaps."""
        return tree.cuda() if isinstance(tree, torch.nn.Module) else on_gpu(tree)

    def compile(self, model, *example, **options):
        return samewise.compile(model, example, **{"fallback": False, **options})

    def assert_same(self, model, *calls, reference=None, **options):
        """The oracle is eager on the GPU, kept from asserting."""
        model, calls = self.put(model), self.put(calls)
        twin = copy.deepcopy(model) if reference is None else self.put(reference)
        if isinstance(twin, torch.nn.Module):
            twin = copy.copy(twin)
            twin.forward = unasserting(twin.forward)
        else:
            twin = unasserting(twin)
        return assert_same_as_eager(model, *calls, reference=twin, **options)


def kinds_of_kernels(compiled):
    """Of those that the calls of its first variant run."""
    return [kernel.kind for segment in compiled._model.all_variants()[0].program.segments for kernel in segment.kernels]
