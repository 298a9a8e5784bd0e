import json

import pytest

from samewise.cli import main

MODELS = """
import torch
from torch import nn


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, scale):
        scores = self.linear(x) * scale
        return {"scores": scores, "best": scores.argmax(1)}


def scorer():
    print("chatter")
    torch.manual_seed(0)
    return Scorer(), (torch.randn(2, 4),), {"scale": torch.ones(3)}


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 3), (torch.randn(2, 4),)


def masked():
    def pool(ids, mask, gains):
        return (table(ids) * mask[..., None]).sum(1) * gains

    torch.manual_seed(0)
    table = nn.Embedding(9, 3)
    return pool, (torch.ones(1, 3, dtype=torch.int64), torch.ones(1, 3, dtype=torch.int64), torch.ones(3))


def branching():
    return (lambda x: x + 1 if len(x) > 4 else -x), (torch.ones(2),)


def bare():
    return nn.Embedding(5, 2)
"""


@pytest.fixture
def models(tmp_path, monkeypatch):
    """What models.py defines. The file lies in the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "models.py").write_text(MODELS)
    namespace = {}
    exec(MODELS, namespace)
    return namespace


@pytest.fixture
def command(capsys):
    """Runs a command line with --json, and returns its report."""

    def run(line, status=0):
        capsys.readouterr()
        ended = main([*line.split(), "--json"])
        said = capsys.readouterr()
        assert ended == status, said.err
        assert "Traceback" not in said.err
        return json.loads(said.out)

    return run
