"""What no trace can hold is refused with its reason, and the model's own errors pass through."""

import contextlib
import io
import json
import random

import numpy as np
import pytest
import torch
from torch import nn

from capture.replaying import assert_replays, captured, flatten_call
from samewise.capture import find_difference, origin_of, private
from samewise.errors import Unsupported


def hides_its_escape(x):
    with contextlib.suppress(Exception):
        return x.numpy().sum()
    return x


REFUSED = {
    "numpy": (lambda x: np.asarray(x), "NumPy"),
    "caught": (hides_its_escape, "NumPy"),
    "data_ptr": (lambda x: x.data_ptr(), "memory"),
    "resize": (lambda x: x.clone().resize_(1), "resize_"),
    "shape of an input": (lambda x: x.unsqueeze_(0), "unsqueeze_"),
    "sparse result": (lambda x: x.to_sparse(), "sparse_coo"),
    "device": (lambda x: x.to("meta"), "meta"),
    "python random": (lambda x: x * random.random(), "random"),
    "seed": (lambda x: torch.manual_seed(0) and torch.rand_like(x), "random generator"),
    "generator": (lambda x: (row for row in x), "generator"),
    "write to an array": (lambda x: torch.from_numpy(np.ones(2)).add_(x), "NumPy"),
    "error only in a trace": (lambda x: json.dumps(x.shape[0]), "only while it is traced"),
}


@pytest.mark.parametrize(("model", "reason"), REFUSED.values(), ids=REFUSED)
def test_is_refused(model, reason):
    with pytest.raises(Unsupported, match=reason):
        captured(model, torch.ones(2))


def test_a_refusal_has_the_users_line():
    with pytest.raises(Unsupported) as refusal:
        captured(hides_its_escape, torch.ones(2))
    assert refusal.value.origin.source == "return x.numpy().sum()"


def test_a_tensor_that_is_not_plain_is_named():
    with pytest.raises(Unsupported, match=r"input xs\[1\] is a sparse_coo tensor"):
        captured(lambda xs: xs[0], [torch.ones(2), torch.ones(2).to_sparse()])
    model = nn.Sequential(nn.Linear(2, 2, device="meta"))
    with pytest.raises(Unsupported, match=r"0\.weight is on meta"):
        captured(model, torch.ones(2))


def test_a_changed_argument_is_refused_and_the_callers_is_intact():
    history = [torch.ones(2)]
    with pytest.raises(Unsupported, match="changes its argument history"):
        captured(lambda history: history.append(history[0]), history)
    assert len(history) == 1


def test_a_missing_private_name_says_which_release_is_unsupported(monkeypatch):
    monkeypatch.setattr(private, "_missing", ["torch._C.Gone"])
    with pytest.raises(Unsupported, match=r"PyTorch 2\..* is not supported: it has no torch\._C\.Gone"):
        captured(torch.relu, torch.ones(2))


def test_the_models_own_error_has_its_line_and_layer():
    head = nn.Linear(3, 3)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as error:
        captured(lambda x: head(x), torch.ones(1, 2))
    origin = origin_of(error.value)
    assert (origin.file, origin.layer) == (__file__, "head")
    assert "head(x)" in origin.source


def difference_of(model):
    leaves, structure = flatten_call(torch.randn(3))
    return find_difference(model, structure, leaves, captured(model, *leaves), [torch.randn(12)])


def test_the_net_catches_a_size_that_left_as_text():
    def model(x):
        text = io.StringIO()
        print(x.shape[0], file=text)
        return x * len(text.getvalue())

    assert "(12,): the result differs" in difference_of(model)


def test_the_net_catches_a_path_taken_only_in_a_trace():
    assert "(3,): x differs" in difference_of(
        lambda x: None if torch.is_inference_mode_enabled() else x.add_(1).dim() and None
    )


def test_the_net_catches_a_cache_that_is_never_rebuilt():
    cache = {}
    assert "the result" in difference_of(lambda x: x * cache.setdefault("length", x.shape[0]))
    assert cache == {}


@pytest.mark.parametrize("model", [lambda x: x * len(range(x.shape[0])), lambda x: x.view(3), torch.rand_like])
def test_a_failed_guard_a_shared_error_and_chance_are_no_difference(model):
    assert difference_of(model) is None


def test_memory_that_was_never_written_is_no_difference():
    def model(x, written=1):
        out = torch.empty_like(x)
        out[0] = written
        return out

    assert difference_of(model) is None
    assert "1 of 3 elements" in difference_of(lambda x: model(x, 5 + torch.is_inference_mode_enabled()))


def test_a_seed_that_nothing_draws_from_is_harmless():
    def model(x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            return x + 1

    assert_replays(model, (2,), (3,))
