"""Weights are held once: among the models of a process, and by mapping among processes."""

import copy
import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import samewise
from samewise.weights import mapping


def network():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))


def packed(fast):
    return list(fast._model.all_variants()[0].program.executable.constants.values())


def addresses(fast):
    return {array.ctypes.data for array in packed(fast)}


X = torch.linspace(-1, 1, 128).view(2, 64)


def test_models_with_equal_weights_share_them_until_one_changes():
    model = network()
    twin = copy.deepcopy(model)
    first, second = (samewise.compile(each, (X,)) for each in (model, twin))
    assert addresses(first) == addresses(second)
    with torch.no_grad():
        twin[0].weight.mul_(2)
    torch.testing.assert_close(second(X), twin(X))
    torch.testing.assert_close(first(X), model(X))
    assert len(addresses(second) - addresses(first)) == 1
    del first
    torch.testing.assert_close(second(X), twin(X))


@pytest.mark.parametrize("kind", ["live", "loaded"])
def test_a_dropped_model_is_freed_without_a_collection(kind):
    model = nn.Sequential(nn.Embedding(9, 64), network())
    gc.collect()
    gc.disable()
    try:
        fast = samewise.compile(model, (torch.tensor([1, 2]),))
        fast = fast if kind == "live" else pickle.loads(pickle.dumps(fast))
        for ids in ([3], [4, 5, 6]):
            fast(torch.tensor(ids))
        for _ in range(2):
            with pytest.raises(IndexError):
                fast(torch.tensor([9]))
        held = list(map(weakref.ref, [fast._model, *packed(fast), model[0].weight, model[1][0].weight]))
        del fast, model
        assert [each() for each in held] == [None] * len(held)
    finally:
        gc.enable()


def test_saving_copies_no_weights(tmp_path):
    model = nn.Sequential(nn.Conv2d(512, 512, 3), nn.Conv2d(512, 512, 3)).to(memory_format=torch.channels_last)
    fast = samewise.compile(model, (torch.ones(1, 512, 5, 5),))
    tracemalloc.start()
    try:
        fast.save(tmp_path / "m.samewise")
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "m.samewise").stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A file, its result, and a cache of its own in which even small weights are mapped."""
    monkeypatch.setattr(mapping, "LEAST_BYTES", 1)
    model, path = network(), tmp_path / "m.samewise"
    samewise.compile(lambda x: model(x) if len(x) > 1 else model[0](x) * 3, (X,)).save(path)
    monkeypatch.setenv("SAMEWISE_CACHE_DIR", str(tmp_path / "cache"))
    gc.collect()

    def check(fast):
        np.testing.assert_allclose(fast(X.numpy()), model(X).detach(), atol=1e-5)
        np.testing.assert_allclose(fast(X[:1].numpy()), model[0](X[:1]).detach() * 3, atol=1e-5)

    return path, check, lambda: sorted((tmp_path / "cache").glob("*.weights"))


def test_a_second_load_maps_what_the_first_has_packed(saved, monkeypatch):
    path, check, copies = saved
    check(samewise.load(path))
    first = {each: each.stat().st_ino for each in copies()}
    monkeypatch.setattr(mapping, "publish", None)
    check(warm := samewise.load(path))
    assert len(first) >= 2
    assert {each: each.stat().st_ino for each in copies()} == first
    assert not any(array.flags.writeable for array in packed(warm))


@pytest.mark.parametrize("harm", [lambda data: b"", lambda data: data[:100], lambda data: bytes(len(data))])
def test_the_users_file_may_change_while_it_is_loaded(saved, harm):
    path, check, _ = saved
    for fast in [samewise.load(path), samewise.load(path)]:
        path.write_bytes(harm(path.read_bytes()))
        check(fast)
        check(pickle.loads(pickle.dumps(fast)))


def test_damage_to_the_users_file_is_found_though_the_cache_has_a_good_copy(saved):
    path, check, _ = saved
    fast, data = samewise.load(path), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(samewise.LoadError, match="damaged or altered"):
        samewise.load(path)
    check(fast)


@pytest.mark.parametrize("harm", [lambda data: data[:-999], lambda data: data[:999] + bytes(99) + data[1098:]])
def test_a_damaged_copy_is_made_again(saved, harm):
    path, check, copies = saved
    check(samewise.load(path))
    whole = {each: each.read_bytes() for each in copies()}
    for each, data in whole.items():
        each.chmod(0o600)
        each.write_bytes(harm(data))
    check(samewise.load(path))
    assert [len(each.read_bytes()) for each in copies()] == list(map(len, whole.values()))


def test_the_cache_may_be_deleted_under_a_loaded_model(saved):
    path, check, copies = saved
    fast = samewise.load(path)
    for each in copies():
        each.unlink()
    check(fast)


def test_without_room_or_a_cache_the_weights_are_read_into_memory(saved, monkeypatch):
    path, check, copies = saved
    monkeypatch.setenv("SAMEWISE_WEIGHTS_MEGABYTES", "0")
    check(samewise.load(path))
    assert not copies()
    monkeypatch.delenv("SAMEWISE_WEIGHTS_MEGABYTES")
    monkeypatch.setenv("SAMEWISE_CACHE_DIR", str(path / "no folder"))
    check(samewise.load(path))


def test_the_limit_removes_only_copies_that_no_process_uses(saved, monkeypatch):
    *_, copies = saved
    monkeypatch.setenv("SAMEWISE_WEIGHTS_MEGABYTES", "2.5")
    used = mapping.publish("used", 2**20, [bytes(2**20)])
    for name in ("older", "newer"):
        assert mapping.publish(name, 2**20, [bytes(2**20)]) is not None
    assert [each.stem for each in copies()] == ["newer", "used"]
    assert mapping.publish("large", 2**21, [bytes(2**21)]) is None
    assert used[0] == 0
