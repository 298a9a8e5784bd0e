"""A cache among the arguments grows in place, where nothing else could tell."""

import copy
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import samewise


class Cache:
    def __init__(self, length=20):
        self.keys = torch.randn(2, 3, length, 16)


def step(cache, x):
    cache.keys = torch.cat([cache.keys, x.sin()], 2)
    return F.scaled_dot_product_attention(x, cache.keys, cache.keys)


def sliding(cache, x):
    keys = torch.cat([cache.keys, x.sin()], 2)
    cache.keys = keys[:, :, -30:]
    return F.scaled_dot_product_attention(x, keys, keys)


def in_a_list(cache, x):
    cache[0] = torch.cat([cache[0], x], 2)
    return cache[0].view(6, -1).amax(1)


def token(count=1):
    return torch.randn(2, 3, count, 16)


def keys_of(cache):
    return cache[0] if isinstance(cache, list) else cache.keys


class Twins:
    """A compiled model and the original, each with a cache."""

    def __init__(self, model, steps=3):
        self.ours = [Cache().keys] if model is in_a_list else Cache()
        self.model, self.theirs = model, copy.deepcopy(self.ours)
        self.fast = samewise.compile(model, (self.ours, token()), fallback=False)
        for _ in range(steps):
            self.step()

    def step(self, count=1):
        x = token(count)
        assert_close(self.fast(self.ours, x), self.model(self.theirs, x))
        assert_close(keys_of(self.ours), keys_of(self.theirs))
        return keys_of(self.ours).untyped_storage().data_ptr()


@pytest.mark.parametrize("model", [step, sliding, in_a_list])
def test_a_long_cache_is_seldom_moved(model):
    twins = Twins(model)
    addresses = [twins.step(count) for count in [1] * 150 + [7, 1, 70, 1]]
    assert sum(map(int.__ne__, addresses, addresses[1:])) <= 5
    assert twins.fast.variants == 1


@pytest.mark.parametrize("hold", [lambda keys: keys, lambda keys: keys[:, :, 1:], lambda keys: keys.numpy()])
def test_whoever_holds_the_old_tensor_keeps_it_apart(hold):
    twins = Twins(step)
    held = hold(twins.ours.keys)
    before = copy.deepcopy(held)
    twins.step()
    twins.ours.keys.zero_()
    assert_close(held, before)


@pytest.mark.parametrize("mark", [lambda keys: setattr(keys, "note", 1), torch.Tensor.requires_grad_, weakref.ref])
def test_what_was_attached_to_the_old_tensor_is_gone(mark):
    twins = Twins(step)
    is_watched = isinstance(watcher := mark(twins.ours.keys), weakref.ref)
    watcher = watcher if is_watched else None
    with torch.no_grad():
        twins.step()
    assert not (
        hasattr(twins.ours.keys, "note") or twins.ours.keys.requires_grad or (watcher and watcher() is not None)
    )


def test_a_cache_goes_in_and_out_of_inference_mode():
    twins = Twins(step)
    for is_on in (True, True, True, False, False):
        with torch.inference_mode(is_on):
            twins.step()
        assert twins.ours.keys.is_inference() == twins.theirs.keys.is_inference()


def test_a_check_that_fails_after_the_append_leaves_the_length():
    def model(cache, x):
        return step(cache, x)[(x.amax() > 9).long() * 5]

    twins = Twins(model)
    with pytest.raises(IndexError):
        twins.fast(twins.ours, token() + 20)
    assert_close(twins.ours.keys, twins.theirs.keys)
    twins.step()


def test_a_cache_may_grow_by_a_count_that_depends_on_data():
    def model(cache, x):
        cache.keys = torch.cat([cache.keys, x[:, :, x[0, 0, :, 0] > 0]], 2)
        return cache.keys.sum(2)

    twins = Twins(model, steps=0)
    for count in (9, 6, 1, 8):
        twins.step(count)


def test_arrays_grow_too():
    twins = Twins(step, steps=0)
    twins.ours.keys = twins.ours.keys.numpy()
    for x in (token(), token(2)):
        assert_close(torch.from_numpy(twins.fast(twins.ours, x.numpy())), step(twins.theirs, x))
        assert_close(torch.from_numpy(twins.ours.keys), twins.theirs.keys)


def test_going_on_twice_cropping_and_pickling():
    twins = Twins(step)
    other, other_twin = copy.copy(twins.ours), copy.copy(twins.theirs)
    twins.step()
    assert_close(twins.fast(other, x := token()), step(other_twin, x))
    twins.step()
    for change in (lambda keys: keys[:, :, :-2], lambda keys: pickle.loads(pickle.dumps(keys)), lambda x: x.flip(0)):
        for cache in (twins.ours, twins.theirs):
            cache.keys = change(cache.keys)
        for _ in range(3):
            twins.step()


def test_a_call_that_raises_leaves_the_cache_as_it_was():
    twins = Twins(step)
    with pytest.raises(RuntimeError):
        twins.fast(twins.ours, torch.randn(1, 3, 1, 16))
    twins.step()


def test_a_cache_that_is_given_other_memory_has_no_room():
    twins = Twins(step)
    with pytest.raises(RuntimeError):
        twins.fast(twins.ours, torch.randn(1, 3, 1, 16))
    for cache in (twins.ours, twins.theirs):
        cache.keys.data = cache.keys.flip(2).contiguous()
    twins.step()


def test_other_models_take_a_cache_that_has_room():
    twins = Twins(step)
    assert not twins.ours.keys.is_contiguous()
    total = samewise.compile(lambda x: x.cumsum(2), (token(),), fallback=False)
    for reader in (total, pickle.loads(pickle.dumps(total))):
        assert_close(reader(twins.ours.keys), twins.theirs.keys.cumsum(2))
    for write in (lambda x: x.mul_(2), lambda x: x[1].add_(1)):
        samewise.compile(write, (token(),), fallback=False)(twins.ours.keys)
        write(twins.theirs.keys)
        twins.step()


def test_an_old_tensor_that_the_model_keeps_is_not_grown():
    def model(cache, x):
        cache.before, cache.keys = cache.keys, torch.cat([cache.keys, x], 2)
        return cache.keys.sum(2)

    twins = Twins(model, steps=5)
    twins.ours.keys.zero_()
    assert_close(twins.ours.before, twins.theirs.before)
