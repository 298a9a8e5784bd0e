"""Makes every test repeatable, and keeps the tests out of the user's cache."""

import math
import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from samewise.compiler.dumping import Dump
from samewise.ir.checker import check
from samewise.operators import recalling

# An example compiles a model, which is far slower than Hypothesis expects a test to be.
_PATIENT = {"deadline": None, "suppress_health_check": list(HealthCheck), "print_blob": True}
# Shrinking can take minutes, so it is left to the long form.
settings.register_profile(
    "quick", max_examples=50, derandomize=True, database=None, phases=[Phase.generate], **_PATIENT
)
settings.register_profile("long", max_examples=2000, derandomize=False, **_PATIENT)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=60, help="how many random programs to compare with eager")
    parser.addoption("--first-program", type=int, default=0, help="the seed of the first of them")
    parser.addoption("--regenerate", action="store_true", help="write the files of tests/passes/golden anew")
    parser.addoption("--gpu", action="store_true", help="run tests/gpu on an NVIDIA GPU, and not on the simulator")


@pytest.fixture(autouse=True, scope="session")
def _empty_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAMEWISE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _graphs_are_checked(monkeypatch):
    dump = Dump.graph
    monkeypatch.setattr(Dump, "graph", lambda self, name, graph: (check(graph), dump(self, name, graph)))


@pytest.fixture(autouse=True)
def _graphs_are_made_anew(monkeypatch):
    """A test may patch a rule or a pass, which no key of the cache would show."""
    monkeypatch.setattr(recalling, "FEWEST_STEPS", math.inf)


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
