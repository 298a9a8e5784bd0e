"""Files with a right checksum that no model gave."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import samewise
from forging import forge, opened
from samewise.calls.arrays import NUMPY, View
from samewise.operators import registry
from samewise.saving import limits

_TABLE = torch.tensor([2, 0, 1])


@pytest.fixture
def forged(path):
    """Saves a model, lets `change` alter its first variant or its arrays, and loads the result."""

    def load(model, example, change):
        samewise.compile(model, example, fallback=False).save(path)
        description, arrays = opened(path)
        variant = description["variants"][0]
        change(variant, variant["trace"]["steps"], arrays, description)
        return samewise.load(forge(path, description, arrays))

    return load


def _nested(depth):
    return [_nested(depth - 1)] if depth else 0


_LIES = {
    "needs PyTorch for aten.from_file": lambda v, steps, *_: steps[-1].update(operator="aten.from_file.default"),
    "operator is not a name": lambda v, steps, *_: steps[0].update(operator="aten.{0.real}.default"),
    "used before it is defined": lambda v, steps, *_: steps[0]["arguments"].append({"slot": 99}),
    "defined twice": lambda v, steps, *_: steps[0]["results"][0].update(slot=0),
    "nested more than": lambda v, steps, *_: steps[0]["arguments"].append(_nested(limits.NESTING + 1)),
    "more than 200000 steps": lambda v, steps, *_: steps.extend([0] * limits.STEPS),
    "more than 281474976710656 elements": lambda v, steps, *_: steps[0]["results"][0].update(shape=[2**49]),
    "x is of two types": lambda v, *_: v["leaves"][0].update(dtype="int8"),
    "x has two layouts": lambda v, *_: v["leaves"][0].update(order=[0]),
    "weight has two shapes": lambda v, *_: v["trace"]["weights"][0]["example"].update(shape=[300]),
    "weight is of two types": lambda v, *_: v["trace"]["weights"][0]["example"].update(dtype="float64"),
    "strides do not fit": lambda v, *_: v["trace"]["weights"][0]["example"].update(strides=[1000]),
    "unknown error": lambda v, *_: v.update(raises=[[0, "exec"]]),
    "neither 0 nor 1": lambda v, _, arrays, __: arrays.update(flags=np.uint8([7]).view(bool)),
}


@pytest.mark.parametrize(("message", "lie"), _LIES.items(), ids=_LIES)
def test_a_description_that_does_not_add_up_is_refused(message, lie, forged):
    with pytest.raises(samewise.LoadError, match=message):
        forged(lambda x: x[_TABLE] + 1, (torch.ones(3),), lie)


def test_a_write_to_a_weight_that_is_not_called_state_is_refused(forged):
    total = torch.zeros(3)
    with pytest.raises(samewise.LoadError, match="does not write to what"):
        forged(
            lambda x: total.add_(x) * 2, (torch.ones(3),), lambda v, _, __, description: description.update(state=[])
        )


def test_a_description_too_deep_to_parse_is_refused(path):
    with pytest.raises(samewise.LoadError, match="nested too deeply"):
        samewise.load(forge(path, b"[" * 10**6, {}))


def test_two_inputs_cannot_share_their_sizes_by_a_name(forged):
    def rename(variant, *_):
        variant["trace"]["inputs"][1]["name"] = "#x"

    with pytest.raises(samewise.LoadError, match="two sizes have one name"):
        forged(lambda x, y: x + y, (torch.ones(3), torch.ones(3)), rename)


def test_a_small_file_cannot_ask_for_huge_constants(forged):
    def inflate(_, steps, *__):
        steps[0]["arguments"][0] = 2**36
        steps[0]["results"][0]["shape"] = [2**36]

    with pytest.raises(samewise.LoadError, match="constants would take"):
        forged(lambda x: x * torch.arange(5).sum(), (torch.ones(3),), inflate)


@pytest.mark.parametrize("model", [lambda x: x + len(x) ** 9, lambda x: x + (len(x) << 9)])
def test_a_huge_power_is_not_computed(model, forged):
    def inflate(_, steps, *__):
        next(step for step in steps if step["arguments"][1:] == [9])["arguments"][1] = 2**40

    with pytest.raises(samewise.LoadError, match="more than 512 bits"):
        forged(model, (torch.ones(3),), inflate)


@pytest.mark.parametrize("model", [torch.unbind, lambda x: x.split(1)])
def test_a_huge_number_of_pieces_is_not_made(model, forged):
    def inflate(variant, *_):
        variant["trace"]["inputs"][0]["example"]["shape"] = [2**40]

    with pytest.raises(samewise.LoadError):
        forged(model, (torch.ones(1),), inflate)


def test_a_forged_table_of_indices_meets_the_operators_check(forged):
    def spoil(_, __, arrays, ___):
        next(iter(arrays.values()))[:] = 10**9

    with pytest.raises(IndexError):
        forged(lambda x: F.embedding(_TABLE, x), (torch.ones(3, 2),), spoil)(torch.ones(3, 2))


def test_a_rule_that_reads_out_of_bounds_is_masked(forged, monkeypatch):
    def careless(op, x):
        return op.compute(x.shape, lambda i: x[i * 10**6] + x[i + 3 - x.shape[0]])

    def change(*_):
        monkeypatch.setitem(registry._rules, "aten.neg.default", careless)

    loaded = forged(lambda x: -x, (torch.ones(3),), change)
    assert loaded(torch.tensor([1.0, 2, 3])).tolist() == [2, 2, 3]
    assert loaded(torch.tensor([1.0, 2, 3, 4, 5])).tolist() == [1, 0, 1, 2, 3]


def test_a_result_cannot_be_a_view_of_memory_outside_its_array():
    for strides, offset in (((2,), 0), ((1,), 2), ((-1,), 1)):
        with pytest.raises(RuntimeError, match="outside its array"):
            NUMPY.views(np.ones(4), [View((3,), strides, offset)])
