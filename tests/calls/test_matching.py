"""A matcher accepts a call exactly when describing it would give the same structure."""

import collections
import types

import pytest
import torch

from samewise.calls.matching import Matcher, can_match
from samewise.calls.signatures import is_leaf
from samewise.calls.trees import flatten
from samewise.capture.references import containers_in


def call():
    layer = types.SimpleNamespace(keys=torch.ones(1), is_full=True, length=3, kind=torch.float32)
    return ([layer, (torch.zeros(2), None)],), {"a": {"x": 2.5}, "b": collections.OrderedDict(y=torch.ones(3))}


CHANGES = [
    lambda args, kwargs: setattr(args[0][0], "is_full", 1),
    lambda args, kwargs: setattr(args[0][0], "kind", torch.int64),
    lambda args, kwargs: setattr(args[0][0], "more", None),
    lambda args, kwargs: args[0].append(0),
    lambda args, kwargs: args[0].__setitem__(1, list(args[0][1])),
    lambda args, kwargs: args[0].__setitem__(1, (torch.ones(1), torch.ones(2))),
    lambda args, kwargs: kwargs["a"].update(z=kwargs["a"].pop("x")),
    lambda args, kwargs: kwargs["b"].update(z=1),
    lambda args, kwargs: setattr(kwargs["b"], "note", "new"),
    lambda args, kwargs: kwargs.pop("b"),
]


def test_it_finds_the_leaves_and_containers_in_their_order():
    structure, (args, kwargs) = flatten(call(), is_leaf)[1], call()
    assert can_match(structure)
    leaves, containers = Matcher(structure).match(args, kwargs)
    assert list(map(id, leaves)) == list(map(id, flatten((args, kwargs), is_leaf)[0]))
    assert list(map(id, containers)) == list(map(id, containers_in([*args, *kwargs.values()])))


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_structure_is_refused(change):
    matcher, changed = Matcher(flatten(call(), is_leaf)[1]), call()
    change(*changed)
    assert matcher.match(*changed) is None
