import pytest
import torch
from torch.testing import assert_close

import samewise
from samewise.runtime.program import Program


def test_each_guard_on_sizes_is_flipped(path):
    def model(x, y):
        z = x + y if len(x) < 1000 else x - y
        return z.sum() if len(x) % 2 else z

    compiled = samewise.compile(model, (torch.ones(20), torch.ones(20)))
    assert compiled.save(path) == []
    loaded = samewise.load(path)
    assert (compiled.variants, loaded.variants) == (1, 4)
    for length in (3, 4, 1001, 2000):
        x, y = torch.randn(length), torch.randn(length)
        assert_close(loaded(x, y), model(x, y), rtol=1e-4, atol=1e-4)


def test_a_pinned_size_is_saved_for_small_values_and_the_rest_is_reported(path):
    (lacking,) = samewise.compile(lambda x: [row + 1 for row in x], (torch.ones(3, 2),)).save(path)
    assert "x.shape[0] == 3" in lacking
    loaded = samewise.load(path)
    assert [len(loaded(torch.ones(rows, 5))) for rows in (0, 1, 16)] == [0, 1, 16]
    with pytest.raises(samewise.CompileError, match=r"x has shape \(40, 5\)"):
        loaded(torch.ones(40, 5))


def test_exploring_stops_at_64_variants_and_generates_no_code(path, monkeypatch):
    compiled = samewise.compile(lambda x: x + hash(x.shape[0]) + 20 * hash(x.shape[1]), (torch.ones(3, 2),))
    with monkeypatch.context() as patch:
        patch.delattr(Program, "build")
        assert compiled.save(path)
    assert samewise.load(path).variants == 64


def test_a_number_among_the_arguments_may_change(reloaded):
    loaded = reloaded(lambda x, scale, k: x[:k] * scale, torch.ones(4), 0.5, 2)
    assert_close(loaded(torch.ones(4), 3.0, 3), torch.full((3,), 3.0))


def test_an_error_that_the_model_raises_beyond_a_guard_is_saved(path):
    def model(x):
        if len(x) % 2:
            raise ValueError("odd")
        return x + 1

    assert samewise.compile(model, (torch.ones(4),)).save(path) == []
    with pytest.raises(ValueError, match=r"(?s)if len\(x\) % 2.*x has shape \(101,\)"):
        samewise.load(path)(torch.ones(101))


def test_exploring_leaves_the_random_state_alone(path):
    compiled = samewise.compile(lambda x: x if len(x) > 2 else -x, (torch.ones(4),))
    before = torch.get_rng_state()
    compiled.save(path)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_path_whose_tensors_would_be_huge_is_reported_and_not_run(path):
    def model(x):
        pairs = x[:, None] * x
        return pairs.sum() if len(x) < 50_000 else pairs.max()

    assert "(50000,)" in repr(samewise.compile(model, (torch.ones(5),)).save(path))
