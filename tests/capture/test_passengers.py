"""A list of foreign objects among the arguments costs a trace only if the model looks at it."""

import collections
import copy
import decimal

import pytest
import torch
from torch.testing import assert_close

import samewise


class Batch(collections.UserDict):
    def __init__(self, count):
        super().__init__(x=torch.arange(count + 1.0))
        self.spans = [decimal.Decimal(k) for k in range(count)]
        self.notes = []


def test_one_trace_serves_all_lists_that_are_left_alone():
    def model(batch):
        batch["y"] = batch["x"] * (batch.spans is not None)
        batch.notes.append("seen")
        return batch

    fast = samewise.compile(model, (Batch(2),), fallback=False)
    for count in (1, 3, 3):
        batch = Batch(count)
        spans = batch.spans
        assert fast(batch) is batch and batch.spans is spans and batch.notes == ["seen"]
        assert_close(batch["y"], batch["x"])
    assert fast.variants == 1


def catching(spans):
    try:
        return float(spans[-1])
    except TypeError:
        return -1


def matching(spans):
    match spans:
        case [_]:
            return 1
    return 0


@pytest.mark.parametrize(
    "look",
    [
        len,
        catching,
        matching,
        lambda spans: isinstance(spans, list),
        lambda spans: type(spans) is list,
        lambda spans: 1 if spans else 0,
        lambda spans: spans == [0],
        lambda spans: len(f"{spans}"),
        lambda spans: len(copy.copy(spans)),
    ],
)
def test_any_look_at_the_list_sees_the_real_one(look):
    def model(batch):
        return batch["x"] + look(batch.spans)

    fast = samewise.compile(model, (Batch(2),))
    for count in (1, 3):
        assert_close(fast(Batch(count)), model(Batch(count)))


def test_a_list_that_is_returned_is_the_callers():
    fast, batch = samewise.compile(lambda batch: (batch["x"] + 1, batch.spans), (Batch(2),)), Batch(3)
    assert fast(batch)[1] == batch.spans
