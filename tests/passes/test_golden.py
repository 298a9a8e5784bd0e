"""The printed graphs of a few models, before and after the passes, so that a change to a pass shows in review.

After a change that is meant, write them anew and read the difference:

    make test ARGS="tests/passes/test_golden.py --regenerate"
"""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inspecting import program_of
from samewise.codegen.targets import TARGETS
from samewise.cpu.passes.pipeline import optimise
from samewise.ir.printer import listing

# Symbols are ordered by their age in the process, so each argument here has a name that no other test uses.


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise, self.pointwise = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 16, 1)

    def forward(self, picture):
        return (self.pointwise(self.depthwise(picture).relu()) + picture).mean((2, 3))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.project, self.norm = nn.Embedding(50, 16), nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, word_ids):
        x = self.table(word_ids)
        return self.norm(x + F.scaled_dot_product_attention(self.project(x), x, x))


def rank(scored):
    return scored.median(1).values, (scored * scored).cumsum(1) / 2


def measure(points):
    return torch.cdist(points, points, 1).sum()


MODELS = {
    "residual": lambda: (Residual(), torch.randn(2, 16, 9, 9)),
    "encoder": lambda: (Encoder(), torch.randint(50, (2, 40))),
    "rank": lambda: (rank, torch.randint(9, (3, 100))),
    "measure": lambda: (measure, torch.randn(20, 16)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_graph_is_as_it_was(name, request):
    lowered = program_of(*MODELS[name]()).graph
    optimised = optimise(lowered, TARGETS["avx2"], lambda *_: None)
    text = f"# Lowered\n{listing(lowered)}\n# Optimised for AVX2\n{listing(optimised)}"
    path = Path(__file__).with_name("golden") / f"{name}.txt"
    if request.config.getoption("regenerate"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8"), "if the change is meant, run this test with --regenerate"
