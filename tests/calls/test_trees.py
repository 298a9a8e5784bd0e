import collections
import dataclasses
import enum
import math
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

from samewise.calls.trees import flatten, leaf_names, unflatten

Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED GREEN")


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    corner: object
    label: str = "box"


class Cache:
    def __init__(self, keys):
        self.keys, self.seen = [keys], 3


def structure_of(tree):
    return flatten(tree, torch.is_tensor)[1]


def rebuilt(tree):
    leaves, structure = flatten(tree, torch.is_tensor)
    return unflatten(structure, leaves)


X = torch.zeros(2)
TREES = {
    "containers": (X, [X, {"a": X, 3: None}], "text", {1, 2}, slice(1, X)),
    "named tuple": Point(X, 2.5),
    "return type": X.max(0),
    "size": torch.Size([2, 3]),
    "dataclass": Box(X),
    "object": Cache(X),
    "namespace": types.SimpleNamespace(a=X),
    "ordered dict": collections.OrderedDict(b=X, a=1j),
    "default dict": collections.defaultdict(list, a=X),
    "constants": [torch.float32, torch.device("cpu"), Colour.RED, np.float32(2), np.arange(3), len, ...],
}


@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_a_tree_comes_back_with_its_type_and_structure(tree):
    again = rebuilt(tree)
    assert type(again) is type(tree)
    assert structure_of(again) == structure_of(tree)
    assert hash(structure_of(again)) == hash(structure_of(tree))


def test_constants_that_python_calls_equal_stay_apart():
    assert len({structure_of(value) for value in (1, 1.0, True, 0.0, -0.0, (1,), [1])}) == 7


def test_nan_equals_itself():
    assert structure_of([float("nan")]) == structure_of([math.inf - math.inf])


def test_a_model_output_holds_each_tensor_once():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    leaves, structure = flatten(outputs.BaseModelOutput(last_hidden_state=X), torch.is_tensor)
    other = torch.ones(1)
    again = unflatten(structure, [other])
    assert len(leaves) == 1
    assert again.last_hidden_state is again["last_hidden_state"] is again[0] is other
    assert again.attentions is None


def test_a_module_is_a_constant():
    layer = torch.nn.Linear(1, 1)
    assert flatten([layer], torch.is_tensor)[0] == []
    assert rebuilt([layer])[0] is layer


def test_a_cycle_ends():
    ring = [X]
    ring.append(ring)
    assert rebuilt(ring)[1] is ring


def test_leaves_are_named_as_python_reaches_them():
    names = leaf_names(structure_of([X, {"a": Point(X, 1)}, Cache(X)]), "x")
    assert names == ["x[0]", "x[1]['a'].x", "x[2].keys[0]"]


def test_pytorch_is_not_imported():
    program = "import sys, samewise.calls.trees; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
